//! Connections that behave as TCP does: in order, stalled by a partition, and broken by a reset.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use stanchion_actors::{DaemonInput, HeadInput, LinkEffect, LinkInput};
use stanchion_protocol::{Down, HostId, HostSet, LinkId, Peer, Rank, Term, Time, Up};

use super::hosts::{Place, Places};
use super::world::{Due, World};
use crate::scenario::Link;

/// Linux sends again after this long, then twice as long, and so on until it gives up.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(120);
const RETRIES: u32 = 15;
const SYN_RETRY: Duration = Duration::from_secs(1);
const LOOPBACK: Link = Link { latency: Duration::from_micros(10), bandwidth: 5_000_000_000 };

/// A process that has links.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Head(Term),
    Daemon(HostId),
}

#[derive(Default)]
pub struct Network {
    /// The child's end of link `n` is `2n`, and the parent's `2n + 1`.
    ends: Vec<End>,
    /// The ends that each process may still have open.
    open: BTreeMap<Node, Vec<usize>>,
    places: Vec<Option<Place>>,
    /// The joint echo of the children that sleep through the head's heartbeat, and the end it leaves by.
    dozers: Option<(usize, u64, HostSet)>,
    /// Nothing passes from the first set to the second.
    pub cuts: Vec<(Places, Places)>,
}

struct End {
    owner: Node,
    place: Place,
    is_open: bool,
    /// When its last packet has left, and when that arrives.
    busy_until: Time,
    last_arrival: Time,
    stalled: VecDeque<Packet>,
}

pub enum Packet {
    Up(Up),
    Down(Down),
    Close,
}

pub enum NetDue {
    /// From this end.
    Arrival(usize, Packet),
    Retry(usize, u32),
    Dial {
        from: HostId,
        to: Node,
        since: Time,
    },
}

impl Packet {
    fn is_routine(&self) -> bool {
        matches!(self, Self::Down(Down::Heartbeat(_)) | Self::Up(Up::Echo(..)))
    }

    /// Estimated, since encoding every message would take most of a large run's time.
    fn size(&self) -> usize {
        let pieces =
            |all: &[(Rank, Bytes)]| all.first().map_or(0, |(_, one)| all.len() * (8 + one.len()));
        64 + match self {
            Self::Down(Down::Job(job)) => 4096 + job.hosts.len() * 24,
            Self::Down(Down::Orders(orders)) => {
                orders.plan.as_ref().map_or(0, |p| p.seats.len() * 24)
            }
            Self::Down(Down::Collected(_, all)) => pieces(&all.data),
            Self::Up(Up::Contribute(part)) => pieces(&part.data),
            _ => 0,
        }
    }
}

impl Network {
    pub fn locate(&mut self, host: HostId, place: Place) {
        self.places.resize(self.places.len().max(host.index() + 1), None);
        self.places[host.index()] = Some(place);
    }

    fn connect(&mut self, ends: [(Node, Place); 2]) -> LinkId {
        for (owner, place) in ends {
            let open = self.open.entry(owner).or_default();
            if open.len() == open.capacity() {
                open.retain(|end| self.ends[*end].is_open);
            }
            open.push(self.ends.len());
            let (busy_until, last_arrival, stalled) = (Time::ZERO, Time::ZERO, VecDeque::new());
            self.ends.push(End { owner, place, is_open: true, busy_until, last_arrival, stalled });
        }
        link_of(self.ends.len() - 1)
    }

    fn child_on(&self, link: LinkId) -> HostId {
        match self.ends[2 * link.0 as usize].owner {
            Node::Daemon(host) => host,
            Node::Head(_) => unreachable!("the head has no parent"),
        }
    }

    fn end_of(&self, owner: Node, link: LinkId) -> usize {
        let child = 2 * link.0 as usize;
        child + usize::from(self.ends[child].owner != owner)
    }
}

fn link_of(end: usize) -> LinkId {
    LinkId(end as u64 / 2)
}

