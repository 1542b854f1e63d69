//! The head's answers to ranks: published names, data of other hosts, spawns and standard input.
//!
//! All of it belongs to one generation. A restart of the whole job starts with nothing.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    Answer, End, EventKind, Failure, HostId, Lane, MAX_RANKS, Proc, Program, Question, Rank,
    RankSet, Severity, Ticket, ToDaemon, World, exit,
};

use super::placement::{Room, Usher};
use super::recovery::{Ending, Phase};
use super::story::name_ranks;
use super::{Head, HeadEffect, Out};

/// The most bytes of names and values that a job may publish.
const MAX_PUBLISHED: usize = 64 << 20;

/// Where an answer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asker {
    host: HostId,
    ticket: Ticket,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Services {
    /// Each value, and whether the first lookup removes it.
    names: BTreeMap<String, (Bytes, bool)>,
    published: usize,
    lookups: Vec<(String, Asker)>,
    fetches: BTreeMap<Ticket, (Asker, Rank)>,
    spawns: Vec<(Asker, RankSet)>,
    /// Reads of standard input, and their offsets.
    reads: Vec<(Asker, Proc, u64)>,
    /// The ranks use `torch.distributed`. Known only under `replace`.
    pub has_rendezvous: bool,
}

impl Services {
    fn remove(&mut self, name: &str) -> Option<Bytes> {
        let (value, _) = self.names.remove(name)?;
        self.published -= name.len() + value.len();
        Some(value)
    }

    fn look_up(&mut self, name: &str) -> Option<Bytes> {
        match self.names.get(name)? {
            (_, true) => self.remove(name),
            (value, false) => Some(value.clone()),
        }
    }

    fn publish(&mut self, name: String, value: Bytes, once: bool) -> Answer {
        let size = name.len() + value.len();
        match self.names.entry(name) {
            Entry::Occupied(entry) => Answer::Refused(format!("{:?} is published", entry.key())),
            _ if self.published + size > MAX_PUBLISHED => {
                Answer::Refused("the job has published more than 64 MiB".into())
            }
            Entry::Vacant(entry) => {
                entry.insert((value, once));
                self.published += size;
                Answer::Done
            }
        }
    }
}

impl Head {
    pub(super) fn answer(&mut self, asker: Asker, lane: Lane, answer: Answer, out: &mut Out) {
        self.write(asker.host, lane, ToDaemon::Answer(asker.ticket, answer), out);
    }

    pub(super) fn question(
        &mut self,
        (host, ticket): (HostId, Ticket),
        proc: Proc,
        question: Question,
        out: &mut Out,
    ) {
        let asker = Asker { host, ticket };
        let unknown = |name: &str| Answer::Refused(format!("{name:?} is not published"));
        let answer = match question {
            _ if !self.is_current(proc) => {
                self.drop_stale("a question");
                Some(Answer::Refused("its epoch is over".into()))
            }
            Question::Publish { name, value, once } => {
                Some(self.services.publish(name, value, once))
            }
            Question::Lookup { name, wait: true } => {
                self.services.lookups.push((name, asker));
                None
            }
            Question::Lookup { name, wait: false } => {
                Some(self.services.look_up(&name).map_or_else(|| unknown(&name), Answer::Value))
            }
            Question::Unpublish { name } => {
                Some(self.services.remove(&name).map_or_else(|| unknown(&name), |_| Answer::Done))
            }
            Question::Fetch { rank } => self.fetch(asker, rank, out).err().map(Answer::Refused),
            Question::Spawn { programs, preset } => {
                self.spawn(asker, proc.rank, programs, preset, out).err().map(Answer::Refused)
            }
            Question::Stdin { offset } => {
                self.services.reads.push((asker, proc, offset));
                return out.push(HeadEffect::ReadStdin(asker, proc, offset));
            }
            Question::RendezvousOpened => {
                self.rendezvous_opened();
                Some(Answer::Done)
            }
            Question::StdinConsumed { is_streaming } => {
                self.stdin_replay.record_read(host, proc, is_streaming);
                Some(Answer::Done)
            }
            Question::CannotContinue(library) => {
                self.end_for_lack_of_ulfm(&library);
                Some(Answer::Done)
            }
            Question::Restart { from } => {
                Some(self.restart_on_request(from).map_or_else(Answer::Refused, |()| Answer::Done))
            }
            Question::Predict(prediction) => {
                self.predict(host, prediction, out);
                Some(Answer::Done)
            }
            Question::Misfit(why) => {
                let reason =
                    format!("giving up: rank {} cannot use its checkpoint: {why}", proc.rank);
                self.end_job(Ending::because(exit::LOST, reason), false);
                Some(Answer::Done)
            }
            Question::Errand { epoch, .. } if epoch != self.epoch() => None,
            Question::Errand { group, errand, .. } => {
                self.run_errand((asker, proc.rank), group, errand, out)
            }
            Question::StdinClosed => {
                self.services.reads.retain(|(_, reader, _)| *reader != proc);
                out.push(HeadEffect::StdinClosed(proc));
                Some(Answer::Done)
            }
        };
        if let Some(answer) = answer {
            self.answer(asker, Lane::Control, answer, out);
        }
        for (name, asker) in std::mem::take(&mut self.services.lookups) {
            match self.services.look_up(&name) {
                Some(value) => self.answer(asker, Lane::Control, Answer::Value(value), out),
                None => self.services.lookups.push((name, asker)),
            }
        }
    }

