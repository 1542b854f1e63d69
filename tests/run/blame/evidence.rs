//! What is left of a crash: the core dump, a wrapper's work, the output, and the report.

use std::fs;
use std::path::Path;

use super::causes;
use crate::common::mpi::{MPICH, OPEN_MPI};
use crate::common::shell::sh;
use crate::common::user::run_privileged;
use crate::common::{Sandbox, until};

#[test]
fn core_dump_completes_and_its_wrapper_saves() {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    let hard_limit = rustix::process::getrlimit(rustix::process::Resource::Core).maximum;
    if pattern.trim() != "core" || hard_limit.is_some() {
        return eprintln!(
            "skipped: needs kernel.core_pattern=core and no hard limit on core files"
        );
    }
    // Rank 0 fails as soon as the core file exists. `dd` fills its buffer, and blocks in the write.
    let script = r#"ulimit -c unlimited
        if [ $rank = 0 ]; then until [ -e core ] || [ -e core.* ]; do :; done; exit 1; fi
        mkfifo fifo; { head -c 1 >/dev/null; kill -SEGV $(cat pid); idle; } <fifo &
        RUN sh -c 'echo $$ >pid; exec dd if=/dev/zero of=fifo bs=400M count=1'; status=$?
        echo saved; exit $status"#;
    for (run, expected_stdout) in [("exec", ""), ("", "saved\n")] {
        let sandbox = Sandbox::new();
        let outcome = sandbox.run_sh("-n 2 --grace 10ms", &script.replace("RUN", run)).expect(139);
        assert_eq!(outcome.stdout, expected_stdout);
        let entries = fs::read_dir(sandbox.path("")).unwrap().map(Result::unwrap);
        let mut cores =
            entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with("core"));
        assert!(cores.next().unwrap().metadata().unwrap().len() >= 400 << 20);
    }
}

#[test]
fn wrapper_saves_after_its_program_has_died() {
    // The third request comes from the process that sent the second, which makes it the MPI process.
    let script = "init; [ $rank = 1 ] || { await died; exit 1; }
                  pmi cmd=get_maxes cmd=get_appnum >/dev/null; touch died
                  sleep 3; echo profile saved; exit 139";
    let outcome = Sandbox::new().run_sh("-n 2 --grace 10ms", script).expect(139);
    assert_eq!(outcome.stdout, "profile saved\n");
}

#[test]
fn failure_after_finalize_lets_the_others_finish() {
    for (policy, epoch_count) in [("abort", 1), ("continue", 1), ("restart --max-restarts 1", 2)] {
        let script = "init; finalize; : >finalized$rank@$epoch; await finalized0@$epoch
                      [ $rank = 1 ] && exit 3; sleep 1; echo results";
        let options = format!("-n 2 --grace 10ms --on-failure {policy}");
        let outcome = Sandbox::new().run_sh(&options, script).expect(3);
        assert_eq!(outcome.stdout, "results\n".repeat(epoch_count));
        assert_eq!(causes(&outcome), [(1, "exited-non-zero")].repeat(epoch_count));
    }
}

#[test]
fn kill_ends_a_job_that_waits_for_a_finalized_rank() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_sh("-n 2", "init; barrier; finalize; [ $rank = 1 ] && exit 3; idle");
    let has_failed = || (job.status()["ranks"][1]["state"] == "failed").then_some(());
    job.wait_for_event("epoch-started", 1);
    until(|| "the failure of rank 1".into(), has_failed);
    sandbox.operate("kill").expect(0);
    job.finish().expect(143).says("exited with status 3");
}

#[test]
fn report_quotes_the_program_and_not_the_library() {
    let backtrace =
        "printf '%s\\n' '*** Process received signal ***' a b c '*** End of error message ***' >&2";
    for script in [
        format!("echo negative volume >&2; {backtrace}; exit 134"),
        format!("echo ERROR: negative volume; {backtrace}; exit 1"),
        "echo negative volume; init; abort 3".into(),
    ] {
        let outcome = Sandbox::new().run_sh("", &script);
        let message = outcome.events_of("rank-failed")[0]["message"].as_str().unwrap();
        assert!(message.ends_with("negative volume"), "{message}");
    }
}

#[test]
fn mpirun_dialect_shows_output_that_a_pipe_would_leave_in_the_buffer() {
    let sandbox = Sandbox::new();
    let bytes = crate::streams::noise(300_000);
    sandbox.write("noise", &bytes);
    let script = sh("[ -t 1 ] && ! [ -t 2 ] && cat noise; kill -KILL $$");
    assert!(sandbox.operate(&format!("mpirun -np 1 {script}")).expect(137).bytes == bytes);
    assert_eq!(sandbox.operate(&format!("mpiexec -n 1 {script}")).expect(137).stdout, "");
}

#[test]
#[ignore = "needs root and a memory cgroup"]
fn report_names_an_oom_kill_and_no_other_sigkill() {
    let sandbox = Sandbox::new();
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
    let (parent, limit_file, swap_file) = match cgroups
        .lines()
        .find_map(|l| l.split_once(":memory:"))
    {
        Some((_, group)) => {
            (format!("/sys/fs/cgroup/memory{group}"), "memory.limit_in_bytes", "memory.swappiness")
        }
        None => ("/sys/fs/cgroup".into(), "memory.max", "memory.swap.max"),
    };
    let group = Path::new(&parent).join(format!("stanchion-test-{}", std::process::id()));
    run_privileged(|| {
        fs::create_dir(&group).unwrap();
        fs::write(group.join(limit_file), "200M").unwrap();
        _ = fs::write(group.join(swap_file), "0");
    });
    let script = sh("case $epoch in 0) exec tail /dev/zero;; 1) tail /dev/zero; exit $?;;
                     2) kill -KILL $$;; esac");
    let job = sandbox.shell(&format!(
        "until [ -e go ]; do sleep 0.02; done
         exec \"$STANCHION\" run --events events --on-failure restart {script}"
    ));
    let pid = job.pid().to_string();
    run_privileged(|| fs::write(group.join("cgroup.procs"), pid).unwrap());
    sandbox.touch("go");
    let outcome = job.finish();
    run_privileged(|| until(|| "the removal of the cgroup".into(), || fs::remove_dir(&group).ok()));
    let outcome = outcome.expect(0);
    let names_memory =
        |event: &serde_json::Value| event["message"].as_str().unwrap().contains("out of memory");
    let actual: Vec<_> = outcome.events_of("rank-failed").into_iter().map(names_memory).collect();
    assert_eq!(actual, [true, true, false]);
}

#[test]
fn shell_saves_after_the_crash_of_a_program_without_mpi() {
    let script = "[ $rank = 1 ] || { await crashed; exit 1; }
                  ulimit -c 0; sh -c 'kill -SEGV $$'; : >crashed; sleep 2; echo saved; exit 139";
    assert_eq!(Sandbox::new().run_sh("-n 2 --grace 10ms", script).expect(139).stdout, "saved\n");
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn wrapper_saves_after_a_real_mpi_program_has_died_or_aborted() {
    let sandbox = Sandbox::new();
    for mpi in MPICH.into_iter().chain(OPEN_MPI) {
        let program = mpi.compile("tests/programs/fate.c", &sandbox.path(""));
        for (how, exit_code) in [("kill", 137), ("abort", 7)] {
            let script =
                format!("{program} {how}; status=$?; sleep 2; echo saved $rank; exit $status");
            let outcome = sandbox.run_sh("-n 2 --grace 100ms", &script).expect(exit_code);
            assert!(outcome.stdout.contains("saved 1"), "{mpi:?} {how}: {}", outcome.stderr);
        }
    }
}
