//! Commands that reach a job through its state directory, when the job, the directory, the clock or
//! the reader misbehaves.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use stanchion::node::failover::Heritage;
use stanchion::store::journal;
use stanchion::store::state_dir::StateDir;

use crate::common::{Sandbox, Signal, signal, state_of, until};
use crate::failover::{FAILOVER, attach, folder, head};

/// Replaces `field` in the one record of the file `path`.
fn edit_record(path: &Path, field: &str, value: Value) {
    let mut record: Value = journal::first_record(&fs::read(path).unwrap()).unwrap();
    record[field] = value;
    fs::write(path, journal::line(&record)).unwrap();
}

fn stop_processes(pids: &[u32]) {
    pids.iter().for_each(|pid| signal(*pid, Signal::STOP));
    until(
        || "the stop".into(),
        || pids.iter().all(|pid| state_of(*pid) == Some('T')).then_some(()),
    );
}

#[test]
fn clean_removes_an_unfinished_job_only_when_lock_and_both_clocks_agree() {
    let sandbox = Sandbox::new();
    sandbox.start_sh("--detach --host-timeout 1h", "idle").wait().expect(0);
    let (pids, beat) = (head(&sandbox), folder(&sandbox).join("beat-1"));
    let set_modified = |time| fs::File::open(&beat).unwrap().set_modified(time).unwrap();
    let is_kept = || {
        sandbox.operate("clean").expect(0);
        beat.exists()
    };
    until(
        || "the head to stop between two beats".into(),
        || {
            pids.iter().for_each(|pid| signal(*pid, Signal::CONT));
            stop_processes(&pids);
            journal::first_record::<Value>(&fs::read(&beat).unwrap())
        },
    );
    // A job that has been suspended for years.
    edit_record(&beat, "time", 0.into());
    set_modified(UNIX_EPOCH);
    assert!(is_kept());
    // A head whose clock is years behind, on a file system whose locks are not shared.
    fs::remove_file(folder(&sandbox).join("lock")).unwrap();
    set_modified(std::time::SystemTime::now());
    assert!(is_kept());
    set_modified(UNIX_EPOCH);
    assert!(!is_kept());
}

#[test]
fn deleted_state_directory_ends_the_job_with_a_message() {
    for options in ["--state-dir home/stanchion", FAILOVER] {
        let sandbox = Sandbox::new();
        let job = sandbox.start_sh(options, "echo ready; idle");
        job.wait_for_output("ready", 1);
        until(|| "the deletion".into(), || fs::remove_dir_all(sandbox.path("home")).ok());
        job.wait().expect(69).says("has been deleted");
        sandbox.wait_until_clean();
    }
}

#[test]
fn waiting_command_ends_when_its_head_freezes() {
    for options in [FAILOVER, "--host-timeout 2s"] {
        let sandbox = Sandbox::new();
        sandbox.start_sh(&format!("{options} --detach"), "idle").wait().expect(0);
        let command = sandbox.spawn(&mut sandbox.stanchion("events --follow"));
        command.wait_for_output("epoch-started", 1);
        signal(head(&sandbox)[1], Signal::STOP);
        command.wait().expect(1).says("was lost before it answered");
    }
}

#[test]
fn command_of_another_release_does_not_affect_the_job() {
    let sandbox = Sandbox::new();
    sandbox.start_sh("--detach", "await go; echo finished").wait().expect(0);
    // The command then calls as a release that the head does not run.
    edit_record(&folder(&sandbox).join("job"), "release", "0.0.0".into());
    sandbox.operate("ps").expect(0).says("is not listed").says("0.0.0");
    sandbox.touch("go");
    assert_eq!(attach(&sandbox).wait().expect(0).stdout, "finished\n");
}

#[test]
fn key_of_a_job_of_an_earlier_build_is_readable() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/journal-format-1");
    let directory = StateDir(fs::read_dir(root).unwrap().next().unwrap().unwrap().path());
    assert!(Heritage::read_key(&directory.description().unwrap()).is_ok());
}

