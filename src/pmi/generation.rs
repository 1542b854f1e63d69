//! What the wire-up servers of one host know of the job, from one start of all its ranks to the next.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use stanchion_actors::RankInput;
use stanchion_protocol::{
    Answer, HostId, JobSpec, Plan, Program, Rank, RankSet, Reach, Request, Variables,
};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Desk;
use crate::streams::tap::{self, Tap};

/// A rank's process, with its pipes.
#[derive(Clone)]
pub struct Running {
    pub pid: u32,
    /// The process that has joined MPI and not finalized, which may be a wrapper's child.
    pub speaker: Option<u32>,
    pub stdout: Rc<Tap>,
    pub stderr: Rc<Tap>,
}

pub struct Generation {
    pub job: Arc<JobSpec>,
    pub host: HostId,
    pub cores: u32,
    pub desk: Rc<dyn Desk>,
    pub plan: RefCell<Arc<Plan>>,
    /// Ranks of any host that the survivors go on without.
    pub dead: RefCell<RankSet>,
    pub running: RefCell<HashMap<Rank, Running>>,
    /// Wakes those who wait [`until`](Self::until) something holds.
    pub changed: Notify,
    pub ended: CancellationToken,
}

impl Generation {
    pub fn plan(&self) -> Arc<Plan> {
        self.plan.borrow().clone()
    }

    pub fn host_name(&self) -> String {
        self.plan().seat(self.host).map(|seat| seat.name.clone()).unwrap_or_default()
    }

    /// Different in each generation, for MPI libraries name their shared memory after it.
    pub fn name_of_worlds(&self) -> String {
        format!("stanchion_{}_{}", self.job.id.0.simple(), self.plan().generation())
    }

    /// Open MPI 5 tells worlds apart by what follows the `@`, and hashes the rest to 16 bits.
    pub fn name_of_world(&self, first: Rank) -> String {
        let index = self.plan().worlds.partition_point(|world| world.first < first);
        format!("{}@{index}", self.name_of_worlds())
    }

    /// Whether all hosts are this machine.
    pub fn is_on_one_machine(&self) -> bool {
        let is_near = |name: &String| {
            self.job.hosts.iter().any(|host| host.name == *name && host.reach != Reach::Remote)
        };
        self.job.hosts.iter().all(|host| host.reach != Reach::Remote)
            && self.plan().seats.iter().all(|seat| is_near(&seat.name))
    }

    /// Whether this machine has more ranks than cores. Several hosts may share the head's.
    pub fn is_oversubscribed(&self) -> bool {
        let (plan, dead) = (self.plan(), self.dead.borrow());
        let near = self.job.hosts.iter().filter(|host| host.reach != Reach::Remote);
        let near: Vec<_> = near.map(|host| &host.name).collect();
        let is_near = near.contains(&&self.host_name());
        let here = plan.seats.iter();
        let here =
            here.filter(|seat| seat.host == self.host || is_near && near.contains(&&seat.name));
        let ranks: u64 = here.map(|seat| u64::from((&seat.ranks - &dead).len())).sum();
        ranks * u64::from(self.job.binding.cpus_per_rank.unwrap_or(1)) > self.cores.into()
    }

    /// A spawned program has its parent's variables and directory, unless it is given others.
    pub fn child_program(
        &self,
        parent: Rank,
        argv: Vec<OsString>,
        ranks: u32,
        own_env: Variables,
        wdir: &OsStr,
    ) -> Program {
        let plan = self.plan();
        let (_, parent) = plan.world_of(parent).program_of(parent);
        let mut env = parent.env.clone();
        env.retain(|(name, _)| own_env.iter().all(|(own, _)| own != name));
        env.extend(own_env);
        let wdir = Path::new(&parent.wdir).join(wdir).components().as_path().into();
        Program { argv, ranks, env, wdir }
    }

    pub fn tell_rank(&self, rank: Rank, input: RankInput) {
        if matches!(input, RankInput::Finalized) {
            self.name_speaker(rank, |_| None);
        }
        self.desk.tell_rank(self.plan().proc(rank), input);
    }

    pub async fn ask(&self, rank: Rank, request: Request) -> Option<Answer> {
        let proc = self.plan().proc(rank);
        self.desk.ask(proc, request).await.ok()
    }

    /// `find` is given the rank's own process.
    pub fn name_speaker(&self, rank: Rank, find: impl FnOnce(u32) -> Option<u32>) {
        if let Some(running) = self.running.borrow_mut().get_mut(&rank) {
            running.speaker = find(running.pid);
        }
    }

    pub fn speaker(&self, rank: Rank) -> Option<u32> {
        self.running.borrow().get(&rank)?.speaker
    }

    /// Returns the rank's MPI process, unless that is the process which the daemon started.
    pub fn get_wrapped_speaker(&self, rank: Rank) -> Option<u32> {
        let running = self.running.borrow();
        let Running { pid, speaker, .. } = running.get(&rank)?;
        speaker.filter(|speaker| speaker != pid)
    }

    /// Flushes the output of a rank that has aborted, and gives the end of it.
    pub fn last_words(&self, rank: Rank) -> String {
        let running = self.running.borrow();
        let Some(Running { stdout, stderr, .. }) = running.get(&rank) else { return String::new() };
        stdout.flush();
        stderr.flush();
        tap::quote_error(stdout, stderr, true)
    }

    pub async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }

    /// Runs a task, at most until the generation ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        actix::spawn(self.ended.clone().run_until_cancelled_owned(task));
    }
}
