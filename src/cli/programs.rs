//! The programs of a job: `[OPTIONS] PROGRAM [ARGS]`, one after another with `:` between them.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{StringValueParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Args, Parser};
use stanchion_protocol::{MAX_RANKS, Program, Variables};

use crate::text::split_at_equals;

#[derive(Args)]
pub struct ProgramOptions {
    /// Ranks of this program [default: the slots given, else 1]
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = ranks_of_program(), help_heading = "Each program")]
    ranks: Option<u32>,
    /// Set a variable; without a value, pass on one that would stay behind
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = "Each program")]
    env: Vec<OsString>,
    /// The working directory [default: this one]
    #[arg(long, value_name = "DIR", help_heading = "Each program")]
    wdir: Option<PathBuf>,
    /// The program and its arguments. A `:` starts the next program, unless `--` came before it
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

/// `-np 2` reads as `-n p`.
fn ranks_of_program() -> impl TypedValueParser<Value = u32> {
    StringValueParser::new().try_map(|text| match text.parse() {
        Ok(count @ 1..=MAX_RANKS) => Ok(count),
        _ if text == "p" => Err("write -n in place of -np, or use `stanchion mpirun`".into()),
        _ => Err(format!("it is no number from 1 to {MAX_RANKS}")),
    })
}

/// A program after the first. Options of the whole job go before the first program.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
#[command(
    override_usage = "stanchion run [JOB OPTIONS] PROGRAM : [-n N] [--env NAME=VALUE] [--wdir DIR] PROGRAM"
)]
struct NextProgram {
    #[command(flatten)]
    options: ProgramOptions,
}

/// All the programs. `arguments` are those from which `first` was parsed.
pub fn parse(first: ProgramOptions, arguments: &[OsString]) -> Result<Vec<Program>> {
    let (mut programs, mut options) = (Vec::new(), first);
    loop {
        let start = arguments.len() - options.words.len();
        let mut words = arguments[start..].iter().take_while(|word| *word != "--");
        let colon = words.position(|word| word == ":").map(|at| start + at);
        let colon = colon.filter(|_| arguments[start - 1] != "--");
        let argv = arguments[start..colon.unwrap_or(arguments.len())].to_vec();
        ensure!(argv.first().is_some_and(|name| !name.is_empty()), "a program's name is missing");
        let wdir = working_directory(options.wdir)?;
        let env =
            options.env.iter().map(|setting| variable(setting)).collect::<Result<Variables>>()?;
        programs.push(Program { argv, ranks: options.ranks.unwrap_or(0), env, wdir: wdir.into() });
        let Some(colon) = colon else { return Ok(programs) };
        options = after_colon(&arguments[colon + 1..])?;
    }
}

fn after_colon(arguments: &[OsString]) -> Result<ProgramOptions> {
    let error = match NextProgram::try_parse_from(arguments) {
        Ok(next) => return Ok(next.options),
        Err(error) => error,
    };
    ensure!(
        error.kind() != ErrorKind::MissingRequiredArgument,
        "no program follows the `:`; put `--` before a program that takes `:` as an argument"
    );
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(option)) = error.get(ContextKind::InvalidArg)
    {
        let run = super::run::Run::augment_args(clap::Command::default());
        let mut known = run.get_arguments().filter_map(clap::Arg::get_long);
        ensure!(
            !known.any(|long| option.strip_prefix("--") == Some(long)),
            "{option} is for the whole job, so it goes before the first program; after a `:` only \
             -n, --env and --wdir may follow"
        );
    }
    error.exit()
}

/// Absolute, and the current one by default.
pub fn working_directory(wdir: Option<PathBuf>) -> Result<PathBuf> {
    match wdir {
        Some(wdir) if wdir.is_absolute() => Ok(wdir),
        wdir => {
            let here = current_dir().context("the current directory is gone; give --wdir")?;
            Ok(here.join(wdir.unwrap_or_default()).components().collect())
        }
    }
}

/// As the shell spells it, which is likelier than the real path to hold on other hosts.
fn current_dir() -> Option<PathBuf> {
    let identity = |path: &Path| path.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    let real = std::env::current_dir().ok()?;
    let spelled = std::env::var_os("PWD").map(PathBuf::from);
    Some(
        spelled
            .filter(|path| path.is_absolute() && identity(path) == identity(&real))
            .unwrap_or(real),
    )
}

fn variable(setting: &OsStr) -> Result<(OsString, OsString)> {
    let (name, value) = split_at_equals(setting);
    ensure!(!name.is_empty(), "--env {setting:?} has no name");
    let value = value.map(OsString::from).or_else(|| std::env::var_os(name));
    Ok((
        name.into(),
        value.with_context(|| format!("--env {name:?} has no value, and is not set here"))?,
    ))
}
