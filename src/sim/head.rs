//! The processes in which heads run: the launcher's, and those that daemons start in its stead.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use stanchion_actors::head::Shelving;
use stanchion_actors::{Deliver, Head, HeadEffect, HeadInput};
use stanchion_protocol::{
    Answer, Event, EventKind, HostId, JobId, JobSpec, Journalling, Term, Time, Told, exit,
};

use super::clock::Timer;
use super::driver::Driven;
use super::faults::Repair;
use super::hosts::Place;
use super::network::Node;
use super::state_dir::Duty;
use super::world::{Alarm, Call, Due, World};
use crate::scenario::Scenario;

pub struct Heads {
    pub job: Arc<JobSpec>,
    pub living: BTreeMap<Term, HeadProcess>,
    /// Where each has run.
    pub places: BTreeMap<Term, Place>,
    /// The newest that has begun, which operators talk to.
    pub current: Term,
    pub tickets: u64,
    /// Daemons that run, and logins that are under way.
    pub outstanding: u32,
}

pub struct HeadProcess {
    /// `None` until it has read the journal, and after its last effect.
    machine: Option<Driven<Head>>,
    pub place: Place,
    /// The daemon that started it, and that it dies with.
    pub parent: Option<HostId>,
    /// How far its clock is ahead.
    lead: Duration,
    timer: Timer,
    pub stopped: u32,
    /// What came while it was stopped.
    pub held: Vec<Call>,
    /// Its work on the checkpoint directory, of which the first is under way.
    pub shelving: VecDeque<Shelving>,
    /// The journal's record of which its state is the sequel.
    pub record: Option<usize>,
}

impl Heads {
    pub fn new(scenario: &Scenario, rng: &mut fastrand::Rng) -> Self {
        let id = JobId(uuid::Builder::from_random_bytes(rng.u128(..).to_le_bytes()).into_uuid());
        Self {
            job: Arc::new(JobSpec { id, ..scenario.job.clone() }),
            living: BTreeMap::new(),
            places: BTreeMap::new(),
            current: Term::FIRST,
            tickets: 0,
            outstanding: 0,
        }
    }

    pub fn at(&self, place: Place) -> Vec<Term> {
        self.living.iter().filter(|(_, head)| head.place == place).map(|(term, _)| *term).collect()
    }

    pub fn is_listening(&self, term: Term) -> bool {
        self.living.get(&term).is_some_and(|head| head.machine.is_some())
    }

    pub fn next_appointment(&self) -> Option<Time> {
        let head = self.living.get(&self.current)?;
        Some(head.moment_of(head.machine.as_ref()?.peek(Head::next_appointment)?))
    }
}

impl HeadProcess {
    fn moment_of(&self, reading: Time) -> Time {
        Time(reading.0.saturating_sub(self.lead.as_nanos() as u64))
    }
}

