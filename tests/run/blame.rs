//! The exit status, and who is named as the cause.

mod evidence;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::common::{Outcome, Sandbox, Signal, signal, state_of, until};

/// The rank and state of each `rank-failed` event.
pub fn causes(outcome: &Outcome) -> Vec<(u64, &str)> {
    let failures = outcome.events_of("rank-failed").into_iter();
    failures.map(|e| (e["rank"].as_u64().unwrap(), e["state"].as_str().unwrap())).collect()
}

fn on_this_host() -> String {
    format!("on {}", rustix::system::uname().nodename().to_str().unwrap())
}

#[test]
fn the_first_cause_gives_the_status_and_stopped_ranks_never_count() {
    let ends = [
        ("exit 3", 3, "exited-non-zero", "exited with status 3"),
        ("exit 255", 255, "exited-non-zero", "exited with status 255"),
        ("kill -SEGV $$", 139, "killed-by-signal", "was killed by SIGSEGV"),
        ("kill -KILL $$", 137, "killed-by-signal", "was killed by SIGKILL"),
        ("kill -TERM $$", 143, "killed-by-signal", "was killed by SIGTERM"),
        ("abort 7", 7, "called-abort", "called MPI_Abort with code 7"),
        ("abort 256", 1, "called-abort", "called MPI_Abort with code 256"),
        ("abort -1", 255, "called-abort", "called MPI_Abort with code -1"),
        ("exit 0", 1, "ended-without-finalizing", "exited without MPI_Finalize"),
        ("finalize; exit 4", 4, "exited-non-zero", "exited with status 4"),
    ];
    for (end, exit, state, words) in ends {
        let script = format!(
            "ulimit -c 0; [ $rank = 0 ] && trap 'exit 99' TERM; init; barrier
             [ $rank = 2 ] || idle; echo 'index out of range' >&2; {end}"
        );
        let outcome = Sandbox::new().run_sh("-n 4 --grace 200ms", &script).expect(exit);
        let outcome = outcome
            .says(&format!("stanchion: rank 2 {} {words} after", on_this_host()))
            .says("\n  its last words: index out of range\n  3 other ranks were stopped\n");
        assert_eq!(causes(&outcome), [(2, state)]);
        assert_eq!(outcome.events.last().unwrap()["exit"], exit);
    }
}

#[test]
fn an_abort_with_0_ends_the_job_well_and_is_not_retried() {
    let script = "init; barrier; [ $rank = 1 ] && abort 0; idle";
    let outcome =
        Sandbox::new().run_sh("-n 2 --grace 200ms --on-failure restart", script).expect(0);
    assert_eq!((&*outcome.stderr, outcome.events_of("epoch-started").len()), ("", 1));
}

/// The head is held still, so that it finds the culprit and its victims dead in the wrong order.
#[test]
fn a_failure_with_many_victims_has_one_cause_and_uses_one_restart() {
    let sandbox = Sandbox::new();
    let script = "[ $epoch = 1 ] && exit 0; ulimit -c 0; init; barrier; echo up; await go
                  [ $rank = 3 ] && kill -SEGV $$; exit 1";
    let job = sandbox.start_sh("-n 4 --on-failure restart --max-restarts 1", script);
    job.wait_for_output("up", 4);
    let (head, ranks) = (job.daemon_pid(0), [0, 1, 2, 3].map(|rank| job.rank_pid(rank)));
    signal(head, Signal::STOP);
    sandbox.touch("go");
    until(
        || "their ends".into(),
        || ranks.iter().all(|pid| state_of(*pid).is_none()).then_some(()),
    );
    signal(head, Signal::CONT);
    let outcome = job.finish().expect(0).says("its victims: ranks 0-2").says("restart 1 of 1");
    assert_eq!(causes(&outcome), [(3, "killed-by-signal")]);
    assert_eq!(outcome.events_of("rank-failed")[0]["victims"], "0-2");
}

#[test]
fn a_rank_that_leaves_before_joining_fails_whether_it_is_first_or_last() {
    for script in [
        "[ $rank = 1 ] && { await joined; exit 0; }; init; : >joined; barrier",
        "[ $rank = 1 ] && { : >left; exit 0; }; await left; init; barrier",
    ] {
        let outcome = Sandbox::new().run_sh("-n 3 --grace 200ms", script).expect(1);
        let outcome = outcome.says("exited before MPI_Init while others waited");
        assert_eq!(causes(&outcome), [(1, "ended-without-joining")]);
    }
}

#[test]
fn where_no_rank_joins_an_early_exit_disturbs_nobody() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_sh("-n 3", "[ $rank = 1 ] && exit 0; echo up; await go; echo done");
    job.wait_for_output("up", 2);
    until(|| "rank 1".into(), || (job.status()["ranks"][1]["state"] == "finished").then_some(()));
    sandbox.touch("go");
    let outcome = job.finish().expect(0);
    assert_eq!((outcome.stdout.matches("done").count(), &*outcome.stderr), (2, ""));
}

#[test]
fn what_cannot_start_is_named_once_with_its_host_and_uses_no_restart() {
    let sandbox = Sandbox::new();
    let files =
        [("plain", "#!/bin/sh\n", 0o644), ("crlf", "#!/bin/sh\r\n", 0o755), ("junk", "\0", 0o755)];
    for (name, text, mode) in files {
        // Written by another process, since a fork in another test would keep the file busy.
        sandbox.write("draft", text);
        sandbox.shell(&format!("cp draft {name}")).finish().expect(0);
        fs::set_permissions(sandbox.path(name), Permissions::from_mode(mode)).unwrap();
    }
    let cases = [
        ("absent", 127, "there is no program \"absent\" on PATH"),
        ("./absent", 127, "there is no program \"./absent\""),
        ("sleep 600 : -n 3 absent", 127, "there is no program \"absent\""),
        ("./plain", 126, "cannot run \"./plain\": Permission denied"),
        ("./tmp", 126, "cannot run \"./tmp\": Permission denied"),
        ("./crlf", 126, "do not end in CRLF"),
        ("./junk", 126, "a script needs a #! line"),
        ("--wdir nowhere true", 126, "nowhere\": No such file or directory"),
        ("--wdir plain true", 126, "plain\": Not a directory"),
    ];
    for policy in ["abort", "restart", "replace"] {
        for (program, exit, words) in cases {
            let outcome =
                sandbox.run(&format!("-n 3 --on-failure {policy} {program}")).expect(exit);
            let outcome = outcome.says(&format!("{} could not start", on_this_host())).says(words);
            assert_eq!(outcome.events_of("rank-failed").len(), 1, "{}", outcome.stderr);
            assert!(outcome.events_of("restarting").is_empty());
        }
    }
}

#[test]
fn a_program_that_died_inside_a_slow_wrapper_is_the_cause() {
    let script = "init; [ $rank = 1 ] || { await died; abort 14; }
                  pmi cmd=get_maxes cmd=get_appnum; touch died; sleep 0.1; exit 137";
    let outcome = Sandbox::new().run_sh("-n 2", script).expect(137);
    assert_eq!(causes(&outcome), [(1, "exited-non-zero")]);
}
