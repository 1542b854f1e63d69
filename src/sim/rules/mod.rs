//! The rules that every run keeps, checked at each step.
//!
//! The checker compares what the head says with what the models know to be true. It shares no code
//! with the state machines, and cannot change what happens.

mod checkpoints;
mod collectives;
mod heads;
mod messages;
mod migrations;
mod policy;
mod processes;
mod reports;
mod restart_files;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use stanchion_protocol::{
    Epoch, HostId, Journalling, OnFailure, Orders, Proc, Rank, RankSet, Term, Ticket,
};

use self::checkpoints::Checkpoints;
use self::heads::Heads;
use self::messages::Messages;
pub use self::messages::{MessageCall, Operation};
use self::migrations::Migrations;
use super::hosts::{Place, Places};
use crate::scenario::{Action, Scenario};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum Rule {
    #[strum(to_string = "at most one incarnation of a rank runs, and only it is heard")]
    OneIncarnation,
    #[strum(to_string = "epochs only rise")]
    EpochsRise,
    #[strum(to_string = "exit 0 means that the work finished")]
    HonestExit,
    #[strum(to_string = "each failure is reported once, with its first cause")]
    TrueReports,
    #[strum(to_string = "collectives complete among the living, who agree on the dead")]
    Agreement,
    #[strum(to_string = "output arrives once and in order")]
    WholeOutput,
    #[strum(to_string = "a host that can reach the head is not given up")]
    NoNeedlessLoss,
    #[strum(to_string = "a job restarts as its policy says, and fails only for a cause")]
    PolicyKept,
    #[strum(to_string = "once faults stop, the job ends")]
    NoHang,
    #[strum(to_string = "when the job ends, nothing of it is left")]
    NothingLeft,
    #[strum(to_string = "all ranks find a checkpoint due at the same call")]
    SameCall,
    #[strum(to_string = "a restore uses one complete, verified checkpoint for all ranks")]
    SoundRestore,
    #[strum(to_string = "a committed checkpoint is safe until a newer one is")]
    SafeCheckpoint,
    #[strum(to_string = "memory holds a bounded number of checkpoints")]
    BoundedMemory,
    #[strum(to_string = "a finished migration and a drained host cost nothing")]
    FreeMigration,
    #[strum(to_string = "one head acts at a time, and only on what its successor will know")]
    OneHead,
    #[strum(
        to_string = "no resume uses a torn restart file, or leaves one for the program to select"
    )]
    NoTornResume,
    #[strum(to_string = "messages arrive once and in order, and a call fails only for a cause")]
    OrderedMessages,
    #[strum(to_string = "no call waits for ever on a dead peer or in a revoked group")]
    NoBlockedCall,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "broken rule ({}): {}", self.rule, self.detail)
    }
}

/// What really ended a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Finished,
    /// A fault made it exit 0 before its work was done.
    Quit,
    /// It saved on request and exited, with work left.
    StoppedOnRequest,
    Struck,
    /// It died because its neighbour had.
    Victim,
    Signalled,
    Unstartable,
    /// By its daemon.
    Stopped,
    /// By its guardian.
    Fenced,
    /// With its daemon.
    Vanished,
}

struct Incarnation {
    epoch: Epoch,
    generation: Epoch,
    daemon: HostId,
    runs: bool,
    was_told_to_end: bool,
    fate: Option<Fate>,
    was_reported: bool,
    is_hung: bool,
    /// Collectives entered, and lines of output written and delivered.
    entered: u32,
    written: u32,
    delivered: u32,
}

#[derive(Default)]
struct DaemonRecord {
    place: Place,
    running: u32,
    /// It knows the job, and has not been let go.
    is_heir: bool,
    has_ended: bool,
    is_lost: bool,
    told_dead: RankSet,
}

#[derive(Default)]
pub struct Rules {
    policy: OnFailure,
    max_restarts: Option<u32>,
    has_time_limit: bool,
    has_journal: bool,
    violation: Option<Violation>,
    /// The newest of each rank, and those before them.
    newest: Vec<Option<Incarnation>>,
    replaced: BTreeMap<Proc, Incarnation>,
    daemons: Vec<DaemonRecord>,
    generation: Epoch,
    running: u32,
    orders: Arc<Orders>,
    event_epoch: Epoch,
    /// For each collective, the members that it completed without.
    absent: BTreeMap<u32, RankSet>,
    commands: BTreeMap<Ticket, Term>,
    /// The hosts that a fault has struck or cut off from the head.
    troubled: Places,
    /// Something has happened that can hide which of two failures came first.
    pub is_ambiguous: bool,
    head_troubled: bool,
    is_unfit: bool,
    hung: Option<Proc>,
    any_quit: bool,
    /// Under `continue`, the ranks of lost hosts. No daemon may be left to be told of them.
    lost_ranks: RankSet,
    restarts: u32,
    restarts_since_fault: usize,
    /// A rank has died, or a host has been lost.
    has_cause: bool,
    /// An operator, a migration or a prediction has asked for a restart.
    may_restart_unhurt: bool,
    may_stop: bool,
    pub interruptions: u32,
    checkpoints: Checkpoints,
    /// The step of the restart file that each epoch began with.
    resumed_steps: BTreeMap<Epoch, u32>,
    migrations: Migrations,
    heads: Heads,
    messages: Messages,
}

