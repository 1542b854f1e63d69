//! Where a host's ranks are found, and their requests wait for the daemon's answers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use stanchion_actors::{Daemon, DaemonInput, RankInput, RankMachine};
use stanchion_protocol::{Answer, Proc, Request};
use tokio::sync::oneshot;

use super::Mailbox;
use super::worker::Worker;
use crate::os::children::Children;
use crate::os::oom::OomMonitor;
use crate::pmi;
use crate::tickets::Tickets;

pub struct Desk {
    pub worker: Rc<Worker>,
    pub daemon: Mailbox<Daemon>,
    /// A rank's actor lives for as long as it is listed here.
    pub ranks: RefCell<HashMap<Proc, Mailbox<RankMachine>>>,
    pub tickets: Tickets<Answer>,
    pub oom_monitor: Rc<OomMonitor>,
}

impl pmi::Desk for Desk {
    fn ask(&self, proc: Proc, request: Request) -> oneshot::Receiver<Answer> {
        if let Request::Collect { data, .. } = &request
            && !data.is_empty()
        {
            self.worker.guardian.dir.record_published_file(data);
        }
        let (ticket, answer) = self.tickets.issue();
        self.daemon.send(DaemonInput::Request(proc, ticket, Box::new(request)));
        answer
    }

    fn tell_rank(&self, proc: Proc, input: RankInput) {
        if let Some(rank) = self.ranks.borrow().get(&proc) {
            rank.send(input);
        }
    }

    fn note_leftover(&self, path: &Path) {
        self.worker.guardian.dir.note_leftover(path);
    }

    fn dir(&self) -> &Path {
        self.worker.guardian.dir.path()
    }

    fn children(&self) -> &Children {
        &self.worker.children
    }
}
