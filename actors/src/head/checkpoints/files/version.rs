//! One version of a file or directory that the program wrote, and the evidence that it is complete.
//!
//! That a file is closed proves nothing: programs close it while an exception unwinds, reopen it
//! for each field, and write it in turns. [`Version::is_proven`] has the whole rule.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    FileMember, FileName, FileSeal, FileShape, HostId, HostSet, InspectResult, WriteCounts,
};

use super::rewrite::ChangedSamples;

/// So many later saves show that a program writes fewer files from now on, and that no rank lags.
const SUCCESSORS_FOR_MISSING_PARTS: u32 = 12;

/// The state of the job, as far as the evidence depends on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    /// The hosts that have ranks, and those of them that are lost.
    pub hosts: HostSet,
    pub lost_hosts: HostSet,
    /// The hosts see only their own writes.
    pub has_many_kernels: bool,
    pub has_many_ranks: bool,
    /// A checkpoint may be accepted for its likeness to the previous one. That is the weakest
    /// evidence, so it never decides where a job resumes after a failure that comes unannounced.
    pub accepts_shape: bool,
    /// A directory may be accepted because the program has rewritten all of it.
    pub accepts_rewritten_tree: bool,
    pub is_epoch_ending: bool,
    /// Every rank exited with status 0.
    pub is_finished: bool,
    /// Every rank exited by itself after a request or SIGTERM, and nothing failed before that.
    pub is_clean_stop: bool,
}

/// What a version is compared with: the newest proven one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Reference {
    pub bytes: u64,
    pub shape: FileShape,
    pub write_count: u32,
    /// It had all the files of the one before it, and at least its size.
    pub is_steady: bool,
}

impl Reference {
    pub fn new(
        seal: &FileSeal,
        shape: FileShape,
        write_count: u32,
        previous: Option<&Self>,
    ) -> Self {
        let is_steady = previous.is_some_and(|previous| {
            shape.file_count >= previous.shape.file_count
                && seal.bytes >= previous.compute_min_bytes(true)
        });
        Self { bytes: seal.bytes, shape, write_count, is_steady }
    }

