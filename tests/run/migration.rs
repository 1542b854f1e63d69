//! Moving ranks, draining hosts and predicting faults, with a daemon for each host on this machine.

use crate::common::walker::{example, first_step, saved_steps};
use crate::common::{Job, Outcome, Sandbox, Signal, signal, state_of, until};

const CLUSTER: &str = "--launcher local --hosts a:2,b:2,c:2,d:2 --spares 2 -n 3";

fn start<'a>(sandbox: &'a Sandbox, options: &str) -> Job<'a> {
    let job = sandbox.start_walker(&format!("{CLUSTER} {options}"));
    job.wait_for_output("begins epoch 0", 3);
    // Every rank has joined by the time that one is taken.
    sandbox.operate("checkpoint").expect(0);
    job
}

/// The host of each rank, in order.
fn seats(job: &Job) -> String {
    job.status()["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| rank["host"].as_str().unwrap())
        .collect()
}

fn states(outcome: &Outcome) -> Vec<&str> {
    outcome.events_of("migration").iter().map(|event| event["state"].as_str().unwrap()).collect()
}

#[test]
fn each_wish_is_met_and_costs_no_step_and_no_restart() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "");
    assert_eq!(seats(&job), "aab");
    let wishes = [
        ("--ranks 0", "cab"),
        ("--ranks 1 --onto d", "cdb"),
        ("--ranks 2 --near 0", "cdc"),
        ("--ranks 0 --near 1 --ranks 1 --onto a --ranks 2", "aab"),
    ];
    for (wish, expected) in wishes {
        let shown = sandbox.operate(&format!("migrate {wish}")).expect(0).stdout;
        let shown: Vec<_> = shown.lines().map(|line| line.split(':').next().unwrap()).collect();
        assert_eq!(shown, ["requested", "running", "checkpointing", "restarting", "finished"]);
        assert_eq!(seats(&job), expected, "{wish}");
    }
    assert_eq!(job.status()["restarts"], 0);
    let outcome = sandbox.finish_walker(job, "-n 3");
    assert_eq!(first_step(&outcome, 4), saved_steps(&outcome, 0)[4]);
    assert!(outcome.events_of("rank-failed").is_empty());
    outcome.says("in epoch 4, to migrate");
}

#[test]
fn under_replace_the_other_ranks_keep_running() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "--on-failure replace");
    let before = [0, 1, 2].map(|rank| job.rank_pid(rank));
    sandbox.operate("migrate --ranks 1").expect(0);
    assert_eq!([0, 1, 2].map(|rank| job.rank_pid(rank) == before[rank]), [true, false, true]);
    sandbox.finish_walker(job, "-n 3");
}

#[test]
fn an_impossible_request_stops_nothing() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "");
    let pid = job.rank_pid(0);
    for (request, reason) in [
        ("migrate --ranks 7", "the job has ranks 0-2, not 7"),
        ("migrate --ranks 0 --onto z", "no host \"z\""),
        ("migrate --ranks 0-1 --onto b", "host b has 2 slots, not 3"),
        ("migrate --ranks 0 --near 1", "rank 0 would stay on a"),
        ("migrate --ranks 0 --near 0", "no host to go next to"),
        ("migrate --ranks 0 --ranks 0-1", "names rank 0 twice"),
        ("drain z", "no host \"z\""),
        ("drain a,c,d", "no spare and no free slot is left for rank 1"),
    ] {
        sandbox.operate(request).expect(1).says(reason);
    }
    assert_eq!(job.rank_pid(0), pid);
    let outcome = sandbox.finish_walker(job, "-n 3");
    assert_eq!(
        (saved_steps(&outcome, 0).len(), outcome.events_of("fault-predicted").len()),
        (1, 0)
    );
}

#[test]
fn a_job_that_cannot_checkpoint_is_not_moved() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&format!("{CLUSTER} --on-failure restart sleep 1000"));
    job.wait_for_event("epoch-started", 1);
    sandbox.operate("drain a").expect(1).says("no way to take a checkpoint");
    assert_eq!((seats(&job).as_str(), &job.status()["hosts"][0]["state"]), ("aab", &"up".into()));
    sandbox.operate("kill").expect(0);
    assert_eq!(states(&job.finish().expect(143)), ["requested", "error"]);
}

