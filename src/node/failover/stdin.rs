//! Standard input, kept in the state directory so that every head can serve it.
//!
//! The launcher copies it, and locks the copy meanwhile. Under `--detach`, and from a terminal, the
//! first head copies it without a lock. So a later head knows from the lock whether more can come.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use stanchion_protocol::Term;

use crate::os::processes;
use crate::store::directory::write_whole;
use crate::store::spawn_blocking;
use crate::store::state_dir::StateDir;

/// Of a pipe, which may never end.
const MOST: u64 = 256 << 20;
const PIECE: usize = 256 << 10;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const READER_POLL_INTERVAL: Duration = Duration::from_secs(2);

const COPY: &str = "stdin";
/// Holds nothing, or why the copy broke off.
const END: &str = "stdin.end";
/// Exists if the input is a terminal, where stray keys do not show that the program needs input.
const TERMINAL: &str = "stdin.terminal";
/// Exists once a rank has blocked on input that can no longer arrive.
const AWAITED: &str = "stdin.awaited";

/// Creates the empty copy, before any head can read it.
pub fn create_copy(dir: &StateDir, is_terminal: bool) -> io::Result<()> {
    if is_terminal {
        StateDir::open(&dir.0.join(TERMINAL))?;
    }
    StateDir::open(&dir.0.join(COPY)).map(drop)
}

/// Copies standard input in the background. `outlives_head` is true in the launcher.
pub fn start_copying(dir: StateDir, outlives_head: bool) -> Result<()> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let copy = StateDir::open(&dir.0.join(COPY))?;
    if outlives_head {
        _ = copy.try_lock();
    }
    let most = if input.metadata()?.is_file() { u64::MAX } else { MOST };
    let work = move || {
        let trouble = match io::copy(&mut input.take(most), &mut &copy)
            .and_then(|copied| copy.sync_data().map(|()| copied))
        {
            Ok(copied) if copied < most => String::new(),
            Ok(_) => format!(
                "a state directory keeps only {} MiB of a pipe; redirect a file instead",
                MOST >> 20
            ),
            Err(error) => format!("cannot keep it in {:?}: {error}", dir.0),
        };
        // A full disk may have room later, and until then the rank waits for this file.
        while write_whole(&dir.0.join(END), |mut file| file.write_all(trouble.as_bytes())).is_err()
        {
            std::thread::sleep(LONGEST_PAUSE);
        }
    };
    std::thread::Builder::new().spawn(work).map(drop).context(super::THREAD_ERROR)
}

fn is_launcher_copying(dir: &StateDir) -> bool {
    File::open(dir.0.join(COPY))
        .is_ok_and(|copy| matches!(copy.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Waits for bytes, and is empty at the end. `term` is that of the calling head.
pub async fn read(dir: &StateDir, term: Term, offset: u64) -> Result<Bytes> {
    let mut pause = Duration::from_millis(1);
    loop {
        let dir = dir.clone();
        if let Some(bytes) = spawn_blocking(move || try_read(&dir, term, offset)).await? {
            return Ok(bytes);
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn try_read(dir: &StateDir, term: Term, offset: u64) -> Result<Option<Bytes>> {
    let is_cut_off = term > Term::FIRST && !is_launcher_copying(dir);
    let (end, mut bytes) = (fs::read_to_string(dir.0.join(END)).ok(), vec![0; PIECE]);
    let count = File::open(dir.0.join(COPY))?.read_at(&mut bytes, offset)?;
    if count == 0 {
        let Some(trouble) = end else {
            // Many jobs inherit an open pipe or a terminal that they never read, and must go on.
            let is_in_use =
                || offset > 0 && !dir.0.join(TERMINAL).exists() || dir.0.join(AWAITED).exists();
            ensure!(
                !is_cut_off || !is_in_use(),
                "it was cut off after {offset} bytes when the first head was lost; give the input as a file"
            );
            return Ok(None);
        };
        ensure!(trouble.is_empty(), trouble);
    }
    Ok(Some(Bytes::copy_from_slice(&bytes[..count])))
}

/// For a daemon after a takeover: notifies the head once a rank blocks on input that was cut off.
pub async fn report_blocked_reader(dir: StateDir) {
    let is_unfinished = {
        let dir = dir.clone();
        move || dir.0.join(COPY).exists() && !dir.0.join(END).exists()
    };
    let poll_readers = move || {
        has_blocked_reader()
            && !is_launcher_copying(&dir)
            && StateDir::open(&dir.0.join(AWAITED)).is_ok()
    };
    if spawn_blocking(is_unfinished).await {
        while !spawn_blocking(poll_readers.clone()).await {
            tokio::time::sleep(READER_POLL_INTERVAL).await;
        }
    }
}

/// Returns true if a process of a rank is in `read` on its standard input, and that is a pipe from
/// this process.
fn has_blocked_reader() -> bool {
    let list_directory = |path: String| fs::read_dir(path).into_iter().flatten().flatten();
    let own_files: HashSet<PathBuf> =
        list_directory("/proc/self/fd".into()).flat_map(|fd| fs::read_link(fd.path())).collect();
    let read_call = format!("{} 0x0 ", libc::SYS_read);
    processes::descendants(std::process::id(), |_| false).into_iter().any(|pid| {
        let is_reading = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("syscall"))
                .is_ok_and(|call| call.starts_with(&read_call))
        };
        let is_of_rank =
            |environment: Vec<u8>| memchr::memmem::find(&environment, b"STANCHION_JOB=").is_some();
        fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|input| own_files.contains(&input))
            && list_directory(format!("/proc/{pid}/task")).any(is_reading)
            && fs::read(format!("/proc/{pid}/environ")).is_ok_and(is_of_rank)
    })
}
