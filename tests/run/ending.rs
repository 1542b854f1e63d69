//! Signals and time limits, and that nothing outlives a job.

mod delivery;

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, kill_process_group};

use crate::common::shell::{TOOL, sh};
use crate::common::{Job, Sandbox, Signal, signal, state_of, until};

/// A child, and a grandchild in a session of its own. Both hold the output pipes and ignore SIGTERM.
const FAMILY: &str = r#"
    (trap '' TERM; : >child$rank; exec sleep 600) &
    ("$tool" setsid sh -c "trap '' TERM; : >grandchild$rank; exec sleep 600" &)
    await child$rank grandchild$rank; echo up"#;

fn family<'a>(sandbox: &'a Sandbox, options: &str, then: &str) -> Job<'a> {
    let script = sh(&format!("{FAMILY}; {then}"));
    let job =
        sandbox.shell(&format!("exec \"$STANCHION\" run --events events -n 2 {options} {script}"));
    job.wait_for_output("up", 2);
    job
}

#[test]
fn no_descendant_outlives_a_job_that_ends_by_itself() {
    for exit in [0, 3] {
        let sandbox = Sandbox::new();
        let job = family(&sandbox, "--grace 100ms", &format!("await go; exit {exit}"));
        sandbox.touch("go");
        job.finish().expect(exit);
    }
}

#[test]
fn a_signal_ends_the_job_with_its_own_status_whatever_the_ranks_return() {
    for which in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT] {
        let sandbox = Sandbox::new();
        let then = format!("trap 'echo bye; exit 0' {}; echo ready; idle", which.as_raw());
        let job =
            family(&sandbox, "--grace 1s --on-failure restart", &format!("ulimit -c 0; {then}"));
        job.wait_for_output("ready", 2);
        job.signal(which);
        let outcome = job.finish().expect(128 + which.as_raw()).says("ended by SIG");
        assert_eq!(outcome.stdout.matches("bye").count(), 2);
        assert!(outcome.events_of("rank-failed").is_empty());
    }
}

#[test]
fn nothing_outlives_sigkill_of_the_launcher_its_group_or_the_head() {
    type Kill = fn(&Job);
    let kills: [(Kill, i32); 3] = [
        (|job| job.signal(Signal::KILL), -9),
        (|job| _ = kill_process_group(Pid::from_raw(job.pid() as i32).unwrap(), Signal::KILL), -9),
        (|job| signal(job.daemon_pid(0), Signal::KILL), 69),
    ];
    for (kill, exit) in kills {
        let sandbox = Sandbox::new();
        let job = family(&sandbox, "--grace 1h", "trap '' TERM; idle");
        kill(&job);
        job.wait().expect(exit);
        sandbox.wait_until_clean();
    }
}

#[test]
fn sigkill_follows_sigterm_after_the_grace_period() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_sh("--grace 1s", "trap 'echo asked' TERM; echo up; idle");
    job.wait_for_output("up", 1);
    let began = std::time::Instant::now();
    job.signal(Signal::TERM);
    assert_eq!(job.finish().expect(143).stdout, "up\nasked\n");
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[test]
fn ctrl_c_again_skips_the_wait_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let job = family(&sandbox, "--grace 1h", "trap '' INT TERM; idle");
    let interrupt = || {
        job.signal(Signal::INT);
        state_of(job.pid()).is_none().then_some(())
    };
    until(|| "the end".into(), interrupt);
    job.finish().expect(130);
}

#[test]
fn the_time_limit_gives_124_and_is_not_retried() {
    let outcome = Sandbox::new().run("-n 2 --timeout 200ms --on-failure restart sleep 600");
    let outcome = outcome.expect(124).says("the time limit of 200ms is reached");
    assert!(outcome.events_of("restarting").is_empty());
}

