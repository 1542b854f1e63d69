//! What the SDK and its daemon say to each other.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Answer, Briefing, CheckpointId, Epoch, Losses, Proc, Rank, RankSet, Request, Ticket, VERSION,
};

/// A program may have been built with the SDK of another release. This rises when they would no
/// longer understand each other.
const DIALECT: &str = "1";
/// The variable that holds a rank's [`Contact`].
pub const CONTACT: &str = "STANCHION_CONTACT";
/// Set for a rank whose daemon expects [`FromRank::EnteringMainLoop`], which older releases reject.
pub const STDIN_WATCHED: &str = "STANCHION_STDIN_WATCHED";

pub struct Contact {
    pub proc: Proc,
    pub size: u32,
    /// A name in Linux's abstract namespace.
    pub socket: String,
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{DIALECT},{},{},{},{}", self.proc.rank, self.proc.epoch, self.size, self.socket)
    }
}

impl FromStr for Contact {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let [DIALECT, rank, epoch, size, socket] = text.split(',').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let proc = Proc { rank: Rank(rank.parse().ok()?), epoch: Epoch(epoch.parse().ok()?) };
            Some(Self { proc, size: size.parse().ok()?, socket: socket.into() })
        };
        parse().ok_or(format!(
            "this program has the SDK of stanchion {VERSION}; use that of the launcher's release"
        ))
    }
}

/// Names a piece of shared memory among those of one connection.
pub type BufferId = u32;

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRank {
    /// Brings the descriptor of the rank's board.
    Hello(Proc),
    Entered(Epoch),
    /// Brings the buffer's descriptor. The rank leaves it alone until it is [`ToRank::Released`].
    Snapshot {
        id: CheckpointId,
        buffer: BufferId,
        size: u64,
        pause: Duration,
    },
    NoSnapshot {
        id: CheckpointId,
        reason: String,
    },
    /// Gives [`ToRank::Restored`].
    Restore(CheckpointId),
    Request(Ticket, Request),
    Abort {
        code: i32,
        reason: String,
    },
    /// Precedes the first `checkpoint_due` or `checkpoint`. Gives [`ToRank::Answer`].
    EnteringMainLoop(Ticket),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRank {
    Refused(String),
    /// The answer to a hello, and sent again at each change.
    Briefing(Briefing),
    Released(BufferId),
    /// The snapshot's size, with its descriptor; `None` if it is no longer in memory.
    Restored(Option<u64>),
    Answer(Ticket, Answer),
    /// Sent at each change, before any answer that follows from it.
    Losses(Losses),
    /// These ranks have failed, and start again in a new epoch.
    Replaced(RankSet),
}
