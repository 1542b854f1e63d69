//! The checkpoint directory: what a job leaves there, and what a later job makes of it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::Value;

use crate::common::walker::{example, expect_answers, first_step, saved_steps};
use crate::common::{Outcome, Sandbox, Signal, signal};

const RESUME: &str = "--checkpoint-dir ck --resume";

/// Leaves checkpoints 2 and 3, of steps 60,000 and 90,000.
fn with_checkpoints(options: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run_walker(&format!("{options} --checkpoint-dir ck --env EVERY=30000")).expect(0);
    sandbox
}

fn listing(sandbox: &Sandbox, options: &str) -> Vec<(u64, String)> {
    let rows: Vec<Value> =
        serde_json::from_str(&sandbox.operate(&format!("checkpoints ck --json {options}")).stdout)
            .unwrap();
    rows.iter()
        .map(|row| (row["checkpoint"].as_u64().unwrap(), row["state"].as_str().unwrap().into()))
        .collect()
}

#[test]
fn a_stopped_job_goes_on_in_a_later_one_on_other_hosts_and_loses_no_step() {
    for (stop, status) in [("checkpoint --stop", 75), ("kill", 143)] {
        let sandbox = Sandbox::new();
        let job = sandbox.start_walker(&format!("-n 4 {RESUME}"));
        job.wait_for_output("begins epoch 0 at step 0", 4);
        sandbox.operate("checkpoint").expect(0);
        sandbox.operate(stop).expect(0);
        let stopped = job.finish().expect(status).says("--resume goes on from checkpoint 2");
        let resumed = sandbox.run_walker(&format!("--launcher local --hosts x,y -n 4 {RESUME}"));
        assert_eq!(first_step(&expect_answers(resumed, "-n 4"), 0), saved_steps(&stopped, 0)[1]);
    }
}

#[test]
fn a_job_that_ends_unfinished_leaves_its_last_checkpoint_even_of_a_lost_host() {
    let sandbox = Sandbox::new();
    let state = "--env WORDS=300000";
    let job = sandbox.start_walker(&format!(
        "--launcher local --hosts a,b,c {state} {RESUME} --checkpoint-every 1ms"
    ));
    job.wait_for_event("checkpoint-committed", 3);
    signal(job.daemon_pid(1), Signal::KILL);
    let ended = job.finish().expect(69);
    let committed =
        ended.events_of("checkpoint-committed").pop().unwrap()["checkpoint"].as_u64().unwrap();
    assert_eq!(listing(&sandbox, "--verify").pop(), Some((committed, "verified".into())));
    expect_answers(sandbox.run_walker(&format!("-n 3 {state} {RESUME}")), &format!("-n 3 {state}"));
}

#[test]
fn a_damaged_checkpoint_is_rejected_by_name_and_an_older_one_is_used() {
    let flip = |path: &Path, back: usize| {
        let mut bytes = fs::read(path).unwrap();
        let at = bytes.len() - back;
        bytes[at] ^= 1;
        fs::write(path, bytes).unwrap();
    };
    let cut = |path: &Path| fs::write(path, &fs::read(path).unwrap()[..300]).unwrap();
    type Harm<'a> = &'a dyn Fn(&Path);
    let harms: [(Harm, &str); 7] = [
        (&|folder| flip(&folder.join("rank-1"), 9), "rank-1\": its checksum is wrong"),
        (&|folder| cut(&folder.join("rank-0")), "rank-0\": it ends after"),
        (&|folder| fs::write(folder.join("rank-0"), "").unwrap(), "its header is damaged"),
        (&|folder| fs::remove_file(folder.join("rank-1")).unwrap(), "No such file"),
        (
            &|folder| _ = fs::copy(folder.join("rank-0"), folder.join("rank-1")),
            "another checkpoint or rank",
        ),
        (&|folder| flip(&folder.join("manifest"), 40), "its manifest is damaged"),
        (&|folder| fs::remove_file(folder.join("manifest")).unwrap(), "manifest\": No such file"),
    ];
    for (harm, reason) in harms {
        let sandbox = with_checkpoints("-n 2 --env WORDS=100");
        harm(&sandbox.path("ck/checkpoint-000003"));
        assert!(sandbox.operate("checkpoints ck --verify").expect(1).stdout.contains(reason));
        let outcome = sandbox.run_walker(&format!("-n 2 --env WORDS=100 {RESUME}"));
        let outcome =
            outcome.says("checkpoint 3 is rejected").says(reason).says("checkpoint 2 is restored");
        assert_eq!(first_step(&expect_answers(outcome, "-n 2 --env WORDS=100"), 0), 60_000);
    }
}

