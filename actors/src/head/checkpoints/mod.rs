//! The head's part in checkpoints. One goes through these steps:
//!
//! ```text
//! wished for → due → taken by every rank → committed (safe from the loss of a host) → durable
//! ```
//!
//! `wishes` says when one is wanted, `taking` gets it from the ranks, `ledger` follows it from there,
//! `custody` says which hosts hold it, and `restoring` chooses where an epoch begins. For a program
//! that writes its own, `files` stands in for `taking` and `custody`.

mod custody;
mod files;
mod ledger;
mod outlook;
mod progress;
mod restoring;
mod rollback;
pub mod schedule;
mod taking;
mod wishes;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    Briefing, CheckpointId, EventKind, Intake, Keeping, KeepingReport, Origin, Seq, Severity, Time,
};

use self::files::Files;
pub use self::files::{Errand, ErrandOutput, Lookup, Outcome, RestorePlan, SETS_KEPT};
use self::ledger::Entry;
use self::progress::ProgressTracker;
use self::rollback::RollbackRecord;
pub use self::wishes::Then;
use self::wishes::Wish;
use super::{Head, HeadEffect, Out};

/// Work on the directory, which the head's driver does in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Shelving {
    /// All its snapshots are written. Make it durable, delete the checkpoints before `oldest`, and
    /// answer with [`HeadInput::Published`](super::HeadInput::Published).
    Publish { id: CheckpointId, oldest: Seq },
    /// Delete what has been written of it.
    Abandon(Seq),
    /// Record that a later job must not resume from exactly these checkpoints.
    RecordUndone(Vec<CheckpointId>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoints {
    /// The complete checkpoints that still matter, oldest first.
    ledger: Vec<Entry>,
    briefing: Briefing,
    /// All that the daemons have reported of what the head is waiting for.
    tally: KeepingReport,
    /// The highest number that any checkpoint has had.
    last_seq: Seq,
    versions: u32,
    /// Whether the checkpoint that is being taken has been announced.
    announced: bool,
    /// When the poll for it began, if there was one.
    polled: Option<Time>,
    /// Polls of this epoch that have made a checkpoint due, less those that are complete.
    dues: u32,
    /// Whether all ranks of this epoch have joined, and can have their state.
    are_ready: bool,
    wishes: Vec<Wish>,
    /// The start of the current interval.
    rested_since: Time,
    /// What the last checkpoint took until it was committed, and until it was durable.
    cost: Option<Duration>,
    time_to_store: Duration,
    warned_of_time_limit: bool,
    /// The checkpoint that is being verified for this epoch, and one that an operator named.
    candidate: Option<Seq>,
    requested: Option<Seq>,
    /// A committed checkpoint has been rejected, so starting from zero would lose work.
    has_lost_work: bool,
    /// How many hosts were lost when the parcels were last made.
    lost_hosts: u32,
    files: Files,
    progress: ProgressTracker,
    rollback: RollbackRecord,
}

impl Checkpoints {
    pub fn hear(&mut self, report: &KeepingReport) {
        self.tally.merge(report);
    }
}

impl Head {
    /// Takes every step that is possible now. It must cost next to nothing in a job without the SDK.
    pub(super) fn tend_checkpoints(&mut self, out: &mut Out) {
        if self.file_policy().is_some() {
            self.tend_files(out);
        } else {
            self.follow_ledger(out);
            self.decide_origin(out);
            self.announce_readiness(out);
            self.take_checkpoint(out);
            self.follow_ledger(out);
        }
        self.poll_restart_hook(out);
        self.review_wishes(out);
        if self.job.checkpoints.dir.is_some() {
            let Checkpoints { rollback, ledger, requested, .. } = &mut self.checkpoints;
            out.extend(rollback.reconcile(ledger, *requested).map(HeadEffect::Shelve));
        }
        let Checkpoints { briefing, ledger, .. } = &self.checkpoints;
        let kept = ledger.iter().filter_map(Entry::orders).collect();
        let mut keeping = Keeping { briefing: *briefing, kept };
        if self.file_policy().is_some() {
            // Ranks that use the SDK for other things have no snapshots.
            let (origin, intake) = (Origin::Beginning, Intake::Over);
            keeping.briefing = Briefing { origin, intake, halt: None, ..*briefing };
        }
        if keeping != *self.orders.keeping {
            let (keys, copies) = (keeping.kept.iter(), &mut self.checkpoints.tally.copies);
            let keys = keys.map(|kept| (kept.id, kept.version));
            *copies = keys.map(|key| (key, copies.remove(&key).unwrap_or_default())).collect();
            self.amend().keeping = Arc::new(keeping);
        }
    }

    fn tell_of_checkpoint(
        &self,
        kind: EventKind,
        severity: Severity,
        seq: Seq,
        what: &str,
        out: &mut Out,
    ) {
        let mut event = self.tell(kind, severity, format!("checkpoint {seq} {what}"));
        event.0.checkpoint = Some(seq);
        event.say(out);
    }
}
