//! What failed in a job and where its time went, from its events alone.

mod account;
pub mod html;
mod page;
mod timeline;

use std::ops::{Index, IndexMut};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use stanchion_actors::head::{count, span};
use stanchion_protocol::{Epoch, Event, EventKind, JobId, Rank, RankSet};
use strum::{Display, VariantArray};

use crate::text::read_checked_text;

pub use self::page::page;

const MAX_FILE_MIB: u64 = 1024;
/// Three centuries, in seconds.
const LATEST: f64 = 1e10;

#[derive(Debug, Serialize)]
pub struct Report {
    pub job: JobId,
    /// Unless the job still runs, or its head was killed.
    pub exit: Option<u8>,
    pub ranks: u32,
    pub epochs: u32,
    pub checkpoints: u32,
    pub wall_seconds: f64,
    /// Useful time over wall time.
    pub goodput: f64,
    /// They add up to the wall time.
    pub seconds: Spent,
    pub failures: Vec<Failure>,
    /// In order, and with no gap.
    #[serde(skip)]
    pub stretches: Vec<Stretch>,
}

#[derive(Debug, Serialize)]
pub struct Failure {
    /// When it struck.
    pub time: f64,
    pub epoch: Epoch,
    pub event: EventKind,
    pub host: Option<String>,
    pub rank: Option<Rank>,
    pub ranks: Option<String>,
    pub cause: String,
    pub message: String,
    /// Of failures that one restart mends, the first bears the cost.
    pub seconds: Spent,
}

/// What a job's time is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Use {
    Computing,
    Checkpointing,
    Detecting,
    Restarting,
    Redoing,
    /// For hosts to restart on.
    Waiting,
    Starting,
}

/// Seconds of each use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spent([f64; Use::VARIANTS.len()]);

#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub from: f64,
    pub to: f64,
    pub used: Use,
}

impl Report {
    /// A job that still runs is `age` seconds old.
    pub fn new(events: &[Event], age: Option<f64>) -> Result<Self> {
        let Some(first) = events.first() else { bail!("there are no events") };
        for (number, event) in (1..).zip(events) {
            ensure!(event.job == first.job, "event {number} is of another job than the first");
            let mut times = [Some(event.time), event.since, event.pause].into_iter().flatten();
            ensure!(
                times.all(|time| (0.0..LATEST).contains(&time)),
                "event {number} has a time that is no job's age in seconds"
            );
        }
        let wall = events.iter().map(|event| event.time).chain(age).fold(0.0, f64::max);
        let (stretches, failures) = account::settle(events, wall);
        let mut seconds = Spent::default();
        stretches.iter().for_each(|stretch| seconds[stretch.used] += stretch.to - stretch.from);
        let of_kind = |kind| events.iter().filter(move |event| event.event == kind);
        let ranks = of_kind(EventKind::EpochStarted).next_back().and_then(|e| e.ranks.as_ref());
        Ok(Self {
            job: first.job,
            exit: of_kind(EventKind::JobEnded).find_map(|event| event.exit),
            ranks: ranks.and_then(|ranks| ranks.parse::<RankSet>().ok()).map_or(0, |r| r.len()),
            epochs: of_kind(EventKind::EpochStarted).count() as u32,
            checkpoints: of_kind(EventKind::CheckpointCommitted).count() as u32,
            wall_seconds: wall,
            goodput: seconds.share(Use::Computing),
            seconds,
            failures,
            stretches,
        })
    }

    pub fn summary(&self) -> String {
        let (job, wall) = (self.job.short(), length(self.wall_seconds));
        let state = match self.exit {
            Some(exit) => format!("ended with status {exit} after {wall}"),
            None => format!("had not ended after {wall}"),
        };
        let counts = [
            count(self.ranks, "rank"),
            count(self.epochs, "epoch"),
            count(self.checkpoints, "checkpoint"),
            count(self.failures.len() as u32, "failure"),
        ];
        format!("job {job} {state}: {}; goodput {}", counts.join(", "), percent(self.goodput))
    }
}

impl Failure {
    pub const HEADING: [&str; 7] =
        ["AT", "EPOCH", "WHERE", "DETECTING", "RESTARTING", "REDOING", "CAUSE"];

    pub fn row(&self) -> [String; 7] {
        let (host, spent) = (self.host.as_deref().unwrap_or("-"), &self.seconds);
        let place = match (self.event, self.rank) {
            (EventKind::HeadChanged, _) => "the head".into(),
            (_, Some(rank)) => format!("rank {rank} on {host}"),
            (EventKind::RankFailed, None) => {
                format!("ranks {}", self.ranks.as_deref().unwrap_or("-"))
            }
            (_, None) => format!("host {host}"),
        };
        let mut restarting = length(spent[Use::Restarting]);
        if spent[Use::Waiting] > 0.0 {
            restarting += &format!(" + {} waiting", length(spent[Use::Waiting]));
        }
        let [at, detecting, redoing] =
            [self.time, spent[Use::Detecting], spent[Use::Redoing]].map(length);
        [at, self.epoch.to_string(), place, detecting, restarting, redoing, self.cause.clone()]
    }
}

impl Spent {
    pub const HEADING: [&str; 3] = ["SPENT", "TIME", "SHARE"];

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn share(&self, used: Use) -> f64 {
        self[used] / self.total().max(f64::MIN_POSITIVE)
    }

    pub fn rows(&self) -> impl Iterator<Item = [String; 3]> {
        let row = |&used: &Use| [used.to_string(), length(self[used]), percent(self.share(used))];
        Use::VARIANTS.iter().map(row)
    }
}

impl Index<Use> for Spent {
    type Output = f64;

    fn index(&self, used: Use) -> &f64 {
        &self.0[used as usize]
    }
}

impl IndexMut<Use> for Spent {
    fn index_mut(&mut self, used: Use) -> &mut f64 {
        &mut self.0[used as usize]
    }
}

impl Serialize for Spent {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let to_micros = |seconds: f64| (seconds * 1e6).round() / 1e6;
        serializer.collect_map(Use::VARIANTS.iter().zip(self.0.map(to_micros)))
    }
}

/// A last event that is still being written is left out.
pub fn read_events(path: &Path) -> Result<Vec<Event>> {
    let check_start = |start: &[u8]| {
        let events = parse_events(&String::from_utf8_lossy(start), path)?;
        ensure!(
            !events.is_empty() || start.is_empty(),
            "{} does not start with an event",
            path.display()
        );
        Ok(())
    };
    parse_events(&read_checked_text(path, MAX_FILE_MIB, check_start)?, path)
}

fn parse_events(text: &str, path: &Path) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    for event in serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter()
    {
        match event {
            Ok(event) => events.push(event),
            Err(error) if error.is_eof() && !events.is_empty() => break,
            Err(error) => bail!("{} is not what --events writes: {error}", path.display()),
        }
    }
    Ok(events)
}

/// Seconds as people read them. Months are of no fixed length, so days are the largest unit.
pub fn length(seconds: f64) -> String {
    let minutes = seconds as u64 / 60;
    match (minutes / 1440, minutes / 60 % 24, minutes % 60) {
        (0, ..) => span(Duration::from_secs_f64(seconds.max(0.0))),
        (days, 0, 0) => format!("{days}d"),
        (days, hours, 0) => format!("{days}d {hours}h"),
        (days, hours, minutes) => format!("{days}d {hours}h {minutes}m"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.2}%", share * 100.0)
}
