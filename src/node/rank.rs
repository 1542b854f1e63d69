//! A rank's actor on Linux: its process, with the pipes and the socket that lead from it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use actix::Actor;
use stanchion_actors::{
    DaemonInput, Outside, RankActor, RankEffect, RankInput, RankMachine, StateUpdate,
};
use stanchion_protocol::{
    ExitStatus, OnFailure, OomKill, Proc, Question, Rank, RankSet, Request, Signal, Stream, Time,
};

use super::Mailbox;
use super::stage::Stage;
use super::stdin_feeder::StdinFeeder;
use crate::os::children::Started;
use crate::os::process_tree::{ProcessTree, Recipients};
use crate::os::{clock, processes, signals, usage};
use crate::pmi::{Desk as _, Running, torch};
use crate::streams::tap;

/// Time for a `tee` to pass on the last output of a program that was stopped.
const PIPE_READER_TIMEOUT: Duration = Duration::from_millis(250);
/// These act on processes alike, whatever handlers they have.
const GROUP_SIGNALS: [Signal; 4] = [Signal::KILL, Signal::STOP, Signal::TSTP, Signal::CONT];

struct Process {
    proc: Proc,
    stage: Rc<Stage>,
    /// For as long as its group may have members.
    pid: Cell<Option<u32>>,
    doomed: Cell<Option<bool>>,
    /// Of the signal that began the grace period.
    recipients: RefCell<Rc<Recipients>>,
    has_exited: Cell<bool>,
    has_sent_sigkill: Cell<bool>,
}

struct RankDriver(Rc<Process>);

pub fn start(stage: Rc<Stage>, proc: Proc) {
    let (desk, job) = (stage.desk.clone(), stage.job.clone());
    let span = tracing::error_span!(parent: None, "rank", name = %format_args!("{}.{proc}", job.id.short()));
    let (pid, doomed, recipients, has_exited, has_sent_sigkill) = Default::default();
    let process = Process { proc, stage, pid, doomed, recipients, has_exited, has_sent_sigkill };
    RankActor::create(|context| {
        desk.ranks.borrow_mut().insert(proc, Mailbox::of(context));
        RankActor::new(RankMachine::new(proc, &job), RankDriver(process.into()), span)
    });
    desk.tell_rank(proc, RankInput::Launch);
}

impl Outside<RankMachine> for RankDriver {
    fn now(&self) -> Time {
        clock::now()
    }

    fn carry_out(&mut self, effect: RankEffect) {
        let Process { proc, stage, pid, .. } = &*self.0;
        if matches!(effect, RankEffect::Signal(_) | RankEffect::Terminate(_)) {
            stage.record_held_files();
        }
        match (effect, pid.get()) {
            (RankEffect::Spawn, _) => _ = actix::spawn(self.0.clone().attend()),
            (RankEffect::Signal(signal), Some(pid)) if GROUP_SIGNALS.contains(&signal) => {
                signals::send_to_group(pid, signal)
            }
            (RankEffect::Signal(signal), Some(pid)) => {
                ProcessTree::read(pid).select_for_notification(signal).send_signal(pid, signal)
            }
            (RankEffect::Terminate(signal), Some(pid)) => self.0.terminate(pid, signal),
            (RankEffect::Sample, pid) => {
                let mut sample = pid.map(usage::sample_session).unwrap_or_default();
                sample.is_wrapper_left = stage.pmi.is_wrapper_left(proc.rank);
                let stderr = stage.pmi.get_stderr(proc.rank);
                let last_words = stderr.map(|tap| tap.last_words()).unwrap_or_default();
                self.0.tell(RankInput::Sampled { sample, last_words });
            }
            (RankEffect::Signal(_) | RankEffect::Terminate(_), None) => {}
            (RankEffect::Update(update), _) => {
                if matches!(update, StateUpdate::Ended(_)) {
                    stage.desk.ranks.borrow_mut().remove(proc);
                }
                stage.desk.daemon.send(DaemonInput::Rank(*proc, update));
            }
        }
    }
}

impl Process {
    fn tell(&self, input: RankInput) {
        self.stage.desk.tell_rank(self.proc, input);
    }

    fn terminate(&self, pid: u32, signal: Signal) {
        let is_first_signal = self.doomed.get().is_none();
        self.doomed.update(|known| known.or_else(|| Some(processes::is_dying(pid))));
        if signal == Signal::KILL {
            self.has_sent_sigkill.set(true);
            // A handler may have left the process group.
            let recipients = self.recipients.take();
            let is_in_rank = |handler: &&u32| processes::is_in_session(**handler, pid);
            let handlers = recipients.handlers.iter().filter(is_in_rank);
            handlers.for_each(|handler| signals::send(*handler, signal));
        }
        if signal == Signal::KILL || self.has_exited.get() {
            signals::send_to_group(pid, signal);
        } else {
            let tree = ProcessTree::read(pid);
            if is_first_signal && self.has_crashed_in_wrapper(&tree) {
                self.doomed.set(Some(true));
                return self.tell(RankInput::CrashedInWrapper);
            }
            let signal = tree.select_stop_signal(signal);
            let recipients = tree.select_for_stop(signal);
            recipients.send_signal(pid, signal);
            self.recipients.replace(recipients.into());
        }
        signals::send_to_group(pid, Signal::CONT);
    }

    /// The death of an MPI process shows in its connection. That of another program shows only in
    /// its core dump, or in its shell's message.
    fn has_crashed_in_wrapper(&self, tree: &ProcessTree) -> bool {
        let (pmi, rank) = (&self.stage.pmi, self.proc.rank);
        tree.is_dumping_in_wrapper()
            || tree.is_wrapper()
                && !pmi.has_mpi_process(rank)
                && pmi.get_stderr(rank).is_some_and(|tap| tap.has_recent_crash_message())
    }

