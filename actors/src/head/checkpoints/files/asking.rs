//! Asking the program for a checkpoint, and following what it does about the request.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{EventKind, FileRequest, Seq, Severity, Time};

use super::Errand;
use super::capture::PendingRequest;
use crate::head::recovery::Phase;
use crate::head::story::span;
use crate::head::{Head, Out};

/// Before a program is stopped at its checkpoint or asked again, it has this long to exit.
const TIME_TO_LEAVE: Duration = Duration::from_secs(1);
/// A signal would kill a program that has yet to install its handler.
const TIME_TO_START: Duration = Duration::from_secs(1);
const MIN_RESPONSE_TIME: Duration = Duration::from_millis(350);
/// A program that has answered so many signals or commands in one epoch is not stopped by them. One
/// or two of its files may have come of their own accord.
const PROOF_OF_GOING_ON: u32 = 3;

/// Whether the program has noticed a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lookup {
    #[default]
    Unseen,
    Unknown,
    Seen,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Asking {
    /// Since when the head has been waiting for an answer.
    open: Option<Time>,
    /// The time of the oldest request that no save has followed yet.
    unanswered_since: Option<Time>,
    /// Versions from this id on have begun after the last request.
    min_version_id: u64,
    /// The same for the oldest wish that is still waiting.
    wish_version_id: Option<u64>,
    answered: Option<Time>,
    answers: u32,
    last_request: Time,
    /// How many saves had begun at the last poll, and when the last of them did.
    version_count: u32,
    last_save: Time,
    has_made_file: bool,
    /// Of the request's file, since the program last ran without a request.
    file_lookup: Lookup,
    announced_seq: Seq,
    /// How many ranks had ended at the last poll.
    ended_count: u32,
    /// A rank has exited while a request could have been its reason.
    pub may_have_stopped: bool,
}

impl Head {
    pub(super) fn request(&self) -> Option<&FileRequest> {
        self.file_policy()?.request.as_ref()
    }

    fn asking(&mut self) -> &mut Asking {
        &mut self.files().epoch.asking
    }

    pub(in crate::head::checkpoints) fn must_wait_for_files(&self) -> bool {
        self.file_policy().is_some() && self.request().is_none()
    }

    /// A program that stopped with nothing new may be at its end, and is left in peace to show it.
    pub(in crate::head::checkpoints) fn time_to_finish(&self) -> Duration {
        let files = &self.checkpoints.files;
        let may_be_done = files.fruitless_stops > 0 && !files.epoch.has_advanced;
        if may_be_done { self.job.checkpoints.timeout } else { Duration::ZERO }
    }

    fn goes_on_when_asked(&self) -> bool {
        // A file may have been withdrawn before the program saw it.
        !matches!(self.request(), Some(FileRequest::File(_)))
            && self.checkpoints.files.epoch.asking.answers >= PROOF_OF_GOING_ON
    }

    /// Whether an exit now could be the program's response to a request.
    pub(super) fn is_stop_possible(&self) -> bool {
        let asking = &self.checkpoints.files.epoch.asking;
        let is_recent = |time: Time| self.now < time + self.job.checkpoints.timeout;
        (asking.unanswered_since.is_some() || asking.answered.is_some_and(is_recent))
            && !self.goes_on_when_asked()
    }

    pub(super) fn get_pending_request(&self) -> PendingRequest {
        let may_have_stopped = self.checkpoints.files.epoch.asking.may_have_stopped;
        match self.request() {
            _ if !self.is_stop_possible() && !may_have_stopped => PendingRequest::None,
            Some(FileRequest::Signal(_)) => PendingRequest::BySignal,
            _ => PendingRequest::ByFileOrCommand,
        }
    }

    /// Returns whether the program has noticed the request during which it exited.
    pub(super) fn get_lookup(&self) -> Lookup {
        let epoch = &self.checkpoints.files.epoch;
        match self.request() {
            _ if !epoch.asking.may_have_stopped => Lookup::Unseen,
            Some(FileRequest::File(_)) => epoch.asking.file_lookup,
            Some(FileRequest::Signal(_)) if !epoch.capture.is_any_signal_caught() => Lookup::Unseen,
            _ => Lookup::Seen,
        }
    }

