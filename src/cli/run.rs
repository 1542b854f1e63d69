//! `stanchion run`: from the options to a job that is ready to start.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use stanchion_protocol::{BindTo, Binding, JobId, JobSpec, Journalling, OnFailure, Rank, StdinTo};
use tracing::level_filters::LevelFilter;

use super::checkpointing::Checkpointing;
use super::dry_run;
use super::hosts::HostOptions;
use super::policy::Policy;
use super::programs::{self, ProgramOptions};
use super::state::Keeping;
use super::values::one_of;
use super::watching::Watching;
use crate::events::EventFile;
use crate::launch::staging::Bundle;
use crate::launch::{LaunchOptions, Launcher, join};
use crate::node::bootstrap::Settings;
use crate::node::environment;
use crate::node::head::Launch;
use crate::node::inject;
use crate::os::limits;
use crate::streams::console::ConsoleOptions;
use crate::streams::input;
use crate::streams::layout::Rule;
use crate::text::variable;

pub const USAGE: &str = "stanchion run [OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]...";

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    program: ProgramOptions,
    #[command(flatten)]
    policy: Policy,
    #[command(flatten)]
    checkpointing: Checkpointing,
    #[command(flatten)]
    watching: Watching,
    #[command(flatten)]
    hosts: HostOptions,
    /// Copy Stanchion and the program to the hosts, for the time of the job
    #[arg(long, help_heading = "Hosts")]
    stage: bool,
    /// Copy this file or folder of the working directory too; implies --stage
    #[arg(long, value_name = "PATH", help_heading = "Hosts")]
    stage_file: Vec<PathBuf>,

    /// Bind each rank to its hardware threads or cores, or to their socket or NUMA node
    #[arg(long, value_name = "WHAT", default_value = "none", ignore_case = true,
          value_parser = one_of::<BindTo>(), help_heading = "Placement")]
    bind_to: BindTo,
    /// Cores for each rank; also sets OMP_NUM_THREADS, if that is unset
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096), help_heading = "Placement")]
    cpus_per_rank: Option<u32>,
    /// Show each rank only this many GPUs of its own
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024), help_heading = "Placement")]
    gpus_per_rank: Option<u32>,
    /// Say on each rank's standard error which CPUs it is bound to
    #[arg(long, help_heading = "Placement")]
    report_bindings: bool,

    /// Say on each rank's standard error how it ended
    #[arg(long, help_heading = "Streams")]
    report_exits: bool,

    /// Keep Python processes ready, with their packages imported, for the next epoch
    #[arg(long, help_heading = "Failures")]
    standby: bool,

    /// Who reads standard input: a rank, all or none
    #[arg(long, value_name = "WHO", default_value = "0", value_parser = stdin_to, help_heading = "Streams")]
    stdin: StdinTo,
    /// The program expects its standard input from the start after it has restored a checkpoint
    #[arg(long, help_heading = "Streams")]
    stdin_replay: bool,
    /// Put the rank's number before each line
    #[arg(long, help_heading = "Streams")]
    label: bool,
    /// Also keep a file for each rank, epoch and stream in this directory
    #[arg(long, value_name = "DIR", help_heading = "Streams")]
    log_dir: Option<PathBuf>,

    #[command(flatten)]
    state: Keeping,

    /// A name for `ps`, `signal` and `kill` [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Write the job's events to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Log what the head, the daemons and the ranks do: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", env = "STANCHION_LOG", default_value = "off")]
    log_level: LevelFilter,
    /// Strike the job with a scenario's faults, and hold it to the scenario's expectations
    #[arg(long, value_name = "SCENARIO")]
    inject: Option<PathBuf>,
    /// Print the plan, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Leave MPI's start-up settings alone
    #[arg(long)]
    no_tuning: bool,
    /// The libpmix.so to serve Open MPI with [default: $STANCHION_PMIX_LIBRARY, else the one that the ranks have loaded]
    #[arg(long, value_name = "FILE")]
    pmix_library: Option<PathBuf>,
}

fn stdin_to(text: &str) -> Result<StdinTo, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "all" => Ok(StdinTo::All),
        "none" => Ok(StdinTo::Nobody),
        rank => {
            rank.parse().map(|rank| StdinTo::Rank(Rank(rank))).or(Err("give a rank, all or none"))
        }
    }
}

/// What another launcher's command line says beyond the options of `run`.
pub trait Dialect {
    fn settings(&self, _: &mut Settings) {}

    /// Changes the job's programs and hosts before its ranks are counted. A dry run, which must
    /// reach no host, has no settings.
    fn shape(&mut self, _: &mut JobSpec, _: &mut Policy, _: Option<&Settings>) -> Result<()> {
        Ok(())
    }

    fn arrange(
        &self,
        job: &mut JobSpec,
        options: &LaunchOptions,
    ) -> Result<Option<Box<dyn Launcher>>> {
        options.arrange(job)
    }

    fn narrow_environment(&self, _: &mut JobSpec) {}

    fn rules(&self, _: &JobSpec) -> Result<Vec<Rule>> {
        Ok(Vec::new())
    }
}

