//! Processes, signals and the machine: everything that needs Linux itself.

#![allow(unsafe_code)]

pub mod binding;
pub mod children;
pub mod clock;
pub mod command;
pub mod crash_monitor;
pub mod detach;
mod exec;
pub mod guardian;
pub mod image;
pub mod inotify;
pub mod job_dir;
mod leftovers;
pub mod limits;
pub mod oom;
pub mod process_tree;
pub mod processes;
pub mod request_file;
mod segments;
pub mod signals;
pub mod topology;
pub mod truncation;
pub mod usage;
pub mod writers;

use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Lets a task wait until `fd`, which does not block, can be read.
pub fn watch(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open and the same for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// This machine's name, which need not resolve.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
