//! All that the ranks of one plan share on one host, and what sets each of them apart.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit};
use stanchion_protocol::sdk::{CONTACT, Contact, STDIN_WATCHED};
use stanchion_protocol::{
    BindTo, ExitStatus, JobSpec, Mapping, Plan, Proc, Rank, RankSet, Seat, StartError, Variables,
    exit, with_file,
};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::desk::Desk;
use super::program_files::ProgramFiles;
use super::{environment, sdk};
use crate::os::binding::{cpus_for, gpu_variables};
use crate::os::children::{Recipe, Started};
use crate::os::image::{Environment, Image};
use crate::os::limits::resolve_limits;
use crate::os::topology::Topology;
use crate::pmi::{Desk as _, WireUp, torch};
use crate::standby::{Part, Standbys};
use crate::streams::tap::Outflow;

/// The ranks of one stop get their signals within this time of each other, and share one scan.
const HELD_FILES_SCAN_INTERVAL: Duration = Duration::from_millis(2);

pub struct Stage {
    pub job: Arc<JobSpec>,
    pub plan: Arc<Plan>,
    pub seat: Seat,
    pub desk: Rc<Desk>,
    pub outflow: Rc<Outflow>,
    pub pmi: Rc<WireUp>,
    pub sdk: Rc<sdk::Server>,
    /// The address under which the plan's other machines know this one, if there are any.
    pub outward: Option<IpAddr>,
    pub standbys: Option<Rc<Standbys>>,
    pub program_files: ProgramFiles,
    pub prepared: Prepared,
}

type PreparedProgram = (Environment, Arc<Image>);

/// Made when the first rank needs it.
#[derive(Default)]
pub struct Prepared {
    /// By a world's first rank, and the program's index in it.
    programs: RefCell<HashMap<(Rank, usize), PreparedProgram>>,
    topology: OnceCell<Result<Topology>>,
    /// If the ranks' files are to be watched, this is cancelled once they are.
    pub watching: OnceCell<CancellationToken>,
    limits: OnceCell<Vec<(Resource, Rlimit)>>,
    changed_executables: OnceCell<BTreeMap<usize, PathBuf>>,
    last_scan_time: Cell<Option<Instant>>,
}

impl Stage {
    pub async fn start(
        &self,
        proc: Proc,
    ) -> Result<(Started, oneshot::Receiver<ExitStatus>), StartError> {
        let unfit =
            |error| StartError { exit_status: exit::CANNOT_RUN, reason: format!("{error:#}") };
        self.check_program(proc)?;
        match self.standbys.as_ref().filter(|_| proc.rank.0 < self.plan.worlds[0].size()) {
            Some(standbys) => standbys.start(self.part(proc).map_err(unfit)?).await,
            None => self.desk.worker.children.start(self.recipe(proc).map_err(unfit)?).await,
        }
    }

    /// Call this before a rank gets a signal.
    pub fn record_held_files(&self) {
        let last_scan_time = &self.prepared.last_scan_time;
        if last_scan_time.get().is_none_or(|time| time.elapsed() > HELD_FILES_SCAN_INTERVAL) {
            self.desk.worker.guardian.dir.record_held_files();
            last_scan_time.set(Some(Instant::now()));
        }
    }

    /// Fails for a restarted rank whose executable has changed.
    fn check_program(&self, proc: Proc) -> Result<(), StartError> {
        let world = &self.plan.worlds[0];
        if proc.epoch.0 == 0 || proc.rank.0 >= world.size() {
            return Ok(());
        }
        let find_changed = || self.program_files.find_changed_executables();
        let changed = self.prepared.changed_executables.get_or_init(find_changed);
        if let Some(path) = changed.get(&world.program_of(proc.rank).0) {
            let reason = format!(
                "{path:?} has changed since the job started, and a restart must not run another \
                 program; run a copy of a program that you may rebuild"
            );
            return Err(StartError { exit_status: exit::LOST, reason });
        }
        Ok(())
    }

    /// Returns true if `rank` is the first on this host of one of the launched programs.
    pub fn is_first_of_program(&self, rank: Rank) -> bool {
        let world = &self.plan.worlds[0];
        if rank.0 >= world.size() {
            return false;
        }
        let earlier_programs = &world.programs[..world.program_of(rank).0];
        let first_rank = earlier_programs.iter().map(|program| program.ranks).sum();
        !self.seat.ranks.intersects(&RankSet::range(first_rank..rank.0))
    }

