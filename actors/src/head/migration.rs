//! Migration: a checkpoint, and then the recovery path with other seats.
//!
//! ```text
//! requested → running → checkpointing → restarting → finished, or error from any of them
//! ```
//!
//! Nothing stops before the checkpoint is committed and the new seats are certain.

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    Destination, Epoch, EventKind, HostId, MigrationRequest, MigrationState, Move, Notice,
    OnFailure, Origin, Prediction, RankSet, Reply, Severity, Ticket, Time,
};

use super::checkpoints::Then;
use super::recovery::Phase;
use super::reseating::Extent;
use super::story::name_ranks;
use super::{Head, HeadEffect, Out};

#[derive(Serialize, Deserialize)]
pub struct Migration {
    pub moves: Vec<Move>,
    ranks: RankSet,
    /// The hosts that it empties.
    hosts: Vec<HostId>,
    #[serde(skip)]
    ticket: Option<Ticket>,
    /// The epoch that it ends, once its ranks are being stopped.
    pub stopped: Option<Epoch>,
}

impl Head {
    /// For an operator, who hears of it through `ticket`. A refusal changes nothing.
    pub(super) fn request_migration(
        &mut self,
        request: MigrationRequest,
        ticket: Ticket,
        out: &mut Out,
    ) -> Result<(), String> {
        if self.migration.is_some() {
            return Err("migration in progress".into());
        }
        let hosts = request
            .hosts
            .iter()
            .map(|name| self.living_host(name))
            .collect::<Result<Vec<_>, _>>()?;
        let until = request.within.map(|within| self.now + within);
        self.begin_migration(request.moves, hosts.clone(), until, Some(ticket), out);
        if let Some(Migration { ranks, .. }) = &self.migration {
            // Whatever else an operator means by it, the hosts' other ranks are in no danger.
            let seats = self
                .seating()
                .into_iter()
                .filter(|(host, seated)| !hosts.contains(host) && seated.intersects(ranks));
            for (host, seated) in seats.collect::<Vec<_>>() {
                let name = self.roster.name(host);
                let message =
                    format!("an operator wants {} off {name}", name_ranks(&(&seated & ranks)));
                self.tell(EventKind::FaultPredicted, Severity::Info, message)
                    .host(name)
                    .ranks(&(&seated & ranks))
                    .say(out);
            }
            let notice = request.within.map_or(Notice::Unknown, Notice::Within);
            for host in hosts {
                self.predict(
                    host,
                    Prediction { reason: "an operator drains it".into(), notice },
                    out,
                );
            }
            self.take_checkpoint_for_migration(out);
        }
        Ok(())
    }

    /// Leaves it `running`, unless it is impossible.
    pub(super) fn begin_migration(
        &mut self,
        mut moves: Vec<Move>,
        hosts: Vec<HostId>,
        until: Option<Time>,
        ticket: Option<Ticket>,
        out: &mut Out,
    ) {
        let mut ranks = moves.iter().fold(RankSet::new(), |all, one| &all | &one.ranks);
        let (seating, launched) = (self.seating(), self.launched_ranks());
        for seated in hosts.iter().filter_map(|host| seating.get(host)) {
            let rest = &(seated & &launched) - &ranks;
            ranks |= &rest;
            moves.push(Move { ranks: rest, to: Destination::Away });
        }
        self.migration =
            Some(Migration { moves, ranks: ranks.clone(), hosts, ticket, stopped: None });
        self.tell_of_migration(MigrationState::Requested, "is requested", out);
        let plan = match self.phase {
            Phase::Running if self.orders.paused => Err("the job is paused".into()),
            Phase::Running => self.seat_migration(),
            Phase::Launching => Err("the job's ranks have not started yet".into()),
            Phase::Stopping { ending: None, .. } | Phase::Placing { .. } => {
                Err("the job is recovering".into())
            }
            _ => Err("the job is ending".into()),
        };
        let wished = plan.and_then(|(_, notes)| match ranks.is_empty() {
            true => Ok("has no rank to move".into()),
            false => self
                .check_stdin_allows_restore()
                .and_then(|()| self.wish_for_checkpoint(Then::Migrate(until), None))
                .map(|()| format!("puts {}", notes.join(", "))),
        });
        match wished {
            Ok(what) => self.tell_of_migration(MigrationState::Running, &what, out),
            Err(why) => self.fail_migration(&why, out),
        }
    }

