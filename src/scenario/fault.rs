//! A `[[fault]]` table: what strikes whom, and when.

use std::time::Duration;

use anyhow::{Result, anyhow};
use stanchion_protocol::{
    Destination, JobSpec, MAX_RANKS, Notice, Prediction, Rank, RankSet, Seq, Signal,
};

use super::names::{HEAD, Names};
use super::table::{Entry, Table};
use super::{Link, Pattern, Trace};

/// The most times that one fault strikes, so that every scenario ends.
const MOST_TIMES: u32 = 100_000;

/// Each action's key, and the keys that may go with it.
const ACTIONS: [(&str, &[&str]); 29] = [
    ("kill-rank", &["signal", "dump", "status", "abort"]),
    ("kill-rank-on", &["signal", "dump", "status", "abort"]),
    ("hang-rank", &["unkillable"]),
    ("spawn", &["by"]),
    ("kill-daemon", &[]),
    ("evict-host", &[]),
    ("freeze-daemon", &["for"]),
    ("crash-host", &["for"]),
    ("freeze-host", &["for"]),
    ("remove-program", &[]),
    ("partition", &["for", "one-way", "spares-head"]),
    ("slow-link", &["for", "latency", "bandwidth"]),
    ("reset-link", &[]),
    ("kill-head", &[]),
    ("freeze-head", &["for"]),
    ("add-host", &[]),
    ("send-signal", &["ranks"]),
    ("kill", &[]),
    ("interrupt", &[]),
    ("pause", &["for"]),
    ("ps", &[]),
    ("checkpoint", &["stop"]),
    ("restart", &["from"]),
    ("migrate", &["onto", "near"]),
    ("drain", &["within"]),
    ("predict-fault", &["within"]),
    ("corrupt-checkpoint", &["ranks", "copies"]),
    ("fill-disk", &["for"]),
    ("stall-disk", &["for"]),
];
const TIMING: [&str; 7] = ["at", "on", "nth", "after", "every", "until", "times"];

#[derive(Clone, Debug)]
pub struct Fault {
    /// Its key and line in the file. A recorded fault has line 0.
    pub name: String,
    pub line: usize,
    pub when: When,
    pub times: u32,
    pub action: Action,
    pub target: Target,
    /// Without it, what the fault breaks stays broken.
    pub lasts: Option<Duration>,
}

#[derive(Clone, Debug)]
pub enum When {
    At(Duration),
    /// From the `nth` such event on.
    On {
        event: Pattern,
        nth: u32,
        after: Duration,
    },
    /// At random, with this mean time between strikes.
    Every {
        mean: Duration,
        from: Duration,
        until: Duration,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Job,
    Ranks(RankSet),
    Hosts(Vec<String>),
    RandomRank,
    RandomHost,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// With hosts as its target, the first rank on each.
    KillRank(Death),
    HangRank {
        unkillable: bool,
    },
    Spawn(u32),
    KillDaemon,
    /// SIGTERM to the command of a host that has joined by itself.
    EvictHost,
    FreezeDaemon,
    CrashHost,
    FreezeHost,
    RemoveProgram,
    /// Cuts the target off from `others`, or from all the rest. Unless it is named or spared, the
    /// head is on the larger side.
    Partition {
        others: Option<Vec<String>>,
        one_way: bool,
        spares_head: bool,
    },
    SlowLink(Link),
    ResetLink,
    KillHead,
    FreezeHead,
    AddHost,
    SendSignal(Signal),
    /// The operator's `kill`.
    Kill,
    Interrupt(Signal),
    Pause,
    Ps,
    Checkpoint {
        stop: bool,
    },
    /// From this checkpoint, or else from the newest.
    Restart(Option<Seq>),
    Migrate(Destination),
    /// The hosts will fail after this time.
    Drain(Option<Duration>),
    PredictFault(Prediction),
    /// The target's snapshots in this checkpoint, or else in the newest.
    CorruptCheckpoint {
        seq: Option<Seq>,
        copies: Copies,
    },
    FillDisk,
    /// The shared file system does not answer the target's hosts, or any.
    StallDisk,
}

/// Of a snapshot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Copies {
    All,
    Directory,
    Memory,
    /// The one in the memory of the rank's own host.
    Home,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Death {
    /// The process is reaped only when its core has been dumped.
    Signal {
        signal: Signal,
        dump: Duration,
    },
    Exit(u8),
    Abort(i32),
}

impl Fault {
    /// The host crashes, and is added again once it is repaired. Times are in seconds.
    pub fn outage(host: &str, at: f64, repair: Option<f64>) -> impl Iterator<Item = Self> + use<> {
        let fault = |name: &str, action, at, lasts| Self {
            name: name.into(),
            line: 0,
            when: When::At(at),
            times: 1,
            action,
            target: Target::Hosts(vec![host.into()]),
            lasts,
        };
        let (at, repair) = (Duration::from_secs_f64(at), repair.map(Duration::from_secs_f64));
        let down = repair.map(|repair| repair.saturating_sub(Duration::from_millis(1)));
        let offer = repair.map(|repair| fault("add-host", Action::AddHost, at + repair, None));
        [fault("crash-host", Action::CrashHost, at, down)].into_iter().chain(offer)
    }

