//! A rank that uses the SDK. It restores, asks after each iteration whether a checkpoint is due, and
//! rolls back in place when a new epoch begins around it.
//!
//! Iterations whose answer is certain are taken in one batch, which a new briefing cuts short.

use std::time::Duration;

use smallvec::SmallVec;
use stanchion_actors::daemon::KeeperInput;
use stanchion_protocol::{Briefing, Calls, CheckpointId, Epoch, HostId, Intake, Origin, Seq};

use super::process::Pid;
use super::vault::{Chore, Snapshot};
use super::workload::{Activity, Task};
use super::world::{Call, World};

#[derive(Default)]
pub struct Session {
    /// The one that it works in, which the briefing's may have overtaken.
    pub epoch: Epoch,
    briefing: Briefing,
    /// The calls that will say yes.
    due: SmallVec<u64, 2>,
    calls: u64,
    yeses: usize,
    contributed: Option<Seq>,
    /// The program's state: the iterations done.
    done: u64,
    /// The iterations that are under way, and what each takes.
    batch: u64,
    pace: Duration,
}

/// The call of the SDK that a rank is in.
#[derive(Clone, Copy, PartialEq)]
pub enum SdkCall {
    Restore,
    /// It waits for its daemon to hand the snapshot over, and then copies it.
    Fetch,
    Load,
    Ask,
    Offer,
    Copy(CheckpointId),
    Halt(Seq),
}

