//! A daemon's actor on Linux, in the head's process or in one of its own.

use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use stanchion_actors::daemon::FileEffect;
use stanchion_actors::{
    Daemon, DaemonActor, DaemonConfig, DaemonEffect, DaemonInput, Head, HeadInput, LinkEffect,
    LinkInput, Outside, RankInput,
};
use stanchion_protocol::{
    self as protocol, EventKind, ExitStatus, HostId, JobId, JobSpec, Peer, Plan, Prediction, Reach,
    Signal, StandbyNews, Time, Tree, Up, exit,
};
use tokio::sync::mpsc;

use super::bootstrap::{Bootstrap, Notice};
use super::desk::Desk;
use super::failover::heir::Heir;
use super::file_watcher::FileWatcher;
use super::logins::{Logins, News};
use super::program_files::ProgramFiles;
use super::stage::{Prepared, Stage};
use super::vault::{Reaching, Vault};
use super::worker::Worker;
use super::{EMBEDDED, Mailbox, link_input, rank, sdk};
use crate::launch::join;
use crate::launch::staging::{Copies, Relocation};
use crate::net::Network;
use crate::os::guardian::{self, Role, Side};
use crate::os::job_dir::JobDir;
use crate::os::oom::OomMonitor;
use crate::os::signals::{ORPHANED, Signals};
use crate::os::{clock, limits, topology};
use crate::pmi::torch::Ports;
use crate::pmi::{Desk as _, WireUp};
use crate::sensors::{Instruments, Wiring};
use crate::standby::Standbys;
use crate::streams::tap::Outflow;
use crate::tickets::Tickets;

/// How long a dial may take: less than the head waits for a launch, so that it hears the reason.
const DIAL_PATIENCE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(15)];

/// A SIGTERM that comes so long after the first ends the daemon.
const ONE_NOTICE: Duration = Duration::from_secs(1);

/// How the daemon reaches the others.
enum Links {
    Embedded(Mailbox<Head>, Reaching),
    Separate {
        network: Rc<Network>,
        logins: Rc<Logins>,
        relocation: Relocation,
        heir: Option<Rc<Heir>>,
        /// Takes the reason for leaving, or `None` at the job's end.
        leave: mpsc::UnboundedSender<Option<String>>,
    },
}

struct DaemonDriver {
    host: HostId,
    cores: u32,
    links: Links,
    desk: Rc<Desk>,
    job: Option<(Arc<JobSpec>, Rc<Outflow>)>,
    generation: Option<Rc<WireUp>>,
    sdk: Option<Rc<sdk::Server>>,
    instruments: Option<Rc<Instruments>>,
    ports: Ports,
    standbys: Option<Rc<Standbys>>,
    /// Recorded with the first plan, on spares too.
    program_files: Option<ProgramFiles>,
    /// While this host has ranks.
    stage: Option<Rc<Stage>>,
    file_watcher: Option<FileWatcher>,
}

fn config(host: HostId, tree: Tree, host_timeout: Duration, reach: Reach) -> DaemonConfig {
    let (cores, accelerated) = (topology::usable_cores(), topology::has_accelerator());
    DaemonConfig {
        host,
        tree,
        host_timeout,
        reach,
        cores,
        accelerated,
        pid: std::process::id(),
        term: None,
    }
}

fn start(
    worker: Rc<Worker>,
    job: JobId,
    config: DaemonConfig,
    links: impl FnOnce(&Mailbox<Daemon>) -> Result<Links>,
) -> Result<Mailbox<Daemon>> {
    let context = actix::Context::new();
    let (daemon, host) = (Mailbox::of(&context), config.host);
    let desk = Desk {
        worker,
        daemon: daemon.clone(),
        ranks: Default::default(),
        tickets: Tickets::default(),
        oom_monitor: OomMonitor::start(),
    };
    let links = links(&daemon)?;
    let driver = DaemonDriver {
        host,
        cores: config.cores,
        links,
        desk: desk.into(),
        job: None,
        generation: None,
        sdk: None,
        instruments: None,
        ports: Ports::default(),
        standbys: None,
        program_files: None,
        stage: None,
        file_watcher: None,
    };
    let span = tracing::error_span!(parent: None, "daemon", job = %job.short(), %host);
    context.run(DaemonActor::new(Daemon::new(config), driver, span));
    daemon.send(DaemonInput::Boot);
    Ok(daemon)
}

