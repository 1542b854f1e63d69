//! Finding a hang:
//!
//! ```text
//! silence or a daemon's alarm → ask every host → name the culprit → save stacks → fail it
//! ```
//!
//! While all is well the head asks at most one host in each timeout: the *witness*, which showed
//! progress last. `culprit` weighs the answers, and `stragglers` compares the ranks' pace.

mod culprit;
mod stragglers;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use stanchion_protocol::{
    Bound, End, EventKind, Failure, Finding, HangWatch, HostId, HostSet, Lane, Probe, Proc, Pulse,
    RankSet, Severity, Ticket, Time, ToDaemon, Vitals,
};

use self::culprit::{Scene, Verdict};
use self::stragglers::Stragglers;
use super::recovery::Phase;
use super::{Head, HeadEffect, Out};

/// Answers that took longer to gather may be out of date.
const FRESH: Duration = Duration::from_secs(2);
/// The least time between two rounds of questions.
const RECHECK: Duration = Duration::from_millis(20);
/// What stacks may take beyond their own time, on their way to the head.
const STACKS_IN_TRANSIT: Duration = Duration::from_secs(2);
/// The most ranks whose stacks are saved.
const TRACED: usize = 8;

#[derive(Default)]
pub struct Hangs {
    step: Step,
    /// The epoch's last sign of progress.
    progress: Option<Time>,
    witness: Option<HostId>,
    /// Silence counts from here, and the start-up from there.
    excused: Time,
    started: Time,
    /// Since when something has kept the ranks from working.
    held: Option<Time>,
    /// A rank is overdue, so the witness's word is not enough.
    is_alarmed: bool,
    /// The last round found ranks without their first beat.
    is_starting: bool,
    not_before: Time,
    stragglers: Stragglers,
}

#[derive(Default)]
enum Step {
    #[default]
    Watching,
    Asking(Round),
    Tracing {
        verdict: Verdict,
        missing: BTreeSet<Proc>,
        until: Time,
    },
}

struct Round {
    ticket: Ticket,
    began: Time,
    asks_all: bool,
    missing: HostSet,
    /// With the time at which each came.
    pulses: Vec<(HostId, Time, Pulse)>,
}

impl Hangs {
    pub fn begin_epoch(&mut self, now: Time) {
        *self = Self { excused: now, started: now, ..Self::default() };
    }

    /// The last head may have had an alarm, which no daemon repeats.
    pub fn take_over(&mut self, now: Time) {
        self.begin_epoch(now);
        self.is_alarmed = true;
    }

    pub fn note_progress(&mut self, at: Time) {
        self.progress = self.progress.max(Some(at));
    }
}

impl Head {
    pub(super) fn sensed(&mut self, host: HostId, finding: Finding, out: &mut Out) {
        match (finding, &mut self.hangs.step) {
            (Finding::Overdue, _) => {
                (self.hangs.is_alarmed, self.hangs.not_before) = (true, self.now)
            }
            (Finding::Pulse(ticket, pulse), Step::Asking(round)) if round.ticket == ticket => {
                round.missing.remove(host);
                round.pulses.push((host, self.now, pulse));
            }
            (Finding::Stacks(proc, text), Step::Tracing { missing, .. }) => {
                missing.remove(&proc);
                out.extend(self.stacks_file(proc).map(|file| HeadEffect::Save(file, text)));
            }
            (Finding::Trouble(what), _) => {
                let name = self.roster.name(host);
                let message = format!("on {name}, {what}");
                let event = self.tell(EventKind::SensorFailed, Severity::Warning, message);
                event.host(name).cause(what).say(out);
            }
            (Finding::Pulse(..) | Finding::Stacks(..), _) => {}
        }
    }

    fn stacks_file(&self, proc: Proc) -> Option<PathBuf> {
        let dir = self.job.sensors.hang.as_ref()?.stack_dir.as_ref()?;
        let Proc { rank, epoch } = proc;
        Some(
            PathBuf::from(dir)
                .join(format!("{}.rank-{rank}.epoch-{epoch}.stacks", self.job.id.short())),
        )
    }

    /// Silence that the launcher, a checkpoint or a silent host explains is no hang.
    fn holds_ranks_up(&self) -> bool {
        !matches!(self.phase, Phase::Running)
            || !self.epoch_announced
            || self.orders.paused
            || self.checkpoints_hold_ranks_up()
            || self.hosts_at_work().intersects(&self.roster.suspected)
    }

