//! Hosts that crash, freeze or are cut off, under a job that came over real ssh.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::common::gate::{Gate, RESTART, WAITER};
use crate::common::rig::{QUICK_SSH, Rig};
use crate::common::{Job, Outcome, Signal, signal, state_of, until};

/// Starts one rank on each host but the spares, and waits until all hosts have joined.
fn start<'a>(rig: &'a Rig, options: &str) -> (Job<'a>, Gate) {
    let gate = Gate::closed(rig);
    let job = rig.start_script(&format!("{RESTART} --per-host 1 {options}"), WAITER);
    job.wait_for_event("epoch-started", 1);
    let status = job.status();
    job.wait_for_output("@0", status["size"].as_u64().unwrap() as usize);
    job.wait_for_spares();
    (job, gate)
}

fn finish(rig: &Rig, job: Job, gate: Gate) -> Outcome {
    gate.open();
    rig.finish(job).expect(0)
}

fn wait_until_dead(pid: u32) {
    until(|| format!("process {pid} to die"), || state_of(pid).is_none().then_some(()));
}

#[test]
#[ignore = "needs root and sshd"]
fn a_power_cut_moves_the_ranks_to_the_spare_and_the_repaired_host_can_come_back() {
    let rig = Rig::with_sshd(4);
    let (job, gate) = start(&rig, "--hosts h[2-4] --spares 1 --host-timeout 2s");
    rig.crash("h3");
    job.wait_for_output("@1", 2);
    rig.boot("h3");
    rig.operate("add-host h3").expect(0);
    signal(job.daemon_pid(0), Signal::KILL);
    job.wait_for_output("@2", 2);
    let outcome = finish(&rig, job, gate).says("host h3 is lost: it was silent for 2s");
    assert_eq!([1, 2].map(|epoch| outcome.seats(epoch)), [["h2", "h4"], ["h3", "h4"]]);
}

#[test]
#[ignore = "needs root and sshd"]
fn a_power_cut_ends_a_job_that_does_not_restart() {
    let rig = Rig::with_sshd(3);
    let (job, _gate) = start(&rig, "--hosts h2,h3 --on-failure abort --host-timeout 2s");
    rig.crash("h3");
    rig.finish(job).expect(69).says("host h3 is lost");
}

#[test]
#[ignore = "needs root and sshd"]
fn a_killed_daemon_is_replaced_without_waiting_for_the_timeout() {
    let rig = Rig::with_sshd(4);
    let (job, gate) = start(&rig, "--hosts h[2-4] --spares 1 --host-timeout 1h");
    signal(job.daemon_pid(1), Signal::KILL);
    job.wait_for_output("@1", 2);
    let outcome = finish(&rig, job, gate).says("host h3 is lost: its daemon was killed by SIGKILL");
    assert_eq!(outcome.seats(1), ["h2", "h4"]);
}