pub(super) fn embed(
    worker: Rc<Worker>,
    job: &JobSpec,
    host: HostId,
    head: Mailbox<Head>,
    network: Reaching,
) -> Result<Mailbox<Daemon>> {
    let config = config(host, job.tree, job.host_timeout, Reach::Embedded);
    start(worker, job.id, config, |_| Ok(Links::Embedded(head, network)))
}

/// The whole life of a separate daemon. Its last notice says why it ended.
pub fn run(host: HostId) -> u8 {
    let mut copies = None;
    let mut live = || {
        let bootstrap = Bootstrap::read(std::io::stdin().lock())?;
        let unpack = |manifest| {
            copies.insert(Copies::beside_binary()?).unpack(manifest, std::io::stdin().lock())
        };
        let relocation = bootstrap.settings.manifest.as_ref().map(unpack).transpose()?;
        match guardian::split(Role::Daemon, || JobDir::create(bootstrap.job, &format!("-{host}")))?
        {
            Side::Worker(guardian, signals) => {
                let log_level = bootstrap.settings.log_level.parse()?;
                Worker::run(guardian, log_level, async |worker| {
                    let relocation = relocation.unwrap_or_default();
                    let end = work(worker.clone(), signals, host, bootstrap, relocation).await;
                    // The last of the two removes them.
                    copies.take_if(|_| worker.guardian.is_alive());
                    end
                })
            }
            // The worker has said why.
            Side::Guardian(ExitStatus::Code(0 | exit::LOST)) => Ok(None),
            Side::Guardian(ExitStatus::Code(code)) => {
                Ok(Some(format!("its daemon ended with status {code}")))
            }
            Side::Guardian(ExitStatus::Signal(signal)) => {
                Ok(Some(format!("its daemon was killed by {signal}")))
            }
        }
    };
    let reason = live().unwrap_or_else(|error| Some(format!("{error:#}")));
    if let Some(folder) = copies.and_then(Copies::remove) {
        Notice::Kept(folder.display().to_string()).print(host);
    }
    let Some(reason) = reason else { return 0 };
    Notice::Gone(reason).print(host);
    exit::LOST
}

/// Which of a daemon's two processes has returned from [`run_joined`].
pub enum Joined {
    /// With its reason for leaving, or `None` at the job's end. Its ranks are dead.
    Worker(Option<String>),
    /// With how the worker ended.
    Guardian(ExitStatus),
}

/// The life of a daemon that has no login, since its host has joined by itself.
pub fn run_joined(host: HostId, bootstrap: Bootstrap) -> Result<Joined> {
    let (guardian, signals) =
        match guardian::split(Role::Daemon, || JobDir::create(bootstrap.job, &format!("-{host}")))?
        {
            Side::Worker(guardian, signals) => (guardian, signals),
            Side::Guardian(status) => return Ok(Joined::Guardian(status)),
        };
    let log_level = bootstrap.settings.log_level.parse()?;
    let end = Worker::run(guardian, log_level, async |worker| {
        // Notices are for a login, and this output is the user's.
        rustix::stdio::dup2_stdout(std::fs::File::create("/dev/null")?)?;
        work(worker, signals, host, bootstrap, Relocation::default()).await
    });
    Ok(Joined::Worker(end.unwrap_or_else(|error| Some(format!("{error:#}")))))
}

