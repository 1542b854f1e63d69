//! The tables that only a simulation needs: `[cluster]`, `[job]` and `[workload]`.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{CommandFactory, Parser};
use stanchion_protocol::{
    FileRequest, HostId, HostSpec, JobSpec, Journalling, MAX_HOSTS, MAX_RANKS, Peer, Program, Reach,
};

use super::saving::{self, Saving};
use super::table::Table;
use crate::cli::checkpointing::Checkpointing;
use crate::cli::policy::{Policy, rank_count};
use crate::text::quoted;

const MAX_SNAPSHOT: ByteSize = ByteSize::tib(1);
/// Options of `run` that hold a command or concern one.
const NOT_MODELLED: [&str; 3] = ["resume-with", "finished-if", "resume-other-program"];

#[derive(Clone, Debug)]
pub struct Cluster {
    /// The host on which the head runs, if it has no machine of its own.
    pub head: Option<String>,
    /// As under `--launcher local`: the head can kill any daemon.
    pub is_local: bool,
    pub slots: u32,
    pub link: Link,
    /// Of the file system that all hosts share.
    pub storage: Link,
    /// From the start of a login until the daemon runs.
    pub login: Duration,
    /// Each host's clock is fast or slow by up to so many millionths.
    pub drift: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub latency: Duration,
    /// Bytes a second.
    pub bandwidth: u64,
}

#[derive(Clone, Debug)]
pub struct Workload {
    /// How long each rank computes.
    pub work: Duration,
    /// The ranks join, exchange addresses, and meet after each step.
    pub mpi: bool,
    pub steps: u32,
    /// A step takes each rank up to this much longer.
    pub imbalance: Duration,
    /// Of output, from each rank in each step.
    pub lines: u32,
    /// Each rank fetches its neighbour's address from that one's host.
    pub fetches: bool,
    /// The SDK messages that each rank sends to its neighbour after each step.
    pub message_count: u32,
    /// A rank revokes the group of a call that reports a failed peer.
    pub revokes: bool,
    /// A rank exits with status 1 when its neighbour dies.
    pub victims: bool,
    /// A rank that exits with a failure status raises an exception first, as in PyTorch.
    pub prints_tracebacks: bool,
    /// The time from a rank's own exception to its exit.
    pub teardown: Duration,
    pub ignores_sigterm: bool,
    /// The MPI library cannot go on without a dead rank.
    pub lacks_ulfm: bool,
    /// Of each rank. With it, the ranks use the SDK.
    pub checkpoint_size: Option<u64>,
    /// How long a checkpoint holds a rank up, where that is not the time to copy it.
    pub checkpoint_pause: Option<Duration>,
    /// What the program takes before it joins.
    pub start_up: Duration,
    /// What the program takes after it has finalized.
    pub wind_down: Duration,
    /// The work between two calls of `checkpoint_due`.
    iteration: Duration,
    /// Under `checkpoint-files`, the program saves after each step.
    pub saving: Saving,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct JobOptions {
    #[arg(long, value_parser = rank_count())]
    ranks: Option<u32>,
    #[arg(long, default_value = "sim")]
    name: String,
    #[arg(long, default_value = "ssh", ignore_case = true, value_parser = ["ssh", "slurm", "local"])]
    launcher: String,
    #[arg(long, action = clap::ArgAction::Set, ignore_case = true, value_parser = clap::builder::BoolishValueParser::new(), default_value_t = false)]
    head_failover: bool,
    #[arg(long)]
    state_dir: Option<String>,
    #[command(flatten)]
    policy: Policy,
    #[command(flatten)]
    checkpointing: Checkpointing,
}

impl Link {
    const USUAL: Self = Self { latency: Duration::from_micros(100), bandwidth: 1_250_000_000 };

    const STORAGE: Self = Self { latency: Duration::from_millis(1), bandwidth: 1_000_000_000 };

    pub fn time_for(self, bytes: u64) -> Duration {
        Duration::from_nanos((bytes as f64 * 1e9 / self.bandwidth as f64) as u64)
    }

    pub(super) fn read(table: &Table, latency: Duration) -> Result<Self> {
        Self { latency, ..Self::USUAL }.amended(table, ["latency", "bandwidth"])
    }

