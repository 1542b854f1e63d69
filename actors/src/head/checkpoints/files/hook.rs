//! The command of `--before-restart`. It runs when the next epoch's files are in place.

use serde::{Deserialize, Serialize};
use stanchion_protocol::{Epoch, exit};

use super::Errand;
use crate::head::recovery::{Ending, Phase};
use crate::head::{Head, Out};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum HookState {
    #[default]
    NotStarted,
    Running,
    Succeeded,
}

impl Head {
    /// Whether the next epoch has yet to wait for the command.
    pub(super) fn is_hook_pending(&self) -> bool {
        let is_fresh_start = self.orders.plan.is_none() && self.checkpoints.ledger.is_empty();
        self.job.checkpoints.before_restart.is_some()
            && !is_fresh_start
            && self.checkpoints.files.epoch.hook != HookState::Succeeded
    }

    pub(in crate::head::checkpoints) fn poll_restart_hook(&mut self, out: &mut Out) {
        if !matches!(self.phase, Phase::Launching | Phase::Placing { .. })
            || !self.is_hook_pending()
            || !self.is_choice_made()
            || self.files().epoch.hook == HookState::Running
        {
            return;
        }
        self.files().epoch.hook = HookState::Running;
        let epoch = Epoch(self.orders.plan.as_ref().map_or(0, |plan| plan.epoch.0 + 1));
        let checkpoint = self.get_chosen_set().map(|known| known.set.paths[0].clone());
        self.send_on_errand(Errand::RunHook { epoch, checkpoint }, out);
    }

    pub(super) fn finish_restart_hook(&mut self, result: Result<(), String>) {
        match result {
            Ok(()) => self.files().epoch.hook = HookState::Succeeded,
            Err(error) => self.end_job(Ending::because(exit::FAILED, error), false),
        }
    }
}
