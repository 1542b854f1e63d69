//! When to pass on what a rank has written, so that lines stay whole and prompts still show.

use std::time::Duration;

use bytes::Bytes;
use stanchion_actors::traceback;
use stanchion_protocol::Stream;

mod boilerplate;

/// How long an open line waits for its end.
const PROMPT_WAIT: Duration = Duration::from_millis(500);
const PROGRESS_BAR_WAIT: Duration = Duration::from_millis(100);
/// C's and Python's buffers cut lines at multiples of a block, and hold the rest back themselves.
const BLOCK_WAIT: Duration = Duration::from_secs(60);
const BLOCK: usize = 4096;

const STDERR_TAIL_BYTES: usize = 16 << 10;
const STDOUT_TAIL_BYTES: usize = 1 << 10;
const LAST_LINES: usize = 3;
const LONGEST_LINE: usize = 1024;
const TRACEBACK_LINES: usize = 80;

pub struct Lines {
    /// An open line, which a read may extend.
    pub buffer: Vec<u8>,
    /// An open line of this length is passed on as it is.
    longest: usize,
    was_cut_by_buffer: bool,
}

impl Lines {
    pub fn new(longest: usize) -> Self {
        Self { buffer: Vec::new(), longest, was_cut_by_buffer: false }
    }

    /// What is ready, now that the buffer has grown by `added` bytes.
    pub fn take_ready(&mut self, added: usize) -> Bytes {
        self.was_cut_by_buffer = added.is_multiple_of(BLOCK);
        let old = self.buffer.len() - added;
        let whole = memchr::memrchr(b'\n', &self.buffer[old..]).map_or(0, |at| old + at + 1);
        match self.buffer.len() - whole {
            open if open >= self.longest => self.take_all(),
            _ if whole == 0 => Bytes::new(),
            _ => {
                let open = self.buffer.split_off(whole);
                let ready = self.take_all();
                self.buffer = open;
                ready
            }
        }
    }

    pub fn take_all(&mut self) -> Bytes {
        std::mem::take(&mut self.buffer).into_boxed_slice().into()
    }

    pub fn is_cut_by_buffer(&self) -> bool {
        self.was_cut_by_buffer && !self.buffer.is_empty()
    }

    /// How long the open line, if there is one, may be held.
    pub fn patience(&self) -> Option<Duration> {
        match &self.buffer[..] {
            [] => None,
            _ if self.was_cut_by_buffer => Some(BLOCK_WAIT),
            open if memchr::memchr(b'\r', open).is_some() => Some(PROGRESS_BAR_WAIT),
            _ => Some(PROMPT_WAIT),
        }
    }
}

/// The end of a stream.
pub struct Tail {
    bytes: Vec<u8>,
    capacity: usize,
}

impl Tail {
    pub fn new(stream: Stream) -> Self {
        let capacity = if stream == Stream::Stderr { STDERR_TAIL_BYTES } else { STDOUT_TAIL_BYTES };
        Self { bytes: Vec::new(), capacity }
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.extend(&bytes[bytes.len().saturating_sub(self.capacity)..]);
        self.bytes.drain(..self.bytes.len().saturating_sub(self.capacity));
    }

    /// The last lines that say something, or a Python traceback, as text that cannot command a terminal.
    pub fn last_words(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes);
        let lines = text.split(['\n', '\r']).filter(|line| !line.trim().is_empty());
        let lines = boilerplate::remove_boilerplate(lines);
        let traceback = traceback::start(&lines).map(|start| lines.len() - start);
        let count = traceback.unwrap_or(0).clamp(LAST_LINES, TRACEBACK_LINES);
        let last = lines[lines.len().saturating_sub(count)..].iter().map(|line| printable(line));
        last.collect::<Vec<_>>().join("\n")
    }
}

/// Returns true for what dash or bash prints when a crash ends a command.
pub fn is_crash_message(line: &str) -> bool {
    const CRASHES: [&str; 5] = [
        "Segmentation fault",
        "Aborted",
        "Bus error",
        "Floating point exception",
        "Illegal instruction",
    ];
    // bash writes `job.sh: line 3: 4242 Aborted   (core dumped) ./solver`.
    let after_pid = line.split_once(": line ").and_then(|(_, rest)| rest.split_once(": "));
    match after_pid.and_then(|(_, rest)| rest.trim_start().split_once(' ')) {
        Some((_, message)) => CRASHES.iter().any(|crash| message.starts_with(crash)),
        None => CRASHES.contains(&line.trim_end_matches(" (core dumped)")),
    }
}

fn printable(line: &str) -> String {
    let line = &line[line.ceil_char_boundary(line.len().saturating_sub(LONGEST_LINE))..];
    anstream::adapter::strip_str(line).to_string().replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(lines: &mut Lines, bytes: &[u8]) -> Bytes {
        lines.buffer.extend(bytes);
        lines.take_ready(bytes.len())
    }

    #[test]
    fn only_whole_lines_pass_until_the_open_one_is_too_long() {
        let mut lines = Lines::new(8);
        assert_eq!(feed(&mut lines, b"ab"), "");
        assert_eq!(feed(&mut lines, b"c\nd\nef"), "abc\nd\n");
        assert_eq!(feed(&mut lines, b"ghijkl"), "efghijkl");
        assert_eq!(lines.patience(), None);
    }

    #[test]
    fn a_line_that_a_full_buffer_cut_waits_longest() {
        let patience = |bytes: &[u8]| {
            let mut lines = Lines::new(usize::MAX);
            feed(&mut lines, bytes);
            lines.patience().unwrap()
        };
        assert_eq!(patience(b"name? "), PROMPT_WAIT);
        assert_eq!(patience(b"\r 7%"), PROGRESS_BAR_WAIT);
        assert_eq!(patience(&b"line\n".repeat(BLOCK)[..BLOCK]), BLOCK_WAIT);
    }

    #[test]
    fn only_a_shells_report_is_a_crash_message() {
        let lines = [
            "Segmentation fault (core dumped)",
            "job.sh: line 3:   42 Aborted                 ./solver",
            "Aborted the third transaction",
            "job.sh: line 3: solver: command not found",
        ];
        assert_eq!(lines.map(is_crash_message), [true, true, false, false]);
    }

    #[test]
    fn last_words_are_plain_text() {
        let mut tail = Tail::new(Stream::Stderr);
        tail.extend(&b"early\n".repeat(1000));
        tail.extend(b"one\n\n\x1b[31mtwo\x1b[0m\r\nthr\xffee\x07");
        assert_eq!(tail.last_words(), "one\ntwo\nthr\u{fffd}ee");
    }
}
