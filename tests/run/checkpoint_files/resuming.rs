//! What an epoch, or a later job, begins with.

use super::{RESTART, format_options, read_files_aside, run_with_restart, start_job};
use crate::common::shell::quote;
use crate::common::{Sandbox, Signal, signal};

#[test]
fn program_that_selects_its_own_checkpoint_finds_no_later_one() {
    let sandbox = Sandbox::new();
    sandbox.write("ck.0", "initial");
    sandbox.write("ck.30", "stale");
    let script = "[ $epoch = 0 ] || { echo ck.*; [ $epoch = 2 ] && exit; idle; }
        for n in 1 2 3; do echo $n >ck.$n; done; kill -9 $$";
    let job = start_job(&sandbox, &format!("{RESTART} --checkpoint-files 'ck.*'"), script);
    job.wait_for_output("ck.0", 1);
    sandbox.operate("restart --from 1").expect(0);
    let outcome = job.finish().expect(0).says("\"ck.3\" may be incomplete");
    assert_eq!(outcome.stdout, "ck.0 ck.1 ck.2\nck.0 ck.1\n");
    assert_eq!(read_files_aside(&sandbox), ["2", "3", "stale"]);
}

#[test]
fn start_from_zero_is_never_silent() {
    let sandbox = Sandbox::new();
    sandbox.write("ck.9", "of another job");
    let options = format!("{RESTART} {}", format_options("ck.*"));
    let outcome = sandbox.run_sh(&options, "echo $epoch; [ $epoch = 1 ]").expect(0);
    let outcome =
        outcome.says("from before this job, such as \"ck.9\"").says("has matched no file");
    assert_eq!((&*outcome.stdout, &*sandbox.read("ck.9")), ("0\n1\n", "of another job"));

    let outcome = run_with_restart("", "ck.*", "echo torn >ck.1; kill -9 $$").expect(0);
    assert_eq!(
        outcome.says("the job starts from zero").says("renamed aside").stdout,
        "from zero\n"
    );

    // Rank 1 writes nothing, so no set is ever complete.
    let script = "[ $rank = 0 ] || idle; for n in 1 2 3; do echo $n >ck.$n.0; done; exit 1";
    run_with_restart("-n 2", "ck.*.{rank}", script).expect(69).says("has written 3 checkpoints");
}

#[test]
fn damaged_files_and_repeatedly_failing_resumes_lead_to_older_ones() {
    let script = "for n in 1:good 2:bad 3:three 4:four; do publish ck.${n%:*} ${n#*:}; await_commit ${n%:*}; done
        ln ck.3 three; ln ck.4 four; echo THREE >three; : >four; exit 1";
    let outcome = run_with_restart("", "ck.*", script)
        .expect(0)
        .says("ck.4\" has 0 bytes")
        .says("ck.3\" has changed");
    let outcome = outcome.says("checkpoint 2 is rejected: the program exited with status 1");
    assert_eq!(outcome.stdout, "ck.2: bad\nck.2: bad\nck.1: good\n");
}

#[test]
fn only_checkpoint_is_retried_while_restarts_are_left() {
    let outcome = run_with_restart("", "ck.*", "publish ck.1 bad; exit 1");
    assert_eq!(outcome.expect(1).says("all 3 restarts are used").stdout, "ck.1: bad\n".repeat(3));
}

#[test]
fn only_new_progress_renews_the_restart_budget() {
    let script = r#"n=$(($(cat "${STANCHION_CHECKPOINT:-/dev/null}") + 1)); echo $n
        [ $n -le 5 ] && publish ck.$n $n; exit 1"#;
    let sandbox = Sandbox::new();
    let job = start_job(&sandbox, &format!("{RESTART} --checkpoint-files 'ck.*'"), script);
    assert_eq!(
        job.finish().expect(1).says("all 3 restarts are used").stdout.replace('\n', ""),
        "12345665"
    );
}

#[test]
fn name_is_one_argument_and_never_code() {
    let name = "-a b'$(touch x);\n*";
    let script = format!("publish ./{} 1; exit 1", quote(name));
    let run_job = |command: &str| {
        let options = format!("{RESTART} --checkpoint-files=-a* --resume-with {}", quote(command));
        start_job(&Sandbox::new(), &options, &script).finish()
    };
    assert_eq!(run_job("printf %s {checkpoint}").expect(0).stdout, format!("./{name}"));
    run_job("sh -c 'cat {checkpoint}'").expect(2).says("STANCHION_CHECKPOINT");
}

