//! `mpiexec` and `mpirun`. Each takes both families' options, and follows the defaults of the family
//! that the command line was written for.

mod hosts;
mod mapping;
mod options;
mod output;
mod reading;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use stanchion_protocol::{HostId, JobSpec, MAX_RANKS, Peer, Program, Reach};

use self::hosts::Hosts;
use self::mapping::Mapper;
use self::options::{Meaning, Scope, Which};
use self::output::Streams;
use self::reading::{Given, Line};
use super::words::{print_help, print_version, setting, text};
use super::{Next, as_run};
use crate::cli::policy::Policy;
use crate::cli::programs::working_directory;
use crate::cli::run::Dialect;
use crate::launch::reach::is_this_machine;
use crate::launch::{LaunchOptions, Launcher};
use crate::node::bootstrap::Settings;
use crate::streams::layout::Rule;
use crate::text::{number, quoted, split_at_equals};

const USAGE: &str = "mpiexec|mpirun [OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]...";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Hydra,
    OpenMpi,
}

/// What is set for the whole job, or for one program.
#[derive(Default)]
struct Surroundings {
    env: BTreeMap<OsString, OsString>,
    /// The launcher's variables that are passed on: all if the inner value is `None`.
    forwarded: Option<Option<Vec<String>>>,
}

#[derive(Default)]
struct Part {
    argv: Vec<OsString>,
    ranks: u32,
    wdir: Option<PathBuf>,
    surroundings: Surroundings,
}

#[derive(Default)]
struct Translation {
    family: Family,
    /// Options for `run`.
    run: Vec<OsString>,
    parts: Vec<Part>,
    shared: Surroundings,
    hosts: Hosts,
    mapper: Mapper,
    streams: Streams,
}

pub fn prepare(by_name: Family, arguments: &[OsString]) -> Result<Next> {
    let line = Line::read(arguments)?;
    for given in &line.options {
        match given.meaning {
            Meaning::Help => return print_help(USAGE, &options::help()),
            Meaning::Version => return print_version(),
            _ => {}
        }
    }
    let (family, count) = (line.family(by_name), line.programs.len());
    let name = line.programs.first().context("no program is given; see --help")?[0].clone();
    let parts = line.programs.into_iter().map(|argv| Part { argv, ..Part::default() }).collect();
    let mut translation = Translation { family, parts, ..Translation::default() };
    translation.read_variables(&line.options)?;
    for Given { origin, meaning, values, program } in &line.options {
        ensure!(*program < count, "{origin} has no program after it");
        translation.take(*meaning, values, *program).context(origin.clone())?;
    }
    let options = [translation.run.clone(), line.own].concat();
    as_run(&options, &[name], &mut translation)
}

fn is_on(value: &OsStr) -> bool {
    !["", "0", "f", "false", "n", "no", "disabled"]
        .iter()
        .any(|off| value.eq_ignore_ascii_case(off))
}

impl Translation {
    /// They come first, so that options outrank them.
    fn read_variables(&mut self, given: &[Given]) -> Result<()> {
        let has = |meaning| given.iter().any(|given| given.meaning == meaning);
        let names_hosts = has(Meaning::Hosts) || has(Meaning::HostFile);
        for (name, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
            let Some(name) = name.to_str() else { continue };
            let is_it = |(known, family, _): &&(&str, Option<Family>, _)| {
                *known == name && family.is_none_or(|family| family == self.family)
            };
            let parameter = name.strip_prefix("OMPI_MCA_").or(name.strip_prefix("PRTE_MCA_"));
            let parameter = parameter.filter(|_| self.family == Family::OpenMpi);
            let meaning = options::VARIABLES.iter().find(is_it).map(|(.., meaning)| *meaning);
            match (meaning.or(parameter.and_then(options::launcher_parameter)), parameter) {
                (Some(Meaning::HostFile), _) if names_hosts => Ok(()),
                (_, Some(parameter)) => self.steer(parameter, &value),
                (Some(meaning), _) => self.take(meaning, &[value], 0),
                (None, None) => continue,
            }
            .context(name.to_owned())?;
        }
        Ok(())
    }

    fn pass(&mut self, option: &str, value: impl AsRef<OsStr>) {
        self.run.push(setting(format!("--{option}"), value));
    }

