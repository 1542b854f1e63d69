//! `--detach`, `attach` and `--head-failover`, with a daemon for each host on this machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::Value;

use crate::common::walker::{answers, example, expect_answers, first_step};
use crate::common::{Job, Sandbox, Signal, signal, state_of, until};

pub const FAILOVER: &str = "--launcher local --hosts a:1,b:1,c:1 --head-failover --host-timeout 4s";
/// Prints numbered lines until it may end.
const COUNT: &str = "i=0; until [ -e hurry ]; do i=$((i+1)); echo $STANCHION_RANK $i; echo >>ticks; sleep 0.01; done; echo $STANCHION_RANK end";

fn status(sandbox: &Sandbox) -> Value {
    let listed = || {
        serde_json::from_str::<Value>(&sandbox.operate("ps --json").stdout).ok()?.get(0).cloned()
    };
    until(|| "a head to answer".into(), listed)
}

/// The head's guardian and its worker.
pub fn head(sandbox: &Sandbox) -> Vec<u32> {
    let guardian = status(sandbox)["pid"].as_u64().unwrap() as u32;
    let children =
        fs::read_to_string(format!("/proc/{guardian}/task/{guardian}/children")).unwrap();
    let is_worker = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "stn-head\n")
    };
    [guardian]
        .into_iter()
        .chain(children.split_whitespace().map(|pid| pid.parse().unwrap()).filter(is_worker))
        .collect()
}

pub fn attach(sandbox: &Sandbox) -> Job<'_> {
    sandbox.spawn(&mut sandbox.stanchion("attach"))
}

pub fn folder(sandbox: &Sandbox) -> PathBuf {
    fs::read_dir(sandbox.path("home/stanchion")).unwrap().next().unwrap().unwrap().path()
}

#[track_caller]
fn assert_each_line_once(output: &str, ranks: u32) {
    for rank in 0..ranks {
        let mut lines: Vec<_> =
            output.lines().filter_map(|line| line.strip_prefix(&format!("{rank} "))).collect();
        assert_eq!(lines.pop(), Some("end"));
        assert!(
            lines.iter().zip(1..).all(|(line, number)| *line == number.to_string()),
            "{lines:?}"
        );
    }
}

#[test]
fn ranks_and_their_output_go_on_through_one_lost_head_after_another() {
    let sandbox = Sandbox::new();
    sandbox.start_script(&format!("{FAILOVER} --detach"), COUNT).wait().expect(0);
    let reader = attach(&sandbox);
    for (nth, which) in [(1, Signal::KILL), (2, Signal::STOP)] {
        let old = head(&sandbox);
        signal(old[1], which);
        reader.wait_for_event("head-changed", nth);
        // One that comes back learns that it was replaced.
        signal(old[1], Signal::CONT);
        until(
            || "the old head to go".into(),
            || old.iter().all(|pid| state_of(*pid).is_none()).then_some(()),
        );
        // The new head renews the leases meanwhile.
        let ticks = || sandbox.read("ticks").len();
        let enough = ticks() + 3 * 100;
        until(|| "a second of work".into(), || (ticks() > enough).then_some(()));
    }
    sandbox.write("hurry", "");
    let outcome = reader.wait().expect(0).says("(term 3)");
    assert_each_line_once(&outcome.stdout, 3);
    assert_eq!(outcome.events_of("epoch-started").len(), 1);
    sandbox.wait_until_clean();
}

#[test]
fn a_killed_launcher_leaves_a_job_that_recovers_and_can_be_followed() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker(&format!(
        "{FAILOVER} --on-failure restart --checkpoint-dir ck --checkpoint-every 5ms"
    ));
    job.wait_for_event("checkpoint-durable", 2);
    let rank = job.rank_pid(1);
    job.signal(Signal::KILL);
    // Its failure reaches no head at first.
    signal(rank, Signal::KILL);
    job.wait();
    let reader = attach(&sandbox);
    reader.wait_for_output("begins epoch 1", 3);
    sandbox.operate("checkpoint").expect(0);
    sandbox.write("hurry", "");
    let outcome = expect_answers(reader.wait(), "-n 3");
    assert!(first_step(&outcome, 1) > 0 && outcome.events_of("rank-failed").len() == 1);
    sandbox.wait_until_clean();
}

