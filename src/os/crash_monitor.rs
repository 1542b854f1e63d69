//! Notices a program that crashes inside a wrapper, which may hide that with any exit status.
//!
//! Only its parent can wait for a process. Since Linux 6.15, a pidfd gives others the status too.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use stanchion_protocol::{Signal, Time};

use super::processes;

/// Each process that is monitored takes a file descriptor.
const MAX_PROCESS_COUNT: usize = 256;

#[derive(Default)]
pub struct CrashMonitor {
    pidfds: HashMap<u32, OwnedFd>,
    /// When a crash was last found.
    pub last_crash: Option<Time>,
}

fn read_wait_status(pidfd: &OwnedFd) -> Option<i32> {
    let mask = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: the struct is all integers, and the request's number holds its size.
    let (result, info) = unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = mask;
        (libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info), info)
    };
    (result == 0 && info.mask & mask != 0).then_some(info.exit_code)
}

impl CrashMonitor {
    /// Checks the processes that have ended, and adds the descendants of this process's children.
    pub fn poll(&mut self, now: Time) {
        self.pidfds.retain(|pid, pidfd| {
            let Some(status) = read_wait_status(pidfd) else {
                return processes::stat(*pid).is_some();
            };
            // SIGPIPE is the normal end of a pipeline's earlier members.
            let signal = Signal(libc::WTERMSIG(status));
            if libc::WIFSIGNALED(status) && signal.is_crash() && signal != Signal::PIPE {
                self.last_crash = Some(now);
            }
            false
        });
        let own_threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let ranks = own_threads.flat_map(|thread| processes::read_children(thread.path()));
        let mut parents: Vec<_> = ranks.collect();
        while let Some(parent) = parents.pop() {
            for pid in processes::list_children(parent) {
                parents.push(pid);
                if self.pidfds.len() < MAX_PROCESS_COUNT
                    && !self.pidfds.contains_key(&pid)
                    && let Some(Ok(pidfd)) =
                        Pid::from_raw(pid as i32).map(|pid| pidfd_open(pid, PidfdFlags::empty()))
                {
                    self.pidfds.insert(pid, pidfd);
                }
            }
        }
    }
}