impl World<'_> {
    pub fn has_failover(&self) -> bool {
        self.scenario.job.journalling == Journalling::Failover
    }

    pub fn start_head_process(&mut self, term: Term, place: Place, parent: Option<HostId>) {
        let lead = parent.map_or(Duration::ZERO, |_| self.up_to(Duration::from_secs(10_000)));
        let (timer, held, shelving) = Default::default();
        let (machine, stopped, record) = (None, 0, None);
        let head =
            HeadProcess { machine, place, parent, lead, timer, stopped, held, shelving, record };
        self.heads.living.insert(term, head);
        self.heads.places.insert(term, place);
    }

    pub fn begin_reign(&mut self, term: Term, machine: Head) {
        let Some(head) = self.heads.living.get_mut(&term) else { return };
        head.machine = Some(self.stage.start(machine));
        if term > self.heads.current {
            self.heads.current = term;
            self.hosts.move_head(head.place);
        }
        self.tell_head(term, HeadInput::Start);
    }

    pub fn tell_head(&mut self, term: Term, input: HeadInput) {
        self.calls.push_back(Call::Head(term, Box::new(Deliver::Input(input))));
    }

    pub fn call_head(&mut self, term: Term, mail: Deliver<Head>) {
        let is_stopped = self.is_stopped(Node::Head(term));
        let Some(head) = self.heads.living.get_mut(&term) else { return };
        if is_stopped {
            return head.held.push(Call::Head(term, Box::new(mail)));
        }
        let Some(machine) = &mut head.machine else { return };
        // One that has ended the job, and only waits for its journal, has no more deadlines.
        let is_done =
            self.scenario.job.journalling != Journalling::Off && head.timer.deadline.is_none();
        if let Deliver::Input(HeadInput::Command(ticket, _) | HeadInput::Pause(ticket)) = &mail
            && !is_done
        {
            self.rules.asked(term, *ticket);
        }
        let (mut effects, times) = (Vec::new(), (self.now, self.now + head.lead));
        let name = format_args!("head {term}");
        let deadline = self.tracer.step(times, name, machine, mail, &mut effects);
        head.timer.deadline = deadline.map(|deadline| head.moment_of(deadline));
        self.arm_head(term, self.now);
        for effect in effects {
            self.head_effect(term, effect);
        }
        self.echo_for_dozers();
    }

    fn arm_head(&mut self, term: Term, earliest: Time) {
        if let Some(HeadProcess { timer, .. }) = self.heads.living.get_mut(&term)
            && let Some(due) = timer.deadline.map(|deadline| deadline.max(earliest))
            && timer.needs_entry(due)
        {
            self.alarms.push(due, Alarm::Head(term));
        }
    }

    pub fn head_alarm(&mut self, term: Term) {
        let is_stopped = self.is_stopped(Node::Head(term));
        let Some(HeadProcess { timer, .. }) = self.heads.living.get_mut(&term) else { return };
        if !timer.take_entry(self.now) || is_stopped {
            return;
        }
        match timer.deadline {
            Some(deadline) if deadline <= self.now => match self.skip_lull() {
                Some(end) => self.arm_head(term, end),
                None => self.call_head(term, Deliver::Wake),
            },
            _ => self.arm_head(term, self.now),
        }
    }

    /// A process that continues may see its timers or its sockets first.
    pub fn continue_head(&mut self, term: Term) {
        let Some(head) = self.heads.living.get_mut(&term) else { return };
        let mut calls = std::mem::take(&mut head.held);
        let at = if self.rng.bool() { 0 } else { calls.len() };
        calls.insert(at, Call::Head(term, Box::new(Deliver::Wake)));
        self.calls.extend(calls);
    }

    fn head_effect(&mut self, term: Term, effect: HeadEffect) {
        let has_journal = self.scenario.job.journalling != Journalling::Off;
        match effect {
            HeadEffect::Link(effect) => self.link_effect(Node::Head(term), effect),
            HeadEffect::Launch(hosts) => self.launch(Node::Head(term), hosts),
            HeadEffect::KillDaemon(host) => self.kill_local_daemon(term, host),
            HeadEffect::Event(_) if has_journal => self.rules.released(term),
            HeadEffect::Event(event) => self.tell_user(Told::Event(event)),
            HeadEffect::Output(host, output) => {
                if has_journal {
                    self.rules.released(term);
                } else {
                    self.tell_user(Told::Output(output));
                }
                self.tell_head(term, HeadInput::OutputWritten(host, 1));
            }
            HeadEffect::ReadStdin(asker, ..) => {
                let end = Answer::Value(Default::default());
                self.tell_head(term, HeadInput::StdinRead(asker, end));
            }
            HeadEffect::StdinClosed(_) | HeadEffect::Save(..) => {}
            HeadEffect::Errand(errand) => self.start_errand(term, errand),
            HeadEffect::Shelve(shelving) => self.shelve(term, shelving),
            HeadEffect::Reply(ticket, _) => self.rules.replied(ticket),
            HeadEffect::Journal(entry) => self.plan_duty(term, Duty::Record(entry)),
            HeadEffect::Abdicate => self.end_head(term, true),
            HeadEffect::Exit(status) => {
                if self.outcome.exit.is_none() {
                    self.rules.head_exited(term, status);
                    self.end_job(status);
                }
                if has_journal {
                    self.drop_links(Node::Head(term), true);
                    self.heads.living.entry(term).and_modify(|head| head.machine = None);
                    self.plan_duty(term, Duty::Finish);
                } else {
                    self.end_head(term, true);
                }
            }
        }
    }

    pub fn tell_user(&mut self, told: Told) {
        match told {
            Told::Output(output) => self.rules.output_arrived(&output),
            Told::Event(event) => self.publish(*event),
        }
    }

    fn publish(&mut self, event: Event) {
        self.stir();
        let place = event.host.as_ref().map(|name| self.hosts.named(name));
        self.rules.event(&event, place);
        if let (EventKind::HostLost, Some(place)) = (event.event, place) {
            self.hosts[place].daemons.iter().for_each(|host| self.rules.daemon_lost(*host));
        }
        self.script.observe(self.now - Time::ZERO, &event);
        self.plan_next_fault();
        self.watch.inspect(|watch| watch(&event));
        self.outcome.events.push(event);
    }

    pub fn end_head(&mut self, term: Term, closes_links: bool) {
        if self.heads.living.remove(&term).is_none() {
            return;
        }
        self.disturb(None);
        self.drop_links(Node::Head(term), closes_links);
        if !self.has_failover() {
            self.end_job(exit::LOST);
        }
        if self.has_embedded_daemon() {
            self.end_daemon(HostId(0), None);
        }
    }

    pub fn is_deserted(&self) -> bool {
        self.heads.outstanding == 0 && self.heads.living.is_empty()
    }

    /// Hosts that are cut off get the time to leave by themselves. Then all is repaired, after
    /// which nothing may be left.
    pub fn end_job(&mut self, status: u8) {
        if self.outcome.exit.is_none() {
            // A head may die between its last event and its exit.
            self.outcome.exit =
                self.outcome.events.last().and_then(|last| last.exit).or(Some(status));
            self.horizon = self.now + self.timing.abandoned_after() + Duration::from_secs(1);
            self.agenda.push(self.horizon, Due::Repair(Repair::Everything));
        }
    }
}
