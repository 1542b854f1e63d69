//! The files that an epoch begins with. They are part of its command, so unlike snapshots they are
//! chosen, checked and put in place before its ranks start.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    CopyRequest, End, FILE_MARK, FilePolicy, FileRequest, FileSet, Origin, Plan, Seq, Signal, exit,
    with_file,
};

use super::capture::Capture;
use super::sealing::KnownSet;
use super::{Errand, ErrandOutput, ThisEpoch};
use crate::head::blame::Evidence;
use crate::head::recovery::{Ending, Phase};
use crate::head::{Head, Out};
use crate::supervisor::Restart;

/// After so many failed resumes from one checkpoint, an older one is tried.
const MAX_FAILED_RESUMES: u32 = 2;
/// If so many older ones fail too, the cause is not in the files.
const MAX_FALLBACKS: u32 = 2;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Choice {
    #[default]
    Open,
    Restoring(Option<Seq>),
    Made(Option<Seq>),
}

/// How the driver prepares the program's files for an epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestorePlan {
    /// To verify, and to put back from its private copy if need be. `None` to start from zero.
    pub set: Option<Arc<FileSet>>,
    /// The names of later sets that may stay. All other files that are later than `set` are renamed
    /// aside.
    pub spared_names: BTreeSet<String>,
    /// The names of sets that the program has begun, but is not known to have finished.
    pub unproven_names: BTreeSet<String>,
    /// For members that have no private copy, with the member's index appended to the name.
    pub copy: Option<CopyRequest>,
}

/// A word with spaces in it is most likely a script, as after `sh -c`, where a name would be code.
fn would_become_code(policy: &FilePolicy, set: &FileSet) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"+,-./:=@_%".contains(byte);
    let mut words = policy.resume_with.iter().flatten();
    words.any(|word| {
        word.as_bytes().iter().any(u8::is_ascii_whitespace) && with_file(word, "".as_ref()) != *word
    }) && !set.paths.iter().all(|path| path.as_bytes().iter().all(is_plain))
}

impl Head {
    /// The next in age of those that earlier jobs have left.
    pub(in crate::head::checkpoints) fn inherit_files(&mut self, seq: Seq, set: &FileSet) {
        let files = self.files();
        files.furthest += 1;
        let (set, depth) = (Arc::new(set.clone()), files.furthest);
        files.sets.insert(seq, KnownSet { set, depth, is_intact: true, failure_count: 0 });
    }

    pub(super) fn choose_files(&mut self, out: &mut Out) {
        if self.files().epoch.choice != Choice::Open || !self.is_capture_finished() {
            return;
        }
        self.count_failed_resume(out);
        self.restore_best_set(out);
    }

    /// Older checkpoints do no better, so the newest gets the remaining restarts.
    fn reinstate_failed_sets(&mut self) {
        let all = &mut self.checkpoints;
        for entry in &mut all.ledger {
            entry.undone &= all.files.sets[&entry.id.seq].failure_count == 0;
        }
    }

    fn restore_best_set(&mut self, out: &mut Out) {
        if self.best_checkpoint().is_none() {
            self.reinstate_failed_sets();
        }
        let seq = self.best_checkpoint().map(|index| self.checkpoints.ledger[index].id.seq);
        if seq.is_none() && (self.refuse_to_start_from_zero() || self.orders.plan.is_none()) {
            return self.files().epoch.choice = Choice::Made(None);
        }
        let (copy_prefix, files) = (self.format_copy_prefix(), &self.checkpoints.files);
        let set = seq.map(|seq| files.sets[&seq].set.clone());
        if let (Some(policy), Some(set)) = (self.file_policy(), &set)
            && would_become_code(policy, set)
        {
            let reason = format!(
                "giving up: --resume-with would put {:?} into a script as code; write \
                 \"$STANCHION_CHECKPOINT\" there in place of {FILE_MARK}",
                set.name
            );
            return self.end_job(Ending::because(exit::USAGE, reason), false);
        }
        // Such a program would prefer a later checkpoint to the chosen one, complete or not.
        let is_self_selecting = self.file_policy().is_some_and(FilePolicy::is_self_selecting);
        let harmless_sets = files.sets.iter().filter(|(other_seq, known)| {
            known.is_intact && !is_self_selecting && Some(**other_seq) > seq
        });
        let harmless_names = harmless_sets.map(|(_, known)| &known.set.name);
        let spared_names = harmless_names.chain(&files.foreign_names).cloned().collect();
        let unproven_versions =
            files.epoch.capture.iter_versions().filter(|version| version.is_present);
        let unproven_names = unproven_versions.map(|version| version.name.set.clone()).collect();
        let has_other_name = |known: &KnownSet| {
            set.as_ref()
                .is_some_and(|set| set.name != known.set.name && !set.position.is_by_creation)
        };
        let may_link =
            files.sets.values().any(has_other_name) || files.epoch.capture.has_unique_names();
        let name = format!("{copy_prefix}{}", files.ids.0 + 1);
        let copy = (!files.skips_copies).then_some(CopyRequest { name, may_link });
        self.files().ids.0 += 1;
        self.files().epoch.choice = Choice::Restoring(seq);
        let plan = RestorePlan { set, spared_names, unproven_names, copy };
        self.send_on_errand(Errand::Restore(plan.into()), out);
    }

