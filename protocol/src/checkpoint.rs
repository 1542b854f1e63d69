//! Checkpoints: their names, what the head orders of them, and what the daemons report.
//!
//! A checkpoint is one snapshot from each rank. A snapshot lives in the memory of its rank's host,
//! in that of a partner, and in a directory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use litemap::LiteMap;
use serde::{Deserialize, Serialize};

use crate::{Epoch, FilePolicy, FileSet, HostId, JobId, RankSet, Seq};

/// An epoch that is cut short may leave snapshots under a number that the next one uses again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CheckpointId {
    pub seq: Seq,
    pub job: JobId,
    pub epoch: Epoch,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckpointPolicy {
    pub dir: Option<OsString>,
    pub every: Every,
    /// How many stay in the directory.
    pub keep: u32,
    /// How long the program may take to reach a checkpoint that somebody waits for.
    pub timeout: Duration,
    /// The time that the scheduler still allows, at the job's start.
    pub time_left: Option<Duration>,
    /// What the directory holds from earlier jobs, oldest first.
    pub found: Vec<Found>,
    /// Those of `found` that an operator has discarded with a rollback.
    pub undone: Vec<CheckpointId>,
    /// For a program that writes its own checkpoints.
    pub files: Option<FilePolicy>,
    /// A shell command that runs between two epochs, and before a resume.
    pub before_restart: Option<OsString>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Every {
    #[default]
    Never,
    Fixed(Duration),
    /// By Daly's formula.
    Auto {
        at_least: Duration,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Found {
    Whole {
        id: CheckpointId,
        age: Duration,
        /// If the program wrote it itself.
        files: Option<FileSet>,
    },
    Damaged {
        seq: Seq,
        reason: String,
    },
    /// Its job ended while it was being written.
    Partial(Seq),
}

/// The part of the orders that concerns checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keeping {
    pub briefing: Briefing,
    /// The checkpoints that stay in memory, besides the one that is being taken.
    pub kept: Vec<Kept>,
}

/// What every rank that uses the SDK is told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Briefing {
    pub epoch: Epoch,
    pub origin: Origin,
    pub intake: Intake,
    pub poll: Poll,
    /// A rank that has handed over this checkpoint, or a later one, waits.
    pub halt: Option<Seq>,
    /// Counts the migrations of this epoch that have asked for a checkpoint.
    pub migrations: u32,
}

/// Where the epoch's work begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    #[default]
    Undecided,
    Beginning,
    Checkpoint(CheckpointId),
}

/// What becomes of a rank's next snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intake {
    /// It must wait until the last checkpoint is safe, which is what bounds memory.
    #[default]
    Closed,
    Open(CheckpointId),
    /// A rank is gone, so this epoch can complete no more checkpoints.
    Over,
}

/// How ranks agree on the call of `checkpoint_due` that says yes. Each daemon stops its ranks'
/// count of such calls, and reports the highest. The call after the highest of all is the one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Poll {
    /// 0 before the first.
    pub number: u32,
    /// `None` while the counts are coming in.
    pub due: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    pub id: CheckpointId,
    /// Rises whenever the parcels change.
    pub version: u32,
    /// Each parcel, under every host that it names.
    pub parcels: Arc<BTreeMap<HostId, Vec<Arc<Parcel>>>>,
    /// Ranks are about to read it, so what is in memory already must be checked again.
    pub verify: bool,
    /// Write it to the directory.
    pub store: bool,
    /// It can be read from the directory.
    pub durable: bool,
}

/// Snapshots that travel together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parcel {
    pub ranks: RankSet,
    /// Must hold them. It serves the ranks, and writes to the directory.
    pub home: HostId,
    /// Must hold a copy.
    pub partner: Option<HostId>,
    /// May have them from earlier, and keep them.
    pub holders: Vec<HostId>,
}

/// The part of a report that concerns checkpoints. Each piece names what it is about, and merges by
/// union, so the head can believe it whichever orders it answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeepingReport {
    pub epoch: Epoch,
    /// Ranks that have joined the SDK, and those of them that have entered this epoch.
    pub enrolled: RankSet,
    pub entered: RankSet,
    pub count: Count,
    pub harvest: Harvest,
    pub copies: LiteMap<(CheckpointId, u32), Copies>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub poll: u32,
    pub ranks: RankSet,
    pub most_calls: u64,
}

/// The snapshots of the checkpoint that is being taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Harvest {
    pub seq: Seq,
    pub ranks: RankSet,
    pub longest_pause: Duration,
    /// Why one of the ranks has no snapshot.
    pub trouble: Option<String>,
}

/// How far one version of a [`Kept`] has been carried out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Copies {
    pub home: Chore,
    pub partner: Chore,
    pub directory: Chore,
    /// Some rank's snapshot differs from that rank's earlier ones.
    pub has_changed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chore {
    pub done: RankSet,
    pub trouble: Option<String>,
    /// Some host of the subtree is still at it.
    pub busy: bool,
}

impl Chore {
    fn merge(&mut self, other: &Self) {
        self.done |= &other.done;
        self.trouble = self.trouble.take().or_else(|| other.trouble.clone());
        self.busy |= other.busy;
    }
}

impl Copies {
    pub fn merge(&mut self, other: &Self) {
        self.home.merge(&other.home);
        self.partner.merge(&other.partner);
        self.directory.merge(&other.directory);
        self.has_changed |= other.has_changed;
    }
}

impl KeepingReport {
    /// Adds what `other` says about the same epoch, poll and checkpoints.
    pub fn merge(&mut self, other: &Self) {
        for (key, copies) in &mut self.copies {
            other.copies.get(key).inspect(|theirs| copies.merge(theirs));
        }
        if other.epoch != self.epoch {
            return;
        }
        self.enrolled |= &other.enrolled;
        self.entered |= &other.entered;
        if other.count.poll == self.count.poll {
            self.count.ranks |= &other.count.ranks;
            self.count.most_calls = self.count.most_calls.max(other.count.most_calls);
        }
        let (ours, theirs) = (&mut self.harvest, &other.harvest);
        if theirs.seq == ours.seq {
            ours.ranks |= &theirs.ranks;
            ours.longest_pause = ours.longest_pause.max(theirs.longest_pause);
            ours.trouble = ours.trouble.take().or_else(|| theirs.trouble.clone());
        }
    }
}
