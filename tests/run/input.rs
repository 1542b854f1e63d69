//! The launcher's standard input.

use std::io::Write;
use std::process::Stdio;

use crate::common::shell::sh;
use crate::common::walker::example;
use crate::common::{Sandbox, Signal, signal};
use crate::streams::noise;

/// Ways to give the file `input` to a command.
const SOURCES: [&str; 2] = ["cat input |", "<input"];

#[test]
fn it_goes_to_rank_0_another_rank_all_or_none() {
    let (sandbox, bytes) = (Sandbox::new(), noise(700_000));
    sandbox.write("input", &bytes);
    let choices = [("", "0"), ("--stdin 2", "2"), ("--stdin all", "012"), ("--stdin NONE", "")];
    for source in SOURCES {
        for (option, readers) in choices {
            let line = format!("{source} \"$STANCHION\" run -n 3 {option} {}", sh("cat >$rank"));
            sandbox.shell(&line).finish().expect(0);
            for rank in ["0", "1", "2"] {
                let expected = if readers.contains(rank) { &bytes[..] } else { &[] };
                assert!(
                    std::fs::read(sandbox.path(rank)).unwrap() == expected,
                    "{source} {option}"
                );
            }
        }
    }
}

#[test]
fn a_restarted_rank_gets_it_again_from_the_start() {
    let (sandbox, bytes) = (Sandbox::new(), noise(1_500_000));
    sandbox.write("input", &bytes);
    let script = sh(
        "case $epoch in 0) head -c 600000 >/dev/null;; 1) cat >/dev/null;; 2) exec cat;; esac; exit 1",
    );
    for source in SOURCES {
        for policy in ["restart", "replace"] {
            let line = format!("{source} \"$STANCHION\" run --on-failure {policy} {script}");
            assert!(sandbox.shell(&line).finish().expect(0).bytes == bytes, "{source} {policy}");
        }
    }
}

#[test]
fn a_pipe_that_is_still_open_is_replayed_and_does_not_hold_the_end_up() {
    let sandbox = Sandbox::new();
    let script = sh("read -r a; echo $epoch $a; [ $epoch = 1 ] && read -r b && echo $b");
    let mut command = sandbox.stanchion(&format!("run --on-failure restart {script}"));
    let mut job = sandbox.spawn(command.stdin(Stdio::piped()));
    let mut pipe = job.stdin.take().unwrap();
    pipe.write_all(b"first\n").unwrap();
    job.wait_for_output("1 first", 1);
    pipe.write_all(b"second\n").unwrap();
    assert_eq!(job.finish().expect(0).stdout, "0 first\n1 first\nsecond\n");
}

#[test]
fn a_pipe_too_long_to_replay_ends_the_job_and_is_not_passed_on_in_part() {
    let script = sh("[ $epoch = 1 ] && exec wc -c; cat >/dev/null; exit 1");
    let line =
        format!("head -c 270000000 /dev/zero | \"$STANCHION\" run --on-failure restart {script}");
    let outcome = Sandbox::new().shell(&line).finish().expect(1);
    assert_eq!(outcome.says("only the last 256 MiB of a pipe are kept").stdout, "");
}

#[test]
fn a_file_is_read_from_where_the_shell_left_it() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "header\nbody\n");
    let outcome = sandbox.shell(r#"{ read -r _; "$STANCHION" run cat; } <input"#).finish();
    assert_eq!(outcome.expect(0).stdout, "body\n");
}

#[test]
fn an_endless_closed_or_unreadable_input_is_no_trouble() {
    for line in ["yes | RUN head -n 0", "RUN cat <&-", "RUN cat 0>file", "RUN cat <."] {
        let line = line.replace("RUN", "\"$STANCHION\" run -n 2 --stdin all");
        let outcome = Sandbox::new().shell(&line).finish().expect(0);
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("", ""), "{line}");
    }
}

#[test]
fn input_that_is_never_needed_again_does_not_touch_the_disk() {
    let line = r#"ulimit -f 0; head -c 3000000 /dev/zero | "$STANCHION" run wc -c"#;
    assert_eq!(Sandbox::new().shell(line).finish().expect(0).stdout.trim(), "3000000");
}

