//! The daemon: one on each host. It supervises the host's ranks, and is a node of the tree.
//!
//! It makes no recovery decision. It brings its host into the state that the newest orders describe,
//! and kills its ranks when its lease runs out.

mod collectives;
mod holding;
mod keeper;
mod lease;
mod local_signals;
mod ranks;
mod relay;
mod reporting;
mod restart_files;
mod sensing;
mod succession;
mod uplink;

use std::sync::Arc;
use std::time::Duration;

use stanchion_protocol::{
    Answer, DaemonEnd, End, Epoch, EventKind, FileReport, HostFault, HostId, HostSet, HostSpec,
    JobSpec, Lane, Lessons, Losses, Mail, Orders, Output, Peer, Plan, Prediction, Proc, RankSet,
    Reach, Report, Request, Signal, Stage, StandbyNews, StopMode, Term, Ticket, Time, ToDaemon,
    ToHead, Tree, Up, Venue,
};

use self::collectives::Collectives;
use self::keeper::Keeper;
pub use self::keeper::{KeeperEffect, KeeperInput, Miss, Source};
use self::lease::Lease;
use self::local_signals::{LocalSignals, SignalSource};
use self::ranks::Ranks;
pub(crate) use self::reporting::Milestone;
pub use self::restart_files::FileEffect;
use self::restart_files::FileWatch;
use self::sensing::Sensing;
pub use self::sensing::{Reading, Sample, SensorEffect, SensorInput};
use self::succession::Succession;
pub use self::succession::{SuccessionEffect, SuccessionInput};
use self::uplink::Uplink;
use crate::children::Children;
use crate::post::Post;
use crate::timing::Timing;
use crate::{LinkEffect, LinkInput, Machine, RankInput, StateUpdate};

/// What a daemon knows before it has a link.
#[derive(Clone, Debug)]
pub struct DaemonConfig {
    pub host: HostId,
    pub tree: Tree,
    pub host_timeout: Duration,
    pub reach: Reach,
    pub cores: u32,
    pub accelerated: bool,
    pub pid: u32,
    /// Under `--head-failover`, that of the head which launched it. It then needs a lease, as a
    /// remote one does.
    pub term: Option<Term>,
}

#[derive(Clone, Debug)]
pub enum DaemonInput {
    Boot,
    Link(LinkInput),
    Rank(Proc, StateUpdate),
    Request(Proc, Ticket, Box<Request>),
    Keeper(KeeperInput),
    Sensor(SensorInput),
    Files(Epoch, FileReport),
    Succession(SuccessionInput),
    /// This host is about to fail.
    Doomed(Prediction),
    /// Comes before the job, and again whenever a plan has taken it up.
    Venue(Venue),
    Standby(StandbyNews),
    Warning(EventKind, String),
    /// To the command of a host that has joined by itself.
    LocalSignal(Signal),
    /// The driver may send only as much as it has [`DaemonEffect::Credit`] for.
    Output(Output),
    /// To a [`DaemonEffect::Fetch`].
    Fetched(Ticket, Answer),
    /// After [`DaemonEffect::Drain`]: no process is left, and all output has been handed over.
    Drained,
    /// Of one that this daemon launched.
    DaemonEnded(HostId, DaemonEnd),
}

#[derive(Clone, Debug)]
pub enum DaemonEffect {
    Link(LinkEffect),
    /// Comes before all but link and lease effects.
    Job(Arc<JobSpec>),
    /// Comes before the plan's ranks are started.
    Plan(Arc<Plan>),
    Launch(Vec<(HostId, HostSpec)>),
    /// Make the rank's actor, and send it [`RankInput::Launch`].
    StartRank(Proc),
    ToRank(Proc, RankInput),
    Answer(Ticket, Answer),
    Keeper(KeeperEffect),
    Sensor(SensorEffect),
    Files(FileEffect),
    Succession(SuccessionEffect),
    /// Another host wants what this rank has published.
    Fetch(Ticket, Proc),
    /// Tell the survivors of these newly dead ranks.
    PeersFailed(RankSet),
    /// For the ranks that use the SDK, now or later.
    Losses(Losses),
    /// So many bytes of output have been written.
    Credit(usize),
    /// The ranks must be dead by then, even if this daemon has been stopped.
    Lease(Time),
    /// What standbys are to import.
    Lessons(Lessons),
    Inject(HostFault),
    Drain,
    /// Kill whatever still runs, and end. There is a reason unless the job is over.
    Exit(Option<String>),
}

impl From<LinkEffect> for DaemonEffect {
    fn from(effect: LinkEffect) -> Self {
        Self::Link(effect)
    }
}

