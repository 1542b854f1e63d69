//! Which of many failures caused the others.
//!
//! The earliest sign decides. But a culprit is often noticed after its victims, so ends that peers
//! hardly ever cause get a head start, and those typical of victims a handicap.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    Bound, End, EventKind, Failure, HostId, OomKill, RankSet, Severity, Signal, Time, exit,
};

use super::story::{count, name_ranks, span};
use super::{Head, Out};
use crate::traceback;

#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub host: HostId,
    /// The first sign, on the head's clock. For a lost host, the last sign of life.
    pub at: Time,
    pub fault: Fault,
}

#[derive(Serialize, Deserialize)]
pub enum Fault {
    Rank(Failure),
    /// With the ranks that were alive on it.
    Host(RankSet),
}

pub struct Blame {
    /// The first cause first; never empty.
    pub causes: Vec<Evidence>,
    pub victims: RankSet,
}

impl Evidence {
    pub fn ranks(&self) -> RankSet {
        match &self.fault {
            Fault::Rank(failure) => {
                self.suspects().cloned().unwrap_or_else(|| RankSet::one(failure.proc.rank))
            }
            Fault::Host(ranks) => ranks.clone(),
        }
    }

    /// How a rank ended, if that was not its host's fault.
    pub fn own_end(&self) -> Option<&End> {
        match &self.fault {
            Fault::Rank(failure) if failure.end != End::HeartbeatFailed => Some(&failure.end),
            _ => None,
        }
    }

    /// Returns true if the rank failed after `MPI_Finalize`.
    pub fn is_finalized(&self) -> bool {
        matches!(&self.fault, Fault::Rank(failure) if failure.finalized)
    }

    /// For a hang whose culprit cannot be told.
    pub fn suspects(&self) -> Option<&RankSet> {
        match self.own_end()? {
            End::SensorBoundExceeded(Bound::Standstill(suspects, _)) => Some(suspects),
            _ => None,
        }
    }

    pub fn exit_status(&self) -> u8 {
        self.own_end().map_or(exit::LOST, End::exit_status)
    }

    fn blames_a_peer(&self) -> bool {
        matches!(&self.fault, Fault::Rank(failure) if traceback::blames_a_peer(&failure.last_words))
    }

    /// That which killed the rank, or the child of its shell.
    fn signal(&self) -> Option<Signal> {
        match *self.own_end()? {
            End::KilledBySignal(signal) => Some(signal),
            End::ExitedNonZero(code @ 129..=159) => Some(Signal(i32::from(code) - 128)),
            _ => None,
        }
    }

    fn weighed_time(&self) -> Time {
        let handicap = match (self.signal(), self.own_end()) {
            _ if self.blames_a_peer() => 3_600_000,
            (Some(Signal::PIPE), _) => 1100,
            (Some(Signal::ABRT), _) => 1050,
            (_, Some(end)) if end.abort_code().is_some() => 1050,
            (None, Some(End::ExitedNonZero(_) | End::EndedWithoutFinalizing) | None) => 1000,
            _ => 0,
        };
        self.at + Duration::from_millis(handicap)
    }

    /// No peer's death can do this.
    fn is_always_a_cause(&self) -> bool {
        matches!(self.fault, Fault::Host(_))
            || matches!(
                self.own_end(),
                Some(End::KilledBySignal(Signal::KILL) | End::SensorBoundExceeded(_))
            )
    }
}

impl Blame {
    /// Among `independent` ranks, which do not talk to each other, there are no victims.
    pub fn settle(mut evidence: Vec<Evidence>, independent: bool) -> Self {
        evidence.sort_by_key(|evidence| (evidence.weighed_time(), evidence.ranks().first()));
        let mut blame = Self { causes: Vec::new(), victims: RankSet::new() };
        for evidence in evidence {
            if blame.causes.is_empty() || independent || evidence.is_always_a_cause() {
                blame.causes.push(evidence);
            } else if !matches!(evidence.own_end(), Some(End::FailedToStart(_))) {
                blame.victims |= &evidence.ranks();
            }
        }
        blame
    }
}

impl Head {
    /// Reports each failed rank that is a cause. A lost host has been reported already.
    pub(super) fn announce(&mut self, blame: &Blame, stopped: u32, out: &mut Out) {
        self.announce_epoch(out);
        if matches!(blame.causes[0].fault, Fault::Host(_)) {
            self.victims |= &blame.victims;
        }
        for (index, cause) in blame.causes.iter().enumerate() {
            let Fault::Rank(failure) = &cause.fault else { continue };
            let (Failure { proc, end, .. }, host) = (failure, self.roster.name(cause.host));
            let mut message = match cause.suspects() {
                Some(_) => format!("the job {end}"),
                None => format!("rank {} on {host} {end}", proc.rank),
            };
            // These end in a reason, which may end in advice.
            if !matches!(end, End::FailedToStart(_) | End::CommunicationFailed(_)) {
                message += &format!(" after {} (epoch {})", span(failure.ran_for), proc.epoch);
            }
            if let Some(suspects) = cause.suspects() {
                message += &format!("\n  which of {} hangs cannot be told", name_ranks(suspects));
            }
            match failure.oom_kill {
                Some(OomKill::Rank) => {
                    message += "\n  it ran out of memory, and the kernel's OOM killer ended it"
                }
                Some(OomKill::OtherProcess) => {
                    message += "\n  memory ran out, and the kernel's OOM killer ended another \
                                process of its cgroup"
                }
                None => {}
            }
            for (number, line) in failure.last_words.lines().enumerate() {
                let lead = if number == 0 { "its last words:" } else { "               " };
                message += &format!("\n  {lead} {line}");
            }
            let victims = Some(&blame.victims).filter(|victims| index == 0 && !victims.is_empty());
            if let Some(victims) = victims {
                message += &format!("\n  its victims: {}", name_ranks(victims));
            }
            if index == 0 && stopped > 0 {
                let verb = if stopped == 1 { "was" } else { "were" };
                message += &format!("\n  {} {verb} stopped", count(stopped, "other rank"));
            }
            let event = self.tell(EventKind::RankFailed, Severity::Error, message);
            let event = match cause.suspects() {
                Some(suspects) => event.ranks(suspects),
                None => event.rank(proc.rank).host(host),
            };
            // A hang shows only when it has lasted.
            let unnoticed = match (end, &self.job.sensors.hang) {
                (End::SensorBoundExceeded(Bound::Hang(_) | Bound::Standstill(..)), Some(watch)) => {
                    watch.timeout
                }
                _ => Duration::ZERO,
            };
            let since = (cause.at - self.began).saturating_sub(unnoticed);
            let suffix =
                if failure.oom_kill == Some(OomKill::Rank) { " (out of memory)" } else { "" };
            let mut event = event.cause(format!("{end}{suffix}")).since(since);
            event.0.state = Some(end.name().to_owned());
            event.0.victims = victims.map(RankSet::to_string);
            event.say(out);
        }
    }
}
