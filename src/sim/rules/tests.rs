//! For each rule, pairs of histories that differ in one fact: the checker must accept the true
//! one, and report that rule for the false one.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use stanchion_protocol::{
    Answer, CheckpointId, Epoch, Event, EventKind, Gathered, HostId, HostSet, JobId,
    MigrationState, ON_REQUEST, OnFailure, Orders, Output, Plan, Proc, Program, Rank, RankSet, Seq,
    Setback, Severity, Stream, Term, Ticket, World,
};
use strum::VariantArray;

use super::{Fate, MessageCall, Operation, Place, Places, Rule, Rules};
use crate::scenario::{Action, Scenario};
use crate::sim::restart_files::Content;
use crate::sim::vault::Snapshot;
use crate::sim::workload::signature;

/// Continues the history of [`start_job`], and violates its rule if `is_false`.
type History = fn(rules: &mut Rules, is_false: bool);

const PROCS: [Proc; 2] = [build_proc(0, 0), build_proc(1, 0)];
const HOSTS: [HostId; 2] = [HostId(0), HostId(1)];
const JOB_ID: JobId = JobId(uuid::Uuid::nil());

#[test]
fn each_rule_accepts_true_histories_and_rejects_false_ones() {
    let mut mismatches = Vec::new();
    for &rule in Rule::VARIANTS {
        let histories = list_histories(rule);
        assert!(!histories.is_empty(), "{rule:?} has no history");
        for (index, history) in histories.iter().enumerate() {
            for is_false in [false, true] {
                let mut rules = start_job();
                history(&mut rules, is_false);
                let actual = rules.verdict();
                if actual.as_ref().map(|violation| violation.rule) != is_false.then_some(rule) {
                    mismatches.push(format!("{rule:?}[{index}], is_false={is_false}: {actual:?}"));
                }
            }
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

/// The match has no wildcard, so that a new rule does not compile without a history.
fn list_histories(rule: Rule) -> &'static [History] {
    match rule {
        Rule::OneIncarnation => &[
            |rules, is_false| {
                end_process(rules, PROCS[0], Fate::Stopped);
                if !is_false {
                    end_process(rules, PROCS[1], Fate::Stopped);
                }
                rules.started(build_proc(0, 1), Epoch(1), HOSTS[0]);
            },
            |rules, is_false| {
                end_process(rules, PROCS[usize::from(is_false)], Fate::Fenced);
                rules.daemon_lost(HOSTS[0]);
            },
            |rules, is_false| {
                let source = build_proc(1, is_false.into());
                rules.fetched(PROCS[0], Rank(1), &signature(source));
            },
        ],
        Rule::EpochsRise => &[
            |rules, is_false| {
                for epoch in [1, u32::from(!is_false)].map(Epoch) {
                    rules.event(&Event { epoch, ..build_event(EventKind::EpochStarted) }, None);
                }
            },
            |rules, is_false| {
                publish_plan(rules, Epoch(2));
                publish_plan(rules, Epoch(if is_false { 1 } else { 3 }));
            },
            |rules, is_false| {
                end_process(rules, PROCS[0], Fate::Struck);
                rules.started(build_proc(0, (!is_false).into()), Epoch(0), HOSTS[0]);
            },
        ],
        Rule::HonestExit => &[|rules, is_false| {
            end_process(rules, PROCS[0], Fate::Finished);
            end_process(rules, PROCS[1], if is_false { Fate::Stopped } else { Fate::Finished });
            rules.head_exited(Term::FIRST, 0);
        }],
        Rule::TrueReports => &[
            |rules, is_false| {
                end_process(rules, PROCS[0], Fate::Struck);
                end_process(rules, PROCS[1], Fate::Victim);
                report_failure(rules, is_false.into());
            },
            |rules, is_false| {
                end_process(rules, PROCS[0], Fate::Struck);
                report_failure(rules, is_false.into());
            },
            |rules, is_false| {
                end_process(rules, PROCS[0], Fate::Struck);
                for _ in 0..=u32::from(is_false) {
                    report_failure(rules, 0);
                }
            },
            |rules, is_false| {
                end_process(rules, PROCS[0], Fate::Struck);
                end_process(rules, PROCS[1], Fate::Stopped);
                if !is_false {
                    report_failure(rules, 0);
                }
                rules.head_exited(Term::FIRST, 1);
            },
        ],
        Rule::Agreement => &[
            |rules, is_false| {
                update_orders(rules, |orders| orders.dead = RankSet::one(Rank(1)));
                if !is_false {
                    rules.told_of_deaths(HOSTS[0], Some(Epoch(0)), &RankSet::one(Rank(1)));
                }
                rules.entered(PROCS[0], 0);
                let data = vec![(Rank(0), Bytes::copy_from_slice(&signature(PROCS[0])))];
                rules.left(PROCS[0], 0, 0..2, &Gathered { serial: 1, data });
            },
            |rules, is_false| {
                update_orders(rules, |orders| orders.dead = RankSet::one(Rank(1)));
                let announced = RankSet::one(Rank((!is_false).into()));
                rules.told_of_deaths(HOSTS[0], Some(Epoch(0)), &announced);
            },
        ],
        Rule::WholeOutput => &[
            |rules, is_false| deliver_lines(rules, if is_false { &[2, 1] } else { &[1, 2] }),
            |rules, is_false| deliver_lines(rules, if is_false { &[1, 1] } else { &[1, 2] }),
            |rules, is_false| {
                deliver_lines(rules, if is_false { &[1] } else { &[1, 2] });
                end_processes(rules, Fate::Finished);
                rules.head_exited(Term::FIRST, 0);
            },
        ],
        Rule::NoNeedlessLoss => &[|rules, is_false| {
            rules.troubled(&Places::one(Place::from(0)), false);
            rules.event(&build_event(EventKind::HostLost), Some(Place::from(u32::from(is_false))));
        }],
        Rule::PolicyKept => &[
            |rules, is_false| {
                end_processes(rules, if is_false { Fate::Stopped } else { Fate::Struck });
                rules.event(&build_event(EventKind::Restarting), None);
            },
            |rules, is_false| {
                rules.policy = if is_false { OnFailure::Abort } else { OnFailure::Restart };
                end_processes(rules, Fate::Struck);
                rules.event(&build_event(EventKind::Restarting), None);
            },
            |rules, is_false| {
                end_processes(rules, if is_false { Fate::Stopped } else { Fate::Struck });
                rules.event(&Event { exit: Some(1), ..build_event(EventKind::JobEnded) }, None);
            },
        ],
        Rule::NoHang => &[
            |rules, is_false| rules.run_ended(!is_false, None),
            |rules, is_false| {
                rules.asked(Term::FIRST, Ticket(1));
                if !is_false {
                    rules.replied(Ticket(1));
                }
                end_processes(rules, Fate::Finished);
                rules.head_exited(Term::FIRST, 0);
            },
        ],
        Rule::NothingLeft => &[
            |rules, is_false| rules.run_ended(true, is_false.then_some("h1")),
            |rules, is_false| {
                if !is_false {
                    end_processes(rules, Fate::Stopped);
                }
                rules.head_exited(Term::FIRST, 1);
            },
        ],
        Rule::SameCall => &[
            |rules, is_false| {
                rules.asked_whether_due(PROCS[0], Epoch(0), 3, 1, true);
                rules.asked_whether_due(PROCS[1], Epoch(0), 3, (!is_false).into(), !is_false);
            },
            |rules, is_false| {
                let id = build_checkpoint_id(1);
                rules.handed_over(id, build_snapshot(0, 10));
                rules.handed_over(id, build_snapshot(1, 10 + u64::from(is_false)));
            },
        ],
        Rule::SoundRestore => &[
            |rules, is_false| {
                let id = commit_checkpoint(rules, 1, &HOSTS);
                let snapshot = Snapshot { is_intact: !is_false, ..build_snapshot(0, 10) };
                rules.restored(PROCS[0], Epoch(0), Some((id, snapshot)));
            },
            |rules, is_false| {
                let ids = [1, 2].map(|seq| commit_checkpoint(rules, seq, &HOSTS));
                rules.restored(PROCS[0], Epoch(0), Some((ids[1], build_snapshot(0, 10))));
                let id = ids[usize::from(!is_false)];
                rules.restored(PROCS[1], Epoch(0), Some((id, build_snapshot(1, 10))));
            },
            |rules, is_false| {
                let id = commit_checkpoint(rules, 1, &HOSTS);
                let origin = (!is_false).then_some((id, build_snapshot(0, 10)));
                rules.restored(PROCS[0], Epoch(0), origin);
            },
        ],
        Rule::SafeCheckpoint => &[
            |rules, is_false| _ = commit_checkpoint(rules, 1, &HOSTS[usize::from(is_false)..]),
            |rules, is_false| {
                let ids = [1, 2].map(|seq| commit_checkpoint(rules, seq, &HOSTS));
                rules.discarded(HOSTS[0], ids[usize::from(is_false)], &RankSet::range(0..2));
            },
            |rules, is_false| {
                let id = commit_checkpoint(rules, 1, &HOSTS);
                if !is_false {
                    rules.published(id, BTreeSet::from([id.seq]));
                }
                end_processes(rules, Fate::Stopped);
                rules.head_exited(Term::FIRST, 1);
            },
        ],
        Rule::BoundedMemory => &[|rules, is_false| {
            let ids: Vec<_> = (1..=4 + u32::from(is_false)).map(build_checkpoint_id).collect();
            rules.memory_holds(HOSTS[0], ids.iter());
        }],
        Rule::FreeMigration => &[
            |rules, is_false| {
                end_process(rules, PROCS[usize::from(is_false)], Fate::Stopped);
                rules.event(&build_event(EventKind::HostDrained), Some(Place::from(0)));
            },
            |rules, is_false| {
                use MigrationState::*;
                for state in [Requested, Running, Checkpointing, Restarting] {
                    report_migration(rules, state);
                }
                end_processes(rules, Fate::Struck);
                let state = (!is_false).then(|| ON_REQUEST.into());
                rules.event(&Event { state, ..build_event(EventKind::Restarting) }, None);
                report_migration(rules, Finished);
            },
        ],
        Rule::OneHead => &[
            |rules, is_false| {
                rules.recorded(Term::FIRST, 1);
                if !is_false {
                    rules.confirmed(Term::FIRST, true);
                }
                rules.released(Term::FIRST);
            },
            |rules, is_false| {
                rules.confirmed(Term(2), true);
                rules.confirmed(Term(if is_false { 1 } else { 3 }), true);
            },
            |rules, is_false| {
                rules.struck(if is_false { &Action::Ps } else { &Action::KillHead });
                rules.head_started(HOSTS[0], Term(2));
            },
            |rules, is_false| {
                rules.struck(&Action::KillHead);
                rules.head_started(HOSTS[0], Term(2));
                let heartbeat = Term(if is_false { 1 } else { 2 }).heartbeat_base();
                rules.echoed(HOSTS[0], heartbeat, &HostSet::one(HOSTS[0]));
            },
        ],
        Rule::NoTornResume => &[|rules, is_false| {
            let write_count = if is_false { 1 } else { 2 };
            let content = Content { step: 1, write_count, expected_write_count: 2 };
            rules.resumed_from_file(PROCS[0], Some(Some(content)), Some(content));
        }],
        Rule::OrderedMessages => &[
            |rules, is_false| receive_messages(rules, if is_false { &[1, 0] } else { &[0, 1] }),
            |rules, is_false| receive_messages(rules, if is_false { &[0, 0] } else { &[0, 1] }),
            |rules, is_false| {
                receive_messages(rules, if is_false { &[0] } else { &[0, 1] });
                end_process(rules, PROCS[0], Fate::Finished);
                complete_call(rules, 1, Operation::Receive, Answer::Setback(Setback::Finished));
            },
            |rules, is_false| {
                update_orders(rules, |orders| orders.dead = RankSet::range(0..(!is_false).into()));
                let answer = Answer::Setback(Setback::Failed(RankSet::one(Rank(0))));
                complete_call(rules, 1, Operation::Receive, answer);
            },
            |rules, is_false| {
                if !is_false {
                    complete_call(rules, 0, Operation::Revoke, Answer::Done);
                }
                complete_call(rules, 1, Operation::Receive, Answer::Setback(Setback::Revoked));
            },
            |rules, is_false| {
                if is_false {
                    complete_call(rules, 0, Operation::Revoke, Answer::Done);
                }
                complete_call(rules, 1, Operation::Send, Answer::Done);
            },
        ],
        Rule::NoBlockedCall => &[
            |rules, is_false| {
                rules.record_message_call(PROCS[1], build_call(1, Operation::Receive));
                end_process(rules, PROCS[0], Fate::Finished);
                if !is_false {
                    rules.check_message_answer(PROCS[1], &Answer::Setback(Setback::Finished));
                }
                rules.run_ended(!is_false, None);
            },
            |rules, is_false| {
                rules.record_message_call(PROCS[1], build_call(1, Operation::Receive));
                let operation = if is_false { Operation::Revoke } else { Operation::Send };
                complete_call(rules, 0, operation, Answer::Done);
                rules.check_pending_calls();
            },
        ],
    }
}

/// Returns the checker of a job in epoch 0, in which each of [`PROCS`] runs on one of [`HOSTS`].
fn start_job() -> Rules {
    let text = "cluster.hosts = 2\njob = { on-failure = 'restart', checkpoint-dir = 'saved' }";
    let mut rules = Rules::new(&Scenario::parse(text).unwrap());
    publish_plan(&mut rules, Epoch(0));
    for (proc, host) in PROCS.into_iter().zip(HOSTS) {
        rules.daemon_started(host, Place::from(host.0));
        rules.started(proc, Epoch(0), host);
        rules.runs(proc, true);
    }
    rules
}

const fn build_proc(rank: u32, epoch: u32) -> Proc {
    Proc { rank: Rank(rank), epoch: Epoch(epoch) }
}

fn build_checkpoint_id(seq: u32) -> CheckpointId {
    CheckpointId { seq: Seq(seq), job: JOB_ID, epoch: Epoch(0) }
}

fn build_snapshot(rank: u32, iteration_count: u64) -> Snapshot {
    Snapshot { rank: Rank(rank), done: iteration_count, is_intact: true }
}

fn build_event(kind: EventKind) -> Event {
    Event {
        time: 0.0,
        event: kind,
        severity: Severity::Info,
        job: JOB_ID,
        epoch: Epoch(0),
        rank: None,
        host: None,
        state: None,
        cause: None,
        checkpoint: None,
        ranks: None,
        victims: None,
        exit: None,
        since: None,
        pause: None,
        seats: None,
        message: String::new(),
    }
}

fn update_orders(rules: &mut Rules, update: impl FnOnce(&mut Orders)) {
    let mut orders = Orders::clone(&rules.orders);
    orders.serial += 1;
    update(&mut orders);
    rules.orders(&Arc::new(orders));
}

fn publish_plan(rules: &mut Rules, epoch: Epoch) {
    let programs = vec![Program { ranks: 2, ..Program::default() }];
    let worlds = vec![World { epoch, programs, ..World::default() }];
    let plan = Plan { epoch, worlds, ..Plan::default() };
    update_orders(rules, |orders| orders.plan = Some(Arc::new(plan)));
}

fn end_process(rules: &mut Rules, proc: Proc, exit_cause: Fate) {
    rules.runs(proc, false);
    rules.died(proc, exit_cause);
}

fn end_processes(rules: &mut Rules, exit_cause: Fate) {
    PROCS.into_iter().for_each(|proc| end_process(rules, proc, exit_cause));
}

fn report_failure(rules: &mut Rules, rank: u32) {
    let event = Event { rank: Some(Rank(rank)), ..build_event(EventKind::RankFailed) };
    rules.event(&event, Some(Place::from(rank)));
}

fn report_migration(rules: &mut Rules, state: MigrationState) {
    let state = Some(state.to_string());
    rules.event(&Event { state, ..build_event(EventKind::Migration) }, None);
}

/// Rank 0 writes lines 1 and 2, and the user receives `line_numbers`.
fn deliver_lines(rules: &mut Rules, line_numbers: &[u32]) {
    rules.next_line(PROCS[0]);
    rules.next_line(PROCS[0]);
    for line_number in line_numbers {
        let bytes = format!("{line_number}\n").into();
        rules.output_arrived(&Output { proc: PROCS[0], stream: Stream::Stdout, bytes });
    }
}

fn build_call(rank: u32, operation: Operation) -> MessageCall {
    MessageCall { epoch: Epoch(0), step: 1, peer: Rank(1 - rank), operation }
}

fn complete_call(rules: &mut Rules, rank: u32, operation: Operation, answer: Answer) {
    rules.record_message_call(build_proc(rank, 0), build_call(rank, operation));
    rules.check_message_answer(build_proc(rank, 0), &answer);
}

/// Rank 0 sends messages 0 and 1, and rank 1 receives those with `message_indices`.
fn receive_messages(rules: &mut Rules, message_indices: &[u32]) {
    (0..2).for_each(|_| complete_call(rules, 0, Operation::Send, Answer::Done));
    for &index in message_indices {
        let payload = build_call(0, Operation::Send).build_payload(Rank(0), index);
        complete_call(rules, 1, Operation::Receive, Answer::Message(Rank(0), payload));
    }
}

/// Commits checkpoint `seq` of iteration 10, with a copy of all snapshots on each of `holders`.
fn commit_checkpoint(rules: &mut Rules, seq: u32, holders: &[HostId]) -> CheckpointId {
    let id = build_checkpoint_id(seq);
    (0..2).for_each(|rank| rules.handed_over(id, build_snapshot(rank, 10)));
    holders.iter().for_each(|host| rules.holds(*host, id, &RankSet::range(0..2)));
    let checkpoint = Some(id.seq);
    rules.event(&Event { checkpoint, ..build_event(EventKind::CheckpointCommitted) }, None);
    id
}
