//! Which committed checkpoints show progress, and so refill the default restart budget.

use serde::{Deserialize, Serialize};
use stanchion_protocol::Seq;

/// How many epochs in a row may refill the budget with only an unconfirmed checkpoint.
const MAX_UNCONFIRMED_REFILLS: u32 = 20;

/// A program may save the step that it has just restored. That checkpoint is usually identical to
/// the restored one, but differs if the state holds a time or a restart count. So the first
/// checkpoint after a restore is *unconfirmed*, unless the program was seen to compute before it.
#[derive(Default, Serialize, Deserialize)]
pub struct ProgressTracker {
    /// The epoch has restored a checkpoint, and has not taken one since.
    is_freshly_restored: bool,
    unconfirmed: Option<Seq>,
    unconfirmed_refill_count: u32,
    /// The newest checkpoint that [`Self::should_refill`] has judged.
    last_judged: Seq,
}

impl ProgressTracker {
    pub fn record_restore(&mut self) {
        self.is_freshly_restored = true;
    }

    /// `has_computed` is true if the ranks are known to have finished a step before checkpoint `seq`.
    pub fn record_checkpoint(&mut self, seq: Seq, has_computed: bool) {
        if std::mem::take(&mut self.is_freshly_restored) && !has_computed {
            self.unconfirmed = Some(seq);
        }
    }

    /// Call this for a committed checkpoint `seq` that differs from the earlier ones. Returns true
    /// at most once for each.
    pub fn should_refill(&mut self, seq: Seq) -> bool {
        if seq <= self.last_judged {
            return false;
        }
        self.last_judged = seq;
        let is_confirmed = self.unconfirmed != Some(seq);
        self.unconfirmed_refill_count =
            if is_confirmed { 0 } else { self.unconfirmed_refill_count + 1 };
        self.unconfirmed_refill_count <= MAX_UNCONFIRMED_REFILLS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays one epoch with one checkpoint, and returns whether that refills the budget.
    fn play_epoch(tracker: &mut ProgressTracker, seq: u32, has_computed: bool) -> bool {
        tracker.record_restore();
        tracker.record_checkpoint(Seq(seq), has_computed);
        tracker.should_refill(Seq(seq))
    }

    #[test]
    fn unconfirmed_refills_are_bounded_until_a_confirmed_checkpoint() {
        let mut tracker = ProgressTracker::default();
        let refill_count = (1..=50).filter(|seq| play_epoch(&mut tracker, *seq, false)).count();
        assert_eq!(refill_count as u32, MAX_UNCONFIRMED_REFILLS);
        tracker.record_checkpoint(Seq(51), false);
        assert!(tracker.should_refill(Seq(51)) && !tracker.should_refill(Seq(51)));
        assert!(play_epoch(&mut tracker, 52, false));
        assert!((53..100).all(|seq| play_epoch(&mut tracker, seq, true)));
    }
}
