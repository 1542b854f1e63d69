//! The rank's connection to its daemon.
//!
//! There is no thread: what the daemon says is read inside the program's calls, and a counter in
//! shared memory tells whether there is anything to read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use stanchion_protocol::sdk::{Contact, FromRank, STDIN_WATCHED, ToRank};
use stanchion_protocol::{Answer, Briefing, CheckpointId, Epoch, Request, Seq, Ticket};

use crate::buffers::Buffers;
use crate::peers::News;
use crate::shared::Board;
use crate::wire::{self, Inbox};
use crate::{Error, Result};

/// A signal that went to another thread, or came just before the wait, interrupts nothing.
const SIGNAL_CHECKS: Duration = Duration::from_millis(100);

/// Any thread may send.
pub struct Line {
    socket: UnixStream,
    turn: Mutex<()>,
}

impl Line {
    pub fn send(&self, message: &FromRank, mut fd: Option<BorrowedFd>) -> Result<()> {
        let (frame, _turn) = (wire::frame(message), self.turn.lock());
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match wire::send(&self.socket, rest, fd) {
                Ok(sent) => (rest, fd) = (&rest[sent..], None),
                Err(error) if error.kind() == Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

pub struct Session {
    pub line: Arc<Line>,
    inbox: Inbox,
    received: u64,
    check_signals: fn() -> Result<()>,
    pub board: Arc<Board>,
    /// The epoch that this rank works in, which the briefing's may have overtaken.
    pub epoch: Epoch,
    pub briefing: Briefing,
    /// The calls of `checkpoint_due` that will say yes.
    pub due: BTreeSet<u64>,
    /// The last checkpoint to which it has contributed in this epoch.
    pub contributed: Option<Seq>,
    pub buffers: Buffers,
    /// The daemon's answers to restores.
    restored: Vec<Option<(File, u64)>>,
    /// More than one if a wait was interrupted.
    restores: usize,
    pub news: News,
    tickets: u64,
    must_announce_main_loop: bool,
    answers: BTreeMap<Ticket, Answer>,
}

impl Session {
    pub fn open(contact: &Contact) -> Result<Self> {
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&contact.socket)?)?;
        let (board, file) = Board::create()?;
        let mut session = Self {
            line: Line { socket, turn: Mutex::default() }.into(),
            inbox: Inbox::default(),
            received: 0,
            check_signals: || Ok(()),
            board: board.into(),
            epoch: contact.proc.epoch,
            briefing: Briefing::default(),
            due: BTreeSet::new(),
            contributed: None,
            buffers: Buffers::default(),
            restored: Vec::new(),
            restores: 0,
            news: News::default(),
            tickets: 0,
            must_announce_main_loop: std::env::var_os(STDIN_WATCHED).is_some(),
            answers: BTreeMap::new(),
        };
        session.send(&FromRank::Hello(contact.proc), Some(file.as_fd()))?;
        session.receive()?;
        // No poll can have counted this process.
        session.due.clear();
        Ok(session)
    }

    pub fn on_signal(&mut self, check: fn() -> Result<()>) -> Result<()> {
        self.check_signals = check;
        Ok(self.line.socket.set_read_timeout(Some(SIGNAL_CHECKS))?)
    }

    pub fn send(&self, message: &FromRank, fd: Option<BorrowedFd>) -> Result<()> {
        self.line.send(message, fd)
    }

    fn fill(&mut self) -> std::io::Result<()> {
        self.board.waits.store(1, Ordering::Relaxed);
        let outcome = self.inbox.fill(&self.line.socket);
        self.board.waits.store(0, Ordering::Relaxed);
        outcome
    }

    /// Waits for one message, and takes it in.
    pub fn receive(&mut self) -> Result<()> {
        let message = loop {
            match self.inbox.take()? {
                Some(message) => break message,
                None => match self.fill() {
                    Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => {
                        (self.check_signals)()?;
                    }
                    outcome => outcome?,
                },
            }
        };
        self.received += 1;
        match message {
            ToRank::Refused(reason) => return Err(Error::Refused(reason)),
            ToRank::Briefing(briefing) => {
                if briefing.poll != self.briefing.poll {
                    self.due.extend(briefing.poll.due);
                }
                self.briefing = briefing;
            }
            ToRank::Released(buffer) => self.buffers.released(buffer),
            ToRank::Restored(None) => self.restored.push(None),
            ToRank::Restored(Some(size)) => {
                self.restored.push(Some((self.inbox.take_fd()?.into(), size)))
            }
            ToRank::Answer(ticket, answer) => _ = self.answers.insert(ticket, answer),
            ToRank::Losses(losses) => {
                self.news.learn(&losses.failed);
                self.news.revoked.extend(losses.revoked);
            }
            ToRank::Replaced(ranks) => self.news.untold |= &ranks,
        }
        Ok(())
    }

    /// Takes in all that the daemon has sent so far.
    #[inline]
    pub fn catch_up(&mut self) -> Result<()> {
        while self.received < self.board.sent.load(Ordering::SeqCst) {
            self.receive()?;
        }
        self.news.tell();
        Ok(())
    }

    /// Waits until `check` has a result, unless a new epoch begins first.
    #[inline]
    pub fn wait_for<T>(&mut self, mut check: impl FnMut(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            self.catch_up()?;
            if self.briefing.epoch != self.epoch {
                return Err(Error::NewEpoch(self.briefing.epoch.0));
            }
            if let Some(result) = check(self) {
                return Ok(result);
            }
            self.receive()?;
        }
    }

    pub fn enter_newest_epoch(&mut self) -> Result<()> {
        self.catch_up()?;
        if self.epoch == self.briefing.epoch {
            return Ok(());
        }
        (self.epoch, self.contributed) = (self.briefing.epoch, None);
        self.due.clear();
        self.answers.clear();
        self.board.calls.store(0, Ordering::SeqCst);
        self.board.beats.store(0, Ordering::SeqCst);
        self.send(&FromRank::Entered(self.epoch), None)
    }

    /// The snapshot and its size, if it is still in memory.
    pub fn fetch_snapshot(&mut self, id: CheckpointId) -> Result<Option<(File, u64)>> {
        self.send(&FromRank::Restore(id), None)?;
        self.restores += 1;
        while self.restored.len() < self.restores {
            self.receive()?;
        }
        self.restores = 0;
        Ok(std::mem::take(&mut self.restored).pop().flatten())
    }

    /// Lets the daemon tell earlier reads of standard input from later ones. Only the first call waits.
    #[inline]
    pub fn announce_main_loop(&mut self) -> Result<()> {
        if !self.must_announce_main_loop {
            return Ok(());
        }
        self.must_announce_main_loop = false;
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.send(&FromRank::EnteringMainLoop(ticket), None)?;
        self.wait_for(|session| session.take_answer(ticket))?.map(drop)
    }

    pub fn submit(&mut self, request: Request) -> Result<Ticket> {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.send(&FromRank::Request(ticket, request), None).map(|()| ticket)
    }

    /// A refusal is an error.
    pub fn take_answer(&mut self, ticket: Ticket) -> Option<Result<Answer>> {
        self.answers.remove(&ticket).map(|answer| match answer {
            Answer::Refused(reason) => Err(Error::Refused(reason)),
            answer => Ok(answer),
        })
    }

    pub fn ask(&mut self, request: Request) -> Result<Answer> {
        let ticket = self.submit(request)?;
        self.wait_for(|session| session.take_answer(ticket))?
    }
}
