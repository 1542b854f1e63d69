//! `torchrun`: on one host, on hosts that Stanchion logs in to, or on hosts that each run this
//! command and join.

mod logs;
mod options;
mod rendezvous;

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use stanchion_protocol::{HostSpec, JobSpec, MAX_RANKS, OnFailure, Program, Reach};

use self::logs::Logs;
use self::options::Options;
use self::rendezvous::Rendezvous;
use super::words::{print_help, setting};
use super::{Next, as_run, tool_named};
use crate::cli::policy::Policy;
use crate::cli::programs::working_directory;
use crate::cli::run::Dialect;
use crate::launch::join::{self, Application, Gathered, Names, gathering, member, secret};
use crate::launch::{LaunchOptions, Launcher};
use crate::net::Endpoint;
use crate::node::bootstrap::Settings;
use crate::os::{self, topology};
use crate::streams::layout::Rule;
use crate::text::{number, variable};

const USAGE: &str = "torchrun [OPTIONS] SCRIPT [ARGS]";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Alone,
    /// On Stanchion's own `--hosts`, of which `--nnodes` may ask for only some.
    LoggingIn {
        is_counted: bool,
    },
    Joining,
}

struct Translation {
    start: Start,
    rendezvous: Rendezvous,
    /// This host's.
    application: Application,
    role: Option<String>,
    local_addr: Option<String>,
    logs: Logs,
    endpoint: Option<Endpoint>,
    names: Names,
    vacant: HashSet<String>,
}

pub fn prepare(own_path: &Path, arguments: &[OsString]) -> Result<Next> {
    let options = Options::read(arguments)?;
    if options.switch("help")? {
        return print_help(USAGE, &options::help());
    }
    let (python, rendezvous) = (python(own_path), Rendezvous::read(&options)?);
    let argv = command(&options, &python)?;
    let ranks = ranks_per_host(&options, &python)?;
    let run = run_options(&options, &rendezvous, ranks)?;
    let start =
        if ["hosts", "hostfile", "rankfile", "launcher"].iter().any(|own| options.has_own(own)) {
            Start::LoggingIn { is_counted: options.raw("nnodes").is_some() }
        } else if rendezvous.terms.most == 1 {
            Start::Alone
        } else {
            Start::Joining
        };
    let (number, terms) = (rendezvous.number, rendezvous.terms.clone());
    ensure!(
        number.is_none_or(|number| number < terms.most),
        "--node-rank must be less than --nnodes, which is {}",
        terms.most
    );
    let wdir = working_directory(None)?.into();
    let program = Program { argv: argv.clone(), ranks, wdir, ..Program::default() };
    let application = Application { name: os::host_name(), number, terms, program };
    let (logs, mut endpoint) = (Logs::read(&options)?, None);
    let outlives_head = ["state-dir", "head-failover", "detach"].map(|own| options.has_own(own));
    ensure!(
        start != Start::Joining || !outlives_head.contains(&true),
        "hosts that join depend on their leader's command, so --state-dir, --head-failover and \
         --detach need --hosts"
    );
    if start == Start::Joining && !options.has_own("dry-run") {
        let (key, meeting, is_leader) =
            (secret::read()?, &rendezvous.meeting, rendezvous.is_leader());
        if is_leader.unwrap_or_else(|| meeting.is_here()) {
            endpoint = meeting.open(&key)?;
        }
        if endpoint.is_none() {
            ensure!(is_leader != Some(true), "{meeting} is in use; choose another port");
            return member::join(meeting, &key, application).map(Next::Exit);
        }
    }
    let mut translation = Translation {
        start,
        rendezvous,
        application,
        role: options.text("role")?.map(Into::into),
        local_addr: options.text("local-addr")?.map(Into::into),
        logs,
        endpoint,
        names: Names::default(),
        vacant: HashSet::new(),
    };
    let mut next = as_run(&run, &argv, &mut translation)?;
    if let (Next::Run(launch), Some(endpoint)) = (&mut next, translation.endpoint) {
        let Translation { rendezvous: Rendezvous { terms, .. }, names, vacant, .. } = translation;
        let gives_up_port = launch.job.torch.master_port.is_some();
        launch.gathered = Some(Gathered { endpoint, terms, names, vacant, gives_up_port });
    }
    Ok(next)
}

