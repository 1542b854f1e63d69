//! Losing the head of a job that came over real ssh. The launcher runs on h1.

use crate::common::rig::Rig;
use crate::common::walker::{example, expect_answers};
use crate::common::{BINARY, Job, Outcome, until};

/// Starts the job detached, and follows it from h6.
fn start<'a>(rig: &'a Rig, hosts: &str, ranks: usize) -> Job<'a> {
    let options =
        "--head-failover --detach --state-dir state --host-timeout 4s --on-failure restart";
    let walker = example("walker");
    rig.start(&format!("{options} --per-host 1 {hosts} --checkpoint-every 500ms {walker}"))
        .wait()
        .expect(0);
    let reader = rig.spawn(rig.command_on("h6", BINARY).args(["attach", "--state-dir", "state"]));
    reader.wait_for_output("begins epoch 0", ranks);
    reader.wait_for_event("checkpoint-committed", 1);
    let ps = || {
        rig.spawn(rig.command_on("h6", BINARY).args(["ps", "--state-dir", "state"])).wait().stdout
    };
    until(
        || "the spares".into(),
        || Some(ps()).filter(|shown| shown.contains(" up ") && !shown.contains("launching")),
    );
    reader
}

fn finish(rig: &Rig, reader: Job, ranks: usize) -> Outcome {
    // h1 keeps its files in the sandbox, where a power cut leaves them.
    rig.clean_as_host("h1");
    rig.write("hurry", "");
    expect_answers(rig.finish(reader), &format!("-n {ranks}"))
}

#[test]
#[ignore = "needs root and sshd"]
fn ranks_never_stop_when_the_heads_host_loses_power_and_then_its_successor_does() {
    let rig = Rig::with_sshd(6);
    let reader = start(&rig, "--hosts h[2-5] --spares 1", 3);
    rig.crash("h1");
    let successor = reader.wait_for_event("head-changed", 1)["host"].as_str().unwrap().to_owned();
    let mut checkpoint = rig.command_on("h6", BINARY);
    rig.spawn(checkpoint.args(["checkpoint", "--state-dir", "state"])).wait().expect(0);
    assert!(rig.events().iter().all(|event| event["epoch"] == 0));
    rig.crash(&successor);
    assert_eq!(reader.wait_for_event("host-lost", 1)["host"], successor);
    let outcome = finish(&rig, reader, 3);
    assert_eq!(outcome.events_of("head-changed").len(), 2);
    assert!(outcome.events_of("rank-failed").is_empty());
}

#[test]
#[ignore = "needs root and sshd"]
fn the_ranks_of_the_heads_host_move_to_a_spare() {
    let rig = Rig::with_sshd(6);
    let reader = start(&rig, "--hosts h[1-4] --spares 1", 3);
    rig.crash("h1");
    reader.wait_for_output("begins epoch 1", 3);
    finish(&rig, reader, 3).says("host h1 is lost").says("restarting from checkpoint");
}

#[test]
#[ignore = "needs root and sshd"]
fn a_frozen_head_that_thaws_after_a_takeover_changes_nothing() {
    let rig = Rig::with_sshd(6);
    let reader = start(&rig, "--hosts h2,h3", 2);
    rig.freeze("h1");
    reader.wait_for_event("head-changed", 1);
    rig.thaw("h1");
    until(
        || "the old head to go".into(),
        || (!rig.control(&["pids", "h1"]).lines().any(is_stanchion)).then_some(()),
    );
    assert!(finish(&rig, reader, 2).events.iter().all(|event| event["epoch"] == 0));
}

fn is_stanchion(pid: &str) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|exe| exe.as_os_str() == BINARY)
}

#[test]
#[ignore = "needs root and sshd"]
fn the_larger_side_of_a_partition_goes_on() {
    let rig = Rig::with_sshd(6);
    let reader = start(&rig, "--hosts h[2-5] --spares 1", 3);
    rig.cut("h1,h5", "h2,h3,h4");
    assert_eq!(reader.wait_for_event("host-lost", 1)["host"], "h5");
    rig.heal();
    let outcome = finish(&rig, reader, 3);
    assert!(outcome.events.iter().all(|event| event["epoch"] == 0));
    assert_eq!(outcome.events_of("head-changed").len(), 1);
}

#[test]
#[ignore = "needs root and sshd"]
fn a_lone_daemon_that_is_cut_off_does_not_take_the_job() {
    let rig = Rig::with_sshd(6);
    let reader = start(&rig, "--hosts h[2-5] --spares 1", 3);
    rig.cut("h2", "h1,h3,h4,h5");
    reader.wait_for_output("begins epoch 1", 3);
    assert!(finish(&rig, reader, 3).says("host h2 is lost").events_of("head-changed").is_empty());
}

#[test]
#[ignore = "needs root and sshd"]
fn a_state_directory_that_the_hosts_do_not_share_is_named() {
    let rig = Rig::with_sshd(2);
    let state = rig.scratch().join("state");
    let job =
        rig.start(&format!("--hosts h2 --head-failover --state-dir {} true", state.display()));
    job.wait().expect(69).says("h2").says("give a --state-dir that all hosts share");
}
