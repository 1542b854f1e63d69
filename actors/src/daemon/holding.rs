//! One checkpoint's snapshots on one host. Taking a partner's copy, restoring on a spare and making up
//! for a lost partner are all the same thing: a snapshot is wanted here, and is sought from the
//! nearest place that has it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use stanchion_protocol::{CheckpointId, Chore, Copies, HostId, HostSet, Kept, Rank, RankSet, Time};

use super::Out;
use super::keeper::{KeeperEffect, Miss, Source};

#[derive(Default)]
pub struct Holding {
    version: Option<u32>,
    /// This host is the home of these, the partner for these, and may keep these.
    home: RankSet,
    ward: RankSet,
    allowed: RankSet,
    held: RankSet,
    searches: Vec<Search>,
    missing: BTreeMap<Rank, String>,
    is_durable: bool,
    must_store: bool,
    store_begun: RankSet,
    directory: Chore,
    pub has_changed: bool,
}

/// Tries one source after another for the snapshots of `ranks`. It splits when only some are missed.
#[derive(Clone)]
struct Search {
    ranks: RankSet,
    began: Time,
    trying: Option<Source>,
    untried: VecDeque<Source>,
    unreachable: Vec<Source>,
    complaint: Option<String>,
}

impl Search {
    fn try_next(&mut self, id: CheckpointId, out: &mut Out) {
        self.trying = self.untried.pop_front();
        out.extend(
            self.trying.map(|source| KeeperEffect::Obtain(id, self.ranks.clone(), source).into()),
        );
    }
}

impl Holding {
    pub fn take_in(&mut self, rank: Rank) {
        self.held.insert(rank);
    }

    pub fn obey(&mut self, now: Time, me: HostId, kept: &Kept, lost: &HostSet, out: &mut Out) {
        if self.version.replace(kept.version) != Some(kept.version) {
            self.seek(now, me, kept, lost, out);
        } else if kept.durable && !self.is_durable {
            for search in &mut self.searches {
                search.untried.push_back(Source::Directory);
                if search.trying.is_none() {
                    search.try_next(kept.id, out);
                }
            }
        }
        (self.is_durable, self.must_store) = (kept.durable, kept.store);
        self.store(kept.id, out);
    }

    fn seek(&mut self, now: Time, me: HostId, kept: &Kept, lost: &HostSet, out: &mut Out) {
        (self.home, self.ward, self.allowed, self.searches, self.missing) = Default::default();
        for parcel in kept.parcels.get(&me).into_iter().flatten() {
            self.allowed |= &parcel.ranks;
            let is_home = parcel.home == me;
            match is_home {
                true => self.home |= &parcel.ranks,
                false if parcel.partner == Some(me) => self.ward |= &parcel.ranks,
                false => continue,
            }
            let trusted = if is_home && kept.verify { &RankSet::new() } else { &self.held };
            let sought = &parcel.ranks - trusted;
            for (ranks, first) in
                [(&sought & &self.held, Some(Source::Memory)), (&sought - &self.held, None)]
            {
                if ranks.is_empty() {
                    continue;
                }
                let others =
                    parcel.holders.iter().filter(|host| **host != me && !lost.contains(**host));
                let untried = (first.into_iter())
                    .chain(others.map(|host| Source::Host(*host)))
                    .chain(kept.durable.then_some(Source::Directory))
                    .collect();
                let mut search = Search {
                    ranks,
                    began: now,
                    trying: None,
                    untried,
                    unreachable: Vec::new(),
                    complaint: None,
                };
                search.try_next(kept.id, out);
                self.searches.push(search);
            }
        }
        self.give_up_after(now, Duration::MAX);
    }

    pub fn obtained(
        &mut self,
        id: CheckpointId,
        ranks: &RankSet,
        source: Source,
        outcome: Result<(), Miss>,
        out: &mut Out,
    ) {
        match outcome {
            // A check of memory may have been overtaken by the snapshot's discarding.
            Ok(()) if source == Source::Memory => self.found(id, &(ranks & &self.held), out),
            Ok(()) => self.found(id, ranks, out),
            Err(miss) => self.missed(id, ranks, source, &miss, out),
        }
        self.searches.retain(|search| !search.ranks.is_empty());
    }

