//! Inside real Slurm allocations.

use crate::common::gate::RESTART;
use crate::common::mpi::Mpi;
use crate::common::slurm::Slurm;
use crate::common::walker::{example, expect_answers, first_step};
use crate::common::{BINARY, until};
use crate::staging;

#[test]
#[ignore = "needs root, Slurm and MPICH"]
fn a_node_dies_and_the_job_finishes_with_the_right_answer() {
    let slurm = Slurm::new();
    let program = Mpi::Mpich5.compile("tests/programs/squares.c", &slurm.path(""));
    let script = format!(
        "export UCX_TLS=tcp,self
        $STANCHION run --events events --spares 1 {RESTART} --host-timeout 3s {program} &&
        $STANCHION run --spares 1 uname -n"
    );
    let job = slurm.submit("#SBATCH --no-kill", &script);
    job.wait_for_output("half way in epoch 0", 1);
    slurm.crash("h2");
    job.wait_for_output("half way", 2);
    // As Slurm would by itself, half a minute later.
    slurm.administer("scontrol update nodename=h2 state=down reason=dead");
    slurm.write("go", "");
    let outcome =
        job.wait().expect(0).says("host h2 could not be started: it is not in the allocation");
    let lines = outcome.sorted_lines();
    assert_eq!(lines.last(), Some(&"sum 333833500 on 3 ranks"));
    assert_eq!((&lines[..3], outcome.lost_hosts()), (&["h1", "h3", "h4"][..], vec!["h2"]));
    assert!(!outcome.stderr.contains("--no-kill"), "{}", outcome.stderr);
    // Slurm passes `$TMPDIR` on, so the dead node's directory is in the sandbox.
    slurm.clean_as_host("h2");
    slurm.wait_until_clean();
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_fragile_allocation_and_a_missing_binary_are_named_and_staging_works() {
    let slurm = Slurm::new();
    staging::prepare(&slurm);
    let script = "$STANCHION run --on-failure restart true; echo $?
        $STANCHION doctor | grep ^h2 | tr -s ' '
        $STANCHION run --wdir job --stage-file 'in put' ./app";
    let outcome = slurm.finish(slurm.submit("", script)).expect(0);
    let outcome = outcome.says("add `#SBATCH --no-kill`");
    let outcome = outcome.says("host h2 could not be started: stanchion is missing there");
    for line in ["69", "h2 ok FAILED - - -", "h1 new", "h2 new", "h3 new", "h4 new"] {
        assert!(outcome.stdout.lines().any(|own| own == line), "{line}: {}", outcome.stdout);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_spare_replaces_a_node_whose_death_slurm_has_not_noticed() {
    let slurm = Slurm::new();
    slurm.crash("h2");
    let outcome = slurm.ask(&format!(
        "TMPDIR={} salloc --quiet --no-kill --nodes 4 {BINARY} run --spares 1 {RESTART} uname -n 2>&1",
        slurm.path("tmp").display()
    ));
    let (complaints, mut hosts): (Vec<_>, Vec<_>) =
        outcome.lines().partition(|line| line.len() > 2);
    hosts.sort_unstable();
    assert_eq!((hosts, complaints.len()), (vec!["h1", "h3", "h4"], 1), "{outcome}");
    assert!(complaints[0].starts_with("stanchion: host h2 could not be started"), "{outcome}");
    slurm.wait_until_clean();
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_ranks_leave_a_node_that_slurm_drains() {
    let slurm = Slurm::new();
    let script = format!(
        "$STANCHION run --events events --spares 1 --health-every 200ms {}",
        example("walker")
    );
    let job = slurm.submit("#SBATCH --no-kill", &script);
    job.wait_for_output("begins epoch 0", 3);
    slurm.administer("scontrol update nodename=h2 state=drain reason='a bad fan'");
    assert_eq!(job.wait_for_event("host-drained", 1)["host"], "h2");
    slurm.crash("h2");
    slurm.write("hurry", "");
    let outcome = expect_answers(job.wait(), "-n 3");
    let outcome = outcome.says(r#"host h2 is expected to fail: Slurm drains it: "a bad fan""#);
    assert!(outcome.events_of("rank-failed").is_empty() && outcome.lost_hosts().is_empty());
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_approach_of_the_time_limit_takes_a_last_checkpoint() {
    let slurm = Slurm::new();
    // The shortest limit is a minute, and the checkpoint comes no earlier than half way.
    let script = format!("$STANCHION run --checkpoint-dir ck {}", example("walker"));
    slurm
        .submit("#SBATCH --time=1", &script)
        .wait()
        .expect(75)
        .says("the allocation is about to end");
    let resumed = slurm.run_walker("-n 4 --checkpoint-dir ck --resume");
    assert!(first_step(&expect_answers(resumed, "-n 4"), 0) > 0);
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_job_survives_the_node_of_its_batch_script() {
    let slurm = Slurm::new();
    let options = "--events events --head-failover --state-dir state --host-timeout 4s --spares 1";
    let script = format!(
        "{BINARY} run {options} --on-failure restart --checkpoint-every 1s {}",
        example("walker")
    );
    slurm.write("job.sh", format!("#!/bin/sh\ncd {}; {script}\n", slurm.path("").display()));
    slurm.ask(&format!(
        "sbatch --no-kill --nodelist 'h[2-4]' --output /dev/null {}",
        slurm.path("job.sh").display()
    ));
    until(
        || "a checkpoint".into(),
        || slurm.read("events").contains("checkpoint-committed").then_some(()),
    );
    slurm.crash("h2");
    let reader = slurm.spawn(&mut slurm.stanchion("attach --state-dir state"));
    reader.wait_for_output("begins epoch 1", 2);
    // As Slurm would by itself, half a minute later.
    slurm.administer("scontrol update nodename=h2 state=down reason=dead");
    slurm.spawn(&mut slurm.stanchion("checkpoint --state-dir state")).wait().expect(0);
    slurm.write("hurry", "");
    expect_answers(reader.wait(), "-n 2");
    assert_eq!(slurm.ask("squeue -h -o %T"), "RUNNING\n");
}