impl World<'_> {
    pub fn reaches(&self, from: Place, to: Place) -> bool {
        let blocks = |(a, b): &(Places, Places)| a.contains(from) && b.contains(to);
        self.hosts[to].down == 0 && (from == to || !self.network.cuts.iter().any(blocks))
    }

    pub fn path(&self, from: Place, to: Place) -> Link {
        if from == to {
            return LOOPBACK;
        }
        let slow = self.hosts[from].slow.iter().chain(&self.hosts[to].slow);
        slow.fold(self.scenario.cluster.link, |path, slow| Link {
            latency: path.latency + slow.latency,
            bandwidth: path.bandwidth.min(slow.bandwidth),
        })
    }

    pub fn link_effect(&mut self, owner: Node, effect: LinkEffect) {
        let (link, packet) = match (effect, owner) {
            (LinkEffect::Dial(to), Node::Daemon(from)) => return self.dial(from, to),
            (LinkEffect::Dial(_), Node::Head(_)) => unreachable!("the head has no parent"),
            (LinkEffect::Up(link, message), _) => (link, Packet::Up(message)),
            (LinkEffect::Down(link, message), _) => (link, Packet::Down(message)),
            (LinkEffect::Close(link), _) => (link, Packet::Close),
        };
        match (owner, &packet) {
            (Node::Head(_), Packet::Down(message)) => self.overhear_head(message),
            (Node::Daemon(host), Packet::Up(Up::Echo(number, hosts))) => {
                self.rules.echoed(host, *number, hosts);
                self.doze.note_echo(host, *number, hosts);
            }
            _ => {}
        }
        let end = self.network.end_of(owner, link);
        if let Packet::Down(Down::Heartbeat(beat)) = &packet
            && let child = self.network.child_on(link)
            && let Some(hosts) = self.doze.skip(child, beat.number, self.now, &self.lull.lost)
        {
            return match (owner, &mut self.network.dozers) {
                (Node::Head(_), Some((_, _, all))) => *all |= &hosts,
                (Node::Head(_), none) => *none = Some((end ^ 1, beat.number, hosts)),
                _ => self.send(end ^ 1, Packet::Up(Up::Echo(beat.number, hosts))),
            };
        }
        if self.network.ends[end].is_open {
            self.network.ends[end].is_open = !matches!(packet, Packet::Close);
            self.send(end, packet);
        }
    }

    /// The head, which may have hundreds of children, does not ask which link an echo came by.
    pub fn echo_for_dozers(&mut self) {
        if let Some((end, number, hosts)) = self.network.dozers.take() {
            self.send(end, Packet::Up(Up::Echo(number, hosts)));
        }
    }

    fn send(&mut self, end: usize, packet: Packet) {
        let (mine, theirs) = (&self.network.ends[end], &self.network.ends[end ^ 1]);
        let is_the_heads = [mine, theirs].iter().any(|end| matches!(end.owner, Node::Head(_)));
        let path = self.path(mine.place, theirs.place);
        self.outcome.counts.messages += 1;
        if !packet.is_routine() {
            self.outcome.counts.head_messages += u64::from(is_the_heads);
            self.stir();
        }
        let jitter = if self.keeps_in_step { Duration::ZERO } else { self.up_to(path.latency / 4) };
        let under_way = path.latency + jitter;
        let sending = path.time_for(packet.size() as u64);
        let mine = &mut self.network.ends[end];
        mine.busy_until = mine.busy_until.max(self.now) + sending;
        mine.last_arrival = mine.last_arrival.max(mine.busy_until + under_way);
        self.agenda.push(mine.last_arrival, Due::Net(NetDue::Arrival(end, packet)));
    }

    pub fn network_due(&mut self, due: NetDue) {
        match due {
            NetDue::Arrival(end, packet) => {
                if !self.network.ends[end].stalled.is_empty() {
                    self.network.ends[end].stalled.push_back(packet);
                } else if self.gets_through(end) {
                    self.arrive(end ^ 1, packet);
                } else {
                    self.network.ends[end].stalled.push_back(packet);
                    self.agenda.push(self.now + FIRST_RETRY, Due::Net(NetDue::Retry(end, 1)));
                }
            }
            NetDue::Retry(end, tries) => self.retry(end, tries),
            NetDue::Dial { from, to, since } => self.answer_dial(from, to, since),
        }
    }

    fn gets_through(&self, end: usize) -> bool {
        self.reaches(self.network.ends[end].place, self.network.ends[end ^ 1].place)
    }

    fn retry(&mut self, end: usize, tries: u32) {
        let is_wanted = self.network.ends[end].is_open || self.network.ends[end ^ 1].is_open;
        if self.gets_through(end) {
            for packet in std::mem::take(&mut self.network.ends[end].stalled) {
                self.arrive(end ^ 1, packet);
            }
        } else if is_wanted && tries < RETRIES {
            let wait = (FIRST_RETRY * (1 << tries)).min(LONGEST_RETRY);
            self.agenda.push(self.now + wait, Due::Net(NetDue::Retry(end, tries + 1)));
        } else {
            // What is still stalled keeps anything later from arriving.
            self.arrive(end, Packet::Close);
        }
    }

    fn arrive(&mut self, end: usize, packet: Packet) {
        let End { owner, is_open, .. } = self.network.ends[end];
        let link = link_of(end);
        if !packet.is_routine() {
            self.stir();
        }
        let input = match packet {
            Packet::Close if !is_open => return,
            _ if !is_open => {
                if self.network.ends[end ^ 1].is_open {
                    self.send(end, Packet::Close);
                }
                return;
            }
            Packet::Up(message) => LinkInput::FromChild(link, message),
            Packet::Down(message) => LinkInput::FromParent(link, message),
            Packet::Close => {
                self.network.ends[end].is_open = false;
                self.disturb(Some(self.network.child_on(link)));
                LinkInput::Closed(link)
            }
        };
        match owner {
            Node::Head(term) => self.tell_head(term, HeadInput::Link(input)),
            Node::Daemon(host) => self.tell_daemon(host, DaemonInput::Link(input)),
        }
    }

    pub fn address_of(&self, peer: Node) -> Option<Place> {
        match peer {
            Node::Head(term) => self.heads.places.get(&term).copied(),
            Node::Daemon(host) => *self.network.places.get(host.index())?,
        }
    }

    fn dial(&mut self, from: HostId, to: Peer) {
        let to = match (to, self.daemon(from)) {
            (Peer::Daemon(host), _) => Node::Daemon(host),
            (Peer::Head, Some(daemon)) => Node::Head(daemon.heir.followed),
            (Peer::Head, None) => return,
        };
        self.stir();
        let ends = self.address_of(Node::Daemon(from)).zip(self.address_of(to));
        let path = ends.map_or(self.scenario.cluster.link, |(from, to)| self.path(from, to));
        let handshake = self.about(path.latency * 4).min(self.dial_patience());
        self.agenda
            .push(self.now + handshake, Due::Net(NetDue::Dial { from, to, since: self.now }));
    }

    fn dial_patience(&self) -> Duration {
        self.timing.host_timeout
    }

    fn answer_dial(&mut self, from: HostId, to: Node, since: Time) {
        let Some(here) = self.place_of(Node::Daemon(from)) else { return };
        self.stir();
        let there = self.address_of(to).filter(|there| {
            self.reaches(here, *there)
                && self.reaches(*there, here)
                && self.hosts[*there].frozen == 0
        });
        let (peer, is_listening) = match to {
            Node::Head(term) => (Peer::Head, self.heads.is_listening(term)),
            Node::Daemon(host) => (Peer::Daemon(host), self.daemon(host).is_some()),
        };
        let has_run = |there: Place| match to {
            Node::Head(_) => true,
            Node::Daemon(host) => self.hosts[there].daemons.contains(&host),
        };
        let failed =
            |gone, reason: &str| LinkInput::DialFailed { peer, gone, reason: reason.into() };
        let gives_up = since + self.dial_patience();
        let input = match (there, is_listening) {
            _ if gives_up <= self.now => failed(false, "no answer"),
            (Some(there), true) if !self.is_stopped(to) => {
                let link = self.network.connect([(Node::Daemon(from), here), (to, there)]);
                LinkInput::Dialled { link, peer }
            }
            (Some(there), false) if has_run(there) => failed(true, "the connection was refused"),
            _ => {
                // Only a lost packet waits for the kernel. A late process answers when it can.
                let wait = if there.is_some() { self.timing.beat() / 8 } else { SYN_RETRY };
                let again = Due::Net(NetDue::Dial { from, to, since });
                return self.agenda.push(gives_up.min(self.now + wait), again);
            }
        };
        self.tell_daemon(from, DaemonInput::Link(input));
    }

    /// The process is gone. Its kernel `says_so` to the peers, unless the host went with it.
    pub fn drop_links(&mut self, owner: Node, says_so: bool) {
        for end in self.network.open.remove(&owner).unwrap_or_default() {
            if std::mem::replace(&mut self.network.ends[end].is_open, false) && says_so {
                self.send(end, Packet::Close);
            }
        }
    }

    /// What is under way is lost.
    pub fn reset_links(&mut self, owner: Node) {
        for end in self.network.open.remove(&owner).unwrap_or_default() {
            if self.network.ends[end].place != self.network.ends[end ^ 1].place {
                self.arrive(end, Packet::Close);
                self.arrive(end ^ 1, Packet::Close);
            } else {
                self.network.open.entry(owner).or_default().push(end);
            }
        }
    }
}
