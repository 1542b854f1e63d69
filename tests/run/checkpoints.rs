//! Checkpoints of the SDK within one job: taking them, and recovering from them.

use crate::common::walker::{expect_answers, first_step, saved_steps};
use crate::common::{Sandbox, Signal, signal};

const HOSTS: &str = "--launcher local --hosts a:1,b:1,c:1,d:1 --spares 1";

#[test]
fn a_killed_rank_costs_only_the_work_since_the_last_checkpoint() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 3 --on-failure restart --checkpoint-every 20ms");
    job.wait_for_event("checkpoint-committed", 3);
    signal(job.rank_pid(1), Signal::KILL);
    job.wait_for_output("begins epoch 1", 3);
    let outcome = sandbox.finish_walker(job, "-n 3").says("restarting from checkpoint");
    assert!(first_step(&outcome, 1) >= saved_steps(&outcome, 0)[2]);
}

#[test]
fn all_ranks_find_a_checkpoint_due_at_the_same_call() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker(&format!("{HOSTS} --checkpoint-every 1ms"));
    job.wait_for_event("checkpoint-committed", 30);
    let outcome = sandbox.finish_walker(job, "-n 3");
    for rank in 1..3 {
        assert_eq!(saved_steps(&outcome, rank)[..30], saved_steps(&outcome, 0)[..30]);
    }
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_checkpoint_taken_just_before_a_failure_is_used() {
    let options = "--on-failure restart --env EVERY=30000 --env DIE=0@0:60000";
    let outcome = expect_answers(Sandbox::new().run_walker(options), "");
    assert_eq!(first_step(&outcome, 1), 60_000);
}

#[test]
fn a_committed_checkpoint_survives_one_lost_host_after_another() {
    let sandbox = Sandbox::new();
    let hosts = "--launcher local --hosts a:1,b:1,c:1,d:1,e:1 --spares 2";
    let state = "--env WORDS=100000";
    let job = sandbox
        .start_walker(&format!("{hosts} {state} --on-failure restart --checkpoint-every never"));
    job.wait_for_output("begins epoch 0", 3);
    assert_eq!(sandbox.operate("checkpoint").expect(0).stdout, "checkpoint 1 is committed\n");
    for (epoch, host) in [(1, 0), (2, 1)] {
        signal(job.daemon_pid(host), Signal::KILL);
        job.wait_for_output(&format!("begins epoch {epoch}"), 3);
    }
    let outcome = sandbox.finish_walker(job, &format!("-n 3 {state}"));
    assert_eq!([first_step(&outcome, 2)], saved_steps(&outcome, 0)[..]);
}

#[test]
fn a_job_that_has_lost_every_host_goes_on_from_the_directory_when_one_is_added() {
    let sandbox = Sandbox::new();
    let policy = "--on-failure restart --wait-for-hosts 1h --checkpoint-dir saved";
    let job = sandbox
        .start_walker(&format!("--launcher local --hosts a:2 {policy} --checkpoint-every never"));
    job.wait_for_output("begins epoch 0", 2);
    sandbox.operate("checkpoint").expect(0);
    signal(job.daemon_pid(0), Signal::KILL);
    job.wait_for_event("host-awaited", 1);
    sandbox.operate("add-host b:2").expect(0);
    job.wait_for_output("begins epoch 1", 2);
    let outcome = sandbox.finish_walker(job, "-n 2");
    assert_eq!([first_step(&outcome, 1)], saved_steps(&outcome, 0)[..]);
}

#[test]
fn a_job_whose_only_copies_are_lost_does_not_start_from_zero() {
    let sandbox = Sandbox::new();
    let hosts = "--launcher local --hosts a:1,b:1,c:1,d:1 --spares 2";
    let job =
        sandbox.start_walker(&format!("{hosts} --on-failure restart --checkpoint-every never"));
    job.wait_for_output("begins epoch 0", 2);
    sandbox.operate("checkpoint").expect(0);
    let daemons = [job.daemon_pid(0), job.daemon_pid(1)];
    for which in [Signal::STOP, Signal::KILL] {
        daemons.iter().for_each(|daemon| signal(*daemon, which));
    }
    let outcome =
        job.finish().expect(69).says("checkpoint 1 is rejected").says("no checkpoint is usable");
    assert_eq!(outcome.stdout.matches("begins").count(), 2);
}

#[test]
fn a_host_added_to_a_job_on_one_machine_becomes_its_partner() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2");
    job.wait_for_output("begins epoch 0", 2);
    sandbox.operate("add-host 127.0.0.1").expect(0);
    sandbox.operate("checkpoint").expect(0);
    let copies = std::fs::read_dir(format!("/proc/{}/fd", job.daemon_pid(1))).unwrap().flatten();
    let copies = copies.filter(|fd| format!("{:?}", fd.path().read_link()).contains("snapshot"));
    assert_eq!(copies.count(), 2);
    sandbox.finish_walker(job, "-n 2");
}

