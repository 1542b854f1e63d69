//! Spares the calm parts of a large job their heartbeats, while something happens elsewhere in it.
//!
//! A subtree dozes once it has had a heartbeat since its last news, and all its hosts have echoed
//! that. The model then echoes in its stead, and its clocks stand still, as in a lull.

use std::time::Duration;

use stanchion_protocol::{HostId, HostSet, Peer, Time, Tree};

pub struct Doze {
    is_allowed: bool,
    tree: Tree,
    /// In nanoseconds, as is all that is skipped.
    beat: u64,
    /// Of each host's subtree.
    subtrees: Vec<Subtree>,
    awake_until: Time,
}

#[derive(Default)]
struct Subtree {
    parent: Option<HostId>,
    skipped: u64,
    awake_until: Time,
    /// The last heartbeat that it has echoed, and the hosts that did.
    echo: (u64, HostSet),
    is_dozing: bool,
}

impl Doze {
    pub fn new(is_allowed: bool, tree: Tree, beat: Duration) -> Self {
        let beat = beat.as_nanos() as u64;
        Self { is_allowed, tree, beat, subtrees: Vec::new(), awake_until: Time::ZERO }
    }

    pub fn add(&mut self, host: HostId) {
        while self.is_allowed && self.subtrees.len() <= host.index() {
            let parent = match self.tree.parent(HostId(self.subtrees.len() as u32)) {
                Peer::Daemon(parent) => Some(parent),
                Peer::Head => None,
            };
            self.subtrees.push(Subtree { parent, ..Subtree::default() });
        }
    }

    fn members(&self, root: HostId) -> HostSet {
        let children = self.tree.children(Peer::Daemon(root));
        children.iter().fold(HostSet::one(root), |all, child| &all | &self.members(child))
    }

    /// For how long the host's clock has stood still.
    pub fn skipped(&self, host: HostId) -> u64 {
        let above = |subtree: &&Subtree| self.subtrees.get(subtree.parent?.index());
        let around = std::iter::successors(self.subtrees.get(host.index()), above);
        around.map(|subtree| subtree.skipped).sum()
    }

    pub fn stir(&mut self, host: HostId, now: Time) {
        self.keep_awake(host, Time(now.0 + self.beat + self.beat / 8));
    }

    /// Trouble that may cost the daemons below `host` their letters. Without a host it may be anywhere.
    pub fn disturb(&mut self, host: Option<HostId>, until: Time) {
        match host.filter(|host| self.tree.children(Peer::Daemon(*host)).is_empty()) {
            Some(leaf) => self.keep_awake(leaf, until),
            None => self.awake_until = until,
        }
    }

    fn keep_awake(&mut self, host: HostId, until: Time) {
        let mut next = Some(host);
        while let Some(subtree) = next.and_then(|host| self.subtrees.get_mut(host.index())) {
            next = subtree.parent;
            subtree.awake_until = subtree.awake_until.max(until);
        }
    }

    pub fn note_echo(&mut self, root: HostId, heartbeat: u64, hosts: &HostSet) {
        match self.subtrees.get_mut(root.index()).map(|subtree| &mut subtree.echo) {
            Some((number, heard)) if *number == heartbeat => *heard |= hosts,
            Some(echo) => *echo = (heartbeat, hosts.clone()),
            None => {}
        }
    }

    /// The hosts that would echo this heartbeat, if the subtree sleeps through it.
    pub fn skip(
        &mut self,
        root: HostId,
        heartbeat: u64,
        now: Time,
        lost: &HostSet,
    ) -> Option<HostSet> {
        let subtree = self.subtrees.get(root.index())?;
        let (number, heard) = &subtree.echo;
        let dozes = subtree.awake_until.max(self.awake_until) <= now
            && number + 1 == heartbeat
            && (subtree.is_dozing || *heard == &self.members(root) - lost);
        let subtree = &mut self.subtrees[root.index()];
        subtree.is_dozing = dozes;
        dozes.then(|| {
            subtree.skipped += self.beat;
            subtree.echo.0 = heartbeat;
            subtree.echo.1.clone()
        })
    }
}
