//! The calling side: finds a peer's contact, and races its addresses.
//!
//! A peer is called gone only on proof, from the address at which it last answered. Silence or a
//! dropped connection proves nothing, for a live listener under load does both.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use stanchion_protocol::{Peer, Route};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::handshake::{Channel, Greeting, Request};
use super::link::{self, Remote};
use super::{Contact, NetEvent, Node};

/// The head start that each address has on the next.
const STAGGER: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    Gone(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("this daemon is stanchion {ours}, but the job runs stanchion {theirs}")]
    Version { ours: String, theirs: String },
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

/// Why one address did not lead to the peer.
#[derive(Debug, thiserror::Error)]
enum Miss {
    #[error("the connection was refused")]
    Refused,
    #[error("another process answers")]
    Stranger,
    #[error("no answer")]
    Silence,
    #[error(transparent)]
    Other(io::Error),
}

pub(super) async fn connect(
    node: &Node,
    peer: Peer,
    request: &Request,
) -> Result<Channel, Failure> {
    let deadline = Instant::now() + node.patience;
    call(node, peer, &find(node, peer, deadline).await?, request, deadline).await
}

pub(super) async fn dial(node: Rc<Node>, peer: Peer) {
    match connect(&node, peer, &Request::Link).await {
        Ok(channel) => {
            let ends = channel.writer.local_addr().ok().zip(channel.writer.peer_addr().ok());
            node.route.set(ends.map(|(own, parent)| Route { own: own.ip(), parent: parent.ip() }));
            link::run(&node, channel, Remote::Parent(peer)).await
        }
        Err(failure) => {
            let gone = matches!(failure, Failure::Gone(_));
            (node.sink)(NetEvent::DialFailed { peer, gone, reason: failure.to_string() });
        }
    }
}

/// Tells the head where this daemon listens, however many tries that takes.
pub(super) async fn register(node: Rc<Node>, contact: Contact) {
    let request = Request::Register(contact);
    for pause in pauses() {
        match ask_head::<()>(&node, &request, Instant::now() + node.patience).await {
            Err(Failure::Unreachable(_)) => sleep(pause).await,
            _ => return,
        }
    }
}

fn pauses() -> impl Iterator<Item = Duration> {
    let longer = |pause: &Duration| Some((*pause * 2).min(Duration::from_secs(1)));
    std::iter::successors(Some(Duration::from_millis(2)), longer)
}

async fn find(node: &Node, peer: Peer, deadline: Instant) -> Result<Contact, Failure> {
    match (node.directory.get(peer), peer) {
        (Some(contact), _) => Ok(contact),
        (None, Peer::Head) => unreachable!("only daemons dial, and they know the head"),
        (None, _) if node.identity.me == Peer::Head => {
            let known = timeout_at(deadline, node.directory.wait_for(peer)).await.ok().flatten();
            known.ok_or_else(|| Failure::Unreachable("it does not listen".into()))
        }
        (None, Peer::Daemon(host)) => {
            // That the head is gone says nothing about this peer.
            let unknown =
                |why| Failure::Unreachable(format!("cannot get its address from the head: {why}"));
            let contact: Contact =
                ask_head(node, &Request::LookUp(host), deadline).await.map_err(unknown)?;
            node.directory.insert(peer, contact.clone());
            Ok(contact)
        }
    }
}

async fn ask_head<T: DeserializeOwned>(
    node: &Node,
    request: &Request,
    deadline: Instant,
) -> Result<T, Failure> {
    let head = node.directory.get(Peer::Head).expect("a daemon knows the head");
    let mut channel = call(node, Peer::Head, &head, request, deadline).await?;
    let answer = timeout_at(deadline, channel.receive()).await;
    Ok(answer.map_err(|_| Failure::Unreachable("none is registered yet".into()))??)
}

/// Only the connection that wins the race gets the request, so the listener ignores the others.
async fn call(
    node: &Node,
    peer: Peer,
    contact: &Contact,
    request: &Request,
    deadline: Instant,
) -> Result<Channel, Failure> {
    let (mut channel, greeting) = race(node, peer, contact, deadline).await?;
    let sent = channel.send(request).await;
    if greeting.version != node.identity.version {
        return Err(Failure::Version {
            ours: node.identity.version.clone(),
            theirs: greeting.version,
        });
    }
    sent?;
    Ok(channel)
}

async fn race(
    node: &Node,
    peer: Peer,
    contact: &Contact,
    deadline: Instant,
) -> Result<(Channel, Greeting), Failure> {
    let known = node.directory.answered_at(peer);
    let mut addresses = contact.candidates();
    addresses.sort_by_key(|address| Some(*address) != known);
    let Some(fair_share) = node.patience.checked_div(2 * addresses.len() as u32) else {
        return Err(Failure::Unreachable("it has no address that other hosts can use".into()));
    };

    let mut untried = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut misses = Vec::new();
    loop {
        attempts.extend(untried.next().map(|address| async move {
            let outcome = timeout_at(deadline, attempt(node, peer, address)).await;
            (address, outcome.unwrap_or(Err(Miss::Silence)))
        }));
        let next_start = deadline.min(Instant::now() + STAGGER.min(fair_share));
        let finished = tokio::select! {
            biased;
            finished = attempts.next() => finished,
            () = sleep_until(next_start), if untried.len() > 0 => continue,
        };
        match finished {
            Some((address, Ok(answer))) => {
                node.directory.note_answer(peer, address);
                return Ok(answer);
            }
            Some((address, Err(miss))) => {
                let reason = format!("{address}: {miss}");
                if known == Some(address) && matches!(miss, Miss::Refused | Miss::Stranger) {
                    return Err(Failure::Gone(reason));
                }
                misses.push(reason);
            }
            None => return Err(Failure::Unreachable(misses.join("; "))),
        }
    }
}

async fn attempt(
    node: &Node,
    peer: Peer,
    address: SocketAddr,
) -> Result<(Channel, Greeting), Miss> {
    for pause in pauses() {
        let greeted = async { node.identity.greet(TcpStream::connect(address).await?, peer).await };
        match greeted.await {
            Ok((channel, greeting)) if greeting.from == peer => return Ok((channel, greeting)),
            Ok(_) => return Err(Miss::Stranger),
            Err(error) => match error.kind() {
                ErrorKind::InvalidData => return Err(Miss::Stranger),
                ErrorKind::ConnectionRefused => return Err(Miss::Refused),
                // The listener's lobby was full, or its process is ending. The next try tells which.
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    sleep(pause).await;
                }
                _ => return Err(Miss::Other(error)),
            },
        }
    }
    Err(Miss::Silence)
}
