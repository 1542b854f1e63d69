//! Messages between the head and the daemons.
//!
//! Links break and daemons change parents, so no message is needed exactly once. [`Orders`] and
//! [`Report`]s are states, which are sent again on each new link. A [`Letter`] is numbered, and kept
//! by its sender until the other end has acknowledged it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{
    Answer, Epoch, EventKind, Failure, FileCommand, FileReport, Finding, Gathered, Group, HostId,
    HostSet, JobSpec, Keeping, KeepingReport, Lessons, Pace, Plan, Prediction, Probe, Proc,
    Question, Rank, RankSet, Signal, StandbyNews, Ticket, Usage, Venue,
};

/// From a parent to its child.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// Opens the answer to a daemon's first [`Up::Attach`].
    Job(Arc<JobSpec>),
    /// Carries epoch bumps, stops and all else that the head wants of every daemon.
    Orders(Arc<Orders>),
    Heartbeat(Arc<Heartbeat>),
    Collected(Arc<CollectiveId>, Arc<Gathered>),
    Mail(HostId, Mail<ToDaemon>),
}

/// From a child to its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// The first message on a link. `attempt` rises with each one that the daemon sends.
    Attach {
        host: HostId,
        attempt: u32,
        has_job: bool,
    },
    /// The state update of a whole subtree.
    Report(Arc<Report>),
    /// These hosts have seen the heartbeat of this number.
    Echo(u64, HostSet),
    Contribute(Box<Contribution>),
    Mail(HostId, Mail<ToHead>),
}

impl Down {
    /// Bulk may be overtaken, so that it never queues ahead of a heartbeat.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Mail(_, mail) if mail.is_bulk())
    }
}

impl Up {
    /// See [`Down::is_bulk`].
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Mail(_, mail) if mail.is_bulk())
    }
}

/// The state that the head wants. The newest orders replace all earlier ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub serial: u64,
    /// `None` until the hosts have joined.
    pub plan: Option<Arc<Plan>>,
    pub lost: HostSet,
    /// Ranks of the plan that must not run.
    pub stop: RankSet,
    /// Those of `stop` that an operator asked to end.
    pub killed: RankSet,
    /// Those of `stop` that are about to start on another host.
    pub migrated: RankSet,
    /// Those of `stop` that are caught in a hang, and get no grace period.
    pub stuck: RankSet,
    /// Hosts that are about to be let go. They have obeyed once all their letters have arrived.
    pub leaving: HostSet,
    pub stop_mode: StopMode,
    /// No epoch follows this one.
    pub is_ending: bool,
    /// Ranks that the survivors go on without.
    pub dead: RankSet,
    /// The SDK's groups that a member has revoked in this epoch.
    pub revoked: Vec<Group>,
    pub paused: bool,
    /// The latest signals, each with the serial of the orders that first carried it.
    pub signals: Vec<(u64, Signal, RankSet)>,
    pub keeping: Arc<Keeping>,
    pub lessons: Lessons,
    pub stage: Stage,
}

/// How a rank is stopped. A later variant overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StopMode {
    /// A rank that passes `MPI_Finalize` within the grace period runs to its end.
    UnlessFinalized,
    /// This signal, and SIGKILL after the grace period.
    Signal(Signal),
    Kill,
}

impl Default for StopMode {
    fn default() -> Self {
        Self::Signal(Signal::TERM)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Working,
    /// Deliver the last output and clean up.
    Draining,
    Dismissed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub number: u64,
    /// The echoes that reached the head since its last heartbeat. A host that finds its own may
    /// count its lease from the moment it sent that echo.
    pub heard: Vec<(u64, HostSet)>,
}

/// What a subtree has done about the orders numbered `serial`. Reports merge by union.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub serial: u64,
    /// The attached hosts, by their number of cores. This and `accelerated` hold for any serial.
    pub hosts: SmallVec<(u32, HostSet), 1>,
    /// Hosts that have an RDMA device or a GPU.
    pub accelerated: HostSet,
    /// The offers of the hosts that run no rank, for any serial too.
    pub venues: Vec<(HostId, Venue)>,
    /// Hosts that have carried the orders out.
    pub obeyed: HostSet,
    pub progress: Progress,
    pub keeping: Option<KeepingReport>,
    pub pace: Option<Box<Pace>>,
    /// More is about to follow, so the parent may wait before it passes this on.
    pub busy: bool,
}

/// How far ranks have come. For one plan, each set only grows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub placed: RankSet,
    pub started: RankSet,
    pub joined: RankSet,
    /// No process of these is left.
    pub ended: RankSet,
    pub finished: RankSet,
    /// Each of these has a [`ToHead::Failed`] on its way.
    pub failed: RankSet,
}

