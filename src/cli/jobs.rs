//! Finding the job that a command means: on this machine, or through a state directory.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use stanchion_protocol::{Command, JobId, JobStatus, Reply};

use super::state::chosen_root;
use crate::control::{Address, Client};
use crate::node::failover::attach::may_be_alive;
use crate::os::job_dir::JobDir;
use crate::store::journal::Description;
use crate::store::state_dir::{self, StateDir};

/// A head that has been stopped must not hang a listing.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct JobName {
    /// A job's name, or the start of its id; not needed if there is one job
    pub job: Option<String>,
    #[command(flatten)]
    pub states: StateRoot,
}

#[derive(Args)]
pub struct StateRoot {
    /// The directory, shared by all hosts, where jobs keep their state [default: $STANCHION_STATE_DIR, else ~/.local/state/stanchion]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub fn status(address: &Address, command: &Command) -> Result<JobStatus> {
    match Client::connect(address, Some(PATIENCE))?.ask(command)? {
        Reply::Status(status) => Ok(status),
        _ => bail!("the job is of another version"),
    }
}

impl StateRoot {
    pub fn folders(&self) -> impl Iterator<Item = StateDir> + use<> {
        chosen_root(&self.state_dir)
            .or_else(state_dir::default_root)
            .into_iter()
            .flat_map(|root| StateDir::all(&root))
    }

    fn living(&self) -> Vec<(StateDir, Description)> {
        let described =
            self.folders().filter_map(|dir| dir.description().ok().map(|job| (dir, job)));
        described.filter(|(dir, job)| may_be_alive(dir, job)).collect()
    }

    /// The jobs whose head answers, oldest first.
    pub fn jobs(&self) -> Vec<(Address, JobStatus)> {
        self.query_jobs(drop)
    }

    /// The same, and passes the error of each job that may be alive but gives no status to `report_error`.
    pub fn query_jobs(
        &self,
        mut report_error: impl FnMut(anyhow::Error),
    ) -> Vec<(Address, JobStatus)> {
        let shared = self.living();
        // A head that has been replaced may still lie frozen here.
        let local: Vec<_> = JobDir::all()
            .filter(|dir| !shared.iter().any(|(_, job)| dir.belongs_to(job.id)))
            .collect();
        let addresses = local
            .into_iter()
            .map(Address::Local)
            .chain(shared.into_iter().map(|(dir, _)| Address::Shared(dir)));
        let with_summary = |address| match status(&address, &Command::Summary) {
            Ok(summary) => Some((address, summary)),
            // No head listens in the directory of a daemon or of a dead job.
            Err(error) if error.chain().count() == 1 && error.is::<std::io::Error>() => None,
            Err(error) => {
                let path = match &address {
                    Address::Local(dir) => dir.path(),
                    Address::Shared(dir) => &dir.0,
                };
                report_error(error.context(format!("the job in {path:?} is not listed")));
                None
            }
        };
        let mut jobs: Vec<_> = addresses.filter_map(with_summary).collect();
        jobs.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
        jobs
    }
}

impl JobName {
    /// Keeps the jobs of the wanted name, or else those of the wanted id.
    fn narrow<T>(&self, jobs: &mut Vec<T>, identity: impl Fn(&T) -> (JobId, &str)) {
        let Some(wanted) = &self.job else { return };
        let by_name = jobs.iter().any(|job| identity(job).1 == wanted);
        let by_id =
            |id: JobId| wanted.len() >= 4 && id.to_string().starts_with(&wanted.to_lowercase());
        jobs.retain(|job| if by_name { identity(job).1 == wanted } else { by_id(identity(job).0) });
    }

    fn the_one<T>(
        &self,
        mut jobs: Vec<T>,
        identity: impl Fn(&T) -> (JobId, &str),
    ) -> Result<Option<T>> {
        self.narrow(&mut jobs, &identity);
        let ids: Vec<_> = jobs
            .iter()
            .map(&identity)
            .map(|(id, name)| format!("{} ({name:?})", id.short()))
            .collect();
        ensure!(ids.len() < 2, "name one of these jobs by its id: {}", ids.join(", "));
        Ok(jobs.pop())
    }

    pub fn named(&self) -> String {
        self.job.as_ref().map(|wanted| format!(" {wanted:?}")).unwrap_or_default()
    }

    pub fn answering(&self) -> Result<Option<Address>> {
        let job = self.the_one(self.states.jobs(), |(_, job)| (job.job, &job.name))?;
        Ok(job.map(|(address, _)| address))
    }

    /// Waits for a takeover that may be under way.
    pub fn find(&self) -> Result<Address> {
        let began = Instant::now();
        loop {
            if let Some(address) = self.answering()? {
                return Ok(address);
            }
            let headless = self.the_one(self.states.living(), |(_, job)| (job.id, &job.name))?;
            let Some((dir, job)) = headless else {
                bail!("you have no running job{} on this machine", self.named())
            };
            if !job.failover || began.elapsed().as_secs_f64() > job.host_timeout {
                return status(&Address::Shared(dir.clone()), &Command::Summary)
                    .map(|_| Address::Shared(dir));
            }
            std::thread::sleep(PATIENCE / 50);
        }
    }

    pub fn connect(&self) -> Result<Client> {
        Client::connect(&self.find()?, None)
    }

    /// The job that runs, or else the last to have begun.
    pub fn find_state(&self) -> Result<(StateDir, Description)> {
        if let Some(living) = self.the_one(self.states.living(), |(_, job)| (job.id, &job.name))? {
            return Ok(living);
        }
        let (mut jobs, mut trouble) = (Vec::new(), None);
        for dir in self.states.folders() {
            match dir.description() {
                Ok(job) => jobs.push((dir, job)),
                Err(error) => trouble = Some(error),
            }
        }
        self.narrow(&mut jobs, |(_, job)| (job.id, &job.name));
        match (jobs.into_iter().max_by(|(_, a), (_, b)| a.began.total_cmp(&b.began)), trouble) {
            (None, Some(error)) => Err(error),
            (job, _) => job.with_context(|| {
                format!("the state directory has no job{}; see --state-dir", self.named())
            }),
        }
    }
}
