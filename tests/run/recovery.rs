//! What each `--on-failure` policy does.

use crate::blame::causes;
use crate::common::shell::sh;
use crate::common::{Sandbox, Signal, signal};

#[test]
fn a_killed_rank_restarts_the_job_in_a_new_epoch() {
    let sandbox = Sandbox::new();
    let script = "echo $rank@$epoch; [ $epoch = 1 ] || exec sleep 600";
    let job = sandbox.start_sh("-n 2 --on-failure restart", script);
    job.wait_for_output("@0", 2);
    signal(job.rank_pid(1), Signal::KILL);
    let outcome = job.finish().expect(0).says("was killed by SIGKILL").says("restart 1 of 3");
    assert_eq!(outcome.sorted_lines(), ["0@0", "0@1", "1@0", "1@1"]);
    assert_eq!(causes(&outcome), [(1, "killed-by-signal")]);
    let story: Vec<_> = outcome.events.iter().map(|event| &event["event"]).collect();
    let epoch = "epoch-started";
    assert_eq!(story, ["job-started", epoch, "rank-failed", "restarting", epoch, "job-ended"]);
}

#[test]
fn the_budget_counts_the_whole_job_whichever_rank_fails() {
    for (options, restarts) in [("", 3), ("--max-restarts 0", 0), ("--max-restarts 5", 5)] {
        let script = "[ $rank = $((epoch % 3)) ] && exit $((10 + epoch)); exec sleep 600";
        let outcome =
            Sandbox::new().run_sh(&format!("-n 3 --on-failure restart {options}"), script);
        let outcome = outcome.expect(10 + restarts).says("--max-restarts allows more");
        assert_eq!(outcome.events_of("restarting").len(), restarts as usize);
    }
    let script = "[ $rank = 0 ] && exec sleep 600; exit 5";
    let outcome = Sandbox::new().run_sh("-n 3 --on-failure replace --max-restarts 2", script);
    assert_eq!(outcome.expect(5).events_of("restarting").len(), 2);
}

#[test]
fn a_fatal_exit_is_never_retried() {
    for policy in ["restart", "replace"] {
        let options = format!("-n 2 --on-failure {policy} --fatal-exit 2,42");
        let script = "[ $rank = 0 ] && exec sleep 600; exit $((41 + epoch))";
        let outcome = Sandbox::new().run_sh(&options, script).expect(42);
        assert_eq!(outcome.says("--fatal-exit lists status 42").events_of("restarting").len(), 1);
    }
}

#[test]
fn replace_starts_only_the_failed_rank_again() {
    let script = "echo $rank@$epoch; case $rank@$epoch in
                  1@0 | 1@1) exit 9;; 1@2) : >replaced;; 2@0) await replaced;; esac";
    let outcome = Sandbox::new().run_sh("-n 3 --on-failure replace", script).expect(0);
    let outcome = outcome.says("replacing rank 1 in epoch 2, restart 2 of 3");
    assert_eq!(outcome.sorted_lines(), ["0@0", "1@0", "1@1", "1@2", "2@0"]);
}

#[test]
fn replace_restarts_a_job_whole_once_it_has_joined_mpi_and_says_so() {
    let script =
        "echo $rank@$epoch; init; barrier; [ $rank@$epoch = 1@0 ] && exit 9; barrier; finalize";
    let outcome =
        Sandbox::new().run_sh("-n 2 --grace 200ms --on-failure replace", script).expect(0);
    let outcome = outcome.says("the whole job restarts, since its ranks have joined MPI");
    assert_eq!(outcome.sorted_lines(), ["0@0", "0@1", "1@0", "1@1"]);
}

#[test]
fn no_process_of_an_old_epoch_meets_the_new_one() {
    let script = r#"if [ $epoch = 0 ]; then
            "$tool" setsid sh -c 'echo $$ >new; mv new old; exec sleep 600' & await old; exit 1
        fi
        ! grep -qs '^State:.[^ZX]' /proc/$(cat old)/status"#;
    Sandbox::new().run_sh("--on-failure restart --max-restarts 1", script).expect(0);
}

#[test]
fn a_zombie_in_a_failed_ranks_group_does_not_hold_the_restart_up() {
    let script = r#"[ $epoch = 1 ] && exit 0
        (sleep 600 & exec "$tool" setsid sh -c ': >away; exec sleep 600') & await away; exit 1"#;
    let outcome = Sandbox::new().run_sh("--on-failure restart", script).expect(0);
    assert!(outcome.events_of("rank-unkillable").is_empty());
}

/// Replaces `./program` as a linker does, with a shell that has one more byte.
const REBUILD: &str = "cp program new; echo >>new; mv new program";
const AWAIT_WARNING: &str = "until grep -q program-changed events; do sleep 0.02; done";

#[test]
fn restart_refuses_a_rebuilt_executable() {
    let spare = "--launcher local --hosts a:1,b:1 --spares 1";
    for (options, command) in [("", "./program"), ("", "env ./program"), (spare, "./program")] {
        let sandbox = Sandbox::new();
        sandbox.shell("cp /bin/sh program").finish().expect(0);
        let script = "-c 'echo epoch $STANCHION_EPOCH; exec sleep 600'";
        let job = sandbox.start(&format!("--on-failure restart {options} {command} {script}"));
        job.wait_for_output("epoch 0", 1);
        job.wait_for_spares();
        // A signal is confirmed when the hosts in use have the plan, and `ps` waits for the spare.
        sandbox.operate("signal CONT").expect(0);
        job.status();
        sandbox.shell(REBUILD).wait().expect(0);
        signal(if options == spare { job.daemon_pid(0) } else { job.rank_pid(0) }, Signal::KILL);
        let outcome = job.finish().expect(69).says("program\" has changed since the job started");
        assert_eq!(outcome.stdout, "epoch 0\n");
    }
}

#[test]
fn restart_reports_an_edited_script() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", "mv edited job.sh; exit 1");
    sandbox.write("edited", format!("echo edited; {AWAIT_WARNING}"));
    let outcome = sandbox.run("--on-failure restart sh job.sh").expect(0);
    assert_eq!(outcome.says("job.sh\" has changed since the job started").stdout, "edited\n");
}

#[test]
fn restart_reports_a_rebuilt_program_behind_a_wrapper() {
    let sandbox = Sandbox::new();
    sandbox.shell("cp /bin/sh program").finish().expect(0);
    // The program runs for long enough to be sampled.
    let wrapper = sh(&format!(
        "if [ $epoch = 0 ]; then ./program -c 'sleep 2; {REBUILD}'; exit 1; fi; {AWAIT_WARNING}"
    ));
    let outcome = sandbox.run(&format!("--on-failure restart {wrapper}")).expect(0);
    outcome
        .says("program\" has changed since the job started, and restarted ranks run the new code");
}
