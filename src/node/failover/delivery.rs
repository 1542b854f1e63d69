//! Whether the output that `attach` has written to a pipe was consumed. A reader such as `head`
//! takes a whole buffer and then exits, so a successful write proves nothing.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::stdio::stdout;

/// How long a reader may take to empty the pipe.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A reader that stays this long after it has emptied the pipe is taken to wait for the end.
const SETTLE_TIME: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns true if standard output is a pipe whose reader has exited, or does so within `timeout`.
pub fn wait_for_broken_pipe(timeout: Duration) -> bool {
    let mut descriptors = [PollFd::from_borrowed_fd(stdout(), PollFlags::empty())];
    _ = poll(&mut descriptors, Timespec::try_from(timeout).ok().as_ref());
    descriptors[0].revents().contains(PollFlags::ERR)
}

/// Returns false if the reader of standard output exits early or leaves output unread.
pub fn confirm_delivery() -> bool {
    if !fstat(stdout()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo()) {
        return true;
    }
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    while rustix::io::ioctl_fionread(stdout()).is_ok_and(|unread_count| unread_count > 0) {
        if wait_for_broken_pipe(POLL_INTERVAL) || Instant::now() > deadline {
            return false;
        }
    }
    !wait_for_broken_pipe(SETTLE_TIME)
}