    fn found(&mut self, id: CheckpointId, ranks: &RankSet, out: &mut Out) {
        self.held |= ranks;
        self.searches.iter_mut().for_each(|search| search.ranks -= ranks);
        self.missing.retain(|rank, _| !ranks.contains(*rank));
        self.store(id, out);
    }

    fn missed(
        &mut self,
        id: CheckpointId,
        ranks: &RankSet,
        source: Source,
        miss: &Miss,
        out: &mut Out,
    ) {
        tracing::debug!(seq = %id.seq, %ranks, ?source, ?miss, "snapshots could not be had");
        if source == Source::Memory {
            self.held -= ranks;
        }
        let mut parted = Vec::new();
        for search in &mut self.searches {
            if search.trying == Some(source) && search.ranks.intersects(ranks) {
                parted.push(Search { ranks: &search.ranks & ranks, ..search.clone() });
                search.ranks -= ranks;
            }
        }
        for mut search in parted {
            if let Miss::Unusable(why) | Miss::Unreachable(why) = miss {
                search.complaint = Some(why.clone());
            }
            search.unreachable.extend(matches!(miss, Miss::Unreachable(_)).then_some(source));
            search.try_next(id, out);
            self.searches.push(search);
        }
    }

    /// Ends the searches that have nowhere left to look, or have waited so long for a host.
    pub fn give_up_after(&mut self, now: Time, patience: Duration) {
        let is_hopeless = |search: &mut Search| {
            search.trying.is_none()
                && (search.unreachable.is_empty() || now - search.began >= patience)
        };
        for search in self.searches.extract_if(.., is_hopeless) {
            let why = search.complaint.unwrap_or_else(|| "no living host has it".into());
            let explain = |rank| (rank, format!("the snapshot of rank {rank}: {why}"));
            self.missing.extend(search.ranks.iter().map(explain));
        }
    }

    pub fn retry(&mut self, id: CheckpointId, out: &mut Out) {
        for search in self.searches.iter_mut().filter(|search| search.trying.is_none()) {
            search.untried.extend(search.unreachable.drain(..));
            search.try_next(id, out);
        }
    }

    fn store(&mut self, id: CheckpointId, out: &mut Out) {
        if self.must_store {
            let ready = &(&self.home & &self.sound()) - &self.store_begun;
            out.extend(ready.iter().map(|rank| KeeperEffect::Store(id, rank).into()));
            self.store_begun |= &ready;
        }
    }

    pub fn stored(&mut self, rank: Rank, outcome: Result<(), String>) {
        match outcome {
            Ok(()) => self.directory.done.insert(rank),
            Err(why) => _ = self.directory.trouble.get_or_insert(why),
        }
    }

    /// Forgets what the host has no reason to hold, and returns it.
    pub fn shed(&mut self, is_kept: bool) -> RankSet {
        let surplus = if is_kept { &self.held - &self.allowed } else { self.held.clone() };
        self.held -= &surplus;
        surplus
    }

    /// Held, and not in doubt.
    fn sound(&self) -> RankSet {
        self.searches.iter().fold(self.held.clone(), |sound, search| &sound - &search.ranks)
    }

    pub fn report(&self) -> Copies {
        let sound = self.sound();
        let chore = |wanted: &RankSet| Chore {
            done: wanted & &sound,
            trouble: self
                .missing
                .iter()
                .find(|(rank, _)| wanted.contains(**rank))
                .map(|(_, why)| why.clone()),
            busy: !wanted.is_subset(&sound),
        };
        let busy = self.must_store && !self.home.is_subset(&self.directory.done);
        let directory = Chore { busy, ..self.directory.clone() };
        Copies {
            home: chore(&self.home),
            partner: chore(&self.ward),
            directory,
            has_changed: self.has_changed,
        }
    }
}