    fn amended(self, table: &Table, [latency_key, bandwidth_key]: [&str; 2]) -> Result<Self> {
        let bandwidth = |text: &str| match text.trim_end_matches("/s").parse::<ByteSize>() {
            Ok(size) if size.0 >= 1000 => Ok(size.0),
            _ => Err(format!("{} is no bandwidth; write 1kB/s or more", quoted(text))),
        };
        let bandwidth = table.read(bandwidth_key, |entry| entry.parse(bandwidth))?;
        Ok(Self {
            latency: table.duration(latency_key)?.unwrap_or(self.latency),
            bandwidth: bandwidth.unwrap_or(self.bandwidth),
        })
    }
}

/// Also returns whether `job` sets `resume`.
pub fn read(cluster: &Table, job: &Table) -> Result<(Cluster, JobSpec, bool)> {
    let keys = ["hosts", "slots", "rack", "head", "latency", "bandwidth", "login", "drift-ppm"];
    let storage_keys = ["storage-latency", "storage-bandwidth"];
    cluster.allow(&[&keys[..], &storage_keys].concat(), "in [cluster]")?;
    let options = JobOptions::read(job)?;
    let slots = cluster.number("slots", 1..=MAX_RANKS)?;
    let rack = cluster.number("rack", 1..=MAX_HOSTS)?;
    let is_local = options.launcher.eq_ignore_ascii_case("local");
    let host = |number: u32| HostSpec {
        slots,
        group: rack.map(|size| format!("rack{}", number.div_ceil(size))),
        reach: if is_local { Reach::Local } else { Reach::Remote },
        ..HostSpec::named(format!("h{number}"))
    };
    let count = cluster.number("hosts", 1..=MAX_HOSTS)?.unwrap_or(1);
    let hosts: Vec<_> = (1..=count).map(host).collect();
    let head = cluster.read("head", |entry| {
        let name = entry.text()?;
        let at = hosts.iter().position(|host| host.name.eq_ignore_ascii_case(&name));
        at.ok_or_else(|| {
            entry.error(format!("there is no host {}; the last is h{count}", quoted(&name)))
        })
    })?;
    let program = Program { ranks: options.ranks.unwrap_or(0), ..Program::default() };
    let mut spec = JobSpec {
        name: options.name,
        programs: vec![Program { argv: vec!["workload".into()], ..program }],
        hosts,
        journalling: match (options.head_failover, options.state_dir) {
            (true, _) => Journalling::Failover,
            (false, Some(_)) => Journalling::On,
            (false, None) => Journalling::Off,
        },
        ..JobSpec::default()
    };
    let line = if job.line > 0 { job.line } else { cluster.line };
    options
        .policy
        .apply(&mut spec)
        .and_then(|()| options.checkpointing.apply(&mut spec))
        .map_err(|error| anyhow!("line {line}: {error}"))?;
    // The rest is as `run` arranges it.
    let is_ssh = options.launcher.eq_ignore_ascii_case("ssh");
    spec.launch_through_tree = is_ssh && !spec.tree.is_flat();
    match head {
        Some(0) if count == 1 && !is_local && spec.journalling == Journalling::Off => {
            spec.hosts[0].reach = Reach::Embedded
        }
        Some(at) if is_ssh && spec.tree.parent(HostId(at as u32)) == Peer::Head => {
            spec.hosts[at].reach = Reach::Local;
        }
        _ => {}
    }
    let cluster = Cluster {
        head: head.map(|at| spec.hosts[at].name.clone()),
        is_local,
        slots: slots.unwrap_or(1),
        link: Link::read(cluster, Link::USUAL.latency)?,
        storage: Link::STORAGE.amended(cluster, storage_keys)?,
        login: cluster.duration("login")?.unwrap_or(Duration::from_millis(100)),
        drift: cluster.number("drift-ppm", 0..=100_000)?.unwrap_or(50),
    };
    let files = spec.checkpoints.files.as_ref();
    let is_resumed = job.flag("resume")?;
    ensure!(
        !is_resumed || files.is_some(),
        "line {line}: `resume` is simulated only with `checkpoint-files`"
    );
    ensure!(
        files.is_none_or(|files| matches!(files.request, None | Some(FileRequest::File(_)))),
        "line {line}: `checkpoint-request` is simulated only as file:PATH"
    );
    Ok((cluster, spec, is_resumed))
}

impl JobOptions {
    fn read(table: &Table) -> Result<Self> {
        let mut command = Self::command();
        if let Some(entry) = NOT_MODELLED.iter().find_map(|key| table.get(key)) {
            return Err(entry
                .error("a simulated job runs no command; its program is described by [workload]"));
        }
        let known: Vec<_> = command
            .get_arguments()
            .filter_map(clap::Arg::get_long)
            .filter(|key| !NOT_MODELLED.contains(key))
            .collect();
        table.allow(&known, "in [job]")?;
        let mut arguments = Vec::new();
        for entry in table.entries().iter().filter(|entry| entry.key != "resume") {
            let argument = format!("--{}={}", entry.key, entry.joined()?);
            // Alone first, so that an error has its line.
            if let Err(error) = command.try_get_matches_from_mut([&argument])
                && error.kind() != clap::error::ErrorKind::MissingRequiredArgument
            {
                let text = error.to_string();
                let words = text.trim_start_matches("error: ").split_whitespace();
                return Err(entry.error(words.collect::<Vec<_>>().join(" ")));
            }
            arguments.push(argument);
        }
        Ok(Self::try_parse_from(arguments)?)
    }
}

impl Workload {
    pub fn step(&self) -> Duration {
        (self.work / self.steps).max(Duration::from_nanos(1))
    }

