//! Skips the stretches in which all hosts are well and only heartbeats flow.
//!
//! The daemons' clocks stand still meanwhile. The head's does not: it wakes late, and discounts its
//! own absence as it would after any stop. So the state machines need to know nothing of this.

use std::time::Duration;

use stanchion_protocol::{Down, HostId, HostSet, Time};

use super::network::Node;
use super::world::World;

/// Beats after which nothing is left to report.
const CALM_AFTER_NEWS: u64 = 3;
/// Beats after which every letter that a broken link swallowed has been sent again.
const CALM_AFTER_TROUBLE: u32 = 18;
/// Longer than the head's patience with any command.
const CALM_AFTER_COMMAND: Duration = Duration::from_secs(3);

pub struct Lull {
    is_allowed: bool,
    /// Both in nanoseconds.
    beat: u64,
    skipped: u64,
    calm_from: Time,
    /// The hosts whose echo the last heartbeat confirmed.
    heard: HostSet,
    pub lost: HostSet,
    heartbeat: u64,
}

impl Lull {
    pub fn new(is_allowed: bool, beat: Duration) -> Self {
        let (heard, lost) = (HostSet::new(), HostSet::new());
        Self {
            is_allowed,
            beat: beat.as_nanos() as u64,
            skipped: 0,
            calm_from: Time::ZERO,
            heard,
            lost,
            heartbeat: 0,
        }
    }
}

impl World<'_> {
    pub fn stir(&mut self) {
        let calm = Time(self.now.0 + self.lull.beat * CALM_AFTER_NEWS);
        self.lull.calm_from = self.lull.calm_from.max(calm);
    }

    /// For how long a daemon's clock has stood still, in nanoseconds.
    pub fn skipped(&self, host: HostId) -> u64 {
        self.lull.skipped + self.doze.skipped(host)
    }

    fn end_of_trouble(&self) -> Time {
        self.now + (self.timing.beat() * CALM_AFTER_TROUBLE).max(CALM_AFTER_COMMAND)
    }

    /// For what reaches daemons only as news, and breaks no link.
    pub fn disturb_head(&mut self) {
        self.stir();
        self.lull.calm_from = self.lull.calm_from.max(self.now + CALM_AFTER_COMMAND);
    }

    /// Without a host, the trouble may be anywhere.
    pub fn disturb(&mut self, host: Option<HostId>) {
        self.lull.calm_from = self.lull.calm_from.max(self.end_of_trouble());
        self.doze.disturb(host, self.end_of_trouble());
    }

    pub fn overhear_head(&mut self, message: &Down) {
        match message {
            Down::Orders(orders) => {
                self.lull.lost.clone_from(&orders.lost);
                self.rules.orders(orders);
            }
            Down::Heartbeat(beat) if beat.number > self.lull.heartbeat => {
                self.lull.heartbeat = beat.number;
                self.lull.heard =
                    beat.heard.iter().fold(HostSet::new(), |all, (_, some)| &all | some);
            }
            _ => {}
        }
    }

    /// Called when a heartbeat is due. Returns the moment to which it is put off.
    pub fn skip_lull(&mut self) -> Option<Time> {
        // It holds for one beat: a head that is left without children sends no more of them.
        let heard = &std::mem::take(&mut self.lull.heard);
        let Lull { is_allowed, calm_from, lost, .. } = &self.lull;
        let hosts = self.daemons.len().max(self.scenario.job.hosts.len()) as u32;
        if !is_allowed || *calm_from > self.now || (heard | lost) != HostSet::range(0..hosts) {
            return None;
        }
        if self.heads.living.len() > 1 || self.storage.is_in_trouble() {
            return None;
        }
        let lingers = |host| self.daemon(host).is_some() && !self.is_stopped(Node::Daemon(host));
        let ends = [self.agenda.next_time(), self.heads.next_appointment()];
        let end = ends.into_iter().flatten().fold(self.hangs_at(), Time::min);
        let beat = self.lull.beat;
        let beats = (end.0.saturating_sub(self.now.0) / beat).saturating_sub(1);
        if beats < 2 || lost.iter().any(lingers) {
            return None;
        }
        self.lull.skipped += beats * beat;
        Some(Time(self.now.0 + beats * beat))
    }
}