#[test]
fn program_that_reads_in_its_main_loop_is_neither_moved_nor_restored() {
    for is_killed in [false, true] {
        let sandbox = Sandbox::new();
        let hosts = "--launcher local --hosts a:1,b:1 --spares 1 --on-failure restart";
        let arguments =
            format!("run --events events {hosts} --checkpoint-every 1s {} sum", example("trainer"));
        let mut job = sandbox.spawn(sandbox.stanchion(&arguments).stdin(Stdio::piped()));
        let mut pipe = job.stdin.take().unwrap();
        let mut line_count = 0;
        let feed_until_checkpoint = || {
            line_count += 1;
            pipe.write_all(b"1\n").unwrap();
            let events = sandbox.read("events");
            (events.matches("checkpoint-committed").count() >= 2).then_some(())
        };
        crate::common::until(|| "two checkpoints".into(), feed_until_checkpoint);
        let reason = "rank 0 reads standard input in its main loop";
        if is_killed {
            signal(job.rank_pid(0), Signal::KILL);
            assert_eq!(job.finish().expect(69).says(reason).stdout, "");
        } else {
            sandbox.operate("drain a").expect(1).says(reason);
            sandbox.operate("restart").expect(1).says(reason);
            pipe.write_all(b"end\n").unwrap();
            assert_eq!(job.finish().expect(0).stdout, format!("sum {line_count}\n"));
        }
    }
}

#[test]
fn program_that_reads_its_settings_is_restored_and_gets_them_again() {
    for (option, warning_count) in [("", 1), ("--stdin-replay", 0)] {
        let sandbox = Sandbox::new();
        sandbox.write("input", "fine\nan unread comment\n");
        let run =
            format!("run --events events --on-failure restart {option} {}", example("trainer"));
        let job = sandbox.shell(&format!("exec \"$STANCHION\" {run} settings <input"));
        job.wait_for_event("ranks-ready", 1);
        sandbox.operate("checkpoint").expect(0);
        signal(job.rank_pid(0), Signal::KILL);
        job.wait_for_output("settings fine", 2);
        sandbox.touch("go");
        let outcome = job.finish().expect(0);
        assert_eq!(outcome.events_of("checkpoint-restored").len(), 1);
        assert_eq!(outcome.events_of("stdin-replayed").len(), warning_count);
    }
}

const STREAMING_REASON: &str = "rank 0 reads standard input in its main loop";

#[test]
fn small_buffered_input_is_not_replayed_onto_a_checkpoint() {
    for source in SOURCES {
        for (options, early) in [("", ""), ("", "early"), ("--checkpoint-every 1h", "early")] {
            let sandbox = Sandbox::new();
            sandbox.write("input", "0\n1\n2\n3\nfail\n4\n");
            let run = format!("run --on-failure restart {options} {}", example("trainer"));
            let job = sandbox.shell(&format!("{source} \"$STANCHION\" {run} records {early}"));
            assert_eq!(job.finish().expect(69).says(STREAMING_REASON).stdout, "");
        }
    }
}

#[test]
fn resumed_job_ends_when_it_reads_records_again() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "1\n2\n");
    let run = format!("run --checkpoint-dir saved --resume {}", example("trainer"));
    let line = format!("\"$STANCHION\" {run} records <input");
    assert_eq!(sandbox.shell(&line).finish().expect(0).stdout, "sum 3\n");
    sandbox.shell(&line).finish().expect(69).says(STREAMING_REASON);
}

#[test]
fn metered_input_arrives_unchanged() {
    let (sandbox, bytes) = (Sandbox::new(), noise(1_500_000));
    sandbox.write("input", &bytes);
    for source in SOURCES {
        let run = format!("{source} \"$STANCHION\" run --checkpoint-every 1h");
        assert!(sandbox.shell(&format!("{run} cat")).finish().expect(0).bytes == bytes);
        sandbox.shell(&format!("{run} head -n 1")).finish().expect(0);
    }
}

#[test]
fn program_without_the_sdk_gets_a_small_input_in_one_read() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "1\n2\n");
    let line = r#""$STANCHION" run --on-failure restart dd count=1 status=none <input"#;
    assert_eq!(sandbox.shell(line).finish().expect(0).stdout, "1\n2\n");
}