    /// Returns the smallest size that is not doubtful. Numbers in text vary by a few digits.
    fn compute_min_bytes(&self, is_steady: bool) -> u64 {
        self.bytes.saturating_sub(if is_steady { (self.bytes / 64).max(2) } else { self.bytes / 4 })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inspection {
    pub request_id: u64,
    pub pending_hosts: HostSet,
    pub is_any_rank_dead: bool,
    pub sealed: Option<(FileSeal, FileMember)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Status {
    Uninspected,
    Inspecting(Inspection),
    /// With the result, for which no host had a writer.
    Inspected(Inspection),
    /// The inspection gave no seal. It is repeated after further activity.
    Unsealable,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    /// Rises with the order of creation.
    pub id: u64,
    /// Counts the saves of its series in this epoch, so it is the same on all ranks.
    pub ordinal: u32,
    pub name: FileName,
    pub initial_numbers: Vec<f64>,
    /// Each host that wrote it, with its counts at its last close.
    pub writers: BTreeMap<HostId, WriteCounts>,
    pub busy_hosts: HostSet,
    pub status: Status,
    /// It is still under its name. Otherwise only a private copy can hold it.
    pub is_present: bool,
    /// Its name had an earlier version in this epoch.
    pub is_rewrite: bool,
    /// [`Version::count_writes`] of the version before it.
    pub previous_write_count: Option<u32>,

    /// It was written again after it had been closed with some content.
    pub was_reopened: bool,
    pub was_moved_in: bool,
    pub is_published: bool,
    /// The program began it after a request or SIGTERM.
    pub is_response: bool,
    pub is_overwritten: bool,
    /// The later versions, under other names, that have begun since its last write.
    pub successor_count: u32,
    /// Hosts of other kernels have reported all that they did before the evidence.
    pub is_confirmed: bool,
    /// Part of the name of its private copy.
    pub copy_id: u64,
    /// Its sealed state before its last write, which may turn out to have begun a new version.
    pub previous_state: Option<Box<Version>>,
    pub changed_samples: ChangedSamples,
    /// The next write has repeated the changes of its last one.
    pub is_rewritten_in_place: bool,
}

impl Version {
    pub fn count_writes(&self) -> u32 {
        self.writers.values().map(|counts| counts.version).sum()
    }

    pub fn get_sealed(&self) -> Option<&(FileSeal, FileMember)> {
        match &self.status {
            Status::Inspected(inspection) => inspection.sealed.as_ref(),
            _ => None,
        }
    }

    pub fn has_content(&self) -> bool {
        self.get_sealed().is_some_and(|(seal, _)| seal.bytes > 0)
    }

    pub fn is_inspecting(&self) -> bool {
        matches!(self.status, Status::Inspecting(_))
    }

    /// Where versions must be skipped, the lowest goes first. All ranks then keep the same saves.
    pub fn compute_priority(&self) -> (bool, u32) {
        (self.is_inspecting(), self.ordinal.trailing_zeros())
    }

    pub fn build_reference(&self, previous: Option<&Reference>) -> Option<Reference> {
        self.get_sealed()
            .map(|(seal, member)| Reference::new(seal, member.shape, self.count_writes(), previous))
    }

    /// Whether other hosts may write it without this host's knowledge.
    pub fn has_unseen_writers(&self, conditions: &Conditions) -> bool {
        conditions.has_many_kernels && self.name.rank.is_none()
    }

    /// Discards the seal and the evidence, because a writer is still at work.
    pub fn invalidate(&mut self) {
        self.status = Status::Uninspected;
        (self.is_published, self.is_confirmed, self.successor_count) = (false, false, 0);
    }

    /// A new version under its name has begun on `host`.
    pub fn record_replacement(&mut self, host: HostId) {
        // Fortran writes the first record of a new version before it truncates the file.
        if let Some(previous) = self.previous_state.take()
            && self.busy_hosts == HostSet::one(host)
            && self.count_writes() == previous.count_writes()
        {
            *self = *previous;
        }
        if std::mem::take(&mut self.is_present)
            && matches!(&self.status, Status::Inspecting(_) if !self.is_confirmed)
            && self.writers.keys().next() != Some(&host)
        {
            // The host that is reading it does not notice the change.
            self.status = Status::Unsealable;
        }
    }

    /// Keeps the sealed state, before a write changes it. `allocate_id` gives a new `copy_id`.
    pub fn save_state(&mut self, allocate_id: impl FnOnce() -> u64) {
        if self.get_sealed().is_some() {
            let free_id =
                self.previous_state.take().map_or_else(allocate_id, |state| state.copy_id);
            self.previous_state = Some(self.clone().into());
            (self.copy_id, self.changed_samples) = (free_id, ChangedSamples::default());
        }
    }

    /// Call this when it has been sealed. Returns its previous state if that was a whole save.
    pub fn split_rewritten_state(&mut self) -> Option<Version> {
        let (previous, (seal, member)) = (self.previous_state.as_ref()?, self.get_sealed()?);
        let (previous_seal, previous_member) = previous.get_sealed()?;
        if seal.bytes != previous_seal.bytes || self.count_writes() != previous.count_writes() + 1 {
            return None;
        }
        let changed_samples = ChangedSamples::compute(&previous_member.samples, &member.samples);
        let is_rewrite = previous.changed_samples.is_repeated_by(&changed_samples);
        self.changed_samples = changed_samples;
        let previous = self.previous_state.take_if(|_| is_rewrite)?;
        Some(Version { is_present: false, is_rewritten_in_place: true, ..*previous })
    }

    /// Whether a seal could make it proven now.
    pub fn has_evidence(&self, conditions: &Conditions) -> bool {
        self.is_published
            || self.is_overwritten
            || self.is_rewritten_in_place
            || self.successor_count > 0
            || self.is_response && conditions.is_clean_stop
            || conditions.accepts_shape
    }

    /// Whether the program has finished it. `has_unique_name` if each save has a name of its own.
    pub fn is_proven(
        &self,
        reference: Option<&Reference>,
        has_unique_name: bool,
        conditions: &Conditions,
    ) -> bool {
        let Status::Inspected(Inspection {
            sealed: Some((seal, member)), is_any_rank_dead, ..
        }) = &self.status
        else {
            return false;
        };
        let shape = &member.shape;
        if !self.is_present && member.copy.is_none() || shape.file_count == 0 {
            return false;
        }
        // A rank without data may have an empty file, but only a later save shows that.
        let is_empty = seal.bytes == 0;
        if is_empty && self.name.rank.is_none() {
            return false;
        }
        let is_full_size = reference.is_none_or(|reference| {
            shape.file_count >= reference.shape.file_count
                && seal.bytes >= reference.compute_min_bytes(reference.is_steady)
        });
        let has_all_writes =
            self.previous_write_count.is_none_or(|count| self.count_writes() >= count);
        let has_unseen_writers = self.has_unseen_writers(conditions);
        // The kernel closes the files of a process that dies.
        let was_closed_by_program = !is_any_rank_dead || conditions.is_finished;

        // A rank that lags behind the others leaves a file missing, a hole or a short file.
        let lacks_part = conditions.has_many_ranks
            && self.name.rank.is_none()
            && reference.is_some_and(|reference| {
                let has_fewer_writes =
                    !shape.is_directory && self.count_writes() < reference.write_count;
                reference.is_steady
                    && (shape.file_count < reference.shape.file_count
                        || has_fewer_writes
                            && (!is_full_size || shape.zero_run > reference.shape.zero_run))
            });
        let is_doubtful =
            !is_full_size && !self.is_published || !shape.is_directory && !has_all_writes;
        let by_successor = self.successor_count
            >= if lacks_part { SUCCESSORS_FOR_MISSING_PARTS } else { 1 + u32::from(is_doubtful) };
        let by_overwriting = self.is_overwritten
            && (is_full_size || self.is_published)
            && has_all_writes
            && (conditions.accepts_rewritten_tree || !shape.is_directory)
            && (self.previous_write_count.is_some() || !(shape.is_directory || has_unseen_writers));
        let by_publication =
            self.is_published && is_full_size && (was_closed_by_program || !has_unseen_writers);
        // What a program's working directory holds depends on where it has stopped.
        let may_shrink = shape.is_directory && !has_unique_name;
        let by_response =
            self.is_response && conditions.is_clean_stop && (is_full_size || may_shrink);
        let by_shape = conditions.accepts_shape
            && was_closed_by_program
            && if shape.is_directory { has_unique_name } else { self.count_writes() == 1 }
            && has_all_writes
            && reference.is_some_and(|Reference { shape: expected, .. }| {
                shape.layout_hash == expected.layout_hash && shape.zero_run <= expected.zero_run
            });
        by_successor
            || by_overwriting
            || self.is_rewritten_in_place
            || !is_empty && (by_publication || by_response || by_shape)
    }

    /// Stops waiting for lost hosts. A writer on one shows in the events of its kernel, if any
    /// other host shares that.
    pub fn abandon_lost_hosts(&mut self, conditions: &Conditions) {
        let Status::Inspecting(inspection) = &self.status else { return };
        for host in (&inspection.pending_hosts & &conditions.lost_hosts).iter() {
            let result = match self.has_unseen_writers(conditions) {
                true => InspectResult::Changed,
                false => InspectResult::NoWriter { are_ranks_alive: false, sealed: None },
            };
            self.record_inspection(host, result);
        }
    }

    /// Takes in one host's response to the current inspection. Returns the error that it reports.
    pub fn record_inspection(&mut self, host: HostId, result: InspectResult) -> Option<String> {
        let is_writer_unseen = self.writers.len() > 1;
        let Status::Inspecting(inspection) = &mut self.status else { return None };
        match result {
            InspectResult::NoWriter { are_ranks_alive, sealed } => {
                inspection.is_any_rank_dead |= !are_ranks_alive;
                inspection.sealed = inspection.sealed.take().or(sealed.map(|sealed| *sealed));
                inspection.pending_hosts.remove(host);
                if inspection.pending_hosts.is_empty() {
                    self.status = Status::Inspected(std::mem::take(inspection));
                }
            }
            // That writer belongs to the version that has replaced it.
            InspectResult::HasWriter
                if !self.is_present && (self.is_confirmed || !is_writer_unseen) =>
            {
                let result = InspectResult::NoWriter { are_ranks_alive: true, sealed: None };
                return self.record_inspection(host, result);
            }
            InspectResult::HasWriter => {
                self.invalidate();
                self.status = Status::Unsealable;
            }
            InspectResult::Changed => self.status = Status::Unsealable,
            InspectResult::Failed(error) => {
                self.status = Status::Unsealable;
                return Some(error);
            }
        }
        None
    }
}
