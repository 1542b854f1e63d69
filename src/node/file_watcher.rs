//! Watches the files that a host's ranks write in one epoch. One thread follows the events and one
//! reads the files, so that neither a large file nor a slow server delays the daemon.
//!
//! The daemon's effects and the reader's results enter the same queue as the events, behind all
//! that the kernel has queued. So each report has its true position among the program's writes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use stanchion_actors::daemon::FileEffect;
use stanchion_actors::file_tracker::{FileEvent, FileTracker};
use stanchion_protocol::{
    FilePolicy, FileReport, InspectRequest, InspectResult, JobId, Rank, RankSet,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::file_writers::FileWriters;
use crate::os::image::describe;
use crate::os::inotify::{self, RawEvent, Watch};
use crate::os::writers::WritableFiles;
use crate::os::{clock, processes};
use crate::store::pattern::Pattern;
use crate::store::restart_files;

/// The kernel merges repeated events meanwhile, so a program's writes wake no thread each.
const BATCH_INTERVAL: Duration = Duration::from_millis(1);

enum Item {
    Event(RawEvent),
    Report(FileReport),
    Inspect {
        request: Box<InspectRequest>,
        pids: Vec<u32>,
        are_ranks_alive: bool,
    },
    /// The private copy of the inspection with this `request_id` is made.
    Copied(u64),
    Sealed(Box<InspectRequest>, InspectResult),
    Flush {
        is_clean: bool,
    },
    Stop,
}

struct Queue {
    inotify: Arc<OwnedFd>,
    wakeup: OwnedFd,
    items: Mutex<Vec<Item>>,
}

impl Queue {
    fn new() -> io::Result<Self> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { inotify: inotify::open_inotify()?.into(), wakeup, items: Mutex::default() })
    }

    fn lock_with_events(&self) -> std::sync::MutexGuard<'_, Vec<Item>> {
        let mut items = self.items.lock().expect("a panic ends the process");
        inotify::read_events(&self.inotify, |event| items.push(Item::Event(event)));
        items
    }

    fn push_item(&self, item: Item) {
        self.lock_with_events().push(item);
        _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    /// Waits up to `timeout` for an item, and returns all that are there.
    fn wait_for_items(&self, timeout: Option<Duration>) -> io::Result<Vec<Item>> {
        let mut fds = [&*self.inotify, &self.wakeup].map(|fd| PollFd::new(fd, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        if rustix::io::read(&self.wakeup, &mut [0; 8]).is_err() {
            thread::sleep(BATCH_INTERVAL);
        }
        Ok(std::mem::take(&mut self.lock_with_events()))
    }
}

type SendReport = Arc<dyn Fn(FileReport) + Send + Sync>;

pub struct FileWatcher {
    /// `None` if it could not start.
    queue: Option<Arc<Queue>>,
    send_report: SendReport,
}

impl FileWatcher {
    /// Watches for `ranks`. `watching` is cancelled when they may start.
    pub fn start(
        job: JobId,
        policy: &FilePolicy,
        ranks: RankSet,
        send_report: impl Fn(FileReport) + Send + Sync + 'static,
        watching: &CancellationToken,
    ) -> Self {
        let (send_report, start_guard): (SendReport, _) =
            (Arc::new(send_report), watching.clone().drop_guard());
        let start_threads = || {
            let pattern = Arc::new(Pattern::new(policy).map_err(io::Error::other)?);
            let (queue, (seal_sender, seal_receiver)) = (Arc::new(Queue::new()?), mpsc::channel());
            let (reader_pattern, reader_queue) = (pattern.clone(), queue.clone());
            thread::Builder::new()
                .spawn(move || seal_files(&reader_pattern, &seal_receiver, &reader_queue))?;
            let event_loop = EventLoop {
                pattern,
                queue: queue.clone(),
                send_report: send_report.clone(),
                seal_sender,
                tracker: FileTracker::default(),
                seals: HashMap::new(),
                writers: FileWriters::new(job, policy.request.is_some()),
                first_rank: ranks.first(),
            };
            thread::Builder::new().spawn(move || event_loop.run(ranks, start_guard))?;
            io::Result::Ok(queue)
        };
        let queue =
            start_threads().map_err(|error| send_report(FileReport::CannotWatch(describe(error))));
        Self { queue: queue.ok(), send_report }
    }

    pub fn execute_effect(&self, effect: FileEffect) {
        let item = match effect {
            FileEffect::Watch(_) => return,
            FileEffect::Inspect { request, pids, are_ranks_alive } => {
                Item::Inspect { request, pids, are_ranks_alive }
            }
            FileEffect::ReportSignal { signal, is_stop, pids } => {
                let is_caught =
                    pids.into_iter().any(|pid| processes::is_caught_in_tree(pid, signal));
                Item::Report(FileReport::Signalled { is_stop, is_caught })
            }
            FileEffect::Flush { is_clean } => Item::Flush { is_clean },
        };
        match &self.queue {
            Some(queue) => queue.push_item(item),
            None => respond_without_watch(item, &self.send_report),
        }
    }
}

impl Drop for FileWatcher {
    fn drop(&mut self) {
        self.queue.iter().for_each(|queue| queue.push_item(Item::Stop));
    }
}

/// The head waits for these responses, even as the job ends for want of a watch.
fn respond_without_watch(item: Item, send_report: &SendReport) {
    match item {
        Item::Inspect { request, .. } | Item::Sealed(request, _) => {
            send_report(build_response(&request, InspectResult::Changed));
        }
        Item::Flush { .. } => send_report(FileReport::Flushed { is_clean: false }),
        _ => {}
    }
}

fn build_response(request: &InspectRequest, result: InspectResult) -> FileReport {
    FileReport::Inspected { request_id: request.request_id, rank: request.name.rank, result }
}

struct SealTask {
    request: Box<InspectRequest>,
    are_ranks_alive: bool,
    is_cancelled: Arc<AtomicBool>,
}

fn seal_files(pattern: &Pattern, tasks: &mpsc::Receiver<SealTask>, queue: &Queue) {
    for SealTask { request, are_ranks_alive, is_cancelled } in tasks {
        let on_copied = || queue.push_item(Item::Copied(request.request_id));
        let (name, copy) = (&request.name, request.copy.as_ref());
        let result = match restart_files::seal(pattern, name, copy, &is_cancelled, on_copied) {
            Ok(sealed) => InspectResult::NoWriter { are_ranks_alive, sealed: Some(sealed.into()) },
            Err(error) if restart_files::is_concurrent_change(&error) => InspectResult::Changed,
            Err(error) => {
                InspectResult::Failed(format!("cannot seal {:?}: {}", name.root, describe(error)))
            }
        };
        queue.push_item(Item::Sealed(request, result));
    }
}

/// A seal that is being computed.
struct PendingSeal {
    /// An event on this root cancels it. `None` once the private copy is made.
    root: Option<OsString>,
    is_cancelled: Arc<AtomicBool>,
}

struct EventLoop {
    pattern: Arc<Pattern>,
    queue: Arc<Queue>,
    send_report: SendReport,
    seal_sender: mpsc::Sender<SealTask>,
    tracker: FileTracker,
    seals: HashMap<u64, PendingSeal>,
    writers: FileWriters,
    /// One look at the processes serves all the files of a set.
    first_rank: Option<Rank>,
}

impl EventLoop {
    fn run(mut self, ranks: RankSet, start_guard: DropGuard) {
        let watch = Watch::new(self.queue.inotify.clone(), self.pattern.clone(), ranks);
        let kernel_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        (self.send_report)(FileReport::Watching(kernel_id));
        drop(start_guard);
        let mut watch = watch.map_err(|error| self.report_error(error)).ok();
        loop {
            if self.writers.next_poll.is_some_and(|time| time <= clock::now()) {
                self.writers.poll_processes(clock::now());
            }
            let deadline =
                self.tracker.compute_deadline().into_iter().chain(self.writers.next_poll).min();
            let timeout = deadline.map(|deadline| deadline - clock::now());
            let items = self.queue.wait_for_items(timeout).unwrap_or_default();
            let mut writable_files = None;
            for item in items {
                match (item, &mut watch) {
                    (Item::Stop, _) => return self.cancel_seals(|_| true),
                    (item, None) => respond_without_watch(item, &self.send_report),
                    (item, Some(active_watch)) => {
                        if let Err(error) =
                            self.handle_item(item, active_watch, &mut writable_files)
                        {
                            self.report_error(error);
                            watch = None;
                        }
                    }
                }
            }
            if let Some(watch) = &mut watch {
                watch.finish_batch();
                self.track_events(watch);
            }
            self.tracker.report_closed(clock::now());
            self.send_activity();
        }
    }

    fn report_error(&self, error: io::Error) {
        (self.send_report)(FileReport::CannotWatch(describe(error)));
    }

    fn cancel_seals(&self, predicate: impl Fn(&PendingSeal) -> bool) {
        for seal in self.seals.values().filter(|seal| predicate(seal)) {
            seal.is_cancelled.store(true, Ordering::Relaxed);
        }
    }

    fn track_events(&mut self, watch: &mut Watch) {
        for (name, event) in std::mem::take(&mut watch.events) {
            let old_root = if let FileEvent::RenamedFrom(old_name) = &event {
                &old_name.root
            } else {
                &name.root
            };
            self.cancel_seals(|seal| {
                seal.root.as_ref().is_some_and(|root| *root == name.root || root == old_root)
            });
            if self.writers.check_foreign(&name.root, event == FileEvent::Removed) {
                continue;
            }
            if self.tracker.begins_save(&name, &event)
                && name.rank.is_none_or(|rank| Some(rank) == self.first_rank)
                && self.writers.detect_foreign_save(
                    clock::now(),
                    &name.root,
                    &self.pattern.locate(&name.root),
                )
            {
                self.send_in_order(FileReport::Foreign(name.set.clone()));
                continue;
            }
            self.tracker.handle_event(clock::now(), &name, event);
        }
        self.tracker.expired_roots.drain(..).for_each(|root| watch.release_root(&root));
    }

    fn send_activity(&mut self) {
        for (name, activity) in self.tracker.reports.drain(..) {
            (self.send_report)(FileReport::Activity(name.into(), activity));
        }
    }

    fn send_in_order(&mut self, report: FileReport) {
        self.send_activity();
        (self.send_report)(report);
    }

    /// `writable_files` is one scan of the processes for all the inspections of a batch.
    fn handle_item(
        &mut self,
        item: Item,
        watch: &mut Watch,
        writable_files: &mut Option<WritableFiles>,
    ) -> io::Result<()> {
        match item {
            Item::Event(event) if event.is_overflow() => {
                tracing::warn!("files changed too fast to be followed; a checkpoint may be missed");
                self.cancel_seals(|seal| seal.root.is_some());
                self.tracker.forget_open_files();
                self.send_in_order(FileReport::Overflowed);
                watch.add_watches()?;
            }
            Item::Event(event) => {
                watch.translate_event(&event)?;
                self.track_events(watch);
            }
            Item::Report(report) => {
                self.writers.poll_processes(clock::now());
                self.send_in_order(report);
            }
            Item::Inspect { request, pids, are_ranks_alive } => {
                let writable_files = writable_files.get_or_insert_with(WritableFiles::scan);
                let has_writer = !writable_files
                    .find_writers(&self.pattern.locate(&request.name.root))
                    .is_empty();
                let are_ranks_alive = are_ranks_alive && !pids.into_iter().any(processes::is_dying);
                self.start_inspection(request, has_writer, are_ranks_alive);
            }
            Item::Copied(request_id) => {
                _ = self.seals.entry(request_id).and_modify(|seal| seal.root = None)
            }
            Item::Sealed(request, result) => {
                let seal = self.seals.remove(&request.request_id);
                let is_valid = seal.is_some_and(|seal| !seal.is_cancelled.load(Ordering::Relaxed));
                self.send_in_order(build_response(
                    &request,
                    if is_valid { result } else { InspectResult::Changed },
                ));
            }
            Item::Flush { is_clean } => {
                let is_clean = is_clean && !self.writers.has_hidden_crash(clock::now());
                self.tracker.report_all_closed();
                self.send_in_order(FileReport::Flushed { is_clean });
            }
            Item::Stop => {}
        }
        Ok(())
    }

    fn start_inspection(
        &mut self,
        request: Box<InspectRequest>,
        has_writer: bool,
        are_ranks_alive: bool,
    ) {
        let result = match request.seals_at {
            Some(write_count) if !self.tracker.is_unchanged(&request.name.root, write_count) => {
                InspectResult::Changed
            }
            _ if has_writer => InspectResult::HasWriter,
            None => InspectResult::NoWriter { are_ranks_alive, sealed: None },
            Some(_) => {
                let is_cancelled = Arc::<AtomicBool>::default();
                let seal = PendingSeal {
                    root: Some(request.name.root.clone()),
                    is_cancelled: is_cancelled.clone(),
                };
                self.seals.insert(request.request_id, seal);
                _ = self.seal_sender.send(SealTask { request, are_ranks_alive, is_cancelled });
                return;
            }
        };
        self.send_in_order(build_response(&request, result));
    }
}