    /// Those of the seat's ranks that a restart would bring back.
    pub fn parts(&self) -> Vec<Part> {
        let ranks = &self.seat.ranks & &self.plan.worlds[0].ranks();
        ranks.iter().filter_map(|rank| self.part(self.plan.proc(rank)).ok()).collect()
    }

    fn part(&self, proc: Proc) -> Result<Part> {
        let world = &self.plan.worlds[0];
        let (program, command) = world.program_of(proc.rank);
        let leads = proc.rank.0 == world.programs[..program].iter().map(|p| p.ranks).sum::<u32>();
        Ok(Part { proc, program, command: command.clone(), leads, recipe: self.recipe(proc)? })
    }

    fn recipe(&self, proc: Proc) -> Result<Recipe> {
        let (job, plan, rank) = (&self.job, &self.plan, proc.rank);
        let world = plan.world_of(rank);
        let (index, program) = world.program_of(rank);
        let mut programs = self.prepared.programs.borrow_mut();
        let (env, image) = programs.entry((world.first, index)).or_insert_with(|| {
            let mut env = environment::shared(job, program);
            self.pmi.furnish(world, program, &mut env);
            torch::furnish((job, plan, &self.seat), (world, program), self.outward, &mut env);
            let image = Image::new(&program.argv, &env, &program.wdir);
            (env, image.into())
        });

        let neighbours = &self.seat.ranks & &world.ranks();
        let (local_rank, local_size) = (neighbours.position(rank), neighbours.len());
        let contact = Contact { proc, size: world.size(), socket: self.sdk.socket_name.clone() };
        let place = [
            (CONTACT, contact.to_string()),
            ("STANCHION_JOB", job.id.to_string()),
            ("STANCHION_RANK", (rank.0 - world.first.0).to_string()),
            ("STANCHION_SIZE", world.size().to_string()),
            ("STANCHION_LOCAL_RANK", local_rank.to_string()),
            ("STANCHION_LOCAL_SIZE", local_size.to_string()),
            ("STANCHION_HOST", self.seat.name.clone()),
            ("STANCHION_EPOCH", proc.epoch.to_string()),
        ];
        let wire_up = self.pmi.variables(rank, (local_rank, local_size));
        let mut variables: Variables = place
            .into_iter()
            .chain(wire_up)
            .chain(torch::variables(program, (rank.0 - world.first.0, local_rank), self.desk.dir()))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        if let Some(gpus) = job.binding.gpus_per_rank {
            let var = |name: &str| env.get(OsStr::new(name)).cloned();
            variables.extend(gpu_variables(gpus, local_rank, local_size, var)?);
        }
        let mut image = image.clone();
        if let Some(file) = plan.restart_file(rank) {
            let argv: Vec<_> = program.argv.iter().map(|word| with_file(word, file)).collect();
            image = Image::new(&argv, env, &program.wdir).into();
            variables.push(("STANCHION_CHECKPOINT".into(), file.clone()));
        }
        let piped_stdin = world.parent.is_none() && job.stdin.ranks(world.size()).contains(rank);
        if piped_stdin {
            variables.push((STDIN_WATCHED.into(), "1".into()));
        }
        let resolve = || job.limits.as_ref().map(resolve_limits).unwrap_or_default();
        Ok(Recipe {
            limits: self.prepared.limits.get_or_init(resolve).clone(),
            image,
            variables,
            cpus: self.cpus(rank)?,
            piped_stdin,
            stdout_is_terminal: job.stdout_is_terminal,
            is_rank: true,
            outlives_parent: false,
        })
    }

    pub fn cpus(&self, rank: Rank) -> Result<Option<Vec<u32>>> {
        let pinned = match &self.job.mapping {
            Mapping::Pinned(pins) => pins.get(rank.0 as usize).map_or(&[][..], |pin| &pin.cores),
            _ => &[],
        };
        if pinned.is_empty() && self.job.binding.to == BindTo::None {
            return Ok(None);
        }
        let topology = self.prepared.topology.get_or_init(Topology::read);
        let topology = topology.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let ranks = &self.seat.ranks;
        cpus_for(topology, &self.job.binding, pinned, ranks.position(rank), ranks.len())
    }
}