    /// A wrapper may die of a signal that the program inside it is still handling.
    async fn wait_for_handlers(&self) {
        let (children, recipients) =
            (&self.stage.desk.worker.children, self.recipients.borrow().clone());
        children.wait_for_exit(&recipients.handlers).await;
        let readers = children.wait_for_exit(&recipients.pipe_readers);
        _ = tokio::time::timeout(PIPE_READER_TIMEOUT, readers).await;
    }

    fn find_oom_kill(&self, status: ExitStatus) -> Option<OomKill> {
        let got_sigkill = status == ExitStatus::Signal(Signal::KILL)
            || status == ExitStatus::Code(Signal::KILL.exit_status());
        let is_stopped = self.doomed.get() == Some(false) && !got_sigkill;
        if status == ExitStatus::Code(0) || is_stopped || self.has_sent_sigkill.get() {
            return None;
        }
        self.stage.desk.oom_monitor.attribute_kill(got_sigkill)
    }

    async fn attend(self: Rc<Self>) {
        if let Some(watching) = self.stage.prepared.watching.get() {
            watching.cancelled().await;
        }
        let children = &self.stage.desk.worker.children;
        let (mut started, status) = match self.stage.start(self.proc).await {
            Ok(started) => started,
            Err(error) => return self.tell(RankInput::SpawnFailed(error)),
        };
        let (pid, _lifeline) = (started.pid, started.lifeline.take());
        self.pid.set(Some(pid));
        self.tell(RankInput::Spawned { pid });
        let feeder = started
            .stdin
            .take()
            .map(|pipe| StdinFeeder::start(self.stage.clone(), self.proc, pipe));
        let ends = self
            .connect(started)
            .inspect_err(|error| self.tell(RankInput::Garbled(error.to_string())));
        let is_master = self.proc.rank == Rank(0);
        let lookout = (is_master && self.stage.job.recovery.on_failure == OnFailure::Replace)
            .then(|| actix::spawn(self.clone().report_rendezvous()));
        let recorder = self.stage.is_first_of_program(self.proc.rank).then(|| {
            let policy = self.stage.job.recovery.on_failure;
            // An early sample would compete with a restart, and the first epoch has taken it.
            let samples_early =
                matches!(policy, OnFailure::Restart | OnFailure::Replace) && self.proc.epoch.0 == 0;
            actix::spawn(self.stage.program_files.clone().record_mappings(pid, samples_early))
        });
        let Ok(status) = status.await else { return };
        recorder.inspect(|recorder| recorder.abort());
        feeder.iter().for_each(StdinFeeder::sample_reads);
        lookout.inspect(|lookout| lookout.abort());
        self.has_exited.set(true);
        let oom_kill = self.find_oom_kill(status);
        // Beyond SIGKILL, the rank's own timeout for an unkillable process applies.
        self.wait_for_handlers().await;

        self.stage.sdk.hear_out(self.proc);
        let mut last_words = String::new();
        if let Ok(Running { stdout, stderr, .. }) = ends {
            for tap in [&stdout, &stderr] {
                match status {
                    ExitStatus::Code(0..=128) => tap.flush(),
                    _ => tap.flush_truncated(),
                }
            }
            self.stage.pmi.hear_out(self.proc.rank, status).await;
            last_words = tap::quote_error(&stdout, &stderr, false);
            if self.stage.job.reports_exits {
                self.remark(
                    &stderr,
                    match status {
                        ExitStatus::Code(code) => format!("has exit code {code}"),
                        ExitStatus::Signal(signal) => format!("was ended by {signal}"),
                    },
                );
            }
        }
        let (doomed, remains) = (self.doomed.get().unwrap_or(false), signals::group_exists(pid));
        self.tell(RankInput::Exited { status, doomed, remains, last_words, oom_kill });
        if remains {
            children.group_ended(pid).await;
            self.tell(RankInput::Cleared);
        }
        self.pid.set(None);
        if let Some(feeder) = feeder {
            feeder.stop();
        }
    }

    /// Only so can the head know that these ranks cannot be replaced alone.
    async fn report_rendezvous(self: Rc<Self>) {
        torch::store_opened(torch::master_port(&self.stage.job, &self.stage.plan)).await;
        drop(self.stage.desk.ask(self.proc, Request::Ask(Question::RendezvousOpened)));
    }

    fn remark(&self, stderr: &tap::Tap, news: String) {
        stderr.remark(&format!("rank {} on {} {news}", self.proc.rank, self.stage.seat.name));
    }

    fn connect(&self, started: Started) -> std::io::Result<Running> {
        let Stage { plan, seat, outflow, pmi, .. } = &*self.stage;
        let longest = tap::longest_line(plan.ranks().len(), seat.ranks.len());
        let stdout = outflow.tap(self.proc, Stream::Stdout, started.stdout, longest)?;
        let stderr = outflow.tap(self.proc, Stream::Stderr, started.stderr, longest)?;
        if self.stage.job.reports_bindings {
            let cpus = self.stage.cpus(self.proc.rank).ok().flatten();
            self.remark(
                &stderr,
                cpus.map_or("is not bound".into(), |cpus| {
                    format!("is bound to CPUs {}", RankSet::from_iter(cpus.into_iter().map(Rank)))
                }),
            );
        }
        let running = Running { pid: started.pid, speaker: None, stdout, stderr };
        started.socket.map(|socket| pmi.serve(self.proc, socket, running.clone())).transpose()?;
        Ok(running)
    }
}
