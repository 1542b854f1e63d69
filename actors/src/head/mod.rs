//! The head: one for each job. It supervises the daemons, and makes every recovery decision.
//!
//! It steers by publishing [`Orders`], and learns from the reports and letters that come back. The
//! recovery itself reads from top to bottom in `recovery.rs`.

mod blame;
mod checkpoints;
mod collectives;
mod destinations;
mod exchange;
mod hangs;
mod headway;
mod migration;
mod operator;
pub mod placement;
mod predictions;
mod recovery;
mod rendezvous;
mod reseating;
mod roster;
mod services;
mod standby;
mod stdin_replay;
mod story;
mod succession;
mod survivors;
mod warnings;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    Answer, Command, DaemonEnd, Epoch, Event, EventKind, HostFault, HostId, HostSet, HostSpec,
    JobSpec, JournalEntry, Lane, LinkId, Mail, Orders, Output, Prediction, Proc, Progress, RankSet,
    Reply, Report, Seq, Severity, Signal, Ticket, Time, ToDaemon, ToHead, Up,
};

use self::blame::Evidence;
use self::checkpoints::Checkpoints;
pub use self::checkpoints::{
    Errand, ErrandOutput, Lookup, Outcome, RestorePlan, SETS_KEPT, Shelving, schedule::daly,
};
use self::collectives::Collectives;
use self::exchange::Exchange;
use self::hangs::Hangs;
use self::migration::Migration;
use self::operator::Awaited;
use self::predictions::Predictions;
use self::recovery::{Ending, Phase};
use self::rendezvous::Venues;
use self::reseating::Strikes;
use self::roster::{Roster, Standing};
pub use self::services::Asker;
use self::services::Services;
use self::stdin_replay::StdinReplay;
pub use self::story::{count, name_ranks, span};
pub use self::succession::Arrival;
use self::succession::Succession;
use self::survivors::Survivors;
use self::warnings::Warnings;
use crate::children::Children;
use crate::post::Post;
use crate::supervisor::Supervisor;
use crate::timing::Timing;
use crate::{LinkEffect, LinkInput, Machine};

#[derive(Clone, Debug)]
pub enum HeadInput {
    Start,
    Link(LinkInput),
    /// Of one that the head launched.
    DaemonEnded(HostId, DaemonEnd),
    /// A launch is slow but not stuck: files are being copied, or logins tried again.
    LaunchProgress,
    Command(Ticket, Command),
    /// The launcher was told to end.
    Interrupt(Signal),
    /// The job is ending, and the reader of its output has stalled.
    OutputStalled,
    /// The launcher got a signal that is meant for the ranks.
    Forward(Signal),
    /// Ctrl-Z. The reply comes when every host has stopped its ranks.
    Pause(Ticket),
    Resume,
    /// The launcher cannot go on. Without a reason, the user needs none.
    Quit {
        exit: u8,
        reason: Option<String>,
    },
    /// So many of this host's [`HeadEffect::Output`]s have been written.
    OutputWritten(HostId, u64),
    /// To a [`HeadEffect::ReadStdin`].
    StdinRead(Asker, Answer),
    /// Of the host of this name.
    Predict(String, Prediction),
    /// The last [`HeadEffect::Journal`] is written. After that no later term was found, or one was.
    Journalled {
        is_current: bool,
    },
    /// To a [`Shelving::Publish`].
    Published(Seq, Result<(), String>),
    Errand(Outcome),
    /// A scripted fault, for the host of this name.
    Inject(String, HostFault),
}

#[derive(Clone, Debug)]
pub enum HeadEffect {
    Link(LinkEffect),
    Launch(Vec<(HostId, HostSpec)>),
    /// Kill a local daemon and its ranks, then send [`HeadInput::DaemonEnded`].
    KillDaemon(HostId),
    Event(Box<Event>),
    Output(HostId, Output),
    /// Read at this offset for this process.
    ReadStdin(Asker, Proc, u64),
    StdinClosed(Proc),
    Reply(Ticket, Reply),
    Shelve(Shelving),
    /// Write this text to a file, before the job ends.
    Save(PathBuf, String),
    Errand(Errand),
    Journal(Box<JournalEntry>),
    /// Another head has the job. End, and leave the daemons alone.
    Abdicate,
    /// The last effect.
    Exit(u8),
}

