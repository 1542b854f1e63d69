//! The one recovery path:
//!
//! ```text
//! fault or request → stop and fence → settle the blame → place → bump the epoch → restore and start
//! ```
//!
//! A new fault may arrive at any step. [`Head::advance`] takes the next step whenever what it waits
//! for has happened.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    End, Epoch, EventKind, Failure, HostId, HostSet, ON_REQUEST, OnFailure, Plan, Proc, Progress,
    RankSet, Seat, Seq, Severity, Signal, Stage, StopMode, World, exit,
};

use super::blame::{Blame, Evidence, Fault};
use super::placement::Seating;
use super::reseating::{Extent, Reseated};
use super::story::{count, name_ranks};
use super::{Head, HeadEffect, Out};
use crate::supervisor::Restart;

#[derive(Serialize, Deserialize)]
pub enum Phase {
    /// Waits for the hosts of the first epoch.
    Launching,
    Running,
    /// Waits until nothing is left of the ranks in the orders' `stop`.
    Stopping {
        extent: Extent,
        ending: Option<Ending>,
    },
    /// Waits for a spare that is still starting, or silent.
    Placing {
        extent: Extent,
        restart: Restart,
    },
    /// Waits for the last output.
    Draining(Ending),
    Done(u8),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub exit: u8,
    /// For the user, unless all has been said.
    pub reason: Option<String>,
}

impl Ending {
    pub fn because(exit: u8, reason: impl Into<String>) -> Self {
        Self { exit, reason: Some(reason.into()) }
    }
}

impl Head {
    pub(super) fn rank_failed(&mut self, host: HostId, failure: Failure, out: &mut Out) {
        let rank = failure.proc.rank;
        if !self.is_current(failure.proc) || self.reported.contains(rank) {
            return self.drop_stale("a failure");
        }
        if !self.spawn_failed(&failure, out) {
            let at = self.began + (self.now - self.began).saturating_sub(failure.age);
            let evidence = Evidence { host, at, fault: Fault::Rank(failure) };
            if let Some(evidence) = self.defer_possible_stop(evidence) {
                self.fault(evidence, out);
            }
        }
        self.reported.insert(rank);
    }

    pub(super) fn host_failed(&mut self, host: HostId, ranks: &RankSet, out: &mut Out) {
        let ended_well = &self.progress.ended - &self.progress.failed;
        let alive = &(&(ranks - &ended_well) - &self.reported) - &self.orders.killed;
        self.progress.ended |= ranks;
        if !alive.is_empty() {
            let at = self.roster[host].heard;
            self.fault(Evidence { host, at, fault: Fault::Host(alive) }, out);
        }
        self.reported |= &(ranks & &self.progress.failed);
    }

    pub(super) fn fault(&mut self, evidence: Evidence, out: &mut Out) {
        let ranks = evidence.ranks();
        self.reported |= &ranks;
        self.fail_migration(&format!("{} failed meanwhile", name_ranks(&ranks)), out);
        let is_fatal =
            evidence.own_end().is_some_and(|end| self.supervisor.objection(end).is_some());
        let policy = self.job.recovery.on_failure;
        let is_abort = evidence.own_end().and_then(End::abort_code).is_some();
        let is_absent = evidence.own_end() == Some(&End::EndedWithoutJoining);
        let alone = policy == OnFailure::Replace && !is_fatal;
        let extent = if alone { Extent::FailedRanks } else { Extent::WholeJob };
        match self.phase {
            Phase::Running
                if policy == OnFailure::Continue && !(is_fatal || is_abort || is_absent) =>
            {
                return self.go_on_without(evidence, out);
            }
            // No peer waits for this rank, and the others may be writing their results.
            Phase::Running if evidence.is_finalized() && evidence.own_end().is_some() => {
                self.set_stop_mode(StopMode::UnlessFinalized)
            }
            Phase::Running | Phase::Stopping { .. } | Phase::Placing { .. } => {}
            Phase::Launching | Phase::Draining(_) | Phase::Done(_) => return,
        }
        self.evidence.push(evidence);
        self.stop(extent, &ranks);
    }

