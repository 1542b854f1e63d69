//! The snapshots in a host's memory, and their ways to and from other hosts and the directory.

use std::time::Duration;

use litemap::LiteMap;
use stanchion_actors::DaemonInput;
use stanchion_actors::daemon::{KeeperEffect, KeeperInput, Miss, Source};
use stanchion_protocol::{Briefing, CheckpointId, HostId, Proc, Rank, RankSet, Seq, Time};

use super::network::Node;
use super::process::Pid;
use super::world::{Call, Due, World};
use crate::scenario::{Copies, Link};

const MEMORY: Link = Link { latency: Duration::from_micros(20), bandwidth: 10_000_000_000 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Snapshot {
    pub rank: Rank,
    pub done: u64,
    pub is_intact: bool,
}

#[derive(Default)]
pub struct Vault {
    snapshots: LiteMap<CheckpointId, LiteMap<Rank, Snapshot>>,
    pub briefing: Briefing,
    /// The ranks here that have yet to restore in this epoch.
    pub unread: RankSet,
    /// The most calls of `checkpoint_due` that a rank had made when it left in this epoch.
    pub calls_of_leavers: u64,
    /// Until then its network card is busy with copies.
    busy_until: Time,
}

/// What a daemon's driver has to do, once the daemon runs.
pub enum Chore {
    TakeIn(Proc, CheckpointId, Snapshot),
    Hand(Pid, CheckpointId),
    Verify(CheckpointId, RankSet),
    Pull(Box<Pull>),
    Load(CheckpointId, Rank),
    Store(CheckpointId, Snapshot),
}

pub struct Pull {
    id: CheckpointId,
    ranks: RankSet,
    from: HostId,
    /// Once they are on their way.
    copies: Option<Vec<Snapshot>>,
    gives_up: Option<Time>,
}

fn ranks_of<'a>(snapshots: impl IntoIterator<Item = &'a Snapshot>) -> RankSet {
    snapshots.into_iter().map(|snapshot| snapshot.rank).collect()
}

