//! A daemon's part in collectives: gather this host and its subtree, pass that up as one, and hand
//! the result back to those who took part.

use std::sync::Arc;

use bytes::Bytes;
use litemap::LiteMap;
use stanchion_protocol::{
    Answer, CollectiveId, Contribution, Epoch, Gathered, Group, HostId, HostSet, RankSet, Ticket,
};

use super::{DaemonEffect, Out};
use crate::arrivals::Arrivals;

#[derive(Default)]
pub struct Collectives {
    generation: Epoch,
    /// How many of each group's collectives this host's ranks have completed.
    rounds: LiteMap<Group, u32>,
    open: LiteMap<CollectiveId, Gathering>,
}

#[derive(Default)]
struct Gathering {
    arrived: Arrivals,
    /// The arrivals that the current parent knows of.
    passed_up: RankSet,
    tickets: Vec<Ticket>,
    children: HostSet,
    /// Entries for the next round, which may not start before this one is over.
    deferred: Vec<(Ticket, RankSet, Bytes)>,
}

impl Collectives {
    /// The ranks that are in a collective which is not yet complete.
    pub fn waiting(&self) -> RankSet {
        self.open.values().fold(RankSet::new(), |all, gathering| &all | &gathering.arrived.ranks)
    }

    pub fn begin_generation(&mut self, generation: Epoch) {
        if generation != self.generation {
            self.generation = generation;
            self.rounds.clear();
            // A child that has just come from another parent may be ahead of this daemon.
            self.open.retain(|id, _| id.generation >= generation);
        }
    }

    pub fn enter(&mut self, ticket: Ticket, group: Group, ranks: RankSet, data: Bytes) {
        let round = self.rounds.get(&group).copied().unwrap_or(0);
        let id = CollectiveId { generation: self.generation, group, round };
        let gathering = self.open.entry(id).or_default();
        if gathering.arrived.ranks.intersects(&ranks) {
            return gathering.deferred.push((ticket, ranks, data));
        }
        gathering
            .arrived
            .add(&ranks, ranks.first().zip(Some(data).filter(|data| !data.is_empty())));
        gathering.tickets.push(ticket);
    }

    pub fn add_from_child(&mut self, child: HostId, contribution: Contribution) {
        if contribution.id.generation >= self.generation {
            let gathering = self.open.entry(contribution.id).or_default();
            gathering.arrived.add(&contribution.ranks, contribution.data);
            gathering.children.insert(child);
        }
    }

    /// What the parent has not been told, of the collectives whose missing members are not
    /// `expected`.
    pub fn take_ready(&mut self, is_expected: impl Fn(&RankSet) -> bool) -> Vec<Contribution> {
        let mut ready = Vec::new();
        for (id, gathering) in &mut self.open {
            if gathering.arrived.ranks != gathering.passed_up
                && !is_expected(&(&id.group.ranks - &gathering.arrived.ranks))
            {
                let ranks = &gathering.arrived.ranks - &gathering.passed_up;
                let news = gathering.arrived.data.iter().filter(|(rank, _)| ranks.contains(*rank));
                let data = news.cloned().collect();
                ready.push(Contribution { id: id.clone(), ranks, data });
                gathering.passed_up = gathering.arrived.ranks.clone();
            }
        }
        ready
    }

    pub fn parent_changed(&mut self) {
        self.open.iter_mut().for_each(|(_, gathering)| gathering.passed_up = RankSet::new());
    }

    /// Answers this host's ranks, and returns the children that wait for the result.
    pub fn complete(
        &mut self,
        id: &CollectiveId,
        result: &Arc<Gathered>,
        out: &mut Out,
    ) -> HostSet {
        let Some(gathering) = self.open.remove(id) else { return HostSet::new() };
        if !gathering.tickets.is_empty() {
            self.rounds.insert(id.group.clone(), id.round + 1);
        }
        for ticket in gathering.tickets {
            out.push(DaemonEffect::Answer(ticket, Answer::Gathered(result.clone())));
        }
        for (ticket, ranks, data) in gathering.deferred {
            self.enter(ticket, id.group.clone(), ranks, data);
        }
        gathering.children
    }
}
