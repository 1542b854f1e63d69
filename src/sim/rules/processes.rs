//! Which processes run, and whether they may.

use std::sync::Arc;

use stanchion_protocol::{Epoch, HostId, Orders, Output, Proc};

use super::{DaemonRecord, Fate, Incarnation, Place, Rule, Rules};

impl Rules {
    pub fn daemon_started(&mut self, host: HostId, place: Place) {
        self.daemons.resize_with(self.daemons.len().max(host.index() + 1), DaemonRecord::default);
        self.daemons[host.index()].place = place;
    }

    pub fn daemon_got_job(&mut self, host: HostId) {
        self.daemons[host.index()].is_heir = true;
    }

    pub fn daemon_ended(&mut self, host: HostId) {
        self.daemons[host.index()].has_ended = true;
    }

    pub fn orders(&mut self, orders: &Arc<Orders>) {
        if orders.serial == self.orders.serial
            && !Arc::ptr_eq(orders, &self.orders)
            && *orders != self.orders
        {
            self.broken(Rule::OneHead, format!("there are two orders {}", orders.serial));
        }
        if orders.serial <= self.orders.serial {
            return;
        }
        let old = std::mem::replace(&mut self.orders, orders.clone());
        let epoch = |orders: &Orders| orders.plan.as_ref().map(|plan| plan.epoch);
        if epoch(orders) < epoch(&old) {
            self.broken(Rule::EpochsRise, "the head's plan went back".into());
        }
    }

    pub fn daemon_lost(&mut self, host: HostId) {
        let daemon = &mut self.daemons[host.index()];
        daemon.is_lost = true;
        if daemon.running > 0 {
            let detail = format!("daemon {host} was given up while it still ran ranks");
            self.broken(Rule::OneIncarnation, detail);
        }
    }

    pub fn started(&mut self, proc: Proc, generation: Epoch, daemon: HostId) {
        if generation > self.generation && self.running > 0 {
            let detail = format!("{proc} started while {} older ranks ran", self.running);
            self.broken(Rule::OneIncarnation, detail);
        }
        self.generation = self.generation.max(generation);
        let rank = proc.rank.0 as usize;
        self.newest.resize_with(self.newest.len().max(rank + 1), || None);
        let new = Incarnation {
            epoch: proc.epoch,
            generation,
            daemon,
            runs: false,
            was_told_to_end: false,
            fate: None,
            was_reported: false,
            is_hung: false,
            entered: 0,
            written: 0,
            delivered: 0,
        };
        let Some(old) = self.newest[rank].replace(new) else { return };
        let before = Proc { epoch: old.epoch, ..proc };
        if old.epoch >= proc.epoch {
            self.broken(Rule::EpochsRise, format!("{proc} started after {before}"));
        } else if old.runs {
            self.broken(Rule::OneIncarnation, format!("{proc} started while {before} ran"));
        }
        // Most have ended in good order, and a large job has no room to remember those.
        if old.fate != Some(Fate::Stopped) || old.written > 0 {
            self.replaced.insert(before, old);
        }
    }

    pub fn runs(&mut self, proc: Proc, runs: bool) {
        let is_replaced = self.replaced.contains_key(&proc);
        let Some(record) = self.record(proc) else { return };
        record.runs = runs;
        let (daemon, generation) = (record.daemon, record.generation);
        let change = if runs { 1 } else { -1 };
        self.running = self.running.wrapping_add_signed(change);
        let running = &mut self.daemons[daemon.index()].running;
        *running = running.wrapping_add_signed(change);
        if runs
            && (is_replaced || generation < self.generation || self.daemons[daemon.index()].is_lost)
        {
            self.broken(Rule::OneIncarnation, format!("{proc} runs after it was given up"));
        }
    }

    pub fn told_to_end(&mut self, proc: Proc) {
        if let Some(record) = self.record(proc).filter(|record| record.fate.is_none()) {
            record.was_told_to_end = true;
        }
    }

    pub fn died(&mut self, proc: Proc, fate: Fate) {
        self.any_quit |= fate == Fate::Quit;
        self.has_cause |= !matches!(fate, Fate::Finished | Fate::Stopped | Fate::StoppedOnRequest);
        if let Some(record) = self.record(proc) {
            record.fate = Some(fate);
        }
    }

    pub fn hung(&mut self, proc: Proc) {
        self.hung = Some(proc);
        self.record(proc).into_iter().for_each(|record| record.is_hung = true);
    }

    /// Its daemon has called a process ended that is still there.
    pub fn given_up(&mut self, proc: Proc, is_unkillable: bool) {
        if !is_unkillable {
            self.broken(Rule::NothingLeft, format!("{proc} counts as ended, but is alive"));
        }
    }

    pub fn next_line(&mut self, proc: Proc) -> u32 {
        self.record(proc).map_or(0, |record| {
            record.written += 1;
            record.written
        })
    }

    pub fn output_arrived(&mut self, output: &Output) {
        let Some(record) = self.record(output.proc) else { return };
        record.delivered += 1;
        let due = record.delivered;
        if output.bytes != format!("{due}\n") {
            let detail = format!("{:?} came as line {due} of {}", output.bytes, output.proc);
            self.broken(Rule::WholeOutput, detail);
        }
    }
}
