//! A job's healthy stretches, which are arithmetic, and its account of all time.

use super::Run;
use crate::report::{Spent, Use};

pub struct Work {
    interval: f64,
    pause: f64,
    /// What no checkpoint holds yet.
    left: f64,
    /// The time that has been accounted for.
    now: f64,
    spent: Spent,
}

impl Work {
    pub fn new(all: f64, interval: f64, pause: f64) -> Self {
        Self { interval, pause, left: all, now: 0.0, spent: Spent::default() }
    }

    /// If the ranks can compute from `ready` on, and nothing more fails.
    pub fn end(&self, ready: f64) -> f64 {
        let checkpoints = ((self.left / self.interval).ceil() - 1.0).max(0.0);
        ready.max(self.now) + self.left + checkpoints * self.pause
    }

    pub fn spend(&mut self, used: Use, until: f64) {
        self.spent[used] += (until - self.now).max(0.0);
        self.now = self.now.max(until);
    }

    /// What follows the last whole checkpoint is lost.
    pub fn compute_until(&mut self, time: f64) {
        let checkpoints = ((time - self.now) / (self.interval + self.pause)).floor().max(0.0);
        self.left -= checkpoints * self.interval;
        self.spend(Use::Computing, self.now + checkpoints * self.interval);
        self.spend(Use::Checkpointing, self.now + checkpoints * self.pause);
        self.spend(Use::Redoing, time);
    }

    /// Does the rest of the work, or as much of it as fits before `limit`.
    pub fn finish(mut self, limit: f64, failures: u32) -> Run {
        let end = self.end(self.now);
        if end <= limit {
            self.spend(Use::Computing, self.now + self.left);
            self.spend(Use::Checkpointing, end);
        } else {
            self.compute_until(limit);
        }
        Run { spent: self.spent, failures, has_finished: end <= limit }
    }
}
