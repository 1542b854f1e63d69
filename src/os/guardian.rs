//! Each head and daemon is two processes, so that one is left to clean up when the other is killed.
//!
//! The *guardian* is the process that was started. It passes signals and the terminal's input on,
//! enforces the lease, and adopts all orphans. The *worker*, its child, runs the actors. It has a
//! process group and a name of its own, so that `kill -9 %1` or `killall` does not hit both.

use std::cell::Cell;
use std::ffi::CStr;
use std::io::{self, IsTerminal, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use stanchion_protocol::{ExitStatus, Signal, Time};

use super::children::reap;
use super::job_dir::JobDir;
use super::signals::{self, ORPHANED, Signals};
use super::{clock, processes};

pub(super) const DAEMON_GUARDIAN: &CStr = c"stanchion-guard";

/// No signal says that a running job has been brought to the foreground.
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);

/// What a worker needs for itself and one rank.
const FEWEST_FILES: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// With `has_heirs` the daemons below it outlive it, unless it says otherwise.
    Head {
        reads_stdin: bool,
        has_heirs: bool,
    },
    Daemon,
}

pub enum Side {
    Worker(Guardian, Signals),
    /// The worker has ended so, and nothing of the job is left here.
    Guardian(ExitStatus),
}

/// A worker's hold on its guardian.
pub struct Guardian {
    pub pid: u32,
    pub dir: JobDir,
    lease: OwnedFd,
    pub spares_descendants: Cell<bool>,
}

/// Forks. Call this before any thread starts.
pub fn split(
    role: Role,
    make_dir: impl FnOnce() -> anyhow::Result<JobDir>,
) -> anyhow::Result<Side> {
    let open_files = process::getrlimit(process::Resource::Nofile).current;
    anyhow::ensure!(
        open_files.is_none_or(|limit| limit >= FEWEST_FILES),
        "at least {FEWEST_FILES} open files are needed; raise `ulimit -n`"
    );
    // From here on, no signal but SIGKILL can leave the directory behind.
    let signals = Signals::take_over()?;
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    let lease = time::timerfd_create(TimerfdClockId::Boottime, flags)?;
    let is_relayed =
        matches!(role, Role::Head { reads_stdin: true, .. }) && io::stdin().is_terminal();
    let relay = is_relayed.then(io::pipe).transpose()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    if role == Role::Daemon {
        rustix::thread::set_name(DAEMON_GUARDIAN)?;
    }
    let spares_descendants = matches!(role, Role::Head { has_heirs: true, .. }).into();
    let guardian =
        Guardian { pid: std::process::id(), dir: make_dir()?, lease, spares_descendants };
    // SAFETY: the process has one thread.
    match unsafe { libc::fork() } {
        -1 => {
            let error = anyhow::Error::new(io::Error::last_os_error());
            guardian.clean_up();
            Err(error.context("cannot start a process; `ulimit -u` may be too low"))
        }
        0 => {
            process::set_child_subreaper(Some(process::getpid()))?;
            process::setpgid(None, None)?;
            process::set_parent_process_death_signal(process::Signal::from_named_raw(ORPHANED.0))?;
            if !guardian.is_alive() {
                signals::send(std::process::id(), ORPHANED);
            }
            rustix::thread::set_name(if role == Role::Daemon {
                c"stn-daemon"
            } else {
                c"stn-head"
            })?;
            if let Some((typed, _)) = relay {
                rustix::stdio::dup2_stdin(typed)?;
            }
            Ok(Side::Worker(guardian, signals))
        }
        worker => {
            if let Some((_, to_worker)) = relay {
                _ = std::thread::Builder::new().spawn(|| relay_terminal(to_worker));
            }
            let status = guardian.watch(worker as u32, &signals);
            for pid in guardian.clean_up() {
                let host = super::host_name();
                _ = writeln!(
                    io::stderr(),
                    "stanchion: process {pid} on {host} cannot be killed, and outlives the job"
                );
            }
            Ok(Side::Guardian(status))
        }
    }
}

impl Guardian {
    pub fn is_alive(&self) -> bool {
        Pid::as_raw(process::getppid()) as u32 == self.pid
    }

    /// A job may end while Ctrl-Z holds it.
    pub fn wake(&self) {
        if self.is_alive() {
            signals::send(self.pid, Signal::CONT);
        }
    }

    /// The guardian kills all that the worker has started at this time, unless it is put off.
    pub fn set_lease(&self, until: Time) {
        let once = Itimerspec { it_interval: Default::default(), it_value: clock::timespec(until) };
        time::timerfd_settime(&self.lease, TimerfdTimerFlags::ABSTIME, &once)
            .expect("the timer and the time are valid");
    }

    /// Ends every process below the calling one, and removes the job's files. Both sides do this.
    /// Returns the processes that cannot be killed.
    pub fn clean_up(&self) -> Vec<u32> {
        self.dir.record_held_files();
        let survivors =
            processes::kill_descendants(std::process::id(), |_| self.spares_descendants.get());
        reap().for_each(drop);
        _ = self.dir.remove();
        survivors
    }

    fn watch(&self, worker: u32, signals: &Signals) -> ExitStatus {
        loop {
            let mut watched =
                [PollFd::new(&signals.0, PollFlags::IN), PollFd::new(&self.lease, PollFlags::IN)];
            _ = poll(&mut watched, None);
            if rustix::io::read(&self.lease, &mut [0; 8]).is_ok() {
                self.dir.record_held_files();
                processes::kill_descendants(worker, |_| false);
            }
            while let Ok((signal, _)) = Signals::take(&signals.0) {
                if signal != Signal::CHLD {
                    signals::relay(worker, signal);
                } else if let Some((_, status)) = reap().find(|(pid, _)| *pid == worker) {
                    return status;
                }
            }
        }
    }
}

/// Only the foreground process group may read the terminal, and the worker is never in it.
pub(super) fn relay_terminal(mut to_worker: PipeWriter) -> io::Result<()> {
    let terminal = io::stdin();
    let is_still_there = || rustix::termios::tcgetpgrp(&terminal).is_ok();
    let mut typed = [0; 4096];
    loop {
        match rustix::io::read(&terminal, &mut typed) {
            Ok(0) => return Ok(()),
            Ok(count) => to_worker.write_all(&typed[..count])?,
            Err(Errno::IO | Errno::AGAIN) if is_still_there() => {
                std::thread::sleep(FOREGROUND_CHECK)
            }
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
