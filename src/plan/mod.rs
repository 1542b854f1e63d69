//! How many spares a long job should keep, and how often it should checkpoint.
//!
//! A few recoveries run on the real state machines (`simulated`). With their costs, `model` plays
//! whole jobs under many seeds, and `search` compares settings. `exact` checks the chosen one with
//! every recovery. All times are in seconds.

mod exact;
mod fleet;
mod model;
mod outages;
mod page;
mod search;
mod simulated;
mod work;

use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::Serialize;
use stanchion_actors::head::{count, daly};
use stanchion_protocol::{Event, EventKind, MAX_HOSTS};
use strum::VariantArray;

use self::exact::Exact;
pub use self::outages::Faults;
use self::outages::{Outages, Repair};
pub use self::page::page;
use self::search::Search;
use self::simulated::Costs;
use crate::report::{Spent, Use, length, percent};

/// The faults that the runs of one setting meet together, which sets how precise its goodput is.
const FAULTS_A_SETTING: f64 = 100_000.0;
/// The ranks of all sampled recoveries together.
const SAMPLED_RANKS: u32 = 65_536;

pub struct Question {
    /// Those that run ranks.
    pub hosts: u32,
    pub per_host: u32,
    pub faults: Faults,
    pub repair: f64,
    pub work: f64,
    pub checkpoint_cost: f64,
    pub restart_cost: f64,
    pub host_timeout: f64,
    /// What the user has decided already.
    pub spares: Option<u32>,
    pub interval: Option<f64>,
    pub first_seed: u64,
    pub seeds: Option<u32>,
    pub simulates: Depth,
}

/// How much of the chosen setting's runs takes place on the real state machines.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Samples,
    EveryRecovery,
    EveryCheckpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Setting {
    pub spares: u32,
    #[serde(rename = "checkpoint_every_seconds")]
    pub interval: f64,
}

struct Run {
    spent: Spent,
    failures: u32,
    has_finished: bool,
}

/// What comes of a setting, on average.
#[derive(Clone, Serialize)]
pub struct Forecast {
    #[serde(flatten)]
    pub setting: Setting,
    /// Useful time over wall time.
    pub goodput: f64,
    pub spread: Spread,
    pub wall_seconds: f64,
    pub failures: f64,
    pub seconds: Spent,
    pub runs: usize,
    /// Runs that were cut short. Their goodput is that until then.
    pub unfinished: usize,
    #[serde(skip)]
    by_seed: Vec<f64>,
}

/// Of the goodput of single runs.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub p5: f64,
    pub median: f64,
    pub p95: f64,
}

#[derive(Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub chosen: Forecast,
    pub exact: bool,
    /// The options of `run` that it calls for.
    pub options: String,
    pub daly: Daly,
    pub sampled: Costs,
    pub by_spares: Vec<Forecast>,
    pub by_interval: Vec<Forecast>,
}

/// Daly's model, in which faults are independent and a spare is always at hand.
#[derive(Serialize)]
pub struct Daly {
    pub checkpoint_every_seconds: f64,
    pub goodput: f64,
}

impl Question {
    pub fn answer(&self, progress: &ProgressBar) -> Result<Plan> {
        let sampled = self.sample(progress)?;
        let daly = self.daly(&sampled);
        let search = Search { question: self, costs: &sampled, progress };
        let (mut chosen, by_spares, by_interval) = search.run(daly.checkpoint_every_seconds);
        ensure!(
            chosen.goodput > 0.0,
            "the job gets nowhere: it fails every {}, before it has restarted and taken a checkpoint",
            length(self.job_mtbf())
        );
        let exact = self.simulates != Depth::Samples;
        if exact {
            chosen = self.simulate(chosen.setting, &sampled, progress)?;
        }
        let options = self.options(chosen.setting);
        Ok(Plan { chosen, exact, options, daly, sampled, by_spares, by_interval })
    }

