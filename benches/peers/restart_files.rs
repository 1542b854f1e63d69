//! What it costs a program that its restart files are watched and checksummed.

use std::time::Duration;

use crate::common::Sandbox;
use crate::measure::median;
use crate::table;

const ROUND_COUNT: usize = 3;
/// About 20 s, which outlasts the checksum.
const ITERATION_COUNT: u64 = 12_000_000_000;
/// A daemon that misses its heartbeats for a fraction of this is reported as suspected.
const HOST_OPTIONS: &str = "--launcher local --hosts a:1 --host-timeout 1s";

/// Returns the durations of the program's save and of its computation, and the number of times
/// that its host was suspected.
fn run_saver(options: &str, arguments: &str) -> ([Duration; 2], usize) {
    let sandbox = Sandbox::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/programs/saver.c");
    assert!(
        sandbox.command("gcc").args(["-O2", source, "-o", "saver"]).status().unwrap().success()
    );
    rustix::fs::sync();
    let outcome = sandbox
        .run(&format!("{HOST_OPTIONS} {options} ./saver {arguments} {ITERATION_COUNT}"))
        .expect(0);
    assert_eq!(outcome.events_of("checkpoint-committed").len(), usize::from(!options.is_empty()));
    let read_duration = |name| Duration::from_secs_f64(sandbox.read(name).parse().unwrap());
    (["save", "compute"].map(read_duration), outcome.events_of("host-suspected").len())
}

pub fn measure_overhead() {
    for (work, arguments) in
        [("100,000 files of 1 KiB", "100000 1024"), ("one file of 10 GiB", "1 10737418240")]
    {
        let run_pair =
            |_| ["", "--checkpoint-files 'ck.*'"].map(|options| run_saver(options, arguments));
        let rounds: Vec<_> = (0..ROUND_COUNT).map(run_pair).collect();
        let compute_median = |side: usize, phase: usize| {
            median(rounds.iter().map(|pair| pair[side].0[phase]).collect())
        };
        let [plain, watched] = [0, 1].map(|side| [0, 1].map(|phase| compute_median(side, phase)));
        let slowdown =
            ((watched[0] + watched[1]).div_duration_f64(plain[0] + plain[1]) - 1.0) * 100.0;
        let suspicion_count: usize = rounds.iter().map(|pair| pair[1].1).sum();
        let result = format!(
            "{slowdown:+.1}% (save {:.2?} against {:.2?}, computation {:.2?} against {:.2?}); {suspicion_count} late heartbeats",
            watched[0], plain[0], watched[1], plain[1]
        );
        table::figure(
            &format!("Slowdown under `--checkpoint-files`, {work}"),
            result,
            "1%; none",
            slowdown < 1.0 && suspicion_count == 0,
        );
    }
}
