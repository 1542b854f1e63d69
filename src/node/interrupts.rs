//! What the signals that reach the launcher mean for the job.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use stanchion_actors::{Head, HeadInput};
use stanchion_protocol::{Reply, Signal};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Mailbox;
use crate::os::signals::{self, ORPHANED};
use crate::streams::console::Console;
use crate::tickets::Tickets;

/// How long past the grace period a job that was told to end waits for a stalled reader.
const READER_PATIENCE: Duration = Duration::from_secs(2);

/// `timeout` signals its child and then the child's group, which is one request and not two. A
/// person can repeat Ctrl-C quickly, and means it.
pub fn echo_of(signal: Signal) -> Duration {
    Duration::from_millis(if signal == Signal::INT { 20 } else { 250 })
}

pub struct Interrupts {
    pub head: Mailbox<Head>,
    pub replies: Rc<Tickets<Reply>>,
    pub console: Rc<Console>,
    pub guardian: u32,
    pub grace: Duration,
    /// The user will not wait for the last output.
    pub impatient: CancellationToken,
    pub first_from_guardian: Cell<Option<Instant>>,
    pub is_ending: Cell<bool>,
    pub wants_pause: Cell<bool>,
}

impl Interrupts {
    /// A scheduler signals the guardian and the worker alike, so only the guardian's word counts
    /// where a second signal would make a difference.
    pub fn hear(self: &Rc<Self>, signal: Signal, sender: u32) {
        let from_guardian = sender == self.guardian;
        match signal {
            ORPHANED => {
                self.end(Signal::KILL);
                self.hurry(Signal::KILL);
            }
            Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT => {
                self.end(signal);
                match self.first_from_guardian.get() {
                    _ if !from_guardian => {}
                    None => self.first_from_guardian.set(Some(Instant::now())),
                    Some(first) if first.elapsed() > echo_of(signal) => self.hurry(signal),
                    Some(_) => {}
                }
            }
            Signal::USR1 | Signal::USR2 if from_guardian => {
                self.head.send(HeadInput::Forward(signal))
            }
            Signal::TSTP if from_guardian => _ = actix::spawn(self.clone().pause()),
            Signal::CONT => {
                self.wants_pause.set(false);
                self.head.send(HeadInput::Resume);
            }
            _ => {}
        }
    }

    fn end(self: &Rc<Self>, signal: Signal) {
        if !self.is_ending.replace(true) {
            self.head.send(HeadInput::Interrupt(signal));
            actix::spawn(self.clone().outwait_reader());
        }
    }

    fn hurry(&self, signal: Signal) {
        self.head.send(HeadInput::Interrupt(signal));
        self.impatient.cancel();
    }

    /// Gives the output up when one write has lasted longer than the job may take to end.
    pub async fn outwait_reader(self: Rc<Self>) {
        loop {
            let write = self.console.current_write();
            sleep(self.grace + READER_PATIENCE).await;
            if write.is_some() && write == self.console.current_write() {
                self.head.send(HeadInput::OutputStalled);
                return self.impatient.cancel();
            }
        }
    }

    /// A stalled reader must not keep a job beyond its time `limit`.
    pub async fn outwait_reader_after(self: Rc<Self>, limit: Duration) {
        sleep(limit).await;
        self.outwait_reader().await;
    }

    /// The shell sees the guardian stop. The head goes on beating, so that no lease runs out.
    async fn pause(self: Rc<Self>) {
        self.wants_pause.set(true);
        let (ticket, paused) = self.replies.issue();
        self.head.send(HeadInput::Pause(ticket));
        if paused.await.is_ok() && self.wants_pause.get() && !self.is_ending.get() {
            signals::send(self.guardian, Signal::STOP);
        }
    }
}
