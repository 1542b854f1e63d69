//! What outlives a process: checkpoints, in memory and in their directory, and the state directory.
//!
//! Everything here blocks, so it runs off the actors' thread. `docs/checkpoints.md` and
//! `docs/failover.md` have the formats.

mod blocking;
mod command_change;
pub mod directory;
pub mod file_record;
pub mod file_restore;
pub mod file_tree;
pub mod journal;
pub mod manifest;
mod ownership;
pub mod pattern;
pub mod restart_files;
pub mod scribe;
pub mod snapshot;
mod snapshot_file;
pub mod state_dir;
pub mod story;

pub use blocking::spawn_blocking;
