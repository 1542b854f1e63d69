//! Whether a program that exits has finished, has stopped on request, or has failed.
//!
//! Many programs answer a request by saving and exiting, with status 0 or another, while their
//! work is unfinished. The status alone cannot tell these cases apart.

use serde::{Deserialize, Serialize};
use stanchion_protocol::{End, FileRequest, RankSet, Seq, Time, exit};

use super::{Errand, ErrandOutput, Lookup};
use crate::head::blame::Evidence;
use crate::head::recovery::{Ending, Phase};
use crate::head::{Head, Out};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum State {
    #[default]
    Undecided,
    Testing,
    Finished,
    Stopped,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Completion {
    state: State,
    /// Exits that are failures unless they turn out to be responses, and the time of the first.
    deferred_failures: Vec<Evidence>,
    deferred_since: Time,
    pub deferred_ranks: RankSet,
    /// The newest checkpoint was begun after a request.
    pub has_response: bool,
}

impl Completion {
    pub fn is_finished(&self) -> bool {
        self.state == State::Finished
    }

    pub fn is_stopped(&self) -> bool {
        self.state == State::Stopped
    }
}

impl Head {
    fn completion(&mut self) -> &mut Completion {
        &mut self.files().epoch.completion
    }

    /// Holds back an exit that may be a response to a request, so that the other ranks can finish
    /// their parts of the save. Returns any other failure.
    pub(in crate::head) fn defer_possible_stop(&mut self, evidence: Evidence) -> Option<Evidence> {
        let is_exit = match evidence.own_end() {
            Some(End::ExitedNonZero(_) | End::EndedWithoutFinalizing | End::CalledAbort(_)) => true,
            Some(End::KilledBySignal(signal)) => {
                self.request() == Some(&FileRequest::Signal(*signal))
            }
            _ => false,
        };
        let may_have_stopped =
            self.is_stop_possible() || self.files().epoch.asking.may_have_stopped;
        let is_exit = is_exit && self.files().stops_with_error_status != Some(false);
        if !(is_exit && may_have_stopped && matches!(self.phase, Phase::Running)) {
            return Some(evidence);
        }
        let now = self.now;
        self.files().epoch.asking.may_have_stopped = true;
        let completion = self.completion();
        if completion.deferred_failures.is_empty() {
            completion.deferred_since = now;
        }
        completion.deferred_ranks |= &evidence.ranks();
        completion.deferred_failures.push(evidence);
        None
    }

    /// Returns the time by which the remaining ranks must follow one that has exited.
    pub(super) fn compute_stop_deadline(&self) -> Option<Time> {
        let epoch = &self.checkpoints.files.epoch;
        if epoch.completion.deferred_failures.is_empty() || epoch.unflushed.is_some() {
            return None;
        }
        // No peer waits for a rank that has left MPI in good order.
        let is_finalized = epoch.completion.deferred_failures.iter().all(Evidence::is_finalized);
        let timeout = match is_finalized || epoch.capture.is_saving() {
            true => self.job.checkpoints.timeout.max(self.job.grace),
            false => self.job.grace,
        };
        Some(epoch.completion.deferred_since + timeout)
    }

    pub(super) fn poll_completion(&mut self, out: &mut Out) {
        let is_overdue = self.compute_stop_deadline().is_some_and(|deadline| deadline <= self.now);
        if is_overdue || !matches!(self.phase, Phase::Running) {
            return self.report_deferred_failures(out);
        }
        if self.completion().state != State::Undecided || !self.is_capture_finished() {
            return;
        }
        let has_response = self.completion().has_response && self.get_lookup() != Lookup::Unseen;
        if !self.completion().deferred_failures.is_empty() {
            if !has_response || self.files().epoch.has_crashed_rank {
                return self.report_deferred_failures(out);
            }
            self.completion().deferred_failures.clear();
            self.files().stops_with_error_status = Some(true);
            self.completion().state = State::Stopped;
        } else if !self.orders.killed.is_empty() {
            self.completion().state = State::Finished;
        } else if self.file_policy().is_some_and(|policy| policy.completion_test.is_some()) {
            self.completion().state = State::Testing;
            self.send_on_errand(Errand::TestCompletion(self.epoch()), out);
        } else {
            self.classify_successful_exit(has_response, out);
        }
    }

    fn report_deferred_failures(&mut self, out: &mut Out) {
        let completion = self.completion();
        if !completion.deferred_failures.is_empty() {
            completion.deferred_ranks = RankSet::new();
        }
        for evidence in std::mem::take(&mut completion.deferred_failures) {
            self.fault(evidence, out);
        }
    }

    /// Every rank has exited with status 0, and the user has declared no completion test.
    fn classify_successful_exit(&mut self, has_response: bool, out: &mut Out) {
        let (exit, doubt) = match self.get_lookup() {
            Lookup::Unseen => return self.record_finish(out),
            // A wrapper has hidden a crash, so work is left.
            _ if self.files().epoch.has_crashed_rank => {
                return self.completion().state = State::Stopped;
            }
            _ if !has_response && self.files().stops_with_error_status == Some(true) => {
                return self.record_finish(out);
            }
            _ if !has_response => {
                (exit::LOST, format!("without writing a new {}", self.format_pattern()))
            }
            Lookup::Unknown => (exit::STOPPED, "that it may not have seen".into()),
            Lookup::Seen if self.is_last_save_late() => {
                (exit::STOPPED, "and saved long after it".into())
            }
            Lookup::Seen => {
                self.files().stops_with_error_status.get_or_insert(false);
                return self.completion().state = State::Stopped;
            }
        };
        let reason = format!(
            "cannot tell whether the program has finished or stopped: it exited with status 0 \
             after a request {doubt}\n  declare a completion test with --finished-if; if work is \
             left, --resume goes on from the newest checkpoint"
        );
        self.end_job(Ending::because(exit, reason), false);
    }

    fn record_finish(&mut self, out: &mut Out) {
        self.completion().state = State::Finished;
        self.deny_wishes(Seq(u32::MAX), "the program has finished", out);
    }

    pub(super) fn finish_completion_test(
        &mut self,
        result: Result<ErrandOutput, String>,
        out: &mut Out,
    ) {
        match result {
            Ok(ErrandOutput::Tested { is_finished: true }) => self.record_finish(out),
            Ok(_) => self.completion().state = State::Stopped,
            Err(error) => self.end_job(Ending::because(exit::FAILED, error), false),
        }
    }

    /// Starts the next epoch of a program that has stopped, unless a wish has ended this one.
    pub(super) fn resume_after_stop(&mut self, out: &mut Out) {
        if !self.completion().is_stopped() || !self.is_capture_finished() {
            return;
        }
        let files = self.files();
        files.fruitless_stops =
            if files.epoch.has_advanced { 0 } else { files.fruitless_stops + 1 };
        let why = format!("the program stopped without writing a new {}", self.format_pattern());
        self.deny_wishes(self.next_seq(), &why, out);
        if self.files().fruitless_stops > 1 {
            self.end_job(Ending::because(exit::LOST, format!("giving up: twice {why}")), false);
        }
        _ = self.restart_on_request(None);
    }
}
