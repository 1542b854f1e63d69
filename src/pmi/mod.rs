//! Wire-up: how the ranks of an MPI program find each other. Every rank is offered every protocol,
//! so no option says which kind of program it is.

mod generation;
mod mapping;
mod pmi1;
mod pmix;
mod space;
mod spawn;
pub mod torch;
pub mod tuning;
mod ulfm;
mod wire;

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use stanchion_actors::RankInput;
use stanchion_protocol::{
    Answer, Epoch, ExitStatus, HostId, JobSpec, OnFailure, Plan, Proc, Program, Question, Rank,
    RankSet, Request, World,
};
use tokio::sync::oneshot;

use self::generation::Generation;
pub use self::generation::Running;
pub use self::pmix::binding::run as run_pmix_helper;
use self::tuning::Choices;
use crate::os::children::Children;
use crate::os::image::Environment;
use crate::os::processes;
use crate::store::spawn_blocking;
use crate::streams::tap::Tap;

/// Lists the settings that a rank was given unasked, so that a job which it launches can tell them
/// from the user's.
pub const DEFAULTS: &str = "STANCHION_DEFAULTS";
/// In microseconds. Open MPI otherwise looks for news of a death only every 10 ms.
const POLL_INTERVAL: &str = "OMPI_MCA_mpi_event_tick_rate";

/// What a wire-up server needs of its daemon.
pub trait Desk {
    /// The sender is dropped if the rank's generation ends first.
    fn ask(&self, proc: Proc, request: Request) -> oneshot::Receiver<Answer>;

    fn tell_rank(&self, proc: Proc, input: RankInput);

    /// Has this path removed once the ranks of the current generation are gone.
    fn note_leftover(&self, path: &Path);

    /// The job's private directory on this host.
    fn dir(&self) -> &Path;

    fn children(&self) -> &Children;
}

/// Both servers, for one generation on one host.
pub struct WireUp {
    generation: Rc<Generation>,
    pmi1: pmi1::Server,
    pmix: Rc<pmix::Server>,
    segments: OnceCell<Option<String>>,
}

impl WireUp {
    pub fn new(
        job: Arc<JobSpec>,
        plan: Arc<Plan>,
        (host, cores): (HostId, u32),
        desk: Rc<dyn Desk>,
    ) -> Self {
        let generation = Rc::new(Generation {
            job,
            host,
            cores,
            desk,
            plan: plan.into(),
            dead: Default::default(),
            running: Default::default(),
            changed: Default::default(),
            ended: Default::default(),
        });
        let pmi1 = pmi1::Server::new(generation.clone());
        let pmix = pmix::Server::new(generation.clone());
        Self { generation, pmi1, pmix, segments: OnceCell::new() }
    }

    pub fn generation(&self) -> Epoch {
        self.generation.plan().generation()
    }

    /// Ranks that spoke PMIx will do so again, so the library may start while they do.
    pub fn learn_from(&self, previous: &Self) {
        self.pmix.learn_from(&previous.pmix);
    }

    /// Takes a later plan of the same generation.
    pub fn adopt_plan(&self, plan: Arc<Plan>) {
        self.generation.plan.replace(plan);
        self.pmix.adopt_plan();
        self.generation.changed.notify_waiters();
    }

    /// Adds what all of a program's ranks on this host need. The user's own settings stand.
    pub fn furnish(&self, world: &World, program: &Program, env: &mut Environment) {
        let choices = Choices::read(program, env);
        let mut defaults = vec![
            // MPICH 5 refuses to choose when it is offered both protocols.
            ("MPIR_CVAR_PMI_VERSION", "1".into()),
        ];
        if self.generation.is_on_one_machine() {
            defaults.extend(choices.within_one_machine());
        }
        if self.generation.plan().tuned {
            defaults.extend(choices.tuning());
        }
        let mut switches = Vec::new();
        if self.generation.job.recovery.on_failure == OnFailure::Continue {
            switches.extend([ulfm::MPICH_SWITCH, ulfm::OPEN_MPI_SWITCH]);
            defaults.extend((!choices.sets(POLL_INTERVAL)).then(|| (POLL_INTERVAL, "1000".into())));
        }
        if self.generation.is_oversubscribed() {
            switches.extend(["MPIR_CVAR_CH4_PROGRESS_THROTTLE", "OMPI_MCA_mpi_oversubscribe"]);
        }
        switches.retain(|name| !choices.sets(name));
        defaults.extend(switches.into_iter().map(|name| (name, "1".into())));
        let places = ["OMPI_MCA_btl_sm_backing_directory", "OMPI_MCA_btl_vader_backing_directory"];
        if !places.iter().any(|place| choices.sets(place))
            && let Some(dir) = self.segments.get_or_init(|| self.make_place_for_segments())
        {
            defaults.extend(places.map(|place| (place, dir.clone())));
        }
        defaults.retain(|(name, _)| !env.contains_key(OsStr::new(name)));
        let list: Vec<_> = defaults.iter().map(|(name, value)| format!("{name}={value}")).collect();
        defaults.push((DEFAULTS, list.join(" ")));
        env.extend(defaults.into_iter().map(|(name, value)| (name.into(), value.into())));
        self.pmix.furnish(world, env);
    }

