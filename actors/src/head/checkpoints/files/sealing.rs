//! From proven files to checkpoints, and what becomes of those afterwards.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    CheckpointId, EventKind, FileActivity, FileCommand, FileName, FileSet, Lane, Seq, Severity,
    ToDaemon,
};

use super::capture::ProvenSet;
use super::{Errand, Files};
use crate::head::checkpoints::ledger::Entry;
use crate::head::checkpoints::wishes::NO_LAST_CHECKPOINT;
use crate::head::recovery::Phase;
use crate::head::{Head, Out};

/// How many checkpoints are remembered. The files are the user's, and stay.
pub const SETS_KEPT: usize = 100;
/// How many of the newest are stored again with each commit, since a program may rename them.
const SETS_RECORDED: usize = 4;
/// How many of the newest keep their private copies.
const SETS_WITH_COPIES: usize = 2;

#[derive(Serialize, Deserialize)]
pub struct KnownSet {
    pub set: Arc<FileSet>,
    /// The number of checkpoints that led up to it.
    pub depth: u32,
    /// The program has not overwritten or deleted any of it.
    pub is_intact: bool,
    /// How often the program has failed after it was resumed from it, before it saved again.
    pub failure_count: u32,
}

impl KnownSet {
    fn iter_copies(&self) -> impl Iterator<Item = &String> {
        self.set.members.iter().filter_map(|member| member.copy.as_ref())
    }
}

/// The seals' way to storage. Slow storage gets the newest each time that it is free.
#[derive(Default, Serialize, Deserialize)]
pub struct Recording {
    is_busy: bool,
    is_stale: bool,
    /// The newest checkpoint that was last sent to storage.
    newest: Seq,
    durable: Seq,
}

impl Head {
    pub(super) fn count_set_members(&self) -> u32 {
        let is_per_rank = self.file_policy().is_some_and(|policy| policy.is_per_rank());
        if is_per_rank { self.launched_ranks().len() } else { 1 }
    }

    pub(super) fn format_copy_prefix(&self) -> String {
        format!("{}-", self.job.id.short())
    }

    pub(super) fn poll_capture(&mut self, out: &mut Out) {
        if self.orders.plan.is_none() {
            return;
        }
        let (conditions, member_count) = (self.build_conditions(), self.count_set_members());
        let copy_prefix = (!self.files().skips_copies).then(|| self.format_copy_prefix());
        let (files, mut requests) = (self.files(), Vec::new());
        let proven_sets = files.epoch.capture.poll(
            conditions,
            member_count,
            copy_prefix.as_deref(),
            &mut files.ids,
            &mut requests,
        );
        for (host, request) in requests {
            let command = ToDaemon::Files(self.epoch(), FileCommand::Inspect(request.into()));
            self.write(host, Lane::Control, command, out);
        }
        proven_sets.into_iter().for_each(|proven| self.commit_set(proven, out));
        // A rollback must outlast the job too.
        if let Some(newest) = self.newest_commit().map(|entry| entry.id.seq)
            && std::mem::replace(&mut self.files().recording.newest, newest) != newest
        {
            self.record_sets(out);
        }
    }

    fn commit_set(&mut self, proven: ProvenSet, out: &mut Out) {
        let (seq, set) = (self.next_seq(), Arc::new(proven.set));
        self.match_commit_to_request(seq, (proven.first_version_id, proven.is_response), out);
        let id = CheckpointId { seq, job: self.job.id, epoch: self.epoch() };
        let has_request = self.request().is_some();
        let all = &mut self.checkpoints;
        all.ledger.push(Entry::found(id, self.now, Duration::ZERO));
        (all.last_seq, all.has_lost_work) = (seq, false);
        if !has_request || proven.is_present && !proven.is_response {
            all.rested_since = self.now;
        }

        let files = &mut all.files;
        let is_new = files.latest.as_ref().is_none_or(|(old, _)| old.seals != set.seals);
        let depth = files.latest.as_ref().map_or(0, |(_, depth)| *depth) + u32::from(is_new);
        let is_previous_intact = files.latest.as_ref().is_some_and(|(old, _)| {
            files.sets.values().any(|known| known.is_intact && known.set.seals == old.seals)
        });
        files.skips_copies = is_previous_intact && proven.is_present;
        files.latest = Some((set.clone(), depth));
        files.epoch.has_advanced |= is_new;
        files.epoch.completion.has_response = proven.is_response && proven.is_present;
        let known =
            KnownSet { set: set.clone(), depth, is_intact: proven.is_present, failure_count: 0 };
        files.sets.insert(seq, known);
        if depth > files.furthest {
            files.furthest = depth;
            files.fallback_count = 0;
            self.supervisor.note_checkpoint();
        }
        self.prune_sets();

        let what = format!("is committed: {:?}", set.name);
        self.tell_of_checkpoint(EventKind::CheckpointCommitted, Severity::Info, seq, &what, out);
        if let Phase::Draining(ending) | Phase::Stopping { ending: Some(ending), .. } =
            &mut self.phase
            && let Some((cause, _)) =
                ending.reason.as_ref().and_then(|it| it.split_once(NO_LAST_CHECKPOINT))
            && proven.is_response
        {
            ending.reason = Some(format!("{cause}; --resume goes on from checkpoint {seq}"));
        }
    }

