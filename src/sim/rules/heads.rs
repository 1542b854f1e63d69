//! Whether the job has one head at a time, and one history through all of them.

use std::collections::BTreeMap;

use stanchion_protocol::{Event, EventKind, HostId, HostSet, Term};

use super::{Rule, Rules};
use crate::scenario::Action;

#[derive(Default)]
pub struct Heads {
    has_failover: bool,
    /// For each head, the events and pieces of output that it has recorded, and those of them that it
    /// may let go since it has found its term current afterwards.
    told: BTreeMap<Term, (usize, usize)>,
    acting: Term,
    /// The last term that each daemon has won.
    won: BTreeMap<HostId, Term>,
    started_since_fault: usize,
    /// The faults so far that can cost a head its job, or hinder the next.
    blows: u32,
    pub has_stalled: bool,
    job_has_started: bool,
    job_has_ended: bool,
}

impl Heads {
    pub fn new(has_failover: bool) -> Self {
        Self { has_failover, ..Self::default() }
    }

    pub fn struck(&mut self, action: &Action) {
        self.started_since_fault = 0;
        self.has_stalled |= *action == Action::StallDisk;
        self.blows += match action {
            Action::SlowLink(_) => 2,
            Action::KillHead
            | Action::FreezeHead
            | Action::KillDaemon
            | Action::EvictHost
            | Action::FreezeDaemon
            | Action::CrashHost
            | Action::FreezeHost
            | Action::Partition { .. }
            | Action::ResetLink
            | Action::FillDisk
            | Action::StallDisk => 2 - u32::from(self.job_has_started),
            _ => 0,
        };
    }

    pub fn has_changed(&self) -> bool {
        !self.won.is_empty()
    }

    /// Whether the hosts that no fault has struck must get through whatever happened to the head.
    pub fn must_spare_hosts(&self) -> bool {
        self.has_failover && self.blows == 1
    }
}

impl Rules {
    /// An old head would take such an echo as leave to renew the leases.
    pub fn echoed(&mut self, host: HostId, heartbeat: u64, hosts: &HostSet) {
        let is_old = |term: &Term| heartbeat < term.heartbeat_base();
        if self.heads.won.get(&host).is_some_and(is_old) && hosts.contains(host) {
            self.broken(Rule::OneHead, format!("daemon {host} echoes a head that it has replaced"));
        }
    }

    pub fn head_started(&mut self, host: HostId, term: Term) {
        self.heads.won.insert(host, term);
        self.heads.started_since_fault += 1;
        (self.is_ambiguous, self.head_troubled) = (true, true);
        if self.heads.blows == 0 && !self.is_unfit {
            self.broken(Rule::OneHead, "a daemon took the job from a healthy head".into());
        } else if self.heads.started_since_fault > 2 * self.daemons.len() + 10 {
            self.broken(Rule::NoHang, "the job changes heads without end".into());
        }
    }

    pub fn recorded(&mut self, term: Term, pieces: usize) {
        self.heads.told.entry(term).or_default().0 += pieces;
    }

    /// A head has found its term current. Its history `continues` the one that readers were shown.
    pub fn confirmed(&mut self, term: Term, continues: bool) {
        let (recorded, confirmed) = self.heads.told.entry(term).or_default();
        *confirmed += std::mem::take(recorded);
        if term < std::mem::replace(&mut self.heads.acting, term) || !continues {
            self.broken(Rule::OneHead, format!("head {term} has a history of its own"));
        }
    }

    pub fn released(&mut self, term: Term) {
        let (_, confirmed) = self.heads.told.entry(term).or_default();
        match confirmed.checked_sub(1) {
            Some(left) => *confirmed = left,
            None => self.broken(Rule::OneHead, format!("head {term} acted ahead of its journal")),
        }
    }

    pub(super) fn head_event(&mut self, event: &Event) {
        self.heads.job_has_started |= event.event == EventKind::EpochStarted;
        if std::mem::replace(&mut self.heads.job_has_ended, event.exit.is_some()) {
            self.broken(Rule::TrueReports, format!("{} came after the job's end", event.event));
        }
    }

    /// No process of the job is left, and no head has ended it.
    pub fn deserted(&mut self) {
        let is_well = |daemon: &&super::DaemonRecord| !self.troubled.contains(daemon.place);
        let has_heir = self.daemons.iter().filter(is_well).any(|daemon| daemon.is_heir);
        if self.heads.must_spare_hosts() && !self.heads.job_has_ended && !self.is_unfit && has_heir
        {
            self.broken(Rule::NoNeedlessLoss, "no daemon took the job over".into());
        }
    }
}