impl Rules {
    pub fn new(scenario: &Scenario) -> Self {
        let (job, cluster) = (&scenario.job, &scenario.cluster);
        // A network or clocks that are this bad are a fault in themselves.
        let is_unfit = cluster.link.latency * 400 > job.host_timeout
            || cluster.login * 4 > job.host_timeout.max(std::time::Duration::from_secs(30))
            || cluster.link.bandwidth < 1_000_000
            || job.journalling != Journalling::Off
                && cluster.storage.latency * 400 > job.host_timeout;
        Self {
            policy: job.recovery.on_failure,
            max_restarts: job.recovery.max_restarts,
            has_journal: job.journalling != Journalling::Off,
            has_time_limit: job.time_limit.is_some(),
            is_unfit,
            heads: Heads::new(job.journalling == Journalling::Failover),
            is_ambiguous: is_unfit,
            checkpoints: Checkpoints::new(&job.checkpoints, is_unfit),
            ..Self::default()
        }
    }

    pub fn hold(&self) -> bool {
        self.violation.is_none()
    }

    pub fn verdict(self) -> Option<Violation> {
        self.violation
    }

    fn broken(&mut self, rule: Rule, detail: String) {
        self.violation.get_or_insert(Violation { rule, detail });
    }

    fn record(&mut self, proc: Proc) -> Option<&mut Incarnation> {
        let newest = self.newest.get_mut(proc.rank.0 as usize)?.as_mut();
        newest.filter(|newest| newest.epoch == proc.epoch).or_else(|| self.replaced.get_mut(&proc))
    }

    fn incarnations(&self) -> impl Iterator<Item = (Proc, &Incarnation)> {
        let newest = (0..).map(Rank).zip(&self.newest).filter_map(|(rank, record)| {
            record.as_ref().map(|record| (Proc { rank, epoch: record.epoch }, record))
        });
        newest.chain(self.replaced.iter().map(|(proc, record)| (*proc, record)))
    }

    pub fn troubled(&mut self, places: &Places, head: bool) {
        self.troubled |= places;
        self.is_ambiguous = true;
        self.head_troubled |= head;
    }

    pub fn struck(&mut self, action: &Action) {
        self.restarts_since_fault = 0;
        self.heads.struck(action);
        if matches!(action, Action::FillDisk | Action::StallDisk) && self.has_journal {
            self.troubled(&Places::new(), true);
        }
        match action {
            Action::Checkpoint { stop } => self.may_stop |= stop,
            Action::Restart(from) => {
                self.may_restart_unhurt = true;
                self.checkpoints.rollbacks.extend(from);
            }
            Action::FillDisk => self.checkpoints.storage_troubled = true,
            Action::Partition { .. }
            | Action::SlowLink(_)
            | Action::FreezeHost
            | Action::FreezeDaemon => self.checkpoints.is_split = true,
            _ => {}
        }
    }

    pub fn asked(&mut self, head: Term, ticket: Ticket) {
        self.commands.insert(ticket, head);
    }

    pub fn replied(&mut self, ticket: Ticket) {
        if self.commands.remove(&ticket).is_none() {
            self.broken(Rule::TrueReports, "a command was answered twice".into());
        }
    }

    pub fn run_ended(&mut self, job_ended: bool, daemon_left_on: Option<&str>) {
        if !job_ended && self.hung.is_none() {
            self.check_pending_calls();
        }
        match (job_ended, daemon_left_on, self.hung) {
            (false, _, Some(Proc { rank, .. })) => self.broken(
                Rule::NoHang,
                format!("the job waits for ever for rank {rank}, which hangs; give it a `timeout` or a `hang-timeout`"),
            ),
            (false, ..) => self.broken(Rule::NoHang, "the job hangs".into()),
            (true, Some(host), _) => {
                self.broken(Rule::NothingLeft, format!("a daemon or a head stays on {host}"));
            }
            (true, None, _) => {}
        }
    }
}