#[test]
fn user_signals_reach_every_rank_once() {
    let sandbox = Sandbox::new();
    let script = "trap 'echo one' USR1; trap 'echo two; exit 0' USR2; echo up
                  while :; do sleep 0.1 & wait; done";
    let job = sandbox.start_sh("-n 3", script);
    job.wait_for_output("up", 3);
    // A scheduler signals each process of the launcher, and the head may be slow to notice.
    let head = job.daemon_pid(0);
    signal(head, Signal::STOP);
    signal(head, Signal::USR1);
    job.signal(Signal::USR1);
    job.signal(Signal::CONT);
    job.wait_for_output("one", 3);
    job.signal(Signal::USR2);
    let stdout = job.finish().expect(0).stdout;
    assert_eq!(["one", "two"].map(|word| stdout.matches(word).count()), [3, 3]);
}

#[test]
fn a_hangup_stays_ignored_under_nohup() {
    let sandbox = Sandbox::new();
    let script = sh("echo up; await go; kill -HUP $$; echo done");
    let job = sandbox.shell(&format!("trap '' HUP; exec \"$STANCHION\" run {script}"));
    job.wait_for_output("up", 1);
    job.signal(Signal::HUP);
    assert_eq!(job.status()["state"], "running");
    sandbox.touch("go");
    assert_eq!(job.finish().expect(0).stdout, "up\ndone\n");
}

#[test]
fn a_suspended_machine_is_no_failure() {
    for hosts in ["", "--launcher local --hosts a,b"] {
        let sandbox = Sandbox::new();
        let job = sandbox.start_sh(&format!("-n 2 --host-timeout 2s {hosts}"), "echo up; await go");
        job.wait_for_output("up", 2);
        let everyone = sandbox.processes();
        everyone.iter().for_each(|pid| signal(*pid, Signal::STOP));
        // The length of the suspension.
        std::thread::sleep(Duration::from_millis(2500));
        everyone.iter().for_each(|pid| signal(*pid, Signal::CONT));
        assert_eq!(job.status()["state"], "running");
        sandbox.touch("go");
        assert!(job.finish().expect(0).events_of("host-lost").is_empty());
    }
}

#[test]
fn what_a_finished_rank_left_writing_is_heard_out() {
    let script = "(trap 'echo last; exit' TERM; : >up; idle) & await up";
    assert_eq!(Sandbox::new().run_sh("", script).expect(0).stdout, "last\n");
}

#[test]
#[ignore = "needs the right to trace another process, and half a minute"]
fn a_process_that_cannot_be_killed_is_reported_and_its_host_is_not_reused() {
    let sandbox = Sandbox::new();
    let script = "[ $rank = 0 ] && exec sleep 600; await go; exit 3";
    let job = sandbox.start_sh("-n 2 --grace 100ms --on-failure restart", script);
    let pid = job.rank_pid(0);
    let mut hold = sandbox.command(&*TOOL);
    let holder = sandbox.spawn(hold.args(["hold", &pid.to_string()]).stdin(Stdio::piped()));
    holder.wait_for_output("held", 1);
    sandbox.touch("go");
    let outcome = job.wait().expect(69).says(&format!("(process {pid}) cannot be killed"));
    assert_eq!(outcome.events_of("epoch-started").len(), 1);
    holder.finish().expect(0);
}

#[test]
fn fifty_jobs_at_once_neither_collide_nor_remove_what_is_anothers() {
    let sandbox = Sandbox::new();
    let script =
        sh("init; barrier; [ $rank = 0 ] && echo $STANCHION_JOB && read -r _; barrier; finalize");
    let start = |nth| {
        let hosts = if nth % 5 == 0 { "--launcher local --hosts a,b" } else { "" };
        let mut command = sandbox.stanchion(&format!("run -n 2 --log-dir logs {hosts} {script}"));
        sandbox.spawn(command.stdin(Stdio::piped()))
    };
    let jobs: Vec<_> = (0..50).map(start).collect();
    let ids: Vec<_> = jobs.iter().map(|job| job.wait_for_output("\n", 1)).collect();
    assert_eq!(sandbox.operate("clean").expect(0).stdout, "");
    assert_eq!(sandbox.operate("ps").expect(0).stdout.matches("running").count(), 50);
    for (mut job, id) in jobs.into_iter().zip(ids) {
        assert_eq!(sandbox.read(&format!("logs/{}.rank-0.epoch-0.stdout", &id[..8])), id);
        job.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        job.wait().expect(0);
    }
    assert_eq!(sandbox.leftovers(), [""; 0]);
}
