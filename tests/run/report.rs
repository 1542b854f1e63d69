//! `stanchion report` on real jobs.

use serde_json::Value;

use crate::common::{Sandbox, Signal, signal};

fn report(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.operate(&format!("report --json {arguments}")).expect(0).stdout)
        .unwrap()
}

#[test]
fn a_running_job_and_its_file_tell_of_the_same_failure() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_walker("-n 2 --on-failure restart --checkpoint-every never");
    job.wait_for_event("ranks-ready", 1);
    sandbox.operate("checkpoint").expect(0);
    signal(job.rank_pid(1), Signal::KILL);
    job.wait_for_event("ranks-ready", 2);
    sandbox.write("walker", "a file with the job's name");
    let live = report(&sandbox, "walker");
    let outcome = sandbox.finish_walker(job, "-n 2");
    let lines: Vec<_> = outcome.events.iter().map(Value::to_string).collect();
    sandbox.write("kept", lines.join("\n"));
    let ended = report(&sandbox, "kept");
    assert_eq!((&live["exit"], &ended["exit"]), (&Value::Null, &0.into()));
    assert_eq!(live["failures"], ended["failures"]);
    let failure = &ended["failures"][0];
    assert_eq!((&failure["rank"], &failure["cause"]), (&1.into(), &"was killed by SIGKILL".into()));
    for used in ["computing", "checkpointing", "restarting", "redoing"] {
        assert!(ended["seconds"][used].as_f64().unwrap() > 0.0, "{used}: {ended}");
    }
}

#[test]
fn last_words_stay_text_in_the_page() {
    let sandbox = Sandbox::new();
    sandbox.run_script("", r"printf '</td><script>alert(1)</script>\n' >&2; exit 3").expect(3);
    let said = sandbox.operate("report events --html page.html").expect(0).stdout;
    assert!(
        said.contains("ended with status 3") && said.contains("exited with status 3"),
        "{said}"
    );
    let page = sandbox.read("page.html");
    assert!(page.contains("&#60;script&#62;alert(1)") && !page.contains("<script"), "{page}");
}

#[test]
fn bad_input_is_named_and_nothing_is_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.run("true").expect(0);
    let events = sandbox.read("events");
    sandbox.operate("report events --html ./events").expect(1).says("would overwrite");
    assert_eq!(sandbox.read("events"), events);
    sandbox.write("index.html", "<!doctype html>\n<html lang=en>the user's own");
    sandbox.operate("report events --html index.html").expect(1).says("would overwrite");
    assert!(sandbox.read("index.html").ends_with("the user's own"));
    for _ in 0..2 {
        sandbox.operate("report events --html page.html").expect(0);
    }
    sandbox.operate("report missing").expect(1).says("no running job \"missing\"");
    sandbox.write("bad", events.replacen('\n', "\nrubbish\n", 1));
    sandbox.operate("report bad").expect(1).says("line 2");
    sandbox.write("saved", format!("\u{feff}{}\r\n{{\"time\":1", events.replace('\n', "\r\n")));
    assert_eq!(report(&sandbox, "saved"), report(&sandbox, "events"));
}

#[test]
fn a_job_with_a_state_directory_is_reported_after_its_end() {
    let sandbox = Sandbox::new();
    sandbox.operate("run --state-dir state --name own false").expect(1);
    sandbox.write("own", "a file with the job's name");
    let ended = report(&sandbox, "own --state-dir state");
    assert_eq!(ended["failures"][0]["cause"], "exited with status 1");
    sandbox.operate("report own2").expect(1).says("`--events FILE`").says("--state-dir");

    sandbox.run("--state-dir state --name named true").expect(0);
    assert_eq!(report(&sandbox, "--state-dir state")["exit"], 0);
    sandbox.operate("report named --state-dir state --html events").expect(1).says("overwrite");
    sandbox.operate("run --events events true").expect(0);
    sandbox.operate("report named --state-dir state").expect(0);
    let saved = report(&sandbox, "named --state-dir state");
    assert_ne!(saved["job"], report(&sandbox, "events")["job"]);
    std::fs::remove_file(sandbox.path("events.1")).unwrap();
    sandbox.operate("report named --state-dir state").expect(1).says("another job has used");
    std::fs::remove_file(sandbox.path("events")).unwrap();
    sandbox.operate("report named --state-dir state").expect(1).says("are not in");
}

#[test]
fn endless_input_without_events_is_refused_by_its_start() {
    for (producer, message) in [
        ("yes 1.5,2.5", "is not what --events writes"),
        ("yes '{\"loss\": 1}'", "is not what --events writes"),
        ("cat /dev/zero", "is not what --events writes"),
        ("yes ''", "does not start with an event"),
    ] {
        let line = format!("{producer} | \"$STANCHION\" report /dev/stdin");
        Sandbox::new().shell(&line).wait().expect(1).says(message);
    }
}