    fn hosts_at_work(&self) -> HostSet {
        let seats = self.orders.plan.iter().flat_map(|plan| &plan.seats);
        &seats.map(|seat| seat.host).collect() - &self.orders.lost
    }

    pub(super) fn hangs_deadline(&self) -> Option<Time> {
        let (watch, hangs) = (self.job.sensors.hang.as_ref()?, &self.hangs);
        match hangs.step {
            _ if hangs.held.is_some() => None,
            Step::Watching => Some(self.next_pulse(watch).min(self.next_comparison(watch))),
            Step::Asking(_) => None,
            Step::Tracing { until, .. } => Some(until),
        }
    }

    fn next_pulse(&self, watch: &HangWatch) -> Time {
        let Hangs { progress, excused, is_alarmed, not_before, .. } = self.hangs;
        let silent_since = progress.filter(|_| !is_alarmed).unwrap_or_default().max(excused);
        not_before.max(silent_since + watch.timeout)
    }

    pub(super) fn tend_hangs(&mut self, out: &mut Out) {
        if self.job.sensors.hang.is_none() {
            return;
        }
        let job = self.job.clone();
        let (Some(watch), now) = (&job.sensors.hang, self.now) else { return };
        if self.holds_ranks_up() {
            self.hangs.held.get_or_insert(now);
            return;
        }
        // Frequent checkpoints must not put a verdict off for ever, so short holds do not count.
        if let Some(since) = self.hangs.held.take().filter(|since| now - *since > watch.timeout / 4)
        {
            let hangs = &mut self.hangs;
            (hangs.step, hangs.excused) = (Step::Watching, now);
            hangs.started = hangs.started + (now - since);
        }
        self.compare_pace(watch, out);
        match std::mem::take(&mut self.hangs.step) {
            Step::Watching if self.next_pulse(watch) <= now => {
                self.take_pulse(self.hangs.is_alarmed, out)
            }
            Step::Asking(round) if round.missing.is_subset(&self.orders.lost) => {
                self.weigh(watch, round, out)
            }
            Step::Tracing { verdict, missing, until } if missing.is_empty() || until <= now => {
                self.condemn(verdict, &missing, out)
            }
            step => self.hangs.step = step,
        }
    }

    fn take_pulse(&mut self, all: bool, out: &mut Out) {
        let (hosts, ticket) = (self.hosts_at_work(), self.new_ticket());
        let witness = self.hangs.witness.filter(|host| hosts.contains(*host)).or(hosts.first());
        let asks_all = all || hosts.len() <= 1;
        let missing = if asks_all { hosts } else { witness.into_iter().collect() };
        for host in missing.iter() {
            self.write(host, Lane::Control, ToDaemon::Probe(Probe::Pulse(ticket)), out);
        }
        self.hangs.is_alarmed &= !asks_all;
        let round = Round { ticket, began: self.now, asks_all, missing, pulses: Vec::new() };
        self.hangs.step = Step::Asking(round);
    }

