//! The SDK's groups, messages and failure handling, on one host and on several.
//!
//! The assertions are in `tests/programs/mingler.rs`.

use crate::common::walker::{answers, example};
use crate::common::{Outcome, Sandbox, Signal, signal};

const PLACES: [&str; 2] = ["", "--launcher local --hosts h[1-4]"];

#[track_caller]
fn play(options: &str, scene: &str, survivors: usize) -> [Outcome; 2] {
    PLACES.map(|place| {
        let outcome =
            Sandbox::new().run(&format!("{place} {options} {} {scene}", example("mingler")));
        assert_eq!(outcome.stdout, "fine\n".repeat(survivors), "{place}: {}", outcome.stderr);
        outcome.expect(0)
    })
}

#[test]
fn collectives_messages_and_values_work_in_the_world_and_in_subgroups() {
    play("-n 7", "healthy", 7);
}

#[test]
fn they_work_without_the_launcher() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.spawn(sandbox.command(example("mingler")).arg("healthy")).finish();
    assert_eq!(outcome.expect(0).stdout, "fine\n");
}

#[test]
fn survivors_acknowledge_agree_revoke_and_shrink() {
    for outcome in play("-n 40 --on-failure continue", "deaths", 37) {
        assert_eq!(outcome.says("rank 0 aborts rank 39").events_of("rank-failed").len(), 3);
    }
}

#[test]
fn ranks_that_exit_0_hold_nobody_up() {
    play("-n 8 --on-failure continue", "leavers", 7);
}

#[test]
fn a_replaced_rank_meets_the_survivors_in_a_fresh_epoch() {
    for outcome in play("-n 36 --on-failure replace", "replaced", 36) {
        assert_eq!(outcome.says("replacing rank 2").events_of("restarting").len(), 1);
    }
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let outcome = Sandbox::new().run(&format!("-n 2 {} limits", example("mingler")));
    assert_eq!(outcome.expect(0).stdout, "fine\nfine\n");
}

#[test]
fn abort_ends_a_job_that_would_go_on() {
    for place in PLACES {
        let line = format!("{place} -n 4 --on-failure continue {} abort", example("mingler"));
        let outcome = Sandbox::new().run(&line).expect(42).says("the input makes no sense");
        let outcome = outcome.says("rank 1").says("called the SDK's abort with code 42");
        assert_eq!(outcome.events_of("rank-failed")[0]["state"], "called-abort");
    }
}

#[test]
fn the_manager_outlives_a_worker_and_a_host() {
    let sandbox = Sandbox::new();
    let options = "--launcher local --hosts h1:2,h2:2,h3:2 --on-failure continue";
    // Rank 1 sits on its task until it is killed.
    let manager = format!("{} 1000 1", example("manager"));
    let job = sandbox.start(&format!("{options} -n 1 {manager} : -n 1 sleep 600 : -n 4 {manager}"));
    job.wait_for_output("begins", 4);
    let (worker, daemon) = (job.rank_pid(1), job.daemon_pid(2));
    signal(daemon, Signal::KILL);
    job.wait_for_event("host-lost", 1);
    signal(worker, Signal::KILL);
    assert_eq!(answers(&job.finish().expect(0)), ["answer 78498"]);
}

#[test]
#[ignore = "needs C++ and Fortran compilers"]
fn checkpoint_flushes_c_cpp_and_fortran_buffers() {
    let fortran_sources = ["sdk/include/stanchion.f90", "tests/programs/buffered.f90"];
    for (compiler, sources, stdout, results) in [
        ("g++ -pthread", &["tests/programs/buffered.cpp"][..], "cout\nprintf\n", "fprintf\n"),
        ("gfortran", &fortran_sources, "0\nprint\n", "write\n"),
    ] {
        let sandbox = Sandbox::new();
        let program = crate::common::sdk::compile(compiler, sources, &sandbox.path(""));
        assert_eq!(sandbox.run(&program).expect(137).stdout, stdout);
        assert_eq!(sandbox.read("results"), results);
    }
}

#[test]
#[ignore = "needs Python"]
fn checkpoint_flushes_python_buffers() {
    let outcome = Sandbox::new().run(&crate::common::sdk::python("tests/programs/buffered.py"));
    assert_eq!(outcome.expect(137).stdout, "print\n");
}
