//! The job's story, the same from real and simulated runs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{Epoch, JobId, Rank, Seq};

/// The `state` of a restart that no failure has caused.
pub const ON_REQUEST: &str = "requested";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Seconds since the job began.
    pub time: f64,
    pub event: EventKind,
    pub severity: Severity,
    pub job: JobId,
    pub epoch: Epoch,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<Rank>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Seq>,
    /// The ranks that the event concerns, as in `0-3,7`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<String>,
    /// Ranks that failed because of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub victims: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit: Option<u8>,
    /// When a failure struck, or a checkpoint's state was taken. It counts like `time`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<f64>,
    /// The seconds for which a checkpoint held up its slowest rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<f64>,
    /// The ranks of each host where they have changed since the last epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seats: Option<BTreeMap<String, String>>,
    /// The same for people. It may have several lines.
    pub message: String,
}

impl Event {
    pub fn is_restart_after_failure(&self) -> bool {
        self.event == EventKind::Restarting && self.state.as_deref() != Some(ON_REQUEST)
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum EventKind {
    JobStarted,
    EpochStarted,
    RanksReady,
    RankFailed,
    RankKilled,
    RankUnkillable,
    RankSlow,
    RanksSpawned,
    StacksSaved,
    SensorFailed,
    HostSuspected,
    HostAnswered,
    HostLost,
    HostAwaited,
    HostAdded,
    HostSetAside,
    HostCleared,
    HostDrained,
    FaultPredicted,
    Migration,
    Restarting,
    Continuing,
    StandbyReady,
    ColdStart,
    ProgramChanged,
    StdinReplayed,
    LimitLowered,
    CheckpointStarted,
    CheckpointCommitted,
    CheckpointDurable,
    CheckpointFailed,
    CheckpointRejected,
    CheckpointRestored,
    HeadChanged,
    JobEnded,
}

/// The terminal shows warnings and errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Severity {
    Info,
    Warning,
    Error,
}
