//! Checkpoints that somebody waits for: an operator, or the job's own end.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{Intake, Reply, Seq, Ticket, Time, exit};

use crate::head::recovery::{Ending, Phase};
use crate::head::story::span;
use crate::head::{Head, HeadEffect, Out};

/// Stands between the cause of a job's end and the reason that it has no last checkpoint.
pub const NO_LAST_CHECKPOINT: &str = ", without a last checkpoint: ";

#[derive(Serialize, Deserialize)]
pub struct Wish {
    /// This checkpoint grants it, or any later one.
    pub from: Seq,
    then: Then,
    #[serde(skip)]
    ticket: Option<Ticket>,
    /// The program must have taken it by then.
    until: Time,
}

/// What follows the checkpoint. Unless the job just goes on, its ranks wait at the checkpoint, so
/// that no work is lost.
#[derive(Serialize, Deserialize)]
pub enum Then {
    GoOn,
    /// If it fails, the job goes on.
    Stop(String),
    /// Whether it fails or not.
    End(Ending),
    /// With the time at which the host fails, if that is known.
    Migrate(Option<Time>),
}

impl Head {
    /// Why the job cannot be asked for a checkpoint, if it cannot.
    fn obstacle_to_checkpoint(&self, then: &Then) -> Option<&'static str> {
        Some(match self.phase {
            Phase::Stopping { ending: Some(_), .. } | Phase::Draining(_) | Phase::Done(_) => {
                "the job is ending"
            }
            _ if self.file_policy().is_some() => return None,
            _ if matches!(then, Then::Stop(_) | Then::End(_))
                && self.job.checkpoints.dir.is_none() =>
            {
                "the job has no --checkpoint-dir, so its checkpoint would end with it"
            }
            _ if self.intake_is_over() => "one of the job's ranks has ended",
            _ if self.checkpoints.tally.enrolled.is_empty()
                && self.checkpoints.ledger.is_empty() =>
            {
                "the job has no way to take a checkpoint: none of its ranks has joined the SDK"
            }
            _ => return None,
        })
    }

    pub(in crate::head) fn wish_for_checkpoint(
        &mut self,
        then: Then,
        ticket: Option<Ticket>,
    ) -> Result<(), String> {
        if let Some(obstacle) = self.obstacle_to_checkpoint(&then) {
            return Err(obstacle.into());
        }
        let limit = self.now + self.patience(&then);
        let all = &mut self.checkpoints;
        // Ranks that have handed a snapshot over have gone on since. Once one is due they may have,
        // unknown to the head, and a migration must lose no step.
        let from = match all.briefing.intake {
            Intake::Open(id) if all.dues > 0 && matches!(then, Then::Migrate(_)) => {
                Seq(id.seq.0 + 1)
            }
            Intake::Open(id) if all.tally.harvest.ranks.is_empty() => id.seq,
            _ => Seq(all.last_seq.0 + 1),
        };
        let until =
            if let Then::Migrate(Some(failure)) = then { limit.min(failure) } else { limit };
        all.wishes.push(Wish { from, then, ticket, until });
        Ok(())
    }

    /// A job that is told to end waits only briefly for a file that it cannot ask for.
    fn patience(&self, then: &Then) -> Duration {
        let timeout = self.job.checkpoints.timeout;
        let is_brief = matches!(then, Then::End(_)) && self.must_wait_for_files();
        if is_brief { timeout.min(self.job.grace) } else { timeout }
    }

    /// Ends the job, after a last checkpoint if it can take one.
    pub(in crate::head) fn end_after_checkpoint(&mut self, ending: Ending) {
        if !self.can_be_asked()
            || self.wish_for_checkpoint(Then::End(ending.clone()), None).is_err()
        {
            self.end_job(ending, true);
        }
    }

    /// A second request to end the job does not wait.
    pub(in crate::head) fn skip_last_checkpoint(&mut self) {
        let last =
            self.checkpoints.wishes.extract_if(.., |wish| matches!(wish.then, Then::End(_))).last();
        if let Some(Wish { then: Then::End(ending), .. }) = last {
            self.end_job(ending, true);
        }
    }

    /// Whether a checkpoint that would grant the wish is complete, and only has to be made safe.
    pub(super) fn is_in_hand(&self, wish: &Wish) -> bool {
        let newest = self.checkpoints.ledger.last();
        newest.is_some_and(|entry| entry.id.seq >= wish.from)
    }

    pub(super) fn review_wishes(&mut self, out: &mut Out) {
        if self.last_chance().is_some_and(|at| at <= self.now) {
            self.checkpoints.warned_of_time_limit = true;
            _ = self.wish_for_checkpoint(Then::Stop("the allocation is about to end".into()), None);
        }
        for wish in std::mem::take(&mut self.checkpoints.wishes) {
            match self.obstacle_to(&wish) {
                Some(why) => self.deny(wish, why, out),
                None => self.checkpoints.wishes.push(wish),
            }
        }
        let all = &mut self.checkpoints;
        let halting = all.wishes.iter().filter(|wish| !matches!(wish.then, Then::GoOn));
        // Ranks that are about to be stopped stay where they are.
        if matches!(self.phase, Phase::Running) {
            all.briefing.halt = halting.map(|wish| wish.from).min();
        }
    }

    fn obstacle_to(&self, wish: &Wish) -> Option<String> {
        let is_last = matches!(wish.then, Then::End(_));
        let never_asked =
            self.checkpoints.polled.is_some() && self.checkpoints.briefing.poll.due == Some(1);
        if is_last && !matches!(self.phase, Phase::Running) {
            Some("a rank ended first".into())
        } else if self.is_in_hand(wish) {
            None
        } else if is_last && never_asked {
            Some("the program has not asked whether one is due".into())
        } else if matches!(wish.then, Then::Migrate(Some(failure)) if failure <= self.now) {
            Some("the program took no checkpoint before the host's deadline".into())
        } else if wish.until <= self.now {
            let limit = span(self.patience(&wish.then));
            let is_brief = self.patience(&wish.then) < self.job.checkpoints.timeout;
            let option = if is_brief { "--checkpoint-request" } else { "--checkpoint-timeout" };
            Some(format!("the program did not take one within {limit}; see {option}"))
        } else if self.checkpoints.tally.enrolled.is_empty() && matches!(self.phase, Phase::Running)
        {
            None
        } else {
            self.obstacle_to_checkpoint(&wish.then).map(String::from)
        }
    }

    fn deny(&mut self, wish: Wish, why: String, out: &mut Out) {
        if let Then::Migrate(_) = wish.then {
            self.fail_migration(&why, out);
        } else if let Then::End(Ending { exit, reason }) = wish.then {
            let reason = format!("{}{NO_LAST_CHECKPOINT}{why}", reason.unwrap_or_default());
            self.end_job(Ending::because(exit, reason), true);
        }
        out.extend(wish.ticket.map(|ticket| HeadEffect::Reply(ticket, Reply::Refused(why))));
    }

    fn wishes_for(&mut self, seq: Seq) -> Vec<Wish> {
        self.checkpoints.wishes.extract_if(.., |wish| wish.from <= seq).collect()
    }

    pub(in crate::head) fn deny_wishes(&mut self, seq: Seq, why: &str, out: &mut Out) {
        self.wishes_for(seq).into_iter().for_each(|wish| self.deny(wish, why.into(), out));
    }

    /// A migration need not wait for the directory.
    pub(super) fn grant_wish_to_migrate(&mut self, seq: Seq, out: &mut Out) {
        let is_it = |wish: &mut Wish| wish.from <= seq && matches!(wish.then, Then::Migrate(_));
        if self.checkpoints.wishes.extract_if(.., is_it).count() > 0 {
            self.migration_checkpointed(out);
        }
    }

    pub(in crate::head) fn withdraw_wish_to_migrate(&mut self) {
        self.checkpoints.wishes.retain(|wish| !matches!(wish.then, Then::Migrate(_)));
    }

    pub(in crate::head) fn warn_of_migration(&mut self) {
        self.checkpoints.briefing.migrations += 1;
    }

    /// The checkpoint is as safe as this job can make it.
    pub(super) fn grant_wishes(&mut self, seq: Seq, out: &mut Out) {
        for Wish { then, ticket, .. } in self.wishes_for(seq) {
            let resume = format!("--resume goes on from checkpoint {seq}");
            match then {
                Then::GoOn => {}
                Then::Migrate(_) => self.migration_checkpointed(out),
                Then::Stop(why) => {
                    self.end_job(Ending::because(exit::STOPPED, format!("{why}; {resume}")), false)
                }
                Then::End(Ending { exit, reason }) => {
                    self.end_job(
                        Ending::because(exit, format!("{}; {resume}", reason.unwrap_or_default())),
                        true,
                    );
                }
            }
            let durable = self.job.checkpoints.dir.is_some();
            out.extend(
                ticket
                    .map(|ticket| HeadEffect::Reply(ticket, Reply::Checkpointed { seq, durable })),
            );
        }
    }

    pub(in crate::head) fn checkpoints_deadline(&self) -> Option<Time> {
        let waiting = self.checkpoints.wishes.iter().filter(|wish| !self.is_in_hand(wish));
        // A poll that is overdue waits for a report.
        let poll = self.next_poll().filter(|at| *at > self.now);
        waiting
            .map(|wish| wish.until)
            .chain(poll)
            .chain(self.request_deadline())
            .chain(self.last_chance())
            .min()
    }
}