#[test]
fn the_default_budget_starts_afresh_with_each_checkpoint() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2 --on-failure restart");
    for epoch in 0..5 {
        job.wait_for_output(&format!("begins epoch {epoch}"), 2);
        sandbox.operate("checkpoint").expect(0);
        signal(job.rank_pid(0), Signal::KILL);
    }
    job.wait_for_output("begins epoch 5", 2);
    assert_eq!(sandbox.finish_walker(job, "-n 2").stderr.matches("restart 1 of 3").count(), 5);
}

#[test]
fn under_replace_the_survivors_roll_back_in_place() {
    let sandbox = Sandbox::new();
    let job =
        sandbox.start_walker(&format!("{HOSTS} --on-failure replace --checkpoint-every 20ms"));
    job.wait_for_event("checkpoint-committed", 2);
    let survivor = job.rank_pid(0);
    signal(job.daemon_pid(1), Signal::KILL);
    job.wait_for_output("begins epoch 1", 3);
    sandbox.operate("checkpoint").expect(0);
    assert_eq!(job.rank_pid(0), survivor);
    let outcome = sandbox.finish_walker(job, "-n 3").says("replacing rank 1 from checkpoint");
    assert!(first_step(&outcome, 1) > 0);
}

#[test]
fn survivors_that_cannot_roll_back_are_restarted() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 3 --on-failure replace --env RIGID=1");
    job.wait_for_output("begins epoch 0", 3);
    sandbox.operate("checkpoint").expect(0);
    signal(job.rank_pid(1), Signal::KILL);
    job.wait_for_output("begins epoch 2", 3);
    sandbox.finish_walker(job, "-n 3").says("since a surviving rank did not roll back in place");
}

#[test]
fn an_operator_rolls_back_to_any_checkpoint_that_is_kept() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2 --checkpoint-dir ck --checkpoint-keep 3");
    job.wait_for_output("begins epoch 0", 2);
    for _ in 0..4 {
        sandbox.operate("checkpoint").expect(0);
    }
    sandbox.operate("restart --from 1").expect(1).says("no checkpoint 1; it has 2, 3, 4");
    assert_eq!(
        sandbox.operate("restart --from 2").expect(0).stdout,
        "epoch 1 runs from checkpoint 2\n"
    );
    job.wait_for_output("begins epoch 1", 2);
    // What came after it has been undone.
    assert_eq!(sandbox.operate("restart").expect(0).stdout, "epoch 2 runs from checkpoint 2\n");
    assert_eq!(job.status()["restarts"], 0);
    let outcome = sandbox.finish_walker(job, "-n 2");
    assert_eq!(first_step(&outcome, 1), saved_steps(&outcome, 0)[1]);
}

#[test]
fn a_job_without_the_sdk_refuses_a_checkpoint_and_runs_on() {
    let sandbox = Sandbox::new();
    let job = sandbox.start("--checkpoint-dir ck sleep 1000");
    job.wait_for_event("epoch-started", 1);
    sandbox.operate("checkpoint --stop").expect(1).says("no way to take a checkpoint");
    job.signal(Signal::TERM);
    job.finish().expect(143);
}

#[test]
fn a_program_that_does_not_get_to_a_checkpoint_is_waited_for_only_so_long() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2 --checkpoint-dir ck --checkpoint-timeout 200ms");
    job.wait_for_output("begins epoch 0", 2);
    signal(job.rank_pid(1), Signal::STOP);
    sandbox.operate("checkpoint --stop").expect(1).says("did not take one within 200ms");
    signal(job.rank_pid(1), Signal::CONT);
    sandbox.finish_walker(job, "-n 2");
}

#[test]
fn min_ranks_is_refused_as_soon_as_checkpoints_are_known() {
    let sandbox = Sandbox::new();
    for options in ["--checkpoint-dir ck", "--env EVERY=10"] {
        let outcome =
            sandbox.run_walker(&format!("-n 2 --on-failure restart --min-ranks 1 {options}"));
        outcome.expect(2).says("--min-ranks cannot be used with");
    }
}

#[test]
fn without_the_launcher_a_program_is_one_rank() {
    let sandbox = Sandbox::new();
    sandbox.write("hurry", "");
    let mut alone = sandbox.command(crate::common::walker::example("walker"));
    expect_answers(sandbox.spawn(alone.env("EVERY", "50000")).finish(), "");
}
