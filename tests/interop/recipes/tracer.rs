//! Holds a process inside a save. A save can take microseconds, so a signal would often be late.

use std::sync::mpsc::{self, RecvTimeoutError};

use super::WAIT_TIMEOUT;
use super::saves::SaveWatcher;
use crate::common::{Signal, signal};

/// Runs `writer` from one system call to the next. After `event_count` file events, it kills
/// `victim` as soon as a save is incomplete. Returns false if `writer` exited before that.
pub fn kill_inside_save(
    watcher: &mut SaveWatcher,
    writer: u32,
    victim: u32,
    event_count: usize,
) -> bool {
    let (sender, receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        // The end of the tracing thread detaches it, and passes a dead `writer` to its parent.
        scope.spawn(move || sender.send(trace_writer(watcher, writer, victim, event_count)));
        receiver.recv_timeout(WAIT_TIMEOUT).unwrap_or_else(|error| {
            assert_eq!(error, RecvTimeoutError::Timeout);
            signal(writer, Signal::KILL);
            panic!("process {writer} did not save within {WAIT_TIMEOUT:?}")
        })
    })
}

#[allow(unsafe_code)]
fn trace_writer(watcher: &mut SaveWatcher, writer: u32, victim: u32, event_count: usize) -> bool {
    let pid = writer as libc::pid_t;
    // SAFETY: none of the requests below takes a pointer.
    let ptrace = |request, data: i32| unsafe { libc::ptrace(request, pid, 0usize, data as usize) };
    if ptrace(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD) != 0 {
        return false;
    }
    ptrace(libc::PTRACE_INTERRUPT, 0);
    let mut seen_count = None;
    loop {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        if unsafe { libc::waitpid(pid, &mut status, libc::__WALL) } < 0 || !libc::WIFSTOPPED(status)
        {
            return false;
        }
        let events = watcher.read_events();
        // Those of the first stop happened before the trace.
        seen_count = Some(seen_count.map_or(0, |count| count + events.len()));
        if seen_count >= Some(event_count) && events.last() == Some(&true) {
            signal(victim, Signal::KILL);
            return true;
        }
        let is_signal = status >> 16 == 0 && libc::WSTOPSIG(status) != libc::SIGTRAP | 0x80;
        ptrace(libc::PTRACE_SYSCALL, if is_signal { libc::WSTOPSIG(status) } else { 0 });
    }
}