    fn next_request(&self) -> Option<Time> {
        let (all, epoch) = (&self.checkpoints, &self.checkpoints.files.epoch);
        self.request()?;
        let is_exiting = epoch.asking.may_have_stopped || epoch.unflushed.is_some();
        if epoch.asking.open.is_some() || is_exiting || !self.can_be_asked() {
            return None;
        }
        let desired_time = if all.wishes.is_empty() {
            self.next_periodic_checkpoint()?
        } else if all.wishes.iter().any(|wish| wish.from <= all.last_seq) {
            return None;
        } else if let Some(answered) = epoch.asking.answered
            && epoch.asking.wish_version_id.is_some_and(|id| id <= epoch.asking.min_version_id)
        {
            // The start of a second save proves that the first is complete.
            (!epoch.capture.is_saving()).then_some(answered + TIME_TO_LEAVE)?
        } else {
            Time::ZERO
        };
        let is_signal = matches!(self.request(), Some(FileRequest::Signal(_)));
        Some(desired_time.max(if is_signal {
            self.epoch_began + TIME_TO_START
        } else {
            Time::ZERO
        }))
    }

    /// Until when a wish that stops the ranks waits for them to stop by themselves.
    fn leaves_until(&self) -> Option<Time> {
        let all = &self.checkpoints;
        let halts = all.briefing.halt.is_some_and(|seq| seq <= all.last_seq);
        let may_leave =
            halts && matches!(self.phase, Phase::Running) && all.files.epoch.asking.answers < 2;
        let until = all.files.epoch.asking.answered? + TIME_TO_LEAVE;
        (may_leave && self.now < until).then_some(until)
    }

    pub(in crate::head::checkpoints) fn request_deadline(&self) -> Option<Time> {
        let epoch = &self.checkpoints.files.epoch;
        let overdue = epoch.asking.open.map(|since| since + self.job.checkpoints.timeout);
        let overdue = overdue.filter(|_| epoch.unflushed.is_none());
        let deadlines =
            [overdue, self.next_request(), self.leaves_until(), self.compute_stop_deadline()];
        deadlines.into_iter().flatten().min()
    }

    pub(super) fn record_exits(&mut self) {
        let is_stop_possible = self.is_stop_possible() && matches!(self.phase, Phase::Running);
        let ended_count = self.progress.ended.len();
        let (now, version_count) = (self.now, self.files().epoch.capture.count_versions());
        let asking = self.asking();
        if std::mem::replace(&mut asking.version_count, version_count) < version_count {
            asking.last_save = now;
        }
        if std::mem::replace(&mut asking.ended_count, ended_count) < ended_count {
            asking.may_have_stopped |= is_stop_possible;
        }
        // Only a save that begins after a wish can grant it.
        let all = &mut self.checkpoints;
        let is_waiting = all.wishes.iter().any(|wish| wish.from > all.last_seq);
        let version_id = &mut all.files.epoch.asking.wish_version_id;
        *version_id = is_waiting.then(|| version_id.unwrap_or(all.files.ids.0 + 1));
    }

    pub(super) fn tend_request(&mut self, out: &mut Out) {
        let (now, timeout) = (self.now, self.job.checkpoints.timeout);
        let is_running = matches!(self.phase, Phase::Running);
        let is_over = self.files().epoch.unflushed.is_some();
        if is_over && self.is_capture_finished() || !is_running && !is_over {
            self.cut_request_short(out);
        } else if !is_over && self.asking().open.is_some_and(|since| since + timeout <= now) {
            let (pattern, limit) = (self.format_pattern(), span(timeout));
            let why = format!("no {pattern} was written within {limit}; see --checkpoint-timeout");
            self.request_failed(&why, out);
        }
        self.detect_answer(out);
        let is_leaving = !is_over && self.leaves_until().is_some();
        if self.asking().open.is_none() && !is_leaving {
            self.withdraw_request(out);
        }
        let completion = &self.checkpoints.files.epoch.completion;
        let may_grant = match is_over {
            true => self.is_capture_finished() && (completion.is_stopped() || !is_running),
            false => !is_leaving && completion.deferred_ranks.is_empty(),
        };
        if let Some(seq) = self.newest_safe_files().filter(|_| may_grant) {
            self.grant_wishes(seq, out);
        }
        if self.next_request().is_some_and(|at| at <= now) {
            self.ask(out);
        }
    }

