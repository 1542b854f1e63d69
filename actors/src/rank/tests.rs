use stanchion_protocol::{Epoch, Rank, Recovery, exit};

use super::*;

fn exited(status: ExitStatus, doomed: bool) -> RankInput {
    RankInput::Exited { status, doomed, remains: false, last_words: String::new(), oom_kill: None }
}

fn code(code: u8) -> RankInput {
    exited(ExitStatus::Code(code), false)
}

fn killed(signal: Signal) -> RankInput {
    exited(ExitStatus::Signal(signal), false)
}

fn stop(end: End) -> RankInput {
    RankInput::Stop { end, mode: StopMode::default() }
}

/// Feeds `inputs` to a running rank, then lets every timer fire. `get_sample` gets the elapsed
/// seconds. Returns each effect with the second at which it came.
fn run_rank(
    on_failure: OnFailure,
    inputs: Vec<RankInput>,
    get_sample: impl Fn(u64) -> ProcessSample,
) -> Vec<(u64, RankEffect)> {
    let proc = Proc { rank: Rank(0), epoch: Epoch(0) };
    let recovery = Recovery { on_failure, ..Recovery::default() };
    let job = JobSpec { grace: Duration::from_secs(5), recovery, ..JobSpec::default() };
    let (mut rank, mut out) = (RankMachine::new(proc, &job), Vec::new());
    for input in [RankInput::Launch, RankInput::Spawned { pid: 7 }].into_iter().chain(inputs) {
        rank.handle(Time::ZERO, input, &mut out);
    }
    let mut history: Vec<_> = out.drain(..).skip(2).map(|effect| (0, effect)).collect();
    while let Some(now) = rank.deadline() {
        let seconds = (now - Time::ZERO).as_secs();
        rank.wake(now, &mut out);
        if out.pop_if(|effect| *effect == RankEffect::Sample).is_some() {
            let sample = get_sample(seconds);
            rank.handle(now, RankInput::Sampled { sample, last_words: String::new() }, &mut out);
        }
        history.extend(out.drain(..).map(|effect| (seconds, effect)));
    }
    history
}

fn effects(inputs: Vec<RankInput>) -> Vec<RankEffect> {
    let history = run_rank(OnFailure::Abort, inputs, |_| ProcessSample::default());
    history.into_iter().map(|(_, effect)| effect).collect()
}

/// Returns the second at which the rank first gets `signal`.
fn get_signal_time(
    signal: Signal,
    inputs: Vec<RankInput>,
    get_sample: impl Fn(u64) -> ProcessSample,
) -> Option<u64> {
    let mut history = run_rank(OnFailure::Abort, inputs, get_sample).into_iter();
    history.find(|(_, effect)| *effect == RankEffect::Terminate(signal)).map(|(time, _)| time)
}

#[test]
fn ends_in_exactly_one_state() {
    use RankInput::{Disconnected, Finalized, Garbled, Joined};
    let abort = || RankInput::Aborted { end: End::CalledAbort(7), last_words: String::new() };
    let cleanup = || stop(End::KilledInCleanup);
    let bound = End::SensorBoundExceeded(Bound::Memory { used: 2, limit: 1 });
    let error = StartError { exit_status: exit::NOT_FOUND, reason: "no such file".into() };
    let cases = [
        (vec![code(0)], End::Finished),
        (vec![Joined, Finalized, Disconnected, code(0)], End::Finished),
        (vec![Joined, Finalized, code(3)], End::ExitedNonZero(3)),
        (vec![Joined, Disconnected, killed(Signal::SEGV)], End::KilledBySignal(Signal::SEGV)),
        (vec![Joined, abort(), cleanup(), code(1)], End::CalledAbort(7)),
        (vec![Joined, code(0)], End::EndedWithoutFinalizing),
        (vec![Joined, Finalized, Joined, code(0)], End::EndedWithoutFinalizing),
        (vec![Joined, Disconnected, cleanup(), code(137)], End::ExitedNonZero(137)),
        (vec![Joined, Disconnected, cleanup()], End::EndedWithoutFinalizing),
        (vec![Joined, Disconnected, cleanup(), Finalized, code(0)], End::Finished),
        (vec![RankInput::SpawnFailed(error.clone())], End::FailedToStart(error)),
        (vec![stop(End::KilledByCommand), code(0)], End::KilledByCommand),
        (vec![Joined, cleanup(), abort(), killed(Signal::SEGV)], End::KilledInCleanup),
        (vec![cleanup(), exited(ExitStatus::Code(3), true)], End::ExitedNonZero(3)),
        (vec![cleanup(), killed(Signal::KILL)], End::KilledBySignal(Signal::KILL)),
        (vec![stop(bound.clone()), killed(Signal::TERM)], bound),
        (vec![stop(End::HeartbeatFailed), killed(Signal::KILL)], End::HeartbeatFailed),
        (vec![Garbled("x".into()), killed(Signal::TERM)], End::CommunicationFailed("x".into())),
        (vec![stop(End::Migrated), code(0)], End::Migrated),
    ];
    for (inputs, end) in cases {
        let story = format!("{inputs:?}");
        let (mut failures, mut ends) = (Vec::new(), Vec::new());
        for effect in effects(inputs) {
            match effect {
                RankEffect::Update(StateUpdate::Failed(failure)) => failures.push(failure.end),
                RankEffect::Update(StateUpdate::Ended(end)) => ends.push(end),
                _ => {}
            }
        }
        assert_eq!(failures, Vec::from_iter(end.is_failure().then(|| end.clone())), "{story}");
        assert_eq!(ends, [end], "{story}");
    }
}

