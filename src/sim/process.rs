//! The processes of ranks, as the kernel sees them: they start, stop, continue and die.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use stanchion_actors::rank::ProcessSample;
use stanchion_actors::{DaemonInput, Deliver, RankEffect, RankInput, RankMachine, StateUpdate};
use stanchion_protocol::{End, ExitStatus, HostId, Proc, Rank, Signal, StartError, Time, exit};

use super::clock::Timer;
use super::driver::Driven;
use super::network::Node;
use super::rules::Fate;
use super::traceback::Exception;
use super::workload::{NOTICE_DEATH, Task};
use super::world::{Call, Due, World};
use crate::scenario::Death;

const SPAWN: Duration = Duration::from_micros(700);
const REAP: Duration = Duration::from_micros(200);

pub type Pid = u32;

#[derive(Default)]
pub struct Processes {
    /// From the `oldest` that is still there. Those of one host lie together.
    all: VecDeque<Option<Process>>,
    oldest: Pid,
    /// The newest of each rank.
    by_rank: Vec<Option<Pid>>,
    /// On their way to the agenda, in which neighbours that keep in step share one entry.
    expected: Vec<(Duration, Range<Pid>, ProcessDue)>,
    /// The last delay that was drawn: on which host, when, and up to what.
    last_delay: Option<((HostId, Time, Duration), Duration)>,
}

pub struct Process {
    machine: Driven<RankMachine>,
    timer: Timer,
    pub proc: Proc,
    pub daemon: HostId,
    pub task: Task,
    life: Life,
    /// By SIGSTOP, which also holds back a deadly signal.
    pub is_stopped: bool,
    pending: Option<(Signal, Fate)>,
    pub is_running: bool,
    pub is_unkillable: bool,
    /// Whether it was dying already when it was first told to end.
    doomed: Option<bool>,
    core_dump_end: Time,
    pub exception: Option<Exception>,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Unborn,
    Alive,
    Dying(ExitStatus),
}

#[derive(Clone, Copy, PartialEq)]
pub enum ProcessDue {
    Spawned,
    Reaped,
    Alarm,
    /// Of the workload, unless this turn has been called off.
    Work(u32),
    NeighbourDied,
    /// With the exit code.
    TeardownEnded(u8),
}

impl Process {
    fn format_stderr_tail(&self) -> String {
        self.exception
            .map(|exception| exception.format_traceback(self.proc.rank))
            .unwrap_or_default()
    }
}

impl Processes {
    pub fn get(&mut self, pid: Pid) -> Option<&mut Process> {
        self.all.get_mut(pid.checked_sub(self.oldest)? as usize)?.as_mut()
    }

    fn remove(&mut self, pid: Pid) {
        self.all[(pid - self.oldest) as usize] = None;
        while let Some(None) = self.all.front() {
            self.all.pop_front();
            self.oldest += 1;
        }
    }

    pub fn living(&mut self, pid: Pid) -> Option<&mut Process> {
        self.get(pid).filter(|process| process.life == Life::Alive)
    }

    pub fn of_rank(&self, rank: Rank) -> Option<Pid> {
        *self.by_rank.get(rank.0 as usize)?
    }

    pub fn ranks(&self) -> u32 {
        self.by_rank.len() as u32
    }
}

