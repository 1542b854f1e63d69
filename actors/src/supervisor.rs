//! What a supervisor does about a failure: the policy, and the budget that bounds it.

use std::fmt;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{End, OnFailure, Recovery};

#[derive(Serialize, Deserialize)]
pub struct Supervisor {
    recovery: Recovery,
    restarts: u32,
    charged: u32,
}

/// A restart that the budget allows.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restart {
    Charged {
        nth: u32,
        of: u32,
    },
    Free,
    /// By an operator or by the program, and for no failure.
    Requested,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The failure says all there is to say.
    ByPolicy,
    FatalStatus(u8),
    BudgetSpent(u32),
}

impl Supervisor {
    pub fn new(recovery: Recovery) -> Self {
        Self { recovery, restarts: 0, charged: 0 }
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Why a rank that ended so is never tried again, if it is not.
    pub fn objection(&self, end: &End) -> Option<Refusal> {
        let status = end.exit_status();
        match end {
            End::FailedToStart(_) => Some(Refusal::ByPolicy),
            _ if end.abort_code() == Some(0) => Some(Refusal::ByPolicy),
            _ => {
                self.recovery.fatal_exits.contains(&status).then_some(Refusal::FatalStatus(status))
            }
        }
    }

    /// Whether one incident is answered with a restart. `causes` are the ranks' own failures; there
    /// are none when only hosts were at fault.
    pub fn consider(&self, causes: &[&End]) -> Result<Restart, Refusal> {
        if matches!(self.recovery.on_failure, OnFailure::Abort | OnFailure::Continue) {
            return Err(Refusal::ByPolicy);
        }
        if let Some(refusal) = causes.iter().find_map(|end| self.objection(end)) {
            return Err(refusal);
        }
        if causes.is_empty() && self.recovery.max_restarts.is_none() {
            Ok(Restart::Free)
        } else if self.charged < self.recovery.restart_limit() {
            Ok(Restart::Charged { nth: self.charged + 1, of: self.recovery.restart_limit() })
        } else {
            Err(Refusal::BudgetSpent(self.recovery.restart_limit()))
        }
    }

    pub fn spend(&mut self, restart: &Restart) {
        self.restarts += u32::from(*restart != Restart::Requested);
        self.charged += u32::from(matches!(restart, Restart::Charged { .. }));
    }

    /// The default budget is for failures without progress between them. Call this for a checkpoint
    /// that shows progress.
    pub fn note_checkpoint(&mut self) {
        if self.recovery.max_restarts.is_none() {
            self.charged = 0;
        }
    }
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Charged { nth, of } => write!(f, "restart {nth} of {of}"),
            Self::Free => write!(f, "which uses no restart"),
            Self::Requested => write!(f, "on request"),
        }
    }
}

impl Refusal {
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::ByPolicy => None,
            Self::FatalStatus(status) => {
                Some(format!("giving up: --fatal-exit lists status {status}"))
            }
            Self::BudgetSpent(0 | 1) => {
                Some("giving up: no restart is left; --max-restarts allows more".into())
            }
            Self::BudgetSpent(limit) => Some(format!(
                "giving up: all {limit} restarts are used; --max-restarts allows more"
            )),
        }
    }
}
