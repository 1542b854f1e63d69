//! The ranks' output.

use std::io::Read;

use crate::common::shell::sh;
use crate::common::{Job, Sandbox, Signal, signal, until};

pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn numbers(count: usize) -> String {
    (0..count).map(|number| format!("{number}\n")).collect()
}

/// What one rank wrote, without its labels.
fn of_rank(labelled: &str, rank: usize) -> String {
    let label = format!("[{rank}] ");
    labelled.split_inclusive('\n').filter_map(|line| line.strip_prefix(&label)).collect()
}

#[test]
fn no_byte_is_lost_doubled_or_reordered_however_the_job_ends() {
    let text = numbers(60_000);
    let ends = [("exit 0", 0), ("exit 3", 3), ("kill -KILL $$", 137), ("init; abort 5", 5)];
    for (end, exit) in ends.into_iter().chain([("kill -TERM $PPID; idle", 143)]) {
        let sandbox = Sandbox::new();
        sandbox.write("text", &text);
        let script = format!("cat text; cat text >&2; : >$rank; await 0 1 2; {end}");
        let outcome = sandbox.run_sh("-n 3 --label --grace 200ms", &script).expect(exit);
        assert_eq!(outcome.stdout.lines().count(), 3 * 60_000);
        for rank in 0..3 {
            assert!(of_rank(&outcome.stdout, rank) == text, "{end}: rank {rank}");
            assert!(of_rank(&outcome.stderr, rank) == text, "{end}: rank {rank}");
        }
    }
}

#[test]
fn long_lines_of_different_ranks_do_not_mix() {
    let sandbox = Sandbox::new();
    let line = |rank: usize| rank.to_string().repeat(200_000) + "\n";
    (0..4).for_each(|rank| sandbox.write(&rank.to_string(), line(rank).repeat(10)));
    let outcome = sandbox.run_sh("-n 4", "cat $rank").expect(0);
    let lines: Vec<_> = outcome.stdout.split_inclusive('\n').collect();
    for expected in (0..4).map(line) {
        assert_eq!(lines.iter().filter(|line| **line == expected).count(), 10);
    }
    assert_eq!(lines.len(), 40);
}

#[test]
fn prompts_and_progress_bars_show_and_labels_stand_only_at_the_start_of_a_line() {
    let sandbox = Sandbox::new();
    let script = r"if [ $rank = 0 ]; then
            printf 'name? '; await a; printf '\r10%%'; await c; echo done
        else await b; echo other; fi";
    let job = sandbox.start_sh("-n 2 --label", script);
    for (shown, next) in [("name? ", "a"), ("10%", "b"), ("other", "c")] {
        job.wait_for_output(shown, 1);
        sandbox.touch(next);
    }
    assert_eq!(job.finish().expect(0).stdout, "[0] name? \r10%\n[1] other\n[0] done\n");
}

