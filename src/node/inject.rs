//! `run --inject`: a scenario's faults strike real processes, and its expectations judge the run.
//!
//! The head's process keeps the script. A fault on a host travels there as a letter, and the daemon
//! brings it on itself, so no login and no privilege is needed.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use stanchion_actors::timing::Timing;
use stanchion_actors::{HeadInput, RankInput};
use stanchion_protocol::{
    Command, Event, HostFault, HostSpec, JobSpec, RankSet, Reach, Reply, Signal, exit,
};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::desk::Desk;
use super::head::Launcher;
use crate::os::{processes, signals};
use crate::pmi::Desk as _;
use crate::scenario::{Action, Copies, Death, Drill, Expect, Fault, HEAD, Script, Strike};
use crate::store::directory::Directory;

/// How long a head that is about to be killed waits for its last messages to be written.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub struct Injector {
    script: RefCell<Script>,
    expect: Expect,
    events: RefCell<Vec<Event>>,
    began: Instant,
    news: Notify,
}

/// Reads the file, and refuses a fault that only a model can suffer.
pub fn read(path: &Path, job: &JobSpec) -> Result<Drill> {
    let drill = Drill::read(path, job)?;
    for fault in &drill.faults {
        if let Some(obstacle) = obstacle(fault, job) {
            let (file, Fault { line, name, .. }) = (path.display(), fault);
            bail!("{file}: line {line}: `{name}` cannot be injected into a real job: {obstacle}");
        }
    }
    Ok(drill)
}

fn obstacle(fault: &Fault, job: &JobSpec) -> Option<&'static str> {
    Some(match fault.action {
        Action::KillRank(Death::Signal { dump: Duration::ZERO, .. }) => return None,
        Action::KillRank(_) => "a real rank takes only a `signal`; `stanchion sim` can do the rest",
        Action::HangRank { unkillable: true } => "only `stanchion sim` has unkillable processes",
        Action::Partition { .. } | Action::SlowLink(_) | Action::ResetLink => {
            "Stanchion leaves the real network alone; use `freeze-host`, or `stanchion sim`"
        }
        Action::Spawn(_) | Action::RemoveProgram => {
            "Stanchion leaves the real program alone; use `stanchion sim`"
        }
        Action::EvictHost => "send SIGTERM to that host's command, or use `stanchion sim`",
        Action::FillDisk | Action::StallDisk => {
            "Stanchion leaves the real file system alone; use `stanchion sim`"
        }
        Action::CorruptCheckpoint { .. } if job.checkpoints.files.is_some() => {
            "Stanchion never changes a program's own files"
        }
        Action::CorruptCheckpoint { copies, .. } if copies != Copies::Directory => {
            "only `stanchion sim` damages memory; add `copies = \"directory\"`"
        }
        Action::CorruptCheckpoint { .. } if job.checkpoints.dir.is_none() => {
            "the job has no --checkpoint-dir"
        }
        Action::FreezeHost | Action::FreezeDaemon if is_embedded(job) && fault.lasts.is_none() => {
            "the head would freeze too, so say with `for` how long it lasts"
        }
        _ => return None,
    })
}

fn is_embedded(job: &JobSpec) -> bool {
    job.hosts[0].reach == Reach::Embedded
}

impl Injector {
    pub fn new(drill: Drill, job: &JobSpec) -> Self {
        Self {
            script: Script::new(&drill.faults, job, drill.seed).into(),
            expect: drill.expect,
            events: RefCell::default(),
            began: Instant::now(),
            news: Notify::new(),
        }
    }

    pub fn observe(&self, event: &Event) {
        self.script.borrow_mut().observe(self.began.elapsed(), event);
        self.events.borrow_mut().push(event.clone());
        self.news.notify_one();
    }

    async fn next_strike(&self) -> Strike {
        loop {
            if let Some(strike) = self.script.borrow_mut().take_due(self.began.elapsed()) {
                return strike;
            }
            let due = self.script.borrow().next_due();
            match due {
                Some(due) => _ = timeout_at(self.began + due, self.news.notified()).await,
                None => self.news.notified().await,
            }
        }
    }
}

impl Launcher {
    pub(super) async fn inject(self: Rc<Self>) {
        let Some(injector) = &self.injector else { return };
        loop {
            let strike = injector.next_strike().await;
            self.console.say(format!("stanchion: injecting {strike}"));
            self.strike(strike).await;
        }
    }

    /// The command's status, given the job's. A status that the scenario expects is a success.
    pub(super) fn verdict(&self, status: u8) -> u8 {
        let Some(Injector { script, expect, events, .. }) = &self.injector else { return status };
        let misses = expect.misses(&events.borrow(), Some(status));
        for line in script.borrow().unused().iter().chain(&misses) {
            self.console.say(format!("stanchion: {line}"));
        }
        match expect.exit {
            _ if !misses.is_empty() => status.max(exit::FAILED),
            Some(_) => 0,
            None => status,
        }
    }

