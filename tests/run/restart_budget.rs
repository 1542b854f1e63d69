//! Which SDK checkpoints refill the default restart budget.

use crate::common::walker::example;
use crate::common::{Outcome, Sandbox};

fn run_repeater(mode: &str) -> Outcome {
    Sandbox::new().run(&format!("-n 2 --on-failure restart {} {mode}", example("repeater")))
}

#[test]
fn saving_the_same_state_again_does_not_refill_the_budget() {
    for mode in ["identical", "forgetful"] {
        let outcome = run_repeater(mode).expect(3).says("all 3 restarts are used");
        assert_eq!(outcome.events_of("restarting").len(), 3, "{mode}");
    }
}

#[test]
fn saving_the_same_step_with_a_restart_count_ends_the_job() {
    run_repeater("stamped").expect(3).says("all 3 restarts are used");
}

#[test]
fn one_new_step_in_each_epoch_refills_the_budget() {
    assert_eq!(run_repeater("advancing").expect(0).events_of("restarting").len(), 8);
}

#[test]
fn partial_line_is_flushed_at_a_checkpoint() {
    let outcome = Sandbox::new().run(&format!("{} killed", example("repeater")));
    assert_eq!(outcome.expect(137).stdout, "partial");
}
