//! The events file: JSON Lines, the same from real and simulated runs.
//!
//! A job's folder in the state directory holds the file, or else its path if `--events` names one.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Stat, fstat, stat};
use rustix::stdio::{stderr, stdout};
use stanchion_protocol::Event;

use crate::store::state_dir::StateDir;

const OWN: &str = "events";
const ELSEWHERE: &str = "events.path";
/// How each event begins.
const EVENT_PREFIX: &[u8] = br#"{"time":"#;

/// A regular file is locked for as long as it is open, which keeps other jobs out of it.
pub struct EventFile {
    file: File,
    path: PathBuf,
}

impl EventFile {
    /// Opens `path` for a new job. An earlier job's events are saved in a numbered file beside it.
    /// If a running job has `path`, the new job gets a numbered file instead.
    pub fn create(path: &Path) -> Result<Self> {
        Self::open_empty(path).with_context(|| format!("cannot write events to {path:?}"))
    }

    fn open_empty(path: &Path) -> Result<Self> {
        // Opened anew, a stream that goes to a file would be emptied and then overwritten.
        let identity = |stat: Stat| (stat.st_dev, stat.st_ino);
        let named = stat(path).ok().map(identity);
        let is_named = |fd: &BorrowedFd| fstat(fd).is_ok_and(|fd| Some(identity(fd)) == named);
        if let Some(stream) = [stdout(), stderr()].iter().find(|fd| path.is_file() && is_named(fd))
        {
            return Ok(Self { file: stream.try_clone_to_owned()?.into(), path: path.into() });
        }
        let file = File::options().read(path.is_file()).append(true).create(true).open(path)?;
        let meta = file.metadata()?;
        if !meta.is_file() {
            return Ok(Self { file, path: path.into() });
        }
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let numbered = Self::create_numbered(path, meta.mode())?;
            let message = format!("another job writes to {path:?}, so the events are in");
            _ = writeln!(io::stderr(), "stanchion: {message} {:?}", numbered.path);
            return Ok(numbered);
        }
        if file.metadata()?.len() > 0 {
            Self::save_earlier_events(path, meta.mode())?;
            file.set_len(0)?;
        }
        Ok(Self { file, path: path.into() })
    }

    /// Copies rather than renames, so that links, mounts and `tail -f` still lead to `path`.
    fn save_earlier_events(path: &Path, mode: u32) -> Result<()> {
        let (mut source, mut start) = (File::open(path)?, Vec::new());
        (&mut source).take(EVENT_PREFIX.len() as u64).read_to_end(&mut start)?;
        // A host that loses power can leave zeros or part of an event.
        let is_blank = start.iter().all(|byte| *byte == 0 || byte.is_ascii_whitespace());
        ensure!(
            is_blank || EVENT_PREFIX.starts_with(&start),
            "it holds other data than events; remove it, or give --events another file"
        );
        let mut copy = Self::create_numbered(path, mode)?;
        let copied = io::copy(&mut start.chain(source), &mut copy.file);
        copied
            .and_then(|_| copy.file.sync_data())
            .inspect_err(|_| _ = fs::remove_file(&copy.path))
            .with_context(|| format!("cannot save its earlier events in {:?}", copy.path))
    }

    /// Creates the first of `path.1`, `path.2` and so on that does not exist.
    fn create_numbered(path: &Path, mode: u32) -> Result<Self> {
        let path = path.canonicalize()?;
        let try_create = |number: u32| {
            let path = path.with_added_extension(number.to_string());
            match File::options().append(true).create_new(true).mode(mode & 0o666).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => None,
                Err(error) => Some(Err(error).context(format!("cannot create {path:?}"))),
                Ok(file) => Some(Ok(Self::lock(file, path))),
            }
        };
        (1..).find_map(try_create).expect("the numbers are endless")
    }

    /// An earlier head that is frozen may still have the lock, and a file system may have none.
    fn lock(file: File, path: PathBuf) -> Self {
        _ = file.try_lock();
        Self { file, path }
    }

    pub fn append(path: &Path) -> Result<Self> {
        // A named pipe whose reader has gone must not hold a takeover up.
        let mut options = File::options();
        let file = options.append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.with_context(|| format!("cannot write events to {path:?}"))?;
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND)?;
        Ok(Self::lock(file, path.into()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// In one piece, so that whoever follows the file never sees half an event.
    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        self.file.write_all(&json_line(event))
    }
}

/// Returns the numbered files beside `path` that [`EventFile::create`] may have made, oldest first.
pub fn list_numbered_files(path: &Path) -> Vec<PathBuf> {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let numbered = (1..).map(|number: u32| path.with_added_extension(number.to_string()));
    numbered.take_while(|path| path.is_file()).collect()
}

pub fn json_line(message: &impl serde::Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("it is plain data");
    line.push(b'\n');
    line
}

/// Makes a new job's folder lead to its events, and returns the file for them.
pub fn keep(dir: &StateDir, named: Option<&Path>) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(&dir.0)?;
    match named.map(std::path::absolute).transpose()? {
        Some(file) => {
            StateDir::open(&dir.0.join(ELSEWHERE))?.write_all(file.as_os_str().as_bytes())?
        }
        None => _ = StateDir::open(&dir.0.join(OWN))?,
    }
    Ok(kept(dir))
}

pub fn kept(dir: &StateDir) -> PathBuf {
    fs::read(dir.0.join(ELSEWHERE)).map_or(dir.0.join(OWN), |path| OsString::from_vec(path).into())
}
