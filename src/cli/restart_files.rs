//! The options for programs that write their own checkpoints.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use stanchion_actors::head::count;
use stanchion_protocol::{FilePolicy, FileRequest, JobSpec, OnFailure, Signal};

use crate::store::pattern::Pattern;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Checkpoints")]
pub struct RestartFiles {
    /// The files or directories that the program saves, such as 'ck.*', or 'ck.*.{rank}' for one from each rank
    #[arg(long, value_name = "GLOB")]
    checkpoint_files: Option<String>,
    /// The command that goes on from the file {checkpoint} [default: the original one]
    #[arg(long, value_name = "COMMAND", requires = "checkpoint_files")]
    resume_with: Option<OsString>,
    /// How to ask the program for a checkpoint: signal:SIG, file:PATH or command:COMMAND
    #[arg(long, value_name = "HOW", requires = "checkpoint_files")]
    checkpoint_request: Option<OsString>,
    /// A shell command that succeeds if the program's work is complete; otherwise exit 0 is a stop
    #[arg(long, value_name = "COMMAND", requires = "checkpoint_files")]
    finished_if: Option<OsString>,
}

fn request(text: &OsStr) -> Result<FileRequest> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':').map(<[u8]>::trim_ascii);
    let kind = parts.next().unwrap_or_default().to_ascii_lowercase();
    let rest = parts.next().filter(|rest| !rest.is_empty()).map(OsStr::from_bytes);
    Ok(match (&kind[..], rest) {
        (b"signal", Some(name)) => match name.to_string_lossy().parse()? {
            signal @ (Signal::KILL | Signal::STOP) => bail!("no program can answer {signal}"),
            signal => FileRequest::Signal(signal),
        },
        (b"file", Some(path)) => FileRequest::File(path.into()),
        (b"command", Some(line)) => FileRequest::Command(line.into()),
        _ => bail!("give signal:SIG, file:PATH or command:COMMAND, not {text:?}"),
    })
}

/// Split as a shell would. In a job of several programs, a `:` parts their commands.
fn commands(line: &OsStr, programs: usize) -> Result<Vec<Vec<OsString>>> {
    let words = shlex::bytes::split(line.as_bytes()).context("a quote is not closed")?;
    let words: Vec<_> = words.into_iter().map(OsString::from_vec).collect();
    let commands: Vec<_> = words.split(|word| programs > 1 && word == ":").map(Vec::from).collect();
    ensure!(
        commands.iter().all(|argv| argv.first().is_some_and(|name| !name.is_empty())),
        "a program's name is missing"
    );
    ensure!(
        commands.len() == programs,
        "the job has {}; give a command for each, with ` : ` between them",
        count(programs as u32, "program")
    );
    Ok(commands)
}

impl RestartFiles {
    pub fn policy(&self, job: &JobSpec) -> Result<Option<FilePolicy>> {
        let Some(mut pattern) = self.checkpoint_files.clone() else { return Ok(None) };
        ensure!(
            job.recovery.on_failure != OnFailure::Continue,
            "--checkpoint-files cannot be used with --on-failure continue"
        );
        let base = job.programs[0].wdir.clone();
        if job.programs.iter().any(|program| program.wdir != base) {
            let base = glob::Pattern::escape(&base.to_string_lossy());
            pattern = Path::new(&base).join(pattern).to_string_lossy().into_owned();
        }
        let resume_with = self.resume_with.as_ref().map(|line| commands(line, job.programs.len()));
        let request = self.checkpoint_request.as_deref().map(request);
        let policy = FilePolicy {
            resume_with: resume_with.transpose().context("--resume-with")?.unwrap_or_default(),
            request: request.transpose().context("--checkpoint-request")?,
            completion_test: self.finished_if.clone(),
            base,
            pattern,
        };
        let pattern = Pattern::new(&policy).context("--checkpoint-files")?;
        if let Some(FileRequest::File(path)) = &policy.request {
            ensure!(
                pattern.parse_root(Path::new(path)).is_none(),
                "--checkpoint-files must not match {path:?}, the file of --checkpoint-request"
            );
            ensure!(
                pattern.locate(path).symlink_metadata().is_err(),
                "--checkpoint-request: {path:?} exists, which the program would take for a request; \
                 remove it first"
            );
        }
        Ok(Some(policy))
    }
}
