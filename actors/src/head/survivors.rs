//! `--on-failure continue`: the survivors are told, and the job's status is theirs.

use serde::{Deserialize, Serialize};
use stanchion_protocol::{End, EventKind, RankSet, Severity};

use super::blame::{Blame, Evidence};
use super::recovery::Ending;
use super::story::name_ranks;
use super::{Head, Out};

#[derive(Default, Serialize, Deserialize)]
pub struct Survivors {
    pub first_status: Option<u8>,
    /// A rank was killed or lost, as against exiting with a status of its own.
    any_struck_down: bool,
    /// The status of the first survivor that did not exit 0.
    spoiled: Option<u8>,
    /// The dead ranks that had finalized, for which no peer waits.
    finalized: RankSet,
}

impl Survivors {
    pub fn ending(&self, finished: &RankSet) -> Ending {
        match self.spoiled {
            Some(exit) => Ending::because(exit, format!("a survivor exited with status {exit}")),
            None if finished.is_empty() => {
                let exit = self.first_status.unwrap_or(End::KilledByCommand.exit_status());
                Ending::because(exit, "no rank survived")
            }
            None => Ending { exit: 0, reason: None },
        }
    }
}

impl Head {
    /// Returns the dead ranks for which an MPI peer may wait.
    pub(super) fn list_awaited_dead_ranks(&self) -> RankSet {
        &self.orders.dead - &self.survivors.finalized
    }

    /// Ends a job whose MPI `library` would wait for its dead ranks for ever.
    pub(super) fn end_for_lack_of_ulfm(&mut self, library: &str) {
        let awaited = self.list_awaited_dead_ranks();
        if !awaited.is_empty() {
            let exit = self.survivors.first_status.unwrap_or(End::KilledByCommand.exit_status());
            let reason = format!(
                "the other MPI ranks cannot go on without {}: {library} lacks the fault tolerance \
                 (ULFM) that --on-failure continue needs; use Open MPI 5, or --on-failure restart",
                name_ranks(&awaited)
            );
            self.end_job(Ending::because(exit, reason), false);
        }
    }

    pub(super) fn go_on_without(&mut self, evidence: Evidence, out: &mut Out) {
        let (ranks, status) = (evidence.ranks(), evidence.exit_status());
        let finalized = evidence.is_finalized();
        let survivors = &mut self.survivors;
        survivors.first_status.get_or_insert(status);
        if finalized {
            survivors.finalized |= &ranks;
        }
        match evidence.own_end() {
            Some(End::ExitedNonZero(_)) if finalized || survivors.any_struck_down => {
                survivors.spoiled.get_or_insert(status);
            }
            Some(End::ExitedNonZero(_)) => {}
            _ => survivors.any_struck_down = true,
        }
        self.announce(&Blame::settle(vec![evidence], true), 0, out);
        let orders = self.amend();
        orders.stop |= &ranks;
        orders.dead |= &ranks;
        if !finalized && !(&self.ranks() - &self.progress.ended).is_subset(&self.orders.stop) {
            let message = format!("going on without {}", name_ranks(&ranks));
            self.tell(EventKind::Continuing, Severity::Warning, message).ranks(&ranks).say(out);
        }
    }
}
