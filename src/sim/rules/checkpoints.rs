//! Whether checkpoints are taken together, kept safe, and restored whole.

use std::collections::{BTreeMap, BTreeSet};

use stanchion_protocol::{
    CheckpointId, CheckpointPolicy, Epoch, Event, EventKind, HostId, Proc, RankSet, Seq,
};

use super::{Rule, Rules};
use crate::sim::vault::Snapshot;

/// The one that is being taken, the newest committed one, one on its way to the directory, and one
/// that is being restored.
const MOST_IN_MEMORY: usize = 4;

#[derive(Default)]
pub struct Checkpoints {
    keep: u32,
    has_directory: bool,
    all: BTreeMap<CheckpointId, Checkpoint>,
    /// Those that the head has committed, and has neither rejected nor been asked to undo.
    trusted: BTreeSet<CheckpointId>,
    any_committed: bool,
    in_directory: BTreeSet<Seq>,
    corrupted: BTreeSet<Seq>,
    /// Those that an operator has asked to go back to.
    pub rollbacks: BTreeSet<Seq>,
    /// Those that a rollback has discarded, and those that the head has had recorded as such.
    undone: BTreeSet<CheckpointId>,
    recorded_undone: Vec<CheckpointId>,
    pub storage_troubled: bool,
    /// Hosts that live may have been out of each other's reach.
    pub is_split: bool,
    pub epochs: BTreeMap<Epoch, Course>,
}

#[derive(Default)]
struct Checkpoint {
    done: u64,
    taken: RankSet,
    /// A daemon that has died is still listed.
    holders: BTreeMap<HostId, RankSet>,
}

/// How an epoch's work went.
#[derive(Default)]
pub struct Course {
    origin: Option<Option<CheckpointId>>,
    /// In iterations.
    pub began_at: Option<u64>,
    pub furthest: u64,
    /// The calls of `checkpoint_due` that said yes to some rank, and the last that any rank made.
    yeses: Vec<u64>,
    last_call: u64,
}

impl Checkpoints {
    pub fn new(policy: &CheckpointPolicy, is_split: bool) -> Self {
        Self { keep: policy.keep, has_directory: policy.dir.is_some(), is_split, ..Self::default() }
    }

    fn named(&self, seq: Seq) -> Option<CheckpointId> {
        self.all.keys().rev().find(|id| id.seq == seq).copied()
    }

    /// The ranks whose snapshots some of these hosts hold, and those that two of them hold.
    fn copies(&self, id: CheckpointId, counts: impl Fn(HostId) -> bool) -> [RankSet; 2] {
        let holders = self.all.get(&id).into_iter().flat_map(|checkpoint| &checkpoint.holders);
        let (mut once, mut twice) = (RankSet::new(), RankSet::new());
        for (_, ranks) in holders.filter(|(host, _)| counts(**host)) {
            twice |= &(&once & ranks);
            once |= ranks;
        }
        [once, twice]
    }

    /// The checkpoint that only memory keeps the job from losing.
    fn at_stake(&self) -> Option<CheckpointId> {
        let newest = self.trusted.last().copied();
        newest
            .filter(|id| !self.in_directory.contains(&id.seq) && !self.corrupted.contains(&id.seq))
    }
}

impl Rules {
    fn launched(&self) -> RankSet {
        self.orders.plan.as_ref().map(|plan| plan.worlds[0].ranks()).unwrap_or_default()
    }

    /// `yeses` counts the answers that the rank has had, with this one.
    pub fn asked_whether_due(
        &mut self,
        proc: Proc,
        epoch: Epoch,
        call: u64,
        yeses: usize,
        yes: bool,
    ) {
        let course = self.checkpoints.epochs.entry(epoch).or_default();
        if yes && call > course.last_call {
            course.yeses.push(call);
        }
        course.last_call = course.last_call.max(call);
        if course.yeses.partition_point(|at| *at <= call) != yeses {
            self.broken(Rule::SameCall, format!("{proc} got another answer by call {call}"));
        }
    }

