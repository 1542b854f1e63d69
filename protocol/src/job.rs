//! The description of a job: what to run, where, and what to do when it fails.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{CheckpointPolicy, JobId, Journalling, Rank, RankSet, Sensors, TorchOptions, Tree};

/// The most ranks that one job may have, spawned ones included.
pub const MAX_RANKS: u32 = 1 << 22;
/// The most hosts that one job may have.
pub const MAX_HOSTS: u32 = 1 << 18;

pub type Variables = Vec<(OsString, OsString)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: JobId,
    pub name: String,
    pub programs: Vec<Program>,
    /// The launcher's environment, less what belongs to its host or to an outer launcher.
    pub env: Variables,
    /// Ranks start from their own daemon's environment, on top of which `env` is set.
    pub uses_host_env: bool,
    /// The last `spares` of them stay idle until they are needed.
    pub hosts: Vec<HostSpec>,
    pub spares: u32,
    pub mapping: Mapping,
    pub binding: Binding,
    pub recovery: Recovery,
    pub checkpoints: CheckpointPolicy,
    pub journalling: Journalling,
    pub sensors: Sensors,
    pub tree: Tree,
    /// Each daemon launches its own children, and the head only the top of the tree.
    pub launch_through_tree: bool,
    pub host_timeout: Duration,
    pub grace: Duration,
    pub time_limit: Option<Duration>,
    pub stdin: StdinTo,
    /// The program skips the standard input that its restored state has seen.
    pub stdin_replay: bool,
    /// Those of the launcher. `None` where each host has a launcher of its own.
    pub limits: Option<ProcessLimits>,
    /// Ranks write their standard output to a pseudo-terminal, so that stdio flushes each line.
    pub stdout_is_terminal: bool,
    /// Whether MPI's start-up settings may be changed where that cannot hurt.
    pub tuning: bool,
    /// The libpmix to serve Open MPI with, for ranks whose own cannot be found.
    pub pmix_library: Option<OsString>,
    pub torch: TorchOptions,
    /// `MPI_UNIVERSE_SIZE`, where the user gives one.
    pub universe: Option<u32>,
    /// Each rank's standard error also tells its CPUs, and how it ended.
    pub reports_bindings: bool,
    pub reports_exits: bool,
    /// Keep Python processes ready for the next epoch.
    pub standby: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessLimits {
    pub umask: u32,
    /// The soft and the hard limit of each resource, in an order that the driver defines.
    pub resources: Vec<(u64, u64)>,
}

impl JobSpec {
    /// A program that resumes from its own restart files decides itself what its input means.
    pub fn is_stdin_replay_unsafe(&self) -> bool {
        !self.stdin_replay && self.checkpoints.files.is_none()
    }

    pub fn size(&self) -> u32 {
        self.programs.iter().map(|program| program.ranks).sum()
    }

    /// The hosts that run ranks from the start.
    pub fn active_hosts(&self) -> &[HostSpec] {
        &self.hosts[..self.hosts.len() - self.spares as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The program and its arguments; never empty.
    pub argv: Vec<OsString>,
    pub ranks: u32,
    /// Set on top of the job's environment.
    pub env: Variables,
    pub wdir: OsString,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSpec {
    pub name: String,
    /// Without it the host has as many as it has cores, or its share of the ranks if that is more.
    pub slots: Option<u32>,
    /// Never exceeded, even to oversubscribe.
    pub max_slots: Option<u32>,
    pub user: Option<String>,
    pub port: Option<u16>,
    /// Hosts of one fault group tend to fail together.
    pub group: Option<String>,
    pub reach: Reach,
}

impl HostSpec {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// Where a host's daemon runs, seen from the head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// In the head's process, where it cannot fail alone and needs no heartbeat.
    Embedded,
    /// On the head's machine. The head can kill it, so it needs no lease.
    Local,
    #[default]
    Remote,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mapping {
    /// Neighbouring ranks share a host.
    #[default]
    BySlot,
    /// Neighbouring ranks go to different hosts.
    ByHost,
    /// From a rank file: an entry for each rank, in order.
    Pinned(Vec<Pin>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    /// An index into [`JobSpec::hosts`].
    pub host: u32,
    /// The rank is bound to all of these. Empty leaves it to [`Binding`].
    pub cores: Vec<CoreRange>,
}

/// Cores `first..=last`, counted within the inherited CPU set: on one socket, or on the whole host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreRange {
    pub socket: Option<u32>,
    pub first: u32,
    /// `None` runs to the last core.
    pub last: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub to: BindTo,
    pub cpus_per_rank: Option<u32>,
    pub gpus_per_rank: Option<u32>,
    pub dealing: Option<Dealing>,
}

/// How another launcher hands out a host's cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dealing {
    /// Ranks are dealt to the sockets or NUMA nodes, or else to the host as a whole.
    pub across: BindTo,
    /// So many go to each in turn. Without it, each gets an equal block.
    pub at_a_time: Option<u32>,
    /// For each rank, unless [`Binding::cpus_per_rank`] says otherwise.
    pub cores: u32,
    /// Ranks that would have to share cores stay unbound.
    pub needs_room: bool,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum BindTo {
    #[default]
    None,
    Thread,
    Core,
    Socket,
    Numa,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub on_failure: OnFailure,
    /// Restarts in all. Without it there are three, and lost hosts use none of them.
    pub max_restarts: Option<u32>,
    /// Statuses that are never retried.
    pub fatal_exits: Vec<u8>,
    pub min_ranks: Option<u32>,
    /// How long a restart that has no room waits for a host to be added.
    pub host_wait: Option<Duration>,
}

impl Recovery {
    pub fn restart_limit(&self) -> u32 {
        self.max_restarts.unwrap_or(3)
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum OnFailure {
    #[default]
    Abort,
    Restart,
    Replace,
    Continue,
}

impl OnFailure {
    /// Longer under `abort`, where a mistake cannot be undone.
    pub fn default_host_timeout(self) -> Duration {
        Duration::from_secs(if self == Self::Abort { 60 } else { 10 })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StdinTo {
    #[default]
    Nobody,
    Rank(Rank),
    All,
}

impl StdinTo {
    pub fn ranks(self, size: u32) -> RankSet {
        match self {
            Self::Nobody => RankSet::new(),
            Self::Rank(rank) => RankSet::one(rank),
            Self::All => RankSet::range(0..size),
        }
    }
}