async fn work(
    worker: Rc<Worker>,
    signals: Signals,
    host: HostId,
    bootstrap: Bootstrap,
    relocation: Relocation,
) -> Result<Option<String>> {
    let (leave, mut left) = mpsc::unbounded_channel();
    let on_signal = leave.clone();
    let Bootstrap { job, tree, host_timeout, reach, .. } = bootstrap;
    let is_joined =
        bootstrap.settings.launch.launcher.as_deref() == Some(join::NAME) && reach == Reach::Remote;
    let mut connections = None;
    let term = bootstrap.settings.succession.as_ref().map(|(_, term)| *term);
    let config = DaemonConfig { term, ..config(host, tree, host_timeout, reach) };
    let daemon = start(worker.clone(), job, config, |daemon| {
        let Bootstrap { key, head, settings, .. } = bootstrap.clone();
        let (heard, told) = (daemon.clone(), daemon.clone());
        let hear = move |event| {
            link_input(event).into_iter().for_each(|input| heard.send(DaemonInput::Link(input)))
        };
        let listens = !tree.children(Peer::Daemon(host)).is_empty();
        let patience = host_timeout.clamp(DIAL_PATIENCE[0], DIAL_PATIENCE[1]);
        let network =
            Rc::new(Network::daemon(key, &settings.net, host, listens, head, patience, hear)?);
        let logins = Logins::new(worker.clone(), bootstrap, move |news| match news.with_remedy() {
            News::Ended(child, end) => told.send(DaemonInput::DaemonEnded(child, end)),
            News::Line(line) => _ = writeln!(std::io::stderr(), "{line}"),
            News::Progress => {}
        });
        let heir = |seat| Heir::new(seat, host, worker.clone(), network.clone(), daemon.clone());
        let heir = settings.succession.map(heir).transpose()?;
        connections = Some((network.clone(), logins.clone(), heir.clone()));
        Ok(Links::Separate { network, logins, relocation, heir, leave })
    })?;
    let (mut notified, guardian) = (None, worker.guardian.pid);
    worker.listen(signals, move |signal, sender| match signal {
        ORPHANED => _ = on_signal.send(Some("its daemon was killed".into())),
        Signal::USR1 | Signal::USR2 if is_joined && sender == guardian => {
            daemon.send(DaemonInput::LocalSignal(signal))
        }
        Signal::TERM | Signal::INT | Signal::HUP | Signal::QUIT
            if is_joined && notified.get_or_insert_with(Instant::now).elapsed() < ONE_NOTICE =>
        {
            daemon.send(DaemonInput::LocalSignal(signal))
        }
        // One notice may reach both the guardian and this process.
        Signal::TERM if notified.get_or_insert_with(Instant::now).elapsed() < ONE_NOTICE => {
            let reason = format!("its daemon got {signal}");
            daemon.send(DaemonInput::Doomed(Prediction {
                reason,
                notice: protocol::Notice::Imminent,
            }));
        }
        Signal::TERM | Signal::INT | Signal::QUIT => {
            _ = on_signal.send(Some(format!("its daemon was ended by {signal}")));
        }
        _ => {}
    })?;
    Notice::Started.print(host);
    let reason = left.recv().await.flatten();
    if let Some((network, logins, heir)) = connections.filter(|_| reason.is_none()) {
        network.flush().await;
        logins.farewell().await;
        if let Some(heir) = heir {
            heir.let_head_finish().await;
        }
    }
    Ok(reason)
}

impl DaemonDriver {
    fn link(&mut self, effect: LinkEffect) {
        if let LinkEffect::Up(_, Up::Attach { .. }) = effect {
            let route = match &self.links {
                Links::Embedded(..) => None,
                Links::Separate { network, .. } => network.route(),
            };
            self.desk.daemon.send(DaemonInput::Venue(self.ports.offer(route)));
        }
        match (&self.links, effect) {
            (Links::Embedded(..), LinkEffect::Dial(peer)) => {
                self.desk
                    .daemon
                    .send(DaemonInput::Link(LinkInput::Dialled { link: EMBEDDED, peer }));
            }
            (Links::Embedded(head, _), LinkEffect::Up(link, message)) => {
                head.send(HeadInput::Link(LinkInput::FromChild(link, message)));
            }
            (Links::Embedded(..), _) => {}
            (Links::Separate { network, logins, .. }, effect) => match effect {
                LinkEffect::Dial(peer) => network.dial(peer),
                LinkEffect::Up(link, message) => network.send_up(link, message),
                LinkEffect::Down(link, message) => {
                    logins.overhear(&message);
                    network.send_down(link, message);
                }
                LinkEffect::Close(link) => network.close(link),
            },
        }
    }

    fn open_sdk(&self, job: &Arc<JobSpec>) -> Rc<sdk::Server> {
        let network: Reaching = match &self.links {
            Links::Embedded(_, network) => network.clone(),
            Links::Separate { network, .. } => {
                let network = network.clone();
                Rc::new(move || Some(network.clone()))
            }
        };
        let vault = Vault::new(job.clone(), self.desk.daemon.clone(), network);
        let sdk = sdk::Server::new(job.id, self.host, self.desk.clone(), vault);
        if let Err(error) = sdk.listen() {
            tracing::error!(%error, "no rank can join the SDK");
        }
        sdk
    }

