//! The head's actor on Linux, and the life of the launcher's process.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use stanchion_actors::head::Asker;
use stanchion_actors::{
    Daemon, DaemonInput, Head, HeadActor, HeadEffect, HeadInput, LinkEffect, LinkInput, Outside,
};
use stanchion_protocol::{
    Answer, Command, DaemonEnd, ExitStatus, HostId, HostSpec, JobSpec, Journalling, Rank, Reach,
    Reply, Signal, StdinTo, Term, Time, VERSION, exit,
};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::audience::{Audience, AudienceOptions};
use super::bootstrap::{Bootstrap, Settings};
use super::courier::Courier;
use super::door::Door;
use super::failover::regent::{Regent, Reign};
use super::failover::{self, StateOptions};
use super::inject::Injector;
use super::interrupts::Interrupts;
use super::librarian::Librarian;
use super::logins::{Logins, News};
use super::worker::Worker;
use super::{EMBEDDED, Mailbox, daemon, link_input};
use crate::control;
use crate::launch::join::Gathered;
use crate::net::{Key, NetEvent, Network};
use crate::os::clock;
use crate::os::guardian::{self, Role, Side};
use crate::os::job_dir::JobDir;
use crate::os::signals::{ORPHANED, Signals};
use crate::scenario::Drill;
use crate::streams::console::{Console, ConsoleOptions};
use crate::streams::input::Input;
use crate::tickets::Tickets;

/// What an impatient user still waits for the last message.
const LAST_WORD: Duration = Duration::from_millis(200);

/// Everything about a run that is not the job itself.
#[derive(Default)]
pub struct Launch {
    pub job: JobSpec,
    pub settings: Settings,
    pub console: ConsoleOptions,
    pub drill: Option<Drill>,
    pub audience: AudienceOptions,
    /// Keeps other jobs out of the checkpoint directory.
    pub claim: Vec<std::fs::File>,
    /// For a job with a state directory; its head then gets a `reign` in place of this.
    pub state: Option<StateOptions>,
    pub reign: Option<Reign>,
    /// For a job whose hosts join by themselves.
    pub gathered: Option<Gathered>,
}

pub(super) struct Launcher {
    pub job: Arc<JobSpec>,
    settings: Settings,
    worker: Rc<Worker>,
    pub head: Mailbox<Head>,
    pub console: Rc<Console>,
    input: Option<Input>,
    pub replies: Rc<Tickets<Reply>>,
    pub injector: Option<Injector>,
    librarian: Option<Librarian>,
    regent: Option<Rc<Regent>>,
    courier: Courier,
    pub audience: Audience,
    history: Rc<control::History>,
    door: Option<Rc<Door>>,
    embedded: OnceCell<Mailbox<Daemon>>,
    /// Made for the first host that is not embedded, so that a job on one machine opens no port.
    cluster: OnceCell<(Rc<Network>, Rc<Logins>)>,
    /// Takes the job's status, or `None` if the job goes on under another head.
    exit: Cell<Option<oneshot::Sender<Option<u8>>>>,
}

struct HeadDriver(Rc<Launcher>);

/// Runs the job to its end, and returns the exit status.
pub fn run(mut launch: Launch) -> Result<u8> {
    if let Some(state) = launch.state.take() {
        return failover::run(launch, state);
    }
    let (job, has_heirs) = (launch.job.id, launch.job.journalling == Journalling::Failover);
    let role = Role::Head { reads_stdin: launch.job.stdin != StdinTo::Nobody, has_heirs };
    let suffix =
        launch.reign.as_ref().map(|reign| format!("-term{}", reign.term)).unwrap_or_default();
    match guardian::split(role, || JobDir::create(job, &suffix))? {
        Side::Worker(guardian, signals) => {
            let log_level = launch.settings.log_level.parse()?;
            Worker::run(guardian, log_level, async |worker| work(worker, signals, launch).await)
        }
        Side::Guardian(ExitStatus::Code(code)) => Ok(code),
        // Whoever follows the state directory says what becomes of the job.
        Side::Guardian(ExitStatus::Signal(_)) if !suffix.is_empty() => Ok(exit::LOST),
        Side::Guardian(ExitStatus::Signal(signal)) => {
            eprintln!("stanchion: the head was killed by {signal}, and the job has ended with it");
            Ok(exit::LOST)
        }
    }
}

