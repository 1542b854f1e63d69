//! Copies the launcher's standard input to a rank, and tells the head how the rank reads it.
//!
//! A stdio buffer reads ahead, which hides a read in the main loop. A rank that uses the SDK therefore
//! gets the start of its input *metered*: one chunk at a time, each after it has read the last.

use std::cell::{Cell, RefCell};
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::io::ioctl_fionread;
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};
use stanchion_protocol::{Answer, Every, Proc, Question, Request};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use super::environment;
use super::sdk::{SdkEvent, SdkObserver};
use super::stage::Stage;
use crate::pmi::Desk as _;
use crate::pmi::tuning::linkage::Linkage;

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(10);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// These bound the cost for a program that reads a large input before its main loop.
const MAX_METERED_LINES: u32 = 1024;
const MAX_METERED_BYTES: u64 = 1 << 20;

pub struct StdinFeeder {
    state: Rc<State>,
    copier: JoinHandle<()>,
    sampler: JoinHandle<()>,
}

struct State {
    stage: Rc<Stage>,
    proc: Proc,
    pipe: Pipe,
}

#[derive(Default)]
struct Pipe {
    /// `None` once all input is written, since the rank sees its end only when this is closed.
    sender: RefCell<Option<Rc<pipe::Sender>>>,
    /// Takes the place of `sender`, for counting the unread bytes.
    read_end: RefCell<Option<File>>,
    unwritten: RefCell<Bytes>,
    /// Signals that unread input has gone back from the pipe to `unwritten`.
    reclaimed: Notify,
    /// The pipe's normal capacity, while the input is metered.
    saved_capacity: Cell<Option<usize>>,
    metered_chunk_count: Cell<u32>,
    first_chunk_length: Cell<u64>,
    written_bytes: Cell<u64>,
    /// As of the last sample.
    consumed_bytes: Cell<u64>,
    has_joined: Cell<bool>,
    is_in_main_loop: Cell<bool>,
    is_streaming: Cell<bool>,
    has_reported_close: Cell<bool>,
}

/// Returns the length of the first line if `splits_lines` and more lines follow. Otherwise the last
/// token is left over, so that a buffer that reads ahead cannot take all that there is.
fn compute_chunk_length(bytes: &[u8], splits_lines: bool) -> usize {
    let text = bytes.trim_ascii_end();
    let line_end = memchr::memchr(b'\n', text).filter(|_| splits_lines);
    let last_separator = || text.iter().rposition(u8::is_ascii_whitespace);
    match line_end.or_else(last_separator) {
        Some(index) => index + 1,
        None if bytes.len() > 1 && bytes.contains(&0) => bytes.len() - 1,
        None => bytes.len(),
    }
}

fn reopen_pipe(end: impl AsFd, options: &mut OpenOptions) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", end.as_fd().as_raw_fd());
    options.custom_flags(libc::O_NONBLOCK).open(path)
}

impl StdinFeeder {
    pub fn start(stage: Rc<Stage>, proc: Proc, write_end: OwnedFd) -> Self {
        let state = Rc::new(State { stage, proc, pipe: Pipe::default() });
        state
            .pipe
            .sender
            .replace(pipe::Sender::from_owned_fd_unchecked(write_end).ok().map(Rc::new));
        state.stage.sdk.add_observer(proc, state.clone());
        let copier = actix::spawn(state.clone().copy_input());
        let sampler = actix::spawn(state.clone().sample_until_streaming());
        Self { state, copier, sampler }
    }

    /// Call this before the rank's exit is reported, so that a restart knows of its last read.
    pub fn sample_reads(&self) {
        self.state.sample_reads();
    }

    pub fn stop(self) {
        self.sampler.abort();
        self.copier.abort();
        self.state.stage.sdk.remove_observer(self.state.proc);
        self.state.report_close();
    }
}

