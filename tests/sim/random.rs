//! Scenarios that are made up from seeds.

use std::collections::BTreeSet;

use stanchion::scenario::Scenario;
use stanchion::sim::{Rule, Simulation, random, shrink};
use stanchion_protocol::EventKind;
use strum::VariantNames;

use crate::passes;

#[test]
fn a_thousand_seeds_keep_every_rule_and_meet_every_event() {
    let mut unseen: BTreeSet<EventKind> =
        EventKind::VARIANTS.iter().map(|name| name.parse().unwrap()).collect();
    // The models have no standbys, slow ranks, debugger, broken sensor, program files, standard
    // input or resource limits, and no job awaits a host.
    for kind in [
        EventKind::HostAwaited,
        EventKind::StandbyReady,
        EventKind::ColdStart,
        EventKind::RankSlow,
        EventKind::StacksSaved,
        EventKind::SensorFailed,
        EventKind::ProgramChanged,
        EventKind::StdinReplayed,
        EventKind::LimitLowered,
    ] {
        unseen.remove(&kind);
    }
    for seed in 0..1000 {
        let scenario = Scenario::parse(&random::scenario(seed)).unwrap();
        let simulation = Simulation { every_message: seed % 2 == 1, ..Simulation::new(&scenario) };
        for event in passes("sim --random", simulation).events {
            unseen.remove(&event.event);
        }
    }
    assert_eq!(unseen, BTreeSet::new(), "no random scenario leads to these events");
}

#[test]
fn a_failure_shrinks_to_what_it_needs() {
    let text = "seed = 7\n\n[cluster]\nhosts = 9\nslots = 3\n\n[job]\non-failure = \"restart\"\n\
        spares = 2\n\n[[fault]]\nat = \"1m\"\ncrash-host = \"h2\"\n\n[[fault]]\nat = \"2m\"\n\
        hang-rank = 5\n\n[[fault]]\nat = \"3m\"\nreset-link = \"h1\"\n";
    let small = Scenario::parse(&shrink::shrink(text)).unwrap();
    assert_eq!((small.job.hosts.len(), small.job.size(), small.drill.faults.len()), (1, 1, 1));
    assert_eq!(Simulation::new(&small).run().violation.unwrap().rule, Rule::NoHang);
}
