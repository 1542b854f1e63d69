//! What ranks get from collectives and from the head.

use std::ops::Range;

use stanchion_protocol::{Answer, Epoch, Gathered, HostId, Proc, Rank, RankSet};

use super::{Fate, Incarnation, Rule, Rules};
use crate::sim::workload::{brings_data, signature};

impl Rules {
    pub fn entered(&mut self, proc: Proc, round: u32) {
        if let Some(record) = self.record(proc) {
            record.entered = round + 1;
        }
    }

    /// A restart of the whole job brings the dead back.
    pub fn told_of_restart(&mut self, host: HostId) {
        let told = &mut self.daemons[host.index()].told_dead;
        *told = &*told & &self.orders.killed;
    }

    pub fn told_of_deaths(&mut self, host: HostId, generation: Option<Epoch>, ranks: &RankSet) {
        // Over a slow link, a daemon may still be reading the orders from before a restart.
        let is_behind = generation < self.orders.plan.as_ref().map(|plan| plan.generation());
        let told = &mut self.daemons[host.index()].told_dead;
        let is_news = !told.intersects(ranks);
        *told |= ranks;
        if !is_news || !is_behind && !told.is_subset(&self.orders.dead) {
            let detail = format!("daemon {host} announced the death of {ranks} twice, or unasked");
            self.broken(Rule::Agreement, detail);
        }
    }

    pub fn left(&mut self, proc: Proc, round: u32, world: Range<u32>, result: &Gathered) {
        let Some(&mut Incarnation { daemon, generation, .. }) = self.record(proc) else { return };
        if generation < self.generation {
            return;
        }
        if !self.absent.contains_key(&result.serial) {
            let absent = self.check_result(generation, round, &world, result);
            self.absent.insert(result.serial, absent);
        }
        let (absent, told) =
            (&self.absent[&result.serial], &self.daemons[daemon.index()].told_dead);
        if !absent.is_subset(told) {
            let unknown = absent - told;
            let detail = format!("{proc} left round {round} without {unknown}, not known as dead");
            self.broken(Rule::Agreement, detail);
        }
    }

    /// Returns the members that had no part in it.
    fn check_result(
        &mut self,
        generation: Epoch,
        round: u32,
        world: &Range<u32>,
        result: &Gathered,
    ) -> RankSet {
        let (mut absent, mut pieces) = (RankSet::new(), result.data.iter().peekable());
        for rank in world.clone().map(Rank) {
            let member = self.newest.get(rank.0 as usize).and_then(Option::as_ref);
            let member = member.filter(|m| m.generation == generation && m.entered > round);
            let own = member.map(|member| signature(Proc { rank, epoch: member.epoch }));
            let has_finished = member.is_some_and(|member| member.fate == Some(Fate::Finished));
            match pieces.next_if(|(from, _)| *from == rank) {
                Some((_, piece)) if own.is_none_or(|own| own != piece[..]) => {
                    let detail = format!("round {round} has a stale piece from rank {rank}");
                    self.broken(Rule::OneIncarnation, detail);
                }
                None if !has_finished && (own.is_none() || brings_data(round, rank, world)) => {
                    absent.insert(rank);
                }
                _ => {}
            }
        }
        absent
    }

    pub fn fetched(&mut self, proc: Proc, of: Rank, value: &[u8]) {
        let wanted = self.orders.plan.as_ref().map(|plan| signature(plan.proc(of)));
        let is_current = self.orders.plan.as_ref().is_some_and(|plan| plan.proc(proc.rank) == proc);
        if is_current && wanted.is_some_and(|wanted| wanted != value) {
            self.broken(Rule::OneIncarnation, format!("{proc} fetched stale data of rank {of}"));
        }
    }

    pub fn refused(&mut self, proc: Proc, answer: &Answer) {
        self.broken(Rule::Agreement, format!("a collective of {proc} ended in {answer:?}"));
    }
}