type Out = Vec<DaemonEffect>;

pub struct Daemon {
    config: DaemonConfig,
    timing: Timing,
    job: Option<Arc<JobSpec>>,
    orders: Arc<Orders>,
    ranks: Ranks,
    collectives: Collectives,
    keeper: Keeper,
    venue: Option<Venue>,
    file_watch: Option<FileWatch>,
    sensing: Sensing,
    local_signals: LocalSignals,
    uplink: Uplink,
    succession: Option<Succession>,
    children: Children,
    post: Post<ToHead>,
    /// It binds only a remote daemon, since the head can kill any other.
    lease: Lease,
    /// When the lease ran out, until it is sound again.
    lapsed: Option<Time>,
    /// The echo that is being gathered, and how many children have yet to add theirs.
    echo: Option<(u64, HostSet, usize)>,
    last_report: Option<(Milestone, Arc<Report>)>,
    has_news: bool,
    /// News that is no milestone, and waits for the next heartbeat.
    holds_news: bool,
    drain: Drain,
    exited: bool,
}

#[derive(PartialEq)]
enum Drain {
    NotAsked,
    UnderWay,
    Done,
}

impl Daemon {
    pub fn new(config: DaemonConfig) -> Self {
        let timing = Timing { host_timeout: config.host_timeout };
        Self {
            timing,
            job: None,
            orders: Arc::default(),
            ranks: Ranks::default(),
            collectives: Collectives::default(),
            keeper: Keeper::new(config.host, timing.abandoned_after()),
            venue: None,
            file_watch: None,
            sensing: Sensing::default(),
            local_signals: LocalSignals::default(),
            uplink: Uplink::new(config.host, config.tree, timing),
            succession: config.term.map(Succession::new),
            children: Children::default(),
            post: Post::default(),
            lease: Lease::new(Time::ZERO, timing),
            lapsed: None,
            echo: None,
            last_report: None,
            has_news: true,
            holds_news: false,
            drain: Drain::NotAsked,
            exited: false,
            config,
        }
    }

    fn boot(&mut self, now: Time, out: &mut Out) {
        self.lease = Lease::new(now, self.timing);
        out.extend(self.lease_end().map(DaemonEffect::Lease));
        self.uplink.start(now, out);
    }

    fn lease_end(&self) -> Option<Time> {
        (self.config.reach == Reach::Remote || self.succession.is_some())
            .then(|| self.lease.until())
    }

    /// Runs before anything else, since this daemon may just have been thawed.
    fn check_lease(&mut self, now: Time, out: &mut Out) {
        let Some(end) = self.lease_end() else { return };
        match self.lapsed {
            None if end <= now => {
                self.lapsed = Some(end);
                tracing::warn!("the lease has run out; killing this host's ranks");
                let all = self.ranks.progress.placed.clone();
                self.ranks.stop(&all, &End::HeartbeatFailed, StopMode::Kill, out);
            }
            Some(_) if end - now >= self.timing.sound_lease() => {
                self.lapsed = None;
                self.ranks.obey(&self.orders, !self.local_signals.is_evicted(), out);
            }
            _ => {}
        }
    }

    fn take_job(&mut self, job: Arc<JobSpec>, out: &mut Out) {
        out.push(DaemonEffect::Job(job.clone()));
        let children = job.tree.children(Peer::Daemon(self.config.host));
        if job.launch_through_tree && !children.is_empty() {
            let hosts = children.iter().map(|host| (host, job.hosts[host.index()].clone()));
            out.push(DaemonEffect::Launch(hosts.collect()));
        }
        // Children that were launched beside this daemon may be waiting already.
        self.children.pass_orders(&job, &self.orders, out);
        self.job = Some(job);
    }