#[test]
fn later_job_resumes_from_the_newest_proven_checkpoint() {
    for directory in ["", "--checkpoint-dir seals"] {
        let sandbox = Sandbox::new();
        let options = format!("--resume {directory} {}", format_options("ck.*"));
        let run_job = || {
            start_job(
                &sandbox,
                &options,
                "for n in one two torn; do echo $n >ck.$((i += 1)); done; exit 1",
            )
            .finish()
        };
        run_job().expect(1);
        assert_eq!(run_job().expect(0).stdout, "ck.2: two\n");
        assert_eq!(read_files_aside(&sandbox), ["torn"]);
        sandbox.write("ck.2", "TWO\n");
        assert_eq!(run_job().expect(0).says("checkpoint 2 is rejected").stdout, "ck.1: one\n");
    }
}

#[test]
fn later_job_honours_a_rollback() {
    let sandbox = Sandbox::new();
    let options = r#"--resume --checkpoint-files 'ck.*' --resume-with "sh -c 'echo from \$1; [ -e end ] || sleep 600' sh {checkpoint}""#;
    let job = start_job(
        &sandbox,
        options,
        "for n in 1 2 3 4 5; do publish ck.$n $n; await_commit $n; done; idle",
    );
    job.wait_for_event("checkpoint-committed", 5);
    sandbox.operate("restart --from 1").expect(0);
    job.wait_for_output("from ck.1", 1);
    job.signal(Signal::INT);
    job.finish().expect(130);
    sandbox.touch("end");
    assert_eq!(start_job(&sandbox, options, "").finish().expect(0).stdout, "from ck.1\n");
}

#[test]
fn failure_that_older_checkpoints_share_returns_to_the_newest() {
    let script = "for n in 1 2 3 4 5; do publish ck.$n bad; await_commit $n; done; exit 1";
    let outcome = run_with_restart("--max-restarts 8", "ck.*", script).expect(1);
    assert_eq!(outcome.stdout.replace(|it: char| !it.is_ascii_digit(), ""), "55443355");
}

#[test]
fn stored_checkpoints_of_both_formats_are_resumed() {
    for (sample, pattern, expected) in [
        ("restart-files-format-1", "ck.*", "ck.2: two"),
        ("restart-files-format-2", "ck", "ck: a2 b2"),
    ] {
        let sandbox = Sandbox::new();
        let source = format!("{}/tests/stored/{sample}/.", env!("CARGO_MANIFEST_DIR"));
        assert!(sandbox.command("cp").args(["-r", &source, "."]).status().unwrap().success());
        sandbox.operate("checkpoints seals --verify").expect(0);
        let outcome = sandbox
            .run_sh(&format!("--resume --checkpoint-dir seals {}", format_options(pattern)), "");
        assert_eq!(outcome.expect(0).stdout.trim(), expected);
    }
}

#[test]
fn directory_of_seals_is_verified_and_fits_only_its_job() {
    let sandbox = Sandbox::new();
    let options = format!("--checkpoint-dir seals {}", format_options("ck"));
    start_job(&sandbox, &options, "echo one >ck; await_copy one; echo torn >ck; exit 1")
        .finish()
        .expect(1);
    sandbox.operate("checkpoints seals --verify").expect(0);
    sandbox.run_sh(&options, "").expect(2).says("go on from them with --resume");
    sandbox
        .run_sh("--resume --checkpoint-dir seals", "")
        .expect(2)
        .says("needs --checkpoint-files");
    let outcome = sandbox.run_sh(&format!("--resume -n 2 {options}"), "").expect(0);
    assert_eq!(outcome.says("put back from a private copy").stdout, "ck: one\n".repeat(2));
    sandbox.write("ck", "ONE\n");
    sandbox.operate("checkpoints seals --verify").expect(1).says("damaged: checkpoint 1");
}

#[test]
fn resume_without_seals_needs_a_later_checkpoint() {
    let sandbox = Sandbox::new();
    let resume = |options: &str, pattern| {
        sandbox.run_sh(&format!("--resume {options} {}", format_options(pattern)), "echo afresh")
    };
    assert_eq!(resume("", "ck.*").expect(0).stdout, "afresh\n");
    sandbox.write("ck.9", "nine\n");
    resume("", "ck.*").expect(2).says("cannot resume from \"ck.9\"");
    sandbox.write("ck.10", "torn\n");
    resume("", "ck.{rank}").expect(2).says("written by 11 ranks, but this job has 1");
    assert_eq!(resume("", "ck.*").expect(0).stdout, "ck.9: nine\n");
    assert_eq!(read_files_aside(&sandbox), ["torn"]);
}

