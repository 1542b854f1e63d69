//! Commands from operators. One that changes something is answered when the change has been made.

use std::collections::BTreeMap;
use std::time::Duration;

use stanchion_protocol::{
    Census, Command, End, Epoch, EventKind, HostId, HostSet, HostSpec, HostStatus, JobStatus, Lane,
    MAX_HOSTS, OnFailure, Origin, Rank, RankSet, RankStatus, Reply, Seq, Severity, Signal,
    StopMode, Ticket, Time, ToDaemon, exit,
};

use super::checkpoints::Then;
use super::recovery::{Ending, Phase};
use super::roster::{Host, HostState, Standing};
use super::story::{name_ranks, span};
use super::{Head, HeadEffect, Out};

/// How long a listing waits for the process ids of silent hosts.
const CENSUS_PATIENCE: Duration = Duration::from_secs(2);
/// After a second interrupt, how long the head still waits for hosts and for the output's reader.
const LAST_PATIENCE: Duration = Duration::from_secs(2);
/// A daemon that is out of touch for more than so many signals misses the oldest.
const SIGNALS_KEPT: usize = 64;

pub enum Awaited {
    Obedience,
    EndOf(RankSet),
    EndOfJob,
    Host(HostId),
    Restart { after: Epoch, from: Option<Seq> },
    Census { missing: HostSet, answers: BTreeMap<HostId, Census>, until: Time },
}

impl Head {
    pub(super) fn command(&mut self, ticket: Ticket, command: Command, out: &mut Out) {
        let awaited = match command {
            Command::Summary => {
                return out.push(HeadEffect::Reply(ticket, Reply::Status(self.summary())));
            }
            Command::Status => Ok(self.take_census(ticket, out)),
            Command::Signal { signal, ranks } => self.existing(ranks).map(|ranks| {
                self.signal(signal, ranks);
                Awaited::Obedience
            }),
            Command::Kill { ranks: None } => {
                self.interrupt(Signal::TERM);
                Ok(Awaited::EndOfJob)
            }
            Command::Kill { ranks } => self.existing(ranks).map(|ranks| self.kill(ranks, out)),
            Command::Interrupt(signal) => {
                self.interrupt(signal);
                return out.push(HeadEffect::Reply(ticket, Reply::Done));
            }
            Command::AddHost(spec) => self.add_host(spec, out),
            Command::Migrate(request) => {
                let Err(reason) = self.request_migration(request, ticket, out) else { return };
                Err(reason)
            }
            Command::Events { follow: true } => Ok(Awaited::EndOfJob),
            Command::Events { follow: false } => {
                return out.push(HeadEffect::Reply(ticket, Reply::Done));
            }
            Command::Checkpoint { stop } => {
                let then = if stop { Then::Stop("stopped on command".into()) } else { Then::GoOn };
                let Err(reason) = self.wish_for_checkpoint(then, Some(ticket)) else { return };
                Err(reason)
            }
            Command::Restart { from } => self
                .restart_on_request(from)
                .map(|()| Awaited::Restart { after: self.epoch(), from }),
        };
        match awaited {
            Ok(awaited) => self.waiters.push((ticket, awaited)),
            Err(reason) => out.push(HeadEffect::Reply(ticket, Reply::Refused(reason))),
        }
    }

    fn existing(&self, ranks: Option<RankSet>) -> Result<RankSet, String> {
        let all = self.ranks();
        match ranks {
            _ if all.is_empty() => Err("the job's ranks have not started yet".into()),
            Some(ranks) if !ranks.is_subset(&all) => {
                Err(format!("the job has {}, not {}", name_ranks(&all), &ranks - &all))
            }
            ranks => Ok(ranks.unwrap_or(all)),
        }
    }

    pub(super) fn signal(&mut self, signal: Signal, ranks: RankSet) {
        let orders = self.amend();
        orders.signals.push((orders.serial, signal, ranks));
        if orders.signals.len() > SIGNALS_KEPT {
            orders.signals.remove(0);
        }
    }

    /// The first time gracefully, the second time at once.
    pub(super) fn interrupt(&mut self, signal: Signal) {
        if std::mem::replace(&mut self.interrupted, true) {
            return self.end_immediately();
        }
        let ending = Ending::because(signal.exit_status(), format!("ended by {signal}"));
        if signal == Signal::TERM {
            self.end_after_checkpoint(ending);
        } else {
            // SIGKILL stands for a dead launcher, and is followed by a second interrupt.
            if signal != Signal::KILL {
                self.set_stop_mode(StopMode::Signal(signal));
            }
            self.end_job(ending, true);
        }
    }

    /// Kills the ranks of a job that is ending, and waits only briefly for hosts and output.
    fn end_immediately(&mut self) {
        self.skip_last_checkpoint();
        self.set_stop_mode(StopMode::Kill);
        self.abandon_at.get_or_insert(self.now + LAST_PATIENCE);
    }