    /// Starts the whole job again, which uses none of its restarts.
    pub(super) fn restart_on_request(&mut self, from: Option<Seq>) -> Result<(), String> {
        match self.phase {
            Phase::Running => {
                self.name_best_checkpoint()
                    .map_or(Ok(()), |_| self.check_stdin_allows_restore())?;
                self.request_origin(from)?
            }
            Phase::Launching => return Err("the job's ranks have not started yet".into()),
            Phase::Stopping { ending: None, .. } | Phase::Placing { .. } => {
                return Err("the job is restarting already".into());
            }
            _ => return Err("the job is ending".into()),
        }
        self.restart_requested = true;
        self.stop(Extent::WholeJob, &RankSet::new());
        Ok(())
    }

    /// Orders `ranks` stopped, or all of them, on top of any stop that is under way.
    pub(super) fn stop(&mut self, wider: Extent, ranks: &RankSet) {
        let (extent, ending) = match &mut self.phase {
            Phase::Stopping { extent, ending } => (wider.max(*extent), ending.take()),
            Phase::Placing { extent, .. } => (wider.max(*extent), None),
            _ => (wider, None),
        };
        self.phase = Phase::Stopping { extent, ending };
        let ranks = if extent == Extent::WholeJob { &self.ranks() } else { ranks };
        if !ranks.is_subset(&self.orders.stop) {
            self.amend().stop |= ranks;
        }
    }

    /// Sets how ranks are stopped from now on. [`StopMode::Kill`] is never withdrawn.
    pub(super) fn set_stop_mode(&mut self, mode: StopMode) {
        if ![mode, StopMode::Kill].contains(&self.orders.stop_mode) {
            self.amend().stop_mode = mode;
        }
    }

    fn stop_sparing_finalized_ranks(&mut self) {
        if self.orders.stop_mode == StopMode::UnlessFinalized {
            self.set_stop_mode(StopMode::default());
        }
    }

    /// Ends the job whatever the ranks do next. An earlier ending stands unless this one `overrides`.
    pub(super) fn end_job(&mut self, new: Ending, overrides: bool) {
        match &mut self.phase {
            Phase::Done(_) => {}
            Phase::Draining(ending) | Phase::Stopping { ending: Some(ending), .. } => {
                if overrides {
                    *ending = new;
                }
            }
            _ => {
                self.stop_sparing_finalized_ranks();
                self.amend().is_ending = true;
                self.stop(Extent::WholeJob, &RankSet::new());
                self.phase = Phase::Stopping { extent: Extent::WholeJob, ending: Some(new) };
            }
        }
    }

    pub(super) fn advance(&mut self, out: &mut Out) {
        loop {
            let before = (std::mem::discriminant(&self.phase), out.len());
            if !matches!(self.phase, Phase::Done(_)) {
                self.tend_predictions(out);
                self.tend_checkpoints(out);
                self.tend_migration(out);
                self.tend_hangs(out);
                self.check_stdin_replay(out);
            }
            match &self.phase {
                Phase::Launching | Phase::Placing { .. } if self.is_choosing_files() => {}
                Phase::Launching => self.start_first_epoch(),
                Phase::Running => self.watch_ranks(out),
                Phase::Stopping { .. } => self.settle(out),
                Phase::Placing { .. } => self.restart(out),
                Phase::Draining(_) => self.dismiss(false, out),
                Phase::Done(_) => {}
            }
            if before == (std::mem::discriminant(&self.phase), out.len()) {
                return;
            }
        }
    }

    fn start_first_epoch(&mut self) {
        match self.seat_first_epoch() {
            Some(Ok(reseated)) => self.start_epoch(Epoch(0), reseated),
            Some(Err(reason)) => self.end_job(Ending::because(exit::LOST, reason), false),
            None => {}
        }
    }

    fn watch_ranks(&mut self, out: &mut Out) {
        let ranks = self.ranks();
        if !self.epoch_announced && ranks.is_subset(&(&self.progress.started | &self.orders.stop)) {
            self.announce_epoch(out);
        }
        self.check_for_absentees(out);
        if matches!(self.phase, Phase::Running) && self.is_over(&ranks) && self.files_are_settled()
        {
            let ending = if self.job.recovery.on_failure == OnFailure::Continue {
                self.survivors.ending(&self.progress.finished)
            } else if self.orders.killed.is_empty() {
                Ending { exit: 0, reason: None }
            } else {
                let reason = format!("{} did not finish", name_ranks(&self.orders.killed));
                Ending::because(End::KilledByCommand.exit_status(), reason)
            };
            self.drain(ending, out);
        }
    }

