//! Standard input that is still being written when the head is lost.

use std::io::Write;
use std::process::Stdio;

use crate::common::shell::sh;
use crate::common::{Job, Sandbox, Signal, signal};
use crate::failover::{FAILOVER, attach, head};

/// Starts a job whose rank 0 runs `script`, and writes `input` to its standard input, which stays open.
fn start_with_pipe<'a>(sandbox: &'a Sandbox, options: &str, script: &str, input: &str) -> Job<'a> {
    let program = sh(&format!("[ $rank = 0 ] || exit 0; {script}"));
    let mut command =
        sandbox.stanchion(&format!("run --events events {FAILOVER} {options} {program}"));
    let mut job = sandbox.spawn(command.stdin(Stdio::piped()));
    job.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    job.wait_for_event("epoch-started", 1);
    job
}

#[test]
fn pipe_continues_while_the_launcher_lives() {
    let sandbox = Sandbox::new();
    let mut job = start_with_pipe(&sandbox, "", "cat", "before\n");
    job.wait_for_output("before", 1);
    let is_head = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "stn-head\n")
    };
    signal(sandbox.processes().into_iter().find(is_head).unwrap(), Signal::KILL);
    job.wait_for_event("head-changed", 1);
    job.stdin.as_mut().unwrap().write_all(b"after\n").unwrap();
    assert_eq!(job.wait().expect(0).stdout, "before\nafter\n");
}

#[test]
fn job_that_needs_a_cut_off_pipe_fails_with_the_reason() {
    for input in ["before\n", ""] {
        let sandbox = Sandbox::new();
        let _launcher = start_with_pipe(&sandbox, "--detach", "echo ready; wc -l", input);
        let reader = attach(&sandbox);
        reader.wait_for_output("ready", 1);
        signal(head(&sandbox)[1], Signal::KILL);
        reader.wait().expect(1).says("standard input").says("cut off");
    }
}

#[test]
fn job_that_never_reads_an_idle_pipe_continues() {
    let sandbox = Sandbox::new();
    let _launcher = start_with_pipe(&sandbox, "--detach", "await go; echo finished", "");
    let reader = attach(&sandbox);
    signal(head(&sandbox)[1], Signal::KILL);
    reader.wait_for_event("head-changed", 1);
    sandbox.operate("ps --json").expect(0);
    sandbox.touch("go");
    assert_eq!(reader.wait().expect(0).stdout, "finished\n");
}