    /// A job whose output is incomplete never exits with 0.
    pub(super) fn abandon_output(&mut self) {
        if matches!(self.phase, Phase::Draining(Ending { exit: 0, .. })) {
            let reason = "the time limit is reached, and the reader of the output has stalled";
            self.end_job(Ending::because(exit::LIMIT, reason), true);
        }
        self.end_immediately();
    }

    /// Ends the job as SIGTERM does, unless it is ending already.
    pub(super) fn end_at_time_limit(&mut self, limit: Duration) {
        let reason = format!("the time limit of {} is reached", span(limit));
        let ending = Ending::because(exit::LIMIT, reason);
        match self.phase {
            _ if self.interrupted => {}
            Phase::Running => self.end_after_checkpoint(ending),
            _ => self.end_job(ending, false),
        }
    }

    fn kill(&mut self, ranks: RankSet, out: &mut Out) -> Awaited {
        let ranks = &(&ranks - &self.progress.finished) - &self.orders.killed;
        if !ranks.is_empty() {
            let goes_on = self.job.recovery.on_failure == OnFailure::Continue;
            let orders = self.amend();
            orders.killed |= &ranks;
            orders.stop |= &ranks;
            if goes_on {
                orders.dead |= &ranks;
            }
            let message = format!("killing {} on command", name_ranks(&ranks));
            let mut event = self.tell(EventKind::RankKilled, Severity::Warning, message);
            event.0.state = Some(End::KilledByCommand.name().into());
            event.0.rank = ranks.first().filter(|_| ranks.len() == 1);
            event.ranks(&ranks).say(out);
        }
        Awaited::EndOf(ranks)
    }

    fn add_host(&mut self, spec: HostSpec, out: &mut Out) -> Result<Awaited, String> {
        let is_it = |host: &Host| {
            host.state != HostState::Lost && host.spec.name.eq_ignore_ascii_case(&spec.name)
        };
        let known = self.roster.iter().find(|(id, host)| is_it(host) && !self.is_parting(*id));
        match known.map(|(id, host)| (id, host.standing)) {
            Some((_, Standing::Good)) => Err(format!("{} is already part of the job", spec.name)),
            Some((id, _)) => {
                self.roster[id].standing = Standing::Good;
                self.withdraw_prediction(id);
                Ok(Awaited::Host(id))
            }
            None if self.roster.joined.len() >= MAX_HOSTS => {
                Err(format!("a job has at most {MAX_HOSTS} hosts"))
            }
            None => {
                // A repaired host is what it was, unless the offer says otherwise.
                let earlier = self.roster.iter().map(|(_, host)| &host.spec);
                let was = earlier.filter(|was| was.name == spec.name).last();
                let is_bare = spec == HostSpec { reach: spec.reach, ..HostSpec::named(&spec.name) };
                let spec = was.filter(|_| is_bare).cloned().unwrap_or(spec);
                Ok(Awaited::Host(self.launch_one(spec, out)))
            }
        }
    }

    fn take_census(&mut self, ticket: Ticket, out: &mut Out) -> Awaited {
        let missing = &(&self.roster.joined - &self.orders.lost) - &self.roster.suspected;
        for host in missing.iter() {
            self.write(host, Lane::Control, ToDaemon::Census(ticket), out);
        }
        Awaited::Census { missing, answers: BTreeMap::new(), until: self.now + CENSUS_PATIENCE }
    }

    pub(super) fn counted(&mut self, host: HostId, ticket: Ticket, census: Census) {
        if let Some((_, Awaited::Census { missing, answers, .. })) =
            self.waiters.iter_mut().find(|(waiting, _)| *waiting == ticket)
        {
            missing.remove(host);
            answers.insert(host, census);
        }
    }

    pub(super) fn waiters_deadline(&self) -> Option<Time> {
        let until = |(_, awaited): &(Ticket, Awaited)| match awaited {
            Awaited::Census { until, .. } => Some(*until),
            _ => None,
        };
        self.waiters.iter().filter_map(until).min()
    }

    pub(super) fn refuse_waiters_for(&mut self, lost: HostId, reason: &str, out: &mut Out) {
        let waits_for_it = |(_, awaited): &mut _| matches!(awaited, Awaited::Host(h) if *h == lost);
        for (ticket, _) in self.waiters.extract_if(.., waits_for_it) {
            out.push(HeadEffect::Reply(ticket, Reply::Refused(reason.into())));
        }
    }