    fn ask(&mut self, out: &mut Out) {
        let (request, now) = (self.request().cloned(), self.now);
        let (is_first, next_id) = (!self.is_stop_possible(), self.files().ids.0 + 1);
        let asking = self.asking();
        if is_first {
            asking.file_lookup = Lookup::Unseen;
        }
        (asking.open, asking.last_request, asking.min_version_id) = (Some(now), now, next_id);
        asking.unanswered_since.get_or_insert(now);
        asking.has_made_file |= matches!(request, Some(FileRequest::File(_)));
        self.announce_file(self.next_seq(), out);
        match request {
            Some(FileRequest::Signal(signal)) => self.signal(signal, self.launched_ranks()),
            _ => self.send_on_errand(Errand::Ask(self.epoch()), out),
        }
    }

    fn announce_file(&mut self, seq: Seq, out: &mut Out) {
        if std::mem::replace(&mut self.asking().announced_seq, seq) != seq {
            self.announce_epoch(out);
            let kind = EventKind::CheckpointStarted;
            self.tell_of_checkpoint(kind, Severity::Info, seq, "has started", out);
        }
    }

    /// A save that is closed answers the request, though it may not be proven yet.
    fn detect_answer(&mut self, out: &mut Out) {
        let member_count = self.count_set_members();
        let files = self.files();
        let asking = &mut files.epoch.asking;
        if asking.unanswered_since.is_none()
            || !files.epoch.capture.has_closed_response(asking.min_version_id, member_count)
        {
            return;
        }
        if asking.has_made_file {
            // A program that has not looked at the file has saved of its own accord.
            asking.min_version_id = files.ids.0 + 1;
            self.send_on_errand(Errand::Withdraw { only_if_seen: true }, out);
        } else {
            self.record_answer();
        }
    }

    /// Whether the last save began so long after the request that it may be the program's final one.
    pub(super) fn is_last_save_late(&self) -> bool {
        let asking = &self.checkpoints.files.epoch.asking;
        // A program may take any time to find the request's file.
        let is_by_file = matches!(self.request(), Some(FileRequest::File(_)));
        let since = asking.answered.filter(|_| is_by_file).unwrap_or(asking.last_request);
        asking.last_save - since
            > ((asking.last_request - self.epoch_began) / 8).max(MIN_RESPONSE_TIME)
    }

    fn record_answer(&mut self) {
        let now = self.now;
        let asking = self.asking();
        if asking.unanswered_since.take().is_none() {
            return;
        }
        (asking.answered, asking.answers) = (Some(now), asking.answers + 1);
        if let Some(since) = asking.open.take() {
            (self.checkpoints.cost, self.checkpoints.rested_since) = (Some(now - since), now);
        }
    }

    /// Call this before checkpoint `seq` is committed. Its oldest version has the id `version_id`.
    pub(super) fn match_commit_to_request(
        &mut self,
        seq: Seq,
        (version_id, is_response): (u64, bool),
        out: &mut Out,
    ) {
        self.announce_file(seq, out);
        let is_final_response = is_response && self.files().epoch.unflushed.is_some();
        if is_final_response || version_id >= self.asking().min_version_id {
            self.record_answer();
        }
        if !is_final_response && self.asking().wish_version_id.is_none_or(|id| version_id < id) {
            let wishes = self.checkpoints.wishes.iter_mut();
            wishes.filter(|wish| wish.from == seq).for_each(|wish| wish.from = Seq(seq.0 + 1));
        }
    }

    pub(super) fn withdraw_request(&mut self, out: &mut Out) {
        if std::mem::take(&mut self.asking().has_made_file) {
            self.send_on_errand(Errand::Withdraw { only_if_seen: false }, out);
        }
    }

    pub(super) fn record_lookup(&mut self, lookup: Lookup, follows_save: bool) {
        let asking = self.asking();
        asking.file_lookup = asking.file_lookup.max(lookup);
        if follows_save && lookup != Lookup::Unseen {
            asking.has_made_file = false;
            self.record_answer();
        }
    }

    pub(super) fn request_failed(&mut self, why: &str, out: &mut Out) {
        if self.asking().open.take().is_some() {
            self.checkpoints.rested_since = self.now;
            self.checkpoint_failed(self.next_seq(), why, out);
        }
    }

    /// The wishes stay, for the next epoch to grant.
    fn cut_request_short(&mut self, out: &mut Out) {
        if self.asking().open.take().is_some() {
            let (kind, what) = (EventKind::CheckpointFailed, "was given up: its epoch ended first");
            self.tell_of_checkpoint(kind, Severity::Info, self.next_seq(), what, out);
        }
    }
}