    /// Returns the name of the files of checkpoint `seq`, if it has any.
    pub(in crate::head::checkpoints) fn get_set_name(&self, seq: Seq) -> Option<&str> {
        self.checkpoints.files.sets.get(&seq).map(|known| known.set.name.as_str())
    }

    /// Forgets the checkpoints that can no longer be restored, and the oldest.
    fn prune_sets(&mut self) {
        let all = &mut self.checkpoints;
        let sets = &mut all.files.sets;
        let undone: Vec<_> =
            all.ledger.iter().filter(|entry| entry.undone).map(|entry| entry.id.seq).collect();
        let older_sets = sets.iter_mut().rev().filter(|(seq, _)| !undone.contains(seq));
        for (_, known) in older_sets.skip(SETS_WITH_COPIES) {
            if known.iter_copies().next().is_some() {
                Arc::make_mut(&mut known.set)
                    .members
                    .iter_mut()
                    .for_each(|member| member.copy = None);
            }
        }
        let had_sets = !sets.is_empty();
        sets.retain(|_, known| known.is_intact || known.iter_copies().next().is_some());
        while sets.len() > SETS_KEPT {
            sets.pop_first();
        }
        all.has_lost_work |= had_sets && sets.is_empty();
        all.ledger.retain(|entry| sets.contains_key(&entry.id.seq));
    }

    /// Follows what the program does to checkpoints that are committed.
    pub(super) fn update_known_sets(
        &mut self,
        name: &FileName,
        activity: &FileActivity,
        out: &mut Out,
    ) {
        let old_name = match activity {
            FileActivity::Created { .. } | FileActivity::Modified | FileActivity::Deleted => None,
            FileActivity::Renamed(old_name) => Some(old_name),
            _ => return,
        };
        let files = self.files();
        // A later write shows that it was not complete, unless the program reuses the name.
        let is_amended =
            *activity == FileActivity::Modified && files.epoch.capture.has_unique_names();
        let index = name.rank.map_or(0, |rank| rank.0 as usize);
        let mut has_changed = false;
        for known in files.sets.values_mut().filter(|known| index < known.set.paths.len()) {
            let root = known.set.get_root(index);
            if root == name.root && known.is_intact {
                (known.is_intact, has_changed) = (false, true);
                if is_amended {
                    Arc::make_mut(&mut known.set)
                        .members
                        .iter_mut()
                        .for_each(|member| member.copy = None);
                }
            } else if known.is_intact && old_name.is_some_and(|old_name| root == old_name.root) {
                let set = Arc::make_mut(&mut known.set);
                (set.name, set.paths[index]) = (name.set.clone(), name.path.clone());
                set.position.numbers = name.numbers.clone();
                set.members
                    .get_mut(index)
                    .into_iter()
                    .for_each(|member| member.root = name.root.clone());
                files.recording.is_stale = true;
            }
        }
        if has_changed {
            self.prune_sets();
        }
        // The copies of versions that are never proven must not pile up.
        let files = self.files();
        let is_periodic = matches!(activity, FileActivity::Created { .. })
            && index == 0
            && files.epoch.capture.count_versions().is_multiple_of(4);
        if is_periodic && files.errands.is_empty() {
            self.remove_unused_copies(out);
        }
    }

