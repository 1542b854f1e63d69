//! A worker's child processes: it starts them, and reaps them and the orphans that it adopts.
//!
//! Starting happens on threads, since an `execve` may wait long for a file server. Nothing else in a
//! worker may wait for a child, so `std::process::Command` is of no use there.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rustix::process::{WaitOptions, wait};
use stanchion_protocol::{ExitStatus, Signal, StartError};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};

pub use super::exec::{Recipe, Started};
use super::exec::{Starter, starters};
use super::{processes, segments, signals};

/// A second thread starts one process while the first waits for another's `execve`.
const THREADS: usize = 2;
/// Of a process that another parent reaps, no signal tells.
const RECHECK: Duration = Duration::from_millis(50);
/// How often all of `/proc` may be read, however many ranks wait for their groups.
const CENSUS: Duration = Duration::from_millis(500);
/// Time for what a finished rank left running, such as a `tee`, to finish too.
const LINGER: Duration = Duration::from_millis(250);

type Order = (Recipe, oneshot::Sender<Result<Started, StartError>>);

pub struct Children {
    /// The number under which a rank finds its socket.
    pub socket_fd: RawFd,
    /// Each thread takes one.
    starters: Arc<Mutex<Vec<Starter>>>,
    threads: Cell<usize>,
    orders: mpsc::Sender<Order>,
    queue: Arc<Mutex<mpsc::Receiver<Order>>>,
    starting: Cell<usize>,
    awaited: RefCell<HashMap<u32, oneshot::Sender<ExitStatus>>>,
    /// Those that may have ended before their start was reported.
    unclaimed: RefCell<HashMap<u32, ExitStatus>>,
    reaped: Notify,
    living_groups: RefCell<Option<(Instant, HashSet<u32>)>>,
}

/// The children that have ended since the last call.
pub(super) fn reap() -> impl Iterator<Item = (u32, ExitStatus)> {
    std::iter::from_fn(|| {
        let (pid, status) = wait(WaitOptions::NOHANG).ok()??;
        let code = || ExitStatus::Code(status.exit_status().unwrap_or(0) as u8);
        let signal = status.terminating_signal().map(|number| ExitStatus::Signal(Signal(number)));
        let pid = pid.as_raw_nonzero().get() as u32;
        signal.inspect(|_| segments::note_killed(pid));
        Some((pid, signal.unwrap_or_else(code)))
    })
}

impl Children {
    pub fn new() -> io::Result<Self> {
        let (setting, starters) = starters(THREADS)?;
        let (orders, queue) = mpsc::channel();
        Ok(Self {
            socket_fd: setting.socket_fd,
            starters: Arc::new(starters.into()),
            threads: Cell::new(0),
            orders,
            queue: Arc::new(queue.into()),
            starting: Cell::new(0),
            awaited: RefCell::default(),
            unclaimed: RefCell::default(),
            reaped: Notify::new(),
            living_groups: RefCell::default(),
        })
    }

    fn add_thread(&self) -> io::Result<()> {
        let (starters, queue) = (self.starters.clone(), self.queue.clone());
        let next = move || queue.lock().ok()?.recv().ok();
        let work = move || {
            let Some(mut starter) = starters.lock().ok().and_then(|mut all| all.pop()) else {
                return;
            };
            while let Some((recipe, reply)) = next() {
                _ = reply.send(starter.start(&recipe));
            }
        };
        std::thread::Builder::new().stack_size(256 << 10).spawn(work)?;
        self.threads.update(|count| count + 1);
        Ok(())
    }

    /// The process, and how it will end. The future must not be dropped half way.
    pub async fn start(
        &self,
        recipe: Recipe,
    ) -> Result<(Started, oneshot::Receiver<ExitStatus>), StartError> {
        let threads = self.threads.get();
        let wants_thread = threads < THREADS && threads <= self.starting.get();
        if wants_thread && self.add_thread().is_err() && threads == 0 {
            return Err(recipe.image.explain(rustix::io::Errno::AGAIN));
        }
        let (reply, started) = oneshot::channel();
        self.starting.update(|count| count + 1);
        self.orders.send((recipe, reply)).expect("the queue lives as long as its sender");
        let started = started.await.expect("the threads never end");
        self.starting.update(|count| count - 1);
        let (tell, status) = oneshot::channel();
        let mut unclaimed = self.unclaimed.borrow_mut();
        if let Ok(Started { pid, .. }) = started {
            match unclaimed.remove(&pid) {
                Some(status) => _ = tell.send(status),
                None => _ = self.awaited.borrow_mut().insert(pid, tell),
            }
        }
        if self.starting.get() == 0 {
            unclaimed.clear();
        }
        Ok((started?, status))
    }

    /// Call this on SIGCHLD.
    pub fn reap(&self) {
        for (pid, status) in reap() {
            match self.awaited.borrow_mut().remove(&pid) {
                Some(waiter) => _ = waiter.send(status),
                None if self.starting.get() > 0 => {
                    _ = self.unclaimed.borrow_mut().insert(pid, status)
                }
                None => {}
            }
        }
        self.reaped.notify_waiters();
    }

    pub async fn group_ended(&self, leader: u32) {
        let began = Instant::now();
        while signals::group_exists(leader) && !self.has_only_zombies(leader, began) {
            _ = timeout(RECHECK, self.reaped.notified()).await;
        }
    }

    /// Waits until each of `pids` has exited. They need not be children of this process.
    pub async fn wait_for_exit(&self, pids: &[u32]) {
        while pids.iter().any(|pid| processes::stat(*pid).is_some_and(|stat| !stat.is_zombie)) {
            _ = timeout(RECHECK, self.reaped.notified()).await;
        }
    }

    /// A zombie stays in its group for as long as a parent outside the group neglects it.
    fn has_only_zombies(&self, leader: u32, awaited_since: Instant) -> bool {
        if awaited_since.elapsed() < CENSUS {
            return false;
        }
        let mut census = self.living_groups.borrow_mut();
        census.take_if(|(taken, _)| taken.elapsed() >= CENSUS);
        let (_, living) =
            census.get_or_insert_with(|| (Instant::now(), processes::living_groups()));
        !living.contains(&leader)
    }

    fn is_awaited(&self, pid: u32) -> bool {
        self.awaited.borrow().contains_key(&pid)
    }

    /// Kills the processes that have outlived the child that started them.
    pub fn kill_orphans(&self) {
        processes::kill_descendants(std::process::id(), |pid| self.is_awaited(pid));
    }

    /// The same with SIGTERM first. That waits up to `grace` for orphans that are still at work.
    pub async fn end_orphans(&self, grace: Duration) {
        let began = Instant::now();
        let (mut active_time, mut signal_time) = (began, None::<Instant>);
        while signal_time.is_none_or(|time| time.elapsed() < grace) {
            let orphans = processes::descendants(std::process::id(), |pid| self.is_awaited(pid));
            if orphans.is_empty() {
                return;
            }
            if began.elapsed() < grace && orphans.iter().any(|pid| processes::is_active(*pid)) {
                active_time = Instant::now();
            }
            if signal_time.is_none() && active_time.elapsed() >= LINGER {
                signal_time = Some(Instant::now());
                for pid in orphans {
                    signals::send(pid, Signal::TERM);
                    signals::send(pid, Signal::CONT);
                }
            }
            _ = timeout(RECHECK, self.reaped.notified()).await;
        }
        self.kill_orphans();
    }
}