impl From<LinkEffect> for HeadEffect {
    fn from(effect: LinkEffect) -> Self {
        Self::Link(effect)
    }
}

type Out = Vec<HeadEffect>;

/// A successor gets all of this through the journal, but for what is skipped.
#[derive(Serialize, Deserialize)]
pub struct Head {
    #[serde(skip)]
    succession: Option<Box<Succession>>,
    #[serde(skip)]
    job: Arc<JobSpec>,
    pid: u32,
    timing: Timing,
    now: Time,
    began: Time,
    phase: Phase,

    /// Changed only through [`Head::amend`].
    orders: Orders,
    #[serde(skip)]
    published: Arc<Orders>,
    /// The hosts that have carried out the newest orders.
    obeyed: HostSet,
    /// Reports on older orders than these are about another plan.
    plan_serial: u64,
    epoch_began: Time,
    epoch_announced: bool,
    /// The hosts whose ranks have changed since an epoch was last announced.
    new_seats: BTreeMap<String, String>,
    progress: Progress,
    /// Ranks whose failure the head has heard of.
    reported: RankSet,
    /// Failures whose blame is not settled yet, and the causes that the next restart answers.
    evidence: Vec<Evidence>,
    causes: Vec<Evidence>,
    /// The victims of a lost host, whose own event came too early to list them.
    victims: RankSet,
    supervisor: Supervisor,
    strikes: Strikes,
    survivors: Survivors,
    checkpoints: Checkpoints,
    migration: Option<Migration>,
    predictions: Predictions,
    #[serde(skip)]
    hangs: Hangs,
    /// The stop that is under way was asked for, and is no failure.
    restart_requested: bool,
    /// Until then, a restart without room waits for a host.
    hosts_awaited_until: Option<Time>,

    roster: Roster,
    /// The hosts that ever had ranks.
    used: HostSet,
    next_beat: Option<Time>,
    next_loss: Option<Time>,
    #[serde(skip)]
    children: Children,
    posts: BTreeMap<HostId, Post<ToDaemon>>,
    collectives: Collectives,
    services: Services,
    exchange: Exchange,
    venues: Venues,
    /// The reasons that have been given already.
    cold_starts: BTreeSet<String>,
    warnings: Warnings,
    stdin_replay: StdinReplay,

    #[serde(skip)]
    waiters: Vec<(Ticket, Awaited)>,
    tickets: u64,
    stale: u64,
    time_limit: Option<Time>,
    interrupted: bool,
    abandon_at: Option<Time>,
}

impl Head {
    /// `pid` is the launcher's, for listings.
    pub fn new(job: Arc<JobSpec>, pid: u32) -> Self {
        let timing = Timing { host_timeout: job.host_timeout };
        Self {
            succession: Succession::first(&job),
            pid,
            timing,
            now: Time::ZERO,
            began: Time::ZERO,
            phase: Phase::Launching,
            orders: Orders::default(),
            published: Arc::default(),
            obeyed: HostSet::new(),
            plan_serial: u64::MAX,
            epoch_began: Time::ZERO,
            epoch_announced: false,
            new_seats: BTreeMap::new(),
            progress: Progress::default(),
            reported: RankSet::new(),
            evidence: Vec::new(),
            causes: Vec::new(),
            victims: RankSet::new(),
            supervisor: Supervisor::new(job.recovery.clone()),
            strikes: Strikes::default(),
            survivors: Survivors::default(),
            checkpoints: Checkpoints::default(),
            migration: None,
            predictions: Predictions::default(),
            hangs: Hangs::default(),
            restart_requested: false,
            hosts_awaited_until: None,
            roster: Roster::new(timing),
            used: HostSet::new(),
            next_beat: None,
            next_loss: None,
            children: Children::default(),
            posts: BTreeMap::new(),
            collectives: Collectives::default(),
            services: Services::default(),
            exchange: Exchange::default(),
            venues: Venues::default(),
            cold_starts: BTreeSet::new(),
            warnings: Warnings::default(),
            stdin_replay: StdinReplay::default(),
            waiters: Vec::new(),
            tickets: 0,
            stale: 0,
            time_limit: None,
            interrupted: false,
            abandon_at: None,
            job,
        }
    }