/// torchrun uses the Python that it is installed in, so a link beside one uses that.
fn python(own_path: &Path) -> OsString {
    let beside = tool_named(own_path).map(|_| own_path.with_file_name("python3"));
    let beside = beside.filter(|python| python.components().count() > 1 && python.is_file());
    let chosen = variable("PYTHON_EXEC");
    let beside = beside.and_then(|python| std::path::absolute(python).ok());
    chosen.or(beside.map(PathBuf::into_os_string)).unwrap_or("python3".into())
}

fn command(options: &Options, python: &OsString) -> Result<Vec<OsString>> {
    ensure!(!options.command.is_empty(), "no script is given; see --help");
    let (is_module, is_bare) = (options.switch("module")?, options.switch("no-python")?);
    let before: &[OsString] = match (options.switch("run-path")?, is_bare, is_module) {
        (false, true, false) => &[],
        (false, false, true) => &[python.clone(), "-u".into(), "-m".into()],
        (false, true, true) => anyhow::bail!("--no-python leaves no use for --module"),
        _ => &[python.clone(), "-u".into()],
    };
    Ok([before, &options.command].concat())
}

fn ranks_per_host(options: &Options, python: &OsString) -> Result<u32> {
    let cpus = || Ok(topology::Topology::read()?.threads().len() as u32);
    let kind = options.required_text("nproc-per-node")?.unwrap_or("1");
    let module = match kind {
        "cpu" => return cpus(),
        "auto" if !topology::has_accelerator() => return cpus(),
        "auto" => "getattr(torch, 'accelerator', torch.cuda)",
        "gpu" => "torch.cuda",
        "xpu" => "torch.xpu",
        count => return number("--nproc-per-node", count, 1..=MAX_RANKS),
    };
    // Only PyTorch knows which devices it can use.
    let script = format!("import torch; print({module}.device_count())");
    let asked = Command::new(python).args(["-c", &script]).stderr(Stdio::inherit()).output();
    let answer = asked.ok().and_then(|output| {
        String::from_utf8_lossy(&output.stdout).lines().last()?.parse::<u32>().ok()
    });
    match answer
        .with_context(|| format!("{python:?} cannot count the devices for --nproc-per-node"))?
    {
        0 if kind == "auto" => cpus(),
        0 => anyhow::bail!("--nproc-per-node is {kind}, but PyTorch finds none"),
        count => Ok(count),
    }
}

fn run_options(options: &Options, rendezvous: &Rendezvous, ranks: u32) -> Result<Vec<OsString>> {
    let script = Path::new(&options.command[0]).file_name().unwrap_or_default();
    let mut run = vec![setting("--name", script.display().to_string())];
    run.push("--grace=30s".into());
    let restarts = options.number("max-restarts", 0..=u32::MAX)?;
    let is_elastic = rendezvous.terms.least < rendezvous.terms.most;
    if restarts.is_some_and(|count| count > 0) || is_elastic {
        run.push("--on-failure=restart".into());
    }
    // With a policy of Stanchion's comes its budget, and otherwise torchrun's.
    if restarts.is_some() || !options.has_own("on-failure") {
        run.push(setting("--max-restarts", restarts.unwrap_or(0).to_string()));
    }
    let has_threads =
        std::env::var_os("OMP_NUM_THREADS").is_some() || options.has_own("cpus-per-rank");
    if ranks > 1 && !has_threads {
        run.push("--env=OMP_NUM_THREADS=1".into());
    }
    run.extend(options.own.iter().cloned());
    Ok(run)
}