    fn obey(&mut self, now: Time, orders: Arc<Orders>, out: &mut Out) {
        let Some(job) = self.job.as_ref().filter(|_| orders.serial > self.orders.serial) else {
            return;
        };
        self.children.pass_orders(job, &orders, out);
        if orders.plan.as_ref().map(|plan| plan.epoch)
            != self.orders.plan.as_ref().map(|plan| plan.epoch)
        {
            self.sensing.begin_epoch(now, &job.sensors);
        }
        let has_files = job.checkpoints.files.is_some();
        let old = std::mem::replace(&mut self.orders, orders.clone());
        self.has_news = true;
        if orders.lost.contains(self.config.host) {
            return self.exit(Some("the head has given this host up".into()), out);
        }
        if orders.stage == Stage::Dismissed {
            return self.exit(None, out);
        }
        // A plan changes only by an epoch bump or a spawn.
        let version = |plan: &Arc<Plan>| (plan.epoch, plan.worlds.len());
        if let Some(plan) = &orders.plan
            && old.plan.as_ref().map(version) != Some(version(plan))
        {
            tracing::debug!(epoch = %plan.epoch, "new plan");
            self.ranks.adopt_plan(self.config.host, &orders);
            self.collectives.begin_generation(plan.generation());
            out.push(DaemonEffect::Plan(plan.clone()));
            if has_files {
                self.update_file_watch(plan, out);
            }
        }
        if orders.lessons != old.lessons {
            out.push(DaemonEffect::Lessons(orders.lessons.clone()));
        }
        self.keeper.obey(now, &orders, &self.ranks.progress.placed, out);
        if orders.paused != old.paused {
            let signal = if orders.paused { Signal::STOP } else { Signal::CONT };
            self.ranks.signal(&self.ranks.progress.placed, signal, out);
        }
        self.report_signals(&old, out);
        self.ranks.obey(&orders, self.lapsed.is_none() && !self.local_signals.is_evicted(), out);
        for (_, signal, ranks) in orders.signals.iter().filter(|(serial, ..)| *serial > old.serial)
        {
            if !self.local_signals.check_duplicate(now, *signal, SignalSource::Head) {
                self.ranks.signal(ranks, *signal, out);
            }
        }
        if orders.dead != old.dead || orders.revoked != old.revoked {
            let (failed, revoked) = (orders.dead.clone(), orders.revoked.clone());
            out.push(DaemonEffect::Losses(Losses { failed, revoked }));
        }
        let newly_dead = &orders.dead - &old.dead;
        if !newly_dead.is_empty() {
            out.push(DaemonEffect::PeersFailed(newly_dead));
        }
        if orders.stage == Stage::Draining && self.drain == Drain::NotAsked {
            self.drain = Drain::UnderWay;
            out.push(DaemonEffect::Drain);
        }
    }

    fn rank_changed(&mut self, now: Time, proc: Proc, update: StateUpdate, out: &mut Out) {
        if !self.ranks.is_current(proc) || self.withhold_update(proc.rank, &update) {
            return;
        }
        self.has_news = true;
        self.ranks.record(proc.rank, &update);
        self.sensing.rank_changed(now, &update);
        match update {
            StateUpdate::Failed(mut failure) => {
                // The guardian got there first.
                if self.lapsed.is_some() && failure.end == End::KilledBySignal(Signal::KILL) {
                    failure.end = End::HeartbeatFailed;
                }
                self.write(Lane::Control, ToHead::Failed(*failure), out);
            }
            StateUpdate::Crashed => {
                self.file_watch.iter_mut().for_each(|watch| watch.has_crashed_rank = true);
            }
            StateUpdate::Unkillable { pid } => {
                self.write(Lane::Control, ToHead::Unkillable { proc, pid }, out);
            }
            _ => {}
        }
    }

    fn serve(&mut self, proc: Proc, ticket: Ticket, request: Request, out: &mut Out) {
        if !self.ranks.is_current(proc) {
            return out
                .push(DaemonEffect::Answer(ticket, Answer::Refused("its epoch is over".into())));
        }
        match request {
            // The living may be rounds ahead of a rank that they count as dead. It is being stopped.
            Request::Collect { ranks, .. } if ranks.is_subset(&self.orders.dead) => {}
            Request::Collect { group, ranks, data } => {
                self.collectives.enter(ticket, group, ranks, data);
            }
            Request::Ask(question) => {
                self.write(Lane::Control, ToHead::Question(ticket, proc, question), out);
            }
        }
    }

    fn read_mail(&mut self, mail: Mail<ToDaemon>, out: &mut Out) {
        let letter = match mail {
            Mail::Letter(letter) => letter,
            Mail::Inquiry(inquiry) => {
                return self
                    .post
                    .answer(inquiry)
                    .into_iter()
                    .for_each(|mail| self.post_up(mail, out));
            }
            Mail::Ack(lane, count) => {
                let written =
                    self.post.acknowledged(lane, count).map(|letter| match &*letter.body {
                        ToHead::Output(output) => output.bytes.len(),
                        _ => 0,
                    });
                out.extend(
                    Some(written.sum()).filter(|bytes| *bytes > 0).map(DaemonEffect::Credit),
                );
                self.has_news |= self.drain == Drain::Done || self.is_leaving();
                return;
            }
        };
        let lane = letter.lane;
        let body = match self.post.receive(letter) {
            Ok(body) => body,
            Err(ack) => return self.post_up(ack, out),
        };
        let ack = self.post.dealt_with(lane, 1);
        self.post_up(ack, out);
        match body {
            ToDaemon::Answer(ticket, answer) => out.push(DaemonEffect::Answer(ticket, answer)),
            ToDaemon::Fetch(ticket, proc) => out.push(DaemonEffect::Fetch(ticket, proc)),
            ToDaemon::Census(ticket) => self.take_census(ticket, out),
            ToDaemon::Probe(probe) => self.probe(probe, out),
            ToDaemon::Files(epoch, command) => self.handle_file_command(epoch, command, out),
            ToDaemon::Inject(fault) => out.push(DaemonEffect::Inject(fault)),
        }
    }

