//! The daemon's end of the SDK: a socket that only the job's owner may use, and a conversation with
//! each rank that joins.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use stanchion_actors::daemon::{KeeperEffect, KeeperInput};
use stanchion_actors::{DaemonInput, RankInput};
use stanchion_protocol::sdk::{BufferId, FromRank, ToRank};
use stanchion_protocol::{
    Answer, Briefing, Calls, End, Epoch, HostId, JobId, Losses, Plan, Proc, RankSet,
};
use stanchion_sdk::shared::Board;
use stanchion_sdk::wire::{self, Inbox};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::desk::Desk;
use super::vault::Vault;
use crate::pmi::Desk as _;
use crate::store::snapshot::Snapshot;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    pub socket_name: String,
    desk: Rc<Desk>,
    vault: Rc<Vault>,
    briefing: Cell<Briefing>,
    /// The ranks that may join are those below this.
    launched: Cell<u32>,
    epoch: Cell<Epoch>,
    losses: RefCell<Losses>,
    clients: RefCell<BTreeMap<Proc, Rc<Client>>>,
    /// How often each rank that has left in this epoch had called `checkpoint_due`.
    leavers: RefCell<BTreeMap<Proc, u64>>,
    observers: RefCell<BTreeMap<Proc, Rc<dyn SdkObserver>>>,
}

/// The rank waits while its event is handled.
#[derive(Clone, Copy)]
pub enum SdkEvent {
    Joined,
    EnteredMainLoop,
}

pub trait SdkObserver {
    fn handle_event(&self, event: SdkEvent);
}

struct Client {
    proc: Proc,
    socket: UnixStream,
    inbox: RefCell<Inbox>,
    outbox: Outbox,
    is_in_main_loop: Cell<bool>,
}

/// Any thread may send.
#[derive(Clone)]
struct Outbox {
    board: Arc<Board>,
    queue: mpsc::UnboundedSender<(ToRank, Option<Arc<Snapshot>>)>,
}

impl Outbox {
    fn send(&self, message: ToRank, snapshot: Option<Arc<Snapshot>>) {
        self.board.sent.fetch_add(1, SeqCst);
        _ = self.queue.send((message, snapshot));
    }
}

struct Loan(Outbox, BufferId);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.send(ToRank::Released(self.1), None);
    }
}

async fn write(
    socket: &UnixStream,
    message: &ToRank,
    snapshot: Option<&Snapshot>,
) -> io::Result<()> {
    let frame = wire::frame(message);
    let (mut rest, mut fd) = (&frame[..], snapshot.map(AsFd::as_fd));
    while !rest.is_empty() {
        let sent = socket.async_io(Interest::WRITABLE, || wire::send(socket, rest, fd)).await?;
        (rest, fd) = (&rest[sent..], None);
    }
    Ok(())
}

impl Server {
    pub fn new(job: JobId, host: HostId, desk: Rc<Desk>, vault: Rc<Vault>) -> Rc<Self> {
        let socket_name = format!("stanchion-{}-{host}", job.0.simple());
        let (briefing, launched, epoch, losses, clients, leavers, observers) = Default::default();
        Rc::new(Self {
            socket_name,
            desk,
            vault,
            briefing,
            launched,
            epoch,
            losses,
            clients,
            leavers,
            observers,
        })
    }

    /// The rank may have started sooner than its observer, which then gets the earlier events at once.
    pub fn add_observer(&self, proc: Proc, observer: Rc<dyn SdkObserver>) {
        if let Some(client) = self.clients.borrow().get(&proc) {
            observer.handle_event(SdkEvent::Joined);
            if client.is_in_main_loop.get() {
                observer.handle_event(SdkEvent::EnteredMainLoop);
            }
        }
        self.observers.borrow_mut().insert(proc, observer);
    }

    pub fn remove_observer(&self, proc: Proc) {
        self.observers.borrow_mut().remove(&proc);
    }

    fn notify_observer(&self, proc: Proc, event: SdkEvent) {
        self.observers.borrow().get(&proc).inspect(|observer| observer.handle_event(event));
    }