#[test]
fn a_process_that_survives_sigkill_is_reported() {
    let expected = [
        RankEffect::Terminate(Signal::TERM),
        RankEffect::Terminate(Signal::KILL),
        RankEffect::Update(StateUpdate::Unkillable { pid: 7 }),
        RankEffect::Update(StateUpdate::Ended(End::KilledInCleanup)),
    ];
    assert_eq!(effects(vec![stop(End::KilledInCleanup)]), expected);
}

#[test]
fn sigkill_waits_for_a_core_dump_while_it_grows() {
    let get_kill_time = |mode, stall_time: u64| {
        let inputs = vec![RankInput::Stop { end: End::KilledInCleanup, mode }];
        get_signal_time(Signal::KILL, inputs, |seconds| ProcessSample {
            is_dumping_core: seconds < 2000,
            written_bytes: seconds.min(stall_time) << 20,
            ..ProcessSample::default()
        })
    };
    assert_eq!(get_kill_time(StopMode::default(), u64::MAX), Some(2000));
    assert_eq!(get_kill_time(StopMode::default(), 100), Some(160));
    assert_eq!(get_kill_time(StopMode::Kill, u64::MAX), Some(0));
}

#[test]
fn wrapper_of_crashed_program_gets_bounded_time() {
    let get_term_time = |is_wrapper_left, cpu_percent: u64| {
        let inputs = vec![RankInput::Joined, RankInput::Disconnected, stop(End::KilledInCleanup)];
        get_signal_time(Signal::TERM, inputs, |seconds| ProcessSample {
            is_wrapper_left,
            cpu_time: Duration::from_millis(seconds * cpu_percent * 10),
            ..ProcessSample::default()
        })
    };
    assert_eq!(get_term_time(false, 100), Some(1));
    assert_eq!(get_term_time(true, 5), Some(11));
    assert_eq!(get_term_time(true, 100), Some(601));
}

#[test]
fn survivors_do_not_wait_for_a_wrapper() {
    let inputs = vec![RankInput::Joined, RankInput::Disconnected];
    let sample = ProcessSample { is_wrapper_left: true, ..ProcessSample::default() };
    let history = run_rank(OnFailure::Continue, inputs, |_| sample);
    assert!(matches!(history[1], (1, RankEffect::Update(StateUpdate::Failed(_)))), "{history:?}");
    assert_eq!(history[2], (11, RankEffect::Terminate(Signal::TERM)));
}

#[test]
fn conditional_stop_spares_only_a_finalized_rank() {
    use RankInput::{Finalized, Joined};
    let conditional =
        || RankInput::Stop { end: End::KilledInCleanup, mode: StopMode::UnlessFinalized };
    let get_term_time = |inputs| get_signal_time(Signal::TERM, inputs, |_| Default::default());
    assert_eq!(get_term_time(vec![Joined, conditional(), Finalized]), None);
    assert_eq!(get_term_time(vec![Joined, conditional()]), Some(5));
    let interrupted = vec![Joined, Finalized, conditional(), stop(End::KilledInCleanup)];
    assert_eq!(get_term_time(interrupted), Some(0));
}