#[test]
fn extreme_and_unknown_commands_get_a_reply_and_the_job_continues() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2");
    job.wait_for_event("ranks-ready", 1);
    let directory = fs::read_dir(sandbox.path("tmp")).unwrap().next().unwrap().unwrap().path();
    let (all_ranks, forever) =
        (stanchion_protocol::RankSet::range(0..u32::MAX), json!({"secs": u64::MAX, "nanos": 0}));
    let no_ranks = stanchion_protocol::RankSet::new();
    let migrate = |ranks, to| json!({"Migrate": {"moves": [{"ranks": ranks, "to": to}], "hosts": [], "within": forever}});
    let commands = [
        json!("Hibernate"),
        json!({"Checkpoint": {}}),
        json!({"Signal": {"signal": i32::MIN, "ranks": null}}),
        json!({"Signal": {"signal": libc::SIGCONT, "ranks": all_ranks}}),
        json!({"Interrupt": i32::MAX}),
        json!({"Kill": {"ranks": all_ranks}}),
        json!({"Kill": {"ranks": no_ranks}}),
        json!({"Restart": {"from": u32::MAX}}),
        json!({"Migrate": {"moves": [], "hosts": [""], "within": forever}}),
        json!({"Migrate": {"moves": [], "hosts": [], "within": null}}),
        migrate(&all_ranks, json!("Away")),
        migrate(&no_ranks, json!({"Near": u32::MAX})),
        migrate(&stanchion_protocol::RankSet::range(0..1), json!({"Near": u32::MAX})),
    ];
    for command in commands {
        let mut socket = UnixStream::connect(directory.join("control")).unwrap();
        writeln!(socket, "{command}").unwrap();
        let mut replies = BufReader::new(socket).lines().map(Result::unwrap);
        assert!(replies.any(|reply| !reply.starts_with(r#"{"Event""#)), "{command}");
    }
    sandbox.finish_walker(job, "-n 2");
}

#[test]
fn attach_into_head_consumes_no_output() {
    for line_count in [3, 200_000] {
        let sandbox = Sandbox::new();
        sandbox.start(&format!("--detach seq {line_count}")).wait().expect(0);
        sandbox.wait_until_clean();
        assert_eq!(
            sandbox.shell("\"$STANCHION\" attach | head -n 1").wait().expect(0).stdout,
            "1\n"
        );
        assert_eq!(sandbox.operate("clean").expect(0).stdout, "");
        assert_eq!(sandbox.operate("attach").expect(0).stdout.lines().count(), line_count);
        assert_eq!(sandbox.operate("attach").expect(0).stdout, "");
    }
}

#[test]
fn attach_into_head_ends_while_the_job_is_silent() {
    let sandbox = Sandbox::new();
    sandbox.start_sh("--detach", "seq 3; await go").wait().expect(0);
    assert_eq!(sandbox.shell("\"$STANCHION\" attach | head -n 1").wait().expect(0).stdout, "1\n");
    sandbox.touch("go");
    assert_eq!(attach(&sandbox).wait().expect(0).stdout, "1\n2\n3\n");
}

#[test]
fn clean_removes_the_request_file_of_a_job_without_a_head() {
    let sandbox = Sandbox::new();
    let files = "--checkpoint-files ck --checkpoint-request file:STOP --checkpoint-every 1ms";
    sandbox.start_sh(&format!("{FAILOVER} -n 1 {files} --detach"), "idle").wait().expect(0);
    let directory = folder(&sandbox);
    let is_requested = || fs::metadata(directory.join("request")).is_ok_and(|meta| meta.len() > 0);
    until(|| "the request".into(), || is_requested().then_some(()));
    sandbox.processes().into_iter().for_each(|pid| signal(pid, Signal::STOP));
    while !sandbox.processes().is_empty() {
        sandbox.processes().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }
    fs::remove_file(directory.join("beat-1")).unwrap();
    edit_record(&directory.join("job"), "began", 0.into());
    fs::File::open(directory.join("job")).unwrap().set_modified(UNIX_EPOCH).unwrap();
    assert!(sandbox.path("STOP").exists());
    sandbox.operate("clean").expect(0);
    assert!(!sandbox.path("STOP").exists() && !directory.exists());
}