    pub(super) fn take_checkpoint_for_migration(&mut self, out: &mut Out) {
        if self.migration.as_ref().is_some_and(|migration| !migration.ranks.is_empty()) {
            self.warn_of_migration();
            self.tell_of_migration(MigrationState::Checkpointing, "waits for a checkpoint", out);
        }
    }

    pub(super) fn migration_checkpointed(&mut self, out: &mut Out) {
        match self.check_stdin_allows_restore().and_then(|()| self.seat_migration()) {
            Ok(_) => self.stop_for_migration(out),
            Err(why) => self.fail_migration(&why, out),
        }
    }

    fn stop_for_migration(&mut self, out: &mut Out) {
        let epoch = self.epoch();
        let Some(migration) =
            self.migration.as_mut().filter(|_| matches!(self.phase, Phase::Running))
        else {
            return;
        };
        migration.stopped = Some(epoch);
        let ranks = migration.ranks.clone();
        self.tell_of_migration(MigrationState::Restarting, "restarts the ranks", out);
        self.stop_to_move(&ranks);
    }

    /// Only a program that runs under `replace` is ready to go on beside new ranks.
    pub(super) fn stop_to_move(&mut self, ranks: &RankSet) {
        let alone = self.job.recovery.on_failure == OnFailure::Replace;
        self.restart_requested = true;
        self.amend().migrated = ranks.clone();
        self.stop(if alone { Extent::FailedRanks } else { Extent::WholeJob }, ranks);
    }

    pub(super) fn tend_migration(&mut self, out: &mut Out) {
        let Some(migration) = &self.migration else { return };
        let is_running = matches!(self.phase, Phase::Running);
        let has_moved = match migration.stopped {
            None => migration.ranks.is_empty(),
            Some(old) => {
                self.epoch() > old && self.epoch_announced && self.origin() != Origin::Undecided
            }
        };
        // Its hosts may lose power as soon as it has finished.
        let hosts_are_free = migration.hosts.iter().all(|host| self.has_been_let_go(*host));
        let keeps_ranks = |host: &HostId| {
            self.orders.plan.as_ref().is_some_and(|plan| plan.seat(*host).is_some())
        };
        let is_ending =
            matches!(self.phase, Phase::Stopping { ending: Some(_), .. } | Phase::Draining(_));
        if has_moved && (hosts_are_free || is_ending) {
            self.end_migration(MigrationState::Finished, "has finished", Reply::Done, out);
        } else if has_moved && migration.hosts.iter().any(keeps_ranks) {
            self.fail_migration("some ranks have nowhere else to go", out);
        } else if is_ending {
            self.fail_migration("the job is ending", out);
        } else if !is_running && migration.stopped.is_none_or(|old| self.epoch() > old) {
            self.fail_migration("the job restarts for another reason", out);
        }
    }

    pub(super) fn fail_migration(&mut self, why: &str, out: &mut Out) {
        self.withdraw_wish_to_migrate();
        self.end_migration(
            MigrationState::Error,
            &format!("has failed: {why}"),
            Reply::Refused(why.into()),
            out,
        );
    }

    fn end_migration(&mut self, state: MigrationState, what: &str, reply: Reply, out: &mut Out) {
        self.tell_of_migration(state, what, out);
        let ticket = self.migration.take().and_then(|migration| migration.ticket);
        out.extend(ticket.map(|ticket| HeadEffect::Reply(ticket, reply)));
    }

    fn tell_of_migration(&self, state: MigrationState, what: &str, out: &mut Out) {
        let Some(Migration { ranks, hosts, .. }) = &self.migration else { return };
        let names: Vec<_> = hosts.iter().map(|host| self.roster.name(*host)).collect();
        let subject = if names.is_empty() {
            format!("of {}", name_ranks(ranks))
        } else {
            format!("off {}", names.join(", "))
        };
        let severity =
            if state == MigrationState::Error { Severity::Error } else { Severity::Info };
        let mut event = self
            .tell(EventKind::Migration, severity, format!("the migration {subject} {what}"))
            .ranks(ranks);
        event.0.state = Some(state.to_string());
        event.0.host = names.first().filter(|_| names.len() == 1).map(|name| name.to_string());
        event.say(out);
    }

    pub(super) fn hosts_being_emptied(&self) -> &[HostId] {
        self.migration.as_ref().map_or(&[], |migration| &migration.hosts)
    }
}