    fn sample(&self, progress: &ProgressBar) -> Result<Costs> {
        let samples = (SAMPLED_RANKS / (self.hosts * self.per_host)).clamp(1, 8);
        begin(progress, "simulating recoveries", u64::from(samples) * 4);
        let watch = |event: &Event| {
            use EventKind::{CheckpointDurable, JobEnded, RanksReady};
            progress.inc(matches!(event.event, RanksReady | CheckpointDurable | JobEnded).into());
        };
        let all = self.for_seeds(samples, |seed| simulated::sample(self, seed, &watch));
        let all = all.into_iter().collect::<Result<Vec<_>>>()?;
        let recoveries = all.iter().flat_map(|costs| costs.recoveries.clone()).collect();
        Ok(Costs { recoveries, ..all[0] })
    }

    fn simulate(
        &self,
        setting: Setting,
        costs: &Costs,
        progress: &ProgressBar,
    ) -> Result<Forecast> {
        let seeds = self.seeds.unwrap_or(1);
        let foreseen = self.for_seeds(seeds, |seed| model::run(self, costs, setting, seed));
        ensure!(foreseen.iter().all(|run| run.has_finished), "the job takes too long for --exact");
        let is_whole = self.simulates == Depth::EveryCheckpoint;
        let (step, steps) = match is_whole {
            true => {
                (EventKind::CheckpointCommitted, f64::from(seeds) * self.work / setting.interval)
            }
            false => {
                (EventKind::HostLost, foreseen.iter().map(|run| f64::from(run.failures)).sum())
            }
        };
        begin(progress, "simulating whole runs", steps as u64);
        let watch = &|event: &Event| progress.inc((event.event == step).into());
        let runs = self.for_seeds(seeds, |seed| {
            let end = foreseen[seed.wrapping_sub(self.first_seed) as usize].spent.total();
            match is_whole {
                true => simulated::run(self, setting, (seed, end * 3.0 + 60.0), watch),
                false => Exact { question: self, costs, setting, watch }.run(seed, end),
            }
        });
        Ok(Forecast::new(setting, &runs.into_iter().collect::<Result<Vec<_>>>()?))
    }

    fn job_mtbf(&self) -> f64 {
        self.faults.host_mtbf() / f64::from(self.hosts)
    }

    fn daly(&self, costs: &Costs) -> Daly {
        let (mtbf, pause) = (self.job_mtbf(), costs.pause);
        let [cost, mean] = [pause, mtbf].map(Duration::from_secs_f64);
        let interval = daly(cost, mean).as_secs_f64();
        let restart = costs.recoveries[0].detecting + costs.recoveries[0].restarting;
        let cycle = mtbf * (restart / mtbf).exp() * ((interval + pause) / mtbf).exp_m1();
        // Free checkpoints are taken all the time, so only restarts cost anything.
        let goodput = if interval > 0.0 { interval / cycle } else { (-restart / mtbf).exp() };
        Daly { checkpoint_every_seconds: interval, goodput }
    }

    /// A run that has not ended by then is cut short.
    fn patience(&self) -> f64 {
        let longest = (self.work + self.restart_cost) * 50.0 + self.repair * 100.0 + 3600.0;
        longest.min(self.job_mtbf() * FAULTS_A_SETTING)
    }

    fn usual_seeds(&self) -> u32 {
        let effort = self.work / self.job_mtbf() + f64::from(self.hosts) / 100.0;
        ((FAULTS_A_SETTING / effort) as u32).clamp(8, 2000)
    }

    fn repair(&self) -> Repair {
        Repair { usual: self.repair, least: self.host_timeout * 2.0 }
    }

    /// More than the job could use.
    fn most_spares(&self) -> u32 {
        let (repair, burst) = match &self.faults {
            Faults::Rate(_) => (self.repair, 0),
            Faults::Recorded(trace, size) => {
                let repairs = trace.faults.iter().map(|fault| fault.repair.unwrap_or(self.repair));
                let burst = trace.hosts * self.hosts.div_ceil(*size);
                (repairs.sum::<f64>() / trace.faults.len() as f64, burst.min(self.hosts))
            }
        };
        let down = repair.min(self.work * 50.0).max(self.repair().least) / self.job_mtbf();
        let enough = ((down + 6.0 * down.sqrt() + 3.0) as u32).max(burst).min(self.hosts * 4 + 4);
        enough.min(MAX_HOSTS - self.hosts).max(self.spares.unwrap_or(0))
    }

