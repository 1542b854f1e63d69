//! How a rank ends, and the exit status that follows from it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Bound, Proc, Signal};

/// The launcher's own exit statuses.
pub mod exit {
    pub const FAILED: u8 = 1;
    pub const USAGE: u8 = 2;
    pub const LOST: u8 = 69;
    pub const STOPPED: u8 = 75;
    pub const LIMIT: u8 = 124;
    pub const CANNOT_RUN: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
}

/// A rank ends in exactly one of these states.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum End {
    Finished,
    ExitedNonZero(u8),
    KilledBySignal(Signal),
    CalledAbort(i32),
    #[strum(serialize = "called-abort")]
    CalledSdkAbort(i32),
    /// It joined MPI, and left without saying so.
    EndedWithoutFinalizing,
    /// It exited 0 without joining, while others of its world waited for it.
    EndedWithoutJoining,
    FailedToStart(StartError),
    KilledByCommand,
    KilledInCleanup,
    SensorBoundExceeded(Bound),
    /// Its host's lease ran out.
    HeartbeatFailed,
    /// It sent something that is not the protocol, or could not be served.
    CommunicationFailed(String),
    Migrated,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StartError {
    pub exit_status: u8,
    pub reason: String,
}

impl End {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    pub fn is_failure(&self) -> bool {
        !matches!(
            self,
            Self::Finished | Self::KilledByCommand | Self::KilledInCleanup | Self::Migrated
        )
    }

    pub fn abort_code(&self) -> Option<i32> {
        match self {
            Self::CalledAbort(code) | Self::CalledSdkAbort(code) => Some(*code),
            _ => None,
        }
    }

    /// The job's exit status, if this is the first cause of its end.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Finished | Self::KilledInCleanup | Self::Migrated => 0,
            Self::CalledAbort(0) | Self::CalledSdkAbort(0) => 0,
            Self::ExitedNonZero(code) => *code,
            Self::KilledBySignal(signal) => signal.exit_status(),
            Self::CalledAbort(code) | Self::CalledSdkAbort(code) => (*code as u8).max(exit::FAILED),
            Self::EndedWithoutFinalizing
            | Self::EndedWithoutJoining
            | Self::CommunicationFailed(_) => exit::FAILED,
            Self::FailedToStart(error) => error.exit_status,
            Self::KilledByCommand => Signal::TERM.exit_status(),
            Self::SensorBoundExceeded(_) => exit::LIMIT,
            Self::HeartbeatFailed => exit::LOST,
        }
    }
}

/// Completes "rank 3 on h4 ...".
impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Finished => write!(f, "finished"),
            Self::ExitedNonZero(code) => write!(f, "exited with status {code}"),
            Self::KilledBySignal(signal) => write!(f, "was killed by {signal}"),
            Self::CalledAbort(code) => write!(f, "called MPI_Abort with code {code}"),
            Self::CalledSdkAbort(code) => write!(f, "called the SDK's abort with code {code}"),
            Self::EndedWithoutFinalizing => write!(f, "exited without MPI_Finalize"),
            Self::EndedWithoutJoining => write!(f, "exited before MPI_Init while others waited"),
            Self::FailedToStart(error) => write!(f, "could not start: {}", error.reason),
            Self::KilledByCommand => write!(f, "was killed on command"),
            Self::KilledInCleanup => write!(f, "was stopped"),
            Self::SensorBoundExceeded(bound) => bound.fmt(f),
            Self::HeartbeatFailed => {
                write!(f, "was killed because its host lost touch with the head")
            }
            Self::CommunicationFailed(reason) => write!(f, "could not be served: {reason}"),
            Self::Migrated => write!(f, "moved to another host"),
        }
    }
}

/// A rank's failure, as it climbs from the rank through its daemon to the head.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub proc: Proc,
    pub end: End,
    /// How long ago its first sign was seen. Hosts share no clock, so an age stands for a time.
    pub age: Duration,
    pub ran_for: Duration,
    /// It had left MPI in good order, so no peer can miss it.
    pub finalized: bool,
    /// The end of its standard error.
    pub last_words: String,
    pub oom_kill: Option<OomKill>,
}

/// Which process the kernel's out-of-memory killer ended around the time of a rank's failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OomKill {
    /// The rank, or the program inside its wrapper.
    Rank,
    /// Another process of its cgroup, such as one of its workers.
    OtherProcess,
}

/// What the kernel says of a process that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    Code(u8),
    Signal(Signal),
}
