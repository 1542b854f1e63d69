//! A whole cluster in one process: the production Head, Daemon and Rank logic in virtual time.
//!
//! The models here carry effects out and make no recovery decision. `rules` watches from outside.
//!
//! ```
//! use stanchion::{scenario::Scenario, sim::Simulation};
//!
//! let scenario = Scenario::parse(r#"
//!     cluster = { hosts = 3, slots = 2 }
//!     job = { spares = 1, on-failure = "restart" }
//!     fault = [{ at = "10m", crash-host = "h2" }]
//! "#)?;
//! let outcome = Simulation::new(&scenario).run();
//! assert_eq!(outcome.exit, Some(0));
//! # anyhow::Ok(())
//! ```

mod agenda;
mod clock;
mod daemons;
mod doze;
mod driver;
mod faults;
mod head;
mod hosts;
mod lull;
mod messages;
mod network;
mod process;
pub mod random;
mod restart_files;
mod rules;
mod sensors;
mod session;
pub mod shrink;
mod state_dir;
mod storage;
mod trace;
mod traceback;
mod vault;
mod workload;
mod world;

use std::fmt;
use std::io::Write;
use std::time::Duration;

use stanchion_protocol::{Event, FileSet, Found};

pub use self::driver::Driver;
use self::restart_files::SharedFiles;
pub use self::rules::{Rule, Violation};
use self::world::World;
use crate::scenario::{Scenario, Strike};

pub struct Simulation<'a> {
    pub scenario: &'a Scenario,
    pub seed: u64,
    pub driver: Driver,
    /// Also simulate the heartbeats of stretches in which nothing else happens.
    pub every_message: bool,
    /// Gets a line for each input and each effect of every state machine.
    pub trace: Option<&'a mut dyn Write>,
    /// Sees each event as it happens.
    pub watch: Option<&'a dyn Fn(&Event)>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub events: Vec<Event>,
    /// Each fault that struck, with its time and the number of events before it.
    pub strikes: Vec<(Duration, usize, Strike)>,
    /// The launcher's status, if it ended.
    pub exit: Option<u8>,
    /// The run stops at the first.
    pub violation: Option<Violation>,
    /// Of `[expect]`.
    pub misses: Vec<String>,
    /// Of faults that never struck.
    pub unused: Vec<String>,
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Of all the state machines.
    pub steps: u64,
    pub messages: u64,
    /// Those that the head received or sent, apart from heartbeats and their echoes.
    pub head_messages: u64,
}

impl<'a> Simulation<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let (seed, driver) = (scenario.drill.seed, Driver::Direct);
        Self { scenario, seed, driver, every_message: false, trace: None, watch: None }
    }

    pub fn run(self) -> Outcome {
        let Self { scenario, seed, driver, every_message, mut trace, watch } = self;
        let first_trace = trace.as_mut().map(|trace| trace as &mut dyn Write);
        let first_job =
            Simulation { scenario, seed, driver, every_message, trace: first_trace, watch };
        let (mut outcome, files) = World::new(first_job, SharedFiles::default()).run();
        let is_unfinished = outcome.exit != Some(0) && outcome.violation.is_none();
        if scenario.is_resumed && is_unfinished && files.can_be_resumed() {
            let (scenario, seed) = (&build_resumed_scenario(scenario, &files), !seed);
            let trace = trace.as_mut().map(|trace| trace as &mut dyn Write);
            let second_job = Simulation { scenario, seed, driver, every_message, trace, watch };
            let (resumed, _) = World::new(second_job, files).run();
            let start_time = outcome.events.last().map_or(0.0, |event| event.time);
            let shift_event = |event: Event| Event { time: event.time + start_time, ..event };
            outcome.events.extend(resumed.events.into_iter().map(shift_event));
            (outcome.exit, outcome.violation) = (resumed.exit, resumed.violation);
        }
        outcome.misses = scenario.drill.expect.misses(&outcome.events, outcome.exit);
        outcome
    }
}

/// Returns the job that `--resume` starts after the one of `scenario` has left `files`.
fn build_resumed_scenario(scenario: &Scenario, files: &SharedFiles) -> Scenario {
    let build_found = |(id, set): &(_, std::sync::Arc<FileSet>)| Found::Whole {
        id: *id,
        age: Duration::ZERO,
        files: Some(FileSet::clone(set)),
    };
    let mut resumed = scenario.clone();
    resumed.job.checkpoints.found = files.recorded_sets.iter().map(build_found).collect();
    resumed.job.time_limit = None;
    resumed.drill.faults.clear();
    resumed
}

impl Outcome {
    /// The broken rule, or else the missed expectations. Empty if all went as it should.
    pub fn complaints(&self) -> Vec<String> {
        self.violation.as_ref().map_or_else(|| self.misses.clone(), |v| vec![v.to_string()])
    }
}

/// The timeline: each fault and event on a line of its own.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |time: Duration, kind: &str, text: &str| {
            let (seconds, millis) = (time.as_secs(), time.subsec_millis());
            let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
            let lead = format!("{hours:4}:{minutes:02}:{seconds:02}.{millis:03}  {kind:15} ");
            let indent = format!("\n{:1$}", "", lead.len());
            writeln!(f, "{lead}{}", text.replace('\n', &indent))
        };
        let mut strikes = self.strikes.iter().peekable();
        for index in 0..=self.events.len() {
            while let Some((time, _, strike)) = strikes.next_if(|(_, before, _)| *before == index) {
                line(*time, ">>>", &strike.to_string())?;
            }
            if let Some(event) = self.events.get(index) {
                let time = Duration::from_micros((event.time * 1e6).round() as u64);
                line(time, &event.event.to_string(), &event.message)?;
            }
        }
        Ok(())
    }
}
