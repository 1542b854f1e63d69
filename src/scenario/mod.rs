//! Scenario files: a cluster, a job, the faults that strike it, and what should come of that.
//!
//! `stanchion sim` reads a whole [`Scenario`]. `stanchion run --inject` reads only its [`Drill`].

mod drill;
mod expect;
mod fault;
mod names;
mod saving;
mod script;
mod setting;
mod table;
mod trace;

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use stanchion_protocol::JobSpec;
use toml::de::DeTable;

pub use self::drill::Drill;
pub use self::expect::{Expect, Pattern};
pub use self::fault::{Action, Copies, Death, Fault, Target, When};
pub use self::names::HEAD;
pub use self::saving::{SaveStyle, Saving};
pub use self::script::{Script, Strike};
pub use self::setting::{Cluster, Link, Workload};
use self::table::{Lines, Table};
pub use self::trace::Trace;
use crate::text::{quoted, read_text};

const MAX_FILE_MIB: u64 = 4;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub cluster: Cluster,
    pub job: JobSpec,
    pub workload: Workload,
    pub drill: Drill,
    /// If the job does not finish, a second one runs with `--resume` and without faults.
    pub is_resumed: bool,
}

impl Scenario {
    pub fn read(path: &Path) -> Result<Self> {
        read_file(path, Self::parse)
    }

    pub fn parse(text: &str) -> Result<Self> {
        with_root(text, |root| {
            let (cluster, job, is_resumed) =
                setting::read(&root.table("cluster")?, &root.table("job")?)?;
            let workload = Workload::read(&root.table("workload")?)?;
            Ok(Self { cluster, workload, drill: Drill::from_root(root, &job)?, job, is_resumed })
        })
    }
}

fn read_file<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    parse(&read_text(path, MAX_FILE_MIB)?).map_err(|error| anyhow!("{}: {error:#}", path.display()))
}

fn with_root<T>(text: &str, read: impl FnOnce(&Table) -> Result<T>) -> Result<T> {
    let text = &text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let lines = Lines::of(text);
    let document = DeTable::parse(text).map_err(|error| {
        let line = lines.at(error.span().map_or(0, |span| span.start));
        // Quoted, so that a character which only looks right shows.
        let source = text.lines().nth(line - 1).unwrap_or_default().trim_matches([' ', '\t']);
        anyhow!("line {line}: {}, in {}", error.message(), quoted(source))
    })?;
    let root = Table::new(document.get_ref(), 1, &lines)?;
    ensure!(!root.entries().is_empty(), "line 1: the scenario is empty");
    root.allow(&["seed", "cluster", "job", "workload", "fault", "expect"], "in a scenario")?;
    read(&root)
}
