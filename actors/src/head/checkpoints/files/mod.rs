//! Checkpoints that the program writes itself. They share the ledger, the wishes and the schedule
//! with those of the SDK.
//!
//! `asking` gets the program to write one. `capture` follows the files that the daemons report,
//! through `series`, `order`, `version` and `rewrite`, and `sealing` commits those that are proven.
//! `completion` decides whether an exit was a stop or the end, `resuming` chooses the checkpoint
//! that an epoch begins with, and `hook` runs the user's command before that epoch.

mod asking;
mod capture;
mod completion;
mod hook;
mod kernels;
mod order;
mod resuming;
mod rewrite;
mod sealing;
mod series;
mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    CheckpointId, Epoch, EventKind, FileCommand, FilePolicy, FileReport, FileRequest, FileSet,
    HostId, HostSet, Lane, Seq, Severity, ToDaemon, exit,
};

use self::asking::Asking;
pub use self::asking::Lookup;
use self::capture::Capture;
use self::completion::Completion;
use self::hook::HookState;
use self::kernels::Kernels;
use self::resuming::Choice;
pub use self::resuming::RestorePlan;
pub use self::sealing::SETS_KEPT;
use self::sealing::{KnownSet, Recording};
use self::series::IdCounter;
use self::version::Conditions;
use crate::head::recovery::{Ending, Phase};
use crate::head::{Head, HeadEffect, Out};

/// Work for the head's driver, which answers each with an [`Outcome`]. It does the work on files
/// in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    /// Make the request's file, or start its command.
    Ask(Epoch),
    /// Remove the request's file, if it is the one that was made.
    Withdraw {
        only_if_seen: bool,
    },
    /// Store the seals of `sets`, oldest first, and delete all others but those of `kept`.
    Record {
        sets: Vec<(CheckpointId, Arc<FileSet>)>,
        kept: Vec<Seq>,
    },
    /// Delete the private copies that are not `kept`, except this job's with an id above `max_id`.
    RemoveCopies {
        kept: Vec<String>,
        max_id: u64,
    },
    Restore(Box<RestorePlan>),
    /// Run the command of `--before-restart` for this epoch.
    RunHook {
        epoch: Epoch,
        checkpoint: Option<OsString>,
    },
    /// Run the command of `--finished-if`.
    TestCompletion(Epoch),
}

#[derive(Clone, Debug)]
pub enum ErrandOutput {
    None,
    Withdrawn(Lookup),
    /// With the set as it is now, and a message for each file that was moved.
    Restored {
        set: Option<Arc<FileSet>>,
        messages: Vec<String>,
    },
    /// The set is damaged, and nothing was moved.
    Rejected(String),
    Tested {
        is_finished: bool,
    },
}

