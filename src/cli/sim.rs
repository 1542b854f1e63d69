//! `stanchion sim`: one scenario, or many random ones.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use stanchion_protocol::{Event, exit};

use super::values::spare_input;
use crate::events::EventFile;
use crate::report::length;
use crate::scenario::Scenario;
use crate::sim::{Counts, Driver, Outcome, Simulation, random, shrink};

#[derive(Args, Debug)]
pub struct SimArgs {
    /// The scenario file
    #[arg(required_unless_present = "random", conflicts_with = "random")]
    scenario: Option<PathBuf>,
    /// Make scenarios up from seeds, and stop at the first that breaks a rule
    #[arg(long)]
    random: bool,
    /// The seed, or with --seeds the first one [default: the file's, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Try this many seeds, and show only a failure
    #[arg(long, value_name = "N", requires = "random", conflicts_with_all = ["scenario", "events", "trace"],
          value_parser = clap::value_parser!(u64).range(1..))]
    seeds: Option<u64>,
    /// Write the events to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Write every input and effect of every state machine to this file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// What runs the state machines
    #[arg(long, value_enum, default_value_t)]
    driver: Driver,
    /// Also simulate the heartbeats of stretches in which nothing else happens
    #[arg(long)]
    every_message: bool,
}

impl SimArgs {
    /// Returns the exit status.
    pub fn run(&self) -> Result<u8> {
        let first = self.seed.unwrap_or(0);
        match (&self.scenario, self.seeds) {
            (Some(path), _) => self.show(&Scenario::read(path)?),
            (None, None) => {
                let text = random::scenario(first);
                print(&format!("{text}\n"))?;
                self.show(&Scenario::parse(&text)?)
            }
            (None, Some(seeds)) => self.search(first, seeds),
        }
    }

    fn simulation<'a>(&self, scenario: &'a Scenario) -> Simulation<'a> {
        let (driver, every_message) = (self.driver, self.every_message);
        Simulation { driver, every_message, ..Simulation::new(scenario) }
    }

    fn show(&self, scenario: &Scenario) -> Result<u8> {
        for (option, output) in [("--events", &self.events), ("--trace", &self.trace)] {
            output
                .iter()
                .try_for_each(|path| spare_input(option, path, self.scenario.as_deref()))?;
        }
        let events = self.events.as_deref().map(EventFile::create).transpose()?;
        let mut trace = self.trace.as_deref().map(create).transpose()?;
        let progress = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        let watch =
            |event: &Event| progress.set_message(format!("{} simulated", length(event.time)));
        let outcome = Simulation {
            watch: Some(&watch),
            seed: self.seed.unwrap_or(scenario.drill.seed),
            trace: trace.as_mut().map(|trace| trace as &mut dyn Write),
            ..self.simulation(scenario)
        }
        .run();
        drop(progress);
        if let Some(mut file) = events {
            outcome
                .events
                .iter()
                .try_for_each(|event| file.write(event))
                .context("cannot write the events")?;
        }
        trace.map_or(Ok(()), |mut file| file.flush()).context("cannot write the trace")?;
        let Counts { messages, head_messages, .. } = outcome.counts;
        print(&format!(
            "{outcome}{messages} messages; heartbeats aside, the head handled {head_messages}\n"
        ))?;
        Ok(judge(&outcome))
    }

    fn search(&self, first: u64, seeds: u64) -> Result<u8> {
        static SEED: AtomicU64 = AtomicU64::new(0);
        let explain_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            explain_panic(panic);
            eprintln!("stanchion: {}", replay(SEED.load(Ordering::Relaxed)));
        }));
        let began = Instant::now();
        for seed in (0..seeds).map(|offset| first.wrapping_add(offset)) {
            SEED.store(seed, Ordering::Relaxed);
            let text = random::scenario(seed);
            let outcome = self.simulation(&Scenario::parse(&text)?).run();
            if let Some(complaint) = outcome.complaints().first() {
                eprintln!("stanchion: seed {seed} fails: {complaint}\nstanchion: {}", replay(seed));
                let path = save_scenario(seed, &shrink::shrink(&text))?;
                eprintln!(
                    "stanchion: its smallest form is saved: stanchion sim {}",
                    path.display()
                );
                return Ok(exit::FAILED);
            }
        }
        let seconds = began.elapsed().as_secs_f64();
        print(&format!("{seeds} random scenarios kept every rule, in {seconds:.1} s\n"))?;
        Ok(0)
    }
}

fn replay(seed: u64) -> String {
    format!("replay it with: stanchion sim --random --seed {seed}")
}

fn create(path: &Path) -> Result<BufWriter<File>> {
    let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(BufWriter::new(file))
}

/// A reader that has seen enough does not change the verdict.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

fn judge(outcome: &Outcome) -> u8 {
    let complaints = outcome.complaints();
    for line in outcome.unused.iter().chain(&complaints) {
        eprintln!("stanchion: {line}");
    }
    if complaints.is_empty() { 0 } else { exit::FAILED }
}

/// Writes `text` to `seed-N.toml`, or to a numbered name if that file holds something else.
fn save_scenario(seed: u64, text: &str) -> Result<PathBuf> {
    let numbered = (2..).map(|index| format!("seed-{seed}-{index}.toml"));
    let mut paths = [format!("seed-{seed}.toml")].into_iter().chain(numbered).map(PathBuf::from);
    let is_usable = |path: &PathBuf| {
        !path.exists() || std::fs::read(path).is_ok_and(|old| old == text.as_bytes())
    };
    let path = paths.find(is_usable).expect("the names are endless");
    std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