impl World<'_> {
    pub fn tell_keeper(&mut self, host: HostId, input: KeeperInput) {
        self.stir();
        self.tell_daemon(host, DaemonInput::Keeper(input));
    }

    pub fn snapshot_size(&self) -> u64 {
        self.scenario.workload.checkpoint_size.unwrap_or(0)
    }

    pub fn time_to_copy(&self) -> Duration {
        MEMORY.latency + MEMORY.time_for(self.snapshot_size())
    }

    pub fn time_to_snapshot(&self) -> Duration {
        self.scenario.workload.checkpoint_pause.unwrap_or_else(|| self.time_to_copy())
    }

    fn vault(&mut self, host: HostId) -> &mut Vault {
        &mut self.daemon_mut(host).expect("it is at work").vault
    }

    fn held(&self, host: HostId, id: CheckpointId, rank: Rank) -> Option<Snapshot> {
        self.daemon(host)?.vault.snapshots.get(&id)?.get(&rank).copied()
    }

    fn all_held(&self, host: HostId, id: CheckpointId, ranks: &RankSet) -> Vec<Snapshot> {
        let held = self.daemon(host).and_then(|daemon| daemon.vault.snapshots.get(&id));
        let held = held.into_iter().flat_map(|held| held.values());
        held.filter(|snapshot| ranks.contains(snapshot.rank)).copied().collect()
    }

    fn hold(&mut self, host: HostId, id: CheckpointId, snapshots: &[Snapshot]) {
        let held = self.vault(host).snapshots.entry(id).or_default();
        snapshots.iter().for_each(|snapshot| _ = held.insert(snapshot.rank, *snapshot));
        self.rules.holds(host, id, &ranks_of(snapshots));
    }

    fn discard(&mut self, host: HostId, id: CheckpointId, ranks: &RankSet) {
        let snapshots = &mut self.vault(host).snapshots;
        if let Some(held) = snapshots.get_mut(&id) {
            held.retain(|rank, _| !ranks.contains(*rank));
        }
        snapshots.retain(|_, held| !held.is_empty());
        self.rules.discarded(host, id, ranks);
    }

    pub fn keeper_effect(&mut self, host: HostId, effect: KeeperEffect) {
        match effect {
            KeeperEffect::Brief(briefing) => self.brief(host, briefing),
            KeeperEffect::Count(poll) => {
                let most_calls = self.most_calls_on(host).max(self.vault(host).calls_of_leavers);
                self.tell_keeper(host, KeeperInput::Counted { poll, most_calls });
            }
            KeeperEffect::Offer => {}
            KeeperEffect::Discard(id, ranks) => self.discard(host, id, &ranks),
            KeeperEffect::Obtain(id, ranks, source) if self.keeps_in_step => {
                self.obtain(host, id, ranks, source);
            }
            KeeperEffect::Obtain(id, ranks, source) => {
                ranks.iter().for_each(|rank| self.obtain(host, id, RankSet::one(rank), source));
            }
            KeeperEffect::Store(id, rank) => {
                let Some(snapshot) = self.held(host, id, rank) else { return };
                let takes = self.queue_for_storage(self.snapshot_size());
                self.begin_chore(takes, host, Chore::Store(id, snapshot));
            }
        }
    }

    fn begin_chore(&mut self, takes: Duration, host: HostId, chore: Chore) {
        self.expect(takes, Due::Chore(host, Box::new(chore)));
    }

    fn obtain(&mut self, host: HostId, id: CheckpointId, ranks: RankSet, source: Source) {
        match source {
            Source::Memory => self.begin_chore(self.time_to_copy(), host, Chore::Verify(id, ranks)),
            Source::Host(from) => {
                let pull = Pull { id, ranks, from, copies: None, gives_up: None };
                let takes = self.about(self.scenario.cluster.link.latency * 4);
                self.begin_chore(takes, host, Chore::Pull(Box::new(pull)));
            }
            Source::Directory => {
                for rank in ranks.iter() {
                    let takes = self.queue_for_storage(self.snapshot_size());
                    self.begin_chore(takes, host, Chore::Load(id, rank));
                }
            }
        }
    }

    fn brief(&mut self, host: HostId, briefing: Briefing) {
        let Some(daemon) = self.daemon_mut(host) else { return };
        let vault = &mut daemon.vault;
        let old = std::mem::replace(&mut vault.briefing, briefing);
        if old.epoch != briefing.epoch {
            vault.unread = daemon.plan.as_ref().map(|plan| plan.ranks_on(host)).unwrap_or_default();
            vault.calls_of_leavers = 0;
        }
        self.brief_ranks(host, briefing);
    }

    pub fn do_chore(&mut self, host: HostId, chore: Chore) {
        let is_stopped = self.is_stopped(Node::Daemon(host));
        let Some(daemon) = self.daemon_mut(host) else { return };
        if is_stopped {
            return daemon.held.push(Call::Chore(host, chore));
        }
        match chore {
            Chore::Load(..) | Chore::Store(..) if !self.can_use_storage(Node::Daemon(host)) => {
                self.wait_for_storage(Node::Daemon(host), Call::Chore(host, chore));
            }
            Chore::TakeIn(proc, id, snapshot) => {
                self.hold(host, id, &[snapshot]);
                let vault = &self.daemons[host.index()].as_ref().expect("it is at work").vault;
                let earlier = vault.snapshots.iter().filter(|(other, _)| **other < id);
                let previous = earlier.filter_map(|(_, held)| held.get(&proc.rank)).next_back();
                let is_changed = previous != Some(&snapshot);
                self.rules.memory_holds(host, vault.snapshots.keys());
                self.tell_keeper(host, KeeperInput::Taken(proc, id, Ok(self.time_to_snapshot())));
                if is_changed {
                    self.tell_keeper(host, KeeperInput::Changed(id));
                }
            }
            Chore::Hand(pid, id) => {
                let Some(rank) = self.processes.get(pid).map(|p| p.proc.rank) else { return };
                self.hand_snapshot(pid, id, self.held(host, id, rank));
            }
            Chore::Verify(id, ranks) => {
                let copies = self.all_held(host, id, &ranks);
                let damaged = ranks_of(copies.iter().filter(|copy| !copy.is_intact));
                if !damaged.is_empty() {
                    self.discard(host, id, &damaged);
                }
                self.obtained(host, (id, ranks), Source::Memory, Ok(copies));
            }
            Chore::Pull(pull) => self.pull(host, pull),
            Chore::Load(id, rank) => {
                let copy = self.storage.load(id, rank).map(|copy| vec![copy]);
                let key = (id, RankSet::one(rank));
                self.obtained(host, key, Source::Directory, copy.map_err(Miss::Unusable));
            }
            Chore::Store(id, snapshot) => {
                let outcome = self.storage.store(id, snapshot);
                self.tell_keeper(host, KeeperInput::Stored(id, snapshot.rank, outcome));
            }
        }
    }

    fn obtained(
        &mut self,
        host: HostId,
        (id, ranks): (CheckpointId, RankSet),
        source: Source,
        copies: Result<Vec<Snapshot>, Miss>,
    ) {
        let mut copies = match copies {
            Ok(copies) => copies,
            Err(miss) => {
                return self.tell_keeper(host, KeeperInput::Obtained(id, ranks, source, Err(miss)));
            }
        };
        let found = ranks_of(&copies);
        copies.retain(|copy| copy.is_intact);
        let intact = ranks_of(&copies);
        if source != Source::Memory && !copies.is_empty() {
            self.hold(host, id, &copies);
        }
        let mut tell = |ranks: RankSet, outcome: fn() -> Result<(), Miss>| {
            if !ranks.is_empty() {
                self.tell_keeper(host, KeeperInput::Obtained(id, ranks, source, outcome()));
            }
        };
        tell(&ranks - &found, || Err(Miss::Absent));
        tell(&found - &intact, || Err(Miss::Unusable("its checksum is wrong".into())));
        tell(intact, || Ok(()));
    }

    /// The holder must answer when the copy sets out, and when it arrives.
    fn pull(&mut self, host: HostId, mut pull: Box<Pull>) {
        let (holder, source) = (Node::Daemon(pull.from), Source::Host(pull.from));
        let ends = self.address_of(Node::Daemon(host)).zip(self.address_of(holder));
        let open = ends.filter(|(here, there)| {
            self.reaches(*here, *there) && self.reaches(*there, *here) && !self.is_stopped(holder)
        });
        let unreachable = |why: &str| Err(Miss::Unreachable(format!("cannot get it: {why}")));
        let has_set_out = pull.copies.is_some();
        let copies = match open {
            None if pull.gives_up.is_some_and(|at| at <= self.now) => unreachable("no answer"),
            None => {
                pull.gives_up.get_or_insert(self.now + self.timing.host_timeout);
                let again = Due::Chore(host, Box::new(Chore::Pull(pull)));
                return self.agenda.push(self.now + self.timing.beat(), again);
            }
            _ if self.daemon(pull.from).is_none() => unreachable("the connection was refused"),
            _ if has_set_out => Ok(pull.copies.take().unwrap_or_default()),
            Some((here, there)) => {
                let copies = self.all_held(pull.from, pull.id, &pull.ranks);
                let path = self.path(there, here);
                let sending = path.time_for(self.snapshot_size() * copies.len() as u64);
                let (now, busy_until) = (self.now, &mut self.vault(host).busy_until);
                *busy_until = now.max(*busy_until) + sending;
                let takes = *busy_until - now + path.latency;
                (pull.copies, pull.gives_up) = (Some(copies), None);
                return self.begin_chore(takes, host, Chore::Pull(pull));
            }
        };
        self.obtained(host, (pull.id, pull.ranks), source, copies);
    }

    /// Nothing could notice damage to a copy between its check and the rank's reading it, so a copy
    /// that a rank is about to read is spared.
    pub fn corrupt(&mut self, seq: Option<Seq>, ranks: &RankSet, copies: Copies) {
        let vaults = self.daemons.iter().flatten().map(|daemon| &daemon.vault);
        let in_memory = vaults.filter_map(|vault| Some(vault.snapshots.last()?.0.seq));
        let in_memory = in_memory.max().filter(|_| copies != Copies::Directory);
        let Some(seq) = seq.or(in_memory.max(self.storage.newest())) else { return };
        self.rules.corrupted(seq);
        if matches!(copies, Copies::All | Copies::Directory) {
            self.storage.corrupt(seq, ranks);
        }
        for (host, daemon) in (0..).map(HostId).zip(&mut self.daemons) {
            let Some(daemon) = daemon else { continue };
            let own = daemon.plan.as_ref().map(|plan| plan.ranks_on(host)).unwrap_or_default();
            let struck = match copies {
                Copies::All | Copies::Memory => ranks - &daemon.vault.unread,
                Copies::Home => &(ranks & &own) - &daemon.vault.unread,
                Copies::Directory => return,
            };
            let held = daemon.vault.snapshots.iter_mut().filter(|(id, _)| id.seq == seq);
            for (rank, snapshot) in held.flat_map(|(_, held)| held) {
                snapshot.is_intact &= !struck.contains(*rank);
            }
        }
    }
}
