//! The daemons that are attached to the head, or to another daemon.

use std::sync::Arc;

use litemap::LiteMap;
use stanchion_protocol::{
    Down, Heartbeat, HostId, HostSet, JobSpec, LinkId, Mail, Orders, Peer, Report, ToDaemon, Tree,
};

use crate::LinkEffect;
use crate::daemon::Milestone;

#[derive(Default)]
pub struct Children {
    by_host: LiteMap<HostId, Child>,
    by_link: LiteMap<LinkId, HostId>,
    heartbeat: Option<Arc<Heartbeat>>,
    /// The number of the heartbeat before that. They jump with a new term.
    pub previous_beat: u64,
}

pub struct Child {
    link: LinkId,
    attempt: u32,
    has_job: bool,
    /// The newest heartbeat that it has echoed.
    pub echoed: u64,
    pub report: Option<Arc<Report>>,
    pub milestone: Milestone,
}

impl Child {
    pub fn report_on(&self, orders: &Orders) -> Option<&Report> {
        self.report.as_deref().filter(|report| report.serial == orders.serial)
    }
}

impl Children {
    /// Those that are worth waiting for, since they echoed the last heartbeat but one. The last to be
    /// told comes first, as the likeliest to be late.
    pub fn lively(&self) -> impl Iterator<Item = &Child> {
        self.by_host.values().rev().filter(|child| child.echoed >= self.previous_beat)
    }

    pub fn iter(&self) -> impl Iterator<Item = (HostId, &Child)> {
        self.by_host.iter().map(|(host, child)| (*host, child))
    }

    pub fn on_link(&mut self, link: LinkId) -> Option<(HostId, &mut Child)> {
        let host = *self.by_link.get(&link)?;
        Some((host, self.by_host.get_mut(&host)?))
    }

    pub fn heartbeat_number(&self) -> u64 {
        self.heartbeat.as_ref().map_or(0, |heartbeat| heartbeat.number)
    }

    /// Takes a child in, unless a later attempt of its own has overtaken this one.
    pub fn attach<E: From<LinkEffect>>(
        &mut self,
        link: LinkId,
        host: HostId,
        attempt: u32,
        has_job: bool,
        out: &mut Vec<E>,
    ) -> bool {
        if self.by_host.get(&host).is_some_and(|child| child.attempt >= attempt) {
            out.push(LinkEffect::Close(link).into());
            return false;
        }
        self.dismiss(host, out);
        let echoed = self.heartbeat_number();
        let (report, milestone) = (None, Milestone::default());
        self.by_host.insert(host, Child { link, attempt, has_job, echoed, report, milestone });
        self.by_link.insert(link, host);
        true
    }

    /// Tells a new child all that it may have missed.
    pub fn welcome<E: From<LinkEffect>>(
        &mut self,
        host: HostId,
        job: &Arc<JobSpec>,
        orders: &Arc<Orders>,
        out: &mut Vec<E>,
    ) {
        let Some(child) = self.by_host.get_mut(&host) else { return };
        let job = (!child.has_job).then(|| Down::Job(job.clone()));
        let heartbeat = self.heartbeat.clone().map(Down::Heartbeat);
        for message in [job, Some(Down::Orders(orders.clone())), heartbeat].into_iter().flatten() {
            out.push(LinkEffect::Down(child.link, message).into());
        }
        child.has_job = true;
        if orders.lost.contains(host) {
            self.dismiss(host, out);
        }
    }

    /// A lost child gets the orders that say so, and nothing after them.
    pub fn pass_orders<E: From<LinkEffect>>(
        &mut self,
        job: &Arc<JobSpec>,
        orders: &Arc<Orders>,
        out: &mut Vec<E>,
    ) {
        let mut lost = Vec::new();
        for (host, child) in &mut self.by_host {
            if !std::mem::replace(&mut child.has_job, true) {
                out.push(LinkEffect::Down(child.link, Down::Job(job.clone())).into());
            }
            out.push(LinkEffect::Down(child.link, Down::Orders(orders.clone())).into());
            lost.extend(orders.lost.contains(*host).then_some(*host));
        }
        lost.into_iter().for_each(|host| self.dismiss(host, out));
    }

    pub fn pass_heartbeat<E: From<LinkEffect>>(&mut self, beat: Arc<Heartbeat>, out: &mut Vec<E>) {
        for child in self.by_host.values() {
            out.push(LinkEffect::Down(child.link, Down::Heartbeat(beat.clone())).into());
        }
        self.previous_beat = self.heartbeat_number();
        self.heartbeat = Some(beat);
    }

    pub fn send<E: From<LinkEffect>>(&self, to: &HostSet, message: &Down, out: &mut Vec<E>) {
        for child in to.iter().filter_map(|host| self.by_host.get(&host)) {
            out.push(LinkEffect::Down(child.link, message.clone()).into());
        }
    }

    /// Sends mail towards `host`. While the tree is being repaired two children may claim to reach
    /// it; both get a copy, and the host drops the second.
    pub fn route<E: From<LinkEffect>>(
        &self,
        tree: Tree,
        host: HostId,
        mail: Mail<ToDaemon>,
        out: &mut Vec<E>,
    ) {
        for peer in tree.ancestors(host).chain([Peer::Daemon(host)]) {
            if let Peer::Daemon(via) = peer
                && let Some(child) = self.by_host.get(&via)
                && (via == host || child.report.as_ref().is_some_and(|report| report.reaches(host)))
            {
                out.push(LinkEffect::Down(child.link, Down::Mail(host, mail.clone())).into());
            }
        }
    }

    /// Whether it was a child's link.
    pub fn closed(&mut self, link: LinkId) -> bool {
        self.by_link.remove(&link).and_then(|host| self.by_host.remove(&host)).is_some()
    }

    fn dismiss<E: From<LinkEffect>>(&mut self, host: HostId, out: &mut Vec<E>) {
        if let Some(child) = self.by_host.remove(&host) {
            self.by_link.remove(&child.link);
            out.push(LinkEffect::Close(child.link).into());
        }
    }
}
