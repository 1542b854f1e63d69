//! Starts a real daemon on each host, the way that a job would, and sees how far it gets.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use stanchion_protocol::{DaemonEnd, Down, HostId, JobSpec, Orders, Reach, Signal, Stage, Up};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::bootstrap::{Bootstrap, Settings};
use super::logins::{Logins, News};
use super::worker::Worker;
use crate::net::{Key, NetEvent, Network};
use crate::os::signals::Signals;

/// Longer than ssh waits for a connection, and a daemon for its link.
const PATIENCE: Duration = Duration::from_secs(20);

/// A host's usable cores, or why its daemon did not join.
pub type Finding = Result<u32, String>;

enum Heard {
    Net(NetEvent),
    Login(News),
    Signal(Signal),
}

/// A finding for each of the job's hosts, whose tree must be flat.
pub async fn survey(
    worker: Rc<Worker>,
    signals: Signals,
    job: Arc<JobSpec>,
    settings: Settings,
) -> Result<Vec<Finding>> {
    let (tell, mut heard) = mpsc::unbounded_channel();
    let (net, login, key) = (tell.clone(), tell.clone(), Key::random());
    worker.listen(signals, move |signal, _| _ = tell.send(Heard::Signal(signal)))?;
    let listening = Network::head(key.clone(), &settings.net, move |e| _ = net.send(Heard::Net(e)));
    let (network, head) = listening.context("the head cannot listen")?;
    let JobSpec { id, tree, host_timeout, .. } = *job;
    let bootstrap =
        Bootstrap { job: id, key, head, tree, host_timeout, reach: Reach::Remote, settings };
    let logins = Logins::new(worker, bootstrap, move |news| _ = login.send(Heard::Login(news)));
    let ids = || (0..job.hosts.len() as u32).map(HostId);
    logins.launch(ids().zip(job.hosts.iter().cloned()).collect());

    let dismissal = Arc::new(Orders { serial: 1, stage: Stage::Dismissed, ..Orders::default() });
    let (mut findings, mut links) = (BTreeMap::new(), HashMap::new());
    let mut deadline = Instant::now() + PATIENCE;
    while findings.len() < job.hosts.len()
        && let Ok(Some(next)) = timeout_at(deadline, heard.recv()).await
    {
        let known = findings.len();
        match next {
            Heard::Net(NetEvent::FromChild(link, Up::Attach { host, .. })) => {
                links.insert(link, host);
                network.send_down(link, Down::Job(job.clone()));
            }
            Heard::Net(NetEvent::FromChild(link, Up::Report(report))) => {
                let cores = report.hosts.first().map(|(cores, _)| *cores);
                findings.extend(links.get(&link).copied().zip(cores.map(Ok)));
                network.send_down(link, Down::Orders(dismissal.clone()));
            }
            Heard::Login(News::Ended(host, DaemonEnd::Gone(why) | DaemonEnd::LoginEnded(why))) => {
                findings.entry(host).or_insert(Err(why));
            }
            Heard::Login(News::Progress) => deadline = Instant::now() + PATIENCE,
            Heard::Signal(Signal::CONT | Signal::TSTP) => {}
            Heard::Signal(signal) => bail!("ended by {signal}"),
            _ => {}
        }
        if findings.len() > known {
            deadline = Instant::now() + PATIENCE;
        }
    }
    network.flush().await;
    logins.farewell().await;
    let silence = || Err(format!("its login timed out after {}s", PATIENCE.as_secs()));
    Ok(ids().map(|host| findings.remove(&host).unwrap_or_else(silence)).collect())
}