    /// When it next has more to do than to watch over its hosts.
    pub fn next_appointment(&self) -> Option<Time> {
        let deadlines = [
            self.waiters_deadline(),
            self.checkpoints_deadline(),
            self.hangs_deadline(),
            self.time_limit,
            self.abandon_at,
            self.hosts_awaited_until.filter(|until| *until > self.now),
        ];
        deadlines.into_iter().flatten().min().map(|time| self.own_time(time))
    }

    fn epoch(&self) -> Epoch {
        self.orders.plan.as_ref().map_or(Epoch(0), |plan| plan.epoch)
    }

    fn ranks(&self) -> RankSet {
        self.orders.plan.as_ref().map(|plan| plan.ranks()).unwrap_or_default()
    }

    /// Without those that ranks have spawned.
    fn launched_ranks(&self) -> RankSet {
        self.orders.plan.as_ref().map(|plan| plan.worlds[0].ranks()).unwrap_or_default()
    }

    /// The orders, for a change that goes out at the end of this step.
    fn amend(&mut self) -> &mut Orders {
        self.orders.serial = self.published.serial + 1;
        self.obeyed = HostSet::new();
        &mut self.orders
    }

    fn publish(&mut self, out: &mut Out) {
        if self.orders.serial > self.published.serial {
            self.published = Arc::new(self.orders.clone());
            self.children.pass_orders(&self.job, &self.published, out);
        }
    }

    fn all_obeyed(&self) -> bool {
        (&self.used - &self.orders.lost).is_subset(&self.obeyed)
    }

    fn new_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    fn drop_stale(&mut self, what: &str) {
        self.stale += 1;
        tracing::debug!(dropped = self.stale, "dropped {what} of a replaced incarnation");
    }

    fn write(&mut self, host: HostId, lane: Lane, body: ToDaemon, out: &mut Out) {
        if !self.orders.lost.contains(host) {
            let mail = self.posts.entry(host).or_default().send(lane, body);
            self.children.route(self.job.tree, host, mail, out);
        }
    }

    fn acknowledge(&mut self, host: HostId, lane: Lane, count: u64, out: &mut Out) {
        if let Some(post) = self.posts.get_mut(&host) {
            self.children.route(self.job.tree, host, post.dealt_with(lane, count), out);
        }
    }

    fn start(&mut self, out: &mut Out) {
        self.began = self.now;
        self.time_limit = self.job.time_limit.map(|limit| self.now + limit);
        let message = format!("job {} ({}) started", self.job.name, self.job.id.short());
        self.tell(EventKind::JobStarted, Severity::Info, message).say(out);
        self.inherit_checkpoints(out);
        self.launch_hosts(out);
    }

