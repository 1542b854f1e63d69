//! Reduces one host's file system events to the [`FileActivity`] that the head needs.
//!
//! The Linux driver runs it beside inotify, so that a tree of many files costs the daemon a few
//! messages. It reports what happened, and leaves the conclusions to the head.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::time::Duration;

use stanchion_protocol::{FileActivity, FileName, Rank, Time, WriteCounts};

/// How many names are tracked for each rank. A write to an older one counts as a new version.
const MAX_TRACKED_NAMES: usize = 16;
/// A directory is reported closed after a quiet time, which only saves checksums of partial trees.
const QUIET_TIME: Duration = Duration::from_millis(2);
const QUIET_TIME_PER_FILE: Duration = Duration::from_micros(20);

/// Identifies a file within one checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(pub u64);

impl FileId {
    /// The checkpoint is this one file.
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Debug, PartialEq)]
pub enum FileEvent {
    /// The name was made by a link or by a file's creation. A write shows the latter.
    Published,
    /// It was renamed from a name that does not match.
    MovedIn,
    /// The file was made, replaced, or found in a new directory.
    Created(FileId),
    /// `is_truncated` if the content that it had when it was last closed has been discarded.
    Written {
        file: FileId,
        is_truncated: bool,
    },
    /// By a process that had it open for writing.
    Closed(FileId),
    /// A file of a directory tree was deleted, or renamed from this name.
    Unlinked {
        file: FileId,
        is_renamed: bool,
    },
    RenamedFrom(FileName),
    Removed,
}

struct Entry {
    name: FileName,
    /// A [`FileActivity::Closed`] is still to be reported.
    is_busy: bool,
    is_published: bool,
    /// Files were deleted since the last report of a write.
    is_shrinking: bool,
    last_event: Time,
    open_files: BTreeSet<FileId>,
    written_files: BTreeSet<FileId>,
    /// Files of the previous version that this one has yet to replace.
    stale_files: BTreeSet<FileId>,
    /// The longest time between two events of this version.
    max_gap: Duration,
    counts: WriteCounts,
    /// The next close has been counted already.
    is_counted: bool,
}

#[derive(Default)]
pub struct FileTracker {
    entries: BTreeMap<OsString, Entry>,
    /// The roots of each rank, oldest first.
    roots: BTreeMap<Option<Rank>, VecDeque<OsString>>,
    busy_roots: BTreeSet<OsString>,
    /// The root that each rank removed last, with its [`WriteCounts::total`].
    removed_roots: BTreeMap<Option<Rank>, (OsString, u32)>,
    pub reports: Vec<(FileName, FileActivity)>,
    /// Roots that are no longer tracked, whose resources the driver may free.
    pub expired_roots: Vec<OsString>,
}

impl Entry {
    fn is_directory(&self) -> bool {
        !self.written_files.contains(&FileId::ROOT)
    }

    fn compute_deadline(&self) -> Option<Time> {
        let quiet_time = match self.is_directory() {
            true => QUIET_TIME + QUIET_TIME_PER_FILE * self.written_files.len() as u32,
            false => Duration::ZERO,
        };
        self.open_files.is_empty().then_some(self.last_event + quiet_time)
    }

    fn count_close(&mut self) {
        if !std::mem::take(&mut self.is_counted) {
            self.counts.version += 1;
            self.counts.total += 1;
        }
    }
}

impl FileTracker {
    pub fn handle_event(&mut self, now: Time, name: &FileName, event: FileEvent) {
        match event {
            FileEvent::Published => self.publish(now, name),
            FileEvent::MovedIn => {
                self.publish(now, name);
                self.reports.push((name.clone(), FileActivity::MovedIn));
            }
            FileEvent::Created(file) => {
                // No close follows a link or a rename. A write shows that it is still open.
                self.record_write(now, name, file, true);
                self.record_close(name, file);
                self.get_entry(&name.root).is_counted = true;
            }
            FileEvent::Written { file, is_truncated } => {
                self.record_write(now, name, file, is_truncated);
            }
            FileEvent::Closed(file) => self.record_close(name, file),
            FileEvent::Unlinked { file, is_renamed } => self.record_unlink(name, file, is_renamed),
            FileEvent::RenamedFrom(old_name) => self.record_rename(&old_name, name),
            FileEvent::Removed => {
                self.remove_entry(name);
                self.reports.push((name.clone(), FileActivity::Deleted));
            }
        }
        if let Some(entry) = self.entries.get_mut(&name.root) {
            entry.last_event = now;
            if entry.is_busy && !self.busy_roots.contains(&name.root) {
                self.busy_roots.insert(name.root.clone());
            }
        }
    }

