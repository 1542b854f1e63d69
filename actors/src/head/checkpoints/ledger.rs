//! Complete checkpoints: when each is committed, written, and let go. An older one goes only when a
//! newer one is as safe.

use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    CheckpointId, Copies, EventKind, Kept, Parcel, RankSet, Seq, Severity, Time,
};

use super::Shelving;
use super::custody::Custody;
use crate::head::placement::Seating;
use crate::head::{Head, HeadEffect, Out};

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: CheckpointId,
    /// When it was complete or found, and how old it was then.
    pub known_since: Time,
    age_then: Duration,
    pause: Duration,
    pub committed: bool,
    /// An operator has rolled the job back to before it.
    pub undone: bool,
    pub shelf: Shelf,
    /// While it is in memory.
    pub custody: Option<Custody>,
}

/// Its way into the directory.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shelf {
    Waiting,
    Storing(Time),
    /// With the oldest checkpoint that will be left.
    Publishing(Time, Seq),
    Durable,
    Failed,
}

impl Entry {
    pub fn taken(
        id: CheckpointId,
        now: Time,
        pause: Duration,
        seating: Seating,
        ranks: &RankSet,
    ) -> Self {
        let parcel = |(home, seated): (_, RankSet)| Parcel {
            ranks: &seated & ranks,
            home,
            partner: None,
            holders: Vec::new(),
        };
        let parcels = seating.into_iter().map(parcel).filter(|parcel| !parcel.ranks.is_empty());
        let custody = Some(Custody::new(parcels.collect(), 0, false));
        Self {
            pause,
            committed: false,
            shelf: Shelf::Waiting,
            custody,
            ..Self::found(id, now, Duration::ZERO)
        }
    }

    pub fn found(id: CheckpointId, known_since: Time, age_then: Duration) -> Self {
        let (pause, shelf) = (Duration::ZERO, Shelf::Durable);
        Self {
            id,
            known_since,
            age_then,
            pause,
            committed: true,
            undone: false,
            shelf,
            custody: None,
        }
    }

    pub fn orders(&self) -> Option<Kept> {
        let custody = self.custody.as_ref()?;
        Some(Kept {
            id: self.id,
            version: custody.version,
            parcels: custody.by_host.clone(),
            verify: custody.verify,
            store: matches!(self.shelf, Shelf::Storing(_)),
            durable: self.shelf == Shelf::Durable,
        })
    }

    pub fn age(&self, now: Time) -> Duration {
        self.age_then + (now - self.known_since)
    }

    /// Returns whether it is undone once the job has been rolled back to `target`, if there is one.
    pub fn is_undone_after(&self, target: Option<Seq>) -> bool {
        target.map_or(self.undone, |target| {
            self.id.seq > target || self.undone && self.id.seq < target
        })
    }

    fn is_on_its_way(&self) -> bool {
        matches!(self.shelf, Shelf::Storing(_) | Shelf::Publishing(..))
    }
}

/// Of one kind of copy, for all ranks.
struct ChoreState {
    is_done: bool,
    trouble: Option<String>,
}

impl Head {
    pub(super) fn copies_of(&self, entry: &Entry) -> &Copies {
        static NONE: LazyLock<Copies> = LazyLock::new(Copies::default);
        let key = entry.custody.as_ref().map(|custody| (entry.id, custody.version));
        key.and_then(|key| self.checkpoints.tally.copies.get(&key)).unwrap_or(&NONE)
    }

    pub(super) fn follow_ledger(&mut self, out: &mut Out) {
        if self.checkpoints.ledger.is_empty() {
            return;
        }
        self.make_up_for_lost_hosts(out);
        for at in (0..self.checkpoints.ledger.len()).rev() {
            if self.checkpoints.ledger[at].custody.is_some() {
                self.follow(at, out);
            }
        }
        self.refill_restart_budget();
        self.let_go();
        // Slow storage gets the newest checkpoint each time that it is free, and skips the others.
        let (ledger, has_dir) = (&mut self.checkpoints.ledger, self.job.checkpoints.dir.is_some());
        if has_dir
            && !ledger.iter().any(Entry::is_on_its_way)
            && let Some(newest) = ledger.iter_mut().rfind(|entry| !entry.undone)
            && newest.shelf == Shelf::Waiting
        {
            newest.shelf = Shelf::Storing(self.now);
        }
    }

