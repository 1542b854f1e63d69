//! Reads a host's output pipes, no faster than the head can write what they hold.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use stanchion_protocol::{Output, Proc, Stream};
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout_at};

use super::lines::{Lines, Tail, is_crash_message};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const READ_SIZE: usize = 64 * KIB;
const WIDE_PIPE: usize = 256 * KIB;
/// The kernel gives a user whose pipes hold more than 64 MiB only tiny new ones.
const WIDE_PIPES: u32 = 16;
/// More than a pseudo-terminal holds. FIONREAD counts only the first 4 KiB of that.
const TERMINAL_CAPACITY: usize = MIB;
const EXIT_STATUS_TIMEOUT: Duration = Duration::from_secs(5);
const CRASH_MESSAGE_AGE: Duration = Duration::from_secs(10);
/// What a piece of output costs in memory beyond its bytes.
const OVERHEAD: usize = 512;

/// An equal share of 16 MiB, within bounds.
fn share(among: usize) -> usize {
    (16 * MIB / among.max(1)).clamp(64 * KIB, MIB)
}

/// The longest line that stays whole. A rank that is alone has no lines to keep apart from.
pub fn longest_line(job_ranks: u32, host_ranks: u32) -> usize {
    if job_ranks == 1 { 0 } else { share(host_ranks as usize) }
}

/// Returns the lines that most likely explain a rank's failure. Many programs print their errors on
/// standard output, which is quoted if it names an error or the rank `has_aborted`.
pub fn quote_error(stdout: &Tap, stderr: &Tap, has_aborted: bool) -> String {
    let quote = stderr.last_words();
    if !quote.is_empty() {
        return quote;
    }
    let quote = stdout.last_words();
    let names_error = ["error", "fatal"].iter().any(|word| quote.to_lowercase().contains(word));
    if has_aborted || names_error { quote } else { String::new() }
}

/// All the output of one host.
pub struct Outflow {
    send: Box<dyn Fn(Output)>,
    window: usize,
    /// The size of each piece that the head has yet to write, and their sum.
    unwritten: RefCell<VecDeque<usize>>,
    unwritten_bytes: Cell<usize>,
    credited: Notify,
    wide_pipes_left: Cell<u32>,
    /// Taps wait here in line, so that a talkative rank cannot starve the others.
    turn: Mutex<()>,
    taps: RefCell<Vec<Weak<Tap>>>,
}

/// One rank's pipe.
pub struct Tap {
    outflow: Rc<Outflow>,
    proc: Proc,
    stream: Stream,
    pipe: AsyncFd<OwnedFd>,
    is_terminal: bool,
    read_size: Cell<usize>,
    lines: RefCell<Lines>,
    open_since: Cell<Option<Instant>>,
    tail: RefCell<Tail>,
    last_read_time: Cell<Option<Instant>>,
}

impl Outflow {
    pub fn new(hosts: usize, send: impl Fn(Output) + 'static) -> Rc<Self> {
        Rc::new(Self {
            send: Box::new(send),
            window: share(hosts),
            unwritten: RefCell::default(),
            unwritten_bytes: Cell::new(0),
            credited: Notify::new(),
            wide_pipes_left: Cell::new(WIDE_PIPES),
            turn: Mutex::new(()),
            taps: RefCell::default(),
        })
    }

    /// Passes on what comes through `pipe`, until its last writer has closed it.
    pub fn tap(
        self: &Rc<Self>,
        proc: Proc,
        stream: Stream,
        pipe: OwnedFd,
        longest_line: usize,
    ) -> io::Result<Rc<Tap>> {
        let tap = Rc::new(Tap {
            outflow: self.clone(),
            proc,
            stream,
            is_terminal: rustix::termios::isatty(&pipe),
            pipe: crate::os::watch(pipe)?,
            read_size: Cell::new(READ_SIZE),
            lines: Lines::new(longest_line).into(),
            open_since: Cell::new(None),
            last_read_time: Cell::new(None),
            tail: Tail::new(stream).into(),
        });
        let mut taps = self.taps.borrow_mut();
        if taps.len() == taps.capacity() {
            taps.retain(|tap| tap.strong_count() > 0);
        }
        taps.push(Rc::downgrade(&tap));
        actix::spawn(tap.clone().run());
        Ok(tap)
    }

    /// The head has written the oldest pieces, of this size in all.
    pub fn credit(&self, bytes: usize) {
        self.unwritten_bytes.update(|unwritten| unwritten - bytes);
        let (mut unwritten, mut left) = (self.unwritten.borrow_mut(), bytes);
        while let Some(piece) = unwritten.pop_front_if(|piece| *piece <= left) {
            left -= piece;
        }
        self.credited.notify_waiters();
    }