    fn hear_child(&mut self, link: LinkId, message: Up, out: &mut Out) {
        if let Up::Attach { host, attempt, has_job } = message {
            if self.children.attach(link, host, attempt, has_job, out) {
                self.children.welcome(host, &self.job, &self.published, out);
                for mail in self.posts.get(&host).into_iter().flat_map(Post::unsettled) {
                    self.children.route(self.job.tree, host, mail, out);
                }
            }
            return;
        }
        let Some((host, child)) = self.children.on_link(link) else {
            return self.drop_stale("a message");
        };
        match message {
            Up::Report(report) => {
                let (hosts, pace) = (report.hosts.clone(), report.pace.clone());
                child.report = Some(Arc::new(Report { hosts, pace, ..Report::default() }));
                self.roster.admit(self.now, &report);
                self.venues.hear(&report.venues);
                if report.serial >= self.plan_serial {
                    self.progress.merge(&report.progress);
                }
                report.keeping.as_ref().inspect(|keeping| self.checkpoints.hear(keeping));
                if report.serial == self.orders.serial {
                    self.obeyed |= &report.obeyed;
                }
            }
            Up::Echo(number, hosts) => self.echo(number, &hosts, out),
            Up::Contribute(part) => {
                if self.orders.plan.as_ref().map(|plan| plan.generation())
                    == Some(part.id.generation)
                {
                    if !part.id.group.is_of_sdk() {
                        self.progress.joined |= &part.ranks;
                    }
                    self.collectives.add(host, *part, &self.children, out);
                } else {
                    self.drop_stale("a contribution");
                }
            }
            Up::Mail(host, _) if self.orders.lost.contains(host) => self.drop_stale("a letter"),
            Up::Mail(host, mail) => self.read_mail(host, mail, out),
            Up::Attach { .. } => {}
        }
    }

    fn read_mail(&mut self, host: HostId, mail: Mail<ToHead>, out: &mut Out) {
        let post = self.posts.entry(host).or_default();
        let body = match mail {
            Mail::Ack(lane, count) => return post.acknowledged(lane, count).for_each(drop),
            Mail::Inquiry(inquiry) => {
                let answers = post.answer(inquiry).into_iter();
                return answers
                    .for_each(|mail| self.children.route(self.job.tree, host, mail, out));
            }
            Mail::Letter(letter) => match post.receive(letter) {
                Ok(body) => body,
                Err(ack) => return self.children.route(self.job.tree, host, ack, out),
            },
        };
        if !matches!(body, ToHead::Output(_)) {
            self.acknowledge(host, Lane::Control, 1, out);
        }
        match body {
            ToHead::Output(output) => {
                if self.job.sensors.hang.is_some() && self.is_current(output.proc) {
                    self.hangs.note_progress(self.now);
                }
                out.push(HeadEffect::Output(host, output))
            }
            ToHead::Sensed(finding) => self.sensed(host, finding, out),
            ToHead::Standby(news) => self.hear_of_standbys(host, news, out),
            ToHead::Warning(kind, text) => self.warn_once(kind, host, text, out),
            ToHead::Failed(failure) => self.rank_failed(host, failure, out),
            ToHead::Unkillable { proc, pid } => self.retire(host, proc, pid, out),
            ToHead::Question(ticket, proc, question) => {
                self.question((host, ticket), proc, question, out);
            }
            ToHead::Doomed(prediction) => self.predict(host, prediction, out),
            ToHead::Fetched(ticket, answer) => self.fetched(ticket, answer, out),
            ToHead::Files(epoch, report) => self.handle_file_report(host, epoch, report, out),
            ToHead::Census(ticket, census) => self.counted(host, ticket, census),
            ToHead::DaemonEnded(child, end) => self.daemon_ended(child, end, out),
        }
    }

    fn retire(&mut self, host: HostId, proc: Proc, pid: u32, out: &mut Out) {
        self.roster[host].standing = Standing::Retired;
        let name = self.roster.name(host);
        let message = format!(
            "rank {} on {name} (process {pid}) cannot be killed; the host will not be used again",
            proc.rank
        );
        let event = self.tell(EventKind::RankUnkillable, Severity::Error, message);
        event.rank(proc.rank).host(name).say(out);
    }

    fn step(&mut self, now: Time, out: &mut Out, work: impl FnOnce(&mut Self, &mut Out)) {
        self.now = self.job_time(now);
        let (start, is_successor) = (out.len(), self.take_over(out));
        if !matches!(self.phase, Phase::Done(_)) {
            self.discount_own_absence();
            if !is_successor {
                work(self, out);
            }
            self.end_step(out);
        }
        self.write_ahead(start, out);
    }

