//! The launcher's standard input, readable at any offset, so that each rank and each epoch can have
//! it from the start. A file is read in place. A pipe or a terminal is kept in a ring, of which
//! the first piece is in memory and the rest on disk.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use stanchion_protocol::{JobSpec, OnFailure, Rank, StdinTo};
use tokio::sync::{Mutex, Notify, oneshot};

const PIECE: u64 = 256 << 10;
/// How much of a pipe is kept for a restart, or for the slowest of several readers.
const KEPT: u64 = 256 << 20;

pub enum Input {
    File { file: Arc<File>, start: u64, thread: Thread },
    Stream(Spool),
}

/// For reads that may block. Unlike tokio's pool, it does not panic when no thread is to be had.
#[derive(Default)]
pub struct Thread(OnceCell<mpsc::Sender<Box<dyn FnOnce() + Send>>>);

impl Thread {
    async fn run<T: Send + 'static>(&self, read: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        if self.0.get().is_none() {
            let (sender, reads) = mpsc::channel();
            _ = self.0.set(sender);
            let thread = std::thread::Builder::new().stack_size(256 << 10);
            let started = thread.spawn(|| reads.into_iter().for_each(|read| read()));
            started.context("cannot start a thread; raise `ulimit -u`")?;
        }
        let (reply, result) = oneshot::channel();
        _ = self.0.get().map(|reads| reads.send(Box::new(|| _ = reply.send(read()))));
        Ok(result.await?)
    }
}

pub struct Spool {
    thread: Thread,
    first_piece: RefCell<Vec<u8>>,
    path: PathBuf,
    file: OnceCell<File>,
    capacity: u64,
    length: Cell<u64>,
    has_ended: Cell<bool>,
    /// Held by the request that is reading more.
    reading: Mutex<()>,
    /// Where each rank that still reads has got to.
    readers: RefCell<BTreeMap<Rank, u64>>,
    advanced: Notify,
}

fn stdin_file() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// Whether standard input is `/dev/null`, or is not open for reading, as under nohup.
pub fn is_null() -> bool {
    if fcntl_getfl(io::stdin()).is_ok_and(|flags| flags.contains(OFlags::WRONLY)) {
        return true;
    }
    let device = |meta: std::fs::Metadata| meta.file_type().is_char_device().then(|| meta.rdev());
    let ours = stdin_file().and_then(|file| file.metadata()).ok().and_then(device);
    ours.is_some() && ours == std::fs::metadata("/dev/null").ok().and_then(device)
}

impl Input {
    /// The ring, if one is needed, is made at `spool`.
    pub fn new(job: &JobSpec, spool: PathBuf) -> io::Result<Self> {
        let mut file = stdin_file()?;
        if file.metadata()?.is_file() {
            let start = file.stream_position()?;
            return Ok(Self::File { start, file: file.into(), thread: Thread::default() });
        }
        let restarts = matches!(job.recovery.on_failure, OnFailure::Restart | OnFailure::Replace);
        Ok(Self::Stream(Spool {
            thread: Thread::default(),
            first_piece: RefCell::default(),
            path: spool,
            file: OnceCell::new(),
            capacity: if restarts || job.stdin == StdinTo::All { KEPT } else { PIECE },
            length: Cell::new(0),
            has_ended: Cell::new(false),
            reading: Mutex::new(()),
            readers: RefCell::default(),
            advanced: Notify::new(),
        }))
    }

    /// Empty at the end.
    pub async fn read(&self, rank: Rank, offset: u64) -> Result<Bytes> {
        match self {
            Self::File { file, start, thread } => {
                let (file, at) = (file.clone(), start + offset);
                Ok(thread.run(move || read_at(&file, at, PIECE)).await??)
            }
            Self::Stream(spool) => spool.read(rank, offset).await,
        }
    }

    pub fn forget_reader(&self, rank: Rank) {
        if let Self::Stream(spool) = self {
            spool.readers.borrow_mut().remove(&rank);
            spool.advanced.notify_waiters();
        }
    }
}

fn read_at(file: &File, offset: u64, most: u64) -> io::Result<Bytes> {
    let mut bytes = vec![0; most as usize];
    let count = file.read_at(&mut bytes, offset)?;
    bytes.truncate(count);
    Ok(bytes.into_boxed_slice().into())
}

/// An input that cannot be read at all, such as a directory, counts as empty.
fn read_stream(most: u64) -> io::Result<Vec<u8>> {
    let (stdin, mut bytes) = (io::stdin(), vec![0; most as usize]);
    loop {
        match rustix::io::read(&stdin, &mut bytes[..]) {
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None)
            }
            Err(Errno::ISDIR | Errno::BADF | Errno::INVAL | Errno::NOTCONN) => {
                return Ok(Vec::new());
            }
            count => {
                bytes.truncate(count?);
                return Ok(bytes);
            }
        }
    }
}

impl Spool {
    async fn read(&self, rank: Rank, offset: u64) -> Result<Bytes> {
        self.readers.borrow_mut().insert(rank, offset);
        self.advanced.notify_waiters();
        let is_missing = || offset >= self.length.get() && !self.has_ended.get();
        while is_missing() {
            tokio::select! {
                _reading = self.reading.lock() => if is_missing() { self.read_more().await? },
                () = self.advanced.notified() => {}
            }
        }
        let ahead = self.length.get() - offset;
        ensure!(
            ahead <= self.capacity,
            "rank {rank} needs it from the start again, but only the last {} MiB of a pipe are \
             kept; redirect a file instead",
            self.capacity >> 20
        );
        let at = offset % self.capacity;
        let most = ahead.min(PIECE - at % PIECE);
        Ok(match self.file.get().filter(|_| at >= PIECE) {
            Some(file) => read_at(file, at, most)?,
            None if most == 0 => Bytes::new(),
            None => {
                Bytes::copy_from_slice(&self.first_piece.borrow()[at as usize..][..most as usize])
            }
        })
    }

    async fn read_more(&self) -> Result<()> {
        let length = self.length.get();
        let room = || {
            let slowest = self.readers.borrow().values().copied().min().unwrap_or(length);
            (slowest + self.capacity).saturating_sub(length)
        };
        while room() == 0 {
            self.advanced.notified().await;
        }
        let at = length % self.capacity;
        let most = room().min(PIECE - at % PIECE);
        let bytes = self.thread.run(move || read_stream(most)).await??;
        self.keep(&bytes, at).with_context(|| format!("cannot keep it in {:?}", self.path))?;
        self.length.set(length + bytes.len() as u64);
        self.has_ended.set(bytes.is_empty());
        self.advanced.notify_waiters();
        Ok(())
    }

    /// `bytes` lie within one piece of the ring.
    fn keep(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        if at < PIECE {
            let (mut piece, end) = (self.first_piece.borrow_mut(), at as usize + bytes.len());
            let length = piece.len().max(end);
            piece.resize(length, 0);
            piece[at as usize..end].copy_from_slice(bytes);
            return Ok(());
        }
        if self.file.get().is_none() {
            _ = self.file.set(File::create_new(&self.path)?);
        }
        self.file.get().map_or(Ok(()), |file| file.write_all_at(bytes, at))
    }
}
