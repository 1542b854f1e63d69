//! Names of jobs, hosts and processes. Each is its own type, so that none passes for another.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A number that an [`IdSet`](crate::IdSet) can hold.
pub trait Id: Copy + From<u32> + Into<u32> {}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl Id for $name {}

        impl From<u32> for $name {
            fn from(number: u32) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u32 {
            fn from(id: $name) -> u32 {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A process's place in the job. Spawned worlds carry on the numbering of the first.
    Rank
}
number! {
    /// Rises at each recovery.
    Epoch
}
number! {
    /// Counts a job's heads from 1.
    Term
}
number! {
    /// Counts a job's checkpoints from 1, and carries on in the jobs that resume it.
    Seq
}
number! {
    /// One incarnation of a daemon. The job's hosts get 0, 1, ... in their given order; a host that
    /// is launched again gets a new number, so nothing that the old daemon says can be believed.
    HostId
}

impl HostId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct JobId(pub Uuid);

impl JobId {
    /// The first eight digits, which is how logs and listings show a job.
    pub fn short(self) -> String {
        format!("{:08x}", self.0.as_fields().0)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One incarnation of a rank, which bears the epoch in which it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Proc {
    pub rank: Rank,
    pub epoch: Epoch,
}

impl fmt::Display for Proc {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.rank, self.epoch)
    }
}

/// A node of the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Peer {
    Head,
    Daemon(HostId),
}

/// A connection, numbered by the driver. A number is never used twice in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// Pairs an answer with its request. Whoever asks chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);