impl Translation {
    /// Waits for the other hosts, and makes them the job's.
    fn seat_members(&mut self, job: &mut JobSpec, policy: &mut Policy) -> Result<u32> {
        let (own, Rendezvous { meeting, terms, .. }) = (self.application.clone(), &self.rendezvous);
        let mut members = vec![own.clone()];
        if let Some(endpoint) = &self.endpoint {
            (members, self.names) =
                gathering::gather(meeting, endpoint, own.clone(), policy.spares)?;
        }
        while members.len() < terms.most as usize {
            let name = self.names.give(&format!("node-{}", members.len()));
            self.vacant.insert(name.clone());
            members.push(Application { name, ..own.clone() });
        }
        let host = |Application { name, program, .. }: &Application| {
            let slots = Some(program.ranks);
            HostSpec { slots, max_slots: slots, ..HostSpec::named(name) }
        };
        job.hosts = members.iter().map(host).collect();
        job.hosts[0].reach = Reach::Local;
        policy.spares = members.len() as u32 - terms.most;
        policy.wait_for_hosts.get_or_insert(meeting.patience);
        let programs = members[..terms.most as usize].iter().map(|member| &member.program);
        let is_alike =
            |other: &Program| other.argv == own.program.argv && other.wdir == own.program.wdir;
        if !programs.clone().all(is_alike) {
            ensure!(
                terms.least == terms.most,
                "with --nnodes MIN:MAX, all hosts need the same script, arguments and working directory"
            );
            let first = job.programs.remove(0);
            let own_wdir = |program: &Program| match first.wdir == own.program.wdir {
                true => program.wdir.clone(),
                false => first.wdir.clone(),
            };
            let part = |program: &Program| Program {
                env: first.env.clone(),
                wdir: own_wdir(program),
                ..program.clone()
            };
            job.programs = programs.clone().map(part).collect();
        }
        let mut sizes: Vec<_> = programs.map(|program| program.ranks).collect();
        sizes.sort_unstable();
        Ok(sizes[..terms.least as usize].iter().copied().fold(0, u32::saturating_add))
    }
}

impl Dialect for Translation {
    fn settings(&self, settings: &mut Settings) {
        if self.start == Start::Joining {
            settings.launch =
                LaunchOptions { launcher: Some(join::NAME.into()), ssh_command: None };
            settings.net.loopback_only = self.rendezvous.meeting.loopback().is_some();
        }
    }

    fn shape(
        &mut self,
        job: &mut JobSpec,
        policy: &mut Policy,
        _: Option<&Settings>,
    ) -> Result<()> {
        let (each, terms) = (self.application.program.ranks, self.rendezvous.terms.clone());
        let mut least = terms.least.saturating_mul(each);
        if self.start == Start::Joining {
            least = self.seat_members(job, policy)?;
        } else {
            policy.per_host.get_or_insert(each);
        }
        if self.start == Start::Alone {
            job.hosts =
                vec![HostSpec { reach: Reach::Embedded, ..HostSpec::named(os::host_name()) }];
        } else if self.start == (Start::LoggingIn { is_counted: true }) {
            let count = job.hosts.len() as u32;
            ensure!(terms.least <= count, "--nnodes needs {} hosts, not {count}", terms.least);
            policy.spares = policy.spares.max(count.saturating_sub(terms.most));
        }
        if terms.least < terms.most {
            policy.min_ranks.get_or_insert(least);
        }
        let Rendezvous { meeting, number, names_host, names_port, .. } = &self.rendezvous;
        let is_static = number.is_some();
        // Rank 0 stays on this host, unless Stanchion has chosen the hosts.
        if !matches!(self.start, Start::LoggingIn { .. }) || *names_host && is_static {
            job.torch.master_addr =
                if is_static { Some(meeting.host.clone()) } else { self.local_addr.clone() };
        }
        let keeps_port = match self.start {
            // A host that returns needs the endpoint.
            Start::Joining => policy.on_failure == OnFailure::Abort,
            _ => *names_port,
        };
        job.torch.master_port = (is_static && keeps_port).then_some(meeting.port);
        (job.torch.role, job.torch.run_id) = (self.role.clone(), Some(terms.id));
        Ok(())
    }

    fn arrange(
        &self,
        job: &mut JobSpec,
        options: &LaunchOptions,
    ) -> Result<Option<Box<dyn Launcher>>> {
        match self.start {
            Start::Joining => Ok(Some(Box::new(join::Join))),
            _ => options.arrange(job),
        }
    }

    /// Each host was given its own by whoever started it.
    fn narrow_environment(&self, job: &mut JobSpec) {
        if !matches!(self.start, Start::LoggingIn { .. }) {
            (job.env, job.uses_host_env) = (Vec::new(), true);
        }
    }

    fn rules(&self, job: &JobSpec) -> Result<Vec<Rule>> {
        self.logs.rules(job)
    }
}
