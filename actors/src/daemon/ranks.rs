//! A daemon's supervision of its ranks: it starts and stops them until the host matches the orders.

use litemap::LiteMap;
use stanchion_protocol::{End, HostId, Orders, Proc, Progress, Rank, RankSet, Signal, StopMode};

use super::{DaemonEffect, Out};
use crate::{RankInput, StateUpdate};

#[derive(Default)]
pub struct Ranks {
    slots: LiteMap<Rank, Slot>,
    pub progress: Progress,
    /// Ranks that the orders want, but that may not start without a lease.
    held_back: RankSet,
}

struct Slot {
    proc: Proc,
    state: SlotState,
}

#[derive(Clone, Copy, PartialEq)]
enum SlotState {
    Live { pid: Option<u32>, told_to_stop: Option<StopMode> },
    Ended,
}

impl Ranks {
    pub fn is_current(&self, proc: Proc) -> bool {
        self.slots.get(&proc.rank).is_some_and(|slot| slot.proc == proc)
    }

    /// Whether a start or a stop that the orders ask for is still under way.
    pub fn is_busy(&self, orders: &Orders) -> bool {
        let Progress { placed, started, ended, .. } = &self.progress;
        let is_starting = !placed.is_subset(started) && !(placed - ended).is_subset(started);
        is_starting || !orders.stop.is_empty() && !(placed & &orders.stop).is_subset(ended)
    }

    pub fn list_live_ranks(&self) -> RankSet {
        &(&self.progress.placed - &self.progress.ended) - &self.held_back
    }

    pub fn pids(&self) -> Vec<(Proc, u32)> {
        let with_pid = |slot: &Slot| match slot.state {
            SlotState::Live { pid, .. } => Some((slot.proc, pid?)),
            SlotState::Ended => None,
        };
        self.slots.values().filter_map(with_pid).collect()
    }

    /// Forgets the incarnations that the plan no longer has. The head has seen them end.
    pub fn adopt_plan(&mut self, host: HostId, orders: &Orders) {
        let Some(plan) = &orders.plan else { return };
        let placed = plan.ranks_on(host);
        self.slots.retain(|rank, slot| placed.contains(*rank) && plan.proc(*rank) == slot.proc);
        let kept: RankSet = self.slots.keys().copied().collect();
        self.progress.forget(&(&self.progress.placed - &kept));
        self.held_back = &placed - &kept;
        self.progress.placed = placed;
    }

    pub fn obey(&mut self, orders: &Orders, may_start: bool, out: &mut Out) {
        let Some(plan) = &orders.plan else { return };
        for rank in std::mem::take(&mut self.held_back).iter() {
            let proc = plan.proc(rank);
            if orders.stop.contains(rank) {
                self.slots.insert(rank, Slot { proc, state: SlotState::Ended });
                self.progress.ended.insert(rank);
            } else if may_start {
                let state = SlotState::Live { pid: None, told_to_stop: None };
                self.slots.insert(rank, Slot { proc, state });
                out.push(DaemonEffect::StartRank(proc));
                if orders.paused {
                    out.push(DaemonEffect::ToRank(proc, RankInput::Signal(Signal::STOP)));
                }
            } else {
                self.held_back.insert(rank);
            }
        }
        let unconditional = match orders.stop_mode {
            StopMode::UnlessFinalized => StopMode::default(),
            mode => mode,
        };
        self.stop(&orders.killed, &End::KilledByCommand, unconditional, out);
        self.stop(&orders.migrated, &End::Migrated, unconditional, out);
        self.stop(&orders.stuck, &End::KilledInCleanup, StopMode::Kill, out);
        self.stop(&orders.stop, &End::KilledInCleanup, orders.stop_mode, out);
    }

    pub fn stop(&mut self, ranks: &RankSet, end: &End, mode: StopMode, out: &mut Out) {
        for rank in (ranks & &self.progress.placed).iter() {
            if let Some(Slot { proc, state: SlotState::Live { told_to_stop, .. } }) =
                self.slots.get_mut(&rank)
                && *told_to_stop < Some(mode)
            {
                *told_to_stop = Some(mode);
                out.push(DaemonEffect::ToRank(*proc, RankInput::Stop { end: end.clone(), mode }));
            }
        }
    }

    pub fn signal(&self, ranks: &RankSet, signal: Signal, out: &mut Out) {
        for (rank, slot) in &self.slots {
            if slot.state != SlotState::Ended && ranks.contains(*rank) {
                out.push(DaemonEffect::ToRank(slot.proc, RankInput::Signal(signal)));
            }
        }
    }

    pub fn record(&mut self, rank: Rank, update: &StateUpdate) {
        let Some(slot) = self.slots.get_mut(&rank) else { return };
        match update {
            StateUpdate::Started { pid: started } => {
                if let SlotState::Live { pid, .. } = &mut slot.state {
                    *pid = Some(*started);
                }
                self.progress.started.insert(rank);
            }
            StateUpdate::Joined => self.progress.joined.insert(rank),
            StateUpdate::Failed(_) => self.progress.failed.insert(rank),
            StateUpdate::Crashed | StateUpdate::Unkillable { .. } => {}
            StateUpdate::Ended(end) => {
                slot.state = SlotState::Ended;
                self.progress.ended.insert(rank);
                if *end == End::Finished {
                    self.progress.finished.insert(rank);
                }
            }
        }
    }
}
