//! The helper's process, in which libpmix runs. It decides nothing: it carries out the daemon's
//! orders, and passes on the library's calls.

#![allow(unsafe_code)]

mod abi;
mod accept;
mod library;
mod module;

use std::collections::HashMap;
use std::io::{BufReader, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use stanchion_protocol::{Ticket, codec};

use self::library::Library;
use super::job;
use super::messages::{Call, FromHelper, Order, Reply, ToHelper, Value};

type Continuation = Box<dyn FnOnce(Reply) + Send>;

/// To the daemon. It is global, since libpmix gives its callbacks no context.
struct Channel {
    socket: Mutex<UnixStream>,
    /// How many calls were made, and those that await their replies.
    calls: Mutex<(u64, HashMap<Ticket, Continuation>)>,
}

static CHANNEL: OnceLock<Channel> = OnceLock::new();
const UNPOISONED: &str = "a panic ends this process";

fn channel() -> &'static Channel {
    CHANNEL.get().expect("it is set before the library is loaded")
}

impl Channel {
    fn send(&self, message: &FromHelper) {
        let body = codec::encode(message);
        let frame = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
        // If the daemon is gone, reading notices.
        _ = self.socket.lock().expect(UNPOISONED).write_all(&frame);
    }

    fn call(&self, call: Call, then: impl FnOnce(Reply) + Send + 'static) {
        let ticket = {
            let (count, waiting) = &mut *self.calls.lock().expect(UNPOISONED);
            *count += 1;
            waiting.insert(Ticket(*count), Box::new(then));
            Ticket(*count)
        };
        self.send(&FromHelper::Call(ticket, call));
    }

    fn deliver(&self, ticket: Ticket, reply: Reply) {
        let waiting = self.calls.lock().expect(UNPOISONED).1.remove(&ticket);
        waiting.into_iter().for_each(|then| then(reply.clone()));
    }
}

/// The helper's whole life, given the descriptor that leads to its daemon.
pub fn run(socket: RawFd) -> Result<()> {
    // SAFETY: nothing else in this process uses that descriptor, and ignoring signals is harmless.
    let socket = unsafe {
        // Schedulers send these to every process of a job; the daemon says when this one ends.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
            libc::signal(signal, libc::SIG_IGN);
        }
        UnixStream::from_raw_fd(socket)
    };
    _ = rustix::thread::set_name(c"stanchion-pmix");
    let mut orders = BufReader::new(socket.try_clone()?);
    let channel =
        CHANNEL.get_or_init(|| Channel { socket: socket.into(), calls: Mutex::default() });
    let (mut library, mut length) = (None, [0; 4]);
    while orders.read_exact(&mut length).is_ok() {
        let mut body = vec![0; u32::from_be_bytes(length) as usize];
        orders.read_exact(&mut body)?;
        match codec::decode(&body)? {
            ToHelper::Reply(ticket, reply) => channel.deliver(ticket, reply),
            ToHelper::Order(ticket, order) => {
                let is_answered_later = matches!(order, Order::Fetch(_));
                let outcome = obey(&mut library, ticket, order);
                if !is_answered_later || outcome.is_err() {
                    let outcome = outcome.map_err(|error| format!("{error:#}"));
                    channel.send(&FromHelper::Outcome(ticket, outcome));
                }
            }
        }
    }
    Ok(())
}

fn obey(started: &mut Option<Library>, ticket: Ticket, order: Order) -> Result<Option<Value>> {
    let library = || started.as_ref().context("it has not started");
    match order {
        Order::Start { library, settings, source_port } => {
            let (library, port) = Library::start(&library, job::server(), &settings, source_port)?;
            *started = Some(library);
            return Ok(Some(Value::U16(port)));
        }
        Order::Register { nspace, local_ranks, facts } => {
            library()?.register(nspace, &local_ranks, &facts)?;
        }
        Order::Fetch(owner) => library()?.fetch(&owner, ticket)?,
        Order::AnnounceDeath(dead) => library()?.announce_death(dead)?,
        Order::Forget(client) => library()?.forget(&client),
        Order::Sync => library()?.catch_up(),
    }
    Ok(None)
}