#[test]
fn without_failover_the_job_ends_with_its_head() {
    let sandbox = Sandbox::new();
    sandbox.start_script("-n 2 --detach --host-timeout 1s", COUNT).wait().expect(0);
    signal(head(&sandbox)[1], Signal::KILL);
    attach(&sandbox).wait().expect(69).says("the head is lost");
    sandbox.wait_until_clean();
}

#[test]
fn each_reader_goes_on_where_the_last_left_off_even_after_the_end() {
    let sandbox = Sandbox::new();
    let id = sandbox.start_script(
        "-n 2 --detach --name count",
        &format!("{COUNT}; sleep 0.$STANCHION_RANK; exit $((7 * STANCHION_RANK))"),
    );
    let id = id.wait().expect(0).stdout;
    assert_eq!(status(&sandbox)["job"], id.trim());
    let mut first = sandbox
        .stanchion("attach count")
        .stdout(fs::File::create(sandbox.path("seen")).unwrap())
        .spawn()
        .unwrap();
    until(|| "output".into(), || sandbox.read("seen").contains("1 3\n").then_some(()));
    signal(first.id(), Signal::HUP);
    assert_eq!(first.wait().unwrap().code(), Some(129));
    sandbox.write("hurry", "");
    sandbox.wait_until_clean();
    assert_eq!(sandbox.operate("clean").expect(0).stdout, "");
    let rest = sandbox.operate(&format!("attach {}", &id[..8])).expect(7).says("rank 1");
    assert_each_line_once(&(sandbox.read("seen") + &rest.stdout), 2);
    assert_eq!(sandbox.operate("attach count").expect(7).stdout, "");
    assert!(sandbox.operate("clean").expect(0).stdout.contains(id.trim()));
}

#[test]
fn attach_passes_signals_on() {
    let sandbox = Sandbox::new();
    sandbox
        .start_script(
            "--detach",
            "trap 'echo got' USR1; echo ready; while :; do sleep 1000 & wait; done",
        )
        .wait()
        .expect(0);
    let reader = attach(&sandbox);
    reader.wait_for_output("ready", 1);
    reader.signal(Signal::USR1);
    reader.wait_for_output("got", 1);
    reader.signal(Signal::INT);
    reader.wait().expect(130);
    sandbox.wait_until_clean();
}

#[test]
fn in_the_foreground_it_is_an_ordinary_job() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.stanchion(&format!("run {FAILOVER} --label --stdin 2 cat"));
    let mut job = sandbox.spawn(run.stdin(Stdio::piped()));
    std::io::Write::write_all(job.stdin.as_mut().unwrap(), b"in\n").unwrap();
    let outcome = job.finish().expect(0);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("[2] in\n", ""));
    assert_eq!(fs::read_dir(sandbox.path("home/stanchion")).unwrap().count(), 0);
    sandbox.run("--head-failover ./missing").expect(127).says("no program");
}

#[test]
fn a_stalled_directory_stops_no_rank_and_yields_no_second_head() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_script(
        &FAILOVER.replace("4s", "2s"),
        "until [ -e hurry ]; do echo >>ticks; sleep 0.05; done",
    );
    job.wait_for_event("epoch-started", 1);
    // Opening a FIFO blocks as a dead file server does.
    let (beat, fifo) = (folder(&sandbox).join("beat-1"), sandbox.path("fifo"));
    assert!(sandbox.command("mkfifo").arg(&fifo).status().unwrap().success());
    fs::hard_link(&fifo, sandbox.path("link"))
        .and_then(|()| fs::rename(sandbox.path("link"), &beat))
        .unwrap();
    let ticks = sandbox.read("ticks").len();
    until(
        || "two host timeouts of work".into(),
        || (sandbox.read("ticks").len() > ticks + 3 * 80).then_some(()),
    );
    fs::remove_file(beat).unwrap();
    drop(fs::File::options().read(true).write(true).open(fifo).unwrap());
    sandbox.write("hurry", "");
    assert!(job.finish().expect(0).events_of("head-changed").is_empty());
}

#[test]
fn only_the_owner_can_read_the_state_and_the_journal_stays_small() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.run_walker("--state-dir home/stanchion --env EVERY=200").expect(0);
    assert!(outcome.events_of("checkpoint-committed").len() >= 499 && answers(&outcome).len() == 1);
    for entry in fs::read_dir(folder(&sandbox)).unwrap().flatten() {
        let meta = entry.metadata().unwrap();
        assert!(meta.permissions().mode() & 0o077 == 0 && meta.len() < 300 << 10, "{entry:?}");
    }
}