    pub fn listen(self: &Rc<Self>) -> io::Result<()> {
        let listener = std::os::unix::net::UnixListener::bind_addr(
            &SocketAddr::from_abstract_name(&self.socket_name)?,
        )?;
        listener.set_nonblocking(true)?;
        let (listener, server) = (UnixListener::from_std(listener)?, self.clone());
        let is_owner = |socket: &UnixStream| {
            socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
        };
        actix::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((socket, _)) if is_owner(&socket) => {
                        _ = actix::spawn(server.clone().serve(socket))
                    }
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
                }
            }
        });
        Ok(())
    }

    fn tell(&self, input: KeeperInput) {
        self.desk.daemon.send(DaemonInput::Keeper(input));
    }

    fn tell_all(&self, message: impl Fn() -> ToRank) {
        self.clients.borrow().values().for_each(|client| client.outbox.send(message(), None));
    }

    pub fn adopt(&self, plan: &Plan) {
        self.launched.set(plan.worlds[0].size());
        let known = self.epoch.replace(plan.epoch);
        for (_, ranks) in plan.replaced.iter().filter(|(epoch, _)| *epoch > known) {
            self.tell_all(|| ToRank::Replaced(ranks & &plan.worlds[0].ranks()));
        }
    }

    pub fn tell_losses(&self, mut losses: Losses) {
        losses.failed = &losses.failed & &RankSet::range(0..self.launched.get());
        // Ranks remember what was revoked, so they hear only of the new groups.
        let known = BTreeSet::from_iter(self.losses.replace(losses.clone()).revoked);
        losses.revoked.retain(|group| !known.contains(group));
        self.tell_all(|| ToRank::Losses(losses.clone()));
    }

    pub fn carry_out(&self, effect: KeeperEffect) {
        let (vault, clients) = (self.vault.clone(), self.clients.borrow());
        match effect {
            KeeperEffect::Brief(briefing) => {
                if self.briefing.replace(briefing).epoch != briefing.epoch {
                    self.leavers.take();
                }
                self.tell_all(|| ToRank::Briefing(briefing));
            }
            KeeperEffect::Count(poll) => {
                let calls = clients.values().map(|client| client.outbox.board.calls.load(SeqCst));
                let most_calls =
                    calls.chain(self.leavers.borrow().values().copied()).max().unwrap_or(0);
                self.tell(KeeperInput::Counted { poll, most_calls });
            }
            KeeperEffect::Obtain(id, ranks, source) => {
                ranks
                    .iter()
                    .for_each(|rank| _ = actix::spawn(vault.clone().obtain(id, rank, source)));
            }
            KeeperEffect::Store(id, rank) => _ = actix::spawn(vault.store(id, rank)),
            KeeperEffect::Discard(id, ranks) => vault.discard(id, &ranks),
            KeeperEffect::Offer => vault.offer(),
        }
    }

    /// `None` unless the rank has joined.
    pub fn calls(&self, proc: Proc) -> Option<Calls> {
        let board = self.clients.borrow().get(&proc)?.outbox.board.clone();
        let [beats, polls, waits] =
            [&board.beats, &board.calls, &board.waits].map(|counter| counter.load(SeqCst));
        Some(Calls { beats, polls, waits: waits > 0 })
    }

    fn objection(&self, proc: Proc) -> Option<&'static str> {
        self.hear_out(proc);
        if !self.desk.ranks.borrow().contains_key(&proc) {
            Some("this process's rank has ended")
        } else if proc.rank.0 >= self.launched.get() {
            Some("a spawned rank cannot use the SDK")
        } else if self.clients.borrow().contains_key(&proc) {
            Some("this rank has joined already, in this or another process")
        } else {
            None
        }
    }

    async fn serve(self: Rc<Self>, socket: UnixStream) -> io::Result<()> {
        let mut inbox = Inbox::default();
        let proc = loop {
            match inbox.take()? {
                Some(FromRank::Hello(proc)) => break proc,
                Some(_) => return Ok(()),
                None => socket.async_io(Interest::READABLE, || inbox.fill(&socket)).await?,
            }
        };
        if let Some(objection) = self.objection(proc) {
            return write(&socket, &ToRank::Refused(objection.into()), None).await;
        }
        self.notify_observer(proc, SdkEvent::Joined);
        let (queue, mut queued) = mpsc::unbounded_channel();
        let outbox = Outbox { board: Board::open(&inbox.take_fd()?.into())?.into(), queue };
        outbox.send(ToRank::Briefing(self.briefing.get()), None);
        outbox.send(ToRank::Losses(self.losses.borrow().clone()), None);
        let client = Rc::new(Client {
            proc,
            socket,
            inbox: inbox.into(),
            outbox,
            is_in_main_loop: false.into(),
        });
        self.clients.borrow_mut().insert(proc, client.clone());
        self.leavers.borrow_mut().remove(&proc);
        self.tell(KeeperInput::Enrolled(proc));
        let speak = async {
            while let Some((message, snapshot)) = queued.recv().await {
                // What a rank said before it left is still to be read.
                _ = write(&client.socket, &message, snapshot.as_deref()).await;
            }
        };
        let hear = async {
            while client.socket.async_io(Interest::READABLE, || self.hear(&client)).await.is_ok() {}
        };
        tokio::select! {
            () = speak => {}
            () = hear => {}
        }
        Ok(())
    }

    /// Call this when the rank's process has ended: its last checkpoint may be among what it said.
    pub fn hear_out(&self, proc: Proc) {
        let client = self.clients.borrow().get(&proc).cloned();
        if let Some(client) = client {
            while self.hear(&client).is_ok() {}
        }
    }

    /// One read. Any error but `WouldBlock` has ended the conversation.
    fn hear(&self, client: &Rc<Client>) -> io::Result<()> {
        let mut inbox = client.inbox.borrow_mut();
        let mut read = || {
            inbox.fill(&client.socket)?;
            while let Some(message) = inbox.take()? {
                self.answer(client, message, &mut inbox)?;
            }
            io::Result::Ok(())
        };
        read().inspect_err(|error| {
            if error.kind() == io::ErrorKind::InvalidData {
                self.desk
                    .tell_rank(client.proc, RankInput::Garbled(format!("in the SDK, {error}")));
            }
            if error.kind() != io::ErrorKind::WouldBlock {
                let mut clients = self.clients.borrow_mut();
                let left = clients.extract_if(.., |_, other| Rc::ptr_eq(other, client));
                let calls = client.outbox.board.calls.load(SeqCst);
                self.leavers.borrow_mut().extend(left.map(|(proc, _)| (proc, calls)));
            }
        })
    }

    fn answer(&self, client: &Client, message: FromRank, inbox: &mut Inbox) -> io::Result<()> {
        let Client { proc, outbox, .. } = client;
        match message {
            FromRank::Hello(_) => {}
            FromRank::Entered(epoch) => self.tell(KeeperInput::Entered(*proc, epoch)),
            FromRank::Snapshot { id, buffer, size, pause } => {
                let snapshot =
                    Snapshot::lent(inbox.take_fd()?.into(), size, Loan(outbox.clone(), buffer));
                self.vault.take_in(id, proc.rank, snapshot);
                self.tell(KeeperInput::Taken(*proc, id, Ok(pause)));
            }
            FromRank::NoSnapshot { id, reason } => {
                self.tell(KeeperInput::Taken(*proc, id, Err(reason)))
            }
            FromRank::Restore(id) => {
                let snapshot = self.vault.get(id, proc.rank);
                outbox.send(
                    ToRank::Restored(snapshot.as_ref().map(|snapshot| snapshot.size)),
                    snapshot,
                );
            }
            FromRank::Abort { code, reason } => self.desk.tell_rank(
                *proc,
                RankInput::Aborted { end: End::CalledSdkAbort(code), last_words: reason },
            ),
            FromRank::EnteringMainLoop(ticket) => {
                client.is_in_main_loop.set(true);
                self.notify_observer(*proc, SdkEvent::EnteredMainLoop);
                outbox.send(ToRank::Answer(ticket, Answer::Done), None);
            }
            FromRank::Request(ticket, request) => {
                let (answer, outbox) = (self.desk.ask(*proc, request), outbox.clone());
                actix::spawn(async move {
                    answer.await.map(|answer| outbox.send(ToRank::Answer(ticket, answer), None))
                });
            }
        }
        Ok(())
    }
}