    pub(super) fn answer_waiters(&mut self, out: &mut Out) {
        let is_over = matches!(self.phase, Phase::Done(_));
        for (ticket, awaited) in std::mem::take(&mut self.waiters) {
            let reply = match &awaited {
                Awaited::Obedience if is_over || self.all_obeyed() => Reply::Done,
                Awaited::EndOf(ranks)
                    if is_over || (ranks & &self.ranks()).is_subset(&self.progress.ended) =>
                {
                    Reply::Done
                }
                Awaited::EndOfJob if is_over => Reply::Done,
                Awaited::Host(host) if !is_over && self.roster.joined.contains(*host) => {
                    let name = self.roster.name(*host);
                    let message = format!("host {name} has joined as a spare");
                    self.tell(EventKind::HostAdded, Severity::Info, message).host(name).say(out);
                    Reply::Done
                }
                Awaited::Restart { after, from }
                    if self.epoch() > *after
                        && self.epoch_announced
                        && self.origin() != Origin::Undecided =>
                {
                    self.restarted(*from)
                }
                Awaited::Host(_) | Awaited::Restart { .. } if is_over => {
                    Reply::Refused("the job has ended".into())
                }
                Awaited::Census { missing, answers, until }
                    if is_over || missing.is_empty() || *until <= self.now =>
                {
                    Reply::Status(self.status(answers))
                }
                _ => {
                    self.waiters.push((ticket, awaited));
                    continue;
                }
            };
            out.push(HeadEffect::Reply(ticket, reply));
        }
    }

    fn restarted(&self, wanted: Option<Seq>) -> Reply {
        let from = if let Origin::Checkpoint(id) = self.origin() { Some(id.seq) } else { None };
        match wanted {
            Some(seq) if from != wanted => Reply::Refused(format!(
                "checkpoint {seq} was rejected; the job restarted from another"
            )),
            _ => Reply::Restarted { epoch: self.epoch(), from },
        }
    }

    fn summary(&self) -> JobStatus {
        let state = match self.phase {
            Phase::Launching => "launching",
            Phase::Running if self.orders.paused => "paused",
            Phase::Running | Phase::Stopping { ending: None, .. } if self.migration.is_some() => {
                "migrating"
            }
            Phase::Running => "running",
            Phase::Stopping { ending: None, .. } | Phase::Placing { .. } => "recovering",
            Phase::Stopping { .. } | Phase::Draining(_) | Phase::Done(_) => "ending",
        };
        JobStatus {
            job: self.job.id,
            name: self.job.name.clone(),
            pid: self.pid,
            state: state.into(),
            epoch: self.epoch(),
            size: self.orders.plan.as_ref().map_or(self.job.size(), |plan| plan.ranks().len()),
            restarts: self.supervisor.restarts(),
            seconds: (self.now - self.began).as_secs_f64(),
            checkpoint: self.checkpoint_status(),
            headway: self.headway(),
            host_counts: self.host_counts(),
            hosts: Vec::new(),
            ranks: Vec::new(),
        }
    }

    fn status(&self, census: &BTreeMap<HostId, Census>) -> JobStatus {
        let mut status = self.summary();
        for (id, host) in self.roster.latest_of_each_name() {
            status.hosts.push(HostStatus {
                host: host.spec.name.clone(),
                state: self.host_state_name(id).into(),
                pid: census.get(&id).map(|census| census.daemon),
            });
        }
        let Some(plan) = &self.orders.plan else { return status };
        let pids: BTreeMap<_, _> = census.values().flat_map(|c| c.ranks.iter().copied()).collect();
        let usage: BTreeMap<_, _> = census.values().flat_map(|c| c.usage.iter().copied()).collect();
        for seat in &plan.seats {
            status.ranks.extend(seat.ranks.iter().map(|rank| {
                let (proc, host) = (plan.proc(rank), seat.name.clone());
                let pid = pids.get(&proc).copied();
                let state = self.rank_state_name(rank, pid.is_some()).into();
                let cpu_seconds = usage.get(&proc).map(|usage| usage.cpu.as_secs_f64());
                let memory = usage.get(&proc).map(|usage| usage.memory);
                RankStatus { rank, epoch: proc.epoch, host, state, pid, cpu_seconds, memory }
            }));
        }
        status.ranks.sort_by_key(|rank| rank.rank);
        status
    }

    fn rank_state_name(&self, rank: Rank, has_process: bool) -> &'static str {
        match (self.progress.ended.contains(rank), self.orders.stop.contains(rank)) {
            _ if self.progress.finished.contains(rank) => End::Finished.name(),
            _ if self.reported.contains(rank) => "failed",
            (true, _) if self.orders.killed.contains(rank) => End::KilledByCommand.name(),
            (true, _) if self.orders.migrated.contains(rank) => End::Migrated.name(),
            (true, _) => End::KilledInCleanup.name(),
            (false, true) => "stopping",
            (false, false) if has_process || self.progress.started.contains(rank) => "running",
            (false, false) => "starting",
        }
    }
}
