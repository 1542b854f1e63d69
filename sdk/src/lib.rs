//! Checkpoints and failure handling for programs that run under Stanchion.
//!
//! ```
//! # fn main() -> stanchion_sdk::Result<()> {
//! let mut job = stanchion_sdk::join()?;
//! let mut step = [0u8; 1];
//! if let Some(snapshot) = job.restore()? {
//!     snapshot.read_into("step", &mut step)?;
//! }
//! while step[0] < 100 {
//!     step[0] += 1;
//!     job.beat();
//!     if job.checkpoint_due()? {
//!         job.checkpoint(&[("step", &step)])?;
//!     }
//! }
//! # Ok(()) }
//! ```
//!
//! Without the launcher the program is a job of one rank, and no checkpoint is ever due.

mod buffers;
mod checkpoint;
mod error;
mod handle;
mod job;
mod migration;
mod output;
mod pages;
mod peers;
mod session;
#[doc(hidden)]
pub mod shared;
mod snapshot;
#[doc(hidden)]
pub mod wire;

pub use error::{Error, Result};
pub use handle::Handle;
pub use job::{Job, join};
pub use migration::MigrationCallback;
pub use peers::{FaultCallback, Group, Message};
pub use shared::Room;
pub use snapshot::{Region, Snapshot};