    fn open_standbys(&self) -> Option<Rc<Standbys>> {
        let daemon = self.desk.daemon.clone();
        let tell = move |news| daemon.send(DaemonInput::Standby(news));
        let opened = Standbys::open(self.desk.worker.clone(), tell.clone());
        opened.map_err(|error| tell(StandbyNews::Cold(error.to_string()))).ok()
    }

    fn set_up_instruments(&self, job: &Arc<JobSpec>, outflow: Rc<Outflow>) -> Rc<Instruments> {
        let (daemon, sdk) = (self.desk.daemon.clone(), self.sdk.clone());
        let spec = job.hosts.get(self.host.index());
        let wiring = Wiring {
            host: spec.map_or_else(crate::os::host_name, |host| host.name.clone()),
            tell: Box::new(move |input| daemon.send(input)),
            calls: Box::new(move |proc| sdk.as_ref()?.calls(proc)),
            is_choked: Box::new(move || outflow.is_full()),
        };
        Instruments::start(job.clone(), self.desk.worker.clone(), wiring)
    }

    fn adopt(&mut self, plan: Arc<Plan>) {
        self.instruments.iter().for_each(|instruments| instruments.adopt(&plan));
        let Some((job, outflow)) = self.job.clone() else { return };
        let desk = self.desk.clone();
        let old = self.generation.take_if(|old| old.generation() != plan.generation());
        if let Some(old) = &old {
            // Nothing of the old ranks may meet the new ones.
            old.close();
            desk.worker.guardian.dir.record_held_files();
            desk.worker.children.kill_orphans();
            desk.worker.guardian.dir.remove_leftovers();
            desk.tickets.cancel_all();
        }
        let fresh =
            || WireUp::new(job.clone(), plan.clone(), (self.host, self.cores), desk.clone());
        let pmi = self.generation.get_or_insert_with(|| fresh().into()).clone();
        pmi.adopt_plan(plan.clone());
        old.inspect(|old| pmi.learn_from(old));
        let sdk = self.sdk.clone().expect("the job comes first");
        sdk.adopt(&plan);
        let seat = plan.seat(self.host).cloned();
        if let Some(venue) = seat.as_ref().and_then(|seat| self.ports.renew(&plan, seat)) {
            desk.daemon.send(DaemonInput::Venue(venue));
        }
        let outward = self.ports.outward_address(&plan);
        let is_restart =
            plan.epoch.0 > 0 && self.stage.as_ref().is_none_or(|old| old.plan.epoch != plan.epoch);
        if let Some(files) = self.program_files.as_ref().filter(|_| is_restart && seat.is_some()) {
            files.warn_of_changes(desk.daemon.clone());
        }
        let program_files =
            self.program_files.get_or_insert_with(|| ProgramFiles::record(&job, &plan)).clone();
        let stage = |seat| {
            let (job, plan, desk, outflow) =
                (job.clone(), plan.clone(), desk.clone(), outflow.clone());
            let (pmi, sdk, standbys) = (pmi.clone(), sdk.clone(), self.standbys.clone());
            let (prepared, program_files) = (Prepared::default(), program_files.clone());
            Rc::new(Stage {
                job,
                plan,
                seat,
                desk,
                outflow,
                pmi,
                sdk,
                outward,
                standbys,
                program_files,
                prepared,
            })
        };
        self.stage = seat.map(stage);
        // A spare gets ready to stand in for the fullest host.
        let fullest = || plan.seats.iter().rev().max_by_key(|seat| seat.ranks.len()).cloned();
        if let Some(standbys) = &self.standbys
            && let Some(model) = self.stage.clone().or_else(|| fullest().map(stage))
        {
            standbys.expect(&plan, Rc::new(move || model.parts()));
        }
    }

    fn execute_file_effect(&mut self, effect: FileEffect) {
        match (effect, &self.file_watcher, &self.stage) {
            (FileEffect::Watch(Some(epoch)), _, Some(stage)) => {
                let watching = stage.prepared.watching.get_or_init(Default::default);
                let daemon = self.desk.daemon.clone();
                let send_report = move |report| daemon.send(DaemonInput::Files(epoch, report));
                let policy = stage.job.checkpoints.files.as_ref();
                let ranks = &stage.seat.ranks & &stage.plan.worlds[0].ranks();
                let start =
                    |policy| FileWatcher::start(stage.job.id, policy, ranks, send_report, watching);
                self.file_watcher = policy.map(start);
            }
            (FileEffect::Watch(_), ..) => self.file_watcher = None,
            (effect, Some(watcher), _) => watcher.execute_effect(effect),
            (_, None, _) => {}
        }
    }

