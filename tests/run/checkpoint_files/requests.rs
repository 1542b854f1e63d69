//! Asking a program for a checkpoint, and telling a stop from the end of its work.

use super::{HOSTS, RESTART, format_options, start_job};
use crate::common::{Job, Sandbox, Signal};

/// Counts until `end` exists. When it sees `STOP` it writes its count, and exits 0.
const COUNTER: &str = r#"n=$(cat "${1:-/dev/null}"); echo "from ${n:=0}"
    until [ -e end ]; do
        n=$((n + 1)); sleep 0.02
        if [ -e STOP ]; then echo $n >ck.$n; echo "left at $n"; exit 0; fi
    done; echo finished"#;

fn start_counter<'a>(sandbox: &'a Sandbox, options: &str) -> Job<'a> {
    sandbox.write("count", COUNTER);
    let files = "--checkpoint-files 'ck.*' --resume-with 'sh count {checkpoint}'";
    let job = sandbox.start(&format!("{files} --checkpoint-request file:STOP {options} sh count"));
    job.wait_for_output("from", 1);
    job
}

#[track_caller]
fn assert_no_step_is_lost(output: &str) {
    let numbers = |lead| output.lines().filter_map(move |line| line.strip_prefix(lead));
    assert!(numbers("from ").skip(1).eq(numbers("left at ")), "{output}");
    assert!(output.ends_with("finished\n"), "{output}");
}

#[test]
fn a_program_that_stops_when_asked_is_resumed() {
    let sandbox = Sandbox::new();
    let job = start_counter(&sandbox, &format!("{HOSTS} -n 1 --max-restarts 0"));
    assert_eq!(sandbox.operate("checkpoint").expect(0).stdout, "checkpoint 1 is committed\n");
    job.wait_for_output("from", 2);
    sandbox.operate("migrate --ranks 0 --onto c").expect(0);
    job.wait_for_output("from", 3);
    sandbox.touch("end");
    assert_no_step_is_lost(&job.finish().expect(0).stdout);
    assert!(!sandbox.path("STOP").exists());
}

#[test]
fn a_job_is_stopped_or_terminated_and_goes_on_later() {
    for directory in ["", "--checkpoint-dir seals"] {
        let sandbox = Sandbox::new();
        let job = start_counter(&sandbox, directory);
        sandbox.operate("checkpoint --stop").expect(0);
        let mut output = job.finish().expect(75).says("--resume goes on").stdout;
        let job = start_counter(&sandbox, &format!("{directory} --resume"));
        job.signal(Signal::TERM);
        output += &job.finish().expect(143).says("from checkpoint 2").stdout;
        sandbox.touch("end");
        output +=
            &start_counter(&sandbox, &format!("{directory} --resume")).finish().expect(0).stdout;
        assert_no_step_is_lost(&output);
    }
}

#[test]
fn signals_and_commands_ask_on_schedule() {
    let script =
        "n=0; trap 'n=$((n + 1)); echo $n >ck.$n' USR1; echo $$ >pid; await end; echo finished";
    for request in ["signal:usr1", "'command:kill -USR1 $(cat pid)'"] {
        let sandbox = Sandbox::new();
        let options = format!(
            "{} --checkpoint-request {request} --checkpoint-every 300ms",
            format_options("ck.*")
        );
        let job = sandbox.start_sh(&options, script);
        job.wait_for_event("checkpoint-committed", 3);
        sandbox.touch("end");
        assert_eq!(job.finish().expect(0).stdout, "finished\n");
    }
}

#[test]
fn a_request_that_fails_leaves_the_job_and_the_users_file_alone() {
    let requests = [
        ("'command:echo no way >&2; exit 3'", "exited with status 3: \"no way\""),
        ("file:mine", "File exists"),
        ("file:unseen --checkpoint-timeout 100ms", "within 100ms"),
    ];
    for (request, complaint) in requests {
        let sandbox = Sandbox::new();
        let options = format!("{} --checkpoint-request {request}", format_options("ck.*"));
        let job = sandbox.start_sh(&options, "echo text >mine; echo ready; idle");
        job.wait_for_output("ready", 1);
        sandbox.operate("checkpoint --stop").expect(1).says(complaint);
        job.signal(Signal::INT);
        job.finish().expect(130);
        assert_eq!(sandbox.read("mine"), "text\n");
        assert!(!sandbox.path("unseen").exists());
    }
}