    /// Follows an MCA parameter, if it is meant for the launcher.
    fn steer(&mut self, name: &str, value: &OsStr) -> Result<()> {
        match options::launcher_parameter(name) {
            Some(
                switch @ (Meaning::Oversubscribe(_)
                | Meaning::ThreadsAsCores
                | Meaning::Tag
                | Meaning::Run("report-bindings")),
            ) if is_on(value) => self.take(switch, &[], 0),
            Some(Meaning::Oversubscribe(_) | Meaning::ThreadsAsCores | Meaning::Tag) => Ok(()),
            Some(Meaning::Run("report-bindings")) => Ok(()),
            // Stanchion cannot choose among agents, as in `ssh : rsh`, and takes the first.
            Some(agent @ Meaning::Run("ssh-command")) => {
                let first = text(value)?.split(" : ").next().unwrap_or_default();
                // Containers without ssh name these, so that mpirun starts at all.
                match ["", "false", "/bin/false", "sh"].contains(&first) {
                    true => Ok(()),
                    false => self.take(agent, &[first.into()], 0),
                }
            }
            Some(meaning) => self.take(meaning, &[value.into()], 0),
            None if options::steers_launch(name) => {
                bail!("the parameter {} is not supported", quoted(name))
            }
            None => Ok(()),
        }
    }

    fn take(&mut self, meaning: Meaning, values: &[OsString], program: usize) -> Result<()> {
        let value = values.first().cloned().unwrap_or_default();
        let count = || number("it", text(&value)?, 1..=MAX_RANKS);
        let part = &mut self.parts[program];
        match meaning {
            Meaning::Nothing | Meaning::Help | Meaning::Version | Meaning::ProgramFile => {}
            Meaning::Run(option) if values.is_empty() => {
                self.run.push(format!("--{option}").into())
            }
            Meaning::Run("per-host") => self.pass("per-host", count()?.to_string()),
            Meaning::Run("ssh-command") => self.hosts.ssh_command = Some(text(&value)?.into()),
            Meaning::Run(option) => self.pass(option, value),
            Meaning::Ranks => part.ranks = count()?,
            Meaning::Wdir => part.wdir = Some(value.into()),
            Meaning::Env => part.surroundings.set(&value, &values[1])?,
            Meaning::GlobalEnv => self.shared.set(&value, &values[1])?,
            Meaning::Export => {
                let scope = if program == 0 { &mut self.shared } else { &mut part.surroundings };
                scope.export(&value)?;
            }
            Meaning::Forward(scope, which) => {
                let names = text(&value)?.split(',').map(|name| name.trim().to_owned());
                let scope =
                    if scope == Scope::Job { &mut self.shared } else { &mut part.surroundings };
                scope.forwarded = Some((which != Which::All).then(|| names.collect()));
            }
            Meaning::Mca => {
                let name = text(&value)?;
                let scope = if program == 0 { &mut self.shared } else { &mut part.surroundings };
                if options::launcher_parameter(name).is_none() {
                    scope.set(format!("OMPI_MCA_{name}").as_ref(), &values[1])?;
                }
                self.steer(name, &values[1])?;
            }
            Meaning::Hosts => self.hosts.add_list(text(&value)?, program)?,
            Meaning::HostFile => self.hosts.set_file(value.as_ref())?,
            Meaning::RankFile => self.mapper.rank_file = Some(value.into()),
            Meaning::OnePerHost => self.pass("per-host", "1"),
            Meaning::PerSocket => {
                self.mapper.map_by(&format!("ppr:{}:socket", count()?), self.family)?
            }
            Meaning::CpusPerRank => self.mapper.cores_per_rank = Some(count()?),
            Meaning::ThreadsAsCores => self.mapper.counts_threads = true,
            Meaning::Oversubscribe(is_allowed) => self.mapper.oversubscribe = Some(is_allowed),
            Meaning::MapBy => self.mapper.map_by(text(&value)?, self.family)?,
            Meaning::RankBy => self.mapper.rank_by(text(&value)?)?,
            Meaning::BindTo => self.mapper.bind_to(text(&value)?)?,
            Meaning::Launcher => self.hosts.set_launcher(text(&value)?)?,
            Meaning::Interface => {
                self.shared.set("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE".as_ref(), &value)?;
                self.pass("interface", value);
            }
            Meaning::Universe => self.hosts.set_universe(text(&value)?)?,
            Meaning::Timeout => match text(&value)?.parse::<i64>() {
                Ok(..=0) => {}
                Ok(seconds) => self.pass("timeout", format!("{seconds}s")),
                Err(_) => self.pass("timeout", value),
            },
            Meaning::FaultTolerance => match text(&value)?.to_ascii_lowercase().as_str() {
                "ulfm" | "mpi" | "true" | "yes" => self.pass("on-failure", "continue"),
                "no" | "none" | "false" => {}
                other => bail!("give ulfm, not {}", quoted(other)),
            },
            Meaning::Survive => self.pass("on-failure", "continue"),
            Meaning::PrependRank => {
                self.run.push("--label".into());
                self.streams.prepend(output::RANK_LABEL.as_ref())?;
            }
            Meaning::PrependPattern => self.streams.prepend(&value)?,
            Meaning::OutPattern => self.streams.redirect(0, &value)?,
            Meaning::ErrPattern => self.streams.redirect(1, &value)?,
            Meaning::Output if !value.eq_ignore_ascii_case("tag") => {
                bail!("only `tag` is supported; for files, see --output-filename and --log-dir")
            }
            Meaning::Tag | Meaning::Output => self.streams.tag(),
            Meaning::OutputFolder => self.streams.copy_to_folder(&value)?,
        }
        Ok(())
    }

