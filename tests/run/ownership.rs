//! Stanchion deletes and overwrites only files that it made.

use std::fs;

use serde_json::Value;

use crate::common::Sandbox;
use crate::common::walker::{expect_answers, first_step};

fn write_nested(sandbox: &Sandbox, path: &str, contents: &str) {
    fs::create_dir_all(sandbox.path(path).parent().unwrap()).unwrap();
    sandbox.write(path, contents);
}

/// Returns the `job` and `event` fields of each line of the file `name`.
fn read_events(sandbox: &Sandbox, name: &str) -> Vec<(String, String)> {
    let parse_line = |line| {
        let event: Value = serde_json::from_str(line).unwrap();
        (event["job"].to_string(), event["event"].as_str().unwrap().into())
    };
    sandbox.read(name).lines().map(parse_line).collect()
}

#[test]
fn program_directories_with_checkpoint_names_are_kept_and_ignored() {
    let sandbox = Sandbox::new();
    let user_files = [
        "ck/checkpoint-000000/manifest",
        "ck/checkpoint-000000/rank-0",
        "ck/checkpoint-000000/model",
        "ck/checkpoint-000000.partial/model",
        "ck/checkpoint-100000/model",
        "ck/checkpoint-200000",
    ];
    user_files.iter().for_each(|path| write_nested(&sandbox, path, "weights"));
    let options = "--checkpoint-dir ck --checkpoint-keep 1 --env EVERY=30000";
    assert_eq!(sandbox.run_walker(options).expect(0).stderr, "");
    let resumed = sandbox.run_walker("--checkpoint-dir ck --resume");
    assert_eq!(resumed.stderr, "");
    assert_eq!(first_step(&expect_answers(resumed, ""), 0), 90_000);
    assert_eq!(user_files.map(|path| sandbox.read(path)), ["weights"; 6]);
    assert!(!sandbox.path("ck/checkpoint-000002").exists());
}

#[test]
fn user_file_inside_an_expired_checkpoint_is_kept() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("--checkpoint-dir ck --checkpoint-keep 1");
    job.wait_for_event("ranks-ready", 1);
    sandbox.operate("checkpoint").expect(0);
    sandbox.write("ck/checkpoint-000001/notes", "converged");
    sandbox.operate("checkpoint").expect(0);
    sandbox.finish_walker(job, "");
    assert_eq!(sandbox.read("ck/checkpoint-000001/notes"), "converged");
    assert_eq!(fs::read_dir(sandbox.path("ck/checkpoint-000001")).unwrap().count(), 1);
    assert_eq!(sandbox.operate("checkpoints ck --verify").expect(0).stdout.lines().count(), 2);
}

#[test]
fn deleted_checkpoint_directory_is_created_and_locked_again() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2 --checkpoint-dir out/ck");
    job.wait_for_event("ranks-ready", 1);
    fs::remove_dir_all(sandbox.path("out")).unwrap();
    sandbox.operate("checkpoint").expect(0);
    let second_job = sandbox.operate("run -n 2 --checkpoint-dir out/ck --resume true");
    second_job.expect(2).says("another job is using");
    sandbox.finish_walker(job, "-n 2");
    let resumed = sandbox.run_walker("-n 2 --checkpoint-dir out/ck --resume");
    assert_eq!(expect_answers(resumed, "-n 2").events_of("checkpoint-restored").len(), 1);
}

#[test]
fn job_leaves_a_deleted_directory_to_the_job_that_created_it_again() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("--checkpoint-dir ck");
    job.wait_for_event("ranks-ready", 1);
    fs::remove_dir_all(sandbox.path("ck")).unwrap();
    sandbox.operate("run --checkpoint-dir ck true").expect(0);
    sandbox.operate("checkpoint").expect(1).says("has taken");
    sandbox.finish_walker(job, "");
    assert_eq!(fs::read_dir(sandbox.path("ck")).unwrap().count(), 1);
}

#[test]
fn events_of_earlier_jobs_are_saved_in_numbered_files() {
    let sandbox = Sandbox::new();
    let run_job = |program: &str, exit| {
        sandbox.operate(&format!("run --events job.jsonl {program}")).expect(exit);
        sandbox.read("job.jsonl")
    };
    let expected = [run_job("false", 1), run_job("true", 0), run_job("true", 0)];
    assert_eq!(
        ["job.jsonl.1", "job.jsonl.2", "job.jsonl"].map(|name| sandbox.read(name)),
        expected
    );
    assert!(expected[0].contains("rank-failed") && !expected[2].contains("rank-failed"));
}

#[test]
fn concurrent_jobs_do_not_share_an_events_file() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_sh("", "await go");
    job.wait_for_event("epoch-started", 1);
    sandbox.operate("run --events events true").expect(0).says("events.1");
    sandbox.touch("go");
    job.finish().expect(0);
    for name in ["events", "events.1"] {
        let (mut jobs, kinds): (Vec<_>, Vec<_>) = read_events(&sandbox, name).into_iter().unzip();
        jobs.dedup();
        assert_eq!(jobs.len(), 1);
        assert_eq!(kinds, ["job-started", "epoch-started", "job-ended"]);
    }
}

#[test]
fn events_option_refuses_a_file_with_other_data() {
    let sandbox = Sandbox::new();
    sandbox.write("input.dat", "1 2 3\n");
    sandbox.operate("run --events input.dat true").expect(2).says("other data than events");
    assert_eq!(sandbox.read("input.dat"), "1 2 3\n");
}

#[test]
fn clean_keeps_the_directory_of_another_host_in_a_shared_tmpdir() {
    let sandbox = Sandbox::new();
    let uid = rustix::process::geteuid().as_raw();
    let directory = sandbox.path(format!("tmp/stanchion-{uid}-{}", "a".repeat(32)));
    let mut builder = fs::DirBuilder::new();
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700).create(&directory).unwrap();
    std::os::unix::fs::symlink("another-host", directory.join("host")).unwrap();
    assert_eq!(sandbox.operate("clean").expect(0).stdout, "");
    fs::remove_file(directory.join("host")).unwrap();
    sandbox.operate("clean").expect(0);
    assert!(!directory.exists());
}

#[test]
fn sigterm_ends_a_job_whose_events_pipe_is_full() {
    let sandbox = Sandbox::new();
    assert!(sandbox.command("mkfifo").arg("pipe").status().unwrap().success());
    let mut options = fs::File::options();
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
    let mut pipe = options.read(true).write(true).open(sandbox.path("pipe")).unwrap();
    while std::io::Write::write(&mut pipe, &[0; 4096]).is_ok() {}
    let program = crate::common::shell::sh("echo ready; idle");
    let job = sandbox
        .spawn(&mut sandbox.stanchion(&format!("run --grace 200ms --events pipe {program}")));
    job.wait_for_output("ready", 1);
    job.signal(crate::common::Signal::TERM);
    job.finish().expect(143);
}
