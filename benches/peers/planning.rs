//! `stanchion plan`, and one whole run of the job that it plans: 16,384 ranks for 54 days.

use crate::common::{BINARY, Sandbox};
use crate::measure::wall_time;
use crate::table;

const QUESTION: &str = "--hosts 2048 --per-host 8 --host-mtbf 264d --repair 1h --work 54d \
                        --checkpoint-cost 60s --restart-cost 5m";
const FAILURES: u32 = 419;
const MINUTES_APART: u32 = 185;

fn time(work: &str, line: &str, sandbox: &Sandbox, seconds: u64) {
    let took = wall_time(sandbox, &format!("{BINARY} {line}"));
    table::figure(work, format!("{took:.1?}"), format!("{seconds}s"), took.as_secs() < seconds);
}

pub fn plan() {
    time("Plan 54 days of 16,384 ranks", &format!("plan {QUESTION}"), &Sandbox::new(), 30);
}

pub fn exact_run() {
    let work = "One run of that job, with every recovery simulated";
    time(work, &format!("plan {QUESTION} --exact"), &Sandbox::new(), 60);
}

/// Each failure is a host that loses power, and comes back as a spare.
fn simulate(work: &str, before_failure: impl Fn(u32) -> String, workload: &str) {
    let failure = |number: u32| {
        let (at, host) = (number * MINUTES_APART, number * 4);
        format!(
            "{}{{ at = '{at}m', crash-host = 'h{host}', for = '59m' }},
             {{ at = '{}m', add-host = 'h{host}' }},",
            before_failure(at),
            at + 60
        )
    };
    let faults: String = (1..=FAILURES).map(failure).collect();
    let sandbox = Sandbox::new();
    sandbox.write(
        "run.toml",
        format!(
            "cluster = {{ hosts = 2051, slots = 8 }}
             job = {{ on-failure = 'restart', spares = 3, checkpoint-every = 'never' }}
             workload = {{ start-up = '5m', {workload} }}
             fault = [{faults}]
             expect = {{ exit = 0, restarts = {FAILURES} }}"
        ),
    );
    time(work, "sim run.toml", &sandbox, 60);
}

/// Without checkpoints, the work is what the last epoch has time for.
pub fn long_run() {
    let work = "Simulate 16,384 ranks for 54 days, with 419 recoveries";
    simulate(work, |_| String::new(), "work = '4h'");
}

/// Of each healthy stretch it takes only the checkpoint that the job then goes back to.
pub fn long_run_with_checkpoints() {
    let checkpoint = |failure: u32| format!("{{ at = '{}m', checkpoint = true }},", failure - 9);
    let work = "The same, each from a checkpoint of its own";
    simulate(work, checkpoint, "work = '1196h', checkpoint-size = '1MiB'");
}