    pub fn worked(&mut self, epoch: Epoch, done: u64) {
        let course = self.checkpoints.epochs.entry(epoch).or_default();
        course.furthest = course.furthest.max(done);
    }

    pub fn handed_over(&mut self, id: CheckpointId, Snapshot { rank, done, .. }: Snapshot) {
        let new = || Checkpoint { done, ..Checkpoint::default() };
        let checkpoint = self.checkpoints.all.entry(id).or_insert_with(new);
        checkpoint.taken.insert(rank);
        if checkpoint.done != done {
            let detail = format!("checkpoint {} has rank {rank} at another iteration", id.seq);
            self.broken(Rule::SameCall, detail);
        }
    }

    pub fn holds(&mut self, host: HostId, id: CheckpointId, ranks: &RankSet) {
        if let Some(checkpoint) = self.checkpoints.all.get_mut(&id) {
            *checkpoint.holders.entry(host).or_default() |= ranks;
        }
    }

    pub fn memory_holds<'a>(
        &mut self,
        host: HostId,
        ids: impl ExactSizeIterator<Item = &'a CheckpointId>,
    ) {
        if ids.len() > MOST_IN_MEMORY {
            let seqs: Vec<_> = ids.map(|id| id.seq.0).collect();
            self.broken(Rule::BoundedMemory, format!("daemon {host} holds checkpoints {seqs:?}"));
        }
    }

    pub fn discarded(&mut self, host: HostId, id: CheckpointId, ranks: &RankSet) {
        let all = &mut self.checkpoints;
        let Some(checkpoint) = all.all.get_mut(&id) else { return };
        let held = checkpoint.holders.entry(host).or_default();
        *held -= ranks;
        if held.is_empty() {
            checkpoint.holders.remove(&host);
        }
        if all.at_stake() == Some(id) && !ranks.is_subset(&all.copies(id, |_| true)[1]) {
            let detail = format!("daemon {host} dropped {ranks} of checkpoint {}", id.seq);
            self.broken(Rule::SafeCheckpoint, detail);
        }
    }

    pub fn corrupted(&mut self, seq: Seq) {
        self.checkpoints.corrupted.insert(seq);
    }

    pub fn record_undone(&mut self, ids: &[CheckpointId]) {
        self.checkpoints.recorded_undone = ids.into();
    }

    pub fn published(&mut self, id: CheckpointId, left: BTreeSet<Seq>) {
        let all = &mut self.checkpoints;
        let least = (all.in_directory.len() + usize::from(!all.in_directory.contains(&id.seq)))
            .min(all.keep as usize);
        all.in_directory = left;
        if all.in_directory.len() < least || !all.in_directory.contains(&id.seq) {
            let detail = format!("too little is left in the directory after checkpoint {}", id.seq);
            self.broken(Rule::SafeCheckpoint, detail);
        }
    }

    pub(super) fn checkpoint_event(&mut self, event: &Event) {
        let Some(id) = event.checkpoint.and_then(|seq| self.checkpoints.named(seq)) else { return };
        let (ranks, all) = (self.launched(), &mut self.checkpoints);
        let (is_durable, is_corrupt) =
            (all.in_directory.contains(&id.seq), all.corrupted.contains(&id.seq));
        let fault = match event.event {
            EventKind::CheckpointCommitted => {
                all.trusted.insert(id);
                all.any_committed = true;
                // The only other host may be about to go.
                let holders = &all.all[&id].holders;
                let is_alone = !all.has_directory
                    && (holders.keys().filter(|host| !self.daemons[host.index()].is_lost).count()
                        <= 1
                        || self.may_restart_unhurt && holders.values().any(|held| *held == ranks));
                let safe = &all.copies(id, |_| true)[usize::from(!is_alone)];
                (!is_durable && !is_corrupt && !ranks.is_subset(safe))
                    .then_some("is committed, but would not survive the loss of a host")
            }
            EventKind::CheckpointDurable => {
                (!is_durable).then_some("is called durable, but is not in the directory")
            }
            EventKind::CheckpointRejected => {
                // Memory has let the older ones go.
                all.trusted.retain(|other| {
                    *other > id || *other < id && all.in_directory.contains(&other.seq)
                });
                self.has_cause = true;
                let [held, _] = all.copies(id, |host| !self.daemons[host.index()].has_ended);
                // Hosts find a new head only through the state directory.
                let is_out_of_reach = all.is_split
                    || self.heads.has_changed() && (self.heads.has_stalled || all.storage_troubled);
                let is_there = is_durable || !is_out_of_reach && ranks.is_subset(&held);
                (is_there && !is_corrupt).then_some("is rejected, but all of it can be had")
            }
            EventKind::CheckpointRestored => {
                if all.rollbacks.contains(&id.seq) {
                    all.undone.extend(all.trusted.iter().filter(|other| **other > id));
                    all.undone.remove(&id);
                    all.trusted.retain(|other| *other <= id);
                }
                (all.trusted.last() > Some(&id)).then_some("is restored in place of a newer one")
            }
            _ => None,
        };
        if let Some(fault) = fault {
            self.broken(Rule::SafeCheckpoint, format!("checkpoint {} {fault}", id.seq));
        }
    }

    /// A rank's state is the number of its iterations, so this is what makes the answer that of an
    /// unbroken run.
    pub fn restored(&mut self, proc: Proc, epoch: Epoch, from: Option<(CheckpointId, Snapshot)>) {
        let (ranks, all, origin) = (self.launched(), &mut self.checkpoints, from.map(|(id, _)| id));
        let is_current = self.orders.plan.as_ref().is_some_and(|plan| plan.epoch == epoch);
        let course = all.epochs.entry(epoch).or_default();
        course.began_at = Some(from.map_or(0, |(_, snapshot)| snapshot.done));
        let fault = match from.map(|(id, snapshot)| (&all.all[&id], snapshot)) {
            _ if *course.origin.get_or_insert(origin) != origin => "began elsewhere than its peers",
            None if all.any_committed && is_current => "began from zero after a commit",
            Some((checkpoint, _)) if !ranks.is_subset(&checkpoint.taken) => {
                "restored an incomplete checkpoint"
            }
            Some((Checkpoint { done, .. }, snapshot))
                if snapshot != (Snapshot { rank: proc.rank, done: *done, is_intact: true }) =>
            {
                "restored a damaged snapshot, or another's"
            }
            _ => return,
        };
        self.broken(Rule::SoundRestore, format!("{proc} {fault}"));
    }

    pub fn found_nothing(&mut self, proc: Proc, id: CheckpointId) {
        self.broken(Rule::SoundRestore, format!("{proc} finds nothing of checkpoint {}", id.seq));
    }

    /// Whether a checkpoint would be lost with this host.
    pub(super) fn depends_on(&self, host: HostId) -> bool {
        let all = &self.checkpoints;
        all.at_stake().filter(|_| !all.is_split).is_some_and(|id| {
            let [own, _] = all.copies(id, |holder| holder == host);
            !own.is_subset(&all.copies(id, |holder| holder != host)[0])
        })
    }

    pub(super) fn check_last_checkpoint_is_saved(&mut self) {
        let all = &self.checkpoints;
        let mut stored = all.in_directory.iter().filter_map(|seq| all.named(*seq));
        let resumed = stored
            .rfind(|id| !all.recorded_undone.contains(id) && !all.corrupted.contains(&id.seq));
        if let Some(id) = resumed.filter(|id| all.undone.contains(id)) {
            self.broken(
                Rule::SafeCheckpoint,
                format!("--resume would use undone checkpoint {}", id.seq),
            );
        }
        let all = &self.checkpoints;
        if let Some(id) = all.at_stake().filter(|_| all.has_directory && !all.storage_troubled) {
            self.broken(Rule::SafeCheckpoint, format!("checkpoint {} ends with the job", id.seq));
        }
    }
}
