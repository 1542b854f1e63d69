//! Scenario files as people write them, well and badly.

use stanchion::scenario::Scenario;
use stanchion::sim::Simulation;

use crate::common::Sandbox;

#[test]
fn a_mistake_gets_its_line_and_the_nearest_name() {
    let fault = |lines: &str| format!("[cluster]\nhosts = 4\n[[fault]]\n{lines}");
    for (text, line, advice) in [
        ("[clustre]".into(), 1, "did you mean `cluster`?"),
        ("[cluster]\nhost = 4".into(), 2, "did you mean `hosts`?"),
        ("[cluster]\nhosts = 300000".into(), 2, "from 1 to 262144"),
        ("[cluster]\nhosts = 200000\nslots = 100".into(), 1, "at most 4194304 ranks"),
        ("[cluster]\nhosts = 4\nhead = 'h5'".into(), 3, "the last is h4"),
        ("[cluster]\nhosts = 4\nHosts = 5".into(), 3, "on line 2 too"),
        ("[job]\non-falure = 'restart'".into(), 2, "did you mean `on-failure`?"),
        ("[job]\non-failure = 'restrat'".into(), 2, "'restart'"),
        ("[job]\ngrace = 5".into(), 2, "write a duration like"),
        ("[job]\nresume-with = 'a'".into(), 2, "runs no command"),
        ("[job]\nhead-failover = 'maybe'".into(), 2, "not a boolean"),
        ("[workload]\n\nwork = '1 fortnight'".into(), 3, "write a duration like"),
        ("[expect]\nexit = 256".into(), 2, "from 0 to 255"),
        ("# nothing\n".into(), 1, "the scenario is empty"),
        ("[cluster]\nhosts\u{a0}= 4".into(), 2, r"hosts\u{a0}= 4"),
        ("[expect\n".into(), 1, "]"),
        (fault("at = '1m'\ncrash-hots = 'h1'"), 5, "did you mean `crash-host`?"),
        (fault("at = '1m'\ncrash-host = 'hh2'"), 5, "did you mean `h2`?"),
        (fault("at = '1m'\nkill-rank = 4"), 5, "the ranks are 0 to 3"),
        (fault("at = '-1m'\nkill-rank = 0"), 4, "write a duration like"),
        (fault("on = 'host-lots'\nkill-rank = 0"), 4, "did you mean `host-lost`?"),
        (fault("kill-rank = 0"), 3, "needs one of at, on, every"),
        (fault("at = '1m'\nkill-rank = 0\nfor = '1s'"), 6, "does not go with `kill-rank`"),
        (fault("at = '1m'\nkill-rank = 0\nkill-daemon = 'h1'"), 6, "start a new [[fault]]"),
        (fault("at = '1m'\nmigrate = 0\nonto = 'h[1-2]'"), 6, "name one host"),
        (fault("at = '1m'\ncorrupt-checkpoint = 'last'"), 5, "or its number"),
        (fault("at = '1m'\nstall-disk = true"), 5, "how long it lasts"),
        ("[workload]\nkind = 'independent'\nmessages = 1".into(), 3, "need `checkpoint-size`"),
        ("[workload]\ncheckpoint-size = 'big'".into(), 2, "like 512MiB"),
    ] {
        let error = format!("{:#}", Scenario::parse(&text).expect_err(&text));
        assert!(error.starts_with(&format!("line {line}: ")), "{text}\n{error}");
        assert!(error.contains(advice), "{text}\n{error}");
    }
}

#[test]
fn the_way_a_file_was_typed_and_saved_changes_nothing() {
    let clean = include_str!("../scenarios/restart-on-a-spare.toml");
    let timeline = |text: &str| Simulation::new(&Scenario::parse(text).unwrap()).run().to_string();
    for untidy in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', " \t\n\n  "),
        clean.to_uppercase().replace("1H", "1h").replace("0M", "0m").replace("1S", "1s"),
        clean.replace("on-failure", "on_failure").replace("\"10m\"", "\" 10 min \""),
        clean.replace("hosts = 5", "hosts = \"5\"").replace("\"h2\"", "[\"h2\"]"),
    ] {
        assert_eq!(timeline(&untidy), timeline(clean), "{untidy}");
    }
}

#[test]
fn what_is_no_scenario_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("deep.toml", format!("seed = {}", "[".repeat(100_000)));
    sandbox.write("wide.toml", b"\xff\xfe[\0j\0o\0b\0]\0");
    for (file, complaint) in [
        ("missing.toml", "cannot read missing.toml"),
        ("/dev/zero", "larger than the limit of 4 MiB"),
        ("deep.toml", "deep.toml: line 1"),
        ("wide.toml", "save it as UTF-8"),
    ] {
        sandbox.operate(&format!("sim {file}")).expect(2).says(complaint);
    }
}

#[test]
fn a_scenario_is_not_overwritten_by_its_own_output() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", "seed = 1");
    for option in ["--events", "--trace"] {
        sandbox.operate(&format!("sim s.toml {option} ./s.toml")).expect(2).says("would overwrite");
    }
    assert_eq!(sandbox.read("s.toml"), "seed = 1");
}
