//! Writes the ranks' output, with its labels and log files, and the launcher's own messages.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::stdio::{stderr, stdout};
use stanchion_protocol::{JobId, Output, Proc, Stream};

use super::layout::Route;

const OPEN_LOGS: usize = 128;
/// Labels can make a piece of short lines several times longer, so it goes out in parts.
const LABELLED_PART: usize = 256 << 10;

pub struct Printer {
    job: JobId,
    label: bool,
    log_dir: Option<PathBuf>,
    logs: HashMap<(Proc, Stream), File>,
    /// Few under a tight limit, since the ranks need the descriptors more.
    pub most_open_logs: usize,
    /// For each stream, the rank whose line is open.
    open_line: [Option<Proc>; 2],
    /// Both streams go to one place, as on a terminal.
    merged: bool,
    broken: [bool; 2],
    labelled: Vec<u8>,
    shows_headway: bool,
}

/// Whoever shares the descriptor may have made it non-blocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Printer {
    pub fn new(job: JobId, label: bool, log_dir: Option<PathBuf>) -> Self {
        let file_of = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            job,
            label,
            log_dir,
            logs: HashMap::new(),
            most_open_logs: OPEN_LOGS.min(open_files as usize / 64),
            open_line: [None; 2],
            merged: file_of(stdout()) == file_of(stderr()),
            broken: [false; 2],
            labelled: Vec::new(),
            shows_headway: false,
        }
    }

    /// The ranks' output then goes only to their logs.
    pub fn mute(&mut self) {
        self.broken = [true; 2];
    }

    fn open_line(&mut self, stream: Stream) -> &mut Option<Proc> {
        &mut self.open_line[if self.merged { 0 } else { stream as usize }]
    }

    /// A stream's first error is returned; from then on its output is dropped.
    pub fn print(&mut self, output: &Output, route: Option<&Route>) -> Result<(), Errno> {
        self.show(None);
        if let Err(error) = self.log(output) {
            let dir = self.log_dir.take().unwrap_or_default();
            self.say(&format!("stanchion: the logs in {dir:?} end here: {error}"));
        }
        let Output { proc, stream, bytes } = output;
        if self.broken[*stream as usize] || route.is_some_and(|route| !route.is_shown) {
            return Ok(());
        }
        let fd = if *stream == Stream::Stdout { stdout() } else { stderr() };
        let left_open = (!bytes.ends_with(b"\n")).then_some(*proc);
        let was_open = std::mem::replace(self.open_line(*stream), left_open);
        let written = match (route.filter(|route| !route.label.is_empty()), self.label) {
            (Some(route), _) => self.write_labelled(fd, output, was_open, &route.label),
            (None, true) => {
                self.write_labelled(fd, output, was_open, format!("[{}] ", proc.rank).as_bytes())
            }
            // Joined, the fragment of one epoch and a line of another would look like one valid line.
            (None, false) if was_open.is_some_and(|open| open.epoch != proc.epoch) => {
                write_all(fd, b"\n").and_then(|()| write_all(fd, bytes))
            }
            (None, false) => write_all(fd, bytes),
        };
        self.broken[*stream as usize] = written.is_err();
        written
    }

    fn write_labelled(
        &mut self,
        fd: BorrowedFd,
        output: &Output,
        open: Option<Proc>,
        label: &[u8],
    ) -> Result<(), Errno> {
        let bytes = &output.bytes[..];
        let labelled = &mut self.labelled;
        labelled.clear();
        if open != Some(output.proc) {
            labelled.extend(open.map(|_| b'\n'));
            labelled.extend_from_slice(label);
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &bytes[..bytes.len() - 1]) {
            labelled.extend_from_slice(&bytes[start..=end]);
            if labelled.len() >= LABELLED_PART {
                write_all(fd, labelled)?;
                labelled.clear();
            }
            labelled.extend_from_slice(label);
            start = end + 1;
        }
        labelled.extend_from_slice(&bytes[start..]);
        write_all(fd, labelled)
    }

    /// The job's id is in each name, so that no job overwrites another's logs.
    fn log(&mut self, Output { proc, stream, bytes }: &Output) -> io::Result<()> {
        let Some(dir) = &self.log_dir else { return Ok(()) };
        if let Some(file) = self.logs.get_mut(&(*proc, *stream)) {
            return file.write_all(bytes);
        }
        if self.logs.len() >= self.most_open_logs {
            self.logs.clear();
        }
        let kind = if *stream == Stream::Stdout { "stdout" } else { "stderr" };
        let name = format!("{}.rank-{}.epoch-{}.{kind}", self.job.short(), proc.rank, proc.epoch);
        let mut file = OpenOptions::new().create(true).append(true).open(dir.join(name))?;
        file.write_all(bytes)?;
        self.logs.insert((*proc, *stream), file);
        Ok(())
    }

    /// Replaces the line of progress on standard error, which is a terminal. It never covers a rank's.
    pub fn show(&mut self, line: Option<&str>) {
        let line = line.filter(|_| self.open_line(Stream::Stderr).is_none());
        if std::mem::replace(&mut self.shows_headway, line.is_some()) || line.is_some() {
            let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| size.ws_col);
            let width = usize::from(columns).checked_sub(1).unwrap_or(79);
            _ = write_all(stderr(), format!("\r{:.width$}\x1b[K", line.unwrap_or("")).as_bytes());
        }
    }

    /// Puts `text` on lines of its own on standard error.
    pub fn say(&mut self, text: &str) {
        self.show(None);
        let lead = if self.open_line(Stream::Stderr).take().is_some() { "\n" } else { "" };
        _ = write_all(stderr(), format!("{lead}{text}\n").as_bytes());
    }
}