#[test]
fn a_partial_checkpoint_is_rejected_and_removed() {
    let sandbox = with_checkpoints("");
    fs::rename(sandbox.path("ck/checkpoint-000003"), sandbox.path("ck/checkpoint-000003.partial"))
        .unwrap();
    let outcome = sandbox.run_walker(RESUME).says("checkpoint 3 is rejected");
    assert_eq!(first_step(&expect_answers(outcome, ""), 0), 60_000);
    assert_eq!(listing(&sandbox, ""), [(2, "durable".into())]);
}

#[test]
fn with_no_usable_checkpoint_the_job_stops() {
    let sandbox = with_checkpoints("");
    sandbox.write("ck/checkpoint-000002/rank-0", "");
    sandbox.write("ck/checkpoint-000003/manifest", "");
    let outcome = sandbox.run_walker(RESUME).expect(69).says("no checkpoint is usable");
    assert_eq!((outcome.stdout.as_str(), listing(&sandbox, "").len()), ("", 2));
}

#[test]
fn a_checkpoint_that_does_not_fit_the_job_stops_it() {
    let sandbox = with_checkpoints("-n 2");
    sandbox
        .run_walker(&format!("-n 3 {RESUME}"))
        .expect(2)
        .says("taken with 2 ranks, but this job has 3 ranks");
    let outcome = sandbox.run_walker(&format!("-n 2 --env WORDS=17 --on-failure restart {RESUME}"));
    let outcome = outcome.expect(69).says("region \"state\" has 128 bytes there, but 136 here");
    assert!(outcome.events_of("restarting").is_empty());
}

#[test]
fn each_program_gets_its_own_snapshots() {
    let (sandbox, walker) = (Sandbox::new(), example("walker"));
    let [small, large] = [("small", 8), ("large", 99)]
        .map(|(name, words)| format!("--env WORDS={words} --env EVERY=70000 {walker} {name}"));
    sandbox.write("hurry", "");
    let first = sandbox.run(&format!("{RESUME} {small} : {large}")).expect(0);
    let second = sandbox.run(&format!("{RESUME} {small} : {large}")).expect(0);
    assert_eq!(first_step(&second, 0), 70_000);
    assert_eq!(first.sorted_lines()[..2], second.sorted_lines()[..2]);
    sandbox
        .run(&format!("{RESUME} {large} : {small}"))
        .expect(2)
        .says("was its program 2, but is this job's program 1");
}

#[test]
fn a_new_job_overwrites_nothing() {
    let sandbox = with_checkpoints("");
    let before = sandbox.read("ck/checkpoint-000003/manifest");
    sandbox
        .run_walker("--checkpoint-dir ck --env EVERY=1")
        .expect(2)
        .says("holds checkpoints; go on from them with --resume");
    let job = sandbox.start_walker(RESUME);
    job.wait_for_output("begins", 1);
    sandbox.operate(&format!("run {RESUME} true")).expect(2).says("another job is using");
    sandbox.finish_walker(job, "");
    assert_eq!(sandbox.read("ck/checkpoint-000003/manifest"), before);
}

#[test]
fn only_its_own_old_checkpoints_are_deleted_and_only_the_owner_can_read_the_rest() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("ck/checkpoint-1")).unwrap();
    sandbox.run_walker("--checkpoint-dir ck --checkpoint-keep 1 --env EVERY=25000").expect(0);
    assert_eq!(listing(&sandbox, "--verify"), [(4, "verified".into())]);
    assert!(sandbox.path("ck/checkpoint-1").exists());
    for name in ["", "rank-0", "manifest"] {
        let mode = sandbox
            .path("ck/checkpoint-000004")
            .join(name)
            .metadata()
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o077, 0, "{name}");
    }
}

