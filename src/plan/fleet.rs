//! Which hosts run ranks and which are spares, as they fail and come back.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::Question;
use super::outages::{Outage, Outages};

pub struct Fleet<'a> {
    outages: Outages<'a>,
    limit: f64,
    next_outage: Option<Outage>,
    /// The bits of positive times sort as the times do.
    repairs: BinaryHeap<Reverse<(u64, u32)>>,
    is_working: Vec<bool>,
    idle: VecDeque<u32>,
    /// How many hosts the job lacks.
    pub lacking: u32,
}

pub enum Change {
    Down { outage: Outage, had_ranks: bool },
    Up { gets_ranks: bool },
}

impl<'a> Fleet<'a> {
    /// No host fails after `limit`.
    pub fn new(question: &'a Question, spares: u32, seed: u64, limit: f64) -> Self {
        let hosts = question.hosts + spares;
        let mut fleet = Self {
            outages: question.outages(seed),
            limit,
            next_outage: None,
            repairs: BinaryHeap::new(),
            is_working: (0..hosts).map(|host| host < question.hosts).collect(),
            idle: (question.hosts..hosts).collect(),
            lacking: 0,
        };
        fleet.next_outage = fleet.draw();
        fleet
    }

    fn draw(&mut self) -> Option<Outage> {
        std::iter::from_fn(|| self.outages.next_before(self.limit))
            .find(|outage| (outage.host as usize) < self.is_working.len())
    }

    fn next_repair(&self) -> f64 {
        self.repairs.peek().map_or(f64::INFINITY, |Reverse((time, _))| f64::from_bits(*time))
    }

    /// When the next host fails or comes back, or else the limit.
    pub fn next_time(&self) -> f64 {
        self.next_outage.map_or(self.limit, |outage| outage.from).min(self.next_repair())
    }

    /// Those that run ranks, and then the spares in the order of their use.
    pub fn hosts_up(&self) -> Vec<u32> {
        let working = (0..).zip(&self.is_working).filter(|(_, is_working)| **is_working);
        working.map(|(host, _)| host).chain(self.idle.iter().copied()).collect()
    }

    fn lose(&mut self, outage: Outage) -> Change {
        self.repairs.push(Reverse((outage.until.to_bits(), outage.host)));
        let had_ranks = std::mem::take(&mut self.is_working[outage.host as usize]);
        if !had_ranks {
            self.idle.retain(|idle| *idle != outage.host);
        } else if let Some(spare) = self.idle.pop_front() {
            self.is_working[spare as usize] = true;
        } else {
            self.lacking += 1;
        }
        Change::Down { outage, had_ranks }
    }

    fn regain(&mut self, host: u32) -> Change {
        let gets_ranks = self.lacking > 0;
        if gets_ranks {
            (self.is_working[host as usize], self.lacking) = (true, self.lacking - 1);
        } else {
            self.idle.push_back(host);
        }
        Change::Up { gets_ranks }
    }
}

impl Iterator for Fleet<'_> {
    type Item = Change;

    fn next(&mut self) -> Option<Change> {
        match self.next_outage.filter(|outage| outage.from < self.next_repair()) {
            Some(outage) => {
                self.next_outage = self.draw();
                Some(self.lose(outage))
            }
            None => self.repairs.pop().map(|Reverse((_, host))| self.regain(host)),
        }
    }
}
