//! A host's instruments. They measure, and the actors judge.

mod files;
mod health;
pub mod slurm;
mod stacks;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::OsString;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use stanchion_actors::DaemonInput;
use stanchion_actors::daemon::{Reading, Sample, SensorEffect, SensorInput};
use stanchion_protocol::{Calls, Finding, JobSpec, Plan, Proc};

use self::files::Files;
pub use self::files::patterns;
use crate::node::environment;
use crate::node::worker::Worker;
use crate::os::command::{Helper, shell};
use crate::os::image::Image;
use crate::os::usage::{self, Session};

/// Counting a rank's share of its pages may take one part in so many of the time.
const RECOUNT_AFTER: u32 = 20;

/// What the instruments need of their daemon's driver.
pub struct Wiring {
    pub host: String,
    pub tell: Box<dyn Fn(DaemonInput)>,
    pub calls: Box<dyn Fn(Proc) -> Option<Calls>>,
    pub is_choked: Box<dyn Fn() -> bool>,
}

pub struct Instruments {
    job: Arc<JobSpec>,
    worker: Rc<Worker>,
    wiring: Wiring,
    files: OnceCell<Files>,
    /// The memory of ranks whose resident pages exceed the bound, and until when that holds.
    shares: RefCell<HashMap<Proc, u64>>,
    recount_at: Cell<Option<Instant>>,
}

impl Instruments {
    pub fn start(job: Arc<JobSpec>, worker: Rc<Worker>, wiring: Wiring) -> Rc<Self> {
        let (files, shares, recount_at) = Default::default();
        let instruments = Rc::new(Self { job, worker, wiring, files, shares, recount_at });
        if let Some(line) = instruments.job.sensors.health_command.clone() {
            actix::spawn(instruments.clone().check_health(line));
        }
        instruments
    }

    /// The plan knows the working directory on this host.
    pub fn adopt(&self, plan: &Plan) {
        if self.job.sensors.hang.is_some() && self.files.get().is_none() {
            let patterns = patterns(&self.job, &plan.worlds[0].programs[0].wdir);
            match patterns.and_then(|patterns| Files::watch(&self.job, patterns)) {
                Ok(files) => _ = self.files.set(files),
                Err(error) => self.find(Finding::Trouble(format!("no file is watched: {error}"))),
            }
        }
    }

    pub fn carry_out(self: &Rc<Self>, effect: SensorEffect) {
        match effect {
            SensorEffect::Sample(ranks) => _ = actix::spawn(self.clone().sample(ranks)),
            SensorEffect::Stacks(proc, pid) => _ = actix::spawn(self.clone().trace(proc, pid)),
        }
    }

    fn find(&self, finding: Finding) {
        (self.wiring.tell)(DaemonInput::Sensor(SensorInput::Found(finding)));
    }

    /// A user's command, with the ranks' environment and, where this host has it, their directory.
    fn helper(&self, line: &OsString, limit: std::time::Duration) -> Helper {
        let program = &self.job.programs[0];
        let wdir = Some(&program.wdir).filter(|dir| std::path::Path::new(dir).is_dir());
        let env = environment::chosen(&self.job, program);
        let image = Image::new(&shell(line), &env, wdir.unwrap_or(&"/".into()));
        let variables = vec![("STANCHION_JOB".into(), self.job.id.to_string().into())];
        Helper { variables, ..Helper::new(image, limit) }
    }

    async fn sample(self: Rc<Self>, ranks: Vec<(Proc, u32)>) {
        let mut sessions = usage::sessions(ranks.iter().map(|(_, pid)| *pid));
        let living = ranks.iter().filter_map(|(proc, pid)| Some((*proc, sessions.remove(pid)?)));
        let mut living: Vec<_> = living.collect();
        self.discount_shared_memory(&mut living).await;
        let reading = |(proc, Session { usage, activity, .. })| Reading {
            proc,
            usage,
            activity,
            calls: (self.wiring.calls)(proc),
        };
        (self.wiring.tell)(DaemonInput::Sensor(SensorInput::Sampled(Sample {
            ranks: living.into_iter().map(reading).collect(),
            file_changes: self.files.get().map_or(0, Files::changes),
            is_choked: (self.wiring.is_choked)(),
        })));
    }

    /// Resident memory counts a shared page once for each process, which must end no rank. The exact
    /// count walks page tables, so it is made only where it matters.
    async fn discount_shared_memory(&self, ranks: &mut [(Proc, Session)]) {
        let Some(bound) = self.job.sensors.max_memory else { return };
        let mut large: Vec<_> =
            ranks.iter_mut().filter(|(_, it)| it.usage.memory > bound).collect();
        if large.is_empty() {
            return self.shares.borrow_mut().clear();
        }
        if self.recount_at.get().is_none_or(|at| at <= Instant::now()) {
            let members: Vec<_> = large.iter().map(|(proc, it)| (*proc, it.pids.clone())).collect();
            let count = move || {
                let (began, members) = (usage::thread_cpu(), members.iter());
                let shares = members.map(|(proc, pids)| (*proc, usage::proportional_memory(pids)));
                (shares.collect(), usage::thread_cpu() - began)
            };
            let (shares, cost) = crate::store::spawn_blocking(count).await;
            self.shares.replace(shares);
            self.recount_at.set(Some(Instant::now() + cost * RECOUNT_AFTER));
        }
        for (proc, session) in &mut large {
            session.usage.memory = self.shares.borrow().get(proc).copied().unwrap_or(bound);
        }
    }
}
