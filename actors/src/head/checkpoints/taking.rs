//! Getting a checkpoint from the ranks. They may also take one of their own accord.

use stanchion_protocol::{
    CheckpointId, Count, EventKind, Harvest, Intake, Origin, Poll, Seq, Severity, Time, exit,
};

use super::ledger::Entry;
use crate::head::recovery::{Ending, Phase};
use crate::head::story::name_ranks;
use crate::head::{Head, Out};

impl Head {
    pub(super) fn take_checkpoint(&mut self, out: &mut Out) {
        self.close_poll();
        match self.checkpoints.briefing.intake {
            Intake::Closed => self.open_intake(),
            Intake::Open(id) => self.gather(id, out),
            Intake::Over => {}
        }
        let is_published = self.orders.keeping.briefing.poll == self.checkpoints.briefing.poll;
        if self.next_poll().is_some_and(|at| at <= self.now) && is_published && self.all_obeyed() {
            self.open_poll(out);
        }
    }

    fn open_intake(&mut self) {
        let epoch = self.epoch();
        let is_overdue = self.next_periodic_checkpoint().is_some_and(|at| at <= self.now);
        let all = &mut self.checkpoints;
        if all.briefing.origin != Origin::Undecided
            && all.ledger.iter().all(|entry| entry.committed)
        {
            let id = CheckpointId { seq: Seq(all.last_seq.0 + 1), job: self.job.id, epoch };
            all.briefing.intake = Intake::Open(id);
            all.tally.harvest = Harvest { seq: id.seq, ..Harvest::default() };
            (all.announced, all.polled) = (false, None);
            // Ranks may have been waiting to hand this one over. A poll now would keep them waiting
            // for the next, and so on for ever.
            if all.dues > 0 {
                all.rested_since = self.now + all.cost.unwrap_or_default();
            } else if is_overdue {
                all.rested_since = self.now;
            }
        }
    }

    /// When the ranks are next to be asked for a checkpoint.
    pub(super) fn next_poll(&self) -> Option<Time> {
        let all = &self.checkpoints;
        let Intake::Open(_) = all.briefing.intake else { return None };
        let is_counting = all.briefing.poll.number > 0 && all.briefing.poll.due.is_none();
        if is_counting || !all.tally.harvest.ranks.is_empty() || !self.can_be_asked() {
            return None;
        }
        let is_wished = all.wishes.iter().any(|wish| !self.is_in_hand(wish));
        let wanted = if is_wished { Some(Time::ZERO) } else { self.next_periodic_checkpoint() }?;
        // A program may let a due checkpoint pass.
        Some(all.polled.map_or(wanted, |at| wanted.max(at + self.job.checkpoints.timeout)))
    }

    pub(in crate::head) fn can_be_asked(&self) -> bool {
        let entered = match self.file_policy() {
            Some(_) => &self.progress.started,
            None => &self.checkpoints.tally.entered,
        };
        !entered.is_empty()
            && matches!(self.phase, Phase::Running)
            && !self.orders.paused
            && self.launched_ranks().is_subset(entered)
    }

    /// Call this only when every host has seen the last poll's result, which this one replaces.
    fn open_poll(&mut self, out: &mut Out) {
        let all = &mut self.checkpoints;
        all.briefing.poll = Poll { number: all.briefing.poll.number + 1, due: None };
        all.tally.count = Count { poll: all.briefing.poll.number, ..Count::default() };
        all.polled = Some(self.now);
        self.announce_checkpoint(out);
    }

    fn close_poll(&mut self) {
        let Poll { number: 1.., due: None } = self.checkpoints.briefing.poll else { return };
        let ranks = self.launched_ranks();
        let all = &mut self.checkpoints;
        // A rank that has ended may have passed any call, so none says yes.
        if ranks.intersects(&self.progress.ended) {
            all.briefing.poll.due = Some(0);
        } else if ranks.is_subset(&all.tally.count.ranks) {
            all.briefing.poll.due = Some(all.tally.count.most_calls + 1);
            all.dues += 1;
        }
    }

    fn announce_checkpoint(&mut self, out: &mut Out) {
        if !std::mem::replace(&mut self.checkpoints.announced, true) {
            self.announce_epoch(out);
            let seq = self.checkpoints.tally.harvest.seq;
            self.checkpoints.last_seq = seq;
            self.tell_of_checkpoint(
                EventKind::CheckpointStarted,
                Severity::Info,
                seq,
                "has started",
                out,
            );
        }
    }

    fn gather(&mut self, id: CheckpointId, out: &mut Out) {
        if self.checkpoints.tally.enrolled.is_empty() {
            return;
        }
        let (ranks, harvest) = (self.launched_ranks(), self.checkpoints.tally.harvest.clone());
        if !harvest.ranks.is_empty() {
            self.announce_checkpoint(out);
            if self.job.recovery.min_ranks.is_some_and(|least| least < self.job.size()) {
                let reason = "--min-ranks cannot be used with this program: its checkpoints hold a \
                              snapshot for each rank, and need the same number of ranks";
                self.end_job(Ending::because(exit::USAGE, reason), false);
            }
        }
        let awaited = &ranks - &harvest.ranks;
        if awaited.is_empty() {
            let all = &mut self.checkpoints;
            (all.briefing.intake, all.announced, all.rested_since) =
                (Intake::Closed, false, self.now);
            all.dues = all.dues.saturating_sub(1);
            if let Some(why) = harvest.trouble {
                self.checkpoint_failed(id.seq, &why, out);
                return self.open_intake();
            }
            // A call of `checkpoint_due` has said no before the one that said yes.
            let has_computed = all.polled.is_some() && all.briefing.poll.due > Some(1);
            all.progress.record_checkpoint(id.seq, has_computed);
            let entry = Entry::taken(id, self.now, harvest.longest_pause, self.seating(), &ranks);
            self.checkpoints.ledger.push(entry);
            self.make_parcels(self.checkpoints.ledger.len() - 1, false);
        } else if matches!(self.phase, Phase::Running) && awaited.intersects(&self.progress.ended) {
            let gone = &awaited & &self.progress.ended;
            // A rank's failure is still on its way, and may begin a new epoch.
            if self.progress.failed.is_subset(&self.reported) {
                self.checkpoints.briefing.intake = Intake::Over;
                self.cut_checkpoint_short(&format!("{} ended first", name_ranks(&gone)), out);
            }
        }
    }

    /// The checkpoint that is being taken, if any, will never be complete.
    pub(in crate::head) fn cut_checkpoint_short(&mut self, why: &str, out: &mut Out) {
        if std::mem::take(&mut self.checkpoints.announced) {
            let (seq, what) = (self.checkpoints.last_seq, format!("was given up: {why}"));
            self.tell_of_checkpoint(EventKind::CheckpointFailed, Severity::Info, seq, &what, out);
        }
    }
}
