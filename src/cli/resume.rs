//! What a job finds of earlier jobs' checkpoints before it starts.

use std::fs::File;

use anyhow::{Result, ensure};
use stanchion_actors::head::count;
use stanchion_protocol::{FilePolicy, Found, JobSpec};

use crate::store::file_record::FileRecord;
use crate::store::manifest::Manifest;
use crate::store::pattern::Pattern;
use crate::store::restart_files;

/// A record is outdated if so many checkpoints are newer, as after a run without Stanchion.
const MIN_UNRECORDED_SETS: usize = 3;

#[derive(Clone, Copy)]
pub struct ResumeOptions {
    pub is_requested: bool,
    pub allows_other_program: bool,
}

impl ResumeOptions {
    /// Refuses `manifest` if another program wrote it, and names any arguments that differ.
    pub fn check_command(self, manifest: &Manifest, job: &JobSpec) -> Result<()> {
        let seq = manifest.checkpoint.seq;
        for change in manifest.compare_commands(job) {
            ensure!(
                !change.is_other_program || self.allows_other_program,
                "cannot resume from checkpoint {seq}: it was written {change}\n  \
                 if this program can use that state, add --resume-other-program"
            );
            eprintln!("stanchion: the arguments differ: checkpoint {seq} was written {change}");
        }
        Ok(())
    }

    /// Claims the files of `policy`, and adds those that `job` can resume from to its `found`,
    /// unless its checkpoint directory has seals. Returns the lock.
    pub fn survey_files(self, policy: &FilePolicy, job: &mut JobSpec) -> Result<Option<File>> {
        let (record, pattern) = (FileRecord::new(policy)?, Pattern::new(policy)?);
        let lock = record.claim()?;
        if !self.is_requested {
            let names: std::collections::BTreeSet<_> =
                pattern.list().into_iter().map(|name| name.set).collect();
            if let Some(name) = names.last() {
                eprintln!(
                    "stanchion: --checkpoint-files {:?} matches {} from before this job, such as \
                     {name:?}; without --resume, none of them counts as a checkpoint",
                    policy.pattern,
                    count(names.len() as u32, "path")
                );
            }
            return Ok(lock);
        }
        if job.checkpoints.found.iter().any(|found| !matches!(found, Found::Partial(_))) {
            return Ok(lock);
        }
        let (sets, manifests) = (restart_files::list_sets(&pattern), record.read()?);
        let newest_write = record.read_write_time();
        let newer_count = sets.iter().filter(|set| Some(set.modified) > newest_write).count();
        job.checkpoints.found = match manifests.last() {
            Some(newest) if !sets.is_empty() && newer_count < MIN_UNRECORDED_SETS => {
                self.check_command(newest, job)?;
                record.survey(manifests, job)?
            }
            _ => restart_files::survey(sets, job)?,
        };
        Ok(lock)
    }
}
