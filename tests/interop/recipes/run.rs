//! One run of a recipe, whose command is read from the manual.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, getpgid};

use super::programs::Program;
use super::saves::SaveWatcher;
use super::{WAIT_TIMEOUT, tracer};
use crate::common::mpi::installed;
use crate::common::sdk::ROOT;
use crate::common::{Job, Outcome, Sandbox, Signal, signal, state_of};

pub const RANK_COUNT: u32 = 2;

pub struct RecipeRun<'a> {
    sandbox: &'a Sandbox,
    job: Job<'a>,
    pub watcher: SaveWatcher,
    /// Processes of earlier epochs have been killed, or are being stopped.
    min_epoch: u32,
}

/// When a kill comes, after a number of saves.
#[derive(Clone, Copy, Debug)]
pub enum KillInstant {
    AfterDelay(Duration),
    InsideSave { writer: u32, event_count: usize },
}

/// Returns the first code block under `heading`.
fn read_recipe(heading: &str) -> &'static str {
    let manual = include_str!("../../../docs/recipes.md");
    let (_, section) = manual.split_once(&format!("\n## {heading}\n")).expect(heading);
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

impl<'a> RecipeRun<'a> {
    /// Copies the inputs into `sandbox`, and starts the recipe with only an events file added.
    pub fn start(program: &'static Program, sandbox: &'a Sandbox, tmpdir: &Path) -> Self {
        let inputs = Path::new(ROOT).join("tests/recipes").join(program.directory);
        let mut prepare = sandbox.command("sh");
        prepare.args(["-ec", r#"cp -R "$0"/. .; [ ! -e prepare ] || ./prepare"#]).arg(inputs);
        sandbox.spawn(prepare.env("WM_PROJECT_DIR", "/usr/share/openfoam")).wait().expect(0);

        let arguments = read_recipe(program.heading).strip_prefix("stanchion run ").unwrap();
        let mut command = sandbox.command("sh");
        command.args(["-c", &format!("exec \"$STANCHION\" run --events events {arguments}")]);
        let path = format!("{}:/usr/bin:/bin", installed("trainers").join("bin").display());
        command.env("PATH", path).env("TMPDIR", tmpdir);
        // Other tests share the cores, which these libraries cannot know.
        command.envs([("OMPI_MCA_mpi_yield_when_idle", "1"), ("OMP_NUM_THREADS", "1")]);
        let watcher = SaveWatcher::new(program, sandbox.path(""));
        Self { sandbox, job: sandbox.spawn(&mut command), watcher, min_epoch: 0 }
    }

    /// Returns `None` if the job ends before `poll_condition` has a result.
    #[track_caller]
    pub fn wait_until<T>(&mut self, poll_condition: impl Fn(&Self) -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let has_ended = state_of(self.job.pid()).is_none();
            let result = poll_condition(self);
            if result.is_some() || has_ended {
                return result;
            }
            assert!(Instant::now() < deadline, "timed out:\n{}", self.sandbox.read("events"));
            self.watcher.poll_events();
        }
    }

    pub fn count_events(&self, kind: &str) -> usize {
        self.sandbox.events().iter().filter(|event| event["event"] == kind).count()
    }

    /// Returns the pid and the epoch of `rank`. `stanchion ps` is too slow for these short runs.
    fn find_rank(&self, rank: u32) -> Option<(u32, u32)> {
        self.sandbox.processes().into_iter().find_map(|pid| {
            let environment = fs::read_to_string(format!("/proc/{pid}/environ")).ok()?;
            let read_number = |prefix| {
                environment.split('\0').find_map(|entry| entry.strip_prefix(prefix)?.parse().ok())
            };
            let epoch = read_number("STANCHION_EPOCH=").filter(|epoch| *epoch >= self.min_epoch)?;
            // A rank's children inherit its variables, but do not lead its process group.
            let own_pid = Pid::from_raw(pid as i32);
            let is_rank =
                read_number("STANCHION_RANK=")? == rank && getpgid(own_pid).ok() == own_pid;
            is_rank.then_some((pid, epoch))
        })
    }

    /// Kills rank `victim` at `instant`, after `save_count` more saves. Returns the epoch that
    /// failed by that, or `None` if the job ended first.
    pub fn kill_rank(
        &mut self,
        victim: u32,
        save_count: usize,
        instant: KillInstant,
    ) -> Option<u32> {
        self.wait_until(|run| run.find_rank(victim))?;
        let target_count = self.watcher.save_count + save_count;
        self.wait_until(|run| (run.watcher.save_count >= target_count).then_some(()))?;
        if let KillInstant::AfterDelay(delay) = instant {
            std::thread::sleep(delay);
        }
        loop {
            let (pid, epoch) = self.wait_until(|run| run.find_rank(victim))?;
            match instant {
                KillInstant::AfterDelay(_) => signal(pid, Signal::KILL),
                KillInstant::InsideSave { writer, event_count } => {
                    let (writer, _) = self.wait_until(|run| run.find_rank(writer))?;
                    if !tracer::kill_inside_save(&mut self.watcher, writer, pid, event_count) {
                        self.min_epoch = epoch + 1;
                        continue;
                    }
                }
            }
            self.min_epoch = epoch + 1;
            self.wait_until(|run| run.find_rank(victim))?;
            return Some(epoch);
        }
    }

    /// Waits for the job's end, and checks that none of its processes is left.
    pub fn finish(mut self) -> (Outcome, usize) {
        self.wait_until(|_| None::<()>);
        self.watcher.read_events();
        let outcome = self.job.wait();
        assert_eq!(self.sandbox.processes(), [0; 0], "{}", outcome.stderr);
        (outcome, self.watcher.save_count)
    }
}
