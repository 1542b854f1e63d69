//! The Head, Daemon and Rank actors.
//!
//! Each keeps its decisions in a [`Machine`]: the time and a typed input go in, and effects come
//! out. A driver carries the effects out, on Linux or on a model. There are no sockets, files,
//! processes or clocks in this crate.

mod actor;
mod arrivals;
mod children;
pub mod daemon;
pub mod file_tracker;
pub mod head;
mod link;
mod post;
pub mod rank;
pub mod supervisor;
pub mod timing;
pub mod traceback;

pub use actor::{Deliver, Machine, MachineActor, Outside};
pub use daemon::{Daemon, DaemonConfig, DaemonEffect, DaemonInput};
pub use head::{Head, HeadEffect, HeadInput};
pub use link::{LinkEffect, LinkInput};
pub use rank::{RankEffect, RankInput, RankMachine, StateUpdate};

pub type HeadActor<O> = MachineActor<Head, O>;
pub type DaemonActor<O> = MachineActor<Daemon, O>;
pub type RankActor<O> = MachineActor<RankMachine, O>;
