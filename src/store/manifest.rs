//! The file that makes a folder of snapshots a checkpoint: a line of JSON, and a line with its checksum.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use stanchion_actors::head::count;
use stanchion_protocol::{CheckpointId, FileSet, Found, JobSpec, Program, RANK_MARK};
use twox_hash::XxHash3_128;

use super::command_change::CommandChange;

/// Rises with each change to what a checkpoint stores. All earlier formats must still open.
const FORMAT: u32 = 2;
/// Format 2 changes only manifests of restart files, so the others stay readable by older releases.
const SNAPSHOT_FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub checkpoint: CheckpointId,
    /// The job's.
    pub name: String,
    /// Seconds since 1970.
    written: u64,
    programs: Vec<Part>,
    /// In place of snapshots: files that the program wrote, and where relative names began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<(OsString, FileSet)>,
    /// Holds the private copies of those files. It is relative to the same directory as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_directory: Option<OsString>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Part {
    command: Vec<String>,
    ranks: u32,
}

/// No sign of damage, so an older checkpoint must not be used in its place.
#[derive(Debug, thiserror::Error)]
#[error("it has format {0}, which needs a newer stanchion")]
pub struct TooNew(u64);

fn parts(job: &JobSpec) -> Vec<Part> {
    let part = |program: &Program| Part {
        command: program.argv.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
        ranks: program.ranks,
    };
    job.programs.iter().map(part).collect()
}

fn checksum(line: &str) -> String {
    format!("{:032x}", XxHash3_128::oneshot(line.as_bytes()))
}

impl Manifest {
    pub fn new(checkpoint: CheckpointId, job: &JobSpec) -> Self {
        let written = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self {
            format: SNAPSHOT_FORMAT,
            checkpoint,
            name: job.name.clone(),
            written,
            programs: parts(job),
            files: None,
            copy_directory: None,
        }
    }

    pub fn with_files(self, base: &OsStr, set: &FileSet, copy_directory: &Path) -> Self {
        let copy_directory =
            Some(copy_directory.strip_prefix(base).unwrap_or(copy_directory).into());
        Self { format: FORMAT, files: Some((base.into(), set.clone())), copy_directory, ..self }
    }

    pub fn into_found(self) -> Found {
        let age = self.time().elapsed().unwrap_or_default();
        Found::Whole { id: self.checkpoint, age, files: self.files.map(|(_, set)| set) }
    }

    /// Returns how the command of each of `job`'s programs differs from the one that wrote this.
    pub fn compare_commands(&self, job: &JobSpec) -> Vec<CommandChange> {
        let compare = |((old, new), program): ((&Part, Part), &Program)| {
            CommandChange::compute(&old.command, &new.command, program.wdir.as_ref())
        };
        self.programs.iter().zip(parts(job)).zip(&job.programs).filter_map(compare).collect()
    }

    pub fn text(&self) -> String {
        let line = serde_json::to_string(self).expect("it is plain data");
        format!("{line}\n{}\n", checksum(&line))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let (line, sum) = (lines.next().unwrap_or_default(), lines.next());
        ensure!(sum == Some(&checksum(line)), "its manifest is damaged");
        let manifest: serde_json::Value = serde_json::from_str(line)?;
        match manifest["format"].as_u64() {
            Some(format) if format > FORMAT.into() => bail!(TooNew(format)),
            _ => serde_json::from_value(manifest).context("its manifest is damaged"),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.programs.iter().map(|part| part.ranks).sum()
    }

    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.written)
    }

    /// Each program must get its own snapshots. Its command may have changed, but not its place.
    pub fn check_fit(&self, job: &JobSpec) -> Result<()> {
        match (&self.files, &job.checkpoints.files) {
            (Some((_, set)), Some(policy)) => {
                let (name, pattern) = (&set.name, &policy.pattern);
                let fits = set.name.contains(RANK_MARK) == policy.is_per_rank();
                ensure!(fits, "it is {name:?}, but --checkpoint-files is {pattern:?}");
                if !policy.is_per_rank() {
                    return Ok(());
                }
            }
            (Some((_, set)), None) => bail!("it is {:?}, which needs --checkpoint-files", set.name),
            (None, Some(_)) => bail!("it was taken with the SDK, not with --checkpoint-files"),
            (None, None) => {}
        }
        let (then, now) = (&self.programs, &parts(job));
        let sizes =
            |parts: &[Part]| parts.iter().map(|part| count(part.ranks, "rank")).collect::<Vec<_>>();
        let (stored, wanted) = (sizes(then).join(" + "), sizes(now).join(" + "));
        ensure!(stored == wanted, "it was taken with {stored}, but this job has {wanted}");
        for (at, part) in now.iter().enumerate().filter(|(at, part)| then[*at] != **part) {
            if let Some(was) = then.iter().position(|old| old.command == part.command) {
                bail!(
                    "{:?} was its program {}, but is this job's program {}",
                    part.command.join(" "),
                    was + 1,
                    at + 1
                );
            }
        }
        Ok(())
    }
}
