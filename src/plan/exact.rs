//! One run of a job in which every recovery takes place on the real state machines.
//!
//! While all hosts are up and the ranks compute, one simulated job is as good as another. So the
//! faults are cut into legs at such moments, and the legs are simulated side by side.

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::fleet::{Change, Fleet};
use super::outages::Outage;
use super::simulated::{self, Costs, Watch};
use super::work::Work;
use super::{Question, Run, Setting};
use crate::report::{Stretch, Use};

/// Enough that a leg's own launch hardly counts.
const FAULTS_A_LEG: usize = 20;

pub struct Exact<'a> {
    pub question: &'a Question,
    pub costs: &'a Costs,
    pub setting: Setting,
    pub watch: Watch<'a>,
}

impl Exact<'_> {
    /// It meets the faults that the model meets under this seed, and so ends near `foreseen`.
    pub fn run(&self, seed: u64, foreseen: f64) -> Result<Run> {
        let setback = (self.setting.interval + self.costs.launch).min(foreseen);
        let repair = self.question.repair;
        for limit in
            [foreseen * 1.005 + setback, foreseen * 1.2 + setback * 4.0, (foreseen + repair) * 3.0]
        {
            let run = self.run_until(seed, limit)?;
            if run.has_finished {
                return Ok(run);
            }
        }
        bail!("the job of seed {seed} outlasted its faults")
    }

    fn run_until(&self, seed: u64, limit: f64) -> Result<Run> {
        let Self { question, costs, setting, watch } = *self;
        let simulate =
            |leg: &Vec<Outage>| simulated::recover(question, costs, setting, leg, seed, watch);
        let legs = self.legs(seed, limit);
        let setbacks = legs.par_iter().with_max_len(1).map(simulate).collect::<Result<Vec<_>>>()?;
        let mut stops = setbacks.iter().flat_map(|leg| &leg.stops).peekable();
        let mut work = Work::new(question.work, setting.interval, costs.pause);
        work.spend(Use::Starting, stops.peek().map_or(limit, |stop| stop.from).min(costs.launch));
        for &Stretch { from, to, used } in stops {
            if work.end(0.0) <= from {
                break;
            }
            work.compute_until(from);
            work.spend(used, to);
        }
        let end = work.end(0.0);
        let failures = setbacks.iter().flat_map(|leg| &leg.failures).filter(|time| **time < end);
        Ok(work.finish(limit, failures.count() as u32))
    }

    /// In each, the hosts are numbered as in a new job: the spares come last.
    fn legs(&self, seed: u64, limit: f64) -> Vec<Vec<Outage>> {
        let settling = self.question.host_timeout * 2.0 + self.costs.launch * 2.0;
        let mut fleet = Fleet::new(self.question, self.setting.spares, seed, limit);
        let (mut legs, mut leg, mut calm_from) = (Vec::new(), Vec::new(), 0.0_f64);
        let mut hosts = fleet.hosts_up();
        while let Some(change) = fleet.next() {
            if let Change::Down { outage, .. } = change {
                let host = hosts.iter().position(|host| *host == outage.host).expect("all were up");
                leg.push(Outage { host: host as u32, ..outage });
                calm_from = calm_from.max(outage.until + settling);
            } else if leg.len() >= FAULTS_A_LEG && calm_from < fleet.next_time() {
                legs.push(std::mem::take(&mut leg));
                hosts = fleet.hosts_up();
            }
        }
        legs.extend(Some(leg).filter(|leg| !leg.is_empty()));
        legs
    }
}
