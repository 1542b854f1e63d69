//! Links between the head and the daemons: TCP, authenticated and encrypted with the job's key.
//!
//! A link is one connection, which keeps order or closes. Redialling, heartbeats and resending
//! belong to the state machines, so an idle link has no timer. All of this runs on one thread,
//! inside a tokio `LocalSet`, and the sink is never called from within a method of [`Network`].

mod accept;
mod address;
mod dial;
mod directory;
mod endpoint;
mod handshake;
mod link;
#[cfg(test)]
mod tests;
mod wire;

use std::cell::{Cell, OnceCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use stanchion_protocol::{Down, HostId, LinkId, Peer, Route, Up, VERSION};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use address::{Contact, NetOptions, bound_socket};
use directory::Directory;
pub use endpoint::Endpoint;
use handshake::Identity;
pub use handshake::{Channel, Key};
use link::Links;
pub use wire::ONE_RECORD;

/// The head dials only for the daemon in its own process.
const HEAD_PATIENCE: Duration = Duration::from_secs(10);

/// The id with which an operator's command calls. No daemon has it.
const OPERATOR: HostId = HostId(u32::MAX);

#[derive(Debug, PartialEq)]
pub enum NetEvent {
    /// The handshake is done, so the peer's process is alive.
    Dialled {
        link: LinkId,
        peer: Peer,
    },
    DialFailed {
        peer: Peer,
        /// The address at which the peer last answered now refuses, or is another process's.
        gone: bool,
        reason: String,
    },
    FromParent(LinkId, Down),
    FromChild(LinkId, Up),
    /// The last event of a link that an earlier event has named.
    Closed(LinkId),
    /// The head turned a daemon away. It does so each time that the daemon calls.
    WrongVersion {
        host: HostId,
        version: String,
    },
}

/// One process's end of the job's links. Dropping it drops them all at once.
pub struct Network {
    node: Rc<Node>,
    _stop: DropGuard,
}

/// What the tasks of a [`Network`] share.
struct Node {
    identity: Identity,
    /// How long a dial may take.
    patience: Duration,
    directory: Directory,
    links: Links,
    sink: Box<dyn Fn(NetEvent)>,
    options: NetOptions,
    /// Once it listens.
    contact: OnceCell<Contact>,
    route: Cell<Option<Route>>,
    answer: OnceCell<Box<dyn Fn(Channel)>>,
    stopped: CancellationToken,
}

impl Node {
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        tokio::task::spawn_local(self.stopped.clone().run_until_cancelled_owned(task));
    }
}

impl Network {
    /// Listens for daemons, which need only the returned contact and the key.
    pub fn head(
        key: Key,
        options: &NetOptions,
        sink: impl Fn(NetEvent) + 'static,
    ) -> io::Result<(Self, Contact)> {
        let identity = Identity { key, me: Peer::Head, version: VERSION.into() };
        let network = Self::new(identity, options, HEAD_PATIENCE, sink);
        let contact = accept::listen(&network.node)?;
        Ok((network, contact))
    }

    /// A daemon that `listens` can have children, and tells the head where they will find it.
    pub fn daemon(
        key: Key,
        options: &NetOptions,
        me: HostId,
        listens: bool,
        head: Contact,
        patience: Duration,
        sink: impl Fn(NetEvent) + 'static,
    ) -> io::Result<Self> {
        let identity = Identity { key, me: Peer::Daemon(me), version: VERSION.into() };
        let network = Self::new(identity, options, patience, sink);
        network.node.directory.insert(Peer::Head, head);
        if listens {
            network.listen()?;
        }
        Ok(network)
    }

    /// For an operator's command, which only [calls](Self::call) the head. Commands are JSON that
    /// any release can answer or refuse, so it presents the job's own `release`.
    pub fn operator(key: Key, release: String, head: Contact, timeout: Duration) -> Self {
        let identity = Identity { key, me: Peer::Daemon(OPERATOR), version: release };
        let network = Self::new(identity, &NetOptions::default(), timeout, drop);
        network.node.directory.insert(Peer::Head, head);
        network
    }

    fn listen(&self) -> io::Result<()> {
        let node = &self.node;
        if node.contact.get().is_none() {
            node.spawn(dial::register(node.clone(), accept::listen(node)?));
        }
        Ok(())
    }

    /// The head is now another process.
    pub fn follow(&self, head: Contact) {
        let node = &self.node;
        node.directory.insert(Peer::Head, head);
        node.contact.get().inspect(|own| node.spawn(dial::register(node.clone(), (*own).clone())));
    }

    /// A connection to any process of the job, beside the tree, for bytes that only it needs.
    pub async fn call(&self, peer: Peer) -> io::Result<Channel> {
        dial::connect(&self.node, peer, &handshake::Request::Call).await.map_err(io::Error::other)
    }

    pub fn answer_calls(&self, answer: impl Fn(Channel) + 'static) -> io::Result<()> {
        _ = self.node.answer.set(Box::new(answer));
        self.listen()
    }

    fn new(
        identity: Identity,
        options: &NetOptions,
        patience: Duration,
        sink: impl Fn(NetEvent) + 'static,
    ) -> Self {
        let stopped = CancellationToken::new();
        let _stop = stopped.clone().drop_guard();
        let (directory, links, contact, answer) = Default::default();
        let (sink, options) = (Box::new(sink), options.clone());
        let node = Node {
            identity,
            patience,
            directory,
            links,
            sink,
            options,
            contact,
            route: Cell::new(None),
            answer,
            stopped,
        };
        Self { node: Rc::new(node), _stop }
    }

    /// The ends of the link that was dialled last.
    pub fn route(&self) -> Option<Route> {
        self.node.route.get()
    }

    /// Ends in one `Dialled` or one `DialFailed`, within the daemon's patience.
    pub fn dial(&self, peer: Peer) {
        self.node.spawn(dial::dial(self.node.clone(), peer));
    }

    /// Does nothing if the link has closed.
    pub fn send_up(&self, link: LinkId, message: Up) {
        self.node.links.send(link, message.is_bulk(), &message);
    }

    /// Does nothing if the link has closed.
    pub fn send_down(&self, link: LinkId, message: Down) {
        self.node.links.send(link, message.is_bulk(), &message);
    }

    /// Closes the link after the urgent messages that are queued. Bulk ones are dropped, for they
    /// would compete with their copies on the next link. No more events name it.
    pub fn close(&self, link: LinkId) {
        self.node.links.close(link);
    }

    /// For the process's exit: closes every link, and waits briefly until the peers have read all.
    /// Then it stops listening, which tells a daemon that comes late to leave.
    pub fn flush(&self) -> impl Future<Output = ()> + use<> {
        let (closed, stopped) = (self.node.links.close_all(), self.node.stopped.clone());
        async move {
            closed.await;
            stopped.cancel();
        }
    }
}
