//! Chooses the spares, and then the interval.
//!
//! The best number of spares gets the most work from each host that is paid for. The best interval
//! is Daly's, unless another beats it by more than chance.

use std::collections::BTreeMap;

use indicatif::ProgressBar;

use super::simulated::Costs;
use super::{Depth, Forecast, Question, Setting, begin, model};

/// The numbers of spares that one round tries.
const TRIES: u32 = 8;
/// The intervals that are tried, in thirds of a doubling to either side.
const REACH: i32 = 7;
/// A gain of so many standard errors is no chance.
const SIGNIFICANT: f64 = 3.0;

pub struct Search<'a> {
    pub question: &'a Question,
    pub costs: &'a Costs,
    pub progress: &'a ProgressBar,
}

impl Search<'_> {
    /// Returns the best setting, and those that differ from it in their spares and in their interval.
    pub fn run(&self, daly: f64) -> (Forecast, Vec<Forecast>, Vec<Forecast>) {
        let question = self.question;
        let usual = question.interval.unwrap_or(round(daly).min(question.work));
        let mut by_spares = self.vary_spares(usual);
        let spares = question.spares.unwrap_or_else(|| self.best_spares(&by_spares));
        let factors = (-REACH..=REACH).map(|step| (f64::from(step) / 3.0).exp2());
        let nearby = |factor| if factor == 1.0 { usual } else { round(usual * factor) };
        let mut intervals: Vec<_> = factors.map(nearby).collect();
        intervals.retain(|interval| *interval <= question.work.max(usual));
        intervals.dedup();
        begin(self.progress, "comparing intervals", intervals.len() as u64);
        let by_interval: Vec<_> =
            intervals.iter().map(|&interval| self.forecast(Setting { spares, interval })).collect();
        let base = &by_spares[&spares];
        let better = by_interval.iter().filter(|o| question.interval.is_none() && beats(o, base));
        let chosen = better.max_by(|a, b| a.goodput.total_cmp(&b.goodput)).unwrap_or(base).clone();
        if chosen.setting.interval != usual {
            begin(self.progress, "comparing spares", by_spares.len() as u64);
            for (&spares, forecast) in &mut by_spares {
                *forecast = self.forecast(Setting { spares, ..chosen.setting });
            }
        }
        (chosen, by_spares.into_values().collect(), by_interval)
    }

    /// Each round looks closer around the best so far.
    fn vary_spares(&self, interval: f64) -> BTreeMap<u32, Forecast> {
        let (mut tried, mut range) = (BTreeMap::new(), 0..=self.question.most_spares());
        loop {
            let step = (range.end() - range.start()).div_ceil(TRIES).max(1);
            let ends = [*range.end()].into_iter().chain(self.question.spares);
            let round: Vec<_> = range.step_by(step as usize).chain(ends).collect();
            begin(self.progress, "comparing spares", round.len() as u64);
            for spares in round {
                tried.entry(spares).or_insert_with(|| self.forecast(Setting { spares, interval }));
            }
            if step == 1 {
                return tried;
            }
            let best = self.best_spares(&tried);
            range = best.saturating_sub(step)..=(best + step).min(self.question.most_spares());
        }
    }

    fn best_spares(&self, tried: &BTreeMap<u32, Forecast>) -> u32 {
        let worth = |spares: &u32| tried[spares].goodput / f64::from(self.question.hosts + spares);
        tried.keys().rev().copied().max_by(|a, b| worth(a).total_cmp(&worth(b))).unwrap_or(0)
    }

    fn forecast(&self, setting: Setting) -> Forecast {
        let Self { question, costs, progress } = self;
        let seeds = question.seeds.filter(|_| question.simulates == Depth::Samples);
        let seeds = seeds.unwrap_or_else(|| question.usual_seeds());
        let runs = question.for_seeds(seeds, |seed| model::run(question, costs, setting, seed));
        progress.inc(1);
        Forecast::new(setting, &runs)
    }
}

fn beats(one: &Forecast, other: &Forecast) -> bool {
    let gains: Vec<_> = one.by_seed.iter().zip(&other.by_seed).map(|(a, b)| a - b).collect();
    let runs = gains.len() as f64;
    let mean = gains.iter().sum::<f64>() / runs;
    let variance = gains.iter().map(|gain| (gain - mean).powi(2)).sum::<f64>() / (runs - 1.0);
    one.goodput > other.goodput && mean > SIGNIFICANT * (variance / runs).sqrt()
}

/// To a figure that a person would type.
fn round(seconds: f64) -> f64 {
    let unit = [600.0, 60.0, 10.0, 1.0, 0.1].into_iter().find(|unit| seconds >= unit * 15.0);
    let unit = unit.unwrap_or(0.01);
    ((seconds / unit).round().max(1.0) * unit * 100.0).round() / 100.0
}
