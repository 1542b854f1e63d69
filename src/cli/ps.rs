//! `stanchion ps`: the user's jobs, and the hosts and ranks of one.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use stanchion_actors::head::span;
use stanchion_protocol::Command;

use super::jobs::{JobName, status};
use super::table;

pub fn list(job: JobName, json: bool) -> Result<()> {
    let statuses = match job.job {
        Some(_) => vec![status(&job.find()?, &Command::Status)?],
        None => {
            let warn = |error| _ = writeln!(std::io::stderr(), "stanchion: {error:#}");
            let (dirs, summaries): (Vec<_>, Vec<_>) =
                job.states.query_jobs(warn).into_iter().unzip();
            let in_full = || dirs.iter().flat_map(|dir| status(dir, &Command::Status)).collect();
            if json || dirs.len() == 1 { in_full() } else { summaries }
        }
    };
    if json {
        return Ok(table::print_json(&statuses)?);
    }
    let rows = statuses.iter().map(|job| {
        let [size, epoch, restarts, pid] =
            [job.size, job.epoch.0, job.restarts, job.pid].map(|n| n.to_string());
        let age = span(Duration::from_secs_f64(job.seconds));
        [job.job.short(), job.name.clone(), job.state.clone(), size, epoch, restarts, age, pid]
    });
    table::print(["JOB", "NAME", "STATE", "RANKS", "EPOCH", "RESTARTS", "AGE", "PID"], rows)?;
    let [job] = &statuses[..] else { return Ok(()) };
    let pid = |pid: Option<u32>| pid.map_or("-".into(), |pid| pid.to_string());
    table::blank_line()?;
    let hosts = job.hosts.iter().map(|host| [host.host.clone(), host.state.clone(), pid(host.pid)]);
    table::print(["HOST", "STATE", "PID"], hosts)?;
    table::blank_line()?;
    let ranks = job.ranks.iter().map(|rank| {
        [
            rank.rank.to_string(),
            rank.epoch.to_string(),
            rank.host.clone(),
            rank.state.clone(),
            pid(rank.pid),
        ]
    });
    Ok(table::print(["RANK", "EPOCH", "HOST", "STATE", "PID"], ranks)?)
}
