//! A daemon's dealings with the state directory: it looks for a new head, and may start one.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use stanchion_actors::daemon::{SuccessionEffect, SuccessionInput};
use stanchion_actors::{Daemon, DaemonInput};
use stanchion_protocol::{ExitStatus, HostId, Sighting, Term};
use tokio::sync::oneshot;

use crate::net::{Contact, Network};
use crate::node::Mailbox;
use crate::node::worker::Worker;
use crate::os::children::Recipe;
use crate::os::image::Image;
use crate::store::spawn_blocking;
use crate::store::state_dir::StateDir;

/// How long a daemon that is dismissed lets the head on its host finish.
const LAST_DUTIES: Duration = Duration::from_secs(5);

pub struct Heir {
    dir: StateDir,
    host: HostId,
    worker: Rc<Worker>,
    network: Rc<Network>,
    daemon: Mailbox<Daemon>,
    /// The newest term that is known to be claimed, and where its head listens.
    newest: Cell<Term>,
    contact: RefCell<Option<Contact>>,
    is_watching_input: Cell<bool>,
    head: Cell<Option<oneshot::Receiver<ExitStatus>>>,
}

impl Heir {
    pub(in crate::node) fn new(
        (dir, term): (OsString, Term),
        host: HostId,
        worker: Rc<Worker>,
        network: Rc<Network>,
        daemon: Mailbox<Daemon>,
    ) -> Result<Rc<Self>> {
        let dir = StateDir(dir.into());
        let unshared =
            || format!("it cannot see {:?}; give a --state-dir that all hosts share", dir.0);
        dir.is_over(term).with_context(unshared)?;
        let (contact, is_watching_input, head) = Default::default();
        Ok(Rc::new(Self {
            dir,
            host,
            worker,
            network,
            daemon,
            newest: term.into(),
            contact,
            is_watching_input,
            head,
        }))
    }

    pub async fn carry_out(self: Rc<Self>, effect: SuccessionEffect) {
        let input = match effect {
            SuccessionEffect::Look => SuccessionInput::Sighted(self.look().await.ok()),
            SuccessionEffect::Follow => {
                if self.newest.get() > Term::FIRST && !self.is_watching_input.replace(true) {
                    actix::spawn(super::stdin::report_blocked_reader(self.dir.clone()));
                }
                return self.contact.take().into_iter().for_each(|head| self.network.follow(head));
            }
            SuccessionEffect::Claim { term, by_offer } => {
                let claimed = self.claim(term, by_offer).await;
                let claimed = claimed
                    .inspect_err(|error| tracing::error!(%term, "cannot take over: {error:#}"));
                SuccessionInput::Claimed(term, claimed.unwrap_or(false))
            }
        };
        self.daemon.send(DaemonInput::Succession(input));
    }

    async fn look(&self) -> Result<Sighting> {
        let (dir, known) = (self.dir.clone(), self.newest.get());
        let (term, beat) =
            spawn_blocking(move || dir.newest_term(known).map(|term| (term, dir.beat(term))))
                .await?;
        self.newest.set(term);
        let sighting = Sighting {
            term,
            beat: beat.as_ref().map(|beat| beat.count),
            offer: beat.as_ref().map(|beat| beat.offer.clone()).unwrap_or_default(),
            has_ended: beat.as_ref().is_some_and(|beat| beat.exit.is_some()),
        };
        self.contact.replace(beat.map(|beat| beat.contact));
        Ok(sighting)
    }

    async fn claim(&self, term: Term, by_offer: bool) -> Result<bool> {
        let dir = self.dir.clone();
        let has_won = spawn_blocking(move || dir.claim(term)).await?;
        self.newest.set(term);
        if has_won {
            // This stays the daemon's own binary, even if its file has been replaced or removed.
            let binary = format!("/proc/{}/exe", std::process::id());
            let words = [
                binary,
                "head".into(),
                term.to_string(),
                self.host.to_string(),
                by_offer.to_string(),
            ];
            let argv: Vec<_> =
                words.into_iter().map(OsString::from).chain([self.dir.0.clone().into()]).collect();
            let recipe =
                Recipe::plain(Image::new(&argv, &std::env::vars_os().collect(), "/".as_ref()));
            let (_, ended) =
                self.worker.children.start(recipe).await.map_err(|error| anyhow!(error.reason))?;
            self.head.set(Some(ended));
        }
        Ok(has_won)
    }

    pub async fn let_head_finish(&self) {
        if let Some(ended) = self.head.take() {
            _ = tokio::time::timeout(LAST_DUTIES, ended).await;
        }
    }
}