    /// The daemons compare snapshots in the background, so their result may follow the commit.
    fn refill_restart_budget(&mut self) {
        let changed = self.newest_commit().filter(|entry| self.copies_of(entry).has_changed);
        if changed
            .map(|entry| entry.id.seq)
            .is_some_and(|seq| self.checkpoints.progress.should_refill(seq))
        {
            self.supervisor.note_checkpoint();
        }
    }

    fn follow(&mut self, at: usize, out: &mut Out) {
        let (entry, ranks) = (&self.checkpoints.ledger[at], self.launched_ranks());
        let (id, Copies { home, partner, directory, .. }) = (entry.id, self.copies_of(entry));
        let [home, partner, directory] = [home, partner, directory].map(|chore| ChoreState {
            is_done: ranks.is_subset(&chore.done),
            trouble: chore.trouble.clone(),
        });
        let has_partners = entry.custody.as_ref().is_some_and(|custody| custody.has_partners);
        if let Some(why) = home.trouble {
            return self.reject(at, &why, out);
        }
        if let Shelf::Storing(since) = entry.shelf {
            if let Some(why) = directory.trouble {
                self.store_failed(at, &why, out);
            } else if directory.is_done {
                let oldest = self.oldest_to_keep(id.seq);
                self.checkpoints.ledger[at].shelf = Shelf::Publishing(since, oldest);
                out.push(HeadEffect::Shelve(Shelving::Publish { id, oldest }));
            }
        }
        let (entry, has_dir) = (&self.checkpoints.ledger[at], self.job.checkpoints.dir.is_some());
        let is_copied = if has_partners { partner.is_done } else { !has_dir };
        if entry.committed {
            return;
        }
        if is_copied && home.is_done {
            self.commit(at, out);
        } else if entry.shelf == Shelf::Failed && (!has_partners || partner.trouble.is_some()) {
            self.checkpoints.ledger.remove(at);
        } else if let Some(why) = partner.trouble.filter(|_| !has_dir) {
            self.reject(at, &format!("a partner could not get {why}"), out);
        }
    }

    fn commit(&mut self, at: usize, out: &mut Out) {
        let entry = &mut self.checkpoints.ledger[at];
        entry.committed = true;
        let (seq, cost) = (entry.id.seq, entry.pause + (self.now - entry.known_since));
        (self.checkpoints.cost, self.checkpoints.has_lost_work) = (Some(cost), false);
        let Entry { known_since, pause, .. } = self.checkpoints.ledger[at];
        let message = format!("checkpoint {seq} is committed");
        let mut event = self.tell(EventKind::CheckpointCommitted, Severity::Info, message);
        event.0.checkpoint = Some(seq);
        event.since((known_since - self.began).saturating_sub(pause)).pause(pause).say(out);
        self.grant_wish_to_migrate(seq, out);
        if self.job.checkpoints.dir.is_none() {
            self.grant_wishes(seq, out);
        }
    }

    pub(in crate::head) fn published(
        &mut self,
        seq: Seq,
        outcome: Result<(), String>,
        out: &mut Out,
    ) {
        let Some(at) = self.checkpoints.ledger.iter().position(|entry| entry.id.seq == seq) else {
            return;
        };
        let Shelf::Publishing(since, oldest) = self.checkpoints.ledger[at].shelf else { return };
        if let Err(why) = outcome {
            return self.store_failed(at, &why, out);
        }
        self.checkpoints.ledger[at].shelf = Shelf::Durable;
        self.checkpoints.time_to_store = self.now - since;
        if self.copies_of(&self.checkpoints.ledger[at]).home.trouble.is_some() {
            self.make_parcels(at, true);
        }
        if !self.checkpoints.ledger[at].committed {
            self.commit(at, out);
        }
        for older in self.checkpoints.ledger.iter_mut().filter(|entry| entry.id.seq < oldest) {
            older.shelf = Shelf::Failed;
        }
        self.tell_of_checkpoint(
            EventKind::CheckpointDurable,
            Severity::Info,
            seq,
            "is durable",
            out,
        );
        self.grant_wishes(seq, out);
    }

