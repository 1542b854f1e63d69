//! The root of every collective. It completes one when all the living have entered it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    CollectiveId, Contribution, Down, Gathered, Group, HostId, HostSet, RankSet,
};

use super::Out;
use crate::arrivals::Arrivals;
use crate::children::Children;

#[derive(Default, Serialize, Deserialize)]
pub struct Collectives {
    open: BTreeMap<CollectiveId, Gathering>,
    /// Each group's last round, for a daemon that changed parents and missed the result. It cannot
    /// have missed an earlier one, or the last would not have completed.
    completed: BTreeMap<Group, (u32, Arc<Gathered>)>,
    wired: RankSet,
    serial: u32,
}

#[derive(Default, Serialize, Deserialize)]
struct Gathering {
    arrived: Arrivals,
    children: HostSet,
}

impl Collectives {
    /// The ranks that have come through a collective, and so are known to their peers.
    pub fn wired(&self) -> &RankSet {
        &self.wired
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub fn reset(&mut self) {
        *self = Self { serial: self.serial, ..Self::default() };
    }

    pub fn add(&mut self, child: HostId, part: Contribution, children: &Children, out: &mut Out) {
        match self.completed.get(&part.id.group) {
            Some((round, result)) if *round >= part.id.round => {
                let result = if *round == part.id.round { result.clone() } else { Arc::default() };
                children.send(&HostSet::one(child), &Down::Collected(part.id.into(), result), out);
            }
            _ => {
                let gathering = self.open.entry(part.id).or_default();
                gathering.arrived.add(&part.ranks, part.data);
                gathering.children.insert(child);
            }
        }
    }

    /// MPI waits for a rank that ended before it joined, since that is a failure. The SDK does not.
    pub fn complete_without(
        &mut self,
        [gone_from_mpi, gone]: [&RankSet; 2],
        children: &Children,
        out: &mut Out,
    ) {
        let is_complete = |id: &CollectiveId, gathering: &mut Gathering| {
            let gone = if id.group.is_of_sdk() { gone } else { gone_from_mpi };
            (&id.group.ranks - gone).is_subset(&gathering.arrived.ranks)
        };
        for (id, gathering) in self.open.extract_if(.., is_complete) {
            self.serial += 1;
            if !id.group.is_of_sdk() {
                self.wired |= &gathering.arrived.ranks;
            }
            let mut data = gathering.arrived.data;
            data.sort_by_key(|(rank, _)| *rank);
            let result = Arc::new(Gathered { serial: self.serial, data });
            self.completed.insert(id.group.clone(), (id.round, result.clone()));
            children.send(&gathering.children, &Down::Collected(id.into(), result), out);
        }
    }
}