    /// Whether `event` begins a save of `name`, as far as can be told without handling it.
    pub fn begins_save(&self, name: &FileName, event: &FileEvent) -> bool {
        match event {
            FileEvent::Published
            | FileEvent::MovedIn
            | FileEvent::Written { file: FileId::ROOT, is_truncated: true } => true,
            FileEvent::Created(_) | FileEvent::Written { .. } => {
                !self.entries.contains_key(&name.root)
            }
            _ => false,
        }
    }

    /// Whether `root` is closed, and has not been written since its total count was `write_count`.
    pub fn is_unchanged(&self, root: &OsStr, write_count: u32) -> bool {
        self.entries
            .get(root)
            .is_none_or(|entry| !entry.is_busy && entry.counts.total == write_count)
    }

    /// Returns the time at which [`Self::report_closed`] next has something to report.
    pub fn compute_deadline(&self) -> Option<Time> {
        self.busy_roots.iter().filter_map(|root| self.entries[root].compute_deadline()).min()
    }

    /// Reports each name that has no open file and has been quiet until `now`.
    pub fn report_closed(&mut self, now: Time) {
        self.report_closed_if(|entry| entry.compute_deadline().is_some_and(|time| time <= now));
    }

    /// After lost events, a close may never be seen.
    pub fn forget_open_files(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.open_files.clear());
    }

    /// Reports every name as closed, once no rank is left.
    pub fn report_all_closed(&mut self) {
        self.report_closed_if(|_| true);
    }

    fn report_closed_if(&mut self, predicate: impl Fn(&Entry) -> bool) {
        self.busy_roots.retain(|root| {
            let entry = self.entries.get_mut(root).expect("a busy root has an entry");
            if !predicate(entry) {
                return true;
            }
            if std::mem::take(&mut entry.is_shrinking) {
                self.reports.push((entry.name.clone(), FileActivity::Modified));
            }
            if entry.is_directory() {
                entry.counts.version = entry.written_files.len() as u32;
            }
            entry.is_busy = false;
            self.reports.push((entry.name.clone(), FileActivity::Closed(entry.counts)));
            false
        });
    }

    fn get_entry(&mut self, root: &OsStr) -> &mut Entry {
        self.entries.get_mut(root).expect("a version of it has begun")
    }

    fn remove_entry(&mut self, name: &FileName) -> Option<Entry> {
        self.busy_roots.remove(&name.root);
        self.roots.entry(name.rank).or_default().retain(|root| *root != name.root);
        let entry = self.entries.remove(&name.root)?;
        self.removed_roots.insert(name.rank, (name.root.clone(), entry.counts.total));
        Some(entry)
    }

    fn insert_entry(&mut self, entry: Entry) {
        let roots = self.roots.entry(entry.name.rank).or_default();
        roots.push_back(entry.name.root.clone());
        if roots.len() > MAX_TRACKED_NAMES
            && let Some(oldest_root) = roots.pop_front()
        {
            self.busy_roots.remove(&oldest_root);
            self.entries.remove(&oldest_root);
            self.expired_roots.push(oldest_root);
        }
        self.entries.insert(entry.name.root.clone(), entry);
    }

    /// Starts a version of `name`, and returns the previous one.
    fn begin_version(&mut self, now: Time, name: &FileName, is_published: bool) -> Option<Entry> {
        // The head must know which versions were closed before this one began.
        self.report_closed_if(|entry| entry.name.rank == name.rank && entry.open_files.is_empty());
        let previous = self.remove_entry(name);
        let removed = self.removed_roots.get(&name.rank).filter(|(root, _)| *root == name.root);
        let total = removed.map_or(0, |(_, total)| *total);
        self.insert_entry(Entry {
            name: name.clone(),
            is_busy: true,
            is_published,
            is_shrinking: false,
            last_event: now,
            open_files: BTreeSet::new(),
            written_files: BTreeSet::new(),
            stale_files: BTreeSet::new(),
            max_gap: Duration::ZERO,
            counts: WriteCounts { version: 0, total },
            is_counted: false,
        });
        self.reports.push((name.clone(), FileActivity::Created { is_published }));
        if is_published || previous.is_none() {
            self.reports.push((name.clone(), FileActivity::Overwritten));
        }
        previous
    }

    fn publish(&mut self, now: Time, name: &FileName) {
        self.begin_version(now, name, true);
        let entry = self.get_entry(&name.root);
        entry.written_files.insert(FileId::ROOT);
        entry.count_close();
        entry.is_counted = true;
    }

    /// A version lasts until one of its own files is written from the start again.
    fn record_write(&mut self, now: Time, name: &FileName, file: FileId, is_rewrite: bool) {
        let is_new_version = self
            .entries
            .get(&name.root)
            .is_none_or(|entry| is_rewrite && entry.written_files.contains(&file));
        if is_new_version && let Some(previous) = self.begin_version(now, name, false) {
            // A repeated file in the middle of a save is no boundary between two saves.
            let follows_save = file == FileId::ROOT || now - previous.last_event > previous.max_gap;
            if follows_save && previous.open_files.iter().all(|open| *open == file) {
                self.get_entry(&name.root).stale_files = previous.written_files;
            }
        }
        let entry = self.entries.get_mut(&name.root).expect("a version of it has begun");
        if !entry.is_busy || entry.is_published || entry.is_shrinking {
            self.reports.push((name.clone(), FileActivity::Modified));
        }
        entry.is_counted &= !is_rewrite;
        (entry.is_busy, entry.is_published, entry.is_shrinking) = (true, false, false);
        entry.max_gap = entry.max_gap.max(now - entry.last_event);
        entry.open_files.insert(file);
        entry.written_files.insert(file);
        if is_rewrite && entry.stale_files.remove(&file) && entry.stale_files.is_empty() {
            self.reports.push((name.clone(), FileActivity::Overwritten));
        }
    }

    fn record_close(&mut self, name: &FileName, file: FileId) {
        let Some(entry) = self.entries.get_mut(&name.root) else { return };
        if entry.open_files.remove(&file) {
            entry.count_close();
        } else if !entry.is_busy || entry.is_published {
            (entry.is_busy, entry.is_published, entry.is_counted) = (true, false, false);
            self.reports.push((name.clone(), FileActivity::Reopened));
        }
    }

    fn record_unlink(&mut self, name: &FileName, file: FileId, is_renamed: bool) {
        let Some(entry) = self.entries.get_mut(&name.root) else {
            return self.reports.push((name.clone(), FileActivity::Deleted));
        };
        entry.open_files.remove(&file);
        if is_renamed {
            entry.written_files.remove(&file);
            entry.stale_files.remove(&file);
        }
        // It is either the removal of a temporary file or the start of the whole tree's.
        if !entry.is_busy || entry.is_published {
            (entry.is_busy, entry.is_published, entry.is_shrinking) = (true, false, true);
            self.reports.push((name.clone(), FileActivity::Deleted));
        }
    }

    fn record_rename(&mut self, old_name: &FileName, name: &FileName) {
        self.report_closed_if(|entry| entry.name == *old_name && entry.open_files.is_empty());
        self.remove_entry(name);
        self.reports.push((name.clone(), FileActivity::Renamed(old_name.clone().into())));
        if let Some(entry) = self.remove_entry(old_name) {
            if !entry.open_files.is_empty() {
                self.reports.push((name.clone(), FileActivity::Modified));
            }
            let is_published = entry.open_files.is_empty();
            self.insert_entry(Entry { name: name.clone(), is_busy: true, is_published, ..entry });
        }
    }
}

#[cfg(test)]
mod tests;