    /// The same for every setting, so that they differ by less than chance.
    fn outages(&self, seed: u64) -> Outages<'_> {
        self.faults.outages(self.hosts + self.most_spares(), self.repair(), seed)
    }

    fn checkpoint_timeout(&self) -> f64 {
        (self.checkpoint_cost * 2.0).max(60.0)
    }

    fn options(&self, Setting { spares, interval }: Setting) -> String {
        let word = |seconds: f64| {
            let duration = Duration::from_millis((seconds * 1e3).round() as u64);
            humantime::format_duration(duration).to_string().replace(' ', "")
        };
        let mut options = format!(
            "--on-failure restart --spares {spares} --checkpoint-every {} --wait-for-hosts 30d",
            word(interval)
        );
        if self.checkpoint_timeout() > 60.0 {
            options += &format!(" --checkpoint-timeout {}", word(self.checkpoint_timeout()));
        }
        options
            + &format!(" --checkpoint-dir checkpoints --host-timeout {}", word(self.host_timeout))
    }

    /// On all cores. The results are in the order of the seeds.
    fn for_seeds<T: Send>(&self, seeds: u32, run: impl Fn(u64) -> T + Sync) -> Vec<T> {
        (0..seeds).into_par_iter().map(|at| run(self.first_seed.wrapping_add(at.into()))).collect()
    }
}

fn begin(progress: &ProgressBar, stage: &'static str, steps: u64) {
    progress.set_message(stage);
    progress.set_length(steps);
    progress.reset();
}

impl Forecast {
    fn new(setting: Setting, runs: &[Run]) -> Self {
        let mean = |of: &dyn Fn(&Run) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        let mut seconds = Spent::default();
        Use::VARIANTS.iter().for_each(|&used| seconds[used] = mean(&|run| run.spent[used]));
        let by_seed: Vec<_> = runs.iter().map(|run| run.spent.share(Use::Computing)).collect();
        let mut sorted = by_seed.clone();
        sorted.sort_by(f64::total_cmp);
        let [p5, median, p95] = [5, 50, 95].map(|percent| sorted[sorted.len() * percent / 100]);
        Self {
            setting,
            goodput: seconds.share(Use::Computing),
            spread: Spread { p5, median, p95 },
            wall_seconds: seconds.total(),
            failures: mean(&|run| run.failures.into()),
            seconds,
            runs: runs.len(),
            unfinished: runs.iter().filter(|run| !run.has_finished).count(),
            by_seed,
        }
    }

    pub const HEADING: [&str; 6] = ["SPARES", "INTERVAL", "GOODPUT", "P5", "P95", "WAITING"];

    pub fn row(&self) -> [String; 6] {
        let [goodput, low, high] = [self.goodput, self.spread.p5, self.spread.p95].map(percent);
        let [interval, waiting] = [self.setting.interval, self.seconds[Use::Waiting]].map(length);
        [self.setting.spares.to_string(), interval, goodput, low, high, waiting]
    }
}

impl Plan {
    pub fn summary(&self) -> String {
        let Forecast { setting, goodput, spread, runs, unfinished, .. } = self.chosen;
        let [goodput, low, high, ideal] =
            [goodput, spread.p5, spread.p95, self.daly.goodput].map(percent);
        let [interval, wall, ideal_interval] =
            [setting.interval, self.chosen.wall_seconds, self.daly.checkpoint_every_seconds]
                .map(length);
        let range =
            if runs > 1 { format!(", and {low} to {high} in nine of ten") } else { "".into() };
        let runs = count(runs as u32, if self.exact { "exact run" } else { "run" });
        let outcome = match unfinished {
            0 => format!("The job takes {wall}, with {:.1} failures.", self.chosen.failures),
            _ => format!("{unfinished} of them took so long that they were cut short."),
        };
        format!(
            "Keep {}, and checkpoint every {interval}.\n\
             Goodput is {goodput} over {runs}{range}. {outcome}\n\
             Daly's model, where a spare is always at hand, gives {ideal} at {ideal_interval}.",
            count(setting.spares, "spare")
        )
    }
}