impl Progress {
    pub fn merge(&mut self, other: &Self) {
        self.placed |= &other.placed;
        self.started |= &other.started;
        self.joined |= &other.joined;
        self.ended |= &other.ended;
        self.finished |= &other.finished;
        self.failed |= &other.failed;
    }

    /// Forgets `ranks`, which are about to start again.
    pub fn forget(&mut self, ranks: &RankSet) {
        let Self { placed, started, joined, ended, finished, failed } = self;
        for set in [placed, started, joined, ended, finished, failed] {
            *set -= ranks;
        }
    }
}

impl Report {
    pub fn reaches(&self, host: HostId) -> bool {
        self.hosts.iter().any(|(_, hosts)| hosts.contains(host))
    }

    /// Adds a child's report, of which only the hosts count if it is about other orders.
    pub fn merge(&mut self, child: &Self) {
        for (cores, hosts) in &child.hosts {
            match self.hosts.iter_mut().find(|(alike, _)| alike == cores) {
                Some((_, ours)) => *ours |= hosts,
                None => self.hosts.push((*cores, hosts.clone())),
            }
        }
        self.accelerated |= &child.accelerated;
        self.venues.extend(&child.venues);
        if child.serial == self.serial {
            self.obeyed |= &child.obeyed;
            self.progress.merge(&child.progress);
            let paces = self.pace.iter().chain(&child.pace).map(|pace| **pace);
            self.pace = paces.reduce(Pace::merged).map(Box::new);
            match (&mut self.keeping, &child.keeping) {
                (Some(ours), Some(theirs)) => ours.merge(theirs),
                (None, theirs) => self.keeping.clone_from(theirs),
                (Some(_), None) => {}
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CollectiveId {
    pub generation: Epoch,
    pub group: Group,
    /// Counts the group's collectives from 0.
    pub round: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contribution {
    pub id: CollectiveId,
    pub ranks: RankSet,
    pub data: Vec<(Rank, Bytes)>,
}

/// Between the head and one daemon, passed on unread by those in between.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mail<T> {
    Letter(Letter<T>),
    /// This many letters of the lane have been dealt with.
    Ack(Lane, u64),
    Inquiry(Inquiry),
}

/// Tells lost bulk letters from slow ones, which sending again would only slow down further.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inquiry {
    /// Travels behind the `sent` letters. `round` counts the times that they were sent again.
    Asked { sent: u64, round: u32 },
    /// The answer, if only so many were there before it.
    Missing { received: u64, round: u32 },
}

impl<T> Mail<T> {
    fn is_bulk(&self) -> bool {
        matches!(
            self,
            Self::Letter(Letter { lane: Lane::Bulk, .. }) | Self::Inquiry(Inquiry::Asked { .. })
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Letter<T> {
    pub lane: Lane,
    pub number: u64,
    pub body: Arc<T>,
}

/// Letters keep their order within a lane. Streams have their own, so they can hold nothing up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    Control,
    Bulk,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHead {
    Failed(Failure),
    /// SIGKILL did not end this process.
    Unkillable {
        proc: Proc,
        pid: u32,
    },
    /// Of the sender's own host.
    Doomed(Prediction),
    Standby(StandbyNews),
    /// For the user. The head shows it once, however many hosts send it.
    Warning(EventKind, String),
    Sensed(Finding),
    Output(Output),
    Question(Ticket, Proc, Question),
    /// To a [`ToDaemon::Fetch`].
    Fetched(Ticket, Answer),
    /// To a [`ToDaemon::Census`].
    Census(Ticket, Census),
    /// Of a daemon that this one launched.
    DaemonEnded(HostId, DaemonEnd),
    Files(Epoch, FileReport),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToDaemon {
    Answer(Ticket, Answer),
    Fetch(Ticket, Proc),
    Census(Ticket),
    Probe(Probe),
    Inject(HostFault),
    Files(Epoch, FileCommand),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub proc: Proc,
    pub stream: Stream,
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A host's process ids, and what its ranks use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Census {
    pub daemon: u32,
    pub ranks: Vec<(Proc, u32)>,
    pub usage: Vec<(Proc, Usage)>,
}

/// What the launcher of a daemon saw become of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DaemonEnd {
    /// Its guardian says that it is dead, and its ranks too.
    Gone(String),
    /// The login failed or broke off. A daemon that had already started may well live on.
    LoginEnded(String),
}

/// A scripted fault that a daemon brings on its own host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostFault {
    KillDaemon,
    /// The ranks die, and the daemon leaves its links open and silent for so long.
    Crash(Duration),
    Freeze(Duration),
    /// The ranks run on meanwhile.
    FreezeDaemon(Duration),
    SignalFirstRank(Signal),
}
