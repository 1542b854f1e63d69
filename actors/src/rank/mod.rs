//! One process of the job, from its start to the one state in which it ends.
//!
//! A failure is reported at its first sign. The rank has *ended* only when nothing of its process
//! group is left. What a rank does once it has been told to stop does not count against it.

mod crash;

use std::time::Duration;

use stanchion_protocol::{
    Bound, End, ExitStatus, Failure, JobSpec, OnFailure, OomKill, Proc, Signal, StartError,
    StopMode, Time,
};

use self::crash::CrashProgress;
pub use self::crash::ProcessSample;
use crate::{Machine, traceback};

/// After an abort the library exits by itself and flushes the program's buffered output.
pub const ABORT_LEAVE: Duration = Duration::from_millis(250);
/// A closed connection is most often the first sign of an exit, whose status says more.
const DISCONNECT_LEAVE: Duration = Duration::from_secs(1);
/// A rank that fails for want of a peer is reported this much later, unless the job is stopped first.
/// The peer is on its way out, and to stop it would hide its status and perhaps its traceback.
const CULPRIT_LEAVE: Duration = Duration::from_secs(3);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Tearing down a process of many gigabytes takes seconds.
pub const UNKILLABLE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum RankInput {
    Launch,
    /// End the process, which then counts as `end`.
    Stop {
        end: End,
        mode: StopMode,
    },
    Signal(Signal),
    /// It is killed in a way that leaves no core dump.
    Exceeded(Bound),

    Spawned {
        pid: u32,
    },
    SpawnFailed(StartError),
    Joined,
    Finalized,
    Aborted {
        end: End,
        last_words: String,
    },
    /// It broke the wire protocol, or cannot be served.
    Garbled(String),
    /// Its connection to the daemon closed.
    Disconnected,
    Exited {
        status: ExitStatus,
        /// It was already dying when it was first told to stop.
        doomed: bool,
        /// Others of its process group live on. [`Cleared`](Self::Cleared) follows.
        remains: bool,
        last_words: String,
        oom_kill: Option<OomKill>,
    },
    /// The response to [`RankEffect::Sample`].
    Sampled {
        sample: ProcessSample,
        last_words: String,
    },
    /// The first [`RankEffect::Terminate`] was not sent: the program has crashed inside its wrapper.
    CrashedInWrapper,
    Cleared,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RankEffect {
    Spawn,
    Signal(Signal),
    /// A signal to end it. The driver notes whether it was `doomed` already.
    Terminate(Signal),
    Sample,
    Update(StateUpdate),
}

/// From a rank to its daemon.
#[derive(Clone, Debug, PartialEq)]
pub enum StateUpdate {
    Started {
        pid: u32,
    },
    Joined,
    Failed(Box<Failure>),
    /// It did not exit by itself, whether or not it had been told to stop.
    Crashed,
    Unkillable {
        pid: u32,
    },
    /// The last update.
    Ended(End),
}

pub struct RankMachine {
    proc: Proc,
    grace: Duration,
    /// Survivors wait to hear of a death, so its report cannot wait for a wrapper.
    has_survivors: bool,
    /// The daemon needs [`StateUpdate::Crashed`].
    has_restart_files: bool,
    born: Time,
    life: Life,
    wire: Wire,
    stopping: Stopping,
    /// A stop that takes effect at this time, unless the rank has finalized.
    conditional_stop: Option<(End, Time)>,
    /// The current step of `stopping` is over, unless the sample shows a crash.
    is_sampling: bool,
    crashed_in_wrapper: bool,
    crash_progress: Option<Box<CrashProgress>>,
    oom_kill: Option<OomKill>,
    /// What its death counts as, and since when, if it has been told to stop.
    excuse: Option<(End, Time)>,
    verdict: Option<End>,
    /// The updates of a victim that waits for its culprit, and since when.
    withheld: Option<(Time, Out)>,
}

enum Life {
    /// Holds the signals that came too early.
    Starting(Vec<RankEffect>),
    Running {
        pid: u32,
    },
    Ended,
}

#[derive(Clone, Copy, PartialEq)]
enum Wire {
    Unused,
    Joined,
    Finalized,
    Broken(Time),
}

/// Each step carries the time of the next.
#[derive(Clone, Copy)]
enum Stopping {
    No,
    Leaving(Time),
    Asked(Time),
    Killed(Time),
}

type Out = Vec<RankEffect>;

/// Whether an exception, or a signal that requests nothing, has ended the process or the program
/// that it wraps.
fn is_crash(status: ExitStatus, stderr_tail: &str) -> bool {
    let signal = match status {
        ExitStatus::Signal(signal) => signal,
        ExitStatus::Code(code) => Signal(i32::from(code) - 128),
    };
    let has_traceback = || traceback::start(&stderr_tail.lines().collect::<Vec<_>>()).is_some();
    signal.is_crash() || status != ExitStatus::Code(0) && has_traceback()
}

impl RankMachine {
    pub fn new(proc: Proc, job: &JobSpec) -> Self {
        Self {
            proc,
            grace: job.grace,
            has_survivors: job.recovery.on_failure == OnFailure::Continue,
            has_restart_files: job.checkpoints.files.is_some(),
            born: Time::ZERO,
            life: Life::Starting(Vec::new()),
            wire: Wire::Unused,
            stopping: Stopping::No,
            conditional_stop: None,
            is_sampling: false,
            crashed_in_wrapper: false,
            crash_progress: None,
            oom_kill: None,
            excuse: None,
            verdict: None,
            withheld: None,
        }
    }

    fn signal(&mut self, effect: RankEffect, out: &mut Out) {
        match &mut self.life {
            Life::Starting(early) => early.push(effect),
            _ => out.push(effect),
        }
    }

    fn stop(&mut self, now: Time, end: End, mode: StopMode, out: &mut Out) {
        let signal = match mode {
            StopMode::UnlessFinalized => {
                self.conditional_stop = Some((end, now + self.grace));
                return;
            }
            StopMode::Signal(signal) => signal,
            StopMode::Kill => Signal::KILL,
        };
        self.conditional_stop = None;
        self.excuse.get_or_insert((end, now));
        // One that is on its way out gets the time to show its own status.
        if signal == Signal::KILL || !matches!(self.stopping, Stopping::Leaving(_)) {
            self.terminate(now, signal, out);
        }
    }

    fn terminate(&mut self, now: Time, signal: Signal, out: &mut Out) {
        self.stopping = match self.stopping {
            Stopping::Killed(_) => return,
            _ if signal == Signal::KILL => Stopping::Killed(now + UNKILLABLE_AFTER),
            Stopping::Asked(_) => return,
            Stopping::No | Stopping::Leaving(_) => Stopping::Asked(now + self.grace),
        };
        self.is_sampling = false;
        if self.has_restart_files && signal == Signal::KILL {
            out.push(RankEffect::Update(StateUpdate::Crashed));
        }
        self.signal(RankEffect::Terminate(signal), out);
    }

    /// Sends the next signal, unless that would destroy the evidence of a crash.
    fn handle_sample(&mut self, now: Time, sample: ProcessSample, words: String, out: &mut Out) {
        let is_leaving = matches!(self.stopping, Stopping::Leaving(_));
        let is_wrapper_left = is_leaving && (sample.is_wrapper_left || self.crashed_in_wrapper);
        let sample = ProcessSample { is_wrapper_left, ..sample };
        let progress =
            self.crash_progress.get_or_insert_with(|| CrashProgress::new(now, sample).into());
        if !progress.record_sample(now, sample, self.grace) {
            self.terminate(now, if is_leaving { Signal::TERM } else { Signal::KILL }, out);
        } else if let Wire::Broken(since) = self.wire
            && self.has_survivors
            && !sample.is_dumping_core
        {
            self.judge(now, since, End::EndedWithoutFinalizing, words, out);
        }
    }

    fn get_conditional_stop_time(&self) -> Option<Time> {
        self.conditional_stop.as_ref().map(|(_, at)| *at).filter(|_| self.wire != Wire::Finalized)
    }

    /// The first verdict stands.
    fn judge(&mut self, now: Time, since: Time, end: End, last_words: String, out: &mut Out) {
        if self.verdict.is_some() {
            return;
        }
        tracing::debug!("{end}");
        if end.is_failure() {
            out.push(RankEffect::Update(StateUpdate::Failed(Box::new(Failure {
                proc: self.proc,
                end: end.clone(),
                age: now - since,
                ran_for: since - self.born,
                finalized: self.wire == Wire::Finalized,
                last_words,
                oom_kill: self.oom_kill,
            }))));
        }
        self.verdict = Some(end);
    }

    fn judge_exit(&self, now: Time, status: ExitStatus, doomed: bool) -> (End, Time) {
        let by_us = match (status, self.stopping) {
            (_, Stopping::No | Stopping::Leaving(_)) => false,
            // Somebody else's SIGKILL overtook our SIGTERM.
            (ExitStatus::Signal(Signal::KILL), Stopping::Asked(_)) => false,
            _ => !doomed,
        };
        let own_end = match (status, self.wire) {
            (ExitStatus::Signal(signal), _) => End::KilledBySignal(signal),
            (ExitStatus::Code(0), Wire::Unused | Wire::Finalized) => End::Finished,
            (ExitStatus::Code(0), _) => End::EndedWithoutFinalizing,
            (ExitStatus::Code(code), _) => End::ExitedNonZero(code),
        };
        match (self.wire, &self.excuse) {
            (Wire::Broken(since), _) if by_us => (End::EndedWithoutFinalizing, since),
            (Wire::Broken(since), _) => (own_end, since),
            (_, Some((End::KilledInCleanup | End::Migrated, since))) if !by_us => (own_end, *since),
            (_, Some((excuse, since))) => (excuse.clone(), *since),
            (_, None) => (own_end, now),
        }
    }

    fn end(&mut self, out: &mut Out) {
        self.life = Life::Ended;
        (self.stopping, self.conditional_stop) = (Stopping::No, None);
        let end = self.verdict.take().unwrap_or(End::KilledInCleanup);
        let out = self.withheld.as_mut().map_or(out, |(_, updates)| updates);
        out.push(RankEffect::Update(StateUpdate::Ended(end)));
    }

    fn withheld_until(&self) -> Option<Time> {
        self.withheld.as_ref().map(|(since, _)| *since + CULPRIT_LEAVE)
    }

    fn release(&mut self, now: Time, out: &mut Out) {
        let Some((since, mut updates)) = self.withheld.take() else { return };
        if let Some(RankEffect::Update(StateUpdate::Failed(failure))) = updates.first_mut() {
            failure.age += now - since;
        }
        out.extend(updates);
    }

    /// Whether what the process says and does still counts.
    fn is_accountable(&self) -> bool {
        self.excuse.is_none() && self.verdict.is_none()
    }
}

impl Machine for RankMachine {
    type Input = RankInput;
    type Effect = RankEffect;

    fn handle(&mut self, now: Time, input: RankInput, out: &mut Out) {
        if matches!(input, RankInput::Stop { .. }) {
            self.release(now, out);
        }
        if matches!(self.life, Life::Ended) {
            return;
        }
        match input {
            RankInput::Launch => {
                self.born = now;
                out.push(RankEffect::Spawn);
            }
            RankInput::Stop { end, mode } => self.stop(now, end, mode, out),
            RankInput::Signal(signal) => self.signal(RankEffect::Signal(signal), out),
            RankInput::Spawned { pid } => {
                tracing::debug!(pid, "started");
                out.push(RankEffect::Update(StateUpdate::Started { pid }));
                if let Life::Starting(early) =
                    std::mem::replace(&mut self.life, Life::Running { pid })
                {
                    out.extend(early);
                }
            }
            RankInput::SpawnFailed(error) => {
                if self.is_accountable() {
                    self.judge(now, now, End::FailedToStart(error), String::new(), out);
                }
                self.end(out);
            }
            RankInput::Joined => {
                if self.wire == Wire::Unused {
                    out.push(RankEffect::Update(StateUpdate::Joined));
                }
                if !matches!(self.wire, Wire::Broken(_)) {
                    self.wire = Wire::Joined;
                }
            }
            // Word of it may arrive after the process has gone.
            RankInput::Finalized if self.wire != Wire::Unused => self.wire = Wire::Finalized,
            RankInput::Aborted { end, last_words } if self.is_accountable() => {
                self.judge(now, now, end, last_words, out);
                self.stopping = Stopping::Leaving(now + ABORT_LEAVE);
            }
            RankInput::Garbled(reason) if self.is_accountable() => {
                self.judge(now, now, End::CommunicationFailed(reason), String::new(), out);
                self.terminate(now, Signal::TERM, out);
            }
            RankInput::Exceeded(bound) => {
                if self.is_accountable() {
                    self.judge(now, now, End::SensorBoundExceeded(bound), String::new(), out);
                }
                self.terminate(now, Signal::KILL, out);
            }
            RankInput::Disconnected if self.wire == Wire::Joined && self.is_accountable() => {
                self.wire = Wire::Broken(now);
                self.stopping = Stopping::Leaving(now + DISCONNECT_LEAVE);
            }
            RankInput::Sampled { sample, last_words } => {
                if std::mem::take(&mut self.is_sampling) {
                    self.handle_sample(now, sample, last_words, out);
                }
            }
            RankInput::CrashedInWrapper => {
                if matches!(self.stopping, Stopping::Asked(_)) {
                    self.crashed_in_wrapper = true;
                    self.stopping = Stopping::Leaving(now + SAMPLE_INTERVAL);
                }
            }
            RankInput::Exited { status, doomed, remains, last_words, oom_kill } => {
                self.oom_kill = oom_kill;
                if self.has_restart_files && is_crash(status, &last_words) {
                    out.push(RankEffect::Update(StateUpdate::Crashed));
                }
                let (mut end, since) = self.judge_exit(now, status, doomed);
                // Python would have exited so, had it been given the time.
                let is_cut_short = matches!(status, ExitStatus::Signal(_));
                if end == End::KilledInCleanup && is_cut_short && traceback::is_fatal(&last_words) {
                    end = End::ExitedNonZero(1);
                }
                let is_victim = self.is_accountable()
                    && end.is_failure()
                    && traceback::blames_a_peer(&last_words);
                let told = out.len();
                self.judge(now, since, end, last_words, out);
                if is_victim {
                    self.withheld = Some((now, out.split_off(told)));
                }
                // What a finished rank left running may still be writing. It goes with the job.
                match self.stopping {
                    _ if !remains || self.verdict == Some(End::Finished) => self.end(out),
                    // The first signal has spared the program's workers.
                    Stopping::Asked(_) => out.push(RankEffect::Terminate(Signal::TERM)),
                    _ => self.terminate(now, Signal::TERM, out),
                }
            }
            RankInput::Cleared => self.end(out),
            RankInput::Finalized
            | RankInput::Aborted { .. }
            | RankInput::Garbled(_)
            | RankInput::Disconnected => {}
        }
    }

    fn wake(&mut self, now: Time, out: &mut Out) {
        if self.withheld_until().is_some_and(|until| until <= now) {
            self.release(now, out);
        }
        if self.get_conditional_stop_time().is_some_and(|at| at <= now)
            && let Some((end, _)) = self.conditional_stop.take()
        {
            self.stop(now, end, StopMode::default(), out);
        }
        match (&mut self.stopping, &self.life) {
            (Stopping::Leaving(at) | Stopping::Asked(at), _) if *at <= now => {
                (*at, self.is_sampling) = (now + SAMPLE_INTERVAL, true);
                out.push(RankEffect::Sample);
            }
            (Stopping::Killed(at), life) if *at <= now => {
                let pid = if let Life::Running { pid } = life { *pid } else { 0 };
                out.push(RankEffect::Update(StateUpdate::Unkillable { pid }));
                let (end, since) = self.judge_exit(now, ExitStatus::Signal(Signal::KILL), false);
                self.judge(now, since, end, String::new(), out);
                self.end(out);
            }
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Time> {
        let step = match self.stopping {
            Stopping::No => None,
            Stopping::Leaving(at) | Stopping::Asked(at) | Stopping::Killed(at) => Some(at),
        };
        [step, self.withheld_until(), self.get_conditional_stop_time()].into_iter().flatten().min()
    }
}

#[cfg(test)]
mod tests;
