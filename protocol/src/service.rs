//! What a process can ask of its daemon, whichever wire protocol it speaks.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Epoch, Errand, Prediction, Program, Rank, RankSet, Seq, Setback};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Local `ranks` enter the group's next collective. A barrier brings no data, a broadcast brings
    /// the root's, and an allgather or key-value exchange brings everyone's. Gives
    /// [`Answer::Gathered`] once all living members have entered.
    Collect {
        group: Group,
        ranks: RankSet,
        data: Bytes,
    },
    Ask(Question),
}

/// The members of a series of collectives. The tag keeps apart series among the same ranks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub ranks: RankSet,
    pub tag: String,
}

/// A request that only the head can answer. Any of them may be [`Answer::Refused`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Gives [`Answer::Done`]. With `once`, the first lookup removes the name.
    Publish { name: String, value: Bytes, once: bool },
    /// Gives [`Answer::Value`]; with `wait`, only once the name has been published.
    Lookup { name: String, wait: bool },
    /// Gives [`Answer::Done`].
    Unpublish { name: String },
    /// Gives the [`Answer::Value`] that `rank`'s host holds of it.
    Fetch { rank: Rank },
    /// Gives [`Answer::Spawned`] once all the new ranks run.
    Spawn { programs: Vec<Program>, preset: Vec<(String, String)> },
    /// Gives the [`Answer::Value`] of the launcher's standard input at `offset`; empty at its end.
    Stdin { offset: u64 },
    /// The rank will read no more of it. Gives [`Answer::Done`].
    StdinClosed,
    /// Start the whole job again, from this checkpoint or the newest. Gives [`Answer::Done`].
    Restart { from: Option<Seq> },
    /// The rank's host is about to fail. Gives [`Answer::Done`].
    Predict(Prediction),
    /// The checkpoint does not fit the program, so the job must end. Gives [`Answer::Done`].
    Misfit(String),
    /// One of an epoch that is over gets no answer.
    Errand { epoch: Epoch, group: Group, errand: Errand },
    /// Rank 0 listens at the plan's rendezvous, so the ranks need each other. Gives [`Answer::Done`].
    RendezvousOpened,
    /// The rank has read from its standard input; if it `is_streaming`, inside the loop that takes
    /// its checkpoints. Gives [`Answer::Done`].
    StdinConsumed { is_streaming: bool },
    /// The rank's MPI library, named here, would wait for a dead peer. Gives [`Answer::Done`].
    CannotContinue(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Value(Bytes),
    Gathered(Arc<Gathered>),
    /// The first rank of the new world.
    Spawned(Rank),
    Refused(String),
    Message(Rank, Bytes),
    Setback(Setback),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gathered {
    /// The same for all members, and different for each collective of the job.
    pub serial: u32,
    /// Each piece of data that was not empty, under the lowest rank that brought it, in rank order.
    pub data: Vec<(Rank, Bytes)>,
}
