//! What a head with a state directory does besides: it writes the journal, and answers other hosts.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use stanchion_actors::head::Arrival;
use stanchion_actors::{Head, HeadInput};
use stanchion_protocol::{JobSpec, JournalEntry, Term};
use tokio::sync::oneshot;

use super::stdin;
use crate::net::{Contact, Key};
use crate::node::Mailbox;
use crate::store::directory::Directory;
use crate::store::journal::{Extents, State};
use crate::store::scribe::Scribe;
use crate::store::spawn_blocking;
use crate::store::state_dir::StateDir;

const RETRY: Duration = Duration::from_millis(250);
/// How many tries in a row must find the directory deleted. A remount can hide it briefly.
const DELETED_TRY_COUNT: u32 = 4;

/// One head's hold on the job.
pub struct Reign {
    pub dir: StateDir,
    pub term: Term,
    pub key: Key,
    /// The process that the user waits for, if it is not this one's guardian.
    pub launcher: Option<u32>,
    pub copies_input: bool,
    pub inherited: Option<(State, Arrival)>,
}

enum Work {
    Write(Box<JournalEntry>),
    Finish(u8, oneshot::Sender<()>),
}

pub struct Regent {
    pub dir: StateDir,
    pub term: Term,
    pub key: Key,
    _lock: Option<File>,
    story: RefCell<Extents>,
    work: mpsc::Sender<Work>,
    queue: Cell<Option<mpsc::Receiver<Work>>>,
}

impl Reign {
    pub fn begin(mut self, job: &Arc<JobSpec>, guardian: u32) -> Result<(Head, Rc<Regent>)> {
        let pid = self.launcher.unwrap_or(guardian);
        let (head, story) = match self.inherited.take() {
            Some((state, arrival)) => {
                let head = Head::inherit(job.clone(), pid, &state.head.0, arrival);
                job.checkpoints
                    .dir
                    .iter()
                    .for_each(|dir| _ = actix::spawn(keep_others_out(Directory(dir.into()))));
                (
                    head.map_err(|why| anyhow!("term {} cannot begin: {why}", self.term))?,
                    state.story,
                )
            }
            None => {
                if self.copies_input {
                    stdin::start_copying(self.dir.clone(), false)?;
                }
                (Head::new(job.clone(), pid), Extents::new())
            }
        };
        let ((work, queue), Self { dir, term, key, .. }) = (mpsc::channel(), self);
        Ok((
            head,
            Rc::new(Regent {
                _lock: dir.lock_as_head(),
                dir,
                term,
                key,
                story: story.into(),
                work,
                queue: Some(queue).into(),
            }),
        ))
    }
}

/// An earlier head that is frozen holds the lock for as long as it lives.
async fn keep_others_out(directory: Directory) {
    loop {
        let directory = directory.clone();
        if let Ok(lock) = spawn_blocking(move || directory.claim()).await {
            return std::mem::forget(lock);
        }
        tokio::time::sleep(RETRY * 4).await;
    }
}

impl Regent {
    pub(in crate::node) fn start_writing(
        &self,
        contact: Contact,
        head: Mailbox<Head>,
    ) -> Result<()> {
        let mut scribe = Scribe::new(self.dir.clone(), self.term, contact, self.story.take());
        let queue = self.queue.take().expect("a head listens once");
        let (dir, term) = (self.dir.clone(), self.term);
        let write = move || {
            for work in queue {
                match work {
                    Work::Write(entry) => head.send(HeadInput::Journalled {
                        is_current: retry_write(&dir, term, || scribe.write(&entry)) == Some(true),
                    }),
                    Work::Finish(exit, done) => {
                        retry_write(&dir, term, || scribe.finish(exit));
                        _ = done.send(());
                    }
                }
            }
        };
        std::thread::Builder::new().spawn(write).map(drop).context(super::THREAD_ERROR)
    }

    pub fn write(&self, entry: Box<JournalEntry>) {
        _ = self.work.send(Work::Write(entry));
    }

    /// Tells readers and stray daemons that the job is over.
    pub async fn finish(&self, exit: u8) {
        let (done, finished) = oneshot::channel();
        _ = self.work.send(Work::Finish(exit, done));
        _ = finished.await;
    }

    pub async fn read_stdin(&self, offset: u64) -> Result<bytes::Bytes> {
        stdin::read(&self.dir, self.term, offset).await
    }
}

/// Waits a full disk out like a stalled one. Returns `None` if the job's directory has been deleted,
/// after which the head cannot tell whether it was replaced, and must not act.
fn retry_write<T>(dir: &StateDir, term: Term, mut write: impl FnMut() -> Result<T>) -> Option<T> {
    let (mut has_logged_error, mut deleted_count) = (false, 0);
    while deleted_count < DELETED_TRY_COUNT {
        let error = match write() {
            Ok(result) => return Some(result),
            Err(error) => error,
        };
        deleted_count = if dir.is_deleted(term) { deleted_count + 1 } else { 0 };
        if deleted_count == 0 && !std::mem::replace(&mut has_logged_error, true) {
            let message =
                format!("stanchion: {error:#}; the head can do nothing until it can write\n");
            _ = std::io::Write::write_all(&mut std::io::stderr(), message.as_bytes());
        }
        std::thread::sleep(RETRY);
    }
    None
}
