//! The head's errands for checkpoints that the program writes itself, done in order and off the
//! actors' thread.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use stanchion_actors::head::{Errand, ErrandOutput, Outcome};
use stanchion_actors::{Head, HeadInput};
use stanchion_protocol::{
    CheckpointId, ExitStatus, FilePolicy, FileRequest, FileSet, JobSpec, Journalling, Seq,
};
use tokio::sync::Mutex;

use super::worker::Worker;
use super::{Mailbox, environment};
use crate::os::command::{Helper, Ran, shell};
use crate::os::image::Image;
use crate::os::request_file;
use crate::store::directory::Directory;
use crate::store::file_record::FileRecord;
use crate::store::manifest::Manifest;
use crate::store::pattern::Pattern;
use crate::store::spawn_blocking;
use crate::store::state_dir::StateDir;
use crate::store::{file_restore, restart_files};

pub struct Courier {
    job: Arc<JobSpec>,
    head: Mailbox<Head>,
    worker: Rc<Worker>,
    /// Where a request's file is noted. Its lock is fair, which keeps the order.
    notes: Arc<Mutex<PathBuf>>,
}

impl Courier {
    pub fn new(
        job: &Arc<JobSpec>,
        head: &Mailbox<Head>,
        worker: &Rc<Worker>,
        state: Option<&StateDir>,
    ) -> Self {
        let for_heirs = state.filter(|_| job.journalling == Journalling::Failover);
        let notes = for_heirs.map_or(worker.guardian.dir.path(), |state| &state.0);
        let notes = Arc::new(Mutex::new(notes.to_owned()));
        Self { job: job.clone(), head: head.clone(), worker: worker.clone(), notes }
    }

    pub fn run(&self, errand: Errand) {
        let (job, head, worker) = (self.job.clone(), self.head.clone(), self.worker.clone());
        if let Some(command) = build_command(&job, &errand) {
            if let Errand::Ask(_) = errand {
                head.send(HeadInput::Errand(Outcome::Done(errand.clone(), Ok(ErrandOutput::None))));
            }
            actix::spawn(async move {
                let result = command.run(&worker.children).await;
                convert_result(errand, result)
                    .into_iter()
                    .for_each(|outcome| head.send(HeadInput::Errand(outcome)));
            });
            return;
        }
        let turn = self.notes.clone().lock_owned();
        actix::spawn(async move {
            let notes = turn.await;
            spawn_blocking(move || {
                let outcome = work(&job, &errand, &notes).map_err(|error| format!("{error:#}"));
                head.send(HeadInput::Errand(Outcome::Done(errand, outcome)));
            })
            .await;
        });
    }
}

fn work(job: &JobSpec, errand: &Errand, notes: &Path) -> Result<ErrandOutput> {
    let Some(policy) = &job.checkpoints.files else { return Ok(ErrandOutput::None) };
    match (errand, &policy.request) {
        (Errand::Ask(_), Some(FileRequest::File(name))) => {
            request_file::make(notes, &Path::new(&policy.base).join(name))?
        }
        (Errand::Withdraw { only_if_seen }, _) => {
            return request_file::withdraw(notes, *only_if_seen).map(ErrandOutput::Withdrawn);
        }
        (Errand::Record { sets, kept }, _) => record_sets(job, policy, sets, kept)?,
        (Errand::RemoveCopies { kept, max_id }, _) => {
            let own_prefix = format!("{}-", job.id.short());
            let kept: HashSet<_> = kept.iter().map(String::as_str).collect();
            restart_files::remove_copies(&Pattern::new(policy)?, |name| {
                let id = name
                    .strip_prefix(&own_prefix)
                    .and_then(|id| id.split('-').next()?.parse::<u64>().ok());
                !kept.contains(name) && id.is_none_or(|id| id <= *max_id)
            });
            if *max_id == u64::MAX {
                _ = std::fs::remove_dir(restart_files::locate_copies(&Pattern::new(policy)?));
            }
        }
        (Errand::Restore(plan), _) => return file_restore::restore(policy, job.id, plan),
        (Errand::Ask(_) | Errand::RunHook { .. } | Errand::TestCompletion(_), _) => {}
    }
    Ok(ErrandOutput::None)
}

