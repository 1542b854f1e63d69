//! Wrong usage, `--dry-run` and tuning.

use crate::common::Sandbox;
use crate::common::shell::sh;

#[test]
fn wrong_usage_is_named_and_starts_nothing() {
    let cases = [
        ("--lable touch ran", "'--label'"),
        ("-n 0 touch ran", "--ranks"),
        ("-np 2 touch ran", "write -n in place of -np"),
        ("-n 99999999999 touch ran", "--ranks"),
        ("--on-failure retry touch ran", "abort, restart, replace"),
        ("--grace 5 touch ran", "like 500ms"),
        ("--fatal-exit 1,300 touch ran", "'300'"),
        ("-n 2 --stdin 2 touch ran", "--stdin names rank 2, but the last is 1"),
        ("--env =1 touch ran", "has no name"),
        ("--env NOT_SET_ANYWHERE touch ran", "is not set here"),
        ("--log-dir /dev/null/logs touch ran", "cannot write logs to \"/dev/null/logs\""),
        ("--events nowhere/events touch ran", "cannot write events to \"nowhere/events\""),
        ("-n 2", "<PROGRAM>"),
        ("''", "a program's name is missing"),
        (": touch ran", "a program's name is missing"),
        ("touch ran :", "no program follows the `:`"),
        ("touch ran : -n 2", "no program follows the `:`"),
        ("touch ran : --label true", "--label is for the whole job, so it goes before the first"),
        ("touch ran : -n 2 --grace=1s true", "--grace is for the whole job"),
        ("touch ran : --wdri . true", "'--wdir'"),
    ];
    let sandbox = Sandbox::new();
    sandbox.write("kept", "an earlier job's");
    for (arguments, words) in cases {
        let outcome =
            sandbox.operate(&format!("run --events kept {arguments}")).expect(2).says(words);
        assert_eq!((&*outcome.stdout, &*sandbox.read("kept")), ("", "an earlier job's"));
        assert!(!sandbox.path("ran").exists());
    }
}

#[test]
fn a_dry_run_prints_the_plan_and_touches_nothing() {
    let sandbox = Sandbox::new();
    let arguments = "--dry-run --log-dir logs --on-failure restart -n 2 --env A=1 touch ran : true";
    let plan = sandbox.run(arguments).expect(0).stdout;
    for part in
        ["ranks 0-1: [\"touch\", \"ran\"]", "set: A=\"1\"", "restart, at most 3 times", " 0-2\n"]
    {
        assert!(plan.contains(part), "{plan}");
    }
    assert!(["ran", "logs", "events"].iter().all(|name| !sandbox.path(name).exists()));
}

#[test]
fn tuning_is_as_the_dry_run_shows_and_yields_to_any_choice() {
    let sandbox = Sandbox::new();
    let tuned = |options: &str| {
        let script = sh("printf %s $UCX_MEM_EVENTS");
        let plan = sandbox.run(&format!("--dry-run {options} {script}")).expect(0).stdout;
        let value = sandbox.run(&format!("{options} {script}")).expect(0).stdout;
        assert_eq!(plan.contains("tuning: UCX_MEM_EVENTS=no"), value == "no", "{plan}");
        value
    };
    let has_device = stanchion::os::topology::has_accelerator();
    assert_eq!(tuned(""), if has_device { "" } else { "no" });
    assert_eq!(tuned("--no-tuning"), "");
    assert_eq!(tuned("--env UCX_MEM_EVENTS=yes"), "yes");
    sandbox.write("ucx.conf", "# the site's\r\nUCX_MEM_EVENTS=yes\r\n");
    assert_eq!(tuned(""), "");
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let sandbox = Sandbox::new();
    let line = "export STANCHION_STATE_DIR= STANCHION_PMIX_LIBRARY=
        $STANCHION run --detach true && $STANCHION attach";
    sandbox.shell(line).wait().expect(0);
    assert!(sandbox.path("home/stanchion").is_dir());
}