    fn weigh(&mut self, watch: &HangWatch, round: Round, out: &mut Out) {
        let (now, hangs) = (self.now, &mut self.hangs);
        let before = |at: Time, age: Duration| Time::ZERO + (at - Time::ZERO).saturating_sub(age);
        let mut starting = Time::ZERO;
        for (host, at, pulse) in &round.pulses {
            let progress = pulse.progress.map(|age| before(*at, age));
            if progress > hangs.progress {
                (hangs.progress, hangs.witness) = (progress, Some(*host));
            }
            hangs.excused = hangs.excused.max(before(*at, pulse.excused));
            starting = starting.max(before(*at, pulse.starting));
        }
        // Slow answers prove silence only up to the question.
        let as_of = if now - round.began > FRESH { round.began } else { now };
        hangs.not_before = now + RECHECK;
        let startup_ends = hangs.started + watch.startup;
        let next_in_startup = startup_ends.min(now + watch.timeout);
        let has_begun = hangs.progress.is_some() && self.is_wired_up();
        if !round.asks_all {
            let is_silent = self.next_pulse(watch) <= now + RECHECK;
            if is_silent && (startup_ends <= now || has_begun && !self.hangs.is_starting) {
                self.take_pulse(true, out);
            } else if is_silent && !self.hangs.is_alarmed {
                self.hangs.not_before = next_in_startup;
            }
            self.hangs.is_starting &= is_silent;
            return;
        }

        let pulses = round.pulses.into_iter().flat_map(|(_, _, pulse)| pulse.ranks);
        let counts = |rank: &Vitals| {
            self.is_current(rank.proc) && !self.orders.stop.contains(rank.proc.rank)
        };
        let ranks: Vec<_> = pulses.filter(counts).collect();
        if ranks.iter().any(|rank| self.is_saving(rank)) {
            self.hangs.excused = now;
        }
        let may_beat = ranks.iter().any(|rank| rank.calls.is_some());
        let is_starting =
            now < startup_ends && (!has_begun || may_beat && now - starting < watch.timeout);
        let scene = Scene {
            timeout: watch.timeout,
            idle: as_of - self.hangs.progress.unwrap_or(self.hangs.started),
            has_begun: self.hangs.progress.is_some(),
            is_starting,
            is_mpi: !self.progress.joined.is_empty(),
            ranks,
        };
        self.hangs.is_starting = is_starting;
        let Some(verdict) = scene.verdict() else {
            if is_starting && !self.hangs.is_alarmed {
                self.hangs.not_before =
                    next_in_startup.min(starting + watch.timeout).max(now + RECHECK);
            }
            self.hangs.is_alarmed |= scene.has_overdue_rank();
            return;
        };
        let ripe = (as_of + verdict.wait).max(self.hangs.excused + watch.timeout);
        if ripe > as_of {
            self.hangs.not_before = ripe.max(now + RECHECK);
            self.hangs.is_alarmed |= scene.has_overdue_rank();
        } else {
            self.trace(watch, verdict, out);
        }
    }

    /// Whether `MPI_Init` is over, if it has begun.
    fn is_wired_up(&self) -> bool {
        let joined = &self.progress.joined;
        joined.is_empty() || self.launched_ranks().is_subset(&(joined | &self.progress.ended))
    }

    fn trace(&mut self, watch: &HangWatch, verdict: Verdict, out: &mut Out) {
        let plan = self.orders.plan.clone().unwrap_or_default();
        let mut missing = BTreeSet::new();
        for rank in verdict.suspects.iter().take(TRACED) {
            if let Some(seat) = plan.seat_of(rank) {
                let proc = plan.proc(rank);
                self.write(seat.host, Lane::Control, ToDaemon::Probe(Probe::Stacks(proc)), out);
                missing.insert(proc);
            }
        }
        let until = self.now + watch.stack_time + STACKS_IN_TRANSIT;
        self.hangs.step = Step::Tracing { verdict, missing, until };
    }

    fn condemn(&mut self, verdict: Verdict, untraced: &BTreeSet<Proc>, out: &mut Out) {
        let Verdict { suspects, is_certain, stuck, why, .. } = verdict;
        let plan = self.orders.plan.clone().unwrap_or_default();
        let traced = suspects.iter().take(TRACED).map(|rank| plan.proc(rank));
        for proc in traced.filter(|proc| !untraced.contains(proc)) {
            if let Some(file) = self.stacks_file(proc) {
                let message = format!("the stacks of rank {} are in {file:?}", proc.rank);
                let event = self.tell(EventKind::StacksSaved, Severity::Warning, message);
                event.rank(proc.rank).say(out);
            }
        }
        let living: RankSet = &(&suspects - &self.progress.ended) - &self.orders.stop;
        let (blamed, bound) = match is_certain {
            true => (living.len() as usize, Bound::Hang(why)),
            false => (1, Bound::Standstill(living.clone(), why)),
        };
        for rank in living.iter().take(blamed) {
            let Some(seat) = plan.seat_of(rank) else { continue };
            let failure = Failure {
                proc: plan.proc(rank),
                end: End::SensorBoundExceeded(bound.clone()),
                age: Duration::ZERO,
                ran_for: self.now - self.epoch_began,
                finalized: false,
                last_words: String::new(),
                oom_kill: None,
            };
            self.rank_failed(seat.host, failure, out);
        }
        // A rank that is stuck would only sit its grace period out.
        let stuck = &stuck & &self.orders.stop;
        self.amend().stuck |= &stuck;
        self.hangs.excused = self.now;
    }
}
