//! The head's work on the checkpoint directory, done in order and off the actors' thread.

use std::io::Write;
use std::sync::Arc;

use stanchion_actors::head::Shelving;
use stanchion_actors::{Head, HeadInput};
use stanchion_protocol::JobSpec;
use tokio::sync::Mutex;

use super::Mailbox;
use crate::store::directory::Directory;
use crate::store::manifest::Manifest;
use crate::store::spawn_blocking;

pub struct Librarian {
    job: Arc<JobSpec>,
    head: Mailbox<Head>,
    /// Its lock is fair, which keeps the order.
    directory: Arc<Mutex<Directory>>,
}

impl Librarian {
    pub fn new(job: &Arc<JobSpec>, head: &Mailbox<Head>) -> Option<Self> {
        let directory = Arc::new(Directory(job.checkpoints.dir.clone()?.into()).into());
        Some(Self { job: job.clone(), head: head.clone(), directory })
    }

    pub fn shelve(&self, shelving: Shelving) {
        let (job, head, turn) =
            (self.job.clone(), self.head.clone(), self.directory.clone().lock_owned());
        let work = move |directory: &Directory| match shelving {
            Shelving::Abandon(seq) => {
                if directory.renew_claim(job.id).is_ok() {
                    directory.sweep(|folder| folder.is_partial && folder.seq <= seq);
                }
            }
            Shelving::RecordUndone(ids) => {
                if let Err(error) =
                    directory.renew_claim(job.id).and_then(|()| directory.record_undone(&ids))
                {
                    let message = "--resume will not know of the rollback";
                    _ = writeln!(std::io::stderr(), "stanchion: {message}: {error:#}");
                }
            }
            Shelving::Publish { id, oldest } => {
                let outcome = directory
                    .renew_claim(job.id)
                    .and_then(|()| directory.publish(&Manifest::new(id, &job)))
                    .map_err(|error| format!("{error:#}"));
                let is_durable = outcome.is_ok();
                head.send(HeadInput::Published(id.seq, outcome));
                if is_durable {
                    directory.sweep(|folder| {
                        folder.seq < if folder.is_partial { id.seq } else { oldest }
                    });
                }
            }
        };
        actix::spawn(async move {
            let directory = turn.await;
            spawn_blocking(move || work(&directory)).await;
        });
    }

    pub async fn finish(&self) {
        drop(self.directory.lock().await);
    }
}
