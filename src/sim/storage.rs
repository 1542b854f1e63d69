//! The file system that all hosts share, and the checkpoint directory on it.

use std::collections::BTreeMap;
use std::time::Duration;

use stanchion_actors::HeadInput;
use stanchion_actors::head::Shelving;
use stanchion_protocol::{CheckpointId, Rank, RankSet, Seq, Term, Time};

use super::hosts::Place;
use super::network::Node;
use super::vault::Snapshot;
use super::world::{Call, Due, World};

const NO_SPACE: &str = "no space left on device";

type Folder = BTreeMap<Rank, (CheckpointId, Snapshot)>;

#[derive(Default)]
pub struct Storage {
    /// Until then it is busy with snapshots. Small files get past them.
    busy_until: Time,
    /// How many faults keep it full.
    pub full: u32,
    /// Once for each fault that keeps the host from it.
    pub cut_off: Vec<Place>,
    /// What waits for it to answer again.
    stalled: Vec<Call>,
    partial: BTreeMap<Seq, Folder>,
    whole: BTreeMap<Seq, Folder>,
}

impl Storage {
    pub fn is_in_trouble(&self) -> bool {
        self.full > 0 || !self.cut_off.is_empty()
    }

    pub fn store(&mut self, id: CheckpointId, snapshot: Snapshot) -> Result<(), String> {
        match (self.full, snapshot.is_intact) {
            (1.., _) => return Err(NO_SPACE.into()),
            (_, false) => return Err("the snapshot has changed in memory".into()),
            _ => self.partial.entry(id.seq).or_default().insert(snapshot.rank, (id, snapshot)),
        };
        Ok(())
    }

    pub fn load(&self, id: CheckpointId, rank: Rank) -> Result<Snapshot, String> {
        match self.whole.get(&id.seq).and_then(|folder| folder.get(&rank)) {
            Some((found, snapshot)) if *found == id => Ok(*snapshot),
            Some(_) => Err("its file is of another checkpoint".into()),
            None => Err("there is no such file".into()),
        }
    }

    pub fn newest(&self) -> Option<Seq> {
        self.whole.keys().next_back().copied()
    }

    pub fn corrupt(&mut self, seq: Seq, ranks: &RankSet) {
        for (rank, (_, snapshot)) in self.whole.get_mut(&seq).into_iter().flatten() {
            snapshot.is_intact &= !ranks.contains(*rank);
        }
    }

    fn publish(&mut self, id: CheckpointId, ranks: u32) -> Result<(), String> {
        if self.load(id, Rank(0)).is_ok() {
            return Ok(());
        } else if self.full > 0 {
            return Err(NO_SPACE.into());
        } else if self.partial.get(&id.seq).is_none_or(|folder| folder.len() < ranks as usize) {
            return Err("a snapshot was written, but is not to be seen".into());
        } else if self.whole.contains_key(&id.seq) {
            return Err("its folder exists".into());
        }
        self.whole.extend(self.partial.remove_entry(&id.seq));
        Ok(())
    }
}

impl World<'_> {
    /// How long it takes until so many more bytes have been read or written.
    pub fn queue_for_storage(&mut self, bytes: u64) -> Duration {
        let speed = self.scenario.cluster.storage;
        self.storage.busy_until = self.storage.busy_until.max(self.now) + speed.time_for(bytes);
        self.storage.busy_until - self.now + self.about(speed.latency)
    }

    pub fn can_use_storage(&self, node: Node) -> bool {
        let is_mounted = |place| !self.storage.cut_off.contains(&place);
        !self.is_stopped(node) && self.place_of(node).is_some_and(is_mounted)
    }

    pub fn wait_for_storage(&mut self, node: Node, call: Call) {
        self.storage.stalled.extend(self.place_of(node).map(|_| call));
    }

    pub fn shelve(&mut self, term: Term, shelving: Shelving) {
        let Some(head) = self.heads.living.get_mut(&term) else { return };
        if let Shelving::RecordUndone(ids) = &shelving {
            self.rules.record_undone(ids);
        }
        head.shelving.push_back(shelving);
        if head.shelving.len() == 1 {
            self.begin_shelving(term);
        }
    }

    fn begin_shelving(&mut self, term: Term) {
        let takes = self.about(self.scenario.cluster.storage.latency * 3);
        self.expect(takes, Due::Call(Box::new(Call::Shelving(term))));
    }

    pub fn finish_shelving(&mut self, term: Term) {
        if !self.can_use_storage(Node::Head(term)) {
            return self.wait_for_storage(Node::Head(term), Call::Shelving(term));
        }
        let Some(head) = self.heads.living.get_mut(&term) else { return };
        let (shelving, has_more) = (head.shelving.pop_front(), !head.shelving.is_empty());
        match shelving {
            Some(Shelving::Abandon(seq)) => self.storage.partial.retain(|other, _| *other > seq),
            Some(Shelving::Publish { id, oldest }) => {
                let outcome = self.storage.publish(id, self.scenario.job.size());
                if outcome.is_ok() {
                    self.storage.partial.retain(|seq, _| *seq > id.seq);
                    self.storage.whole.retain(|seq, _| *seq >= oldest);
                    self.rules.published(id, self.storage.whole.keys().copied().collect());
                }
                self.stir();
                self.tell_head(term, HeadInput::Published(id.seq, outcome));
            }
            Some(Shelving::RecordUndone(_)) | None => {}
        }
        if has_more {
            self.begin_shelving(term);
        }
    }

    /// After anything that may have let some of it through.
    pub fn retry_storage(&mut self) {
        self.calls.extend(std::mem::take(&mut self.storage.stalled));
    }
}
