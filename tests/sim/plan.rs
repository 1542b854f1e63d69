//! `stanchion plan`, against Daly's model and against whole simulations.

use serde_json::{Value, json};
use stanchion::scenario::Trace;

use crate::common::Sandbox;

const JOB: &str = "--hosts 8 --work 2d --checkpoint-cost 2m --restart-cost 5m";

fn plan(sandbox: &Sandbox, options: &str) -> Value {
    serde_json::from_str(&sandbox.operate(&format!("plan --json {options}")).expect(0).stdout)
        .unwrap()
}

#[track_caller]
fn near(found: &Value, expected: f64, within: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() <= within, "{found} is not {expected}");
}

#[track_caller]
fn agree(plan: &Value, whole: &Value) {
    near(&plan["goodput"], whole["goodput"].as_f64().unwrap(), 0.005);
    near(&plan["failures"], whole["failures"].as_f64().unwrap(), 1.0);
    for (used, seconds) in whole["seconds"].as_object().unwrap() {
        let slack = (whole["wall_seconds"].as_f64().unwrap() * 0.004).min(900.0);
        near(&plan["seconds"][used], seconds.as_f64().unwrap(), slack);
    }
}

/// Each day, so many of eight hosts fail at once for two hours.
fn bursts(size: usize) -> Vec<(f64, String)> {
    let burst = |day: usize| (0..size).map(move |at| (day as f64, format!("n{}", (day + at) % 8)));
    (1..=8).flat_map(burst).collect()
}

fn csv(faults: &[(f64, String)]) -> String {
    let rows: String = faults.iter().map(|(day, host)| format!("{day}d,{host},2h\n")).collect();
    format!("time,host,repair\n{rows}")
}

#[test]
fn with_spares_at_hand_the_plan_is_dalys() {
    let options = "--hosts 16 --host-mtbf 2d --work 54d --checkpoint-cost 60s --restart-cost 5m";
    let plan = plan(&Sandbox::new(), &format!("{options} --spares 6 --seeds 20"));
    let (mtbf, restart) = (10_800.0_f64, 310.0);
    near(&plan["checkpoint_every_seconds"], (120.0 * mtbf).sqrt() - 60.0, 300.0);
    for forecast in plan["by_interval"].as_array().unwrap() {
        let interval = forecast["checkpoint_every_seconds"].as_f64().unwrap();
        let cycle = mtbf * (restart / mtbf).exp() * ((interval + 60.0) / mtbf).exp_m1();
        near(&forecast["goodput"], interval / cycle, 0.005);
    }
    let [low, mean, high] = [&plan["spread"]["p5"], &plan["goodput"], &plan["spread"]["p95"]];
    assert!(low.as_f64() < mean.as_f64() && mean.as_f64() < high.as_f64());
}

#[test]
fn sampled_recoveries_agree_with_the_exact_mode() {
    let sandbox = Sandbox::new();
    sandbox.write("faults.csv", csv(&bursts(3)));
    for faults in
        ["--host-mtbf 2d --spares 0", "--host-mtbf 2d --spares 3", "--trace faults.csv --spares 1"]
    {
        let options = format!("{JOB} {faults} --checkpoint-every 1h --seeds 3");
        let [quick, exact, whole] = ["", "--exact", "--exact --every-checkpoint"]
            .map(|mode| plan(&sandbox, &format!("{options} {mode}")));
        assert_eq!((&quick["exact"], &exact["exact"]), (&false.into(), &true.into()));
        assert!(whole["failures"].as_f64() > Some(4.0), "{whole}");
        agree(&quick, &whole);
        agree(&exact, &whole);
    }
}

/// Such a run is cut into legs. The same few hosts keep failing, so it matters which are spares.
#[test]
fn an_exact_run_with_many_faults_agrees_with_one_whole_simulation() {
    let sandbox = Sandbox::new();
    sandbox
        .write("faults.csv", "time,host,repair\n3h,a,1h\n7h,a,1h\n7h 30m,b,1h\n11h,a,1h\n15h,c,1h");
    let job = "--hosts 4 --work 8d --checkpoint-cost 2m --restart-cost 5m --checkpoint-every 2h";
    for faults in ["--host-mtbf 16h", "--trace faults.csv --trace-hosts 5"] {
        let [exact, whole] = ["", "--every-checkpoint"]
            .map(|mode| plan(&sandbox, &format!("{job} {faults} --spares 1 --exact {mode}")));
        assert!(whole["failures"].as_f64() > Some(45.0), "{whole}");
        agree(&exact, &whole);
    }
}

#[test]
fn bursts_need_more_spares_than_their_rate_suggests() {
    let sandbox = Sandbox::new();
    sandbox.write("faults.csv", csv(&bursts(4)));
    let job = "--hosts 200 --work 20d --checkpoint-cost 1m --repair 2h --seeds 20";
    let steady = plan(&sandbox, &format!("{job} --host-mtbf 50d"));
    let bursty = plan(&sandbox, &format!("{job} --trace faults.csv --html page.html"));
    assert!(matches!(steady["spares"].as_u64(), Some(2..=3)), "{steady}");
    assert_eq!(bursty["spares"], 4);
    assert_eq!(sandbox.read("page.html").matches("<circle class=chosen").count(), 2);
}

#[test]
fn the_options_that_it_gives_start_a_job() {
    let sandbox = Sandbox::new();
    let plan = plan(&sandbox, &format!("{JOB} --host-mtbf 2d --spares 1 --seeds 2"));
    let options = plan["options"].as_str().unwrap();
    sandbox.run(&format!("--launcher local --hosts a,b -n 1 {options} true")).expect(0);
}