    /// The names that the program gets of the launcher's variables, unless it gets all.
    fn forwarded_to<'a>(&'a self, part: &'a Part) -> Option<&'a Vec<String>> {
        part.surroundings.forwarded.as_ref().or(self.shared.forwarded.as_ref())?.as_ref()
    }
}

impl Surroundings {
    fn set(&mut self, name: &OsStr, value: &OsStr) -> Result<()> {
        ensure!(!name.is_empty(), "the variable has no name");
        self.env.insert(name.into(), value.into());
        Ok(())
    }

    /// `NAME=VALUE`, `NAME` or `PREFIX*`.
    fn export(&mut self, word: &OsStr) -> Result<()> {
        match (split_at_equals(word), word.as_encoded_bytes().strip_suffix(b"*")) {
            ((name, Some(value)), _) => self.set(name, value)?,
            (_, Some(start)) => self.env.extend(
                std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(start)),
            ),
            _ => match std::env::var_os(word) {
                Some(value) => self.set(word, &value)?,
                None => eprintln!("stanchion: -x names {word:?}, which is not set"),
            },
        }
        Ok(())
    }
}

impl Dialect for Translation {
    fn settings(&self, settings: &mut Settings) {
        self.hosts.choose_launcher(&mut settings.launch);
        settings.net.loopback_only = settings.launch.is_local();
    }

    /// Neither tool logs in to the machine that it runs on.
    fn arrange(
        &self,
        job: &mut JobSpec,
        options: &LaunchOptions,
    ) -> Result<Option<Box<dyn Launcher>>> {
        let launcher = options.arrange(job)?;
        if launcher.as_ref().is_some_and(|launcher| launcher.name() == "ssh") {
            for (id, host) in (0..).map(HostId).zip(&mut job.hosts) {
                if host.reach == Reach::Remote
                    && is_this_machine(host)
                    && job.tree.parent(id) == Peer::Head
                {
                    host.reach = Reach::Local;
                }
            }
        }
        Ok(launcher)
    }

    fn shape(
        &mut self,
        job: &mut JobSpec,
        policy: &mut Policy,
        settings: Option<&Settings>,
    ) -> Result<()> {
        let program = |part: &Part| {
            let mut env = self.shared.env.clone();
            env.extend(part.surroundings.env.clone());
            let (argv, wdir) = (part.argv.clone(), working_directory(part.wdir.clone())?.into());
            Ok(Program { argv, ranks: part.ranks, env: env.into_iter().collect(), wdir })
        };
        job.stdout_is_terminal = self.family == Family::OpenMpi;
        job.programs = self.parts.iter().map(program).collect::<Result<_>>()?;
        std::mem::take(&mut self.hosts).place(self.family, &self.mapper, job, policy, settings)
    }

    /// As under Hydra, a rank that is passed less still has what its host's daemon was started with.
    fn narrow_environment(&self, job: &mut JobSpec) {
        if self.parts.iter().all(|part| self.forwarded_to(part).is_none()) {
            return;
        }
        let all = std::mem::take(&mut job.env);
        job.uses_host_env = true;
        for (part, program) in self.parts.iter().zip(&mut job.programs) {
            let mut env = match self.forwarded_to(part) {
                None => all.iter().filter(|(name, _)| name != "PWD").cloned().collect(),
                Some(names) => Vec::from_iter(
                    names.iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?))),
                ),
            };
            env.append(&mut program.env);
            program.env = env;
        }
    }

    fn rules(&self, _: &JobSpec) -> Result<Vec<Rule>> {
        Ok(self.streams.rules(self.run.iter().any(|word| word == "--label")))
    }
}
