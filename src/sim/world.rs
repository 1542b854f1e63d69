//! The main loop: takes what is due next, and hands it to a state machine or a model.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io::Write;
use std::ops::Range;
use std::time::Duration;

use stanchion_actors::timing::Timing;
use stanchion_actors::{
    Daemon, DaemonEffect, DaemonInput, Deliver, Head, Machine, RankEffect, RankMachine,
};
use stanchion_protocol::{Event, HostId, JobSpec, Journalling, Term, Time, exit};

use super::agenda::Agenda;
use super::daemons::{DaemonProcess, Login};
use super::doze::Doze;
use super::driver::{Driven, Stage};
use super::faults::Repair;
use super::head::Heads;
use super::hosts::Hosts;
use super::lull::Lull;
use super::network::{NetDue, Network};
use super::process::{Pid, ProcessDue, Processes};
use super::restart_files::{FileTask, RestartFiles, SharedFiles};
use super::rules::Rules;
use super::state_dir::{Duty, Errand, StateDir};
use super::storage::Storage;
use super::trace::TracedEffect;
use super::vault::Chore;
use super::{Outcome, Simulation};
use crate::scenario::{Scenario, Script};

const IN_STEP_BEYOND: u32 = 4096;

/// Mail for a state machine, or work for its driver.
pub enum Call {
    Head(Term, Box<Deliver<Head>>),
    Daemon(HostId, Deliver<Daemon>),
    Rank(Pid, Deliver<RankMachine>),
    Chore(HostId, Chore),
    Shelving(Term),
    Duty(Term, Duty),
    Errand(HostId, Box<Errand>),
}

/// Something that a model has to do later.
pub enum Due {
    Net(NetDue),
    Login(Box<Login>),
    Processes(Range<Pid>, ProcessDue),
    Drained(HostId),
    Script,
    Repair(Repair),
    Chore(HostId, Box<Chore>),
    Files(Box<FileTask>),
    Call(Box<Call>),
}

/// The timers that never stop. They are kept apart, so that the agenda shows when a lull ends.
#[derive(Clone, Copy)]
pub enum Alarm {
    Head(Term),
    Daemon(HostId),
    Guardian(HostId),
}

pub struct World<'a> {
    pub scenario: &'a Scenario,
    pub timing: Timing,
    pub stage: Stage,
    pub rng: fastrand::Rng,
    /// In a large job, links have no jitter and the ranks of a host take equally long. Neighbours
    /// then take their steps together, while what they share is still in the cache.
    pub keeps_in_step: bool,
    pub now: Time,
    /// Mail within a process, which takes no time.
    pub calls: VecDeque<Call>,
    pub agenda: Agenda<Due>,
    pub alarms: Agenda<Alarm>,
    /// The latest time at which a fault, a repair or a process is known to do something.
    pub horizon: Time,
    longest_wait: Duration,

    pub hosts: Hosts,
    pub heads: Heads,
    pub daemons: Vec<Option<DaemonProcess>>,
    pub processes: Processes,
    pub network: Network,
    pub storage: Storage,
    pub state_dir: StateDir,
    pub restart_files: RestartFiles,
    pub script: Script,
    pub lull: Lull,
    pub doze: Doze,
    pub rules: Rules,

    pub daemon_effects: Vec<DaemonEffect>,
    pub rank_effects: Vec<RankEffect>,
    pub tracer: Tracer<'a>,
    pub watch: Option<&'a dyn Fn(&Event)>,
    pub outcome: Outcome,
}

pub struct Tracer<'a> {
    sink: Option<&'a mut dyn Write>,
    steps: u64,
}

impl Tracer<'_> {
    /// Gives `mail` to a machine whose clock reads `reading`, and returns its next deadline.
    pub fn step<M: Machine<Input: Debug, Effect: TracedEffect>>(
        &mut self,
        (now, reading): (Time, Time),
        name: std::fmt::Arguments,
        machine: &mut Driven<M>,
        mail: Deliver<M>,
        out: &mut Vec<M::Effect>,
    ) -> Option<Time> {
        self.steps += 1;
        let Some(sink) = &mut self.sink else { return machine.step(reading, mail, out) };
        let lead = format!("{:.6} {name}", (now - Time::ZERO).as_secs_f64());
        let mut text = match &mail {
            Deliver::Input(input) => format!("{lead} <- {input:?}\n"),
            Deliver::Wake => format!("{lead} wakes\n"),
        };
        let deadline = machine.step(reading, mail, out);
        text.extend(out.iter().map(|effect| format!("{lead} -> {}\n", effect.format_for_trace())));
        if sink.write_all(text.as_bytes()).is_err() {
            self.sink = None;
        }
        deadline
    }
}

fn longest_wait(job: &JobSpec, timing: Timing) -> Duration {
    let waits = timing.launch_limit() * 8 + (job.grace + job.checkpoints.timeout) * 2;
    let hang = job.sensors.hang.as_ref();
    let waits = waits + hang.map_or(Duration::ZERO, |hang| hang.startup + hang.timeout * 2);
    waits + Duration::from_secs(300)
}