    fn write(&mut self, lane: Lane, body: ToHead, out: &mut Out) {
        let mail = self.post.send(lane, body);
        self.post_up(mail, out);
    }

    fn post_up(&self, mail: Mail<ToHead>, out: &mut Out) {
        self.uplink.send(Up::Mail(self.config.host, mail), out);
    }

    fn exit(&mut self, reason: Option<String>, out: &mut Out) {
        self.exited = true;
        out.push(DaemonEffect::Exit(reason));
    }

    fn abandoned_at(&self) -> Option<Time> {
        let lapse = self.lapsed.or(self.lease_end())?;
        Some(lapse + (self.timing.abandoned_after() - self.timing.lease()))
    }
}

impl Machine for Daemon {
    type Input = DaemonInput;
    type Effect = DaemonEffect;

    fn handle(&mut self, now: Time, input: DaemonInput, out: &mut Out) {
        if self.exited {
            return;
        }
        if !matches!(input, DaemonInput::Boot) {
            self.check_lease(now, out);
        }
        match input {
            DaemonInput::Boot => self.boot(now, out),
            DaemonInput::Link(input) => self.link_event(now, input, out),
            DaemonInput::Rank(proc, update) => self.rank_changed(now, proc, update, out),
            DaemonInput::Sensor(input) => self.sense(now, input, out),
            DaemonInput::Request(proc, ticket, request) => self.serve(proc, ticket, *request, out),
            DaemonInput::Doomed(prediction) => {
                self.write(Lane::Control, ToHead::Doomed(prediction), out)
            }
            DaemonInput::Succession(input) => self.hear_of_succession(now, input, out),
            DaemonInput::Keeper(input) => {
                self.has_news = true;
                self.keeper.handle(now, input, &self.ranks, out);
            }
            DaemonInput::Venue(venue) => self.venue = Some(venue),
            DaemonInput::Files(epoch, report) => {
                self.write(Lane::Control, ToHead::Files(epoch, report), out)
            }
            DaemonInput::Standby(news) => self.write(Lane::Control, ToHead::Standby(news), out),
            DaemonInput::Warning(kind, text) => {
                self.write(Lane::Control, ToHead::Warning(kind, text), out)
            }
            DaemonInput::LocalSignal(signal) => self.handle_local_signal(now, signal, out),
            DaemonInput::Output(output) => self.write(Lane::Bulk, ToHead::Output(output), out),
            DaemonInput::Fetched(ticket, answer) => {
                self.write(Lane::Control, ToHead::Fetched(ticket, answer), out);
            }
            DaemonInput::Drained => (self.drain, self.has_news) = (Drain::Done, true),
            DaemonInput::DaemonEnded(host, end) => {
                self.write(Lane::Control, ToHead::DaemonEnded(host, end), out);
            }
        }
        if !self.exited {
            self.report(false, out);
            self.poll_eviction(now, out);
        }
    }

    fn wake(&mut self, now: Time, out: &mut Out) {
        if !self.exited && self.sensing.due.is_some_and(|due| due <= now) {
            self.sample(out);
        }
        if self.exited || self.config.reach == Reach::Embedded {
            return;
        }
        self.check_lease(now, out);
        if self.abandoned_at().is_some_and(|at| at <= now) {
            return self.exit(Some("its daemon lost touch with the head".into()), out);
        }
        self.look_for_head(now, out);
        self.uplink.wake(now, &self.orders.lost, out);
        self.poll_eviction(now, out);
    }

    fn deadline(&self) -> Option<Time> {
        if self.exited || self.config.reach == Reach::Embedded {
            return self.sensing.due.filter(|_| !self.exited);
        }
        let lapse = if self.lapsed.is_none() { self.lease_end() } else { self.abandoned_at() };
        let sooner = |time: Time, other: Option<Time>| other.map_or(time, |other| other.min(time));
        Some(
            [lapse, self.next_look(), self.sensing.due, self.local_signals.get_deadline()]
                .into_iter()
                .fold(self.uplink.deadline(), sooner),
        )
    }
}