async fn work(worker: Rc<Worker>, signals: Signals, launch: Launch) -> Result<u8> {
    let (job, context) = (Arc::new(launch.job), actix::Context::new());
    let (head, (exit, exited)) = (Mailbox::of(&context), oneshot::channel());
    let told = head.clone();
    let console = Console::start(job.id, launch.console, move |input| told.send(input));
    let spool = worker.guardian.dir.path().join("stdin");
    let (machine, regent) = match launch.reign {
        Some(reign) => {
            reign.begin(&job, worker.guardian.pid).map(|(head, regent)| (head, Some(regent)))?
        }
        None => (Head::new(job.clone(), worker.guardian.pid), None),
    };
    let reads_stdin = job.stdin != StdinTo::Nobody && regent.is_none();
    let courier = Courier::new(&job, &head, &worker, regent.as_ref().map(|regent| &regent.dir));
    let launcher = Rc::new(Launcher {
        regent,
        console: console.context("cannot start a thread; raise `ulimit -u`")?.into(),
        input: reads_stdin.then(|| Input::new(&job, spool)).transpose()?,
        job: job.clone(),
        settings: launch.settings,
        worker: worker.clone(),
        head: head.clone(),
        replies: Rc::default(),
        injector: launch.drill.map(|drill| Injector::new(drill, &job)),
        librarian: Librarian::new(&job, &head),
        history: control::History::new(worker.guardian.dir.path().join("events")).into(),
        courier,
        audience: Audience::default(),
        door: launch.gathered.map(Door::new),
        embedded: OnceCell::new(),
        cluster: OnceCell::new(),
        exit: Some(exit).into(),
    });
    let span = tracing::error_span!("head", job = %job.id.short());
    context.run(HeadActor::new(machine, HeadDriver(launcher.clone()), span));
    launcher.admit(launch.audience, &worker)?;
    head.send(HeadInput::Start);
    if launcher.regent.is_some() {
        _ = launcher.cluster.set(launcher.open_cluster()?);
    }
    let faults = actix::spawn(launcher.clone().inject());

    let impatient = CancellationToken::new();
    let interrupts = Rc::new(Interrupts {
        head,
        replies: launcher.replies.clone(),
        console: launcher.console.clone(),
        guardian: worker.guardian.pid,
        grace: job.grace,
        impatient: impatient.clone(),
        first_from_guardian: Cell::new(None),
        is_ending: Cell::new(false),
        wants_pause: Cell::new(false),
    });
    if let Some(limit) = job.time_limit {
        actix::spawn(interrupts.clone().outwait_reader_after(limit));
    }
    let (signalled, commanded) = (interrupts.clone(), launcher.clone());
    let heard = launcher.clone();
    worker.listen(signals, move |signal, sender| match heard.gives_way_to(signal) {
        true => heard.leave(None),
        false => signalled.hear(signal, sender),
    })?;
    let control =
        control::Server::start(&worker.guardian.dir, launcher.history.clone(), move |command| {
            if command == (Command::Kill { ranks: None }) {
                actix::spawn(interrupts.clone().outwait_reader());
            }
            commanded.submit(command)
        });
    let control = control.context("cannot open the job's control socket")?;

    let Some(status) = exited.await? else { return Ok(exit::LOST) };
    let status = launcher.verdict(status);
    worker.guardian.spares_descendants.set(false);
    faults.abort();
    if let Some(door) = &launcher.door {
        door.close(status).await;
    }
    if let Some((network, logins)) = launcher.cluster.get() {
        network.flush().await;
        logins.farewell().await;
        // A local daemon that was killed together with its guardian could not clean up.
        JobDir::all().filter(|dir| dir.belongs_to(job.id)).for_each(|dir| _ = dir.remove_if_dead());
    }
    if let Some(librarian) = &launcher.librarian {
        impatient.run_until_cancelled(librarian.finish()).await;
    }
    impatient.run_until_cancelled(launcher.see_audience_out()).await;
    control.flush().await;
    if impatient.run_until_cancelled(launcher.console.flush()).await.is_none() {
        _ = tokio::time::timeout(LAST_WORD, launcher.console.flush()).await;
    }
    if let Some(regent) = &launcher.regent {
        impatient.run_until_cancelled(regent.finish(status)).await;
    }
    Ok(status)
}