fn record_sets(
    job: &JobSpec,
    policy: &FilePolicy,
    sets: &[(CheckpointId, Arc<FileSet>)],
    kept: &[Seq],
) -> Result<()> {
    let copy_directory = restart_files::locate_copies(&Pattern::new(policy)?);
    let manifests = sets
        .iter()
        .map(|(id, set)| Manifest::new(*id, job).with_files(&policy.base, set, &copy_directory));
    if job.checkpoints.dir.is_none() {
        return FileRecord::new(policy)?.write(manifests);
    }
    let directory = Directory::of(job);
    directory.renew_claim(job.id)?;
    for manifest in manifests {
        if !directory
            .manifest(manifest.checkpoint.seq)
            .is_ok_and(|stored| stored.files == manifest.files)
        {
            directory.record(&manifest)?;
        }
    }
    directory.sweep(|folder| !kept.contains(&folder.seq));
    Ok(())
}

/// Returns the user's command that `errand` runs, if any. All that it is told is in its environment.
fn build_command(job: &JobSpec, errand: &Errand) -> Option<Helper> {
    let (policy, timeout) = (job.checkpoints.files.as_ref(), job.checkpoints.timeout);
    let (line, epoch, timeout) = match (errand, policy.and_then(|policy| policy.request.as_ref())) {
        (Errand::Ask(epoch), Some(FileRequest::Command(line))) => (line, epoch, Duration::MAX),
        (Errand::RunHook { epoch, .. }, _) => {
            (job.checkpoints.before_restart.as_ref()?, epoch, timeout)
        }
        (Errand::TestCompletion(epoch), _) => (policy?.completion_test.as_ref()?, epoch, timeout),
        _ => return None,
    };
    let program = &job.programs[0];
    let image = Image::new(&shell(line), &environment::chosen(job, program), &program.wdir);
    let variables = [("STANCHION_JOB", job.id.to_string()), ("STANCHION_EPOCH", epoch.to_string())];
    let mut variables: Vec<_> = variables.map(|(name, value)| (name.into(), value.into())).into();
    if let Errand::RunHook { checkpoint, .. } = errand {
        variables.push(("STANCHION_CHECKPOINT".into(), checkpoint.clone().unwrap_or_default()));
    }
    Some(Helper { variables, ..Helper::new(image, timeout) })
}

/// Returns what the head must know of the end of the command of `errand`.
fn convert_result(errand: Errand, result: Result<Ran>) -> Option<Outcome> {
    let format_error = |option: &str, error: anyhow::Error| {
        let output = result.as_ref().map(Ran::format_output).unwrap_or_default();
        format!("the command of {option} {error}{output}")
    };
    let check_status = || result.as_ref().map_err(|error| anyhow!("{error}"))?.check_status();
    let output = match (&errand, result.as_ref().map(|ran| ran.status)) {
        (Errand::Ask(epoch), _) => {
            let error = result.and_then(|ran| ran.check()).err()?;
            return Some(Outcome::CommandFailed(
                *epoch,
                format!("the command of --checkpoint-request {error}"),
            ));
        }
        // The shell has 126 and 127 for a command that it cannot run, and higher ones for signals.
        (Errand::TestCompletion(_), Ok(Some(ExitStatus::Code(code @ ..126)))) => {
            Ok(ErrandOutput::Tested { is_finished: code == 0 })
        }
        (Errand::TestCompletion(_), _) => check_status()
            .map(|()| ErrandOutput::None)
            .map_err(|error| format_error("--finished-if", error)),
        _ => check_status()
            .map(|()| ErrandOutput::None)
            .map_err(|error| format_error("--before-restart", error)),
    };
    Some(Outcome::Done(errand, output))
}
