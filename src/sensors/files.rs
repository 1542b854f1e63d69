//! Files whose change is progress. A thread looks at them, since a file server may not answer.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use stanchion_protocol::{FilePolicy, JobSpec};

use crate::store::file_tree::compute_stamp;
use crate::store::pattern::Pattern;

const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

pub struct Files(Arc<AtomicU64>);

/// Those of `--watch-file`, and the program's own checkpoints, whose writing is no hang.
pub fn patterns(job: &JobSpec, base: &OsStr) -> Result<Vec<Pattern>> {
    let watched = job.sensors.hang.iter().flat_map(|hang| &hang.files);
    let pattern = |text: &String| {
        let (base, pattern) = (base.into(), text.clone());
        Pattern::new(&FilePolicy { base, pattern, ..FilePolicy::default() })
            .with_context(|| format!("--watch-file {text:?}"))
    };
    watched.map(pattern).chain(job.checkpoints.files.iter().map(Pattern::new)).collect()
}

fn stamps(patterns: &[Pattern]) -> Vec<impl PartialEq + use<>> {
    let paths = patterns
        .iter()
        .flat_map(|pattern| pattern.list().into_iter().map(|name| pattern.locate(name.path)));
    paths.flat_map(|path| path.metadata()).map(|meta| compute_stamp(&meta)).collect()
}

impl Files {
    pub fn watch(job: &JobSpec, patterns: Vec<Pattern>) -> Result<Self> {
        let changes = Arc::new(AtomicU64::new(0));
        let Some(hang) = job.sensors.hang.as_ref().filter(|_| !patterns.is_empty()) else {
            return Ok(Self(changes));
        };
        let (counter, interval) = (changes.clone(), LONGEST_INTERVAL.min(hang.timeout / 8));
        std::thread::Builder::new().stack_size(256 << 10).spawn(move || {
            let mut last = stamps(&patterns);
            loop {
                std::thread::sleep(interval);
                let old = std::mem::replace(&mut last, stamps(&patterns));
                counter.fetch_add((old != last).into(), Ordering::Relaxed);
            }
        })?;
        Ok(Self(changes))
    }

    pub fn changes(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