impl Launcher {
    /// A later head is no launcher: a signal to it concerns its host, and not the job.
    fn gives_way_to(&self, signal: Signal) -> bool {
        let is_successor = self.regent.as_ref().is_some_and(|regent| regent.term > Term::FIRST);
        self.job.journalling == Journalling::Failover
            && (signal == ORPHANED || is_successor && [Signal::TERM, Signal::HUP].contains(&signal))
    }

    fn leave(&self, status: Option<u8>) {
        _ = self.exit.take().map(|exit| exit.send(status));
    }

    pub fn submit(&self, mut command: Command) -> oneshot::Receiver<Reply> {
        if let Command::AddHost(host) = &mut command {
            host.reach = self.settings.launch.reach_of(host);
        }
        let (ticket, reply) = self.replies.issue();
        self.head.send(HeadInput::Command(ticket, command));
        reply
    }

    fn launch(self: &Rc<Self>, mut hosts: Vec<(HostId, HostSpec)>) -> Result<()> {
        if let [(host, HostSpec { reach: Reach::Embedded, .. })] = hosts[..] {
            let launcher = self.clone();
            _ = self.embedded.set(daemon::embed(
                self.worker.clone(),
                &self.job,
                host,
                self.head.clone(),
                Rc::new(move || Some(launcher.cluster.get()?.0.clone())),
            )?);
            return Ok(());
        }
        if self.cluster.get().is_none() {
            _ = self.cluster.set(self.open_cluster()?);
        }
        if let Some((door, (_, logins))) = self.door.as_ref().zip(self.cluster.get()) {
            let joining = hosts.extract_if(.., |(_, host)| host.reach == Reach::Remote);
            door.expect(self, joining, logins.bootstrap().line());
        }
        self.cluster.get().inspect(|(_, logins)| logins.launch(hosts));
        Ok(())
    }

    fn open_cluster(&self) -> Result<(Rc<Network>, Rc<Logins>)> {
        let key = self.regent.as_ref().map_or_else(Key::random, |regent| regent.key.clone());
        let head = self.head.clone();
        let hear = move |event| match event {
            NetEvent::WrongVersion { host, version } => {
                let reason = format!("it has stanchion {version}, but the head has {VERSION}");
                head.send(HeadInput::DaemonEnded(host, DaemonEnd::LoginEnded(reason)));
            }
            event => {
                link_input(event).into_iter().for_each(|input| head.send(HeadInput::Link(input)))
            }
        };
        let (network, contact) = Network::head(key.clone(), &self.settings.net, hear)
            .context("the head cannot listen")?;
        let JobSpec { id: job, tree, host_timeout, .. } = *self.job;
        let mut settings = self.settings.clone();
        if let Some(regent) = &self.regent {
            control::bridge::offer(&network, self.worker.guardian.dir.control_socket())?;
            regent.start_writing(contact.clone(), self.head.clone())?;
            let has_heirs = self.job.journalling == Journalling::Failover;
            settings.succession = has_heirs.then(|| (regent.dir.0.clone().into(), regent.term));
        }
        let bootstrap = Bootstrap {
            job,
            key,
            head: contact,
            tree,
            host_timeout,
            reach: Reach::Remote,
            settings,
        };
        let (head, console) = (self.head.clone(), self.console.clone());
        let hear = move |news: News| match news.with_remedy() {
            News::Ended(host, end) => head.send(HeadInput::DaemonEnded(host, end)),
            News::Line(line) => console.say(line),
            News::Progress => head.send(HeadInput::LaunchProgress),
        };
        Ok((network.into(), Logins::new(self.worker.clone(), bootstrap, hear)))
    }