#[test]
fn a_trace_means_the_same_however_it_is_written() {
    let plain = Trace::parse("time,host,repair\n43200,a,21600\n86400,b,\n").unwrap();
    let faults: Vec<_> = plain.faults.iter().map(|f| (f.at, f.host, f.repair)).collect();
    assert_eq!(faults, [(43_200.0, 0, Some(21_600.0)), (86_400.0, 1, None)]);
    let change = |host, day, edge| json!({"node_id": host, "event_time": day, "event_type": edge});
    let changes = json!([
        change("a", 0.5, "fault_start"),
        change("a", 0.6, "fault_start"),
        change("a", 0.7, "fault_end"),
        change("a", 0.75, "fault_end"),
        change("b", 1.0, "fault_start"),
    ]);
    for text in [
        &changes.to_string(),
        "12h,a,6h\n1d,b",
        "\u{feff}# exported\r\nHost; Why; Start; End\r\n\r\nb;;1D;\r\n\"A\";\"fan; hot\"; 12h ;18h\r\n;;;\r\n",
    ] {
        assert_eq!(Trace::parse(text).unwrap(), plain, "{text}");
    }
    let dated = Trace::parse("time,host\n2025-03-01 00:00:00,a\n2025-03-02T00:00:00Z,b").unwrap();
    assert_eq!((dated.faults[1].at, dated.length), (86_400.0, 86_400.0));
}

#[test]
fn bad_input_is_named() {
    let sandbox = Sandbox::new();
    for (trace, complaint) in [
        ("", "it has no faults"),
        ("when,who\n1,a", "line 1: the heading must name"),
        ("time,host\n\n1h,a\nsoon,b", "line 4: `soon` is no time"),
        ("time,host\n1h,a\n#N/A,b", "line 3: `#N/A` is no time"),
        ("time,host\n1,5,a", "line 2: it has more than 2 cells"),
        ("time,host,end\n2h,a,1h", "line 2: the fault ends before it starts"),
        ("[{\"node_id\": \"a\"}]", "missing field `event_time` at line 1"),
    ] {
        sandbox.write("trace", trace);
        sandbox.operate(&format!("plan {JOB} --trace trace")).expect(2).says(complaint);
    }
    sandbox.operate(&format!("plan {JOB} --host-mtbf 0s")).expect(2).says("at least 10ms");
    sandbox
        .operate(&format!("plan {JOB} --host-mtbf 1m --repair 100d --seeds 1"))
        .expect(1)
        .says("gets nowhere");
}

#[test]
fn a_scenario_takes_its_faults_from_a_trace() {
    let sandbox = Sandbox::new();
    sandbox.write("faults.csv", "time,host,repair\n10m,x,5m\n30m,y,\n9d,x,");
    sandbox.write(
        "job.toml",
        "cluster.hosts = 3\njob = { spares = 1, on-failure = 'restart' }
         fault = [{ trace = 'faults.csv' }]
         [expect]\nexit = 0\nrestarts = 2
         events = ['host-lost host=h1', 'host-added host=h1', 'host-lost host=h2']",
    );
    assert_eq!(sandbox.operate("sim job.toml").expect(0).stderr, "");
}

#[test]
fn with_free_checkpoints_dalys_model_loses_only_the_restarts() {
    let job = "--hosts 2 --host-mtbf 2d --work 1h --checkpoint-cost 0s --restart-cost 1h --seeds 2";
    near(&plan(&Sandbox::new(), job)["daly"]["goodput"], (-1.0_f64 / 24.0).exp(), 0.001);
}

#[test]
fn an_exact_run_copes_with_no_host_left_and_with_repairs_that_outlast_the_job() {
    let job = "--checkpoint-cost 10s --checkpoint-every 20m";
    for cluster in [
        "--hosts 1 --spares 0 --host-mtbf 6h --work 1d",
        "--hosts 4 --spares 3 --host-mtbf 10h --repair 30d --work 1h",
    ] {
        let [quick, exact] = ["", "--exact"]
            .map(|mode| plan(&Sandbox::new(), &format!("{job} {cluster} --seeds 1 {mode}")));
        agree(&quick, &exact);
    }
}

#[test]
fn title_rows_of_a_trace_are_skipped() {
    let expected = Trace::parse("time,host\n100,a\n200,b\n").unwrap();
    for text in [
        "Faults of cluster A\ntime,host\n100,a\n200,b\n",
        "2025 faults; all racks,\n,\nExported by,operations\nTime,Host\n100,a\n200,b\n",
        "\"Faults, by host\";\n2025;\ntime;host\n100;a\n200;b\n",
        "Faults\n100\ta\n200\tb\n",
    ] {
        assert_eq!(Trace::parse(text).unwrap(), expected, "{text}");
    }
    let error = Trace::parse("Faults\nwhen,where\n100,a\n").unwrap_err();
    assert!(format!("{error:#}").contains("line 2: the heading must name"), "{error:#}");
}

#[test]
fn serial_dates_and_milliseconds_in_a_trace_are_refused() {
    for (text, expected) in [
        (
            "time,host\n45717.604,a\n45721.25,b\n",
            "line 2: the time 45717.604 and all others look like",
        ),
        ("start,end,host\n45717,45718,a\n45790,45791,b\n", "serial dates"),
        ("time,host\n1740839400000,a\n1740925800000,b\n", "too large for seconds"),
    ] {
        let error = format!("{:#}", Trace::parse(text).unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(Trace::parse("time,host\n45717s,a\n45790s,b\n").unwrap().length, 45790.0);
}