    /// A program that fails before it has written anything new may have been unable to use its files.
    /// A lost host, a SIGKILL or the request's own signal says nothing of them.
    fn count_failed_resume(&mut self, out: &mut Out) {
        let Origin::Checkpoint(id) = self.origin() else { return };
        let end = self.causes.first().and_then(Evidence::own_end).filter(|end| match end {
            End::KilledBySignal(signal) => {
                *signal != Signal::KILL && self.request() != Some(&FileRequest::Signal(*signal))
            }
            _ => true,
        });
        let Some(end) = end.cloned() else { return };
        let is_last_restart = matches!(
            self.phase,
            Phase::Placing { restart: Restart::Charged { nth, of }, .. } if nth == of
        );
        let all = &mut self.checkpoints;
        let has_saved = all.files.epoch.capture.count_versions() > 0;
        let Some(known) = all.files.sets.get_mut(&id.seq).filter(|_| !has_saved) else { return };
        known.failure_count += 1;
        let has_older = all.ledger.iter().any(|entry| entry.id.seq < id.seq && !entry.undone);
        if !is_last_restart && known.failure_count < MAX_FAILED_RESUMES {
            return;
        }
        if !has_older || all.files.fallback_count >= MAX_FALLBACKS {
            self.reinstate_failed_sets();
        } else {
            all.files.fallback_count += 1;
            let why = format!("the program {end} after it was resumed from {:?}", known.set.name);
            all.ledger.iter_mut().for_each(|entry| entry.undone |= entry.id.seq == id.seq);
            self.tell_of_rejection(id.seq, &why, out);
        }
    }

    pub(super) fn finish_restore(&mut self, result: Result<ErrandOutput, String>, out: &mut Out) {
        let Choice::Restoring(seq) = self.files().epoch.choice else { return };
        match (result, seq) {
            (Ok(ErrandOutput::Restored { set, messages }), _) => {
                messages.into_iter().for_each(|message| self.emit_file_warning(message, out));
                self.files().epoch.choice = Choice::Made(seq);
                match seq.zip(set) {
                    Some((seq, set)) => self.adopt_restored_set(seq, set, out),
                    None => self.report_start_from_zero(out),
                }
            }
            (Ok(ErrandOutput::Rejected(why)), Some(seq)) => {
                self.files().sets.remove(&seq);
                self.checkpoints.ledger.retain(|entry| entry.id.seq != seq);
                self.tell_of_rejection(seq, &why, out);
                self.restore_best_set(out);
            }
            (Ok(_), _) => {}
            (Err(error), _) => {
                self.end_job(Ending::because(exit::LOST, format!("giving up: {error}")), false)
            }
        }
    }

    fn adopt_restored_set(&mut self, seq: Seq, set: Arc<FileSet>, out: &mut Out) {
        let sets = &mut self.files().sets;
        sets.values_mut().for_each(|known| known.is_intact &= known.set.name != set.name);
        let Some(known) = sets.get_mut(&seq) else { return };
        known.is_intact = true;
        if std::mem::replace(&mut known.set, set.clone()) != set {
            self.record_sets(out);
        }
    }

    fn report_start_from_zero(&mut self, out: &mut Out) {
        let pattern = self.format_pattern();
        let reason = match self.files().has_matched {
            true => format!("no {pattern} is known to be complete"),
            false => {
                format!("--checkpoint-files {pattern} has matched no file that the program wrote")
            }
        };
        self.files().has_reported_no_match = true;
        self.emit_file_warning(format!("the job starts from zero: {reason}"), out);
    }

    pub(super) fn is_choice_made(&self) -> bool {
        self.file_policy().is_none()
            || matches!(self.checkpoints.files.epoch.choice, Choice::Made(_))
    }

    pub(super) fn get_chosen_set(&self) -> Option<&KnownSet> {
        let files = &self.checkpoints.files;
        let Choice::Made(Some(seq)) = files.epoch.choice else { return None };
        files.sets.get(&seq)
    }

    /// Whether the next epoch must wait for its files, or for the command of `--before-restart`.
    pub(in crate::head) fn is_choosing_files(&self) -> bool {
        !self.is_choice_made() || self.is_hook_pending()
    }

    /// Gives the next epoch's plan the files that were chosen, and the command that reads them.
    pub(in crate::head) fn plan_resume(&mut self, plan: &mut Plan) {
        let chosen = self.get_chosen_set().map(|known| (known.set.clone(), known.depth));
        let files = &mut self.checkpoints.files;
        let ThisEpoch { has_advanced, .. } = std::mem::take(&mut files.epoch);
        if has_advanced {
            files.fruitless_stops = 0;
        }
        files.latest = chosen;
        let (Some(policy), Some((set, _))) = (&self.job.checkpoints.files, &files.latest) else {
            return;
        };
        files.epoch.capture = Capture::resume_from(set);
        plan.resume_from = set.paths.clone();
        for (program, argv) in plan.worlds[0].programs.iter_mut().zip(&policy.resume_with) {
            program.argv.clone_from(argv);
        }
    }
}
