//! What the processes of a host show about the writers of restart files: that a file is another
//! program's, or that its writer has crashed inside a wrapper.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use stanchion_protocol::{JobId, Time};

use crate::os::crash_monitor::CrashMonitor;
use crate::os::writers::has_foreign_writer;

/// A program that saves on request may crash before its first write is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A crash may be found before the event of the write that preceded it.
const CRASH_MARGIN: Duration = Duration::from_secs(1);

pub struct FileWriters {
    job: JobId,
    foreign_roots: HashSet<OsString>,
    crash_monitor: CrashMonitor,
    last_save: Time,
    /// Set if the program may be asked for checkpoints.
    pub next_poll: Option<Time>,
}

impl FileWriters {
    pub fn new(job: JobId, has_request: bool) -> Self {
        let (foreign_roots, crash_monitor, last_save) = Default::default();
        Self {
            job,
            foreign_roots,
            crash_monitor,
            last_save,
            next_poll: has_request.then_some(Time::ZERO),
        }
    }

    pub fn poll_processes(&mut self, now: Time) {
        self.crash_monitor.poll(now);
        self.next_poll = self.next_poll.map(|_| now + POLL_INTERVAL);
    }

    /// Call this when a save of `root` begins at `path`. Returns true if another program writes it.
    /// A writer that has closed it already cannot be identified.
    pub fn detect_foreign_save(&mut self, now: Time, root: &OsString, path: &Path) -> bool {
        let is_foreign = has_foreign_writer(self.job, path);
        if is_foreign {
            self.foreign_roots.insert(root.clone());
        } else {
            self.last_save = now;
            self.poll_processes(now);
        }
        is_foreign
    }

    /// Whether `root` is another program's. It no longer is once it `is_removed`.
    pub fn check_foreign(&mut self, root: &OsString, is_removed: bool) -> bool {
        if is_removed { self.foreign_roots.remove(root) } else { self.foreign_roots.contains(root) }
    }

    /// Whether a process inside a rank has crashed since the last save began.
    pub fn has_hidden_crash(&mut self, now: Time) -> bool {
        self.poll_processes(now);
        self.crash_monitor.last_crash.is_some_and(|time| time + CRASH_MARGIN >= self.last_save)
    }
}
