//! LAMMPS, unmodified, ends on the unbroken run's numbers whatever happens to it and to its files.

use std::fs;

use crate::common::lammps::{prepare, result};
use crate::common::{Job, Sandbox, Signal, signal, until};

fn start<'a>(sandbox: &'a Sandbox, options: &str) -> Job<'a> {
    sandbox.start(&format!("-n 2 --on-failure restart {options} {}", prepare(sandbox)))
}

/// Through another name, as a failing disk would: no watcher hears of it.
fn cut_newest_short(sandbox: &Sandbox) -> String {
    let mut names = (1..=60).rev().map(|step| format!("liquid.{}", step * 100));
    let newest = names.find(|name| sandbox.path(name).exists()).unwrap();
    fs::hard_link(sandbox.path(&newest), sandbox.path("disk")).unwrap();
    fs::File::options().write(true).open(sandbox.path("disk")).unwrap().set_len(999).unwrap();
    fs::remove_file(sandbox.path("disk")).unwrap();
    newest
}

#[test]
#[ignore = "needs LAMMPS"]
fn lammps_ends_on_the_same_fifteen_digits() {
    let unbroken = start(&Sandbox::new(), "").finish().expect(0);

    let (sandbox, seed) = (Sandbox::new(), fastrand::u64(..));
    println!("seed {seed}");
    let (job, mut random) = (start(&sandbox, ""), fastrand::Rng::with_seed(seed));
    for epoch in 0..3 {
        job.wait_for_event("epoch-started", epoch + 1);
        let ranks = [job.rank_pid(0), job.rank_pid(1)];
        let sealed = || {
            let events = sandbox.events().into_iter();
            events.filter(|e| e["event"] == "checkpoint-committed" && e["epoch"] == epoch).count()
        };
        let enough = if epoch == 0 { 2 } else { 1 };
        until(|| "a checkpoint".into(), || (sealed() >= enough).then_some(()));
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..50)));
        if epoch == 1 {
            ranks.iter().for_each(|rank| signal(*rank, Signal::STOP));
            cut_newest_short(&sandbox);
        }
        signal(ranks[random.usize(..2)], Signal::KILL);
    }
    let broken = job.finish().expect(0);
    assert_eq!(result(&broken), result(&unbroken));
    assert_eq!(broken.events_of("checkpoint-restored").len(), 3, "{}", broken.stderr);

    // The seals outlast the job, even without `--checkpoint-dir`.
    let sandbox = Sandbox::new();
    let job = start(&sandbox, "");
    job.wait_for_event("checkpoint-committed", 2);
    sandbox.operate("checkpoint --stop").expect(0);
    assert!(!job.finish().expect(75).stdout.contains("result"));
    let newest = cut_newest_short(&sandbox);
    let resumed = start(&sandbox, "--resume").finish().expect(0);
    let resumed = resumed.says(&format!("{newest}\" has 999 bytes"));
    assert!(resumed.events_of("rank-failed").is_empty(), "{}", resumed.stderr);
    assert_eq!(resumed.events_of("checkpoint-restored").len(), 1, "{}", resumed.stderr);
    assert_eq!(result(&resumed), result(&unbroken));
}