impl World<'_> {
    fn session(&mut self, pid: Pid) -> Option<&mut Session> {
        self.processes.get(pid)?.task.session.as_mut()
    }

    pub fn call_sdk(&mut self, pid: Pid, call: SdkCall) {
        self.occupy(pid, Activity::Sdk(call), Some(Duration::ZERO));
    }

    /// At the start, and between two steps.
    pub fn go_on_with_sdk(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        if process.task.session.is_some() {
            return self.ask_whether_due(pid);
        }
        let (proc, host) = (process.proc, process.daemon);
        let Some(daemon) = &self.daemons[host.index()] else { return };
        let session =
            Session { epoch: proc.epoch, briefing: daemon.vault.briefing, ..Session::default() };
        process.task.session = Some(session);
        self.tell_keeper(host, KeeperInput::Enrolled(proc));
        self.call_sdk(pid, SdkCall::Restore);
    }

    fn ask_whether_due(&mut self, pid: Pid) {
        self.session(pid).into_iter().for_each(|session| session.calls += 1);
        self.call_sdk(pid, SdkCall::Ask);
    }

    pub fn take_sdk_turn(&mut self, pid: Pid, call: SdkCall) {
        let copying = self.time_to_snapshot();
        let Some(process) = self.processes.get(pid) else { return };
        let (proc, host) = (process.proc, process.daemon);
        let Some(session) = &mut process.task.session else { return };
        let Briefing { epoch, origin, intake, poll, halt, .. } = session.briefing;
        process.task.left = None;
        match call {
            SdkCall::Fetch => {}
            SdkCall::Load => self.iterate(pid),
            SdkCall::Copy(id) => {
                let snapshot = Snapshot { rank: proc.rank, done: session.done, is_intact: true };
                self.rules.handed_over(id, snapshot);
                self.calls.push_back(Call::Chore(host, Chore::TakeIn(proc, id, snapshot)));
                self.call_sdk(pid, SdkCall::Halt(id.seq));
            }
            _ if epoch != session.epoch => {
                *session = Session { epoch, briefing: session.briefing, ..Session::default() };
                self.tell_keeper(host, KeeperInput::Entered(proc, epoch));
                self.call_sdk(pid, SdkCall::Restore);
            }
            SdkCall::Restore => match origin {
                Origin::Undecided => {}
                Origin::Beginning => self.resume_from(pid, None),
                Origin::Checkpoint(id) => {
                    self.calls.push_back(Call::Chore(host, Chore::Hand(pid, id)));
                    self.occupy(pid, Activity::Sdk(SdkCall::Fetch), None);
                }
            },
            SdkCall::Ask if poll.number > 0 && poll.due.is_none() => {}
            SdkCall::Ask => {
                let is_due = session.due.contains(&session.calls);
                session.due.retain(|call| *call > session.calls);
                session.yeses += usize::from(is_due);
                self.rules.asked_whether_due(proc, epoch, session.calls, session.yeses, is_due);
                if is_due { self.call_sdk(pid, SdkCall::Offer) } else { self.iterate(pid) }
            }
            SdkCall::Offer => match intake {
                Intake::Open(id) if Some(id.seq) > session.contributed => {
                    session.contributed = Some(id.seq);
                    self.occupy(pid, Activity::Sdk(SdkCall::Copy(id)), Some(copying));
                }
                Intake::Open(_) | Intake::Closed => {}
                Intake::Over => self.iterate(pid),
            },
            SdkCall::Halt(seq) if halt.is_some_and(|halt| halt <= seq) => {}
            SdkCall::Halt(_) => self.iterate(pid),
        }
    }

    /// The daemon's answer to a restore.
    pub fn hand_snapshot(&mut self, pid: Pid, id: CheckpointId, snapshot: Option<Snapshot>) {
        let Some(proc) = self.processes.living(pid).map(|process| process.proc) else { return };
        let Some(session) = self.session(pid) else { return };
        match snapshot {
            _ if session.briefing.epoch != session.epoch => self.call_sdk(pid, SdkCall::Restore),
            Some(snapshot) => self.resume_from(pid, Some((id, snapshot))),
            None => self.rules.found_nothing(proc, id),
        }
    }

    fn resume_from(&mut self, pid: Pid, origin: Option<(CheckpointId, Snapshot)>) {
        let takes = origin.map_or(Duration::ZERO, |_| self.time_to_copy());
        let Some(process) = self.processes.get(pid) else { return };
        let Some(session) = &mut process.task.session else { return };
        session.done = origin.map_or(0, |(_, snapshot)| snapshot.done);
        process.task.steps_done = (session.done / self.scenario.workload.iterations()) as u32;
        self.rules.restored(process.proc, session.epoch, origin);
        if let Some(daemon) = &mut self.daemons[process.daemon.index()] {
            daemon.vault.unread.remove(process.proc.rank);
        }
        self.occupy(pid, Activity::Sdk(SdkCall::Load), Some(takes));
    }

    fn iterate(&mut self, pid: Pid) {
        let workload = &self.scenario.workload;
        let each_step = workload.iterations();
        let step = workload.step() + self.delay(pid, workload.imbalance);
        let Some(session) = self.session(pid) else { return };
        if session.done == each_step * u64::from(workload.steps) {
            return self.leave_sdk(pid);
        }
        let Briefing { epoch, poll, .. } = session.briefing;
        let has_news = epoch != session.epoch || poll.number > 0 && poll.due.is_none();
        let next_due = session.due.iter().filter(|call| **call > session.calls).min();
        let certain = if has_news { 1 } else { next_due.map_or(u64::MAX, |at| at - session.calls) };
        session.batch = certain.min(each_step - session.done % each_step);
        session.pace = Duration::from_nanos((step.as_nanos() as u64 / each_step).max(1));
        let takes = session.time_for(session.batch);
        self.processes.get(pid).into_iter().for_each(|process| process.task.beats += 1);
        self.occupy(pid, Activity::Computing, Some(takes));
    }

    fn leave_sdk(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        if let Some(session) = process.task.session.take()
            && let Some(daemon) = &mut self.daemons[process.daemon.index()]
            && daemon.vault.briefing.epoch == session.epoch
        {
            daemon.vault.calls_of_leavers = daemon.vault.calls_of_leavers.max(session.calls);
        }
        self.occupy(pid, Activity::Leaving, Some(Duration::ZERO));
    }

    /// Returns whether the batch has ended a step.
    pub fn finish_batch(&mut self, pid: Pid) -> bool {
        let each_step = self.scenario.workload.iterations();
        self.count_iterations(pid, Duration::ZERO);
        let Some(session) = self.session(pid) else { return true };
        session.done += 1;
        let ends_step = session.done % each_step == 0;
        let (epoch, done) = (session.epoch, session.done);
        self.rules.worked(epoch, done);
        if !ends_step {
            self.ask_whether_due(pid);
        }
        ends_step
    }

    /// Ends the batch with the iteration that is under way, and returns what is `left` of that one.
    fn count_iterations(&mut self, pid: Pid, left: Duration) -> Duration {
        let Some(process) = self.processes.get(pid) else { return left };
        let Some(session) = &mut process.task.session else { return left };
        let ahead = (left.as_nanos().div_ceil(session.pace.as_nanos()) as u64).max(1);
        let behind = std::mem::replace(&mut session.batch, 1) - ahead;
        (session.done, session.calls) = (session.done + behind, session.calls + behind);
        process.task.beats += behind;
        if behind > 0 {
            let Session { epoch, calls, yeses, done, .. } = *session;
            self.rules.asked_whether_due(process.proc, epoch, calls, yeses, false);
            self.rules.worked(epoch, done);
        }
        left - session.time_for(ahead - 1)
    }

    pub fn cut_batch_short(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let Task { activity, left, since, session, .. } = &process.task;
        let is_in_batch = session.as_ref().is_some_and(|session| session.batch > 1);
        if let Some(left) = left.filter(|_| is_in_batch && *activity == Activity::Computing) {
            let spent = if process.is_running { self.now - *since } else { Duration::ZERO };
            let left = self.count_iterations(pid, left.saturating_sub(spent));
            self.occupy(pid, Activity::Computing, Some(left.max(Duration::from_nanos(1))));
        }
    }

    pub fn brief_ranks(&mut self, host: HostId, briefing: Briefing) {
        for pid in self.pids_of(host) {
            let Some(session) = self.session(pid) else { continue };
            let old = session.briefing;
            if (old.epoch, old.poll) != (briefing.epoch, briefing.poll) {
                self.cut_batch_short(pid);
            }
            let Some(task) = self.processes.get(pid).map(|p| &mut p.task) else { continue };
            let Some(session) = &mut task.session else { continue };
            session.due.extend(briefing.poll.due.filter(|_| briefing.poll != old.poll));
            session.briefing = briefing;
            match (task.activity, task.left) {
                (Activity::Sdk(call), None) => self.call_sdk(pid, call),
                (Activity::Messaging(_), None) if session.must_roll_back() => {
                    self.call_sdk(pid, SdkCall::Restore);
                }
                _ => {}
            }
        }
    }

    pub fn most_calls_on(&mut self, host: HostId) -> u64 {
        let pids = self.pids_of(host).into_iter();
        pids.filter_map(|pid| Some(self.session(pid)?.calls)).max().unwrap_or(0)
    }
}

impl Task {
    /// As a sensor sees them.
    pub fn calls(&self) -> Calls {
        let polls = self.session.as_ref().map_or(0, |session| session.calls);
        let waits = matches!(
            (self.activity, self.left),
            (Activity::Sdk(_), _) | (Activity::Messaging(_), None)
        );
        Calls { beats: self.beats, polls, waits }
    }
}

impl Session {
    pub fn must_roll_back(&self) -> bool {
        self.briefing.epoch != self.epoch
    }

    fn time_for(&self, iterations: u64) -> Duration {
        Duration::from_nanos(self.pace.as_nanos() as u64 * iterations)
    }
}