/// Every release must open these. Add a directory for each new format, and never change one.
fn stored() -> Sandbox {
    let (sandbox, stored) = (
        Sandbox::new(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/journal-format-1"),
    );
    fs::create_dir(sandbox.path("home")).unwrap();
    assert!(
        sandbox
            .command("cp")
            .arg("-R")
            .args([stored, "home/stanchion".into()])
            .status()
            .unwrap()
            .success()
    );
    sandbox
}

#[test]
fn stored_journals_of_every_format_open() {
    let outcome = stored()
        .operate("attach sample")
        .expect(3)
        .says("the head now runs on")
        .says("exited with status 3");
    assert_eq!(outcome.stdout, "[0] before\n[0] after\n");
}

#[test]
fn a_torn_last_record_is_dropped_and_other_damage_is_named() {
    let harmed = |file: &str, harm: &dyn Fn(&mut Vec<u8>)| {
        let sandbox = stored();
        let path = folder(&sandbox).join(file);
        let mut bytes = fs::read(&path).unwrap();
        harm(&mut bytes);
        fs::write(path, bytes).unwrap();
        sandbox.operate("attach")
    };
    harmed("journal-2", &|bytes| bytes.extend(b"0123456789abcdef {\"ti")).expect(3);
    harmed("journal-2", &|bytes| bytes[40] ^= 1)
        .expect(1)
        .says("journal-2\" is damaged at record 1");
    harmed("story-1", &|bytes| bytes.truncate(9)).expect(1).says("cannot read the output in");
    harmed("job", &|bytes| bytes[40] ^= 1).expect(1).says("job\" is damaged");
    let newer = stanchion::store::journal::line(&serde_json::json!({"format": 2}));
    harmed("job", &|bytes| bytes.clone_from(&newer))
        .expect(1)
        .says("format 2, which needs a newer stanchion");
}

#[test]
fn when_all_is_gone_a_new_job_resumes_in_the_same_directories() {
    let sandbox = Sandbox::new();
    let options =
        format!("{FAILOVER} --state-dir state --checkpoint-dir ck --resume --checkpoint-every 5ms");
    let job = sandbox.start_walker(&options);
    job.wait_for_event("checkpoint-durable", 2);
    while !sandbox.processes().is_empty() {
        sandbox.processes().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }
    sandbox.operate("clean").expect(0);
    sandbox.write("hurry", "");
    let resumed = sandbox.run(&format!("{options} {}", example("walker")));
    assert!(first_step(&expect_answers(resumed, "-n 3"), 0) > 0);
}

#[test]
fn a_later_head_finds_hangs_and_tells_the_notifiers() {
    let sandbox = Sandbox::new();
    let options = format!("{FAILOVER} --detach --hang-timeout 2s --notify file:notes");
    sandbox.start_script(&options, COUNT).wait().expect(0);
    let rank = until(|| "rank 2".into(), || status(&sandbox)["ranks"][2]["pid"].as_u64());
    signal(head(&sandbox)[1], Signal::KILL);
    signal(rank as u32, Signal::STOP);
    attach(&sandbox).wait().expect(124).says("rank 2 on c hung (its process is stopped)");
    sandbox.wait_until_clean();
    let notes = sandbox.read("notes");
    assert!(notes.contains("head-changed") && notes.contains("rank-failed"), "{notes}");
}

#[test]
fn a_new_head_sees_a_request_for_a_checkpoint_through() {
    let sandbox = Sandbox::new();
    let files = "--checkpoint-files ck --checkpoint-request file:STOP --checkpoint-every 1ms";
    let script = "await STOP; echo asked; await go; echo 1 >new; mv new ck; idle";
    let job = sandbox.start_sh(&format!("{FAILOVER} -n 1 {files} --detach"), script);
    job.wait().expect(0);
    let reader = attach(&sandbox);
    reader.wait_for_output("asked", 1);
    signal(head(&sandbox)[1], Signal::KILL);
    reader.wait_for_event("head-changed", 1);
    assert!(sandbox.path("STOP").exists());
    sandbox.touch("go");
    reader.wait_for_event("checkpoint-committed", 1);
    reader.signal(Signal::INT);
    reader.wait().expect(130);
    sandbox.wait_until_clean();
    assert!(!sandbox.path("STOP").exists());
}
