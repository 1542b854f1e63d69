//! Which of a rank's processes get a signal.
//!
//! A rank is often more than its program: wrappers above it, workers below it, and a `tee` beside
//! it. The program is the outermost process that handles the signal and is no shell.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use stanchion_protocol::Signal;

use super::signals;

const SHELLS: [&str; 11] =
    ["ash", "bash", "bsd-csh", "busybox", "csh", "dash", "ksh", "ksh93", "sh", "tcsh", "zsh"];

#[derive(Default)]
pub struct ProcessTree {
    pid: u32,
    /// It is in another process group than the root, as `timeout` arranges.
    has_left_group: bool,
    /// The signals that it catches, or blocks in order to read them; bit 0 is signal 1.
    handled_mask: u64,
    is_shell: bool,
    /// It is blocked in `wait`, as a wrapper is.
    is_waiting: bool,
    /// Its standard input is a pipe from another process of the rank.
    is_pipe_reader: bool,
    is_dumping_core: bool,
    children: Vec<ProcessTree>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Recipients {
    /// The root's process group gets the signal, in addition to `pids`.
    is_whole_group: bool,
    pids: Vec<u32>,
    /// The recipients that handle the signal, and so may outlive the root.
    pub handlers: Vec<u32>,
    /// Spared, since they carry a handler's output.
    pub pipe_readers: Vec<u32>,
}

/// Returns the first value of the line `name` in the text of `/proc/PID/status` or `/proc/PID/io`.
pub(super) fn get_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    rest.split_whitespace().next()
}

