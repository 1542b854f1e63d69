//! The recipes of `docs/recipes.md`, with real programs whose ranks are killed at random instants.
//! Every second kill is inside a save. `tests/soak` chooses how many there are.

mod programs;
mod run;
mod saves;
mod tracer;

use std::time::{Duration, Instant};

use self::programs::{Program, SAVE_COUNT};
use self::run::{KillInstant, RANK_COUNT, RecipeRun};
use crate::common::Sandbox;
use crate::soak::read_setting;

/// Only a hang takes this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);
/// Below the recipes' `--max-restarts`.
const MAX_KILLS_PER_JOB: usize = 8;
/// A kill may cost the save that it interrupts and the unproven one before that.
const MAX_SAVES_LOST_PER_KILL: usize = 2;

struct Soak {
    program: &'static Program,
    random: fastrand::Rng,
    /// Holds the result of the unbroken run.
    reference: Sandbox,
    start_up_time: Duration,
    save_interval: Duration,
    kill_count: usize,
}

impl Soak {
    fn new(program: &'static Program, seed: u64) -> Self {
        let reference = Sandbox::new();
        let mut run = RecipeRun::start(program, &reference, &reference.path("tmp"));
        let start_time = Instant::now();
        run.wait_until(|run| (run.watcher.save_count > 0).then_some(()));
        let start_up_time = start_time.elapsed();
        let (outcome, save_count) = run.finish();
        let outcome = outcome.expect(0);
        assert!(
            outcome.events_of("rank-failed").is_empty() && save_count > 0,
            "{}",
            outcome.stderr
        );
        let save_interval = (start_time.elapsed() - start_up_time) / save_count as u32;
        let random = fastrand::Rng::with_seed(seed);
        Self { program, random, reference, start_up_time, save_interval, kill_count: 0 }
    }

    /// Returns the victim, the number of saves before the kill, and its instant.
    fn choose_kill(&mut self) -> (u32, usize, KillInstant) {
        let Self { program, random, .. } = self;
        let (any_rank, save_count) = (random.u32(..RANK_COUNT), random.usize(..9));
        if self.kill_count % 2 == 1 {
            let max_delay = if save_count == 0 { self.start_up_time } else { self.save_interval };
            let delay = max_delay.mul_f64(random.f64());
            return (any_rank, save_count, KillInstant::AfterDelay(delay));
        }
        let writer = random.u32(..program.writer_count);
        let event_count = random.usize(1..=program.events_per_save);
        let victim = if random.bool() { writer } else { any_rank };
        (victim, save_count, KillInstant::InsideSave { writer, event_count })
    }

    /// Runs one job with up to `max_kills` kills, and compares its result with the unbroken run's.
    fn run_job(&mut self, max_kills: usize) {
        let (program, sandbox) = (self.program, Sandbox::new());
        // Lightning renames its file from `$TMPDIR`, or copies it from another file system.
        let other_tmpdir = tempfile::tempdir_in("/dev/shm").unwrap();
        let tmpdir = if self.random.bool() { other_tmpdir.path() } else { &sandbox.path("tmp") };
        let mut run = RecipeRun::start(program, &sandbox, tmpdir);
        if !program.is_each_save_resumable {
            run.wait_until(|run| (run.count_events("checkpoint-restored") > 0).then_some(()));
        }
        let (mut kills, mut resumable_epochs) = (Vec::new(), Vec::new());
        while kills.len() < max_kills {
            let kill @ (victim, save_count, instant) = self.choose_kill();
            kills.push(kill);
            let Some(epoch) = run.kill_rank(victim, save_count, instant) else { break };
            self.kill_count += 1;
            if save_count > MAX_SAVES_LOST_PER_KILL || !resumable_epochs.is_empty() {
                resumable_epochs.push(epoch + 1);
            }
        }
        let (outcome, save_count) = run.finish();

        let context = format!("kills: {kills:?}\n{}\n{}", outcome.stderr, sandbox.read("events"));
        assert_eq!(outcome.exit, 0, "{context}");
        assert_eq!(program.result.find_difference(&sandbox, &self.reference), None, "{context}");
        // A resume from a torn checkpoint could fail, and the next one succeed.
        assert!(outcome.events_of("rank-failed").len() <= kills.len(), "{context}");
        // A start from zero would give the right result too.
        let restores = outcome.events_of("checkpoint-restored");
        for epoch in resumable_epochs {
            let is_resumed = restores.iter().any(|event| event["epoch"] == epoch);
            assert!(is_resumed, "epoch {epoch} restored no checkpoint; {context}");
        }
        if program.is_each_save_resumable {
            let max_count = SAVE_COUNT + MAX_SAVES_LOST_PER_KILL * kills.len();
            assert!(save_count <= max_count, "{save_count} saves exceed {max_count}; {context}");
        }
    }
}

fn soak_recipe(program: &'static Program) {
    let (kill_count, seed) = (read_setting("SOAK_RECIPE_KILLS", 4), read_setting("SOAK_SEED", 1));
    let (mut soak, start_time) = (Soak::new(program, seed as u64), Instant::now());
    let mut job_count = 0;
    while soak.kill_count < kill_count {
        soak.run_job(MAX_KILLS_PER_JOB.min(kill_count - soak.kill_count));
        job_count += 1;
        assert!(job_count <= kill_count + 10, "the jobs end before a kill; is ptrace allowed?");
    }
    let (name, duration) = (program.heading, start_time.elapsed());
    println!("{name}: {kill_count} kills in {job_count} jobs with seed {seed}, {duration:.0?}");
}

#[test]
#[ignore = "needs LAMMPS"]
fn lammps_gives_the_unbroken_result() {
    soak_recipe(&programs::LAMMPS);
}

#[test]
#[ignore = "needs GROMACS"]
fn gromacs_gives_the_unbroken_result() {
    soak_recipe(&programs::GROMACS);
}

#[test]
#[ignore = "needs OpenFOAM"]
fn openfoam_gives_the_unbroken_result() {
    soak_recipe(&programs::OPENFOAM);
}

#[test]
#[ignore = "needs CP2K"]
fn cp2k_gives_the_unbroken_result() {
    soak_recipe(&programs::CP2K);
}

#[test]
#[ignore = "needs Transformers"]
fn trainer_gives_the_unbroken_result() {
    soak_recipe(&programs::TRAINER);
}

#[test]
#[ignore = "needs Lightning"]
fn lightning_gives_the_unbroken_result() {
    soak_recipe(&programs::LIGHTNING);
}

#[test]
#[ignore = "needs Quantum ESPRESSO"]
fn espresso_gives_the_unbroken_result() {
    soak_recipe(&programs::ESPRESSO);
}