#[test]
fn a_second_request_is_refused_and_a_fault_falls_back_to_recovery() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "--on-failure restart");
    let laggard = job.rank_pid(2);
    signal(laggard, Signal::STOP);
    let first = sandbox.spawn(&mut sandbox.stanchion("drain a"));
    first.wait_for_output("checkpointing", 1);
    sandbox.operate("migrate --ranks 2").expect(1).says("migration in progress");
    signal(laggard, Signal::KILL);
    first.wait().expect(1).says("rank 2 failed meanwhile");
    job.wait_for_event("host-drained", 1);
    assert_eq!(seats(&job), "ccb");
    sandbox.finish_walker(job, "-n 3").says("restart 1 of 3");
}

#[test]
fn a_checkpoint_that_does_not_come_leaves_the_job_running() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "--checkpoint-timeout 3s");
    let laggard = job.rank_pid(2);
    signal(laggard, Signal::STOP);
    sandbox.operate("migrate --ranks 0").expect(1).says("did not take one within 3s");
    signal(laggard, Signal::CONT);
    assert!(sandbox.finish_walker(job, "-n 3").events_of("restarting").is_empty());
}

#[test]
fn a_drained_host_leaves_the_job_and_can_come_back() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "");
    let daemon = job.daemon_pid(0);
    sandbox.operate("drain a").expect(0);
    until(|| "its daemon to leave".into(), || state_of(daemon).is_none().then_some(()));
    assert_eq!(
        (seats(&job).as_str(), &job.status()["hosts"][0]["state"]),
        ("ccb", &"drained".into())
    );
    sandbox.operate("drain d").expect(0);
    sandbox.operate("add-host a").expect(0);
    sandbox.operate("migrate --ranks 2 --onto a").expect(0);
    assert!(sandbox.finish_walker(job, "-n 3").events_of("host-lost").is_empty());
}

#[test]
fn a_termination_notice_to_a_daemon_moves_its_ranks() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "");
    signal(job.daemon_pid(1), Signal::TERM);
    job.wait_for_event("host-drained", 1);
    assert_eq!(seats(&job), "aac");
    let outcome = sandbox
        .finish_walker(job, "-n 3")
        .says("host b is expected to fail: its daemon got SIGTERM");
    assert_eq!(first_step(&outcome, 1), saved_steps(&outcome, 0)[1]);
}

#[test]
fn a_program_predicts_a_fault_and_every_rank_is_warned_before_it_saves() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker(&format!("{CLUSTER} --env DOOMED=2"));
    job.wait_for_event("host-drained", 1);
    assert_eq!(seats(&job), "aac");
    let outcome = sandbox.finish_walker(job, "-n 3").says("rank 2 says: the fan has stopped");
    for rank in 0..3 {
        let [warned, saves] = ["is warned", "saves"]
            .map(|what| outcome.stdout.find(&format!("rank {rank} {what}")).unwrap());
        assert!(warned < saves);
    }
    assert_eq!(outcome.stdout.matches("is warned").count(), 3);
}

#[test]
fn a_failure_that_is_certain_is_not_waited_for() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "--on-failure restart --grace 100ms");
    signal(job.rank_pid(2), Signal::STOP);
    sandbox.operate("drain a --within 200ms").expect(1).says("before the host's deadline");
    job.wait_for_event("host-drained", 1);
    assert_eq!((seats(&job).as_str(), &job.status()["restarts"]), ("ccb", &0.into()));
    sandbox.finish_walker(job, "-n 3");
}

#[test]
fn a_prediction_waits_for_a_host_to_move_to() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&format!("--launcher local --hosts a:1,b:1 {}", example("walker")));
    job.wait_for_output("begins epoch 0", 2);
    signal(job.daemon_pid(0), Signal::TERM);
    job.wait_for_event("migration", 2);
    sandbox.operate("add-host c").expect(0);
    job.wait_for_event("host-drained", 1);
    assert_eq!(seats(&job), "cb");
    sandbox.finish_walker(job, "-n 2");
}

#[test]
fn events_are_shown_from_the_start_and_followed_to_the_end() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "");
    assert_eq!(sandbox.operate("events").expect(0).stdout.lines().count(), 5);
    let follower = sandbox.spawn(&mut sandbox.stanchion("events --follow"));
    follower.wait_for_output("checkpoint-committed", 1);
    sandbox.write("hurry", "");
    job.wait().expect(0);
    assert_eq!(follower.finish().expect(0).stdout, sandbox.read("events"));
}