#[test]
fn the_request_goes_even_with_a_killed_head_unless_it_has_become_the_users() {
    for (script, stays) in [(":", false), ("echo mine >STOP", true)] {
        let sandbox = Sandbox::new();
        let options = "--checkpoint-files ck --checkpoint-request file:STOP --checkpoint-every 1ms";
        let script = format!(
            "until [ -s tmp/stanchion-*/request ]; do sleep 0.02; done; {script}; kill -9 $PPID; idle"
        );
        sandbox.run_sh(options, &script).expect(69).says("the head was killed");
        assert_eq!(sandbox.path("STOP").exists(), stays);
    }
}

#[test]
fn a_program_that_stops_without_a_file_has_not_finished() {
    let options = "--checkpoint-files 'ck.*' --checkpoint-request file:STOP --checkpoint-every 10ms \
                   --checkpoint-timeout 1s";
    Sandbox::new().run_sh(options, "await STOP").expect(69).says("without writing a new \"ck.*\"");
}

#[test]
fn command_without_request_waits_for_the_next_save() {
    let sandbox = Sandbox::new();
    let script = "n=0; while :; do n=$((n + 1)); echo $n >ck.$n; sleep 0.1; done";
    let job = start_job(&sandbox, &format_options("ck.*"), script);
    // The third save has begun by then.
    job.wait_for_event("checkpoint-committed", 2);
    let reply = sandbox.operate("checkpoint").expect(0).stdout;
    let seq: usize = reply.split(' ').nth(1).unwrap().parse().unwrap();
    let message = job.wait_for_event("checkpoint-committed", seq)["message"].to_string();
    let step: usize =
        message.split("ck.").nth(1).unwrap().trim_end_matches(['\\', '"']).parse().unwrap();
    assert!(step > 3, "{message}");
    let reply = sandbox.operate("restart --from 1").expect(0).stdout;
    assert_eq!(reply, "epoch 1 runs from checkpoint 1\n");
    assert!(job.finish().expect(0).stdout.ends_with("ck.1: 1\n"));
}

#[test]
fn program_that_goes_on_is_asked_twice_to_prove_its_first_save() {
    let sandbox = Sandbox::new();
    let script = "n=0; trap 'n=$((n + 1)); seq $((n * 9)) >ck.$n' USR1; echo ready; idle";
    let options = format!("{} --checkpoint-request signal:USR1", format_options("ck.*"));
    let job = start_job(&sandbox, &options, script);
    job.wait_for_output("ready", 1);
    sandbox.operate("checkpoint --stop").expect(0);
    let outcome = job.finish().expect(75);
    assert_eq!(
        outcome.events_of("checkpoint-committed")[0]["message"],
        "checkpoint 1 is committed: \"ck.1\""
    );
}

#[test]
fn stop_with_any_status_is_resumed_without_using_a_restart() {
    let script = r#"n=$(cat "${STANCHION_CHECKPOINT:-/dev/null}"); [ "${n:=0}" -lt 2 ] || { echo finished; exit 0; }
        await STOP; [ $rank = 0 ] || sleep 0.3
        echo $((n + 1)) >ck.$rank; exit $((rank == 0 ? 2 : 255))"#;
    let options = "-n 2 --checkpoint-files 'ck.{rank}' --checkpoint-request file:STOP --checkpoint-every 200ms";
    let outcome = Sandbox::new().run_sh(options, script).expect(0);
    assert_eq!(outcome.stdout, "finished\n".repeat(2));
    assert_eq!(
        (outcome.events_of("restarting").len(), outcome.events_of("rank-failed").len()),
        (2, 0)
    );
}

#[test]
fn failure_during_a_request_is_a_failure() {
    // The first has not seen the request. The others are cut short as they respond.
    let scripts = [
        "until [ -L STOP ]; do sleep 0.02; done; echo torn >ck.1; exit 3",
        "await STOP; exit 3",
        "await STOP; sh -c 'echo torn >ck.1; kill -9 $$'; exit",
        "await STOP; echo torn >ck.1; printf 'Traceback (most recent call last):\\n  File \"a\", line 1\\nOSError\\n' >&2; exit 1",
    ];
    let options =
        "--checkpoint-files 'ck.*' --checkpoint-request file:STOP --checkpoint-every 10ms";
    for script in scripts {
        let outcome = Sandbox::new().run_sh(options, script);
        assert_ne!(outcome.exit, 0);
        assert_eq!(
            (
                outcome.events_of("rank-failed").len(),
                outcome.events_of("checkpoint-committed").len()
            ),
            (1, 0),
            "{script}"
        );
    }
}

