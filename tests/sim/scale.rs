//! The head's work grows with its children, not with the ranks.

use stanchion::scenario::Scenario;
use stanchion::sim::Simulation;

use crate::passes;

fn head_messages(hosts: u32, slots: u32, radix: u32) -> u64 {
    let text = format!(
        r#"
        cluster = {{ hosts = {hosts}, slots = {slots} }}
        job = {{ on-failure = "restart", spares = 1, radix = {radix} }}
        workload = {{ work = "20s" }}
        fault = [{{ on = "epoch-started", after = "1s", crash-host = "h{}" }}]
        expect = {{ exit = 0, restarts = 1 }}
        "#,
        hosts - 1
    );
    passes(&text, Simulation::new(&Scenario::parse(&text).unwrap())).counts.head_messages
}

#[test]
fn the_head_handles_a_few_messages_for_each_child() {
    for (hosts, slots, radix) in [(20, 1, 4), (20, 64, 4), (600, 4, 4), (600, 4, 16)] {
        let messages = head_messages(hosts, slots, radix);
        assert!(messages <= 40 * u64::from(radix), "{messages} for {hosts} hosts of {slots} slots");
    }
}

#[test]
fn watching_for_hangs_costs_the_head_no_more_on_many_hosts_than_on_few() {
    let [few, many] = [20, 120].map(|hosts| {
        let text = format!(
            r#"
            cluster = {{ hosts = {hosts}, slots = 2 }}
            job = {{ hang-timeout = "2s", radix = 4 }}
            workload = {{ work = "30s", steps = 40, kind = "independent" }}
            expect = {{ exit = 0, never = ["rank-slow"] }}
            "#
        );
        passes(&text, Simulation::new(&Scenario::parse(&text).unwrap())).counts.head_messages
    });
    assert!(many < few + 100, "{few} and {many}");
}

#[test]
fn a_large_job_goes_the_same_way_while_its_calm_hosts_doze() {
    let text = r#"
        cluster = { hosts = 131, slots = 32 }
        job = { on-failure = "restart", spares = 2, radix = 4, checkpoint-every = "10s" }
        workload = { work = "25s", checkpoint-size = "1MiB" }
        fault = [{ at = "15s", crash-host = "h100" }, { at = "21s", crash-host = "h6" }]
        expect = { exit = 0, restarts = 1, ranks = 4128 }
    "#;
    let scenario = Scenario::parse(text).unwrap();
    let [dozing, awake] = [false, true].map(|every_message| {
        passes(text, Simulation { every_message, ..Simulation::new(&scenario) })
    });
    assert_eq!(dozing.events.len(), awake.events.len());
    for (ours, theirs) in dozing.events.iter().zip(&awake.events) {
        assert_eq!((ours.event, &ours.host), (theirs.event, &theirs.host));
        assert!((ours.time - theirs.time).abs() < 0.1, "{ours:?} and {theirs:?}");
    }
    assert!(dozing.counts.messages < awake.counts.messages);
}

#[test]
fn in_a_large_job_damaged_snapshots_are_sought_apart_from_their_neighbours() {
    let text = r#"
        cluster = { hosts = 130, slots = 32 }
        job = { on-failure = "restart", wait-for-hosts = "1h", checkpoint-every = "10s" }
        workload = { work = "25s", checkpoint-size = "1MiB" }
        fault = [
            { at = "14s", corrupt-checkpoint = "newest", ranks = "40-41,50", copies = "home" },
            { at = "15s", crash-host = "h100", for = "20s" },
            { at = "40s", add-host = "h100" },
        ]
        [expect]
        exit = 0
        events = ["host-added", "checkpoint-restored checkpoint=1", "checkpoint-committed"]
        never = ["checkpoint-rejected"]
    "#;
    passes(text, Simulation::new(&Scenario::parse(text).unwrap()));
}
