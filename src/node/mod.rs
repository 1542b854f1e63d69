//! Real runs: the actors' effects, carried out on Linux.
//!
//! Each worker process has one thread for its actors and sockets. `head`, `daemon` and `rank` each
//! hold one actor's [`Outside`](stanchion_actors::Outside).

pub mod audience;
pub mod bootstrap;
mod courier;
pub mod daemon;
mod desk;
mod door;
pub mod environment;
pub mod failover;
mod file_watcher;
mod file_writers;
pub mod head;
pub mod inject;
mod interrupts;
mod librarian;
mod logins;
mod program_files;
mod rank;
mod sdk;
mod stage;
mod stdin_feeder;
pub mod survey;
mod vault;
pub mod worker;

use actix::{AsyncContext, Context, Recipient};
use stanchion_actors::{Deliver, LinkInput, Machine, MachineActor, Outside};
use stanchion_protocol::LinkId;

use crate::net::NetEvent;

/// Joins the head to the daemon in its own process. The network's links count from 1.
const EMBEDDED: LinkId = LinkId(0);

/// An actor's address. Any thread may use it.
struct Mailbox<M: Machine>(Recipient<Deliver<M>>);

impl<M: Machine> Mailbox<M> {
    fn of<O: Outside<M>>(context: &Context<MachineActor<M, O>>) -> Self {
        Self(context.address().recipient())
    }

    fn send(&self, input: M::Input) {
        self.0.do_send(Deliver::Input(input));
    }
}

impl<M: Machine> Clone for Mailbox<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// What a state machine needs to know of the event, if anything.
fn link_input(event: NetEvent) -> Option<LinkInput> {
    Some(match event {
        NetEvent::Dialled { link, peer } => LinkInput::Dialled { link, peer },
        NetEvent::DialFailed { peer, gone, reason } => LinkInput::DialFailed { peer, gone, reason },
        NetEvent::FromParent(link, message) => LinkInput::FromParent(link, message),
        NetEvent::FromChild(link, message) => LinkInput::FromChild(link, message),
        NetEvent::Closed(link) => LinkInput::Closed(link),
        NetEvent::WrongVersion { .. } => return None,
    })
}
