//! What a daemon tells its parent of its subtree, and when.
//!
//! A report goes up at once only at a milestone that the whole subtree has reached. Everything else
//! waits for the next heartbeat. That keeps the head's work in step with its children.

use std::sync::Arc;

use stanchion_protocol::{
    HostSet, KeepingReport, Peer, Progress, RankSet, Reach, Report, Stage, Up,
};

use super::{Daemon, Drain, Out, keeper};
use crate::children::Child;

/// What the head waits for. A change in any of it is worth a message. It adds up over a subtree,
/// which is far cheaper than merging the reports.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Milestone {
    serial: u64,
    busy: bool,
    hosts: u32,
    obeyed: u32,
    any_alive: bool,
    any_joined: bool,
    any_left_unjoined: bool,
    checkpoints: u64,
}

impl Milestone {
    pub fn of(report: &Report) -> Self {
        Self {
            serial: report.serial,
            busy: report.busy,
            hosts: report.hosts.iter().map(|(_, hosts)| hosts.len()).sum(),
            obeyed: report.obeyed.len(),
            ..Self::of_ranks(&report.progress, report.keeping.as_ref())
        }
    }

    fn of_ranks(progress: &Progress, keeping: Option<&KeepingReport>) -> Self {
        Self {
            checkpoints: keeper::milestones(keeping, &(&progress.placed - &progress.ended)),
            any_alive: !progress.placed.is_subset(&progress.ended),
            any_joined: !progress.joined.is_empty(),
            any_left_unjoined: !progress.finished.is_subset(&progress.joined),
            ..Self::default()
        }
    }

    /// Whether it is of a report on these orders, after which none is about to follow.
    fn is_final(&self, serial: u64) -> bool {
        self.hosts > 0 && self.serial == serial && !self.busy
    }

    fn add(mut self, child: &Self) -> Self {
        self.hosts += child.hosts;
        if child.serial == self.serial {
            self.obeyed += child.obeyed;
            self.any_alive |= child.any_alive;
            self.checkpoints |= child.checkpoints;
            self.any_joined |= child.any_joined;
            self.any_left_unjoined |= child.any_left_unjoined;
        }
        self
    }
}

impl Daemon {
    /// With `flush`, nothing waits for a milestone.
    pub(super) fn report(&mut self, flush: bool, out: &mut Out) {
        // No heartbeat would ever flush an embedded daemon's news, and its messages cost nothing.
        let eager = flush || self.config.reach == Reach::Embedded;
        let is_due = self.job.is_some() && (self.has_news || eager && self.holds_news);
        let busy = is_due && self.is_busy();
        if is_due && (eager || !busy) {
            let (milestone, last) = (self.milestone(busy), self.last_report.as_ref());
            self.has_news = false;
            self.holds_news = !eager && last.is_some_and(|(reported, _)| *reported == milestone);
            if !self.holds_news {
                let report = Arc::new(self.subtree_report(busy));
                if last.is_none_or(|(_, last)| *last != report) {
                    self.uplink.send(Up::Report(report.clone()), out);
                }
                self.last_report = Some((milestone, report));
            }
        }
        self.pass_collectives_up(flush, out);
    }

    fn pass_collectives_up(&mut self, flush: bool, out: &mut Out) {
        let Self { ranks, children, orders, .. } = self;
        let may_come = |missing: &RankSet| {
            let missing = missing - &orders.dead;
            let has_one = |progress: &Progress| {
                progress.placed.intersects(&missing)
                    && !(&progress.placed & &missing).is_subset(&progress.ended)
            };
            let may_have_one =
                |child: &Child| child.report_on(orders).is_none_or(|r| has_one(&r.progress));
            has_one(&ranks.progress) || children.lively().any(may_have_one)
        };
        for contribution in self.collectives.take_ready(|missing| !flush && may_come(missing)) {
            self.uplink.send(Up::Contribute(Box::new(contribution)), out);
        }
    }

    fn has_obeyed(&self) -> bool {
        let is_working = self.orders.stage == Stage::Working;
        is_working && !self.is_leaving()
            || (is_working || self.drain == Drain::Done) && self.post.is_settled()
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.orders.leaving.contains(self.config.host)
    }

    fn is_busy(&self) -> bool {
        !self.has_obeyed()
            || self.ranks.is_busy(&self.orders)
            || self.children.lively().any(|child| !child.milestone.is_final(self.orders.serial))
            || self.awaits_children()
    }

    fn awaits_children(&self) -> bool {
        let is_launching = self.orders.plan.is_none() && self.orders.stage == Stage::Working;
        is_launching && {
            let due =
                &self.config.tree.children(Peer::Daemon(self.config.host)) - &self.orders.lost;
            !due.is_subset(&self.children.iter().map(|(host, _)| host).collect())
        }
    }

    fn milestone(&self, busy: bool) -> Milestone {
        let own = Milestone {
            serial: self.orders.serial,
            busy,
            hosts: 1,
            obeyed: self.has_obeyed().into(),
            ..Milestone::of_ranks(&self.ranks.progress, self.keeper.report())
        };
        self.children.iter().fold(own, |sum, (_, child)| sum.add(&child.milestone))
    }

    fn subtree_report(&self, busy: bool) -> Report {
        let me = HostSet::one(self.config.host);
        let me_if = |holds: bool| if holds { me.clone() } else { HostSet::new() };
        let is_idle = self.ranks.progress.placed.is_subset(&self.ranks.progress.ended);
        let venue = self.venue.filter(|_| is_idle).map(|venue| (self.config.host, venue));
        let mut report = Report {
            serial: self.orders.serial,
            hosts: [(self.config.cores, me.clone())].into(),
            accelerated: me_if(self.config.accelerated),
            venues: venue.into_iter().collect(),
            obeyed: me_if(self.has_obeyed()),
            progress: self.ranks.progress.clone(),
            keeping: self.keeper.report().cloned(),
            pace: self.sensing.pace.map(Box::new),
            busy,
        };
        for (_, child) in self.children.iter() {
            child.report.iter().for_each(|theirs| report.merge(theirs));
        }
        report
    }
}