#[test]
fn resume_refuses_another_program_and_names_other_arguments() {
    for directory in ["", "--checkpoint-dir seals"] {
        let sandbox = Sandbox::new();
        for name in ["a.sh", "b.sh"] {
            sandbox.write(
                name,
                "echo from $STANCHION_CHECKPOINT; [ -e ck ] || { echo 1 >new; mv new ck; }",
            );
        }
        let resume =
            |command| sandbox.run(&format!("--resume {directory} --checkpoint-files ck {command}"));
        resume("sh a.sh rate=7").expect(0);
        assert_eq!(
            resume("sh b.sh rate=7")
                .expect(2)
                .says(r#"with "a.sh", where this job has "b.sh""#)
                .stdout,
            ""
        );
        resume("sh a.sh rate=9").expect(0).says(r#"with "rate=7", where this job has "rate=9""#);
        assert_eq!(resume("--resume-other-program sh b.sh rate=7").expect(0).stdout, "from ck\n");
    }
}

#[test]
fn finished_job_leaves_no_private_copy() {
    let sandbox = Sandbox::new();
    start_job(
        &sandbox,
        "--checkpoint-files ck",
        "for n in 1 2 3; do echo $n >ck; await_copy $n; done",
    )
    .finish()
    .expect(0);
    let entries = walkdir::WalkDir::new(sandbox.path(".stanchion")).min_depth(2).into_iter();
    assert_eq!(entries.count(), 0);
}

#[test]
fn single_file_serves_a_smaller_job() {
    let sandbox = Sandbox::new();
    let hosts = "--launcher local --hosts a:1,b:1 --per-host 1 --min-ranks 1";
    let job = start_job(
        &sandbox,
        &format!("{RESTART} {hosts} {}", format_options("ck")),
        "[ $rank = 0 ] && publish ck one; idle",
    );
    job.wait_for_event("checkpoint-committed", 1);
    signal(job.daemon_pid(1), Signal::KILL);
    assert_eq!(job.finish().expect(0).stdout, "ck: one\n");
}

#[test]
fn hook_runs_once_between_epochs_and_before_a_resume() {
    let sandbox = Sandbox::new();
    let hook = quote(r#"echo "$STANCHION_EPOCH:$STANCHION_CHECKPOINT" >>log"#);
    let options =
        format!("{RESTART} -n 2 --resume --checkpoint-files 'ck.*' --before-restart {hook}");
    let script = "[ $rank = 0 ] || exit 0; [ $epoch = 1 ] && publish ck.1 1; [ -n \"$STANCHION_CHECKPOINT\" ]";
    start_job(&sandbox, &options, script).finish().expect(0);
    start_job(&sandbox, &options, script).finish().expect(0);
    assert_eq!(sandbox.read("log"), "1:\n2:ck.1\n0:ck.1\n");

    let outcome = sandbox.run_sh(&format!("{RESTART} --before-restart ': >ready'"), "[ -e ready ]");
    assert_eq!(outcome.expect(0).events_of("restarting").len(), 1);
}

#[test]
fn hook_that_fails_or_times_out_ends_the_job_with_its_output() {
    for (command, error) in
        [("exit 3", "exited with status 3"), ("sleep 600", "did not end within 1s")]
    {
        let options = format!(
            "--checkpoint-timeout 1s --before-restart 'echo first; echo second >&2; {command}'"
        );
        let outcome = run_with_restart(&options, "ck", "publish ck 1; exit 1").expect(1);
        assert_eq!(
            outcome.says(&format!("--before-restart {error}\n  first\n  second")).stdout,
            ""
        );
    }
}

#[test]
fn interrupt_does_not_wait_for_the_hook() {
    let sandbox = Sandbox::new();
    let options = format!(
        "{RESTART} --checkpoint-timeout 1h --checkpoint-files ck --before-restart ': >running; sleep 600'"
    );
    let job = sandbox.start_sh(&options, "exit 1");
    crate::common::until(|| "the hook".into(), || sandbox.path("running").exists().then_some(()));
    job.signal(Signal::INT);
    job.finish().expect(130);
}