pub(super) fn read_proc_file(pid: u32, name: &str) -> String {
    // `fs::read` asks for the size, which is 0 here, and then reads in small steps.
    let mut bytes = Vec::with_capacity(4096);
    let file = fs::File::open(format!("/proc/{pid}/{name}"));
    _ = file.and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

fn read_link(pid: u32, name: &str) -> PathBuf {
    fs::read_link(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

impl ProcessTree {
    /// Reads `root`, which leads a session, and its descendants in that session.
    pub fn read(root: u32) -> Self {
        Self::read_subtree(root, root).unwrap_or(Self { pid: root, ..Self::default() })
    }

    fn read_subtree(root: u32, pid: u32) -> Option<Self> {
        let status = read_proc_file(pid, "status");
        let is_root = |name| get_field(&status, name).is_none_or(|id| id.parse() == Ok(root));
        if !is_root("NSsid") {
            return None;
        }
        let get_mask = |name| u64::from_str_radix(get_field(&status, name)?, 16).ok();
        let children: Vec<_> = read_proc_file(pid, &format!("task/{pid}/children"))
            .split_whitespace()
            .filter_map(|child| Self::read_subtree(root, child.parse().ok()?))
            .collect();
        let executable = read_link(pid, "exe");
        let is_shell = SHELLS.iter().any(|shell| executable.ends_with(shell));
        let is_own_pipe = |stdin: &Path| {
            stdin.to_string_lossy().starts_with("pipe:") && stdin != read_link(root, "fd/0")
        };
        Some(Self {
            pid,
            has_left_group: !is_root("NSpgid"),
            // A shell blocks signals around each fork.
            handled_mask: get_mask("SigCgt")? | if is_shell { 0 } else { get_mask("SigBlk")? },
            is_shell,
            is_waiting: !children.is_empty() && read_proc_file(pid, "wchan") == "do_wait",
            is_pipe_reader: pid != root && is_own_pipe(&read_link(pid, "fd/0")),
            is_dumping_core: get_field(&status, "CoreDumping") == Some("1"),
            children,
        })
    }

    fn has_handler(&self, signal: Signal) -> bool {
        (1..=64).contains(&signal.0) && self.handled_mask >> (signal.0 - 1) & 1 == 1
    }

    pub fn is_wrapper(&self) -> bool {
        self.is_shell || self.is_waiting
    }

    fn has_process(&self, predicate: &impl Fn(&Self) -> bool) -> bool {
        predicate(self) || self.children.iter().any(|child| child.has_process(predicate))
    }

    fn has_program(&self, signal: Signal) -> bool {
        self.has_process(&|process| !process.is_shell && process.has_handler(signal))
    }

    /// Returns true if a process dumps core that has only wrappers above it, and at least one.
    pub fn is_dumping_in_wrapper(&self) -> bool {
        let has_crashed = |child: &Self| child.is_dumping_core || child.is_dumping_in_wrapper();
        self.is_wrapper() && self.children.iter().any(has_crashed)
    }

    /// Returns `signal`, or SIGTERM if the program handles only that.
    pub fn select_stop_signal(&self, signal: Signal) -> Signal {
        let is_handled = |signal| match self.has_program(Signal::TERM) {
            true => self.has_program(signal),
            false => self.has_process(&|process| process.has_handler(signal)),
        };
        if !is_handled(signal) && is_handled(Signal::TERM) { Signal::TERM } else { signal }
    }

    /// Selects the recipients of a `signal` that is to end the rank. That is every process except
    /// those which the program needs while it handles the signal.
    pub fn select_for_stop(&self, signal: Signal) -> Recipients {
        let mut recipients =
            Recipients { is_whole_group: !self.has_program(signal), ..Recipients::default() };
        self.collect_for_stop(signal, &mut recipients);
        recipients
    }

    fn collect_for_stop(&self, signal: Signal, recipients: &mut Recipients) {
        if !recipients.is_whole_group && self.is_pipe_reader && !self.has_program(signal) {
            return recipients.pipe_readers.push(self.pid);
        }
        recipients
            .pids
            .extend((!recipients.is_whole_group || self.has_left_group).then_some(self.pid));
        recipients.handlers.extend(self.has_handler(signal).then_some(self.pid));
        let is_program = !self.is_shell && self.has_handler(signal);
        for child in &self.children {
            if !is_program || self.is_waiting && child.has_program(signal) {
                child.collect_for_stop(signal, recipients);
            }
        }
    }

    /// Selects the recipients of a `signal` that the rank is meant to survive: the program, and
    /// the wrappers that trap it. If there are none, the signal has its default effect on all.
    pub fn select_for_notification(&self, signal: Signal) -> Recipients {
        let mut pids = Vec::new();
        if is_user_signal(signal) || self.has_program(signal) {
            self.collect_handlers(signal, &mut pids);
        }
        Recipients { is_whole_group: pids.is_empty(), pids, ..Recipients::default() }
    }

    fn collect_handlers(&self, signal: Signal, pids: &mut Vec<u32>) {
        let known_count = pids.len();
        // DataLoader workers catch SIGTERM and SIGSEGV even if their parent does not.
        if self.is_wrapper() || !self.has_handler(signal) && is_user_signal(signal) {
            self.children.iter().for_each(|child| child.collect_handlers(signal, pids));
        }
        // For an EXIT trap bash catches every fatal signal, and still dies of it.
        let has_exit_trap = self.is_shell && self.has_handler(Signal::VTALRM);
        if self.has_handler(signal) && !(has_exit_trap && pids.len() > known_count) {
            pids.push(self.pid);
        }
    }
}

fn is_user_signal(signal: Signal) -> bool {
    [Signal::USR1, Signal::USR2].contains(&signal)
}

impl Recipients {
    pub fn send_signal(&self, root: u32, signal: Signal) {
        if self.is_whole_group {
            signals::send_to_group(root, signal);
        }
        self.pids.iter().for_each(|pid| signals::send(*pid, signal));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_process<const N: usize>(
        pid: u32,
        handled: &[Signal],
        children: [ProcessTree; N],
    ) -> ProcessTree {
        let handled_mask = handled.iter().map(|signal| 1 << (signal.0 - 1)).sum();
        ProcessTree { pid, handled_mask, children: children.into(), ..ProcessTree::default() }
    }

    /// `sh -c 'program | tee'`, where the program (2) has a worker (3) that catches SIGTERM.
    fn make_pipeline(shell_signals: &[Signal], program_signals: &[Signal]) -> ProcessTree {
        let program = make_process(2, program_signals, [make_process(3, &[Signal::TERM], [])]);
        let tee = ProcessTree { is_pipe_reader: true, ..make_process(4, &[], []) };
        ProcessTree { is_shell: true, ..make_process(1, shell_signals, [program, tee]) }
    }

    #[test]
    fn stop_spares_workers_only_for_a_program_with_a_handler() {
        let recipients = make_pipeline(&[], &[Signal::TERM]).select_for_stop(Signal::TERM);
        let expected = Recipients {
            is_whole_group: false,
            pids: vec![1, 2],
            handlers: vec![2],
            pipe_readers: vec![4],
        };
        assert_eq!(recipients, expected);
        assert_eq!(make_pipeline(&[], &[]).select_for_stop(Signal::TERM).pids, [1, 2, 3]);
        assert!(make_pipeline(&[], &[]).select_for_stop(Signal::HUP).is_whole_group);
    }

    #[test]
    fn notification_reaches_only_handlers() {
        let select = |shell_signals: &[Signal], program_signals: &[Signal], signal| {
            make_pipeline(shell_signals, program_signals).select_for_notification(signal)
        };
        let usr1 = Signal::USR1;
        assert_eq!(select(&[], &[usr1], usr1).pids, [2]);
        assert_eq!(select(&[usr1], &[], usr1).pids, [1]);
        assert_eq!(select(&[usr1], &[usr1], usr1).pids, [2, 1]);
        assert_eq!(select(&[usr1, Signal::VTALRM], &[usr1], usr1).pids, [2]);
        assert!(select(&[], &[], usr1).is_whole_group);
        assert!(select(&[], &[], Signal::TERM).is_whole_group);
    }

    #[test]
    fn program_that_handles_only_sigterm_gets_sigterm() {
        let select = |handled: &[Signal]| {
            make_pipeline(&[Signal::INT], handled).select_stop_signal(Signal::INT)
        };
        assert_eq!(select(&[Signal::TERM]), Signal::TERM);
        assert_eq!(select(&[Signal::TERM, Signal::INT]), Signal::INT);
        assert_eq!(make_process(1, &[], []).select_stop_signal(Signal::INT), Signal::INT);
    }
}