    /// The trace's hosts are the job's, in the order of their first faults.
    pub(super) fn read_trace(table: &Table, entry: &Entry, job: &JobSpec) -> Result<Vec<Self>> {
        table.allow(&["trace", "for"], "with a trace")?;
        let trace =
            Trace::read(entry.text()?.as_ref()).map_err(|e| entry.error(format!("{e:#}")))?;
        if trace.hosts as usize > job.hosts.len() {
            return Err(
                entry.error(format!("it names {} hosts, more than the job has", trace.hosts))
            );
        }
        let usual = table.duration("for")?.map(|repair| repair.as_secs_f64());
        // A host can be added again only when the job has given it up.
        let least = job.host_timeout.as_secs_f64() * 2.0;
        let outages = trace.faults.iter().flat_map(|fault| {
            let repair = fault.repair.or(usual).map(|repair| repair.max(least));
            Self::outage(&job.hosts[fault.host as usize].name, fault.at, repair)
        });
        Ok(outages.collect())
    }

    pub(super) fn read(table: &Table, names: &Names) -> Result<Self> {
        let actions = ACTIONS.map(|(name, _)| name);
        let companions = ACTIONS.iter().flat_map(|(_, keys)| keys.iter().copied());
        let mut known: Vec<_> = actions.into_iter().chain(TIMING).chain(companions).collect();
        known.sort_unstable();
        known.dedup();
        table.allow(&known, "in a fault")?;
        let entry = one_of(table, &actions)?;
        let companions = ACTIONS.iter().find(|(name, _)| *name == entry.key).map(|(_, keys)| *keys);
        let trigger =
            one_of(table, &["on", "every"]).or_else(|_| one_of(table, &["at", "on", "every"]))?;
        let (when, timing): (_, &[&str]) = match trigger.key.as_str() {
            "at" => (When::At(table.duration("at")?.unwrap_or_default()), &["at"]),
            "on" => (When::on(table, trigger, names)?, &["on", "nth", "after", "times"]),
            _ => (When::every(table, trigger)?, &["every", "at", "until", "times"]),
        };
        let fits = |key: &&str| timing.contains(key) || companions.is_some_and(|c| c.contains(key));
        let misfit = |other: &&Entry| other.key != entry.key && !fits(&other.key.as_str());
        if let Some(misfit) = table.entries().iter().find(misfit) {
            let with = if TIMING.contains(&misfit.key.as_str()) { trigger } else { entry };
            return Err(misfit.error(format!("it does not go with `{}`", with.key)));
        }
        let usual_times = if matches!(when, When::Every { .. }) { MOST_TIMES } else { 1 };
        let times = table.number("times", 1..=MOST_TIMES)?.unwrap_or(usual_times);
        let (action, target) = read_action(table, entry, names)?;
        let lasts = table.duration("for")?;
        let stops_job = matches!(action, Action::Pause | Action::FreezeHead | Action::StallDisk)
            || action == Action::FreezeHost && target.has_head();
        if stops_job && lasts.is_none() {
            return Err(entry.error("say with `for` how long it lasts"));
        }
        Ok(Self { name: entry.key.clone(), line: entry.line, when, times, action, target, lasts })
    }
}

impl Target {
    pub fn has_head(&self) -> bool {
        matches!(self, Self::Hosts(hosts) if hosts.iter().any(|host| host == HEAD))
    }
}

impl When {
    fn on(table: &Table, entry: &Entry, names: &Names) -> Result<Self> {
        Ok(Self::On {
            event: Pattern::read(entry, names)?,
            nth: table.number("nth", 1..=u32::MAX)?.unwrap_or(1),
            after: table.duration("after")?.unwrap_or_default(),
        })
    }