    pub fn flush(&self) {
        self.taps.borrow().iter().filter_map(Weak::upgrade).for_each(|tap| tap.flush());
    }

    pub fn is_full(&self) -> bool {
        self.unwritten_bytes.get() + self.unwritten.borrow().len() * OVERHEAD >= self.window
    }
}

impl Tap {
    async fn run(self: Rc<Self>) -> io::Result<()> {
        loop {
            let patience = self.lines.borrow().patience();
            let mut ready = match self.open_since.get().zip(patience) {
                None => self.pipe.readable().await?,
                Some((since, patience)) => {
                    match timeout_at(since + patience, self.pipe.readable()).await {
                        Ok(ready) => ready?,
                        Err(_) => {
                            self.give_up_on_line();
                            continue;
                        }
                    }
                }
            };
            let _turn = self.outflow.turn.lock().await;
            while self.outflow.is_full() {
                self.outflow.credited.notified().await;
            }
            match self.read() {
                Err(Errno::AGAIN) => ready.clear_ready(),
                Ok(1..) => {}
                Ok(0) | Err(_) => break,
            }
        }
        // The exit status follows, and tells whether the line is complete.
        if self.lines.borrow().is_cut_by_buffer() {
            tokio::time::sleep(EXIT_STATUS_TIMEOUT).await;
        }
        self.send(self.lines.borrow_mut().take_all());
        Ok(())
    }

    /// The rest of the line may have arrived while this process was not running.
    fn give_up_on_line(&self) {
        if rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0) == 0 {
            self.send(self.lines.borrow_mut().take_all());
        } else {
            self.open_since.set(Some(Instant::now()));
        }
    }

    fn read(&self) -> Result<usize, Errno> {
        let mut lines = self.lines.borrow_mut();
        lines.buffer.reserve(self.read_size.get());
        let read = rustix::io::read(&self.pipe, spare_capacity(&mut lines.buffer));
        let Ok(added @ 1..) = read else {
            lines.buffer.shrink_to_fit();
            return read;
        };
        if added >= READ_SIZE && self.read_size.get() == READ_SIZE {
            self.widen();
        }
        self.tail.borrow_mut().extend(&lines.buffer[lines.buffer.len() - added..]);
        self.last_read_time.set(Some(Instant::now()));
        self.send(lines.take_ready(added));
        if !lines.buffer.is_empty() && self.open_since.get().is_none() {
            self.open_since.set(Some(Instant::now()));
        }
        read
    }

    /// A rank that fills its pipe then waits for this process less often.
    fn widen(&self) {
        let left = &self.outflow.wide_pipes_left;
        if left.get() > 0 && rustix::pipe::fcntl_setpipe_size(&self.pipe, WIDE_PIPE).is_ok() {
            left.update(|left| left - 1);
            self.read_size.set(WIDE_PIPE);
        }
    }

    fn send(&self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.open_since.set(None);
            self.outflow.unwritten.borrow_mut().push_back(bytes.len());
            self.outflow.unwritten_bytes.update(|unwritten| unwritten + bytes.len());
            (self.outflow.send)(Output { proc: self.proc, stream: self.stream, bytes });
        }
    }

    /// Passes on all that has been written so far, with or without credit.
    pub fn flush(&self) {
        self.read_pending();
        self.send(self.lines.borrow_mut().take_all());
    }

    /// The same for a rank that was killed. A held line whose rest was still in the program's buffer
    /// gets a newline, so that no line of another rank continues it.
    pub fn flush_truncated(&self) {
        self.read_pending();
        let mut lines = self.lines.borrow_mut();
        if lines.is_cut_by_buffer() {
            lines.buffer.push(b'\n');
        }
        self.send(lines.take_all());
    }

    fn read_pending(&self) {
        let mut waiting = match self.is_terminal {
            true => TERMINAL_CAPACITY,
            false => rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0) as usize,
        };
        while waiting > 0
            && let Ok(added @ 1..) = self.read()
        {
            waiting = waiting.saturating_sub(added);
        }
    }

    /// Passes on text that the rank sent in another way, as if it had come through the pipe.
    pub fn add(&self, text: Bytes) {
        self.flush();
        self.tail.borrow_mut().extend(&text);
        self.send(text);
    }

    /// Passes on a line about the rank, which is none of its last words.
    pub fn remark(&self, text: &str) {
        self.send(format!("stanchion: {text}\n").into());
    }

    /// Returns true if a shell has just reported here that a signal killed its child.
    pub fn has_recent_crash_message(&self) -> bool {
        self.read_pending();
        self.last_read_time.get().is_some_and(|time| time.elapsed() < CRASH_MESSAGE_AGE)
            && self.last_words().lines().any(is_crash_message)
    }

    pub fn last_words(&self) -> String {
        self.tail.borrow().last_words()
    }
}