    /// Those who have joined a world would wait for ever for a rank that ended before it did.
    /// So would the rank that spawned it.
    fn check_for_absentees(&mut self, out: &mut Out) {
        let Some(plan) = self.orders.plan.clone() else { return };
        let unjoined = &(&self.progress.finished - &self.progress.joined) - &self.reported;
        let missed = match self.job.recovery.on_failure {
            OnFailure::Continue => &self.list_awaited_dead_ranks() - self.collectives.wired(),
            _ => self.orders.killed.clone(),
        };
        if unjoined.is_empty() && missed.is_empty() {
            return;
        }
        let joined = self.progress.joined.clone();
        let is_awaited = |world: &&World| {
            let is_wanted = || !world.ranks().intersects(&(&self.orders.stop - &self.orders.dead));
            world.ranks().intersects(&joined)
                || world.parent.is_some_and(|parent| joined.contains(parent)) && is_wanted()
        };
        let awaited: Vec<_> = plan.worlds.iter().filter(is_awaited).map(World::ranks).collect();
        for world in awaited {
            if missed.intersects(&world) {
                let exit = self.survivors.first_status.unwrap_or(Signal::TERM.exit_status());
                let who = name_ranks(&(&missed & &world));
                let mut reason = format!("the other MPI ranks cannot go on without {who}");
                if self.job.recovery.on_failure == OnFailure::Continue {
                    reason += ": it ended before they had its address, or their library lacks \
                               fault tolerance (ULFM)";
                }
                return self.end_job(Ending::because(exit, reason), false);
            }
            if let Some(rank) = (&unjoined & &world).first()
                && let Some(seat) = plan.seat_of(rank)
            {
                let failure = Failure {
                    proc: plan.proc(rank),
                    end: End::EndedWithoutJoining,
                    age: std::time::Duration::ZERO,
                    ran_for: self.now - self.epoch_began,
                    finalized: false,
                    last_words: String::new(),
                    oom_kill: None,
                };
                return self.rank_failed(seat.host, failure, out);
            }
        }
    }

    /// Whether nothing is left of `ranks`, and every failure has told its story.
    pub(super) fn is_over(&self, ranks: &RankSet) -> bool {
        ranks.is_subset(&self.progress.ended) && self.progress.failed.is_subset(&self.reported)
    }