#[test]
fn a_full_disk_fails_the_checkpoint_and_leaves_the_job_and_the_older_ones() {
    let state = "--env WORDS=20000 --env NOISE=1";
    let sandbox = with_checkpoints(state);
    let job = sandbox.start_walker(&format!("{state} {RESUME}"));
    job.wait_for_output("begins", 1);
    // A limit on the size of files fails a write half way, as a full disk does, and needs no root.
    let daemon = Pid::from_raw(job.daemon_pid(0) as i32);
    let limit =
        |current| prlimit(daemon, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    limit(Some(100_000));
    sandbox
        .operate("checkpoint --stop")
        .expect(1)
        .says("checkpoint 4 has failed")
        .says("File too large");
    limit(None);
    sandbox.operate("checkpoint").expect(0);
    sandbox.finish_walker(job, state);
    assert_eq!(listing(&sandbox, "--verify"), [3, 5].map(|seq| (seq, "verified".into())));
}

#[test]
fn snapshots_are_compressed_where_that_pays() {
    let bytes = |options: &str| {
        let sandbox = with_checkpoints(options);
        expect_answers(sandbox.run_walker(&format!("{options} {RESUME}")), options);
        sandbox.path("ck/checkpoint-000003/rank-0").metadata().unwrap().len()
    };
    assert!(bytes("--env WORDS=100000") < 100_000);
    assert!((800_000..801_000).contains(&bytes("--env WORDS=100000 --env NOISE=1")));
}

/// Every release must open these. Add a directory for each new format, and never change one.
#[test]
fn stored_checkpoints_of_every_format_open() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/checkpoint-format-1");
    let (sandbox, job) = (Sandbox::new(), format!("--env WORDS=40000 {} :", example("walker")));
    assert!(
        sandbox.command("cp").arg("-R").args([stored, "ck".into()]).status().unwrap().success()
    );
    let outcome = expect_answers(sandbox.run_walker(&format!("{RESUME} {job}")), &job);
    assert_eq!(first_step(&outcome, 0), 100);
}

#[test]
fn resume_skips_checkpoints_that_a_rollback_discarded() {
    let sandbox = Sandbox::new();
    let options = format!("{RESUME} --checkpoint-keep 9");
    let run_commands = |commands: &[&str]| {
        let job = sandbox.start_walker(&options);
        job.wait_for_event("ranks-ready", 1);
        commands.iter().for_each(|command| _ = sandbox.operate(command).expect(0));
        signal(job.rank_pid(0), Signal::KILL);
        job.finish().expect(137)
    };
    let get_origin =
        |outcome: Outcome| outcome.events_of("checkpoint-restored")[0]["checkpoint"].clone();
    run_commands(&["checkpoint", "checkpoint", "checkpoint", "restart --from 1"]);
    assert_eq!(listing(&sandbox, "")[1..], [2, 3].map(|seq| (seq, "undone".into())));
    // A second rollback keeps the first, and an operator can still go back to a discarded one.
    assert_eq!(
        get_origin(
            run_commands(&["checkpoint", "restart --from 1"]).says("checkpoint 1 is restored")
        ),
        1
    );
    assert_eq!(get_origin(run_commands(&["restart --from 3"])), 1);
    assert_eq!(get_origin(run_commands(&["checkpoint"])), 3);
    assert_eq!(get_origin(expect_answers(sandbox.run_walker(&options), "")), 5);
}

#[test]
fn stored_rollback_record_opens() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/checkpoint-rollback-1");
    let sandbox = Sandbox::new();
    assert!(
        sandbox.command("cp").arg("-R").args([stored, "ck".into()]).status().unwrap().success()
    );
    let outcome = expect_answers(sandbox.run_walker(RESUME), "").says("checkpoint 1 is restored");
    assert!(first_step(&outcome, 0) > 0);
}
