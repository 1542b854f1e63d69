//! `stanchion clean`: removes what no process of a job was left to remove.

use std::io::Write;

use anyhow::{Context, Result};

use super::jobs::StateRoot;
use crate::launch::staging::Copies;
use crate::node::failover::attach;
use crate::os::job_dir::JobDir;
use crate::os::request_file;

pub fn clean(states: &StateRoot) -> Result<()> {
    for dir in states.folders().filter(attach::is_spent) {
        // A job that was left with no head could not remove its `--checkpoint-request` file.
        request_file::withdraw(&dir.0, false)?;
        std::fs::remove_dir_all(&dir.0).with_context(|| format!("cannot remove {:?}", dir.0))?;
        writeln!(std::io::stdout(), "removed {}", dir.0.display())?;
    }
    for dir in JobDir::all() {
        if dir.remove_if_dead().with_context(|| format!("cannot remove {:?}", dir.path()))? {
            writeln!(std::io::stdout(), "removed {}", dir.path().display())?;
        }
    }
    for copies in Copies::abandoned() {
        let root = copies.root().to_owned();
        copies.remove();
        let line = match root.exists() {
            true => format!("removed the copies in {}, and kept the rest", root.display()),
            false => format!("removed {}", root.display()),
        };
        writeln!(std::io::stdout(), "{line}")?;
    }
    Ok(())
}
