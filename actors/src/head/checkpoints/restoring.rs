//! Where an epoch begins: at the newest checkpoint of which every snapshot verifies.
//!
//! The ranks start meanwhile, and their `restore` waits for the decision.

use stanchion_protocol::{
    Briefing, EventKind, Found, Intake, KeepingReport, Origin, Poll, RankSet, Seq, Severity, exit,
};

use super::Shelving;
use super::ledger::Entry;
use crate::head::recovery::{Ending, Phase};
use crate::head::story::span;
use crate::head::{Head, HeadEffect, Out};

impl Head {
    /// Takes in what earlier jobs have left in the directory.
    pub(in crate::head) fn inherit_checkpoints(&mut self, out: &mut Out) {
        for found in &self.job.clone().checkpoints.found {
            let seq = match found {
                Found::Whole { id, age, files } => {
                    files.iter().for_each(|set| self.inherit_files(id.seq, set));
                    let mut entry = Entry::found(*id, self.now, *age);
                    entry.undone = self.job.checkpoints.undone.contains(id);
                    // The user is then told which one is restored, and the job never starts from zero.
                    self.checkpoints.has_lost_work |= entry.undone;
                    self.checkpoints.ledger.push(entry);
                    id.seq
                }
                Found::Damaged { seq, reason } => {
                    self.tell_of_rejection(*seq, reason, out);
                    *seq
                }
                Found::Partial(seq) => {
                    let what = "is rejected: its job ended while it was being written";
                    self.tell_of_checkpoint(
                        EventKind::CheckpointRejected,
                        Severity::Warning,
                        *seq,
                        what,
                        out,
                    );
                    out.push(HeadEffect::Shelve(Shelving::Abandon(*seq)));
                    *seq
                }
            };
            self.checkpoints.last_seq = self.checkpoints.last_seq.max(seq);
        }
    }

    /// Call this with the new plan in force. `survivors` are the ranks that run on.
    pub(in crate::head) fn reopen_checkpoints(&mut self, survivors: &RankSet) {
        let epoch = self.epoch();
        let all = &mut self.checkpoints;
        // Nobody is held at a poll of the old epoch.
        let poll = Poll { due: Some(0), ..all.briefing.poll };
        all.briefing = Briefing { epoch, poll, ..Briefing::default() };
        let (enrolled, copies) =
            (&all.tally.enrolled & survivors, std::mem::take(&mut all.tally.copies));
        all.tally = KeepingReport { epoch, enrolled, copies, ..KeepingReport::default() };
        (all.rested_since, all.candidate, all.are_ready, all.dues) = (self.now, None, false, 0);
        for at in 0..self.checkpoints.ledger.len() {
            if self.checkpoints.ledger[at].custody.is_some() {
                self.make_parcels(at, false);
            }
        }
    }

    pub(super) fn best_checkpoint(&self) -> Option<usize> {
        let all = &self.checkpoints;
        let requested = all.ledger.iter().position(|entry| Some(entry.id.seq) == all.requested);
        requested.or_else(|| all.ledger.iter().rposition(|entry| !entry.undone))
    }

    /// Such as "checkpoint 26 (41s old)".
    pub(in crate::head) fn name_best_checkpoint(&self) -> Option<String> {
        let entry = &self.checkpoints.ledger[self.best_checkpoint()?];
        let name =
            self.get_set_name(entry.id.seq).map(|name| format!("{name:?}, ")).unwrap_or_default();
        Some(format!("checkpoint {} ({name}{} old)", entry.id.seq, span(entry.age(self.now))))
    }