    async fn strike(self: &Rc<Self>, strike: Strike) {
        let request = strike.command(self.job.size());
        let Strike { action, ranks, hosts, lasts, name } = strike;
        let is_heads = |host: &String| {
            host == HEAD || is_embedded(&self.job) && *host == self.job.hosts[0].name
        };
        let hits_head = hosts.iter().any(is_heads);
        // By then the host has long been given up, and staying longer could only outlive the job.
        let longest = Timing { host_timeout: self.job.host_timeout }.abandoned_after();
        let silence = lasts.filter(|lasts| hits_head || *lasts < longest).unwrap_or(longest);
        let command = |command| {
            let (reply, launcher, name) = (self.submit(command), self.clone(), name.clone());
            actix::spawn(async move {
                if let Ok(Reply::Refused(reason)) = reply.await {
                    launcher.console.say(format!("stanchion: the {name} did nothing: {reason}"));
                }
            });
        };
        let on_hosts = |fault| {
            for host in &hosts {
                let host = if is_heads(host) && is_embedded(&self.job) {
                    &self.job.hosts[0].name
                } else {
                    host
                };
                self.head.send(HeadInput::Inject(host.clone(), fault));
            }
        };
        match action {
            Action::KillHead => self.die().await,
            Action::FreezeHead => std::thread::sleep(lasts.unwrap_or_default()),
            Action::KillDaemon | Action::CrashHost if hits_head => self.die().await,
            Action::KillDaemon => on_hosts(HostFault::KillDaemon),
            Action::CrashHost => on_hosts(HostFault::Crash(longest)),
            Action::FreezeDaemon => on_hosts(HostFault::FreezeDaemon(silence)),
            Action::FreezeHost => {
                on_hosts(HostFault::Freeze(silence));
                if hits_head && !is_embedded(&self.job) {
                    // The letters to the other hosts leave first.
                    sleep(Duration::from_millis(1)).await;
                    std::thread::sleep(silence);
                }
            }
            Action::KillRank(Death::Signal { signal, .. }) if !hosts.is_empty() => {
                on_hosts(HostFault::SignalFirstRank(signal));
            }
            Action::KillRank(Death::Signal { signal, .. }) | Action::SendSignal(signal) => {
                command(Command::Signal { signal, ranks });
            }
            Action::HangRank { .. } => command(Command::Signal { signal: Signal::STOP, ranks }),
            Action::Kill => command(Command::Kill { ranks }),
            Action::Ps
            | Action::Checkpoint { .. }
            | Action::Restart(_)
            | Action::Migrate(_)
            | Action::Drain(_) => request.into_iter().for_each(command),
            Action::PredictFault(prediction) => {
                for host in hosts {
                    self.head.send(HeadInput::Predict(host, prediction.clone()));
                }
            }
            Action::CorruptCheckpoint { seq, .. } => {
                let directory = Directory::of(&self.job);
                let ranks = ranks.unwrap_or(RankSet::range(0..self.job.size()));
                if let Err(error) =
                    crate::store::spawn_blocking(move || directory.damage(seq, &ranks)).await
                {
                    self.console.say(format!("stanchion: the {name} did nothing: {error:#}"));
                }
            }
            Action::AddHost => {
                hosts.iter().for_each(|host| command(Command::AddHost(HostSpec::named(host))));
            }
            Action::Interrupt(signal) => self.head.send(HeadInput::Interrupt(signal)),
            Action::Pause => {
                self.head.send(HeadInput::Pause(self.replies.issue().0));
                let head = self.head.clone();
                actix::spawn(async move {
                    sleep(lasts.unwrap_or_default()).await;
                    head.send(HeadInput::Resume);
                });
            }
            Action::KillRank(_)
            | Action::Partition { .. }
            | Action::SlowLink(_)
            | Action::ResetLink
            | Action::EvictHost
            | Action::Spawn(_)
            | Action::FillDisk
            | Action::StallDisk
            | Action::RemoveProgram => unreachable!("it was refused before the job started"),
        }
    }

    /// As abrupt as SIGKILL for the daemons and the ranks, but the verdict reaches the guardian.
    async fn die(&self) {
        self.console.say("stanchion: the head was killed, and the job has ended with it".into());
        let status = self.verdict(exit::LOST);
        _ = timeout(LAST_WORDS, self.console.flush()).await;
        std::process::exit(status.into());
    }
}

/// Brings the fault on this daemon's own host.
pub(super) fn suffer(fault: HostFault, desk: &Desk) {
    let daemon = std::process::id();
    match fault {
        HostFault::KillDaemon => signals::send(daemon, Signal::KILL),
        HostFault::Crash(silence) => {
            processes::kill_descendants(daemon, |_| false);
            play_dead(silence);
            signals::send(daemon, Signal::KILL);
        }
        HostFault::Freeze(silence) => {
            let signal_all = |signal| {
                let all = processes::descendants(daemon, |_| false);
                all.into_iter().for_each(|pid| signals::send(pid, signal));
            };
            signal_all(Signal::STOP);
            play_dead(silence);
            signal_all(Signal::CONT);
        }
        HostFault::FreezeDaemon(silence) => play_dead(silence),
        HostFault::SignalFirstRank(signal) => {
            let first = desk.ranks.borrow().keys().min().copied();
            first.into_iter().for_each(|proc| desk.tell_rank(proc, RankInput::Signal(signal)));
        }
    }
}

/// Blocks the one thread that serves the links and the timers. It ends early when the login stops
/// reading this daemon's notices, so that the daemon does not outlive its job.
fn play_dead(silence: Duration) {
    let (notices, silence) = (std::io::stdout(), Timespec::try_from(silence).ok());
    _ = poll(&mut [PollFd::new(&notices, PollFlags::empty())], silence.as_ref());
}
