//! The program that the ranks run.
//!
//! An MPI rank joins, exchanges addresses, and then computes in steps, meeting its world after each
//! in a barrier, a broadcast or an allgather. An independent rank only computes.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use stanchion_actors::{DaemonInput, RankInput};
use stanchion_protocol::{
    Answer, Epoch, ExitStatus, Group, HostId, Output, Plan, Proc, Program, Question, Rank, RankSet,
    Request, Stream, Ticket, Time,
};

use super::messages::{MessageProgress, is_message_ticket};
use super::process::{Pid, ProcessDue};
use super::restart_files::SaveProgress;
use super::rules::Fate;
use super::session::{SdkCall, Session};
use super::world::World;

const START_UP: Duration = Duration::from_millis(5);
pub const NOTICE_DEATH: Duration = Duration::from_millis(3);
/// Set in the ticket of a spawn, beside the process id.
const SPAWN_TICKET: u64 = 1 << 32;
/// It names no process.
const UNANSWERED_TICKET: Ticket = Ticket(Pid::MAX as u64);

pub struct Task {
    pub generation: Epoch,
    pub world: Range<u32>,
    pub activity: Activity,
    /// The work done. It lives in the process, so a restart loses it.
    pub steps_done: u32,
    /// Until the activity is over, counted from `since` while the process runs.
    pub left: Option<Duration>,
    pub since: Time,
    turn: u32,
    spawning: u32,
    pub is_hung: bool,
    pub beats: u64,
    pub session: Option<Session>,
    pub stops_on_request: bool,
    pub message_call_count: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Loading,
    Starting,
    Meeting,
    Fetching,
    Computing,
    Sdk(SdkCall),
    Saving(SaveProgress),
    /// With the index of the step's next message.
    BeforeMessage(u32),
    Messaging(MessageProgress),
    Leaving,
    WindingDown,
}

impl Task {
    pub fn new(plan: &Plan, rank: Rank) -> Self {
        let world = plan.world_of(rank);
        Self {
            generation: plan.generation(),
            world: world.first.0..world.first.0 + world.size(),
            activity: Activity::Loading,
            steps_done: 0,
            left: None,
            since: Time::ZERO,
            turn: 0,
            spawning: 0,
            is_hung: false,
            beats: 0,
            session: None,
            stops_on_request: false,
            message_call_count: 0,
        }
    }

    pub fn has_begun(&self) -> bool {
        self.activity != Activity::Loading
    }

    pub fn suspend(&mut self, now: Time) {
        self.left = self.left.map(|left| left.saturating_sub(now - self.since));
        self.turn += 1;
    }

    fn neighbour(&self, rank: Rank) -> Rank {
        Rank(if rank.0 + 1 < self.world.end { rank.0 + 1 } else { self.world.start })
    }
}

/// What a process contributes and publishes: its own name, so that a stale piece shows.
pub fn signature(proc: Proc) -> [u8; 8] {
    (u64::from(proc.epoch.0) << 32 | u64::from(proc.rank.0)).to_le_bytes()
}