impl World<'_> {
    pub fn tell_rank(&mut self, pid: Pid, input: RankInput) {
        self.calls.push_back(Call::Rank(pid, Deliver::Input(input)));
    }

    pub fn expect_of(&mut self, pid: Pid, delay: Duration, due: ProcessDue) {
        let mut latest = self.processes.expected.iter_mut().rev().take(2);
        match latest.find(|(after, pids, what)| (*after, pids.end, *what) == (delay, pid, due)) {
            Some((_, pids, _)) if self.keeps_in_step => pids.end += 1,
            _ => self.processes.expected.push((delay, pid..pid + 1, due)),
        }
    }

    /// Must come before time goes on.
    pub fn schedule_processes(&mut self) {
        let mut expected = std::mem::take(&mut self.processes.expected);
        for (delay, pids, due) in expected.drain(..) {
            self.expect(delay, Due::Processes(pids, due));
        }
        self.processes.expected = expected;
    }

    /// How much longer than the least this process takes over something.
    pub fn delay(&mut self, pid: Pid, most: Duration) -> Duration {
        let host = self.processes.get(pid).map(|process| process.daemon).unwrap_or_default();
        let occasion = (host, self.now, most);
        match self.processes.last_delay {
            Some((last, delay)) if last == occasion && self.keeps_in_step => delay,
            _ => {
                let delay = self.up_to(most);
                self.processes.last_delay = Some((occasion, delay));
                delay
            }
        }
    }

    pub fn start_rank(&mut self, host: HostId, proc: Proc) {
        let pid = self.processes.oldest + self.processes.all.len() as Pid;
        let Some(daemon) = self.daemon_mut(host) else { return };
        daemon.ranks.insert(proc, pid);
        let plan = daemon.plan.clone().expect("the plan comes first");
        let mut task = Task::new(&plan, proc.rank);
        task.steps_done = self.read_restart_file(&plan, proc);
        self.processes.all.push_back(Some(Process {
            machine: self.stage.start(RankMachine::new(proc, &self.scenario.job)),
            timer: Timer::default(),
            proc,
            daemon: host,
            task,
            life: Life::Unborn,
            is_stopped: false,
            pending: None,
            is_running: false,
            is_unkillable: false,
            doomed: None,
            core_dump_end: Time::ZERO,
            exception: None,
        }));
        let (by_rank, rank) = (&mut self.processes.by_rank, proc.rank.0 as usize);
        by_rank.resize(by_rank.len().max(rank + 1), None);
        by_rank[rank] = Some(pid);
        self.tell_rank(pid, RankInput::Launch);
    }

    pub fn call_rank(&mut self, pid: Pid, mail: Deliver<RankMachine>) {
        let Some(host) = self.processes.get(pid).map(|process| process.daemon) else { return };
        if self.is_stopped(Node::Daemon(host)) {
            let daemon = self.daemon_mut(host).expect("it is stopped");
            return daemon.held.push(Call::Rank(pid, mail));
        }
        self.stir();
        let mut effects = std::mem::take(&mut self.rank_effects);
        let process = self.processes.get(pid).expect("it was there just now");
        let (times, proc) = ((self.now, self.now), process.proc);
        let name = format_args!("rank {proc}");
        let deadline = self.tracer.step(times, name, &mut process.machine, mail, &mut effects);
        if let Some(due) = deadline.map(|deadline| deadline.max(self.now))
            && process.timer.needs_entry(due)
        {
            self.expect_of(pid, due - self.now, ProcessDue::Alarm);
        }
        for effect in effects.drain(..) {
            match effect {
                RankEffect::Spawn => self.spawn(pid),
                RankEffect::Signal(signal) => self.signal(pid, signal, Fate::Signalled),
                RankEffect::Terminate(signal) => self.terminate(pid, signal),
                RankEffect::Sample => self.sample_process(pid),
                RankEffect::Update(update) => {
                    if matches!(update, StateUpdate::Ended(_)) {
                        self.forget(pid);
                    }
                    self.tell_daemon(host, DaemonInput::Rank(proc, update));
                }
            }
        }
        self.rank_effects = effects;
    }

    fn spawn(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let place = self.daemons[process.daemon.index()].as_ref().map(|daemon| daemon.place);
        self.rules.started(process.proc, process.task.generation, process.daemon);
        if place.is_some_and(|place| self.hosts[place].lacks_program) {
            self.rules.died(process.proc, Fate::Unstartable);
            let error = StartError {
                exit_status: exit::NOT_FOUND,
                reason: "no such file or directory".into(),
            };
            return self.tell_rank(pid, RankInput::SpawnFailed(error));
        }
        process.life = Life::Alive;
        let takes = SPAWN + self.delay(pid, SPAWN);
        self.expect_of(pid, takes, ProcessDue::Spawned);
        self.update_running(pid);
    }

    pub fn process_due(&mut self, pid: Pid, due: ProcessDue) {
        let Some(process) = self.processes.get(pid) else { return };
        match (due, process.life) {
            (ProcessDue::Spawned, _) => {
                self.tell_rank(pid, RankInput::Spawned { pid });
                self.begin_task(pid);
            }
            (ProcessDue::Reaped, Life::Dying(status)) => {
                let (doomed, last_words) =
                    (process.doomed == Some(true), process.format_stderr_tail());
                self.tell_rank(
                    pid,
                    RankInput::Exited {
                        status,
                        doomed,
                        remains: false,
                        last_words,
                        oom_kill: None,
                    },
                );
            }
            (ProcessDue::Alarm, _) if process.timer.take_entry(self.now) => {
                self.call_rank(pid, Deliver::Wake);
            }
            (ProcessDue::Work(turn), Life::Alive) => self.take_turn(pid, turn),
            (ProcessDue::NeighbourDied, Life::Alive)
                if process.is_running && process.exception.is_none() =>
            {
                let prints_tracebacks = self.scenario.workload.prints_tracebacks;
                process.exception = prints_tracebacks.then_some(Exception::LostPeer);
                self.die(pid, ExitStatus::Code(1), Fate::Victim, Duration::ZERO);
            }
            (ProcessDue::TeardownEnded(exit_code), Life::Alive) => {
                self.die(pid, ExitStatus::Code(exit_code), Fate::Struck, Duration::ZERO);
            }
            _ => {}
        }
    }

    /// Suspends or resumes its work, after anything that may have changed whether it runs.
    pub fn update_running(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let daemon = self.daemons[process.daemon.index()].as_ref();
        let is_frozen = daemon.is_none_or(|daemon| self.hosts[daemon.place].frozen > 0);
        let runs = process.life == Life::Alive
            && !(is_frozen || process.is_stopped || process.is_unkillable);
        if std::mem::replace(&mut process.is_running, runs) != runs {
            self.rules.runs(process.proc, runs);
            if runs { self.resume_task(pid) } else { process.task.suspend(self.now) }
        }
    }

    /// A core dump grows by a byte in each nanosecond.
    fn sample_process(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let sample = ProcessSample {
            is_dumping_core: self.now < process.core_dump_end,
            written_bytes: self.now.min(process.core_dump_end).0,
            ..ProcessSample::default()
        };
        let last_words = process.format_stderr_tail();
        self.tell_rank(pid, RankInput::Sampled { sample, last_words });
    }

    fn terminate(&mut self, pid: Pid, signal: Signal) {
        let Some(process) = self.processes.get(pid) else { return };
        process.doomed.get_or_insert(process.life != Life::Alive);
        self.rules.told_to_end(process.proc);
        self.signal(pid, signal, Fate::Stopped);
        self.signal(pid, Signal::CONT, Fate::Stopped);
    }

    fn signal(&mut self, pid: Pid, signal: Signal, fate: Fate) {
        let Some(process) = self.processes.living(pid) else { return };
        match signal {
            Signal::STOP | Signal::TSTP => process.is_stopped = true,
            Signal::CONT => {
                process.is_stopped = false;
                if let Some((pending, fate)) = process.pending.take() {
                    self.signal(pid, pending, fate);
                }
            }
            Signal::USR1 | Signal::USR2 | Signal::WINCH | Signal::CHLD | Signal::URG => {}
            Signal::TERM if self.scenario.workload.ignores_sigterm => {}
            _ if process.is_stopped && signal != Signal::KILL => {
                _ = process.pending.get_or_insert((signal, fate))
            }
            _ => self.die(pid, ExitStatus::Signal(signal), fate, Duration::ZERO),
        }
        self.update_running(pid);
    }

    pub fn kill_by_guardian(&mut self, pid: Pid) {
        self.signal(pid, Signal::KILL, Fate::Fenced);
    }

    pub fn strike_down(&mut self, pid: Pid, death: Death) {
        let Some(process) = self.processes.living(pid).filter(|p| !p.is_unkillable) else { return };
        // Only a signal can still change how a process with an uncaught exception ends.
        if process.exception.is_some() && !matches!(death, Death::Signal { .. }) {
            return;
        }
        let prints_tracebacks = self.scenario.workload.prints_tracebacks;
        let (status, lingers) = match death {
            Death::Exit(code @ 1..) if prints_tracebacks => return self.raise_exception(pid, code),
            Death::Signal { signal, dump } => (ExitStatus::Signal(signal), dump),
            Death::Exit(code) => (ExitStatus::Code(code), Duration::ZERO),
            Death::Abort(code) => {
                if self.has_joined(pid) {
                    self.tell_rank(
                        pid,
                        RankInput::Aborted {
                            end: End::CalledAbort(code),
                            last_words: String::new(),
                        },
                    );
                }
                (ExitStatus::Code(code as u8), Duration::from_millis(2))
            }
        };
        // Victims often abort, so the head may take an abort for one.
        let is_abort = matches!(
            death,
            Death::Abort(_) | Death::Signal { signal: Signal::ABRT | Signal::PIPE, .. }
        );
        self.rules.is_ambiguous |= is_abort && !prints_tracebacks;
        // An exit looks like a victim's, and its report may take longer than that needs to die.
        let cluster = &self.scenario.cluster;
        let is_far = match self.scenario.job.tree.is_flat() {
            true => cluster.head.is_some() && cluster.link.latency >= NOTICE_DEATH,
            false => cluster.link.latency * 4 >= NOTICE_DEATH,
        };
        self.rules.is_ambiguous |= is_far && matches!(death, Death::Exit(_));
        let fate = if status == ExitStatus::Code(0) { Fate::Quit } else { Fate::Struck };
        self.die(pid, status, fate, lingers);
    }

    /// It closes its sockets at once, and is reaped once it has `lingered`.
    pub fn die(&mut self, pid: Pid, status: ExitStatus, fate: Fate, lingers: Duration) {
        self.cut_batch_short(pid);
        let Some(process) = self.processes.living(pid).filter(|p| !p.is_unkillable) else { return };
        process.life = Life::Dying(status);
        // It has failed already, whatever ends its teardown.
        let has_raised = process.exception == Some(Exception::ProgramError);
        let fate = if has_raised && fate == Fate::Stopped { Fate::Struck } else { fate };
        process.core_dump_end = self.now + lingers;
        // It cannot be reaped before its start has been seen.
        let (proc, least) = (process.proc, if process.task.has_begun() { REAP } else { SPAWN * 2 });
        self.update_running(pid);
        self.rules.died(proc, fate);
        self.close_files(pid);
        if self.has_joined(pid) {
            self.tell_rank(pid, RankInput::Disconnected);
        }
        if matches!(fate, Fate::Struck | Fate::Victim) {
            self.upset_neighbour(pid);
        }
        let takes = lingers + least + self.delay(pid, least);
        self.expect_of(pid, takes, ProcessDue::Reaped);
    }

    /// With its daemon or its host, so that nobody sees it end.
    pub fn vanish(&mut self, pid: Pid) {
        if let Some(process) = self.processes.living(pid) {
            process.life = Life::Dying(ExitStatus::Signal(Signal::KILL));
            let proc = process.proc;
            self.update_running(pid);
            self.rules.died(proc, Fate::Vanished);
            self.close_files(pid);
            self.upset_neighbour(pid);
        }
        self.forget(pid);
    }

    fn forget(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        if process.life == Life::Alive {
            self.rules.given_up(process.proc, process.is_unkillable);
        }
        if let Some(daemon) = &mut self.daemons[process.daemon.index()] {
            daemon.ranks.remove(&process.proc);
        }
        self.processes.remove(pid);
    }
}