#[derive(Clone, Debug)]
pub enum Outcome {
    Done(Errand, Result<ErrandOutput, String>),
    /// The request's command has ended badly, some time after it was started.
    CommandFailed(Epoch, String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Files {
    /// One for each entry of the ledger.
    sets: BTreeMap<Seq, KnownSet>,
    /// The checkpoint that the program has last read or written, with its [`KnownSet::depth`].
    latest: Option<(Arc<FileSet>, u32)>,
    /// The greatest such number so far. Work that is only done again renews no restart budget.
    furthest: u32,
    /// Those that are under way.
    pub errands: Vec<Errand>,
    recording: Recording,
    ids: IdCounter,
    /// The program leaves a checkpoint intact until the next one is proven.
    skips_copies: bool,
    /// The pattern has matched a file that the job wrote.
    has_matched: bool,
    has_reported_no_match: bool,
    /// The sets that other programs have written.
    foreign_names: BTreeSet<String>,
    /// How many epochs in a row stopped on request with nothing new.
    fruitless_stops: u32,
    /// Whether the program's stops have had a status other than 0. The other kind is then no stop.
    stops_with_error_status: Option<bool>,
    /// How many checkpoints were passed over for failed resumes since the last progress.
    fallback_count: u32,
    is_cleaned_up: bool,
    epoch: ThisEpoch,
}

#[derive(Default, Serialize, Deserialize)]
struct ThisEpoch {
    asking: Asking,
    capture: Capture,
    completion: Completion,
    has_advanced: bool,
    /// Once all ranks have ended, the hosts that may have more to say of their files.
    unflushed: Option<HostSet>,
    has_crashed_rank: bool,
    kernels: Kernels,
    choice: Choice,
    hook: HookState,
}

impl Head {
    pub(in crate::head) fn file_policy(&self) -> Option<&FilePolicy> {
        self.job.checkpoints.files.as_ref()
    }

    fn files(&mut self) -> &mut Files {
        &mut self.checkpoints.files
    }

    fn send_on_errand(&mut self, errand: Errand, out: &mut Out) {
        self.files().errands.push(errand.clone());
        out.push(HeadEffect::Errand(errand));
    }

    pub(super) fn tend_files(&mut self, out: &mut Out) {
        self.decide_origin(out);
        if self.files().epoch.kernels.hosts.is_empty() {
            self.files().epoch.kernels.hosts = self.seating().into_keys().collect();
        }
        self.record_exits();
        self.flush_files(out);
        self.poll_capture(out);
        self.poll_completion(out);
        self.tend_request(out);
        match self.phase {
            Phase::Running => self.resume_after_stop(out),
            Phase::Launching | Phase::Placing { .. } => self.choose_files(out),
            Phase::Draining(Ending { exit, .. }) => self.clean_up_files(exit, out),
            Phase::Stopping { .. } | Phase::Done(_) => {}
        }
    }

    fn flush_files(&mut self, out: &mut Out) {
        let is_over = self.orders.plan.is_some() && self.is_over(&self.ranks());
        if is_over && self.files().epoch.unflushed.is_none() {
            let hosts: HostSet = self.seating().into_keys().collect();
            let flush = ToDaemon::Files(self.epoch(), FileCommand::Flush);
            hosts.iter().for_each(|host| self.write(host, Lane::Control, flush.clone(), out));
            self.files().epoch.unflushed = Some(hosts);
            self.withdraw_request(out);
        }
    }

    fn is_flushed(&self) -> bool {
        match &self.checkpoints.files.epoch.unflushed {
            Some(hosts) => hosts.is_subset(&self.orders.lost),
            None => self.orders.plan.is_none(),
        }
    }

    /// Whether the epoch is over, all its files are dealt with, and no request is left behind.
    fn is_capture_finished(&self) -> bool {
        let Files { errands, epoch, .. } = &self.checkpoints.files;
        // A job that is ending does not wait for the user's commands.
        let is_command =
            |errand: &Errand| matches!(errand, Errand::RunHook { .. } | Errand::TestCompletion(_));
        self.is_flushed() && errands.iter().all(is_command) && epoch.capture.is_idle()
    }

    /// Whether the restart files give the job no reason to go on.
    pub(in crate::head) fn files_are_settled(&self) -> bool {
        let is_decided = self.checkpoints.files.epoch.completion.is_finished();
        self.file_policy().is_none()
            || self.is_capture_finished() && (is_decided || !matches!(self.phase, Phase::Running))
    }

    fn build_conditions(&self) -> Conditions {
        let kernels = &self.checkpoints.files.epoch.kernels;
        let (hosts, lost_hosts) = (kernels.hosts.clone(), &kernels.hosts & &self.orders.lost);
        let has_many_kernels = kernels.are_many(&lost_hosts);
        let Files { epoch, errands, .. } = &self.checkpoints.files;
        let is_running = matches!(self.phase, Phase::Running);
        let has_exited = self.is_flushed()
            && lost_hosts.is_empty()
            && !errands.iter().any(|errand| matches!(errand, Errand::Withdraw { .. }));
        let is_finished = has_exited
            && !epoch.has_crashed_rank
            && self.ranks().is_subset(&self.progress.finished);
        let is_clean_stop = has_exited
            && !epoch.has_crashed_rank
            && self.progress.failed.is_subset(&epoch.completion.deferred_ranks)
            && (self.get_lookup() != Lookup::Unseen || epoch.capture.was_stopped());
        Conditions {
            hosts,
            lost_hosts,
            has_many_kernels,
            has_many_ranks: self.launched_ranks().len() > 1,
            accepts_shape: is_finished || is_running && !self.checkpoints.wishes.is_empty(),
            // Such a program may write the tree piecemeal, and complete it only when it stops.
            accepts_rewritten_tree: !matches!(
                self.request(),
                Some(FileRequest::File(_) | FileRequest::Command(_))
            ),
            is_epoch_ending: !is_running
                || !self.progress.failed.is_empty()
                || epoch.unflushed.is_some(),
            is_finished,
            is_clean_stop,
        }
    }

    pub(in crate::head) fn handle_file_report(
        &mut self,
        host: HostId,
        epoch: Epoch,
        report: FileReport,
        out: &mut Out,
    ) {
        if epoch != self.epoch() {
            return self.drop_stale("a report on a file");
        }
        let host_name = self.roster.name(host).to_owned();
        let request = self.get_pending_request();
        let files = self.files();
        let is_flushed = files.epoch.unflushed.as_ref().is_some_and(|hosts| !hosts.contains(host));
        match report {
            FileReport::Watching(kernel) => files.epoch.kernels.add_host(host, kernel),
            FileReport::CannotWatch(error) => {
                let reason = format!("{host_name} cannot watch the checkpoint files: {error}");
                self.end_job(Ending::because(exit::FAILED, reason), false);
            }
            // Later changes are the head's own, as it prepares the next epoch.
            FileReport::Activity(..) if is_flushed => {}
            FileReport::Activity(name, activity) => {
                files.has_matched = true;
                if files.epoch.kernels.is_reporter(host) || name.rank.is_some() {
                    files.epoch.capture.handle_activity(
                        host,
                        &name,
                        &activity,
                        request,
                        &mut files.ids,
                    );
                    self.update_known_sets(&name, &activity, out);
                } else {
                    files.epoch.capture.handle_repeated_activity(host, &name, &activity, request);
                }
            }
            FileReport::Foreign(name) => {
                if files.foreign_names.is_empty() {
                    let message = format!(
                        "{name:?} is not a checkpoint of this job, since another program on {host_name} \
                         writes it; make --checkpoint-files match only this job's files"
                    );
                    self.emit_file_warning(message, out);
                }
                self.files().foreign_names.insert(name);
            }
            FileReport::Overflowed => files.epoch.capture.invalidate_versions(),
            FileReport::Signalled { is_stop, is_caught } => {
                files.epoch.capture.record_signal(host, is_stop, is_caught);
            }
            FileReport::Inspected { request_id, rank, result } => {
                let error = files.epoch.capture.record_inspection(host, (rank, request_id), result);
                if let Some(error) = error {
                    self.checkpoint_failed(self.next_seq(), &format!("{host_name} {error}"), out);
                }
            }
            FileReport::Flushed { is_clean } => {
                files.epoch.has_crashed_rank |= !is_clean;
                files.epoch.unflushed.iter_mut().for_each(|hosts| hosts.remove(host));
            }
        }
    }

    pub(in crate::head) fn errand_done(&mut self, outcome: Outcome, out: &mut Out) {
        let (errand, result) = match outcome {
            Outcome::Done(errand, result) => (errand, result),
            Outcome::CommandFailed(epoch, _) if epoch != self.epoch() => return,
            Outcome::CommandFailed(_, error) => return self.request_failed(&error, out),
        };
        let errands = &mut self.files().errands;
        if let Some(index) = errands.iter().position(|pending| *pending == errand) {
            errands.remove(index);
        }
        match (errand, result) {
            (Errand::Ask(epoch), Err(error)) if epoch == self.epoch() => {
                self.request_failed(&error, out);
            }
            (Errand::Withdraw { only_if_seen }, Ok(ErrandOutput::Withdrawn(lookup))) => {
                self.record_lookup(lookup, only_if_seen);
            }
            (Errand::Withdraw { .. }, Err(error)) => {
                let reason = format!("{error}, and the program would stop again at once");
                self.end_job(Ending::because(exit::FAILED, reason), false);
            }
            (Errand::Record { sets, .. }, result) => {
                let seq = sets.last().map_or(Seq(0), |(id, _)| id.seq);
                self.recorded(seq, result.map(drop), out);
            }
            (Errand::Restore(_), result) => self.finish_restore(result, out),
            (Errand::RunHook { .. }, result) => self.finish_restart_hook(result.map(drop)),
            (Errand::TestCompletion(epoch), result) if epoch == self.epoch() => {
                self.finish_completion_test(result, out);
            }
            _ => {}
        }
    }

    fn emit_file_warning(&self, message: String, out: &mut Out) {
        self.tell(EventKind::CheckpointRejected, Severity::Warning, message).say(out);
    }

    fn format_pattern(&self) -> String {
        format!("{:?}", self.file_policy().map_or("", |policy| &policy.pattern))
    }

    fn next_seq(&self) -> Seq {
        Seq(self.checkpoints.last_seq.0 + 1)
    }
}