/// `run` itself.
impl Dialect for () {}

impl Run {
    /// `None` after a dry run.
    pub fn prepare(
        mut self,
        arguments: &[OsString],
        dialect: &mut impl Dialect,
    ) -> Result<Option<Launch>> {
        let programs = programs::parse(self.program, arguments)?;
        let own_name = Path::new(&programs[0].argv[0]).file_name().unwrap_or_default();
        let (hosts, mapping) = self.hosts.read()?;
        let pmix_library = self.pmix_library.or(variable("STANCHION_PMIX_LIBRARY").map(Into::into));
        let mut job = JobSpec {
            id: JobId(uuid::Uuid::new_v4()),
            name: self.name.unwrap_or_else(|| own_name.to_string_lossy().into_owned()),
            programs,
            hosts,
            mapping,
            binding: Binding {
                to: self.bind_to,
                cpus_per_rank: self.cpus_per_rank,
                gpus_per_rank: self.gpus_per_rank,
                dealing: None,
            },
            reports_bindings: self.report_bindings,
            reports_exits: self.report_exits,
            stdin: if input::is_null() { StdinTo::Nobody } else { self.stdin },
            stdin_replay: self.stdin_replay,
            tuning: !self.no_tuning,
            standby: self.standby,
            pmix_library: pmix_library.map(std::path::absolute).transpose()?.map(Into::into),
            ..JobSpec::default()
        };
        let mut settings = self.hosts.settings(self.log_level)?;
        dialect.settings(&mut settings);
        dialect.shape(&mut job, &mut self.policy, (!self.dry_run).then_some(&settings))?;
        self.policy.apply(&mut job)?;
        self.checkpointing.apply(&mut job)?;
        if let StdinTo::Rank(rank) = self.stdin {
            ensure!(
                rank.0 < job.size(),
                "--stdin names rank {rank}, but the last is {}",
                job.size() - 1
            );
        }
        let launcher = dialect.arrange(&mut job, &settings.launch)?;
        self.state.apply(&mut job);
        let is_staged = self.stage || !self.stage_file.is_empty();
        ensure!(
            self.stage_file.is_empty()
                || job
                    .checkpoints
                    .files
                    .as_ref()
                    .is_none_or(|files| files.pattern.starts_with('/')),
            "--stage-file gives the ranks a working directory that ends with the job, so \
             --checkpoint-files must be an absolute path"
        );
        // Only the head has the files to send.
        job.launch_through_tree &= !is_staged;
        let is_slurm = launcher.as_ref().is_some_and(|launcher| launcher.name() == "slurm");
        job.env = environment::forwarded(is_slurm);
        let is_joined = launcher.as_ref().is_some_and(|launcher| launcher.name() == join::NAME);
        job.limits = (!is_joined).then(limits::read_limits);
        dialect.narrow_environment(&mut job);
        let drill = self.inject.map(|path| inject::read(&path, &job)).transpose()?;
        if self.dry_run {
            return dry_run::print(&job, launcher.as_deref()).map(|()| None);
        }

        let claim = self.checkpointing.claim_directory(&mut job)?;
        if let Some(launcher) = &launcher {
            settings.net.check()?;
            settings.absent = launcher.absent(&job.hosts);
            let bundle = is_staged.then(|| Bundle::pack(&job, &self.stage_file));
            settings.bundle = bundle.transpose()?.map(Into::into);
        }
        let means_to_survive = job.recovery.on_failure != OnFailure::Abort;
        if let Some(warning) =
            launcher.filter(|_| means_to_survive).and_then(|launcher| launcher.warning())
        {
            eprintln!("stanchion: {warning}");
        }
        if let Some(dir) = &self.log_dir {
            let is_writable = || Ok(rustix::fs::access(dir, rustix::fs::Access::WRITE_OK)?);
            let made = std::fs::create_dir_all(dir).and_then(|()| is_writable());
            made.with_context(|| format!("cannot write logs to {dir:?}"))?;
        }
        let audience = self.watching.open(&mut job, self.log_dir.as_deref(), is_slurm)?;
        let rules = dialect.rules(&job)?;
        ensure!(
            job.journalling == Journalling::Off || rules.is_empty(),
            "with --state-dir, --detach or --head-failover, only --label and --log-dir can lay out the output"
        );
        let events = self.events.as_deref().map(EventFile::create).transpose()?;
        let state = self.state.open(&job, events.as_ref().map(EventFile::path))?;
        let events = match (events, &state) {
            (None, Some(state)) => Some(EventFile::append(&state.events)?),
            (events, _) => events,
        };
        let is_requeued = std::env::var("SLURM_RESTART_COUNT").is_ok_and(|count| count != "0");
        let console = ConsoleOptions {
            label: self.label,
            log_dir: self.log_dir,
            events,
            rules,
            appends: self.checkpointing.resume || is_requeued,
            is_muted: false,
        };
        Ok(Some(Launch {
            job,
            settings,
            console,
            drill,
            audience,
            claim,
            state,
            ..Launch::default()
        }))
    }
}
