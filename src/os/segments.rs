//! System V shared memory. UCX makes a private segment and only then marks it for removal, so a rank
//! that is killed in between would leave it until the machine restarts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

thread_local! {
    /// The children that a signal has ended since the last sweep, and when.
    static KILLED: RefCell<HashMap<u32, SystemTime>> = RefCell::default();
}

pub fn note_killed(pid: u32) {
    KILLED.with_borrow_mut(|killed| killed.insert(pid, SystemTime::now()));
}

pub fn was_child_killed_during(period: Range<SystemTime>) -> bool {
    KILLED.with_borrow(|killed| killed.values().any(|time| period.contains(time)))
}

/// Removes the private, unused segments that killed children have made since MPI began, if it did.
pub fn remove_abandoned(mpi_began: Option<SystemTime>) {
    let killed = KILLED.take();
    let Some(began) = mpi_began.filter(|_| !killed.is_empty()) else { return };
    // The kernel stamps segments with a coarser clock than files.
    let since = began.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().saturating_sub(1);
    for row in std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default().lines() {
        let numbers: Vec<u64> =
            row.split_whitespace().map_while(|word| word.parse().ok()).collect();
        if let [0, id, _mode, _size, maker, _, 0, _, _, _, _, _, _, made, ..] = numbers[..]
            && killed.contains_key(&(maker as u32))
            && made >= since
        {
            // SAFETY: this command reads no buffer.
            unsafe { libc::shmctl(id as i32, libc::IPC_RMID, std::ptr::null_mut()) };
        }
    }
}
