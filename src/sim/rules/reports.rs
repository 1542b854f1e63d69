//! Whether the head's events and its exit status tell the truth.

use stanchion_protocol::{End, Event, EventKind, OnFailure, Proc, Rank, RankSet, Stage, Term};

use super::{Fate, Incarnation, Place, Rule, Rules};

impl Rules {
    pub fn event(&mut self, event: &Event, place: Option<Place>) {
        if event.epoch < std::mem::replace(&mut self.event_epoch, event.epoch) {
            self.broken(Rule::EpochsRise, format!("an event went back to epoch {}", event.epoch));
        }
        let is_fenced = event.state.as_deref() == Some(End::HeartbeatFailed.name());
        // A daemon that has yet to get the job cannot look for another head.
        let is_spared = self.heads.must_spare_hosts() && !event.message.contains("not be started");
        // Nor can one without the directory, if a head that had ended the job could not write that.
        let is_spared =
            is_spared && !(self.heads.has_stalled && self.orders.stage == Stage::Draining);
        let is_calm = !self.is_unfit && (!self.head_troubled || is_spared);
        let is_well = is_calm && place.is_some_and(|p| !self.troubled.contains(p));
        if is_well && (is_fenced || event.event == EventKind::HostLost) {
            self.broken(Rule::NoNeedlessLoss, event.message.clone());
        }
        self.check_policy(event);
        self.head_event(event);
        self.checkpoint_event(event);
        self.migration_event(event, place);
        if (event.event, self.policy) == (EventKind::HostLost, OnFailure::Continue) {
            self.lost_ranks |=
                &event.ranks.iter().flat_map(|set| set.parse()).next().unwrap_or_default();
        }
        if let (EventKind::RankFailed, Some(rank)) = (event.event, event.rank) {
            self.reported(rank, place, !is_fenced);
        }
        for victims in event.victims.iter().flat_map(|victims| victims.parse::<RankSet>()) {
            victims.iter().for_each(|victim| self.reported(victim, None, false));
        }
    }

    /// A cause comes with the host that it is said to be on.
    fn reported(&mut self, rank: Rank, place: Option<Place>, is_blamed: bool) {
        let (is_calm, policy) = (!self.is_ambiguous && !self.any_quit, self.policy);
        let Some(plan) = &self.orders.plan else { return };
        let proc = plan.proc(rank);
        let Some(record) = self.record(proc) else {
            return self.broken(Rule::TrueReports, format!("{proc} never started"));
        };
        let (daemon, fate) = (record.daemon, record.fate);
        let lie = match fate {
            _ if std::mem::replace(&mut record.was_reported, true) => "was reported twice",
            None | Some(Fate::Stopped | Fate::Finished) if is_blamed && !record.is_hung => {
                "was blamed, but did not fail"
            }
            Some(Fate::Victim) if is_blamed && is_calm && policy != OnFailure::Continue => {
                "was blamed, but is a victim"
            }
            _ if place.is_some_and(|place| place != self.daemons[daemon.index()].place) => {
                "was reported on the wrong host"
            }
            _ => return,
        };
        self.broken(Rule::TrueReports, format!("{proc} {lie} ({fate:?})"));
    }

    pub fn head_exited(&mut self, head: Term, status: u8) {
        if self.commands.values().any(|asked| *asked == head) {
            self.broken(Rule::NoHang, "a command was never answered".into());
        }
        // A second interrupt tells the head not to wait for anything.
        if self.interruptions > 1 {
            return;
        }
        if self.running > 0 {
            self.broken(Rule::NothingLeft, format!("{} ranks outlive the head", self.running));
        }
        if status == 0 && !self.any_quit {
            self.check_work_is_done();
        }
        if status != 0 {
            self.check_last_checkpoint_is_saved();
        }
        self.check_no_step_was_lost();
        let omission = self.incarnations().find_map(|(proc, record)| self.omission(proc, record));
        if let Some((rule, detail)) = omission {
            self.broken(rule, detail);
        }
    }

    fn check_work_is_done(&mut self) {
        let Some(plan) = self.orders.plan.clone() else {
            return self.broken(Rule::HonestExit, "no rank ever started".into());
        };
        // A spawn that fails is its parent's business, and the head stops its ranks.
        let stopped_spawns = &self.orders.stop - &plan.worlds[0].ranks();
        let survivors =
            &(&plan.ranks() - &(&self.orders.dead | &self.lost_ranks)) - &stopped_spawns;
        let mut unfinished = |rank: &Rank| {
            self.record(plan.proc(*rank)).is_none_or(|record| record.fate != Some(Fate::Finished))
        };
        if let Some(rank) = survivors.iter().find(&mut unfinished) {
            self.broken(Rule::HonestExit, format!("rank {rank} did not finish"));
        } else if plan.ranks().iter().all(|rank| unfinished(&rank)) {
            self.broken(Rule::HonestExit, "no rank finished".into());
        }
    }

    /// What a host had not yet said when it was lost is lost with it.
    fn omission(&self, proc: Proc, record: &Incarnation) -> Option<(Rule, String)> {
        let is_unreported = record.fate == Some(Fate::Struck)
            && !(record.was_reported || record.was_told_to_end || self.any_quit)
            && !self.orders.killed.contains(proc.rank);
        let daemon = &self.daemons[record.daemon.index()];
        if daemon.is_lost || daemon.has_ended {
            None
        } else if record.delivered != record.written {
            Some((Rule::WholeOutput, format!("{proc} wrote more than {} lines", record.delivered)))
        } else {
            is_unreported
                .then(|| (Rule::TrueReports, format!("the failure of {proc} went unreported")))
        }
    }
}