    /// A killed rank leaves Open MPI's shared memory behind, and its names may clash with those of
    /// another job, or of another host on this machine.
    fn make_place_for_segments(&self) -> Option<String> {
        let dir = format!("/dev/shm/stanchion-{}", uuid::Uuid::new_v4().simple());
        self.generation.desk.note_leftover(dir.as_ref());
        DirBuilder::new().mode(0o700).create(&dir).ok().map(|()| dir)
    }

    /// What sets one rank apart, given its place among its world's ranks on this host.
    pub fn variables(&self, rank: Rank, (local, of): (u32, u32)) -> Vec<(&'static str, String)> {
        let plan = self.generation.plan();
        let (world, socket) = (plan.world_of(rank), self.generation.desk.children().socket_fd);
        let number = rank.0 - world.first.0;
        let numbers = [
            ("PMI_FD", socket as u32),
            ("PMI_RANK", number),
            ("PMI_SIZE", world.size()),
            ("MPI_LOCALRANKID", local),
            ("MPI_LOCALNRANKS", of),
            ("OMPI_COMM_WORLD_RANK", number),
            ("OMPI_COMM_WORLD_LOCAL_RANK", local),
            ("OMPI_COMM_WORLD_NODE_RANK", local),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", of),
        ];
        let numbers = numbers.into_iter().chain(world.parent.map(|_| ("PMI_SPAWNED", 1)));
        let texts = numbers.map(|(name, number)| (name, number.to_string()));
        let texts = texts.chain([("PMI_HOSTNAME", self.generation.host_name())]);
        texts.chain(self.pmix.rank_variable(number)).collect()
    }

    pub fn serve(&self, proc: Proc, socket: OwnedFd, process: Running) -> io::Result<()> {
        self.generation.running.borrow_mut().insert(proc.rank, process);
        self.pmi1.serve(proc, socket)
    }

    /// Call this before the rank is stopped. A wrapper may outlive a program that has died, and the
    /// signal would hide that death.
    pub fn check_on(&self, rank: Rank) {
        if self.generation.speaker(rank).is_some_and(processes::is_dying) {
            self.generation.tell_rank(rank, RankInput::Disconnected);
        }
    }

    /// Returns true if the rank's MPI process has exited before finalizing, inside a wrapper.
    pub fn is_wrapper_left(&self, rank: Rank) -> bool {
        self.generation.get_wrapped_speaker(rank).is_some_and(processes::is_dying)
    }

    /// Returns `None` unless the rank's process is running.
    pub fn get_stderr(&self, rank: Rank) -> Option<Rc<Tap>> {
        Some(self.generation.running.borrow().get(&rank)?.stderr.clone())
    }

    pub fn has_mpi_process(&self, rank: Rank) -> bool {
        self.generation.speaker(rank).is_some()
    }

    /// Call this when the rank's process has ended: what it said last may decide how.
    pub async fn hear_out(&self, rank: Rank, status: ExitStatus) {
        self.pmi1.hear_out(rank);
        self.pmix.hear_out(rank, matches!(status, ExitStatus::Code(_))).await;
        self.generation.running.borrow_mut().remove(&rank);
    }

    /// Tells this host's survivors.
    pub fn peers_failed(&self, ranks: &RankSet) {
        *self.generation.dead.borrow_mut() |= ranks;
        self.pmix.peers_failed(ranks);
        self.pmi1.peers_failed(ranks);
        self.generation.changed.notify_waiters();
        self.generation.spawn(report_missing_ulfm(self.generation.clone()));
    }

    /// Gives `then` what a local rank has published through PMIx.
    pub fn fetch(&self, rank: Rank, then: impl FnOnce(Answer) + 'static) {
        let pmix = self.pmix.clone();
        self.generation.spawn(async move { then(pmix.fetch(rank).await) });
    }

    /// Call this once the generation's ranks are gone.
    pub fn close(&self) {
        self.generation.ended.cancel();
    }
}

/// Tells the head if this host's survivors would wait for the dead for ever. A user who has set the
/// library's own switch for fault tolerance vouches for the program.
async fn report_missing_ulfm(generation: Rc<Generation>) {
    let survivors = &generation.plan().ranks_on(generation.host) - &generation.dead.borrow();
    let speakers: Vec<_> =
        survivors.iter().filter_map(|rank| Some((rank, generation.speaker(rank)?))).collect();
    if speakers.is_empty() {
        return;
    }
    let identify = |(rank, pid)| Some((rank, ulfm::identify_library(pid)?));
    let found = spawn_blocking(move || speakers.into_iter().find_map(identify)).await;
    let Some((rank, library)) = found.filter(|(_, library)| !library.has_ulfm) else { return };
    let plan = generation.plan();
    let mut variables =
        generation.job.env.iter().chain(&plan.world_of(rank).program_of(rank).1.env);
    if !variables.any(|(name, value)| name == library.switch && value == "1") {
        generation.ask(rank, Request::Ask(Question::CannotContinue(library.description))).await;
    }
}
