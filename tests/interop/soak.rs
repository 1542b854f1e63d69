//! Random kills of a real MPICH job. `tests/soak` chooses how many.

use std::fs;
use std::time::{Duration, Instant};

use crate::common::mpi::{MPICH, Mpi};
use crate::common::{Sandbox, Signal, signal, state_of, until};

const RANKS: usize = 3;
const STEPS_PER_KILL: usize = 3;
/// What the head's memory may gain after its first epochs, in KiB.
const SLACK: u64 = 512;

pub fn read_setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// The ranks that live at this instant. `ps` would be too slow to catch them starting.
fn children(head: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{head}/task")).expect("the job runs").flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    let pids: Vec<u32> =
        lists.collect::<String>().split_whitespace().flat_map(str::parse).collect();
    pids.into_iter().filter(|pid| state_of(*pid).is_some()).collect()
}

/// KiB of memory that are no file's, and open descriptors.
fn footprint(head: u32) -> (u64, usize) {
    let status = fs::read_to_string(format!("/proc/{head}/status")).unwrap();
    let memory = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    (memory.parse().unwrap(), fs::read_dir(format!("/proc/{head}/fd")).unwrap().count())
}

fn soak(mpi: Mpi, kills: usize, random: &mut fastrand::Rng) {
    let sandbox = Sandbox::new();
    let program = mpi.compile("tests/programs/ring.c", &sandbox.path(""));
    let program = format!("-n {RANKS} {program} {}", (kills + 3) * STEPS_PER_KILL);
    let answer = sandbox.run(&program).expect(0).stdout;
    assert_eq!(answer.lines().count(), RANKS);
    fs::remove_file(sandbox.path("state")).unwrap();

    let open_gate = |round: usize| {
        let gate = fs::File::options().create(true).append(true).open(sandbox.path("gate"));
        gate.unwrap().set_len((round * STEPS_PER_KILL) as u64).unwrap();
    };
    let reach = |round: usize| {
        let step =
            || Some(u64::from_ne_bytes(*fs::read(sandbox.path("state")).ok()?.first_chunk()?));
        let story = || format!("round {round} of {mpi:?}: {:?}", sandbox.events().last());
        until(story, || step().filter(|step| *step as usize == round * STEPS_PER_KILL));
    };
    open_gate(1);
    let began = Instant::now();
    let options = format!("--on-failure restart --max-restarts {kills} --fatal-exit 42");
    let job = sandbox.start_with_own_memory(&format!("{options} {program}"));
    reach(1);
    let (start_up, head) = (began.elapsed(), job.daemon_pid(0));

    let mut footprints = Vec::new();
    let mut settle = |round| {
        reach(round);
        let alone = || (children(head).len() == RANKS).then(|| footprint(head));
        footprints.push(until(|| "the ranks".into(), alone));
    };
    for kill in 0..kills {
        let pause = match random.u8(..4) {
            _ if kill == 0 => Duration::ZERO,
            // While the last kill's survivors are stopped, or the next ranks start.
            0 => Duration::from_micros(random.u64(..3000)),
            1 | 2 => start_up.mul_f64(random.f64()),
            _ => {
                open_gate(kill + 1);
                settle(kill + 1);
                open_gate(kill + 2);
                Duration::from_micros(random.u64(..5000))
            }
        };
        std::thread::sleep(pause);
        let victim = until(|| "a rank".into(), || random.choice(children(head)));
        signal(victim, if random.u8(..4) == 0 { Signal::TERM } else { Signal::KILL });
        // Or else the next kill could strike the same process, and steps could pass for recovery.
        until(|| "its end".into(), || state_of(victim).is_none().then_some(()));
    }
    open_gate(kills + 2);
    settle(kills + 2);
    open_gate(kills + 3);

    let outcome = job.finish().expect(0);
    // UCX complains of a dead peer on standard output.
    let lines = outcome.stdout.split_inclusive('\n').filter(|line| !line.contains(" UCX  "));
    assert_eq!(lines.collect::<String>(), answer, "{mpi:?}");
    let (first, last) = (footprints[footprints.len() / 4], footprints[footprints.len() - 1]);
    let restarts = outcome.events_of("restarting").len();
    println!(
        "{mpi:?}: {kills} kills, {restarts} restarts, {:.0?}; KiB and descriptors went from {first:?} to {last:?}",
        began.elapsed()
    );
    assert!(restarts > kills / RANKS);
    assert!(last.0 <= first.0 + SLACK && last.1 <= first.1 + 1, "{footprints:?}");
}

#[test]
#[ignore = "needs MPICH and root"]
fn random_kills_change_no_answer_and_leave_nothing() {
    let (kills, seed) = (read_setting("SOAK_KILLS", 90), read_setting("SOAK_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed as u64);
    MPICH.into_iter().for_each(|mpi| soak(mpi, kills.div_ceil(MPICH.len()), &mut random));
}
