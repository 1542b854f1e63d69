//! Daemon processes: the logins that start them, their guardians, and their ends.

use std::sync::Arc;
use std::time::Duration;

use litemap::LiteMap;
use stanchion_actors::{
    Daemon, DaemonConfig, DaemonEffect, DaemonInput, Deliver, HeadInput, LinkInput,
};
use stanchion_protocol::{
    DaemonEnd, Down, HostId, HostSpec, Plan, Proc, Reach, Signal, Term, Time, Up,
};

use super::clock::Timer;
use super::driver::Driven;
use super::hosts::Place;
use super::network::Node;
use super::process::Pid;
use super::state_dir::Heir;
use super::vault::Vault;
use super::world::{Alarm, Call, Due, World};

/// How long ssh takes to find that a host cannot be reached.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(500);

pub struct DaemonProcess {
    daemon: Driven<Daemon>,
    pub place: Place,
    launched_by: Node,
    timer: Timer,
    /// The guardian's.
    lease: Timer,
    /// How many times it has been stopped while its ranks and its guardian run on.
    pub stopped: u32,
    /// Mail for it and its ranks that came while it was stopped.
    pub held: Vec<Call>,
    pub plan: Option<Arc<Plan>>,
    pub ranks: LiteMap<Proc, Pid>,
    pub vault: Vault,
    pub heir: Heir,
}

pub struct Login {
    by: Node,
    host: HostId,
    place: Place,
    step: LoginStep,
}

enum LoginStep {
    Start { reach: Reach, gives_up: Time },
    End(DaemonEnd),
}

fn is_routine(mail: &Deliver<Daemon>) -> bool {
    matches!(
        mail,
        Deliver::Input(DaemonInput::Link(
            LinkInput::FromParent(_, Down::Heartbeat(_)) | LinkInput::FromChild(_, Up::Echo(..))
        ))
    )
}

