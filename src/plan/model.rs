//! One run of a job, from fault to fault. Each recovery costs what one of those in [`Costs`] did on
//! the real state machines.

use super::fleet::{Change, Fleet};
use super::simulated::{Costs, Recovery};
use super::work::Work;
use super::{Question, Run, Setting};
use crate::report::Use;

struct Job<'a> {
    costs: &'a Costs,
    work: Work,
    /// Of the latest recovery: when its fault is detected, and when the ranks compute again.
    detected: f64,
    ready: f64,
    recovery: Recovery,
    failures: u32,
}

pub fn run(question: &Question, costs: &Costs, setting: Setting, seed: u64) -> Run {
    let limit = question.patience();
    let mut fleet = Fleet::new(question, setting.spares, seed, limit);
    let mut job = Job {
        costs,
        work: Work::new(question.work, setting.interval, costs.pause),
        detected: 0.0,
        ready: costs.launch,
        recovery: costs.recoveries[0],
        failures: 0,
    };
    loop {
        let (time, is_waiting) = (fleet.next_time(), fleet.lacking > 0);
        if !is_waiting && job.work.end(job.ready) <= time || time >= limit {
            job.recover_until(time, is_waiting);
            return job.work.finish(time, job.failures);
        }
        match fleet.next() {
            Some(Change::Down { had_ranks: true, .. }) => {
                job.recover_until(time, is_waiting);
                job.fail(time);
            }
            Some(Change::Up { gets_ranks: true }) => {
                job.recover_until(time, is_waiting);
                job.ready = time.max(job.detected) + job.recovery.restarting;
            }
            _ => {}
        }
    }
}

impl Job<'_> {
    fn recover_until(&mut self, time: f64, is_waiting: bool) {
        self.work.spend(Use::Detecting, time.min(self.detected));
        match (is_waiting, self.failures) {
            (true, _) => self.work.spend(Use::Waiting, time),
            (false, 0) => self.work.spend(Use::Starting, time.min(self.ready)),
            (false, _) => self.work.spend(Use::Restarting, time.min(self.ready)),
        }
    }

    fn fail(&mut self, time: f64) {
        self.work.compute_until(time);
        self.recovery = self.costs.recoveries[self.failures as usize % self.costs.recoveries.len()];
        self.failures += 1;
        self.detected = time + self.recovery.detecting;
        self.ready = self.detected + self.recovery.restarting;
    }
}
