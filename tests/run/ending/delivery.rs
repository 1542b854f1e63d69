//! Which signal reaches which of a rank's processes.

use crate::common::shell::{quote, sh};
use crate::common::walker::{example, first_step};
use crate::common::{Sandbox, Signal};

/// Commands in which `PROGRAM` stands for the program. Each wrapper stays as its parent.
const WRAPPERS: [&str; 5] = [
    "exec PROGRAM",
    "PROGRAM; exit $?",
    "PROGRAM | cat",
    "sh -c 'PROGRAM; exit $?'; exit $?",
    "trap : EXIT; PROGRAM; exit $?",
];

fn wrap_trainer(wrapper: &str, signal: Signal) -> String {
    let program = format!("{} {}", example("trainer"), signal.as_raw());
    let shell = if wrapper.contains("EXIT") { "bash" } else { "sh" };
    format!(
        "{shell} -c {}",
        quote(&format!("ulimit -c 0; {}", wrapper.replace("PROGRAM", &program)))
    )
}

#[test]
fn program_gets_the_launchers_signal_and_keeps_its_worker() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1] {
        for wrapper in WRAPPERS {
            let sandbox = Sandbox::new();
            let job = sandbox.start(&format!("-n 2 --grace 1h {}", wrap_trainer(wrapper, signal)));
            job.wait_for_output("ready", 2);
            job.signal(signal);
            let exit_code = if signal == Signal::USR1 { 0 } else { 128 + signal.as_raw() };
            let outcome = job.finish().expect(exit_code);
            assert_eq!(outcome.stdout.matches("saved batch").count(), 2, "{signal:?} {wrapper}");
        }
    }
}

#[test]
fn program_that_handles_only_sigterm_saves_on_ctrl_c() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&wrap_trainer(WRAPPERS[1], Signal::TERM));
    job.wait_for_output("ready", 1);
    job.signal(Signal::INT);
    assert_eq!(job.finish().expect(130).stdout, "ready\nsaved batch\n");
}

#[test]
fn spared_processes_do_not_sit_out_the_grace_period() {
    let sandbox = Sandbox::new();
    let program = wrap_trainer("sleep 600 & exec PROGRAM", Signal::TERM);
    let job = sandbox.start(&format!("--grace 1h {program}"));
    job.wait_for_output("ready", 1);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().expect(143).stdout, "ready\nsaved batch\n");
}

#[test]
fn torchrun_dialect_grants_more_than_the_default_grace_period() {
    let sandbox = Sandbox::new();
    let script = sh("trap 'sleep 6; echo saved; exit' TERM; echo ready; idle");
    let job = sandbox.spawn(&mut sandbox.stanchion(&format!("torchrun --no-python {script}")));
    job.wait_for_output("ready", 1);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().expect(143).stdout, "ready\nsaved\n");
}

#[test]
fn time_limit_takes_a_last_checkpoint() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.start_walker("-n 2 --checkpoint-dir saved --timeout 5s").finish();
    outcome.expect(124).says("the time limit of 5s is reached; --resume goes on from checkpoint 1");
    let outcome = sandbox.run_walker("-n 2 --checkpoint-dir saved --resume").expect(0);
    assert!(first_step(&outcome, 0) > 0);
}

#[test]
fn time_limit_does_not_wait_for_a_stalled_reader() {
    // The second program finishes, and leaves more output than the pipe holds.
    for program in ["yes", "head -c 100000 /dev/zero"] {
        let line = format!(
            "{{ \"$STANCHION\" run --timeout 1s --grace 0s {program}; echo $? >new; mv new status; }} |
             until [ -e status ]; do sleep 0.02; done; cat status"
        );
        assert_eq!(Sandbox::new().shell(&line).finish().expect(0).stdout, "124\n");
    }
}