#[test]
fn binary_output_passes_unchanged_and_a_clean_run_adds_nothing() {
    let (sandbox, bytes) = (Sandbox::new(), noise(3 << 20));
    sandbox.write("noise", &bytes);
    for programs in ["cat noise", "cat noise : -n 2 true"] {
        let outcome = sandbox.run(programs).expect(0);
        assert!(outcome.bytes == bytes);
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn messages_go_to_standard_error_on_lines_of_their_own() {
    let outcome = Sandbox::new().run_sh("", "printf out; printf err >&2; exit 3").expect(3);
    assert_eq!(outcome.stdout, "out");
    assert!(outcome.stderr.starts_with("err\nstanchion: rank 0"), "{}", outcome.stderr);
}

fn figure(pid: u32, file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let rest = text.split_once(name).unwrap().1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Starts a job whose output nobody reads, and waits until its first rank can write no more.
fn stalled<'a>(sandbox: &'a Sandbox, arguments: &str) -> (Job<'a>, std::io::PipeReader) {
    let (reader, writer) = std::io::pipe().unwrap();
    let job = sandbox
        .spawn(sandbox.stanchion(&format!("run --events events {arguments}")).stdout(writer));
    job.wait_for_event("epoch-started", 1);
    let (writer, mut last) = (job.rank_pid(0), None);
    let has_stalled = || {
        job.status();
        let written = Some(figure(writer, "io", "wchar:"));
        let is_full = rustix::io::ioctl_fionread(&reader).unwrap() > 0;
        (std::mem::replace(&mut last, written) == written && is_full).then_some(())
    };
    until(|| "the writer to stall".into(), has_stalled);
    (job, reader)
}

#[test]
fn a_stalled_reader_or_a_huge_line_slows_the_writer_and_loses_nothing() {
    const EACH: u64 = 100 << 20;
    let sandbox = Sandbox::new();
    let (job, mut reader) = stalled(&sandbox, &format!("-n 2 head -c {EACH} /dev/zero"));
    let head = job.daemon_pid(0);
    let first = std::io::copy(&mut (&mut reader).take(EACH), &mut std::io::sink()).unwrap();
    assert!(figure(head, "status", "VmHWM:") < 48 << 10);
    assert_eq!(first + std::io::copy(&mut reader, &mut std::io::sink()).unwrap(), 2 * EACH);
    job.finish().expect(0);
}

#[test]
fn a_job_recovers_and_can_be_ended_while_its_reader_is_stalled() {
    for hosts in ["", "--launcher local --hosts a,b --host-timeout 3s"] {
        let sandbox = Sandbox::new();
        let options = format!("-n 2 --on-failure restart --grace 100ms {hosts} yes");
        let (job, _reader) = stalled(&sandbox, &options);
        let has_outlasted = || hosts.is_empty() || job.status()["seconds"].as_f64() > Some(4.0);
        until(|| "the host timeout to pass".into(), || has_outlasted().then_some(()));
        signal(job.rank_pid(1), Signal::KILL);
        job.wait_for_event("epoch-started", 2);
        job.signal(Signal::TERM);
        assert!(job.wait().expect(143).events_of("host-lost").is_empty());
        sandbox.wait_until_clean();
    }
}

#[test]
fn a_job_that_fails_while_its_reader_is_stalled_loses_nothing() {
    let sandbox = Sandbox::new();
    let text = numbers(30_000);
    sandbox.write("text", &text);
    let (reader, writer) = std::io::pipe().unwrap();
    let script = sh("cat text; : >$rank; await 0 1; [ $rank = 0 ] && exec sleep 600; exit 3");
    let arguments = format!("run --events events -n 2 --label {script}");
    let job = sandbox.spawn(sandbox.stanchion(&arguments).stdout(writer));
    job.wait_for_event("rank-failed", 1);
    let output = std::io::read_to_string(reader).unwrap();
    assert!(of_rank(&output, 0) == text && of_rank(&output, 1) == text);
    job.finish().expect(3);
}

#[test]
fn a_reader_that_leaves_ends_the_job_quietly() {
    let line =
        r#"{ "$STANCHION" run -n 3 --on-failure restart yes; echo "status $?" >&2; } | head -n 1"#;
    let outcome = Sandbox::new().shell(line).finish();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("y\n", "status 141\n"));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let outcome = Sandbox::new().shell(r#""$STANCHION" run echo result >/dev/full"#).finish();
    outcome.expect(1).says("cannot write to standard output: No space left on device");
}

#[test]
fn the_log_directory_has_a_file_for_each_rank_epoch_and_stream() {
    let sandbox = Sandbox::new();
    let script = "echo out $rank@$epoch; printf 'err %s' $rank@$epoch >&2; : >$rank; await 0 1
                  [ $epoch = 1 ]";
    let options = "-n 2 --label --log-dir deep/logs --on-failure restart";
    let outcome = sandbox.run_sh(options, script).expect(0);
    let job = &outcome.events[0]["job"].as_str().unwrap()[..8];
    for (rank, epoch) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
        let log =
            |stream| sandbox.read(&format!("deep/logs/{job}.rank-{rank}.epoch-{epoch}.{stream}"));
        assert_eq!(log("stdout"), format!("out {rank}@{epoch}\n"));
        assert_eq!(log("stderr"), format!("err {rank}@{epoch}"));
        assert!(outcome.stdout.contains(&format!("[{rank}] out {rank}@{epoch}\n")));
    }
}

#[test]
fn a_log_or_events_file_that_fills_up_is_reported_and_the_job_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.write("text", numbers(10_000));
    let script = sh("cat text");
    let line =
        format!("ulimit -f 1; exec \"$STANCHION\" run --log-dir logs --events /dev/full {script}");
    let outcome = sandbox.shell(&line).finish().expect(0);
    let outcome = outcome.says("the logs in \"logs\" end here").says("the events file ends here");
    assert!(outcome.stdout == numbers(10_000));
}

#[test]
fn events_sent_to_a_stream_add_to_its_file() {
    let sandbox = Sandbox::new();
    let line = r#"echo earlier >log; "$STANCHION" run --events /dev/stdout echo result >>log"#;
    sandbox.shell(line).finish().expect(0);
    let log = sandbox.read("log");
    let (events, others): (Vec<_>, Vec<_>) = log.lines().partition(|line| line.starts_with('{'));
    assert_eq!((events.len(), others), (3, vec!["earlier", "result"]));
}

#[test]
fn log_lines_name_the_process_as_job_rank_and_epoch() {
    let outcome = Sandbox::new().run_sh("--log-level debug --on-failure restart", "[ $epoch = 1 ]");
    let job = outcome.events[0]["job"].as_str().unwrap()[..8].to_owned();
    let outcome = outcome.expect(0).says(&format!("{job}.0@0}}: exited with status 1"));
    assert_eq!(outcome.says(&format!("{job}.0@1}}: finished")).stdout, "");
}

#[test]
fn line_fragment_never_joins_a_line_of_the_next_epoch() {
    let script = "[ $epoch = 1 ] && exec echo 2,5678; printf 1,12; kill -KILL $$";
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run_sh("--on-failure restart", script).expect(0).stdout, "1,12\n2,5678\n");
    let arguments = format!("mpiexec -outfile-pattern rows --on-failure restart {}", sh(script));
    sandbox.operate(&arguments).expect(0);
    assert_eq!(sandbox.read("rows"), "1,12\n2,5678\n");
}

#[test]
fn rows_that_a_buffer_cut_do_not_join_when_their_ranks_are_killed() {
    let sandbox = Sandbox::new();
    sandbox.write("block", &"123456789\n".repeat(500)[..4096]);
    let script = "cat block; : >$rank; await 0 1; kill -KILL $$";
    let outcome = sandbox.run_sh("-n 2", script).expect(137);
    assert_eq!(outcome.stdout.lines().filter(|line| *line == "123456").count(), 2);
}