#[test]
#[ignore = "needs Linux 6.15"]
fn response_does_not_count_if_a_wrapper_hides_its_crash() {
    let script = r#"[ $epoch = 0 ] || { echo "from [$STANCHION_CHECKPOINT]"; exit; }
        sh -c 'until [ -e STOP ]; do sleep 0.02; done; echo torn >ck.1; kill -SEGV $$'; exit 0"#;
    let options = "--checkpoint-files 'ck.*' --checkpoint-request file:STOP --checkpoint-every 1s";
    assert_eq!(Sandbox::new().run_sh(options, script).expect(0).stdout, "from []\n");
}

#[test]
fn exit_during_a_request_that_the_program_never_saw_is_the_end() {
    let await_request = "until grep -q checkpoint-started events; do sleep 0.02; done; sleep 0.3";
    for request in ["file:STOP", "signal:USR1"] {
        let options =
            format!("--checkpoint-files ck --checkpoint-request {request} --checkpoint-every 10ms");
        let script = format!("trap '' USR1; {await_request}; echo 1 >ck; echo finished");
        assert_eq!(Sandbox::new().run_sh(&options, &script).expect(0).stdout, "finished\n");
    }
}

#[test]
fn undecidable_exit_is_reported_unless_a_completion_test_decides_it() {
    // A listing shows the request without following its link.
    let script = r#"[ -z "$STANCHION_CHECKPOINT" ] || { : >result; echo finished; exit; }
        until [ "$(echo STO[P])" = STOP ]; do sleep 0.02; done; echo 1 >ck"#;
    let options = "--checkpoint-files ck --checkpoint-request file:STOP --checkpoint-every 100ms";
    Sandbox::new().run_sh(options, script).expect(75).says("cannot tell").says("--finished-if");

    let outcome =
        Sandbox::new().run_sh(&format!("{options} --finished-if 'test -e result'"), script);
    assert_eq!(outcome.expect(0).stdout, "finished\n");
    let outcome = Sandbox::new().run_sh(&format!("{options} --finished-if true"), script);
    assert_eq!(outcome.expect(0).events_of("restarting").len(), 0);
    let outcome =
        Sandbox::new().run_sh(&format!("{options} --finished-if no-such-command"), script);
    outcome.expect(1).says("--finished-if exited with status 127").says("no-such-command");
}

#[test]
fn final_save_long_after_a_request_is_not_taken_for_a_stop() {
    let script = "trap ': >asked' USR1; until [ -e asked -o -e SAVE ]; do sleep 0.02; done
        echo 1 >ck.1; sleep 2; echo 2 >ck.2";
    for request in ["signal:USR1", "file:SAVE"] {
        let sandbox = Sandbox::new();
        let job = sandbox.start_sh(
            &format!(
                "--checkpoint-files 'ck.*' --checkpoint-request {request} --checkpoint-every 3s"
            ),
            script,
        );
        assert_eq!(job.finish().expect(75).says("cannot tell").events_of("restarting").len(), 0);
    }
}

#[test]
fn error_status_is_a_failure_of_a_program_that_stops_with_status_0() {
    let options =
        "--checkpoint-files 'ck.*' --checkpoint-request file:STOP --checkpoint-every 100ms";
    let outcome =
        Sandbox::new().run_sh(options, "await STOP; echo saved >ck.$epoch; exit $epoch").expect(1);
    assert_eq!(outcome.events_of("checkpoint-committed").len(), 1);
}

#[test]
fn completion_test_that_never_passes_ends_the_job() {
    let outcome = Sandbox::new().run_sh("--checkpoint-files ck --finished-if false", ":");
    outcome.expect(69).says("twice the program stopped without writing");
}

#[test]
fn save_on_sigterm_counts_only_if_it_began_after_the_signal_and_ended_by_itself() {
    let cases = [
        ("trap 'echo second >ck.2; exit 1' TERM", "ck.2: second"),
        ("trap 'echo second >ck.2; trap - TERM; kill $$' TERM", "ck.2: second"),
        ("trap 'exec 3>ck.2; echo torn file >&3; sleep 600' TERM", "ck.1: first"),
        ("trap 'echo second half >&3; exit 0' TERM; exec 3>ck.2", "ck.1: first"),
    ];
    for (handler, expected) in cases {
        let sandbox = Sandbox::new();
        let options = format!("{RESTART} --grace 1s {}", format_options("ck.*"));
        let job = start_job(
            &sandbox,
            &options,
            &format!("publish ck.1 first; await_commit 1; {handler}; echo ready; idle"),
        );
        job.wait_for_output("ready", 1);
        sandbox.operate("restart").expect(0);
        assert_eq!(job.finish().expect(0).stdout, format!("ready\n{expected}\n"), "{handler}");
    }
}