    /// In each step.
    pub fn iterations(&self) -> u64 {
        (self.step().as_nanos() / self.iteration.as_nanos().max(1)).max(1) as u64
    }

    pub(super) fn read(table: &Table) -> Result<Self> {
        let keys = [
            "work",
            "kind",
            "steps",
            "imbalance",
            "lines",
            "fetches",
            "messages",
            "revokes",
            "victims",
            "tracebacks",
            "teardown",
            "ignores-sigterm",
            "lacks-ulfm",
            "checkpoint-size",
            "checkpoint-pause",
            "start-up",
            "wind-down",
            "iteration",
        ];
        table.allow(&[&keys[..], &saving::KEYS].concat(), "in [workload]")?;
        let mpi =
            table.read("kind", |kind| kind.choice(&[("mpi", true), ("independent", false)]))?;
        let size = |text: &str| match text.parse::<ByteSize>() {
            Ok(size) if size <= MAX_SNAPSHOT => Ok(size.0),
            _ => Err(format!("{} is no size up to 1TiB; write one like 512MiB", quoted(text))),
        };
        // Otherwise a rank that is replaced alone would be steps behind its peers.
        if let Some(entry) = table.get("messages")
            && mpi == Some(false)
            && table.get("checkpoint-size").is_none()
        {
            return Err(entry.error("independent ranks need `checkpoint-size` to send messages"));
        }
        Ok(Self {
            checkpoint_size: table.read("checkpoint-size", |entry| entry.parse(size))?,
            checkpoint_pause: table.duration("checkpoint-pause")?,
            wind_down: table.duration("wind-down")?.unwrap_or_default(),
            start_up: table.duration("start-up")?.unwrap_or_default(),
            iteration: table.duration("iteration")?.unwrap_or(Duration::from_secs(1)),
            work: table.duration("work")?.unwrap_or(Duration::from_secs(3600)),
            saving: Saving::read(table)?,
            mpi: mpi.unwrap_or(true),
            steps: table.number("steps", 1..=1_000_000)?.unwrap_or(1),
            imbalance: table.duration("imbalance")?.unwrap_or(Duration::from_millis(1)),
            lines: table.number("lines", 0..=1000)?.unwrap_or(0),
            fetches: table.flag("fetches")?,
            message_count: table.number("messages", 0..=1000)?.unwrap_or(0),
            revokes: table.flag("revokes")?,
            victims: table.flag("victims")?,
            prints_tracebacks: table.flag("tracebacks")?,
            teardown: table.duration("teardown")?.unwrap_or_default(),
            lacks_ulfm: table.flag("lacks-ulfm")?,
            ignores_sigterm: table.flag("ignores-sigterm")?,
        })
    }
}