impl<'a> World<'a> {
    pub fn new(simulation: Simulation<'a>, files: SharedFiles) -> Self {
        let Simulation { scenario, seed, driver, every_message, trace, watch } = simulation;
        let (mut rng, stage) = (fastrand::Rng::with_seed(seed), Stage::new(driver));
        let hosts = Hosts::new(scenario, &mut rng);
        let job = &scenario.job;
        let timing = Timing { host_timeout: job.host_timeout };
        let keeps_in_step = job.size() > IN_STEP_BEYOND;
        let may_skip = !every_message && job.sensors.hang.is_none();
        // A successor's heartbeats come at another pace.
        let may_doze = may_skip && keeps_in_step && job.journalling == Journalling::Off;
        Self {
            scenario,
            timing,
            keeps_in_step,
            now: Time::ZERO,
            calls: VecDeque::new(),
            agenda: Agenda::default(),
            alarms: Agenda::default(),
            horizon: Time::ZERO,
            longest_wait: longest_wait(job, timing),
            heads: Heads::new(scenario, &mut rng),
            daemons: Vec::new(),
            processes: Processes::default(),
            network: Network::default(),
            storage: Storage::default(),
            state_dir: StateDir::default(),
            restart_files: RestartFiles::new(files),
            script: Script::new(&scenario.drill.faults, &scenario.job, rng.u64(..)),
            lull: Lull::new(may_skip, timing.beat()),
            doze: Doze::new(may_doze, job.tree, timing.beat()),
            rules: Rules::new(scenario),
            daemon_effects: Vec::new(),
            rank_effects: Vec::new(),
            tracer: Tracer { sink: trace, steps: 0 },
            outcome: Outcome::default(),
            watch,
            hosts,
            stage,
            rng,
        }
    }

    /// Also returns the restart files that the job leaves.
    pub fn run(mut self) -> (Outcome, SharedFiles) {
        self.start_head_process(Term::FIRST, self.hosts.head, None);
        self.begin_reign(Term::FIRST, Head::new(self.heads.job.clone(), 1));
        if let Some(limit) = self.scenario.job.time_limit {
            self.horizon = Time::ZERO + limit;
        }
        self.plan_next_fault();
        while self.rules.hold() && !self.is_deserted() && self.take_next() {}
        if self.is_deserted() && self.outcome.exit.is_none() {
            self.rules.deserted();
            self.end_job(exit::LOST);
        }
        let daemons = self.daemons.iter().flatten().map(|daemon| daemon.place);
        let left = daemons.chain(self.heads.living.values().map(|head| head.place)).next();
        self.rules.run_ended(self.outcome.exit.is_some(), left.map(|place| self.hosts.name(place)));
        let mut outcome = self.outcome;
        outcome.violation = self.rules.verdict();
        outcome.unused = self.script.unused();
        outcome.counts.steps = self.tracer.steps;
        (outcome, self.restart_files.shared)
    }

    /// By then every timeout has run its course, so a job that has not ended never will.
    pub fn hangs_at(&self) -> Time {
        self.horizon + self.longest_wait
    }

    fn take_next(&mut self) -> bool {
        if let Some(call) = self.calls.pop_front() {
            match call {
                Call::Head(term, mail) => self.call_head(term, *mail),
                Call::Daemon(host, mail) => self.call_daemon(host, mail),
                Call::Rank(pid, mail) => self.call_rank(pid, mail),
                Call::Chore(host, chore) => self.do_chore(host, chore),
                Call::Shelving(term) => self.finish_shelving(term),
                Call::Duty(term, duty) => self.do_duty(term, duty),
                Call::Errand(host, errand) => self.run_errand(host, *errand),
            }
            return true;
        }
        self.schedule_processes();
        let (due, alarm) = (self.agenda.next_time(), self.alarms.next_time());
        match due.into_iter().chain(alarm).min() {
            Some(time) if time <= self.hangs_at() => self.now = time,
            _ => return false,
        }
        if due == Some(self.now) {
            match self.agenda.pop().expect("it has a next time") {
                Due::Net(due) => self.network_due(due),
                Due::Login(login) => self.log_in(*login),
                Due::Processes(pids, due) => pids.for_each(|pid| self.process_due(pid, due)),
                Due::Drained(host) => self.tell_daemon(host, DaemonInput::Drained),
                Due::Script => self.strike(),
                Due::Repair(repair) => self.repair(repair),
                Due::Chore(host, chore) => self.do_chore(host, *chore),
                Due::Files(task) => self.finish_file_task(*task),
                Due::Call(call) => self.calls.push_back(*call),
            }
        } else {
            match self.alarms.pop().expect("it has a next time") {
                Alarm::Head(term) => self.head_alarm(term),
                Alarm::Daemon(host) => self.daemon_alarm(host),
                Alarm::Guardian(host) => self.guardian_alarm(host),
            }
        }
        true
    }

    /// Schedules something that gives the job a reason not to have ended yet.
    pub fn expect(&mut self, delay: Duration, due: Due) {
        let time = self.now + delay;
        if self.outcome.exit.is_none() {
            self.horizon = self.horizon.max(time);
        }
        self.agenda.push(time, due);
    }

    /// Between `least` and twice that.
    pub fn about(&mut self, least: Duration) -> Duration {
        least + self.up_to(least)
    }

    pub fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(..=most.as_nanos() as u64))
    }
}
