//! A seed gives one run, whatever drives the machines and however they were compiled.

use stanchion::scenario::Scenario;
use stanchion::sim::{Driver, Simulation, random};

use crate::common::Sandbox;

fn trace(scenario: &Scenario, driver: Driver) -> String {
    let mut trace = Vec::new();
    Simulation { driver, trace: Some(&mut trace), ..Simulation::new(scenario) }.run();
    String::from_utf8(trace).unwrap()
}

#[test]
fn actors_and_direct_calls_give_the_same_trace() {
    for seed in 0..30 {
        let scenario = Scenario::parse(&random::scenario(seed)).unwrap();
        let [direct, actors] = [Driver::Direct, Driver::Actors].map(|by| trace(&scenario, by));
        assert!(direct.contains("head 1 <- Start"));
        let difference = direct.lines().zip(actors.lines()).find(|(ours, theirs)| ours != theirs);
        assert_eq!((difference, direct.len()), (None, actors.len()), "seed {seed}");
    }
}

#[test]
fn trace_omits_the_encoded_head_state() {
    let scenario = Scenario::parse("job.head-failover = true\nworkload.work = '1s'").unwrap();
    let trace = trace(&scenario, Driver::Direct);
    let journal_lines: Vec<_> = trace.lines().filter(|line| line.contains("-> Journal(")).collect();
    assert!(journal_lines.iter().any(|line| line.contains("Some(Digest")));
    for line in journal_lines {
        let items: Vec<_> = line.split(", ").collect();
        let is_byte_list = |items: &[&str]| items.iter().all(|item| item.parse::<u8>().is_ok());
        assert!(!items.windows(8).any(is_byte_list), "{line}");
    }
}

#[test]
fn a_seed_gives_the_stored_events_in_every_build() {
    let sandbox = Sandbox::new();
    sandbox.write("pinned.toml", include_str!("pinned.toml"));
    sandbox.operate("sim pinned.toml --events events").expect(0);
    assert!(
        sandbox.read("events") == include_str!("pinned.jsonl"),
        "the events differ. After a change to the machines or the models, store them again:\n\
         cargo run -- sim tests/sim/pinned.toml --events tests/sim/pinned.jsonl"
    );
    sandbox.operate("sim pinned.toml --events events --seed 2").expect(0);
    assert!(sandbox.read("events") != include_str!("pinned.jsonl"), "the seed changes nothing");
}
