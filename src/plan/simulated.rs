//! The job in the simulator, at its full size: single recoveries to learn what they cost, series of
//! them, and whole runs with every checkpoint.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use stanchion_protocol::{Event, EventKind, Every};

use super::outages::Outage;
use super::{Question, Run, Setting};
use crate::report::{Report, Stretch, Use};
use crate::scenario::{Fault, Scenario};
use crate::sim::{Outcome, Simulation};

pub type Watch<'a> = &'a (dyn Fn(&Event) + Sync);

/// In seconds.
#[derive(Serialize)]
pub struct Costs {
    pub launch: f64,
    pub pause: f64,
    pub recoveries: Vec<Recovery>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Recovery {
    pub detecting: f64,
    /// From then until all ranks compute, with a spare at hand.
    pub restarting: f64,
}

/// What a series of faults does to a job.
pub struct Setbacks {
    /// In which its ranks cannot compute.
    pub stops: Vec<Stretch>,
    /// The times of the faults that struck ranks.
    pub failures: Vec<f64>,
}

fn scenario(question: &Question, setting: Setting, work: f64, faults: &str) -> Result<Scenario> {
    let Question { hosts, per_host, checkpoint_cost, restart_cost, host_timeout, .. } = *question;
    let nanos = |seconds: f64| format!("'{:.0}ns'", seconds * 1e9);
    let [work, every, pause, start_up, host_timeout, timeout, iteration] = [
        work,
        setting.interval,
        checkpoint_cost,
        restart_cost,
        host_timeout,
        question.checkpoint_timeout(),
        (setting.interval / 1e4).max(1e-3),
    ]
    .map(nanos);
    Scenario::parse(&format!(
        "{faults}
        [cluster]
        hosts = {all}
        slots = {per_host}
        [job]
        per-host = {per_host}
        spares = {spares}
        on-failure = 'restart'
        wait-for-hosts = '3650d'
        host-timeout = {host_timeout}
        checkpoint-dir = 'checkpoints'
        checkpoint-every = {every}
        checkpoint-timeout = {timeout}
        [workload]
        work = {work}
        iteration = {iteration}
        start-up = {start_up}
        checkpoint-pause = {pause}
        checkpoint-size = '1kB'",
        all = hosts + setting.spares,
        spares = setting.spares,
    ))
}

fn simulate(scenario: &Scenario, seed: u64, watch: Watch) -> Result<Outcome> {
    let outcome = Simulation { seed, watch: Some(watch), ..Simulation::new(scenario) }.run();
    let last_words = outcome.events.last().map(|event| event.message.clone());
    let complaint = outcome.complaints().pop().or(last_words).unwrap_or_default();
    ensure!(outcome.exit == Some(0), "the simulated job of seed {seed} failed: {complaint}");
    Ok(outcome)
}

/// Launches the job, takes a checkpoint, cuts a host's power, and lets the job recover.
pub fn sample(question: &Question, seed: u64, watch: Watch) -> Result<Costs> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let fault = format!(
        "fault = [{{ on = 'checkpoint-durable', after = '{:.0}us', crash-host = 'h{}' }}]",
        (1.0 + rng.f64()) * question.host_timeout * 1e6,
        rng.u32(1..=question.hosts),
    );
    let interval = question.host_timeout * 60.0;
    let scenario = scenario(question, Setting { spares: 1, interval }, interval * 1.5, &fault)?;
    let outcome = simulate(&scenario, seed, watch)?;
    let costs = || {
        let of_kind = |kind| outcome.events.iter().filter(move |event| event.event == kind);
        let (struck, lost) =
            (outcome.strikes.first()?.0, of_kind(EventKind::HostLost).next()?.time);
        let mut ready = of_kind(EventKind::RanksReady).map(|event| event.time);
        let (launch, restarting) = (ready.next()?, ready.next()? - lost);
        let pause = of_kind(EventKind::CheckpointCommitted).next()?.pause?;
        let recovery = Recovery { detecting: lost - struck.as_secs_f64(), restarting };
        Some(Costs { launch, pause, recoveries: vec![recovery] })
    };
    costs().context("the simulated job did not recover as it should")
}

/// It meets the faults that the model meets under this seed, up to `horizon`.
pub fn run(
    question: &Question,
    setting: Setting,
    (seed, horizon): (u64, f64),
    watch: Watch,
) -> Result<Run> {
    let mut scenario = scenario(question, setting, question.work, "")?;
    let mut outages = question.outages(seed);
    inflict(&mut scenario, std::iter::from_fn(|| outages.next_before(horizon)));
    let report = Report::new(&simulate(&scenario, seed, watch)?.events, None)?;
    ensure!(report.wall_seconds <= horizon, "the job of seed {seed} outlasted its faults");
    Ok(Run {
        spent: report.seconds,
        failures: failures(&report).count() as u32,
        has_finished: true,
    })
}

/// The job takes one checkpoint, and goes back to it after each of the `outages`.
pub fn recover(
    question: &Question,
    costs: &Costs,
    setting: Setting,
    outages: &[Outage],
    seed: u64,
    watch: Watch,
) -> Result<Setbacks> {
    let lead = (costs.launch + costs.pause) * 2.0 + 60.0;
    let shift = outages[0].from - lead;
    let length = outages.iter().map(|outage| outage.until - shift).fold(0.0, f64::max);
    let checkpoint = "fault = [{ on = 'ranks-ready', checkpoint = true }]";
    let mut scenario = scenario(question, setting, length + lead, checkpoint)?;
    scenario.job.checkpoints.every = Every::Never;
    let earlier = |o: &Outage| Outage { from: o.from - shift, until: o.until - shift, ..*o };
    inflict(&mut scenario, outages.iter().map(earlier));
    let report = Report::new(&simulate(&scenario, seed, watch)?.events, None)?;
    let stops = report
        .stretches
        .iter()
        .filter(|stretch| matches!(stretch.used, Use::Detecting | Use::Waiting | Use::Restarting));
    let later = |stop: &Stretch| Stretch { from: stop.from + shift, to: stop.to + shift, ..*stop };
    let failures = failures(&report).map(|time| time + shift).collect();
    Ok(Setbacks { stops: stops.map(later).collect(), failures })
}

fn inflict(scenario: &mut Scenario, outages: impl Iterator<Item = Outage>) {
    for Outage { host, from, until } in outages {
        if let Some(host) = scenario.job.hosts.get(host as usize) {
            scenario.drill.faults.extend(Fault::outage(&host.name, from, Some(until - from)));
        }
    }
}

fn failures(report: &Report) -> impl Iterator<Item = f64> {
    report.failures.iter().filter(|failure| failure.ranks.is_some()).map(|failure| failure.time)
}