impl SdkObserver for State {
    fn handle_event(&self, event: SdkEvent) {
        self.sample_reads();
        let pipe = &self.pipe;
        match event {
            SdkEvent::EnteredMainLoop => pipe.is_in_main_loop.set(true),
            SdkEvent::Joined if pipe.has_joined.replace(true) => {}
            SdkEvent::Joined if pipe.saved_capacity.get().is_some() || !self.should_meter() => {}
            // Records may be in the program's buffer, where no read of them will ever show.
            SdkEvent::Joined if pipe.consumed_bytes.get() > pipe.first_chunk_length.get() => {
                self.report_read(true)
            }
            SdkEvent::Joined => _ = pipe.reclaim_unread().and_then(|()| pipe.start_metering()),
        }
    }
}

impl Pipe {
    fn get_sender(&self) -> io::Result<Rc<pipe::Sender>> {
        self.sender.borrow().clone().ok_or(io::ErrorKind::BrokenPipe.into())
    }

    fn count_unread_bytes(&self) -> u64 {
        let (sender, read_end) = (self.sender.borrow(), self.read_end.borrow());
        let end = sender.as_deref().map(AsFd::as_fd).or(read_end.as_ref().map(AsFd::as_fd));
        end.and_then(|end| ioctl_fionread(end).ok()).unwrap_or(0)
    }

    /// A pipe of one page wakes its writer exactly when it is empty.
    fn start_metering(&self) -> io::Result<()> {
        let sender = self.get_sender()?;
        let capacity = fcntl_getpipe_size(&*sender)?;
        fcntl_setpipe_size(&*sender, 1)?;
        self.saved_capacity.set(Some(capacity));
        Ok(())
    }

    fn reclaim_unread(&self) -> io::Result<()> {
        if self.count_unread_bytes() == 0 {
            return Ok(());
        }
        if let Some(read_end) = self.read_end.take() {
            let write_end = reopen_pipe(&read_end, OpenOptions::new().write(true))?;
            self.sender.replace(Some(pipe::Sender::from_file_unchecked(write_end)?.into()));
        }
        self.reclaimed.notify_one();
        let mut read_end = reopen_pipe(&*self.get_sender()?, OpenOptions::new().read(true))?;
        // One read is atomic, so a thread of the rank cannot take bytes from the middle.
        let mut bytes = vec![0; self.count_unread_bytes() as usize];
        let count = read_end.read(&mut bytes)?;
        self.written_bytes.update(|written| written - count as u64);
        self.unwritten.replace_with(|rest| [&bytes[..count], rest].concat().into());
        Ok(())
    }

    fn close_sender(&self) {
        if let Some(sender) = self.sender.take() {
            self.read_end.replace(reopen_pipe(&*sender, OpenOptions::new().read(true)).ok());
        }
    }
}

impl State {
    fn send_question(&self, question: Question) -> oneshot::Receiver<Answer> {
        self.stage.desk.ask(self.proc, Request::Ask(question))
    }

    fn report_close(&self) {
        if !self.pipe.has_reported_close.replace(true) {
            drop(self.send_question(Question::StdinClosed));
        }
    }

    fn report_read(&self, is_streaming: bool) {
        if !self.pipe.is_streaming.get() {
            self.pipe.is_streaming.set(is_streaming);
            drop(self.send_question(Question::StdinConsumed { is_streaming }));
        }
    }

    fn should_meter(&self) -> bool {
        self.stage.job.is_stdin_replay_unsafe()
            && !self.pipe.is_streaming.get()
            && self.pipe.consumed_bytes.get() < MAX_METERED_BYTES
    }

    /// A program may read before it joins, so this predicts whether it will take checkpoints.
    fn is_sdk_expected(&self) -> bool {
        let (job, world) = (&self.stage.job, &self.stage.plan.worlds[0]);
        let program = world.program_of(self.proc.rank).1;
        let is_python = || {
            let name = std::path::Path::new(&program.argv[0]).file_name().unwrap_or_default();
            name.as_encoded_bytes().starts_with(b"python")
                || name.as_encoded_bytes().ends_with(b".py")
        };
        job.checkpoints.dir.is_some()
            || matches!(job.checkpoints.every, Every::Fixed(_))
            || job.checkpoints.every != Every::Never && is_python()
            || Linkage::of(program, &environment::chosen(job, program)).needs_sdk
    }

