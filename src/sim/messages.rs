//! The SDK's messages. After each step, the ranks pass messages around a ring, in a group of that
//! step. A rank sends one message and receives one, in turn.

use std::time::Duration;

use stanchion_protocol::{
    Answer, Errand, Group, Question, Rank, RankSet, Request, SDK_TAG, Setback, Ticket,
};

use super::process::Pid;
use super::rules::{MessageCall, Operation};
use super::session::{SdkCall, Session};
use super::workload::Activity;
use super::world::World;

/// From this bit on, a ticket holds the number of its call, so that a stale answer is recognised.
const CALL_NUMBER_SHIFT: u32 = 33;

/// The call that a rank makes next or waits in.
#[derive(Clone, Copy, PartialEq)]
pub struct MessageProgress {
    message_index: u32,
    operation: Operation,
}

pub fn is_message_ticket(ticket: Ticket) -> bool {
    ticket.0 >> CALL_NUMBER_SHIFT != 0
}

impl World<'_> {
    /// Starts on the message with `message_index`, or on the next step if there is none.
    pub fn exchange_message(&mut self, pid: Pid, message_index: u32) {
        // A spawned rank cannot use the SDK.
        let is_launched = self.processes.get(pid).is_some_and(|p| p.task.world.start == 0);
        if is_launched && message_index < self.scenario.workload.message_count {
            self.start_message_call(
                pid,
                MessageProgress { message_index, operation: Operation::Send },
            );
        } else {
            self.meet_or_compute(pid);
        }
    }

    pub fn start_message_call(&mut self, pid: Pid, progress: MessageProgress) {
        let Some(process) = self.processes.get(pid) else { return };
        let (proc, task, operation) = (process.proc, &mut process.task, progress.operation);
        let daemon = self.daemons[process.daemon.index()].as_ref();
        let Some(plan) = daemon.and_then(|daemon| daemon.plan.as_ref()) else { return };
        if task.session.as_ref().is_some_and(Session::must_roll_back) {
            return self.call_sdk(pid, SdkCall::Restore);
        }
        let epoch = task.session.as_ref().map_or(plan.epoch, |session| session.epoch);
        let (step, rank_count) = (task.steps_done, task.world.end);
        let offset = if operation == Operation::Send { 1 } else { rank_count - 1 };
        let peer = Rank((proc.rank.0 + offset) % rank_count);
        let call = MessageCall { epoch, step, peer, operation };
        self.rules.record_message_call(proc, call);
        let acked = RankSet::new();
        let errand = match operation {
            Operation::Send => Errand::Send {
                to: peer,
                data: call.build_payload(proc.rank, progress.message_index),
            },
            Operation::TryReceiveAny => Errand::Receive { from: None, acked, wait: false },
            Operation::Receive => Errand::Receive { from: Some(peer), acked, wait: true },
            Operation::Revoke => Errand::Revoke,
        };
        let group = Group { ranks: RankSet::range(0..rank_count), tag: format!("{SDK_TAG}{step}") };
        (task.activity, task.left) = (Activity::Messaging(progress), None);
        task.message_call_count += 1;
        let ticket =
            Ticket(u64::from(task.message_call_count) << CALL_NUMBER_SHIFT | u64::from(pid));
        self.ask(pid, ticket, Request::Ask(Question::Errand { epoch, group, errand }));
    }

    pub fn finish_message_call(&mut self, ticket: Ticket, answer: &Answer) {
        let (pid, workload) = (ticket.0 as Pid, &self.scenario.workload);
        let Some(process) = self.processes.living(pid) else { return };
        let task = &process.task;
        let (Activity::Messaging(progress), None) = (task.activity, task.left) else { return };
        // Only a process that is being stopped may be refused. Any other then blocks the job.
        if ticket.0 >> CALL_NUMBER_SHIFT != u64::from(task.message_call_count)
            || matches!(answer, Answer::Refused(_))
        {
            return;
        }
        self.rules.check_message_answer(process.proc, answer);
        let next_index = progress.message_index + 1;
        let build_call = |operation| Activity::Messaging(MessageProgress { operation, ..progress });
        let activity = match (progress.operation, answer) {
            (Operation::Revoke, _) | (_, Answer::Setback(Setback::Revoked)) => {
                Activity::BeforeMessage(workload.message_count)
            }
            // Its successor may wait for a message that it will now never send.
            (_, Answer::Setback(Setback::Failed(_))) if workload.revokes => {
                build_call(Operation::Revoke)
            }
            (Operation::Send, _) => build_call(Operation::TryReceiveAny),
            (_, Answer::Message(..)) | (Operation::Receive, _) => {
                Activity::BeforeMessage(next_index)
            }
            (Operation::TryReceiveAny, _) => build_call(Operation::Receive),
        };
        self.occupy(pid, activity, Some(Duration::ZERO));
    }
}