    /// Once `newest` is durable. Rejected checkpoints do not count.
    fn oldest_to_keep(&self, newest: Seq) -> Seq {
        let mut counted = self.checkpoints.ledger.iter().rev().filter(|entry| {
            (entry.shelf == Shelf::Durable || entry.id.seq == newest) && !entry.undone
        });
        let last = counted.nth(self.job.checkpoints.keep.saturating_sub(1) as usize);
        let oldest = last.map_or(Seq(0), |entry| entry.id.seq);
        self.checkpoints.requested.map_or(oldest, |requested| oldest.min(requested))
    }

    fn store_failed(&mut self, at: usize, why: &str, out: &mut Out) {
        let entry = &mut self.checkpoints.ledger[at];
        entry.shelf = Shelf::Failed;
        let seq = entry.id.seq;
        out.push(HeadEffect::Shelve(Shelving::Abandon(seq)));
        self.checkpoint_failed(seq, why, out);
    }

    /// No restore can use it. Files that were durable stay for the user to look at.
    pub(super) fn reject(&mut self, at: usize, why: &str, out: &mut Out) {
        // Its files are complete, and so may be all that it needs.
        if matches!(self.checkpoints.ledger[at].shelf, Shelf::Publishing(..)) {
            return;
        }
        let entry = self.checkpoints.ledger.remove(at);
        if entry.is_on_its_way() {
            out.push(HeadEffect::Shelve(Shelving::Abandon(entry.id.seq)));
        }
        if entry.committed {
            self.tell_of_rejection(entry.id.seq, why, out);
            let was_newest = at == self.checkpoints.ledger.len();
            if was_newest && self.migration.as_ref().is_some_and(|one| one.stopped.is_some()) {
                self.fail_migration("its checkpoint was rejected", out);
            }
        } else {
            self.checkpoint_failed(entry.id.seq, why, out);
        }
    }

    pub(super) fn tell_of_rejection(&mut self, seq: Seq, why: &str, out: &mut Out) {
        self.checkpoints.has_lost_work = true;
        let what = format!("is rejected: {why}");
        self.tell_of_checkpoint(EventKind::CheckpointRejected, Severity::Error, seq, &what, out);
    }

    pub(super) fn checkpoint_failed(&mut self, seq: Seq, why: &str, out: &mut Out) {
        let what = format!("has failed: {why}");
        self.tell_of_checkpoint(EventKind::CheckpointFailed, Severity::Warning, seq, &what, out);
        self.deny_wishes(seq, &format!("checkpoint {seq} {what}"), out);
    }

    /// Memory keeps the newest committed checkpoint, and those that are still needed for something.
    fn let_go(&mut self) {
        let newest = self.newest_commit().map_or(Seq(0), |entry| entry.id.seq);
        let all = &mut self.checkpoints;
        all.ledger.retain_mut(|entry| {
            let is_needed = entry.is_on_its_way() || all.candidate == Some(entry.id.seq);
            if (entry.id.seq < newest || entry.undone) && !is_needed {
                entry.custody = None;
            }
            entry.custody.is_some() || entry.shelf == Shelf::Durable
        });
    }

    /// For a successor, whose predecessor may not have got round to it.
    pub(in crate::head) fn inherit_checkpoint_work(&self, out: &mut Out) {
        out.extend(self.checkpoints.files.errands.iter().cloned().map(HeadEffect::Errand));
        out.extend(self.checkpoints.rollback.repeat_request().map(HeadEffect::Shelve));
        for entry in &self.checkpoints.ledger {
            if let Shelf::Publishing(_, oldest) = entry.shelf {
                out.push(HeadEffect::Shelve(Shelving::Publish { id: entry.id, oldest }));
            }
        }
    }

    pub(super) fn newest_commit(&self) -> Option<&Entry> {
        self.checkpoints.ledger.iter().rfind(|entry| entry.committed && !entry.undone)
    }

    /// Whether the job may end without losing a checkpoint that could still be made durable.
    pub(in crate::head) fn checkpoints_are_saved(&self) -> bool {
        self.checkpoints.wishes.is_empty()
            && self.files_are_settled()
            && !self.checkpoints.ledger.iter().any(Entry::is_on_its_way)
    }
}
