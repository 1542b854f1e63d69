//! Those who watch a job from its launcher: notifiers, metrics, a terminal, and Slurm's view of its
//! nodes. None of them exists unless it is asked for or of use.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stanchion_actors::HeadInput;
use stanchion_protocol::{Command, Event, Headway, JobStatus, Reply};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::head::Launcher;
use super::worker::Worker;
use crate::metrics::{self, Metrics};
use crate::notify::{Notifiers, Subscriber, Subscription};
use crate::sensors::slurm;
use crate::store::spawn_blocking;

/// What is over sooner than this shows no progress.
const SLOW: Duration = Duration::from_secs(1);
const REDRAW: Duration = Duration::from_millis(200);
const BAR: u64 = 20;
/// How long the job's end waits for a file server to take saved stacks.
const SAVE_PATIENCE: Duration = Duration::from_secs(10);

/// What the user has asked for, which holds for every head of the job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Invitation {
    pub notify: Vec<Subscription>,
    pub metrics: Option<String>,
    pub watches_slurm: bool,
    /// Where the notifiers' relative paths begin.
    pub wdir: OsString,
}

#[derive(Default)]
pub struct AudienceOptions {
    pub invitation: Invitation,
    subscribers: Vec<Subscriber>,
    pub metrics: Option<std::net::TcpListener>,
}

impl Invitation {
    /// What cannot be opened is left out, and named among the errors.
    pub fn open(self) -> (AudienceOptions, Vec<anyhow::Error>) {
        let mut errors = Vec::new();
        let opened = self.notify.iter().map(Subscription::open);
        let subscribers = opened.flat_map(|one| one.map_err(|error| errors.push(error))).collect();
        let metrics = self.metrics.as_deref().map(metrics::listen);
        let metrics =
            metrics.and_then(|listener| listener.map_err(|error| errors.push(error)).ok());
        (AudienceOptions { invitation: self, subscribers, metrics }, errors)
    }

    /// For a later head, which must go on with whatever works on its host.
    pub fn reopen(self) -> AudienceOptions {
        _ = std::env::set_current_dir(&self.wdir);
        let (audience, errors) = self.open();
        errors.iter().for_each(|error| _ = writeln!(std::io::stderr(), "{error:#}"));
        audience
    }
}

#[derive(Default)]
pub struct Audience {
    notifiers: RefCell<Option<Notifiers>>,
    metrics: Rc<Metrics>,
    has_news: Notify,
    tasks: RefCell<Vec<JoinHandle<()>>>,
    saves: RefCell<Vec<JoinHandle<()>>>,
}

impl Audience {
    pub fn hear(&self, event: &Event) {
        self.notifiers.borrow().iter().for_each(|notifiers| notifiers.hear(event));
        self.metrics.count(event);
        self.has_news.notify_one();
    }
}

impl Launcher {
    pub(super) fn admit(
        self: &Rc<Self>,
        options: AudienceOptions,
        worker: &Rc<Worker>,
    ) -> Result<()> {
        let (console, mut tasks) = (self.console.clone(), self.audience.tasks.borrow_mut());
        let say = Rc::new(move |line| console.say(line));
        let notifiers = Notifiers::start(options.subscribers, self.job.name.clone(), worker, say);
        self.audience.notifiers.replace(Some(notifiers));
        if let Some(listener) = options.metrics {
            let (listener, launcher) = (listener.try_into()?, self.clone());
            let summary = async move || launcher.summary().await;
            tasks.push(actix::spawn(self.audience.metrics.clone().serve(listener, summary)));
        }
        if options.invitation.watches_slurm {
            let (worker, head, every) =
                (worker.clone(), self.head.clone(), self.job.sensors.health_every);
            let predict = move |node, prediction| head.send(HeadInput::Predict(node, prediction));
            actix::spawn(async move { slurm::watch(&worker.children, every, predict).await });
        }
        if std::io::stderr().is_terminal()
            && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
        {
            tasks.push(actix::spawn(self.clone().show_headway(worker.guardian.pid)));
        }
        Ok(())
    }

    async fn summary(&self) -> Option<JobStatus> {
        match self.submit(Command::Summary).await {
            Ok(Reply::Status(status)) => Some(status),
            _ => None,
        }
    }

    /// Whatever has headway begins with an event, so a job at work is not polled.
    async fn show_headway(self: Rc<Self>, guardian: u32) {
        let guardian = rustix::process::Pid::from_raw(guardian as i32);
        let is_in_front =
            || rustix::termios::tcgetpgrp(std::io::stderr()) == rustix::process::getpgid(guardian);
        let headway = async || self.summary().await?.headway;
        loop {
            self.audience.has_news.notified().await;
            if headway().await.is_none() {
                continue;
            }
            sleep(SLOW).await;
            while let Some(headway) = headway().await {
                if self.console.current_write().is_none() {
                    self.console.show(is_in_front().then(|| bar(&headway)));
                }
                sleep(REDRAW).await;
            }
            self.console.show(None);
        }
    }

    pub(super) fn save(&self, path: PathBuf, text: String) {
        let console = self.console.clone();
        self.audience.saves.borrow_mut().push(actix::spawn(async move {
            let write = move || std::fs::write(&path, text).map_err(|error| (path, error));
            if let Err((path, error)) = spawn_blocking(write).await {
                console.say(format!("stanchion: cannot write {path:?}: {error}"));
            }
        }));
    }

    pub(super) async fn see_audience_out(&self) {
        self.audience.tasks.take().iter().for_each(JoinHandle::abort);
        self.console.show(None);
        let saves = futures_util::future::join_all(self.audience.saves.take());
        _ = timeout(SAVE_PATIENCE, saves).await;
        if let Some(notifiers) = self.audience.notifiers.take() {
            notifiers.finish().await;
        }
    }
}

fn bar(Headway { what, done, of }: &Headway) -> String {
    let filled = (u64::from(*done) * BAR).checked_div(u64::from(*of)).unwrap_or(0) as usize;
    format!("stanchion: [{:<1$}] {what}: {done} of {of}", "#".repeat(filled), BAR as usize)
}