    fn obstacle_to_replacing(&self) -> Option<&'static str> {
        if self.services.has_rendezvous {
            return Some("its ranks use torch.distributed and cannot be replaced alone");
        }
        // MPI has no way to take a new process into a running world.
        if self.progress.joined.is_empty() {
            self.obstacle_to_rollback()
        } else {
            Some("its ranks have joined MPI and cannot be replaced alone")
        }
    }

    fn must_restart_whole(&self) -> bool {
        self.obstacle_to_replacing().is_some()
    }

    fn settle(&mut self, out: &mut Out) {
        if self.must_restart_whole() {
            self.stop(Extent::WholeJob, &RankSet::new());
        }
        let Phase::Stopping { extent, ending } = &self.phase else { return };
        if !self.is_over(&self.orders.stop) {
            return;
        }
        let (extent, ending) = (*extent, ending.clone());
        let (evidence, known) = (std::mem::take(&mut self.evidence), self.causes.len());
        if !evidence.is_empty() {
            let independent = self.job.recovery.on_failure == OnFailure::Replace
                && !self.must_restart_whole()
                && !evidence.iter().any(|e| matches!(e.own_end(), Some(End::FailedToStart(_))));
            let blame = Blame::settle(evidence, independent);
            if blame.causes[0].own_end().and_then(End::abort_code) == Some(0) {
                let all_done = Ending { exit: 0, reason: None };
                return self.give_up(ending.unwrap_or(all_done), out);
            }
            let stopped = &(&self.orders.stop & &self.progress.started) - &self.progress.finished;
            let stopped = &(&stopped - &self.reported) - &self.orders.killed;
            self.announce(&blame, stopped.len(), out);
            self.causes.extend(blame.causes);
        }
        if let Some(ending) = ending {
            return self.drain(ending, out);
        }
        let ends: Vec<_> = self.causes.iter().filter_map(Evidence::own_end).collect();
        let exit = self.causes.first().map_or(exit::FAILED, Evidence::exit_status);
        let is_requested = self.restart_requested && self.causes.is_empty();
        match if is_requested { Ok(Restart::Requested) } else { self.supervisor.consider(&ends) } {
            Ok(restart) => {
                let causes = std::mem::take(&mut self.causes);
                self.count_strikes(&causes[known..], out);
                (self.causes, self.phase) = (causes, Phase::Placing { extent, restart });
            }
            Err(refusal) => self.give_up(Ending { exit, reason: refusal.reason() }, out),
        }
    }

    fn give_up(&mut self, ending: Ending, out: &mut Out) {
        self.end_job(ending, false);
        self.settle(out);
    }

    fn restart(&mut self, out: &mut Out) {
        let Phase::Placing { extent, .. } = self.phase else { return };
        if extent == Extent::FailedRanks && self.must_restart_whole() {
            return self.stop(Extent::WholeJob, &RankSet::new());
        }
        if let Err(reason) = self.check_stdin_allows_restore()
            && self.name_best_checkpoint().is_some()
        {
            return self
                .end_job(Ending::because(exit::LOST, format!("giving up: {reason}")), false);
        }
        if self.migration.as_ref().is_some_and(|migration| migration.stopped.is_some())
            && let Err(why) = self.seat_migration()
        {
            self.fail_migration(&why, out);
        }
        let Some(reseated) = self.reseat(extent) else { return };
        let reseated = match reseated {
            Ok(reseated) => reseated,
            // A smaller job needs new numbers for all its ranks.
            Err(_) if extent == Extent::FailedRanks && self.job.recovery.min_ranks.is_some() => {
                return self.stop(Extent::WholeJob, &RankSet::new());
            }
            Err(_) if self.awaits_hosts(out) => return,
            Err(reason) => return self.end_job(Ending::because(exit::LOST, reason), false),
        };
        self.hosts_awaited_until = None;
        let Phase::Placing { restart, .. } = std::mem::replace(&mut self.phase, Phase::Running)
        else {
            return;
        };
        self.supervisor.spend(&restart);
        let epoch = Epoch(self.epoch().0 + 1);
        self.cut_checkpoint_short("its epoch ended first", out);
        let from =
            self.name_best_checkpoint().map(|best| format!(" from {best}")).unwrap_or_default();
        let is_moving = restart == Restart::Requested && !self.orders.migrated.is_empty();
        let why = if is_moving { "to migrate".into() } else { restart.to_string() };
        let mut message = match &reseated.alone {
            Some(ranks) => format!("replacing {}{from} in epoch {epoch}, {why}", name_ranks(ranks)),
            None => format!("restarting{from} in epoch {epoch}, {why}"),
        };
        if reseated.alone.is_none()
            && (restart != Restart::Requested || self.services.has_rendezvous)
            && self.job.recovery.on_failure == OnFailure::Replace
        {
            message += "\n  the whole job restarts";
            if let Some(obstacle) = self.obstacle_to_replacing() {
                message += &format!(", since {obstacle}");
            }
        }
        for note in &reseated.notes {
            message += &format!("\n  {note}");
        }
        let mut event = self.tell(EventKind::Restarting, Severity::Warning, message);
        event.0.state = (restart == Restart::Requested).then(|| ON_REQUEST.into());
        let event = event.ranks(reseated.alone.as_ref().unwrap_or(&RankSet::new()));
        event.victims_of_host(std::mem::take(&mut self.victims)).say(out);
        self.start_epoch(epoch, reseated);
    }

    fn start_epoch(&mut self, epoch: Epoch, reseated: Reseated) {
        let Reseated { seating, programs, alone, .. } = reseated;
        let mut plan = Plan { epoch, ..Plan::default() };
        if let Some((ranks, old)) = alone.zip(self.orders.plan.as_deref()) {
            plan.worlds = old.worlds.clone();
            plan.rendezvous = old.rendezvous;
            plan.replaced = old.replaced.iter().map(|(at, set)| (*at, set - &ranks)).collect();
            plan.replaced.retain(|(_, set)| !set.is_empty());
            self.progress.forget(&ranks);
            self.reported -= &ranks;
            plan.replaced.push((epoch, ranks));
        } else {
            let world = World { epoch, programs, ..World::default() };
            plan.worlds = vec![world];
            plan.rendezvous = self.venues.choose(&seating);
            self.progress = Progress::default();
            self.reported = RankSet::new();
            self.collectives.reset();
            self.services = Default::default();
            self.survivors = Default::default();
        }
        self.exchange = Default::default();
        self.stop_sparing_finalized_ranks();
        let orders = self.amend();
        orders.killed = &orders.killed & &plan.ranks();
        (orders.stop, orders.migrated) = (orders.killed.clone(), RankSet::new());
        orders.dead = &orders.dead & &orders.killed;
        orders.revoked.clear();
        orders.stuck = RankSet::new();
        // A signal that was meant for the old processes must not meet the new ones.
        let fresh = plan.replaced.last().map_or_else(|| plan.ranks(), |(_, ranks)| ranks.clone());
        orders.signals.iter_mut().for_each(|(_, _, ranks)| *ranks -= &fresh);
        self.plan_resume(&mut plan);
        self.adopt(plan, seating);
        self.reopen_checkpoints(&(&self.ranks() - &fresh));
        self.restart_requested = false;
        self.causes.clear();
        self.hangs.begin_epoch(self.now);
        (self.epoch_began, self.epoch_announced, self.phase) = (self.now, false, Phase::Running);
    }

    /// Makes `plan`, with these seats, the one in force.
    pub(super) fn adopt(&mut self, mut plan: Plan, seating: Seating) {
        plan.tuned = self.job.tuning && self.roster.accelerated.is_empty();
        plan.seats.clear();
        for (host, ranks) in seating.into_iter().filter(|(_, ranks)| !ranks.is_empty()) {
            let entry = &mut self.roster[host];
            entry.share = entry.share.max((&ranks & &plan.worlds[0].ranks()).len());
            if self.orders.lost.contains(host) {
                self.progress.ended |= &ranks;
            }
            plan.seats.push(Seat { host, name: entry.spec.name.clone(), ranks });
        }
        self.used |= &plan.seats.iter().map(|seat| seat.host).collect::<HostSet>();
        self.note_new_seats(&plan.seats);
        self.amend().plan = Some(Arc::new(plan));
        self.plan_serial = self.orders.serial;
    }

    /// Says that the epoch has started, once: when all its ranks run, or before what cut it short.
    pub(super) fn announce_epoch(&mut self, out: &mut Out) {
        if let Some(plan) = &self.orders.plan
            && !std::mem::replace(&mut self.epoch_announced, true)
        {
            let (ranks, hosts) = (plan.ranks(), count(plan.seats.len() as u32, "host"));
            let message =
                format!("epoch {}: {} on {hosts}", plan.epoch, count(ranks.len(), "rank"));
            let mut event = self.tell(EventKind::EpochStarted, Severity::Info, message);
            event.0.seats = Some(std::mem::take(&mut self.new_seats));
            event.ranks(&ranks).say(out);
        }
    }

    fn drain(&mut self, ending: Ending, out: &mut Out) {
        self.announce_epoch(out);
        self.amend().stage = Stage::Draining;
        self.phase = Phase::Draining(ending);
    }

    /// Ends the job once all output is in, or at once if the user will not wait for it.
    pub(super) fn dismiss(&mut self, abandon: bool, out: &mut Out) {
        let (Phase::Draining(ending) | Phase::Stopping { ending: Some(ending), .. }) = &self.phase
        else {
            return;
        };
        if !(abandon || self.all_obeyed() && self.checkpoints_are_saved()) {
            return;
        }
        let Ending { exit, reason } = ending.clone();
        self.deny_wishes(Seq(u32::MAX), "the job ended first", out);
        let severity = if reason.is_some() { Severity::Error } else { Severity::Info };
        let message = reason.unwrap_or_else(|| format!("the job ended with status {exit}"));
        let mut event = self.tell(EventKind::JobEnded, severity, message);
        event.0.exit = Some(exit);
        event.victims_of_host(std::mem::take(&mut self.victims)).say(out);
        self.phase = Phase::Done(exit);
        self.amend().stage = Stage::Dismissed;
        self.answer_waiters(out);
        self.publish(out);
        out.push(HeadEffect::Exit(exit));
    }

    pub(super) fn is_current(&self, proc: Proc) -> bool {
        let plan = self.orders.plan.as_ref();
        plan.is_some_and(|plan| plan.ranks().contains(proc.rank) && plan.proc(proc.rank) == proc)
    }
}