    /// Orders go out before any answer that depends on them.
    fn end_step(&mut self, out: &mut Out) {
        self.advance(out);
        if matches!(self.phase, Phase::Done(_)) {
            return;
        }
        self.publish(out);
        if !self.collectives.is_idle() {
            let gone = &self.orders.dead | &(&self.progress.finished & &self.progress.joined);
            self.collectives.complete_without([&gone, &self.gone()], &self.children, out);
        }
        self.serve_waiting_ranks(out);
        self.serve_exchange(out);
        self.answer_waiters(out);
    }

    fn take_in(&mut self, input: HeadInput, out: &mut Out) {
        match input {
            HeadInput::Start => self.start(out),
            HeadInput::Journalled { .. } => {}
            HeadInput::Link(LinkInput::FromChild(link, message)) => {
                self.hear_child(link, message, out)
            }
            HeadInput::Link(LinkInput::Closed(link)) => _ = self.children.closed(link),
            HeadInput::Link(_) => {}
            HeadInput::DaemonEnded(host, end) => self.daemon_ended(host, end, out),
            HeadInput::LaunchProgress => self.roster.extend_launch(self.now),
            HeadInput::Command(ticket, command) => self.command(ticket, command, out),
            HeadInput::Interrupt(signal) => self.interrupt(signal),
            HeadInput::OutputStalled => self.abandon_output(),
            HeadInput::Forward(signal) => self.signal(signal, self.ranks()),
            HeadInput::Pause(ticket) => {
                self.amend().paused = true;
                self.waiters.push((ticket, Awaited::Obedience));
            }
            HeadInput::Resume if self.orders.paused => self.amend().paused = false,
            HeadInput::Resume => {}
            HeadInput::Quit { exit, reason } => {
                let hides_a_loss = matches!(self.phase, Phase::Draining(Ending { exit: 0, .. }));
                self.end_job(Ending { exit, reason }, hides_a_loss);
            }
            HeadInput::OutputWritten(host, count) => self.acknowledge(host, Lane::Bulk, count, out),
            HeadInput::Predict(name, prediction) => {
                _ = self.living_host(&name).map(|host| self.predict(host, prediction, out));
            }
            HeadInput::Published(seq, outcome) => self.published(seq, outcome, out),
            HeadInput::Errand(outcome) => self.errand_done(outcome, out),
            HeadInput::StdinRead(asker, answer) => self.stdin_read(asker, answer, out),
            HeadInput::Inject(name, fault) => {
                let named = self.roster.iter().filter(|(_, host)| host.spec.name == name);
                if let Some((host, _)) = named.last() {
                    self.write(host, Lane::Control, ToDaemon::Inject(fault), out);
                }
            }
        }
    }

    fn meet_deadlines(&mut self, out: &mut Out) {
        let now = self.now;
        self.watch(out);
        if let Some(limit) = self.time_limit.take_if(|limit| *limit <= now) {
            self.end_at_time_limit(limit - self.began);
        }
        if self.abandon_at.take_if(|at| *at <= now).is_some() {
            self.dismiss(true, out);
        }
    }
}

impl Machine for Head {
    type Input = HeadInput;
    type Effect = HeadEffect;

    fn handle(&mut self, now: Time, input: HeadInput, out: &mut Out) {
        if let HeadInput::Journalled { is_current } = input {
            self.journalled(is_current, out);
        }
        self.step(now, out, |head, out| head.take_in(input, out));
    }

    fn wake(&mut self, now: Time, out: &mut Out) {
        self.step(now, out, Self::meet_deadlines);
    }

    fn deadline(&self) -> Option<Time> {
        let deadlines =
            [self.watch_deadline().map(|time| self.own_time(time)), self.next_appointment()];
        deadlines.into_iter().flatten().min().filter(|_| !matches!(self.phase, Phase::Done(_)))
    }
}
