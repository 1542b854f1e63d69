//! The options for checkpoints.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use stanchion_protocol::{CheckpointPolicy, Every, Found, JobSpec, OnFailure};

use super::restart_files::RestartFiles;
use super::resume::ResumeOptions;
use super::values::duration;
use crate::launch::time_limit;
use crate::store::directory::Directory;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Checkpoints")]
pub struct Checkpointing {
    /// Make checkpoints durable in this directory, which all hosts share [default: memory only]
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// The time between checkpoints, auto (Daly's formula) or never [default: auto, but at least 1m]
    #[arg(long, value_name = "TIME", value_parser = every)]
    checkpoint_every: Option<Every>,
    /// How many stay in the directory
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..))]
    checkpoint_keep: u32,
    /// How long the program may take to reach a checkpoint that was asked for
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = duration)]
    checkpoint_timeout: Duration,
    /// Go on from the newest checkpoint of an earlier job, if there is one
    #[arg(long)]
    pub resume: bool,
    /// Go on from it even if another program or script wrote it
    #[arg(long, requires = "resume")]
    resume_other_program: bool,
    /// Run this shell command between two epochs and before a resume; the job ends if it fails
    #[arg(long, value_name = "COMMAND")]
    before_restart: Option<OsString>,
    #[command(flatten)]
    files: RestartFiles,
}

fn every(text: &str) -> Result<Every, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(Every::Auto { at_least: Duration::from_secs(1) }),
        "never" => Ok(Every::Never),
        _ => duration(text).map(Every::Fixed),
    }
}

impl Checkpointing {
    /// Completes a job that has its recovery. It changes no file.
    pub fn apply(&self, job: &mut JobSpec) -> Result<()> {
        let files = self.files.policy(job)?;
        ensure!(
            !self.resume || self.checkpoint_dir.is_some() || files.is_some(),
            "--resume needs --checkpoint-dir or --checkpoint-files"
        );
        ensure!(
            files.as_ref().is_none_or(|files| files.request.is_some())
                || self.checkpoint_every.is_none_or(|every| every == Every::Never),
            "--checkpoint-every needs --checkpoint-request, to ask the program for its files"
        );
        let fits_any_size = files.as_ref().is_some_and(|files| !files.is_per_rank());
        let is_asked_for = self.checkpoint_dir.is_some()
            || files.is_some()
            || self.checkpoint_every.is_some_and(|every| every != Every::Never);
        ensure!(
            !is_asked_for
                || fits_any_size
                || job.recovery.min_ranks.is_none_or(|least| least == job.size()),
            "--min-ranks cannot be used with checkpoints, which need the same number of ranks"
        );
        let restarts = matches!(job.recovery.on_failure, OnFailure::Restart | OnFailure::Replace);
        let is_of_use = is_asked_for || restarts && job.recovery.min_ranks.is_none();
        let default = if is_of_use {
            Every::Auto { at_least: Duration::from_secs(60) }
        } else {
            Every::Never
        };
        job.checkpoints = CheckpointPolicy {
            dir: self.checkpoint_dir.as_ref().map(std::path::absolute).transpose()?.map(Into::into),
            every: self.checkpoint_every.unwrap_or(default),
            keep: self.checkpoint_keep,
            timeout: self.checkpoint_timeout,
            files,
            before_restart: self.before_restart.clone(),
            ..CheckpointPolicy::default()
        };
        Ok(())
    }

    /// Finds what earlier jobs have left. The directory and the restart files are this job's while
    /// the returned files are open.
    pub fn claim_directory(&self, job: &mut JobSpec) -> Result<Vec<File>> {
        let mut locks = Vec::from_iter(self.survey_directory(job)?);
        if let Some(policy) = job.checkpoints.files.clone() {
            locks.extend(self.get_resume_options().survey_files(&policy, job)?);
        }
        if job.checkpoints.dir.is_some() || job.checkpoints.files.is_some() {
            job.checkpoints.time_left = time_limit::time_left();
        }
        Ok(locks)
    }

    fn get_resume_options(&self) -> ResumeOptions {
        ResumeOptions { is_requested: self.resume, allows_other_program: self.resume_other_program }
    }

    fn survey_directory(&self, job: &mut JobSpec) -> Result<Option<File>> {
        let Some(directory) = job.checkpoints.dir.clone().map(|dir| Directory(dir.into())) else {
            return Ok(None);
        };
        let lock = directory.claim()?;
        ensure!(
            self.resume || directory.folders()?.iter().all(|folder| folder.is_partial),
            "{:?} holds checkpoints; go on from them with --resume, or give another directory",
            directory.0
        );
        job.checkpoints.found = directory.survey(job)?;
        let read_manifest = |found: &Found| match found {
            Found::Whole { id, .. } => directory.manifest(id.seq).ok(),
            _ => None,
        };
        if let Some(newest) = job.checkpoints.found.iter().rev().find_map(read_manifest) {
            self.get_resume_options().check_command(&newest, job)?;
        }
        job.checkpoints.undone = directory.read_undone()?;
        directory.record_owner(job.id);
        // A half-deleted old checkpoint is worth no word.
        let newest =
            job.checkpoints.found.iter().rposition(|found| !matches!(found, Found::Partial(_)));
        let mut at = 0..;
        job.checkpoints
            .found
            .retain(|found| at.next() > newest || !matches!(found, Found::Partial(_)));
        Ok(Some(lock))
    }
}