    pub(super) fn stdin_read(&mut self, asker: Asker, answer: Answer, out: &mut Out) {
        self.services.reads.retain(|(waiting, ..)| *waiting != asker);
        self.answer(asker, Lane::Bulk, answer, out);
    }

    pub(super) fn read_stdin_again(&self, out: &mut Out) {
        out.extend(
            self.services
                .reads
                .iter()
                .map(|&(asker, proc, offset)| HeadEffect::ReadStdin(asker, proc, offset)),
        );
    }

    fn fetch(&mut self, asker: Asker, rank: Rank, out: &mut Out) -> Result<(), String> {
        let plan = self.orders.plan.as_ref().ok_or("no rank runs")?;
        let host = plan.seat_of(rank).ok_or(format!("there is no rank {rank}"))?.host;
        let proc = plan.proc(rank);
        let ticket = self.new_ticket();
        self.services.fetches.insert(ticket, (asker, rank));
        self.write(host, Lane::Control, ToDaemon::Fetch(ticket, proc), out);
        Ok(())
    }

    pub(super) fn fetched(&mut self, ticket: Ticket, answer: Answer, out: &mut Out) {
        if let Some((asker, _)) = self.services.fetches.remove(&ticket) {
            self.answer(asker, Lane::Control, answer, out);
        }
    }

    fn spawn(
        &mut self,
        asker: Asker,
        parent: Rank,
        programs: Vec<Program>,
        preset: Vec<(String, String)>,
        out: &mut Out,
    ) -> Result<(), String> {
        let running = self.orders.plan.as_deref().filter(|_| matches!(self.phase, Phase::Running));
        let mut plan = running.ok_or("the job is stopping")?.clone();
        let first = plan.ranks().len();
        let size: u64 = programs.iter().map(|program| u64::from(program.ranks)).sum();
        if size == 0 || u64::from(first) + size > MAX_RANKS.into() {
            return Err(format!("cannot spawn {size} ranks: a job has at most {MAX_RANKS}"));
        }
        let world =
            World { first: Rank(first), epoch: plan.epoch, programs, parent: Some(parent), preset };
        let ranks = world.ranks();
        // The slots of ranks that are gone are free again.
        let (mut seating, gone) = (self.seating(), &self.progress.ended | &self.orders.dead);
        let living = seating.iter().map(|(host, seated)| (*host, seated - &gone)).collect();
        let mut usher = Usher::new(&self.roster, living, Room::FreeSlots);
        if !usher.squeeze_in(ranks.clone()).is_empty() {
            return Err(format!("the hosts have no room for {size} more ranks"));
        }
        for (moved, host) in usher.moves {
            *seating.entry(host).or_default() |= &moved;
        }
        plan.worlds.push(world);
        self.adopt(plan, seating);
        let message = format!("rank {parent} spawned {}", name_ranks(&ranks));
        self.tell(EventKind::RanksSpawned, Severity::Info, message)
            .rank(parent)
            .ranks(&ranks)
            .say(out);
        self.services.spawns.push((asker, ranks));
        Ok(())
    }

    /// A spawn that cannot start is an error for its parent to handle, not a failure of the job.
    pub(super) fn spawn_failed(&mut self, failure: &Failure, out: &mut Out) -> bool {
        let Some(plan) = self.orders.plan.clone() else { return false };
        let (rank, world) = (failure.proc.rank, plan.world_of(failure.proc.rank));
        if world.parent.is_none() || !matches!(failure.end, End::FailedToStart(_)) {
            return false;
        }
        self.amend().stop |= &world.ranks();
        let spawns = &mut self.services.spawns;
        if let Some((asker, _)) = spawns.extract_if(.., |(_, ranks)| ranks.contains(rank)).last() {
            let reason = format!("a spawned rank {}", failure.end);
            self.tell(EventKind::RanksSpawned, Severity::Warning, reason.clone()).say(out);
            self.answer(asker, Lane::Control, Answer::Refused(reason), out);
        }
        true
    }

    /// Answers what was waiting for ranks to start or to die.
    pub(super) fn serve_waiting_ranks(&mut self, out: &mut Out) {
        let (mut answers, dead) = (Vec::new(), &self.orders.dead);
        for (_, (asker, rank)) in
            self.services.fetches.extract_if(.., |_, (_, r)| dead.contains(*r))
        {
            answers.push((asker, Answer::Refused(format!("rank {rank} has failed"))));
        }
        self.services.spawns.retain(|(asker, ranks)| {
            let answer = match ranks.first() {
                Some(first) if ranks.is_subset(&self.progress.started) => Answer::Spawned(first),
                _ if ranks.intersects(dead) => Answer::Refused("a spawned rank failed".into()),
                _ => return true,
            };
            answers.push((*asker, answer));
            false
        });
        for (asker, answer) in answers {
            self.answer(asker, Lane::Control, answer, out);
        }
    }
}
