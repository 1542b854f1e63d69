//! The command line.

pub mod checkpointing;
mod checkpoints;
mod clean;
mod dialects;
mod doctor;
mod dry_run;
mod hosts;
mod info;
mod jobs;
mod manuals;
mod migrate;
mod operator;
mod plan;
pub mod policy;
mod programs;
mod ps;
mod report;
mod restart_files;
mod resume;
mod run;
mod sensors;
pub mod sim;
mod state;
mod table;
mod top;
pub mod values;
mod watching;

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use stanchion_protocol::{HostId, Term, exit};

use crate::launch::{shapes, slurm};
use crate::node;
use crate::node::failover::attach::Follower;
use crate::store::state_dir::StateDir;

/// Runs MPI and other parallel programs, and keeps them alive when ranks or hosts fail.
#[derive(Parser)]
#[command(name = "stanchion", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job
    #[command(args_override_self = true, override_usage = run::USAGE)]
    Run(Box<run::Run>),
    #[command(flatten)]
    Dialect(dialects::Tool),
    #[command(flatten)]
    Operator(operator::Operator),
    /// Show a job's output from where the last reader left off, and exit with its status
    Attach(jobs::JobName),
    /// Show a job's hosts, ranks and latest events, live
    Top(top::Top),
    /// List the checkpoints in a directory
    Checkpoints(checkpoints::Checkpoints),
    /// Say what failed in a job, why, and where its time went
    Report(report::ReportArgs),
    /// Rehearse failures on a simulated cluster
    Sim(sim::SimArgs),
    /// Say how many spares a long job should keep, and how often it should checkpoint
    Plan(Box<plan::PlanArgs>),
    /// Check that hosts can run a job: login, binary, version and network
    Doctor(doctor::Doctor),
    /// Show the components of this build, and which can be used here
    Info(info::Info),
    #[command(flatten)]
    Manual(manuals::Manual),
    /// A daemon starts this when it has claimed a term.
    #[command(hide = true)]
    Head {
        term: u32,
        host: u32,
        #[arg(action = clap::ArgAction::Set)]
        by_offer: bool,
        dir: std::path::PathBuf,
    },
    /// A launcher starts this on each host.
    #[command(hide = true)]
    Daemon(WhichHost),
    /// A launcher starts this, with a daemon's words after it, to count a host's cores.
    #[command(hide = true)]
    Shape {
        daemon: String,
        #[command(flatten)]
        host: WhichHost,
    },
    /// A daemon starts this for ranks that speak PMIx.
    #[command(hide = true)]
    PmixHelper { socket: i32 },
}

#[derive(clap::Args)]
struct WhichHost {
    #[arg(long, required_unless_present = "ids")]
    id: Option<u32>,
    #[arg(long)]
    ids: Option<String>,
}

/// Does what the process's arguments say, and returns its exit status.
pub fn main() -> u8 {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    dialects::name_the_tool(&mut arguments);
    let (outcome, on_error) = match Cli::parse_from(&arguments).command {
        Command::Run(run) => match run.prepare(&arguments, &mut ()) {
            Ok(Some(launch)) => (node::head::run(launch), exit::FAILED),
            other => (other.map(|_| 0), exit::USAGE),
        },
        Command::Dialect(tool) => match tool.prepare(&arguments) {
            Ok(dialects::Next::Run(launch)) => (node::head::run(*launch), exit::FAILED),
            Ok(dialects::Next::Exit(status)) => return status,
            Err(error) => (Err(error), exit::USAGE),
        },
        Command::Operator(operator) => (operator.run().map(|()| 0), exit::FAILED),
        Command::Top(top) => (top.run().map(|()| 0), exit::FAILED),
        Command::Checkpoints(listing) => (listing.run().map(|()| 0), exit::FAILED),
        Command::Attach(name) => (
            name.find_state().and_then(|(dir, job)| Follower::new(dir, job, None).follow()),
            exit::FAILED,
        ),
        Command::Head { term, host, by_offer, dir } => (
            node::failover::succeed(StateDir(dir), Term(term), HostId(host), by_offer),
            exit::FAILED,
        ),
        Command::Manual(manual) => {
            (manual.print(Cli::command()).map(|()| 0).map_err(Into::into), exit::FAILED)
        }
        Command::Report(report) => (report.run().map(|()| 0), exit::FAILED),
        Command::Plan(plan) => match plan.question() {
            Ok(question) => (plan.run(&question).map(|()| 0), exit::FAILED),
            Err(error) => (Err(error), exit::USAGE),
        },
        Command::Sim(sim) => (sim.run(), exit::USAGE),
        Command::Doctor(doctor) => (doctor.run(), exit::USAGE),
        Command::Info(info) => (info.run().map(|()| 0), exit::FAILED),
        Command::PmixHelper { socket } => {
            (crate::pmi::run_pmix_helper(socket).map(|()| 0), exit::FAILED)
        }
        Command::Daemon(host) => (daemon_id(host).map(node::daemon::run), exit::USAGE),
        Command::Shape { host, .. } => {
            (daemon_id(host).and_then(shapes::answer).map(|()| 0), exit::FAILED)
        }
    };
    outcome.unwrap_or_else(|error| {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) || error.chain().count() > 1 {
            _ = writeln!(io::stderr(), "stanchion: {error:#}");
        }
        on_error
    })
}

fn daemon_id(WhichHost { id, ids: table }: WhichHost) -> Result<HostId> {
    let by_node = || slurm::host_id(&table?, &std::env::var("SLURMD_NODENAME").ok()?);
    id.map(HostId).or_else(by_node).context("SLURMD_NODENAME names none of the job's hosts")
}
