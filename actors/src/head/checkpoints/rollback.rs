//! Keeps the directory's list of undone checkpoints up to date, so that a rollback outlasts the job.

use serde::{Deserialize, Serialize};
use stanchion_protocol::{CheckpointId, Seq};

use super::Shelving;
use super::ledger::Entry;

#[derive(Default, Serialize, Deserialize)]
pub struct RollbackRecord {
    /// What the directory was last told to record; `None` before the first rollback.
    recorded: Option<Vec<CheckpointId>>,
}

impl RollbackRecord {
    /// Returns the request that makes the directory match `ledger`, if it does not. A rollback to
    /// `requested` counts from the moment of its request, since the job may be killed at any time.
    pub fn reconcile(&mut self, ledger: &[Entry], requested: Option<Seq>) -> Option<Shelving> {
        let undone = ledger.iter().filter(|entry| entry.is_undone_after(requested));
        let undone: Vec<_> = undone.map(|entry| entry.id).collect();
        if undone == self.recorded.as_deref().unwrap_or_default() {
            return None;
        }
        self.recorded = Some(undone);
        self.repeat_request()
    }

    /// Returns the last request, which a replaced head may not have carried out.
    pub fn repeat_request(&self) -> Option<Shelving> {
        self.recorded.clone().map(Shelving::RecordUndone)
    }
}
