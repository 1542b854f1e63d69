//! Signals to the command of a host that has joined by itself. They are meant for its own ranks.
//!
//! After a signal that ends them, the daemon leaves without having reported their ends. So the head
//! sees one lost host, and neither a success nor a failure that it would retry on this host.

use std::time::Duration;

use stanchion_protocol::{
    End, Lane, Notice, Prediction, Rank, RankSet, Signal, StopMode, Time, ToHead,
};

use super::{Daemon, Out};
use crate::StateUpdate;

/// Time for the head to stop the ranks itself, which costs the job no restart.
const HEAD_TIMEOUT: Duration = Duration::from_millis(250);
/// After the grace period, time for the last output to reach the head.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);
/// A scheduler signals all hosts, and the leader passes its own signal on to all of them too.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LocalSignals {
    eviction: Option<Box<Eviction>>,
    last_forwarded: Option<(Signal, SignalSource, Time)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SignalSource {
    Head,
    Local,
}

struct Eviction {
    signal: Signal,
    /// `None` once the ranks have got the signal.
    signal_time: Option<Time>,
    exit_time: Time,
    /// Ranks that have ended without the head's knowledge.
    unreported: RankSet,
}

impl LocalSignals {
    pub fn is_evicted(&self) -> bool {
        self.eviction.is_some()
    }

    pub fn get_deadline(&self) -> Option<Time> {
        self.eviction.as_ref().map(|eviction| eviction.signal_time.unwrap_or(eviction.exit_time))
    }

    /// Returns true if `signal` has just come from the other source.
    pub fn check_duplicate(&mut self, now: Time, signal: Signal, source: SignalSource) -> bool {
        let is_duplicate = self.last_forwarded.is_some_and(|(last, last_source, time)| {
            last == signal && last_source != source && now - time < DUPLICATE_WINDOW
        });
        self.last_forwarded = (!is_duplicate).then_some((signal, source, now));
        is_duplicate
    }
}

impl Daemon {
    pub(super) fn handle_local_signal(&mut self, now: Time, signal: Signal, out: &mut Out) {
        if [Signal::USR1, Signal::USR2].contains(&signal) {
            if !self.local_signals.check_duplicate(now, signal, SignalSource::Local) {
                self.ranks.signal(&self.ranks.progress.placed, signal, out);
            }
            return;
        }
        let reason = format!("its command got {signal}");
        let Some(job) = self.job.clone() else { return self.exit(Some(reason), out) };
        if self.local_signals.is_evicted() {
            return;
        }
        // A migration or a last checkpoint needs the ranks alive.
        let takes_checkpoints = job.checkpoints.files.is_some()
            || self.keeper.report().is_some_and(|report| !report.enrolled.is_empty());
        let is_delayed = signal == Signal::TERM && takes_checkpoints;
        let signal_time = now + if is_delayed { job.grace / 2 } else { HEAD_TIMEOUT };
        let eviction = Eviction {
            signal,
            signal_time: Some(signal_time),
            exit_time: signal_time + job.grace + OUTPUT_TIMEOUT,
            unreported: RankSet::new(),
        };
        self.local_signals.eviction = Some(eviction.into());
        let prediction = Prediction { reason, notice: Notice::Imminent };
        self.write(Lane::Control, ToHead::Doomed(prediction), out);
    }

    /// Returns true if the head is not to hear of `update`.
    pub(super) fn withhold_update(&mut self, rank: Rank, update: &StateUpdate) -> bool {
        let Some(eviction) = &mut self.local_signals.eviction else { return false };
        let is_expected = self.orders.is_ending || self.orders.migrated.contains(rank);
        if eviction.signal_time.is_some() || is_expected {
            return false;
        }
        if matches!(update, StateUpdate::Ended(_)) {
            eviction.unreported.insert(rank);
        }
        matches!(update, StateUpdate::Failed(_) | StateUpdate::Ended(_))
    }

    pub(super) fn poll_eviction(&mut self, now: Time, out: &mut Out) {
        let is_released_by_head =
            self.orders.is_ending || self.is_leaving() || !self.orders.migrated.is_empty();
        let Some(eviction) = &mut self.local_signals.eviction else { return };
        if eviction.signal_time.take_if(|time| *time <= now).is_some() {
            let (ranks, mode) =
                (self.ranks.progress.placed.clone(), StopMode::Signal(eviction.signal));
            self.ranks.stop(&ranks, &End::KilledInCleanup, mode, out);
        }
        let is_done = eviction.signal_time.is_none()
            && self.ranks.list_live_ranks().is_subset(&eviction.unreported)
            && self.post.is_settled()
            && !(is_released_by_head && eviction.unreported.is_empty());
        if is_done || eviction.exit_time <= now {
            let reason = format!("its command got {}", eviction.signal);
            self.exit(Some(reason), out);
        }
    }
}
