//! Whether the SDK's messages arrive once and in order, and whether its calls return.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use stanchion_protocol::{Answer, Epoch, Proc, Rank, Setback};

use super::{Rule, Rules};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Send,
    TryReceiveAny,
    Receive,
    Revoke,
}

#[derive(Clone, Copy, Debug)]
pub struct MessageCall {
    pub epoch: Epoch,
    /// Each step has a group of its own.
    pub step: u32,
    /// The destination of a send, or else the only rank that sends to the caller.
    pub peer: Rank,
    pub operation: Operation,
}

type GroupKey = (Epoch, u32);

#[derive(Default)]
pub struct Messages {
    /// By group and sender.
    channels: BTreeMap<(GroupKey, Rank), Channel>,
    pending_calls: BTreeMap<Proc, PendingCall>,
    /// The groups for which a revoke has been called, and those for which one has returned.
    revoking: BTreeSet<GroupKey>,
    revoked: BTreeSet<GroupKey>,
}

#[derive(Default)]
struct Channel {
    /// The sends that have returned without an error.
    accepted_count: u32,
    received_count: u32,
}

/// A call, and what was true when it started. Later changes may or may not affect its answer.
struct PendingCall {
    call: MessageCall,
    had_unread_message: bool,
    was_revoked: bool,
}

impl MessageCall {
    /// Returns bytes that no other message of the job has.
    pub fn build_payload(self, sender: Rank, message_index: u32) -> Bytes {
        let Self { epoch, step, .. } = self;
        format!("epoch {epoch} step {step} rank {sender} message {message_index}").into()
    }

    fn get_group(self) -> GroupKey {
        (self.epoch, self.step)
    }
}

impl Rules {
    pub fn record_message_call(&mut self, proc: Proc, call: MessageCall) {
        let (messages, group) = (&mut self.messages, call.get_group());
        let had_unread_message =
            matches!(call.operation, Operation::Receive | Operation::TryReceiveAny)
                && (messages.channels.get(&(group, call.peer)))
                    .is_some_and(|channel| channel.received_count < channel.accepted_count);
        if call.operation == Operation::Revoke {
            messages.revoking.insert(group);
        }
        let was_revoked = messages.revoked.contains(&group);
        messages.pending_calls.insert(proc, PendingCall { call, had_unread_message, was_revoked });
    }

    pub fn check_message_answer(&mut self, proc: Proc, answer: &Answer) {
        let Some(pending) = self.messages.pending_calls.remove(&proc) else { return };
        let PendingCall { call, had_unread_message, was_revoked } = pending;
        let (group, has_peer_ended) = (call.get_group(), self.has_rank_ended(call.peer));
        // The desired state describes only the newest epoch, and only its ranks have mailboxes.
        let is_current = self.is_current_epoch(call.epoch) && !self.orders.stop.contains(proc.rank);
        let messages = &mut self.messages;
        let error = match (call.operation, answer) {
            (Operation::Revoke, Answer::Done) => {
                messages.revoked.insert(group);
                return;
            }
            (_, Answer::Setback(Setback::Revoked)) if messages.revoking.contains(&group) => return,
            (_, Answer::Setback(Setback::Revoked)) => "no rank has revoked the group",
            _ if was_revoked => "the group was revoked",
            (Operation::Send, Answer::Done) => {
                messages.channels.entry((group, proc.rank)).or_default().accepted_count += 1;
                return;
            }
            (_, Answer::Message(sender, payload)) => {
                let channel = messages.channels.entry((group, call.peer)).or_default();
                let expected = call.build_payload(call.peer, channel.received_count);
                channel.received_count += 1;
                if (*sender, payload) == (call.peer, &expected) {
                    return;
                }
                "that is not the next message"
            }
            _ if !is_current => return,
            _ if had_unread_message => "a message was unread",
            (_, Answer::Setback(Setback::Failed(ranks))) if ranks.is_subset(&self.orders.dead) => {
                return;
            }
            (_, Answer::Setback(Setback::Finished)) if has_peer_ended => return,
            (Operation::TryReceiveAny, Answer::Done) => return,
            _ => "nothing explains that",
        };
        self.broken(
            Rule::OrderedMessages,
            format!("{call:?} of {proc} gave {answer:?}, but {error}"),
        );
    }

    /// Called when the job hangs, to name the call that should have returned.
    pub(super) fn check_pending_calls(&mut self) {
        let is_blocked = |(proc, pending): &(&Proc, &PendingCall)| {
            let call = pending.call;
            let is_released =
                self.has_rank_ended(call.peer) || self.messages.revoked.contains(&call.get_group());
            is_released && self.is_current_epoch(call.epoch) && !self.has_rank_ended(proc.rank)
        };
        if let Some((proc, pending)) = self.messages.pending_calls.iter().find(is_blocked) {
            self.broken(Rule::NoBlockedCall, format!("{:?} of {proc} never returns", pending.call));
        }
    }

    fn is_current_epoch(&self, epoch: Epoch) -> bool {
        self.orders.plan.as_ref().is_some_and(|plan| plan.epoch == epoch)
    }

    /// Returns true if the newest process of `rank` has exited, or the head has given `rank` up.
    fn has_rank_ended(&self, rank: Rank) -> bool {
        let newest = self.newest.get(rank.0 as usize).and_then(Option::as_ref);
        newest.is_some_and(|record| record.fate.is_some())
            || self.orders.killed.contains(rank)
            || self.orders.dead.contains(rank)
    }
}