impl World<'_> {
    pub fn daemon(&self, host: HostId) -> Option<&DaemonProcess> {
        self.daemons.get(host.index())?.as_ref()
    }

    pub fn daemon_mut(&mut self, host: HostId) -> Option<&mut DaemonProcess> {
        self.daemons.get_mut(host.index())?.as_mut()
    }

    pub fn daemons_at(&self, place: Place) -> Vec<HostId> {
        let ever = self.hosts[place].daemons.iter().copied();
        ever.filter(|host| self.daemon(*host).is_some()).collect()
    }

    /// Where the process runs, if it does.
    pub fn place_of(&self, peer: Node) -> Option<Place> {
        match peer {
            Node::Head(term) => self.heads.living.get(&term).map(|head| head.place),
            Node::Daemon(host) => self.daemon(host).map(|daemon| daemon.place),
        }
    }

    pub fn is_stopped(&self, peer: Node) -> bool {
        let process = match peer {
            Node::Head(term) => self.heads.living.get(&term).map(|head| (head.stopped, head.place)),
            Node::Daemon(host) => self.daemon(host).map(|daemon| (daemon.stopped, daemon.place)),
        };
        process.is_some_and(|(stopped, place)| stopped > 0 || self.hosts[place].frozen > 0)
    }

    pub fn tell_daemon(&mut self, host: HostId, input: DaemonInput) {
        self.calls.push_back(Call::Daemon(host, Deliver::Input(input)));
    }

    pub fn launch(&mut self, by: Node, hosts: Vec<(HostId, HostSpec)>) {
        for (host, spec) in hosts {
            let place = self.hosts.named(&spec.name);
            let takes = match spec.reach {
                Reach::Embedded => Duration::ZERO,
                Reach::Local => self.about(Duration::from_millis(2)),
                Reach::Remote => self.about(self.scenario.cluster.login),
            };
            if self.daemons.len() <= host.index() {
                self.daemons.resize_with(host.index() + 1, || None);
            }
            self.heads.outstanding += 1;
            self.doze.add(host);
            self.network.locate(host, place);
            let gives_up = self.now + takes + LOGIN_TIMEOUT;
            let step = LoginStep::Start { reach: spec.reach, gives_up };
            self.expect(takes, Due::Login(Box::new(Login { by, host, place, step })));
        }
    }

    pub fn log_in(&mut self, login: Login) {
        self.stir();
        let Login { by, host, place, .. } = login;
        let from = self.place_of(by);
        let is_open = from
            .is_some_and(|from| self.reaches(from, place) && self.reaches(place, from))
            && self.hosts[place].frozen == 0;
        match login.step {
            LoginStep::Start { reach, .. } if is_open => self.boot(by, host, place, reach),
            LoginStep::Start { gives_up, .. } if from.is_none() || gives_up <= self.now => {
                self.heads.outstanding -= 1;
                self.tell_launcher(by, host, DaemonEnd::LoginEnded("no route to host".into()));
            }
            LoginStep::End(end) if is_open => self.tell_launcher(by, host, end),
            // Word that cannot get through is lost with its connection.
            LoginStep::End(_) => {}
            LoginStep::Start { .. } => {
                self.agenda.push(self.now + RETRY, Due::Login(Box::new(login)))
            }
        }
    }

    fn boot(&mut self, launched_by: Node, host: HostId, place: Place, reach: Reach) {
        let job = &self.scenario.job;
        let term = match launched_by {
            Node::Head(term) => term,
            Node::Daemon(parent) => self.daemon(parent).expect("it logs in").heir.launched_in,
        };
        let config = DaemonConfig {
            host,
            tree: job.tree,
            host_timeout: job.host_timeout,
            reach,
            cores: self.scenario.cluster.slots,
            accelerated: false,
            pid: host.0,
            term: self.has_failover().then_some(term),
        };
        self.daemons[host.index()] = Some(DaemonProcess {
            daemon: self.stage.start(Daemon::new(config)),
            place,
            launched_by,
            timer: Timer::default(),
            lease: Timer::default(),
            stopped: 0,
            held: Vec::new(),
            plan: None,
            ranks: LiteMap::new(),
            vault: Vault::default(),
            heir: Heir::new(term),
        });
        self.hosts[place].daemons.push(host);
        self.rules.daemon_started(host, place);
        self.tell_daemon(host, DaemonInput::Boot);
    }

    fn tell_launcher(&mut self, launcher: Node, of: HostId, end: DaemonEnd) {
        match launcher {
            Node::Head(term) => self.tell_head(term, HeadInput::DaemonEnded(of, end)),
            Node::Daemon(host) => self.tell_daemon(host, DaemonInput::DaemonEnded(of, end)),
        }
    }

    pub fn call_daemon(&mut self, host: HostId, mail: Deliver<Daemon>) {
        if !is_routine(&mail) {
            self.doze.stir(host, self.now);
        }
        let is_stopped = self.is_stopped(Node::Daemon(host));
        let own_time = Time(self.now.0 - self.skipped(host));
        let Some(Some(process)) = self.daemons.get_mut(host.index()) else { return };
        if is_stopped {
            return process.held.push(Call::Daemon(host, mail));
        }
        let mut effects = std::mem::take(&mut self.daemon_effects);
        let times = (self.now, self.hosts[process.place].clock.read(own_time));
        let name = format_args!("daemon {host}");
        let deadline = self.tracer.step(times, name, &mut process.daemon, mail, &mut effects);
        if process.timer.set(deadline) {
            self.arm(host, Alarm::Daemon(host));
        }
        for effect in effects.drain(..) {
            self.daemon_effect(host, effect);
        }
        self.daemon_effects = effects;
    }

    fn daemon_effect(&mut self, host: HostId, effect: DaemonEffect) {
        let Some(process) = self.daemon_mut(host) else { return };
        match effect {
            DaemonEffect::Link(effect) => self.link_effect(Node::Daemon(host), effect),
            DaemonEffect::Job(_) => self.rules.daemon_got_job(host),
            DaemonEffect::Plan(plan) => {
                let generation = plan.generation();
                if process.plan.replace(plan).is_some_and(|old| old.generation() < generation) {
                    self.rules.told_of_restart(host);
                }
            }
            DaemonEffect::Launch(hosts) => self.launch(Node::Daemon(host), hosts),
            DaemonEffect::StartRank(proc) => self.start_rank(host, proc),
            DaemonEffect::ToRank(proc, input) => {
                if let Some(&pid) = process.ranks.get(&proc) {
                    self.tell_rank(pid, input);
                }
            }
            DaemonEffect::Answer(ticket, answer) => self.answer(ticket, answer),
            DaemonEffect::Fetch(ticket, proc) => self.serve_fetch(host, ticket, proc),
            DaemonEffect::Losses(_) => {}
            DaemonEffect::Sensor(effect) => self.sense(host, effect),
            DaemonEffect::PeersFailed(ranks) => {
                let generation = process.plan.as_ref().map(|plan| plan.generation());
                self.rules.told_of_deaths(host, generation, &ranks);
                self.report_missing_ulfm(host);
            }
            DaemonEffect::Lease(until) => {
                if process.lease.set(Some(until)) {
                    self.arm(host, Alarm::Guardian(host));
                }
            }
            DaemonEffect::Drain => self.expect(Duration::from_micros(100), Due::Drained(host)),
            DaemonEffect::Exit(reason) => {
                // At the job's end it lets its own head finish.
                for head in self.heads.living.values_mut().filter(|_| reason.is_none()) {
                    head.parent.take_if(|parent| *parent == host);
                }
                self.end_daemon(host, Some(reason.unwrap_or_else(|| "its daemon left".into())));
            }
            DaemonEffect::Keeper(effect) => self.keeper_effect(host, effect),
            DaemonEffect::Files(effect) => self.execute_file_effect(host, effect),
            DaemonEffect::Lessons(_) => {}
            DaemonEffect::Succession(effect) => self.succession_effect(host, effect),
            // Faults strike the model itself, and a terminal here takes all output at once.
            DaemonEffect::Inject(_) | DaemonEffect::Credit(_) => {}
        }
    }

    /// The alarm's timer, and the moment at which it is due.
    fn timer(&mut self, host: HostId, alarm: Alarm) -> Option<(&mut Timer, Option<Time>)> {
        let skipped = self.skipped(host);
        let process = self.daemons[host.index()].as_mut()?;
        let timer = match alarm {
            Alarm::Guardian(_) => &mut process.lease,
            _ => &mut process.timer,
        };
        let clock = self.hosts[process.place].clock;
        let due = timer
            .deadline
            .map(|deadline| Time(clock.moment_of(deadline).0.saturating_add(skipped)));
        Some((timer, due))
    }

    fn arm(&mut self, host: HostId, alarm: Alarm) {
        let now = self.now;
        if let Some((timer, Some(due))) = self.timer(host, alarm)
            && timer.needs_entry(due.max(now))
        {
            self.alarms.push(due.max(now), alarm);
        }
    }

    fn rings(&mut self, host: HostId, alarm: Alarm) -> bool {
        let now = self.now;
        let Some((timer, due)) = self.timer(host, alarm) else { return false };
        let counts = timer.take_entry(now);
        let rings = counts && due.is_some_and(|due| due <= now);
        if counts && !rings {
            self.arm(host, alarm);
        }
        rings
    }

    pub fn daemon_alarm(&mut self, host: HostId) {
        if self.rings(host, Alarm::Daemon(host)) && !self.is_stopped(Node::Daemon(host)) {
            self.call_daemon(host, Deliver::Wake);
        }
    }

    pub fn guardian_alarm(&mut self, host: HostId) {
        if self.rings(host, Alarm::Guardian(host)) {
            self.enforce_lease(host);
        }
    }

    /// A frozen host's guardian is frozen too, and acts first of all when it thaws.
    pub fn enforce_lease(&mut self, host: HostId) {
        let now = self.now;
        let is_frozen = self.daemon(host).is_none_or(|daemon| self.hosts[daemon.place].frozen > 0);
        if let Some((_, Some(due))) = self.timer(host, Alarm::Guardian(host))
            && due <= now
            && !is_frozen
        {
            for pid in self.pids_of(host) {
                self.kill_by_guardian(pid);
            }
        }
    }

    pub fn pids_of(&self, host: HostId) -> Vec<Pid> {
        self.daemon(host).iter().flat_map(|daemon| daemon.ranks.values().copied()).collect()
    }

    /// A process that continues may see its timers or its sockets first.
    pub fn continue_daemon(&mut self, host: HostId) {
        let timers_first = self.rng.bool();
        let Some(process) = self.daemon_mut(host) else { return };
        let mut calls = std::mem::take(&mut process.held);
        calls.insert(if timers_first { 0 } else { calls.len() }, Call::Daemon(host, Deliver::Wake));
        self.calls.extend(calls);
    }

    /// Its ranks go with it. With a `reason` its host lives on, closes its links, and says why.
    pub fn end_daemon(&mut self, host: HostId, reason: Option<String>) {
        self.stir();
        self.doze.stir(host, self.now);
        for pid in self.pids_of(host) {
            self.vanish(pid);
        }
        self.drop_links(Node::Daemon(host), reason.is_some());
        let own = self.heads.living.iter().filter(|(_, head)| head.parent == Some(host));
        for term in own.map(|(term, _)| *term).collect::<Vec<_>>() {
            self.end_head(term, reason.is_some());
        }
        let Some(process) = self.daemons.get_mut(host.index()).and_then(Option::take) else {
            return;
        };
        self.heads.outstanding -= 1;
        self.rules.daemon_ended(host);
        if let Some(reason) = reason {
            let (by, place) = (process.launched_by, process.place);
            let login = Login { by, host, place, step: LoginStep::End(DaemonEnd::Gone(reason)) };
            let takes = self.about(Duration::from_millis(1));
            self.expect(takes, Due::Login(Box::new(login)));
        }
    }

    /// Then the job's only daemon is part of the head's process.
    pub fn has_embedded_daemon(&self) -> bool {
        self.scenario.job.hosts[0].reach == Reach::Embedded
    }

    pub fn kill_local_daemon(&mut self, term: Term, host: HostId) {
        let reason = format!("its daemon was killed by {}", Signal::KILL);
        self.end_daemon(host, Some(reason.clone()));
        self.tell_launcher(Node::Head(term), host, DaemonEnd::Gone(reason));
    }
}
