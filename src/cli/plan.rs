//! `stanchion plan`: how many spares to keep, and how often to checkpoint.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use stanchion_protocol::{MAX_HOSTS, MAX_RANKS};

use super::policy::rank_count;
use super::report::write_page;
use super::table;
use super::values::duration;
use crate::node::failover::THREAD_ERROR;
use crate::plan::{self, Faults, Forecast, Question};
use crate::report::Spent;
use crate::scenario::Trace;

const HOUR: Duration = Duration::from_secs(3600);
/// A large cluster fails often although each host lasts for decades.
const LONGEST_MTBF: Duration = Duration::from_secs(10_000 * 365 * 86_400);

#[derive(Args)]
pub struct PlanArgs {
    /// Hosts that run ranks, without the spares
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..i64::from(MAX_HOSTS)))]
    hosts: u32,
    /// Ranks on each host
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = rank_count())]
    per_host: u32,
    /// The mean time between the faults of one host
    #[arg(long, value_name = "TIME", value_parser = mtbf, required_unless_present = "trace")]
    host_mtbf: Option<Duration>,
    /// Replay recorded faults in place of a rate: a CSV of time,host,repair or InfiniteHBD's JSON
    #[arg(long, value_name = "FILE", conflicts_with = "host_mtbf")]
    trace: Option<PathBuf>,
    /// The size of the cluster where the trace was recorded [default: --hosts, or all that it names]
    #[arg(long, value_name = "N", conflicts_with = "host_mtbf",
          value_parser = value_parser!(u32).range(1..=MAX_HOSTS.into()))]
    trace_hosts: Option<u32>,
    /// Until a failed host is added again, where a trace does not say
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    repair: Duration,
    /// What the job takes with no fault and no checkpoint
    #[arg(long, value_name = "TIME", value_parser = positive)]
    work: Duration,
    /// How long a checkpoint holds the ranks up
    #[arg(long, value_name = "TIME", value_parser = duration)]
    checkpoint_cost: Duration,
    /// How long the program takes to start and to load its state
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = duration)]
    restart_cost: Duration,
    /// Silence until a host is lost
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    host_timeout: Duration,
    /// Take this many spares as given
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..i64::from(MAX_HOSTS)))]
    spares: Option<u32>,
    /// Take this interval as given
    #[arg(long, value_name = "TIME", value_parser = positive)]
    checkpoint_every: Option<Duration>,
    /// Simulate every recovery of the chosen setting
    #[arg(long)]
    exact: bool,
    /// With --exact, also simulate the checkpoints between the faults, which is slow
    #[arg(long, requires = "exact")]
    every_checkpoint: bool,
    /// Runs of each setting [default: enough for 100,000 faults; one exact run]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    seeds: Option<u32>,
    /// The first seed
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Also write a page with goodput against the interval and the spares
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn positive(text: &str) -> Result<Duration, String> {
    let is_enough = |duration: &Duration| duration.as_millis() >= 10;
    Some(duration(text)?).filter(is_enough).ok_or_else(|| "it must be at least 10ms".into())
}

fn mtbf(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(mtbf) if mtbf > LONGEST_MTBF => Err("it is at most 10000y".into()),
        Ok(mtbf) if mtbf > HOUR => Ok(mtbf),
        _ => positive(text),
    }
}

impl PlanArgs {
    pub fn question(&self) -> Result<Question> {
        let ranks = u64::from(self.hosts) * u64::from(self.per_host);
        ensure!(ranks <= MAX_RANKS.into(), "a job has at most {MAX_RANKS} ranks, not {ranks}");
        let hosts = self.hosts + self.spares.unwrap_or(0);
        ensure!(hosts <= MAX_HOSTS, "a job has at most {MAX_HOSTS} hosts, not {hosts}");
        ensure!(
            (Duration::from_millis(200)..=HOUR).contains(&self.host_timeout),
            "--host-timeout must be between 200ms and 1h"
        );
        ensure!(self.checkpoint_cost <= HOUR * 24, "--checkpoint-cost must be at most a day");
        Ok(Question {
            hosts: self.hosts,
            per_host: self.per_host,
            faults: self.faults()?,
            repair: self.repair.as_secs_f64(),
            work: self.work.as_secs_f64(),
            checkpoint_cost: self.checkpoint_cost.as_secs_f64(),
            restart_cost: self.restart_cost.as_secs_f64(),
            host_timeout: self.host_timeout.as_secs_f64(),
            spares: self.spares,
            interval: self.checkpoint_every.map(|interval| interval.as_secs_f64()),
            first_seed: self.seed,
            seeds: self.seeds,
            simulates: match (self.exact, self.every_checkpoint) {
                (false, _) => plan::Depth::Samples,
                (true, false) => plan::Depth::EveryRecovery,
                (true, true) => plan::Depth::EveryCheckpoint,
            },
        })
    }

    fn faults(&self) -> Result<Faults> {
        let Some(path) = &self.trace else {
            return Ok(Faults::Rate(self.host_mtbf.context("give --host-mtbf")?.as_secs_f64()));
        };
        let trace = Trace::read(path)?;
        let size = self.trace_hosts.unwrap_or(self.hosts.max(trace.hosts));
        ensure!(size >= trace.hosts, "--trace-hosts is {size}, but it names {} hosts", trace.hosts);
        Ok(Faults::Recorded(trace, size))
    }

    pub fn run(&self, question: &Question) -> Result<()> {
        let style = ProgressStyle::with_template("{msg:22} {wide_bar} {percent:>3}% {elapsed}")?;
        let progress = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
        // Left to itself, rayon panics when it cannot start its threads.
        rayon::ThreadPoolBuilder::new().build_global().context(THREAD_ERROR)?;
        progress.enable_steady_tick(Duration::from_millis(500));
        let plan = question.answer(&progress)?;
        drop(progress);
        if let Some(path) = &self.html {
            write_page(path, &plan::page(&plan), self.trace.as_deref())?;
        }
        if self.json {
            return Ok(table::print_json(&plan)?);
        }
        writeln!(io::stdout(), "{}\n\n  stanchion run {}\n", plan.summary(), plan.options)?;
        table::print(Spent::HEADING, plan.chosen.seconds.rows())?;
        for forecasts in [&plan.by_spares, &plan.by_interval] {
            table::blank_line()?;
            table::print(Forecast::HEADING, forecasts.iter().map(Forecast::row))?;
        }
        Ok(())
    }
}