    fn drain(&self) {
        self.standbys.iter().for_each(|standbys| standbys.close());
        self.generation.iter().for_each(|pmi| pmi.close());
        let Some((job, outflow)) = self.job.clone() else { return };
        let desk = self.desk.clone();
        actix::spawn(async move {
            desk.worker.children.end_orphans(job.grace).await;
            outflow.flush();
            desk.daemon.send(DaemonInput::Drained);
        });
    }
}

impl Outside<Daemon> for DaemonDriver {
    fn now(&self) -> Time {
        clock::now()
    }

    fn carry_out(&mut self, effect: DaemonEffect) {
        let desk = &self.desk;
        match (effect, &self.links) {
            (DaemonEffect::Link(effect), _) => self.link(effect),
            (DaemonEffect::Job(job), _) => {
                let daemon = desk.daemon.clone();
                let is_separate = matches!(self.links, Links::Separate { .. });
                for text in job.limits.iter().filter(|_| is_separate).flat_map(limits::adopt_limits)
                {
                    daemon.send(DaemonInput::Warning(EventKind::LimitLowered, text));
                }
                let outflow = Outflow::new(job.hosts.len(), move |output| {
                    daemon.send(DaemonInput::Output(output))
                });
                self.sdk = Some(self.open_sdk(&job));
                self.standbys = job.standby.then(|| self.open_standbys()).flatten();
                self.instruments = Some(self.set_up_instruments(&job, outflow.clone()));
                self.job = Some((job, outflow));
            }
            (DaemonEffect::Plan(plan), Links::Separate { relocation, .. }) => {
                self.adopt(relocation.apply(plan))
            }
            (DaemonEffect::Plan(plan), _) => self.adopt(plan),
            (DaemonEffect::StartRank(proc), _) => {
                rank::start(self.stage.clone().expect("a plan comes before its ranks"), proc);
            }
            (DaemonEffect::ToRank(proc, input), _) => {
                if let (RankInput::Stop { .. }, Some(generation)) = (&input, &self.generation) {
                    generation.check_on(proc.rank);
                }
                desk.tell_rank(proc, input)
            }
            (DaemonEffect::Answer(ticket, answer), _) => desk.tickets.answer(ticket, answer),
            (DaemonEffect::Keeper(effect), _) => {
                self.sdk.as_ref().expect("the job comes first").carry_out(effect)
            }
            (DaemonEffect::Files(effect), _) => self.execute_file_effect(effect),
            (DaemonEffect::Sensor(effect), _) => {
                self.instruments.as_ref().expect("the job comes first").carry_out(effect)
            }
            (DaemonEffect::Fetch(ticket, proc), _) => {
                let daemon = desk.daemon.clone();
                let reply = move |answer| daemon.send(DaemonInput::Fetched(ticket, answer));
                self.generation.as_ref().inspect(|pmi| pmi.fetch(proc.rank, reply));
            }
            (DaemonEffect::Losses(losses), _) => {
                self.sdk.as_ref().expect("the job comes first").tell_losses(losses)
            }
            (DaemonEffect::PeersFailed(ranks), _) => {
                self.generation.iter().for_each(|pmi| pmi.peers_failed(&ranks))
            }
            (DaemonEffect::Inject(fault), _) => super::inject::suffer(fault, desk),
            (DaemonEffect::Credit(bytes), _) => {
                self.job.iter().for_each(|(_, outflow)| outflow.credit(bytes))
            }
            (DaemonEffect::Succession(effect), Links::Separate { heir: Some(heir), .. }) => {
                actix::spawn(heir.clone().carry_out(effect));
            }
            (DaemonEffect::Succession(_), _) => {}
            (DaemonEffect::Lease(until), _) => desk.worker.guardian.set_lease(until),
            (DaemonEffect::Lessons(lessons), _) => {
                self.standbys.iter().for_each(|standbys| standbys.learn(lessons.clone()))
            }
            (DaemonEffect::Drain, _) => self.drain(),
            (DaemonEffect::Launch(hosts), Links::Separate { logins, .. }) => logins.launch(hosts),
            (DaemonEffect::Exit(reason), Links::Separate { leave, .. }) => _ = leave.send(reason),
            (DaemonEffect::Launch(_) | DaemonEffect::Exit(_), Links::Embedded(..)) => {}
        }
    }
}