    fn link(&self, effect: LinkEffect) {
        if let LinkEffect::Down(_, message) = &effect {
            self.console.overhear(message);
        }
        match (effect, self.embedded.get(), self.cluster.get()) {
            (LinkEffect::Down(EMBEDDED, message), Some(daemon), _) => {
                daemon.send(DaemonInput::Link(LinkInput::FromParent(EMBEDDED, message)));
            }
            (LinkEffect::Down(link, message), _, Some((network, logins))) => {
                logins.overhear(&message);
                network.send_down(link, message)
            }
            (LinkEffect::Close(link), _, Some((network, _))) => network.close(link),
            _ => {}
        }
    }

    /// A rank must not take a failed read for the end of its input, so then it gets no answer.
    async fn read_stdin(self: Rc<Self>, asker: Asker, rank: Rank, offset: u64) {
        let read = match (&self.input, &self.regent) {
            (Some(input), _) => input.read(rank, offset).await,
            (None, Some(regent)) => regent.read_stdin(offset).await,
            (None, None) => return,
        };
        self.head.send(match read {
            Ok(bytes) => HeadInput::StdinRead(asker, Answer::Value(bytes)),
            Err(error) => {
                let reason = format!("cannot pass standard input on: {error:#}");
                HeadInput::Quit { exit: exit::FAILED, reason: Some(reason) }
            }
        });
    }
}

impl Outside<Head> for HeadDriver {
    fn now(&self) -> Time {
        clock::now()
    }

    fn carry_out(&mut self, effect: HeadEffect) {
        let launcher = &self.0;
        match effect {
            HeadEffect::Link(effect) => launcher.link(effect),
            HeadEffect::Launch(hosts) => {
                let ids: Vec<_> = hosts.iter().map(|(host, _)| *host).collect();
                if let Err(error) = launcher.launch(hosts) {
                    let end = DaemonEnd::LoginEnded(format!("{error:#}"));
                    ids.into_iter().for_each(|host| {
                        launcher.head.send(HeadInput::DaemonEnded(host, end.clone()))
                    });
                }
            }
            HeadEffect::KillDaemon(host) => {
                _ = launcher.cluster.get().inspect(|(_, logins)| logins.kill(host))
            }
            HeadEffect::Event(event) => {
                launcher.injector.iter().for_each(|injector| injector.observe(&event));
                control::record(&launcher.history, &event);
                launcher.audience.hear(&event);
                launcher.console.event(*event);
            }
            HeadEffect::Output(host, output) => launcher.console.output(host, output),
            HeadEffect::ReadStdin(asker, proc, offset) => {
                actix::spawn(launcher.clone().read_stdin(asker, proc.rank, offset));
            }
            HeadEffect::StdinClosed(proc) => {
                launcher.input.iter().for_each(|input| input.forget_reader(proc.rank))
            }
            HeadEffect::Shelve(shelving) => {
                _ = launcher.librarian.as_ref().map(|at| at.shelve(shelving))
            }
            HeadEffect::Errand(errand) => launcher.courier.run(errand),
            HeadEffect::Save(path, text) => launcher.save(path, text),
            HeadEffect::Reply(ticket, reply) => launcher.replies.answer(ticket, reply),
            HeadEffect::Journal(entry) => {
                _ = launcher.regent.as_ref().map(|regent| regent.write(entry))
            }
            HeadEffect::Abdicate => launcher.leave(None),
            HeadEffect::Exit(status) => launcher.leave(Some(status)),
        }
    }
}