    pub(super) fn decide_origin(&mut self, out: &mut Out) {
        if self.checkpoints.briefing.origin != Origin::Undecided
            || !matches!(self.phase, Phase::Running)
        {
            return;
        }
        let Some(at) = self.best_checkpoint() else {
            if !self.refuse_to_start_from_zero() {
                self.checkpoints.briefing.origin = Origin::Beginning;
            }
            return;
        };
        let id = self.checkpoints.ledger[at].id;
        if self.file_policy().is_none() && !self.verify_snapshots(at) {
            return;
        }
        // After a rejection the user must hear what is used in its place.
        let all = &mut self.checkpoints;
        let is_older = all.has_lost_work && id.seq < all.last_seq;
        if all.requested.take() == Some(id.seq) {
            all.ledger
                .iter_mut()
                .for_each(|entry| entry.undone = entry.is_undone_after(Some(id.seq)));
            all.ledger.iter_mut().for_each(|entry| entry.committed |= entry.undone);
        }
        all.progress.record_restore();
        (all.briefing.origin, all.candidate) = (Origin::Checkpoint(id), None);
        let severity = if is_older { Severity::Warning } else { Severity::Info };
        self.announce_epoch(out);
        self.tell_of_checkpoint(
            EventKind::CheckpointRestored,
            severity,
            id.seq,
            "is restored",
            out,
        );
    }

    /// The program's own start-up is over, so the work and the first interval begin here.
    pub(super) fn announce_readiness(&mut self, out: &mut Out) {
        if !self.checkpoints.are_ready && self.origin() != Origin::Undecided && self.can_be_asked()
        {
            (self.checkpoints.are_ready, self.checkpoints.rested_since) = (true, self.now);
            self.announce_epoch(out);
            let message = "all ranks have joined, and can compute".into();
            self.tell(EventKind::RanksReady, Severity::Info, message).say(out);
        }
    }

    /// Ends the job if that would lose work, and says whether it has.
    pub(super) fn refuse_to_start_from_zero(&mut self) -> bool {
        if self.checkpoints.has_lost_work {
            let reason = "giving up: no checkpoint is usable, and the job would start from zero";
            self.end_job(Ending::because(exit::LOST, reason), false);
        }
        self.checkpoints.has_lost_work
    }

    /// Has them brought to their ranks and checked, and says whether that is done.
    fn verify_snapshots(&mut self, at: usize) -> bool {
        let entry = &self.checkpoints.ledger[at];
        if self.checkpoints.candidate != Some(entry.id.seq) {
            self.checkpoints.candidate = Some(entry.id.seq);
            self.make_parcels(at, true);
            return false;
        }
        self.launched_ranks().is_subset(&self.copies_of(entry).home.done)
    }

    /// Has the next epoch begin at this checkpoint, or else at the newest.
    pub(in crate::head) fn request_origin(&mut self, from: Option<Seq>) -> Result<(), String> {
        let all = &mut self.checkpoints;
        let known: Vec<_> = all.ledger.iter().map(|entry| entry.id.seq).collect();
        match from {
            Some(seq) if known.is_empty() => {
                Err(format!("the job has no checkpoint {seq}, nor any other"))
            }
            Some(seq) if !known.contains(&seq) => {
                let known: Vec<_> = known.iter().map(Seq::to_string).collect();
                Err(format!("the job has no checkpoint {seq}; it has {}", known.join(", ")))
            }
            _ => {
                all.requested = from;
                Ok(())
            }
        }
    }

    /// Where the epoch began, once that is known.
    pub(in crate::head) fn origin(&self) -> Origin {
        self.checkpoints.briefing.origin
    }

    /// Why the survivors of a replacement cannot roll back in place, if they cannot.
    pub(in crate::head) fn obstacle_to_rollback(&self) -> Option<&'static str> {
        let all = &self.checkpoints;
        let behind = &all.tally.enrolled - &all.tally.entered;
        if self.file_policy().is_some() {
            Some("its ranks resume from their files together")
        } else if behind.intersects(&self.progress.failed) {
            Some("a surviving rank did not roll back in place")
        } else if !all.ledger.is_empty() && !self.progress.finished.is_empty() {
            Some("ranks that have finished cannot roll back")
        } else {
            None
        }
    }

    pub(super) fn intake_is_over(&self) -> bool {
        self.checkpoints.briefing.intake == Intake::Over
    }
}