    fn every(table: &Table, entry: &Entry) -> Result<Self> {
        let mean = table.duration("every")?.filter(|mean| *mean >= Duration::from_millis(1));
        Ok(Self::Every {
            mean: mean.ok_or_else(|| entry.error("it must be at least 1ms"))?,
            from: table.duration("at")?.unwrap_or_default(),
            until: table.duration("until")?.unwrap_or(Duration::MAX),
        })
    }
}

fn one_of<'t, 'a>(table: &'t Table<'a>, keys: &[&str]) -> Result<&'t Entry<'a>> {
    let mut present = table.entries().iter().filter(|entry| keys.contains(&entry.key.as_str()));
    match (present.next(), present.next()) {
        (Some(entry), None) => Ok(entry),
        (Some(first), Some(second)) => {
            Err(second.error(format!("it does not go with `{}`; start a new [[fault]]", first.key)))
        }
        (None, _) => {
            Err(anyhow!("line {}: this fault needs one of {}", table.line, keys.join(", ")))
        }
    }
}

fn read_action(table: &Table, entry: &Entry, names: &Names) -> Result<(Action, Target)> {
    let says = |entry: &Entry, word: &str| entry.text().is_ok_and(|t| t.eq_ignore_ascii_case(word));
    let ranks = |entry: &Entry| match () {
        () if says(entry, "random") => Ok(Target::RandomRank),
        () if says(entry, "all") => Ok(Target::Job),
        () => names.ranks(entry).map(Target::Ranks),
    };
    let machines = || match says(entry, "random") {
        true => Ok(Target::RandomHost),
        false => names.hosts(entry).map(Target::Hosts),
    };
    let hosts = || match machines()? {
        target if target.has_head() => Err(entry.error("it takes hosts, and the head is none")),
        target => Ok(target),
    };
    let job = || match entry.flag()? {
        true => Ok(Target::Job),
        false => Err(entry.error("write `true`, or take the fault out")),
    };
    let seq = |entry: &Entry| entry.number(1..=u32::MAX).map(Seq);
    Ok(match entry.key.as_str() {
        "kill-rank" => (Action::KillRank(Death::read(table)?), ranks(entry)?),
        "kill-rank-on" => (Action::KillRank(Death::read(table)?), hosts()?),
        "hang-rank" => (Action::HangRank { unkillable: table.flag("unkillable")? }, ranks(entry)?),
        "spawn" => {
            let parent = table.read("by", ranks)?.unwrap_or(Target::Ranks(RankSet::range(0..1)));
            (Action::Spawn(entry.number(1..=MAX_RANKS)?), parent)
        }
        "kill-daemon" => (Action::KillDaemon, hosts()?),
        "evict-host" => (Action::EvictHost, hosts()?),
        "freeze-daemon" => (Action::FreezeDaemon, hosts()?),
        "crash-host" => (Action::CrashHost, machines()?),
        "freeze-host" => (Action::FreezeHost, machines()?),
        "remove-program" => (Action::RemoveProgram, hosts()?),
        "partition" => {
            let (target, others) = match &entry.items()[..] {
                [side, others] if side.is_list() || others.is_list() => {
                    let (side, others) = (names.hosts(side)?, names.hosts(others)?);
                    (Target::Hosts(side), Some(others))
                }
                [_] => (machines()?, None),
                _ => {
                    let example = r#"[["h1", "h2"], ["h3"]]"#;
                    return Err(entry.error(format!("give two lists of hosts, as in {example}")));
                }
            };
            let (one_way, spares_head) = (table.flag("one-way")?, table.flag("spares-head")?);
            (Action::Partition { others, one_way, spares_head }, target)
        }
        "slow-link" => {
            let latency = if table.get("bandwidth").is_some() { 0 } else { 500 };
            (Action::SlowLink(Link::read(table, Duration::from_millis(latency))?), machines()?)
        }
        "reset-link" => (Action::ResetLink, machines()?),
        "kill-head" => (Action::KillHead, job()?),
        "freeze-head" => (Action::FreezeHead, job()?),
        "add-host" if says(entry, "random") => return Err(entry.error("name the host")),
        "add-host" => (Action::AddHost, hosts()?),
        "send-signal" => {
            let target = table.read("ranks", ranks)?.unwrap_or(Target::Job);
            (Action::SendSignal(entry.parse(str::parse)?), target)
        }
        "kill" => (Action::Kill, ranks(entry)?),
        "interrupt" => (Action::Interrupt(entry.parse(str::parse)?), Target::Job),
        "pause" => (Action::Pause, job()?),
        "checkpoint" => (Action::Checkpoint { stop: table.flag("stop")? }, job()?),
        "restart" => (Action::Restart(table.read("from", seq)?), job()?),
        "migrate" => (Action::Migrate(read_destination(table, names)?), ranks(entry)?),
        "drain" => (Action::Drain(table.duration("within")?), hosts()?),
        "predict-fault" => {
            let notice = match table.duration("within")? {
                None => Notice::Unknown,
                Some(Duration::ZERO) => Notice::Imminent,
                Some(within) => Notice::Within(within),
            };
            let reason = "the scenario says so".into();
            (Action::PredictFault(Prediction { reason, notice }), hosts()?)
        }
        "corrupt-checkpoint" => {
            let is_newest = says(entry, "newest") || says(entry, "true");
            let named = || seq(entry).map_err(|_| entry.error("write \"newest\", or its number"));
            let seq = (!is_newest).then(named).transpose()?;
            let choices = [
                ("all", Copies::All),
                ("directory", Copies::Directory),
                ("memory", Copies::Memory),
                ("home", Copies::Home),
            ];
            let copies =
                table.read("copies", |entry| entry.choice(&choices))?.unwrap_or(Copies::All);
            let target = table.read("ranks", ranks)?.unwrap_or(Target::Ranks(RankSet::range(0..1)));
            (Action::CorruptCheckpoint { seq, copies }, target)
        }
        "fill-disk" => (Action::FillDisk, job()?),
        "stall-disk" if says(entry, "true") => (Action::StallDisk, Target::Job),
        "stall-disk" => (Action::StallDisk, machines()?),
        _ => (Action::Ps, job()?),
    })
}

fn read_destination(table: &Table, names: &Names) -> Result<Destination> {
    if table.get("onto").or(table.get("near")).is_none() {
        return Ok(Destination::Away);
    }
    let entry = one_of(table, &["onto", "near"])?;
    if entry.key == "near" {
        names.ranks(entry)?;
        return entry.number(0..=MAX_RANKS).map(|rank| Destination::Near(Rank(rank)));
    }
    match &names.hosts(entry)?[..] {
        [host] if host != HEAD => Ok(Destination::Onto(host.clone())),
        _ => Err(entry.error("name one host")),
    }
}

impl Death {
    fn read(table: &Table) -> Result<Self> {
        let ways = ["signal", "status", "abort"];
        if ways.iter().any(|way| table.get(way).is_some()) {
            one_of(table, &ways)?;
        }
        if let Some(status) = table.number("status", 0..=255)? {
            return Ok(Self::Exit(status as u8));
        }
        if let Some(code) = table.read("abort", |code| code.parse(str::parse))? {
            return Ok(Self::Abort(code));
        }
        let signal = table.read("signal", |signal| signal.parse(str::parse))?;
        let dump = table.duration("dump")?.unwrap_or_default();
        Ok(Self::Signal { signal: signal.unwrap_or(Signal::KILL), dump })
    }
}