#[test]
#[ignore = "needs root and sshd"]
fn ranks_behind_a_partition_are_dead_before_their_replacements_start() {
    let rig = Rig::with_sshd(6);
    let (job, gate) = start(&rig, "--hosts h[2-6] --spares 2 --host-timeout 3s");
    // This daemon cannot even kill its rank, so its guardian has to.
    let stopped = job.daemon_pid(2);
    rig.cut("h3,h4", "h1,h2,h5,h6");
    signal(stopped, Signal::STOP);
    job.wait_for_event("host-lost", 2);
    job.wait_for_output("on h6", 1);
    rig.heal();
    signal(stopped, Signal::CONT);
    let outcome = finish(&rig, job, gate);
    assert_eq!(outcome.lost_hosts(), ["h3", "h4"]);
    assert_eq!(outcome.seats(1), ["h2", "h5", "h6"]);
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_that_thaws_after_its_replacement_kills_its_ranks_and_leaves() {
    let rig = Rig::with_sshd(3);
    let gate = Gate::closed(&rig);
    let script = "echo $STANCHION_HOST; exec flock -s gate true";
    let job =
        rig.start_script(&format!("{RESTART} --hosts h2,h3 --spares 1 --host-timeout 2s"), script);
    job.wait_for_output("h2", 1);
    let (rank, daemon) = (job.rank_pid(0), job.daemon_pid(0));
    rig.freeze("h2");
    job.wait_for_output("h3", 1);
    rig.thaw("h2");
    [rank, daemon].into_iter().for_each(wait_until_dead);
    let outcome = finish(&rig, job, gate);
    assert_eq!((&*outcome.stdout, outcome.events_of("rank-failed").len()), ("h2\nh3\n", 0));
}

#[test]
#[ignore = "needs root and sshd"]
fn the_children_of_a_lost_inner_daemon_keep_their_ranks() {
    let rig = Rig::with_sshd(9);
    // h2 is above h4 and h5, and h4 above h8 and h9.
    let options = "--hosts h[2-9] --radix 2 --spares 1 --host-timeout 4s --on-failure replace";
    let (job, gate) = start(&rig, options);
    rig.crash("h2");
    job.wait_for_output("@1", 1);
    let outcome = finish(&rig, job, gate);
    assert_eq!((outcome.lost_hosts(), outcome.seats(1)), (vec!["h2"], vec!["h9"]));
    assert_eq!(outcome.stdout.lines().count(), 8, "{}", outcome.stdout);
}

#[test]
#[ignore = "needs root and sshd"]
fn a_second_fault_during_recovery_takes_the_next_spare() {
    let rig = Rig::with_sshd(5);
    let (job, gate) = start(&rig, "--hosts h[2-5] --spares 2 --host-timeout 3s");
    // The recovery turns to a spare that hangs, and then loses power.
    let (daemon, spare) = (job.daemon_pid(1), job.daemon_pid(2));
    signal(spare, Signal::STOP);
    signal(daemon, Signal::KILL);
    job.wait_for_event("restarting", 1);
    rig.crash("h4");
    job.wait_for_output("1@2 on h5", 1);
    let outcome = finish(&rig, job, gate);
    assert_eq!((outcome.lost_hosts(), outcome.seats(2)), (vec!["h3", "h4"], vec!["h2", "h5"]));
}

#[test]
#[ignore = "needs root and sshd"]
fn a_dead_launcher_leaves_no_orphans_anywhere() {
    let rig = Rig::with_sshd(5);
    let script = "setsid sleep 600 & echo up; wait";
    let start = |timeout| {
        let job =
            rig.start_script(&format!("--hosts h[2-5] --radix 2 --host-timeout {timeout}"), script);
        job.wait_for_output("up", 4);
        job
    };
    let job = start("1h");
    job.signal(Signal::KILL);
    rig.finish(job);

    // Both of its processes at once, which leaves only its own directory.
    let job = start("1h");
    let children = format!("/proc/{0}/task/{0}/children", job.pid());
    let head = std::fs::read_to_string(children).unwrap().trim().parse().unwrap();
    signal(head, Signal::STOP);
    [job.pid(), head].into_iter().for_each(|pid| signal(pid, Signal::KILL));
    job.wait();
    rig.clean_as_host("h1");
    rig.wait_until_clean();

    let job = start("2s");
    rig.crash("h1");
    job.wait();
    rig.clean_as_host("h1");
    rig.wait_until_clean();
}

#[test]
#[ignore = "needs root and sshd"]
fn five_seconds_of_freeze_or_partition_cost_nothing() {
    let rig = Rig::with_sshd(7);
    let (job, gate) = start(&rig, "--hosts h[2-7] --radix 2");
    // Each has two children.
    rig.control(&["cut", "h3,h6", "h1,h2,h4,h5,h7", "5s"]);
    rig.freeze_for("h2", Duration::from_secs(5));
    outlive_the_lease(&rig, job, gate).says("host h2 answers again").says("host h3 answers again");
}

#[test]
#[ignore = "needs root and sshd"]
fn five_seconds_without_the_head_cost_nothing_even_under_full_load() {
    let rig = Rig::with_sshd(3);
    let gate = Gate::closed(&rig);
    let cores = String::from_utf8(Command::new("nproc").output().unwrap().stdout).unwrap();
    let script = format!("timeout 12 sh -c 'while :; do :; done' & {WAITER}");
    let job = rig.start_script(&format!("{RESTART} --hosts h2,h3 --per-host {cores}"), &script);
    job.wait_for_event("epoch-started", 1);
    rig.freeze_for("h1", Duration::from_secs(5));
    outlive_the_lease(&rig, job, gate);
}

/// After five seconds of trouble, waits until a lease that was not renewed would have run out.
fn outlive_the_lease(rig: &Rig, job: Job, gate: Gate) -> Outcome {
    sleep(Duration::from_millis(5500));
    let outcome = finish(rig, job, gate);
    assert_eq!((outcome.lost_hosts(), outcome.seats(1)), (vec![], vec![]), "{}", outcome.stderr);
    outcome
}

#[test]
#[ignore = "needs root"]
fn two_hundred_hosts_launch_and_recover() {
    let rig = Rig::new(201);
    let (job, gate) =
        start(&rig, &format!("--hosts h[2-201] --spares 2 --ssh-command {QUICK_SSH}"));
    // It has 32 children.
    rig.crash("h3");
    job.wait_for_output("@1", 198);
    let outcome = finish(&rig, job, gate);
    assert_eq!((outcome.lost_hosts(), outcome.seats(1)[1]), (vec!["h3"], "h200"));
}
