//! A daemon's part in checkpoints: it takes its ranks' snapshots in, and then makes the host hold and
//! store exactly those that the orders name.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use litemap::LiteMap;
use stanchion_protocol::{
    Briefing, CheckpointId, Copies, Count, Epoch, Harvest, HostId, Intake, Keeping, KeepingReport,
    Kept, Orders, Origin, Proc, Rank, RankSet, Time,
};

use super::holding::Holding;
use super::ranks::Ranks;
use super::{DaemonEffect, Out};

#[derive(Clone, Debug)]
pub enum KeeperInput {
    /// The rank has joined the SDK.
    Enrolled(Proc),
    Entered(Proc, Epoch),
    /// To a [`KeeperEffect::Count`].
    Counted {
        poll: u32,
        most_calls: u64,
    },
    /// The driver holds the snapshot, which paused the rank for so long; or there is none.
    Taken(Proc, CheckpointId, Result<Duration, String>),
    /// A snapshot that was taken differs from its rank's earlier ones.
    Changed(CheckpointId),
    Obtained(CheckpointId, RankSet, Source, Result<(), Miss>),
    Stored(CheckpointId, Rank, Result<(), String>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeeperEffect {
    /// For the ranks that use the SDK, now or later.
    Brief(Briefing),
    /// Count the ranks' calls of `checkpoint_due`. Their briefing holds back any further ones.
    Count(u32),
    /// Be ready for other hosts to ask for snapshots. This is said again with each new order.
    Offer,
    /// Bring the snapshots into memory, verified, and drop one that fails here. The answer may
    /// come in parts.
    Obtain(CheckpointId, RankSet, Source),
    Store(CheckpointId, Rank),
    Discard(CheckpointId, RankSet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Memory,
    Host(HostId),
    Directory,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Miss {
    /// A later try may work.
    Unreachable(String),
    Absent,
    Unusable(String),
}

impl From<KeeperEffect> for DaemonEffect {
    fn from(effect: KeeperEffect) -> Self {
        Self::Keeper(effect)
    }
}

pub struct Keeper {
    host: HostId,
    /// How long a host that is not lost may stay out of reach.
    patience: Duration,
    orders: Arc<Keeping>,
    /// With the epoch that each has entered.
    enrolled: LiteMap<Rank, (Proc, Epoch)>,
    holdings: LiteMap<CheckpointId, Holding>,
    /// Kept up to date, since each input may make it a milestone.
    report: KeepingReport,
}

impl Keeper {
    pub fn new(host: HostId, patience: Duration) -> Self {
        let (orders, enrolled, holdings, report) = Default::default();
        Self { host, patience, orders, enrolled, holdings, report }
    }

    pub fn obey(&mut self, now: Time, orders: &Orders, placed: &RankSet, out: &mut Out) {
        let old = std::mem::replace(&mut self.orders, orders.keeping.clone()).briefing;
        let new = self.orders.briefing;
        if let Some(plan) = orders.plan.as_ref().filter(|_| new.epoch != old.epoch) {
            let report = &mut self.report;
            (report.epoch, report.enrolled, report.entered) =
                (new.epoch, RankSet::new(), RankSet::new());
            for (rank, (proc, entered)) in std::mem::take(&mut self.enrolled) {
                if placed.contains(rank) && plan.proc(rank) == proc {
                    self.enrol(proc, entered);
                }
            }
        }
        let count = &mut self.report.count;
        if new.poll.number != count.poll {
            *count = Count { poll: new.poll.number, ..Count::default() };
        }
        if new.intake != old.intake {
            let seq = if let Intake::Open(id) = new.intake { id.seq } else { Default::default() };
            self.report.harvest = Harvest { seq, ..Harvest::default() };
        }
        out.extend(self.orders.kept.first().map(|_| KeeperEffect::Offer.into()));
        for kept in &self.orders.kept {
            let holding = self.holdings.entry(kept.id).or_default();
            holding.obey(now, self.host, kept, &orders.lost, out);
        }
        // A rank that waits to take its next snapshot gets its old buffer back first.
        self.tidy(out);
        if new != old {
            out.push(KeeperEffect::Brief(new).into());
        }
        if new.poll.number != old.poll.number && new.poll.due.is_none() {
            out.push(KeeperEffect::Count(new.poll.number).into());
        }
    }

    fn enrol(&mut self, proc: Proc, entered: Epoch) {
        self.enrolled.insert(proc.rank, (proc, entered));
        self.report.enrolled.insert(proc.rank);
        match entered == self.report.epoch {
            true => self.report.entered.insert(proc.rank),
            false => self.report.entered.remove(proc.rank),
        }
    }

    pub fn handle(&mut self, now: Time, input: KeeperInput, ranks: &Ranks, out: &mut Out) {
        match input {
            KeeperInput::Enrolled(proc) if ranks.is_current(proc) => self.enrol(proc, proc.epoch),
            KeeperInput::Entered(proc, epoch) if ranks.is_current(proc) => self.enrol(proc, epoch),
            KeeperInput::Counted { poll, most_calls } if poll == self.report.count.poll => {
                self.report.count =
                    Count { poll, ranks: ranks.progress.placed.clone(), most_calls };
            }
            KeeperInput::Enrolled(_) | KeeperInput::Entered(..) | KeeperInput::Counted { .. } => {}
            KeeperInput::Taken(proc, id, outcome) => {
                if outcome.is_ok() {
                    self.holdings.entry(id).or_default().take_in(proc.rank);
                }
                if self.orders.briefing.intake != Intake::Open(id) {
                    return self.tidy(out);
                }
                let harvest = &mut self.report.harvest;
                harvest.ranks.insert(proc.rank);
                match outcome {
                    Ok(pause) => harvest.longest_pause = harvest.longest_pause.max(pause),
                    Err(why) => harvest.trouble = Some(format!("rank {}: {why}", proc.rank)),
                }
            }
            KeeperInput::Changed(id) => {
                if let Some(holding) = self.holdings.get_mut(&id) {
                    holding.has_changed = true;
                    self.take_stock();
                }
            }
            KeeperInput::Obtained(id, ranks, source, outcome) => {
                let holding = self.holdings.entry(id).or_default();
                holding.obtained(id, &ranks, source, outcome, out);
                holding.give_up_after(now, self.patience);
                self.tidy(out);
            }
            KeeperInput::Stored(id, rank, outcome) => {
                if let Some(holding) = self.holdings.get_mut(&id) {
                    holding.stored(rank, outcome);
                    self.take_stock();
                }
            }
        }
    }

    /// The ranks that have done their part of the checkpoint that is being taken.
    pub fn handed_in(&self) -> &RankSet {
        &self.report.harvest.ranks
    }

    /// Called on each heartbeat.
    pub fn retry(&mut self, out: &mut Out) {
        self.holdings.iter_mut().for_each(|(id, holding)| holding.retry(*id, out));
    }

    fn tidy(&mut self, out: &mut Out) {
        let Keeping { briefing, kept } = &*self.orders;
        let mut spent = Vec::new();
        for (id, holding) in &mut self.holdings {
            // Lost hosts may cost the head the epoch's origin before this host's ranks have read it.
            let is_unread = briefing.origin == Origin::Checkpoint(*id)
                && kept.iter().all(|kept| kept.id.seq < id.seq);
            if briefing.intake == Intake::Open(*id) || is_unread {
                continue;
            }
            let is_kept = kept.iter().any(|kept| kept.id == *id);
            let surplus = holding.shed(is_kept);
            if !surplus.is_empty() {
                out.push(KeeperEffect::Discard(*id, surplus).into());
            }
            spent.extend((!is_kept).then_some(*id));
        }
        self.holdings.retain(|id, _| !spent.contains(id));
        self.take_stock();
    }

    /// Must follow every change to the holding of a kept checkpoint.
    fn take_stock(&mut self) {
        let copies = |kept: &Kept| ((kept.id, kept.version), self.holdings[&kept.id].report());
        self.report.copies.clear();
        self.report.copies.extend(self.orders.kept.iter().map(copies));
    }

    /// A job that has nothing to do with checkpoints reports nothing.
    pub fn report(&self) -> Option<&KeepingReport> {
        (!self.enrolled.is_empty() || !self.report.copies.is_empty()).then_some(&self.report)
    }
}

/// A bit for each thing that the head waits for, and that any host of a subtree may set. Only the
/// `living` ranks can still act.
pub fn milestones(report: Option<&KeepingReport>, living: &RankSet) -> u64 {
    static BLANK: LazyLock<KeepingReport> = LazyLock::new(KeepingReport::default);
    let report = report.unwrap_or(&BLANK);
    let (mut bits, mut place) = (0, 0);
    let mut note = |low: bool, high: bool| {
        bits |= (u64::from(low) | u64::from(high) << 1).unbounded_shl(place);
        place += 2;
    };
    for set in [&report.enrolled, &report.entered, &report.count.ranks, &report.harvest.ranks] {
        note(!set.is_empty(), !living.is_subset(set));
    }
    for Copies { home, partner, directory, .. } in report.copies.values() {
        for chore in [home, partner, directory] {
            note(chore.busy, chore.trouble.is_some());
        }
    }
    bits
}
