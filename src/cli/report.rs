//! `stanchion report`: what failed, why, and the time that it cost.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use stanchion_protocol::{Command, Event};

use super::jobs::{JobName, StateRoot, status};
use super::table;
use super::values::spare_input;
use crate::control::{Address, Client};
use crate::events;
use crate::report::{self, Failure, Report, Spent};

#[derive(Args)]
#[command(mut_arg("job", |job| job.value_name("JOB|EVENTS-FILE")
    .help("The name or id of a job that runs or has a state directory, or a file that --events has written")))]
pub struct ReportArgs {
    #[command(flatten)]
    job: JobName,
    /// Also write a page with a timeline by host and epoch
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Source {
    events: Vec<Event>,
    file: Option<PathBuf>,
    /// Of a job that runs.
    age: Option<f64>,
}

impl ReportArgs {
    pub fn run(&self) -> Result<()> {
        let Source { events, file, age } = self.source()?;
        let report = Report::new(&events, age)?;
        if let Some(path) = &self.html {
            write_page(path, &report::page(&report, &events), file.as_deref())?;
        }
        if self.json {
            return Ok(table::print_json(&report)?);
        }
        writeln!(io::stdout(), "{}\n", report.summary())?;
        table::print(Spent::HEADING, report.seconds.rows())?;
        if !report.failures.is_empty() {
            table::blank_line()?;
            table::print(Failure::HEADING, report.failures.iter().map(Failure::row))?;
        }
        Ok(())
    }

    fn source(&self) -> Result<Source> {
        if let Some(name) = self.job.job.as_ref().filter(|name| means_file(name, &self.job.states))
        {
            return read_file(name.into());
        }
        if let Some(address) = self.job.answering()? {
            return ask_job(&address);
        }
        let (dir, job) = self.job.find_state().map_err(|error| {
            anyhow!(
                "you have no running job{}, and {error:#}\n  for a report on any other job, run it \
                 with `--events FILE` and name that file",
                self.job.named()
            )
        })?;
        let (file, id) = (events::kept(&dir), job.id.short());
        ensure!(
            file.is_file(),
            "the events of job {id} are not in {file:?}; if you have a copy, name it"
        );
        // A later job with the same `--events` has moved them to a numbered file.
        for file in [file.clone()].into_iter().chain(events::list_numbered_files(&file)) {
            let mut source = read_file(file)?;
            source.events.retain(|event| event.job == job.id);
            if !source.events.is_empty() {
                return Ok(source);
            }
        }
        bail!("the events of job {id} are not in {file:?}, which another job has used since")
    }
}

fn read_file(file: PathBuf) -> Result<Source> {
    Ok(Source { events: report::read_events(&file)?, file: Some(file), age: None })
}

fn ask_job(address: &Address) -> Result<Source> {
    let (age, mut events) = (status(address, &Command::Summary)?.seconds, Vec::new());
    let keep = |event| {
        events.push(event);
        Ok(())
    };
    Client::connect(address, None)?.ask_and_listen(&Command::Events { follow: false }, keep)?;
    Ok(Source { events, file: None, age: Some(age) })
}

/// A job is named after its program by default, so a file of that name may be the program.
fn means_file(name: &str, states: &StateRoot) -> bool {
    Path::new(name).exists()
        && !states.folders().any(|dir| dir.description().is_ok_and(|job| job.name == name))
        && !states.jobs().iter().any(|(_, job)| job.name == name)
}

pub fn write_page(path: &Path, page: &str, source: Option<&Path>) -> Result<()> {
    spare_input("--html", path, source)?;
    ensure!(
        report::html::may_overwrite(path),
        "--html would overwrite {}, which is not a page of stanchion's",
        path.display()
    );
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}