    fn remove_unused_copies(&mut self, out: &mut Out) {
        let (prefix, files) = (self.format_copy_prefix(), &self.checkpoints.files);
        let committed_copies = files.sets.values().flat_map(KnownSet::iter_copies).cloned();
        let versions = files.epoch.capture.iter_versions();
        let states = versions
            .flat_map(|version| [Some(version), version.previous_state.as_deref()])
            .flatten();
        let kept = committed_copies.chain(states.map(|state| format!("{prefix}{}", state.copy_id)));
        self.send_on_errand(
            Errand::RemoveCopies { kept: kept.collect(), max_id: files.ids.0 },
            out,
        );
    }

    fn record_next(&mut self, out: &mut Out) {
        let Files { sets, recording, .. } = &mut self.checkpoints.files;
        if recording.is_busy || !std::mem::take(&mut recording.is_stale) {
            return;
        }
        let entries = self.checkpoints.ledger.iter().rev().filter(|entry| !entry.undone);
        let newest_sets = entries.map(|entry| (entry.id, sets[&entry.id.seq].set.clone()));
        let mut newest_sets: Vec<_> =
            newest_sets.filter(|(_, set)| !set.seals.is_empty()).take(SETS_RECORDED).collect();
        newest_sets.reverse();
        recording.is_busy = true;
        let kept = sets.keys().copied().collect();
        self.send_on_errand(Errand::Record { sets: newest_sets, kept }, out);
    }

    /// Stores the sets again, after a restore has changed them.
    pub(super) fn record_sets(&mut self, out: &mut Out) {
        self.files().recording.is_stale = true;
        self.record_next(out);
    }

    /// The checkpoint that grants wishes now. Whoever has waited should not find the request's file.
    pub(super) fn newest_safe_files(&self) -> Option<Seq> {
        let Files { errands, recording, .. } = &self.checkpoints.files;
        let is_request =
            |errand: &Errand| matches!(errand, Errand::Ask(_) | Errand::Withdraw { .. });
        (!errands.iter().any(is_request)).then_some(recording.durable)
    }

    pub(super) fn recorded(&mut self, seq: Seq, outcome: Result<(), String>, out: &mut Out) {
        let is_own = self
            .checkpoints
            .ledger
            .iter()
            .any(|entry| entry.id.seq == seq && entry.id.job == self.job.id);
        let has_directory = self.job.checkpoints.dir.is_some();
        match outcome {
            Err(why) if has_directory => self.checkpoint_failed(seq, &why, out),
            _ if seq <= self.files().recording.durable => {}
            outcome => {
                self.files().recording.durable = seq;
                if let Err(error) = outcome {
                    self.emit_file_warning(
                        format!("a later --resume cannot use checkpoint {seq}: {error}"),
                        out,
                    );
                } else if has_directory && is_own {
                    let (kind, what) = (EventKind::CheckpointDurable, "is durable");
                    self.tell_of_checkpoint(kind, Severity::Info, seq, what, out);
                }
                if is_own {
                    self.remove_unused_copies(out);
                }
            }
        }
        self.files().recording.is_busy = false;
        self.record_next(out);
    }

    /// Leaves only the copy that a later `--resume` needs, of a job that ends with status `exit`.
    pub(super) fn clean_up_files(&mut self, exit: u8, out: &mut Out) {
        if !self.is_capture_finished() || std::mem::replace(&mut self.files().is_cleaned_up, true) {
            return;
        }
        let files = &self.checkpoints.files;
        if !files.has_matched {
            if self.orders.plan.is_some() && files.sets.is_empty() && !files.has_reported_no_match {
                let pattern = self.format_pattern();
                self.emit_file_warning(
                    format!(
                        "--checkpoint-files {pattern} has matched no file that the program wrote"
                    ),
                    out,
                );
            }
            if files.sets.is_empty() {
                return;
            }
        }
        let may_resume = exit != 0 || self.job.checkpoints.dir.is_some();
        let newest = self.newest_commit().map(|entry| &files.sets[&entry.id.seq]);
        // A lost host may have changed it unseen.
        let is_needed =
            |known: &&KnownSet| may_resume && !(known.is_intact && self.orders.lost.is_empty());
        let kept = newest.filter(is_needed).into_iter().flat_map(KnownSet::iter_copies).cloned();
        self.send_on_errand(Errand::RemoveCopies { kept: kept.collect(), max_id: u64::MAX }, out);
    }
}