    async fn copy_input(self: Rc<Self>) {
        let pipe = &self.pipe;
        _ = self.copy_until_end().await;
        pipe.close_sender();
        self.report_close();
        pipe.reclaimed.notified().await;
        _ = self.write_unwritten().await;
        pipe.close_sender();
    }

    async fn copy_until_end(&self) -> io::Result<()> {
        let (pipe, mut offset) = (&self.pipe, 0);
        loop {
            let mut answer = self.send_question(Question::Stdin { offset });
            let answer = loop {
                tokio::select! {
                    biased;
                    () = pipe.reclaimed.notified() => self.write_unwritten().await?,
                    answer = &mut answer => break answer,
                }
            };
            let Ok(Answer::Value(bytes)) = answer else { return Ok(()) };
            if bytes.is_empty() {
                return Ok(());
            }
            if offset == 0 {
                pipe.first_chunk_length.set(compute_chunk_length(&bytes, true) as u64);
                if pipe.saved_capacity.get().is_none()
                    && self.should_meter()
                    && self.is_sdk_expected()
                {
                    _ = pipe.start_metering();
                }
            }
            offset += bytes.len() as u64;
            pipe.unwritten.replace(bytes);
            self.write_unwritten().await?;
        }
    }

    async fn write_unwritten(&self) -> io::Result<()> {
        while !self.pipe.unwritten.borrow().is_empty() {
            let sender = self.pipe.get_sender()?;
            if sender.ready(Interest::WRITABLE).await?.is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            match sender.try_io(|| self.write_chunk(&sender)) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn write_chunk(&self, sender: &pipe::Sender) -> io::Result<()> {
        let pipe = &self.pipe;
        let mut unwritten = pipe.unwritten.borrow_mut();
        let mut length = unwritten.len();
        if let Some(capacity) = pipe.saved_capacity.get() {
            if pipe.count_unread_bytes() > 0 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.sample_reads();
            if self.should_meter() {
                let chunk_count = pipe.metered_chunk_count.get();
                pipe.metered_chunk_count.set(chunk_count + 1);
                length = compute_chunk_length(&unwritten, chunk_count < MAX_METERED_LINES);
            } else {
                pipe.saved_capacity.set(None);
                _ = fcntl_setpipe_size(sender, capacity);
            }
        }
        let count = rustix::io::write(sender, &unwritten[..length])?;
        pipe.written_bytes.update(|written| written + count as u64);
        unwritten.advance(count);
        Ok(())
    }

    async fn sample_until_streaming(self: Rc<Self>) {
        let mut interval = MIN_SAMPLE_INTERVAL;
        while !self.pipe.is_streaming.get() {
            tokio::time::sleep(interval).await;
            interval = MAX_SAMPLE_INTERVAL.min(interval * 2);
            self.sample_reads();
        }
    }

    fn sample_reads(&self) {
        let pipe = &self.pipe;
        // An older SDK does not announce its main loop. Its count is read first, so that an earlier
        // read never counts as one within the loop.
        let has_polled = self.stage.sdk.calls(self.proc).is_some_and(|calls| calls.polls > 0);
        let was_in_main_loop = pipe.is_in_main_loop.get();
        pipe.is_in_main_loop.set(was_in_main_loop || has_polled);
        let (written, previous) = (pipe.written_bytes.get(), pipe.consumed_bytes.get());
        if written == previous {
            return;
        }
        let consumed = written.saturating_sub(pipe.count_unread_bytes());
        pipe.consumed_bytes.set(consumed);
        if consumed > previous && (previous == 0 || was_in_main_loop) {
            self.report_read(was_in_main_loop);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunk_is_one_line_or_leaves_the_last_token() {
        for (bytes, splits_lines, expected) in [
            ("1\n2\n3\n", true, "1\n"),
            ("1\n2\n3\n", false, "1\n2\n"),
            ("1 2 3\n\n", true, "1 2 "),
            ("fine\n", true, "fine\n"),
            ("\n", true, "\n"),
            ("a\0b\0", true, "a\0b"),
            ("\0", true, "\0"),
        ] {
            assert_eq!(&bytes[..compute_chunk_length(bytes.as_bytes(), splits_lines)], expected);
        }
    }
}