impl World<'_> {
    pub fn has_joined(&mut self, pid: Pid) -> bool {
        let is_under_way = |task: &Task| {
            task.has_begun()
                && ![Activity::Starting, Activity::WindingDown].contains(&task.activity)
        };
        self.scenario.workload.mpi && self.processes.get(pid).is_some_and(|p| is_under_way(&p.task))
    }

    pub fn begin_task(&mut self, pid: Pid) {
        let takes = self.scenario.workload.start_up + START_UP + self.delay(pid, START_UP);
        self.occupy(pid, Activity::Starting, Some(takes));
    }

    /// Without a length, the activity lasts until an answer comes.
    pub fn occupy(&mut self, pid: Pid, activity: Activity, length: Option<Duration>) {
        let Some(process) = self.processes.get(pid) else { return };
        (process.task.activity, process.task.left) = (activity, length);
        if process.is_running {
            self.resume_task(pid);
        }
    }

    pub fn resume_task(&mut self, pid: Pid) {
        let Some(task) = self.processes.get(pid).map(|process| &mut process.task) else { return };
        (task.since, task.turn) = (self.now, task.turn + 1);
        match (task.left, task.turn) {
            (Some(Duration::ZERO), turn) => self.take_turn(pid, turn),
            (Some(left), turn) => self.expect_of(pid, left, ProcessDue::Work(turn)),
            (None, _) => {}
        }
    }

    pub fn take_turn(&mut self, pid: Pid, turn: u32) {
        let workload = &self.scenario.workload;
        let Some(process) = self.processes.living(pid) else { return };
        let (proc, task) = (process.proc, &mut process.task);
        if task.turn != turn || task.is_hung {
            return;
        }
        match task.activity {
            Activity::Loading => {}
            Activity::Starting if workload.mpi => {
                self.tell_rank(pid, RankInput::Joined);
                self.meet(pid);
            }
            Activity::Meeting if workload.fetches && task.steps_done == 0 => {
                let question = Question::Fetch { rank: task.neighbour(proc.rank) };
                self.ask(pid, Ticket(pid.into()), Request::Ask(question));
                self.occupy(pid, Activity::Fetching, None);
            }
            Activity::Computing => {
                if self.finish_batch(pid) {
                    self.finish_step(pid);
                }
            }
            Activity::Sdk(call) => self.take_sdk_turn(pid, call),
            Activity::Saving(progress) => self.continue_save(pid, progress),
            Activity::BeforeMessage(index) => self.exchange_message(pid, index),
            Activity::Messaging(progress) => self.start_message_call(pid, progress),
            Activity::Leaving if task.spawning > 0 => task.left = None,
            Activity::Leaving => {
                if workload.mpi {
                    self.tell_rank(pid, RankInput::Finalized);
                }
                match workload.wind_down {
                    Duration::ZERO => self.exit_with_success(pid),
                    length => self.occupy(pid, Activity::WindingDown, Some(length)),
                }
            }
            Activity::WindingDown => self.exit_with_success(pid),
            Activity::Starting | Activity::Meeting | Activity::Fetching => self.compute(pid),
        }
    }

    fn exit_with_success(&mut self, pid: Pid) {
        self.exit_by_itself(pid);
    }

    fn exit_by_itself(&mut self, pid: Pid) {
        let workload = &self.scenario.workload;
        let Some(task) = self.processes.get(pid).map(|process| &process.task) else { return };
        let (status, fate) = match (task.stops_on_request, task.steps_done == workload.steps) {
            (false, _) => (0, Fate::Finished),
            (true, true) if workload.saving.stop_status == 0 => (0, Fate::Finished),
            (true, _) => (workload.saving.stop_status, Fate::StoppedOnRequest),
        };
        if task.stops_on_request {
            self.rules.stopped_on_request();
        }
        self.die(pid, ExitStatus::Code(status), fate, Duration::ZERO);
    }

    fn finish_step(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let (proc, host) = (process.proc, process.daemon);
        process.task.steps_done += 1;
        let step = process.task.steps_done;
        for _ in 0..self.scenario.workload.lines {
            let bytes = Bytes::from(format!("{}\n", self.rules.next_line(proc)));
            let output = Output { proc, stream: Stream::Stdout, bytes };
            self.tell_daemon(host, DaemonInput::Output(output));
        }
        if self.saves_files(pid) {
            self.poll_request(proc, step);
            self.begin_save(pid);
        } else {
            self.begin_next_step(pid);
        }
    }

    pub fn begin_next_step(&mut self, pid: Pid) {
        self.exchange_message(pid, 0);
    }

    pub fn meet_or_compute(&mut self, pid: Pid) {
        if self.scenario.workload.mpi { self.meet(pid) } else { self.compute(pid) }
    }

    fn compute(&mut self, pid: Pid) {
        let workload = &self.scenario.workload;
        let Some(Task { world, steps_done, stops_on_request, .. }) =
            self.processes.get(pid).map(|p| &p.task)
        else {
            return;
        };
        // A spawned rank cannot use the SDK.
        if workload.checkpoint_size.is_some() && world.start == 0 {
            return self.go_on_with_sdk(pid);
        } else if *steps_done == workload.steps || *stops_on_request {
            return self.occupy(pid, Activity::Leaving, Some(Duration::ZERO));
        }
        self.processes.get(pid).into_iter().for_each(|process| process.task.beats += 1);
        let takes = workload.step() + self.delay(pid, workload.imbalance);
        self.occupy(pid, Activity::Computing, Some(takes));
    }

    fn meet(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let (proc, Task { world, steps_done: round, .. }) = (process.proc, &process.task);
        let brings_data = brings_data(*round, proc.rank, world);
        let data =
            if brings_data { Bytes::copy_from_slice(&signature(proc)) } else { Bytes::new() };
        let group = Group { ranks: RankSet::range(world.clone()), tag: String::new() };
        self.rules.entered(proc, *round);
        let request = Request::Collect { group, ranks: RankSet::one(proc.rank), data };
        self.ask(pid, Ticket(pid.into()), request);
        self.occupy(pid, Activity::Meeting, None);
    }

    pub fn ask(&mut self, pid: Pid, ticket: Ticket, request: Request) {
        if let Some((host, proc)) = self.processes.get(pid).map(|p| (p.daemon, p.proc)) {
            self.tell_daemon(host, DaemonInput::Request(proc, ticket, Box::new(request)));
        }
    }

    pub fn report_missing_ulfm(&mut self, host: HostId) {
        if !self.scenario.workload.lacks_ulfm {
            return;
        }
        for pid in self.pids_of(host) {
            if self.has_joined(pid) && self.processes.living(pid).is_some() {
                let question = Question::CannotContinue("the simulated MPI".into());
                return self.ask(pid, UNANSWERED_TICKET, Request::Ask(question));
            }
        }
    }

    pub fn ask_to_spawn(&mut self, pid: Pid, ranks: u32) {
        let Some(process) = self.processes.living(pid).filter(|p| p.is_running) else { return };
        process.task.spawning += 1;
        let program = Program { ranks, ..self.scenario.job.programs[0].clone() };
        let question = Question::Spawn { programs: vec![program], preset: Vec::new() };
        self.ask(pid, Ticket(SPAWN_TICKET | u64::from(pid)), Request::Ask(question));
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer) {
        if is_message_ticket(ticket) {
            return self.finish_message_call(ticket, &answer);
        }
        let pid = ticket.0 as Pid;
        let Some(process) = self.processes.living(pid) else { return };
        let (proc, task) = (process.proc, &mut process.task);
        match answer {
            _ if ticket.0 & SPAWN_TICKET != 0 => {
                task.spawning -= 1;
                if task.activity != Activity::Leaving {
                    return;
                }
            }
            Answer::Gathered(result) => {
                self.rules.left(proc, task.steps_done, task.world.clone(), &result);
            }
            Answer::Value(value) => self.rules.fetched(proc, task.neighbour(proc.rank), &value),
            _ if task.activity == Activity::Fetching => {}
            other => return self.rules.refused(proc, &other),
        }
        let activity = task.activity;
        self.occupy(pid, activity, Some(Duration::ZERO));
    }

    pub fn serve_fetch(&mut self, host: HostId, ticket: Ticket, proc: Proc) {
        let answer = Answer::Value(Bytes::copy_from_slice(&signature(proc)));
        self.tell_daemon(host, DaemonInput::Fetched(ticket, answer));
    }

    pub fn upset_neighbour(&mut self, pid: Pid) {
        if self.scenario.workload.victims
            && self.has_joined(pid)
            && let Some(rank) = self.processes.get(pid).map(|p| p.task.neighbour(p.proc.rank))
            && let Some(neighbour) = self.processes.of_rank(rank)
            && self.has_joined(neighbour)
            && self.generation_of(pid) == self.generation_of(neighbour)
        {
            let takes = self.about(NOTICE_DEATH);
            self.expect_of(neighbour, takes, ProcessDue::NeighbourDied);
        }
    }

    fn generation_of(&mut self, pid: Pid) -> Option<Epoch> {
        self.processes.get(pid).map(|process| process.task.generation)
    }
}

/// The rounds are in turn an allgather, a barrier and a broadcast.
pub fn brings_data(round: u32, rank: Rank, world: &Range<u32>) -> bool {
    match round % 3 {
        0 => true,
        1 => false,
        _ => rank.0 == world.start,
    }
}
