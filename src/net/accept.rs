//! The listening side: admits holders of the job's key, and serves their requests.
//!
//! A caller that has proved nothing waits in a lobby of fixed size, for a fixed time. A full lobby
//! drops its oldest, so silent callers cannot keep a daemon out; a daemon that is dropped for being
//! slow calls again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use stanchion_protocol::Peer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::handshake::Request;
use super::link::{self, Remote};
use super::{Contact, NetEvent, Node, OPERATOR, address};

/// Callers that have not greeted yet. This leaves most of the usual 1,024 descriptors free.
pub(super) const MAX_STRANGERS: usize = 128;
/// Callers whose greeting was made with the key, but may be a recording.
const MAX_GREETED: usize = 4096;
const LOBBY_TIME: Duration = Duration::from_secs(30);
pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

struct Door {
    node: Rc<Node>,
    strangers: Lobby,
    greeted: Lobby,
}

pub(super) fn listen(node: &Rc<Node>) -> io::Result<Contact> {
    let (listeners, contact) = address::bind(&node.options)?;
    _ = node.contact.set(contact.clone());
    let (strangers, greeted) = (Lobby::new(MAX_STRANGERS), Lobby::new(MAX_GREETED));
    let door = Rc::new(Door { node: node.clone(), strangers, greeted });
    for listener in listeners {
        node.spawn(door.clone().accept(listener));
    }
    Ok(contact)
}

impl Door {
    async fn accept(self: Rc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, caller)) => {
                    let door = self.clone();
                    self.node.spawn(async move {
                        if let Err(error) = door.serve(stream).await {
                            tracing::debug!(%caller, %error, "dropped a caller");
                        }
                    });
                    // Lets those in the lobby be heard, or leave, before more come in.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    // Most likely the descriptors have run out.
                    tracing::debug!(%error, "cannot accept a connection");
                    self.strangers.drop_oldest();
                    sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    async fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let node = &self.node;
        let (mut channel, greeting) = self.strangers.hold(node.identity.answer(stream)).await?;
        if greeting.to != node.identity.me {
            return Err(io::Error::other("it wants another process of this job"));
        }
        if greeting.version != node.identity.version {
            self.greeted.hold(channel.receive_bytes()).await?;
            if let (Peer::Head, Peer::Daemon(host)) = (greeting.to, greeting.from)
                && host != OPERATOR
            {
                (node.sink)(NetEvent::WrongVersion { host, version: greeting.version });
            }
            return Err(io::Error::other("it is of another version"));
        }
        match self.greeted.hold(channel.receive()).await? {
            Request::Link => {
                link::run(node, channel, Remote::Child).await;
                Ok(())
            }
            Request::Call => {
                node.answer.get().inspect(|answer| answer(channel));
                Ok(())
            }
            Request::Register(contact) => {
                node.directory.insert(greeting.from, contact);
                channel.send(&()).await
            }
            Request::LookUp(host) => tokio::select! {
                Some(contact) = node.directory.wait_for(Peer::Daemon(host)) => {
                    channel.send(&contact).await
                }
                gave_up = channel.receive() => gave_up,
            },
        }
    }
}

pub(super) struct Lobby {
    capacity: usize,
    arrivals: Cell<u64>,
    /// By order of arrival. Dropping a sender ends that caller's wait.
    waiting: RefCell<BTreeMap<u64, oneshot::Sender<()>>>,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, arrivals: Cell::new(0), waiting: RefCell::default() }
    }

    fn drop_oldest(&self) {
        self.waiting.borrow_mut().pop_first();
    }

    pub async fn hold<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        if self.waiting.borrow().len() >= self.capacity {
            self.drop_oldest();
        }
        let arrival = self.arrivals.replace(self.arrivals.get() + 1);
        let (place, dropped) = oneshot::channel();
        self.waiting.borrow_mut().insert(arrival, place);
        let outcome = tokio::select! {
            biased;
            outcome = step => outcome,
            _ = timeout(LOBBY_TIME, dropped) => Err(io::ErrorKind::TimedOut.into()),
        };
        self.waiting.borrow_mut().remove(&arrival);
        outcome
    }
}
