//! Jobs of one user beside processes of another. Only root can arrange that.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::common::shell::sh;
use crate::common::user::run_privileged;
use crate::common::{BINARY, Sandbox, state_of};

/// A command that runs another as a user who has no other process.
fn as_stranger(test: u32) -> String {
    let id = 1_000_000_000 + std::process::id() * 4 + test;
    format!("setpriv --reuid {id} --regid {id} --clear-groups")
}

/// Has the binary as `./stanchion`.
fn open_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.shell(&format!("cp '{BINARY}' stanchion")).finish().expect(0);
    for dir in ["", "tmp", "stanchion"] {
        fs::set_permissions(sandbox.path(dir), Permissions::from_mode(0o755)).unwrap();
    }
    fs::set_permissions(sandbox.path("tmp"), Permissions::from_mode(0o1777)).unwrap();
    sandbox
}

#[test]
fn jobs_run_as_the_configured_test_user() {
    let outcome = Sandbox::new().run_sh("", "id -u; id -ru").expect(0);
    let expected_uid = match std::env::var("STANCHION_TEST_USER") {
        Ok(name) => Sandbox::new().shell(&format!("id -u {name}")).finish().expect(0).stdout,
        Err(_) => format!("{}\n", rustix::process::geteuid().as_raw()),
    };
    assert_eq!(outcome.stdout, expected_uid.repeat(2));
}

#[test]
#[ignore = "needs root and setpriv"]
fn under_any_limit_of_processes_a_job_runs_or_names_the_limit() {
    let (sandbox, stranger) = (open_sandbox(), as_stranger(0));
    for limit in 1..=12 {
        let line = format!("echo in | {stranger} prlimit --nproc={limit} ./stanchion run -n 3 cat");
        let outcome = sandbox.start_privileged_shell(&line).finish();
        let has_run = outcome.exit == 0 && outcome.stdout == "in\n";
        let has_said_why = [1, 126].contains(&outcome.exit) && outcome.stderr.contains("ulimit -u");
        assert!(has_run || has_said_why && limit < 12, "{limit}: {}", outcome.stderr);
    }
}

#[test]
#[ignore = "needs root and setpriv"]
fn only_its_owner_can_see_or_control_a_job() {
    let (sandbox, owner, other) = (open_sandbox(), as_stranger(1), as_stranger(2));
    let job =
        sandbox.start_privileged_shell(&format!("{owner} ./stanchion run {}", sh("echo up; idle")));
    job.wait_for_output("up", 1);
    for user in ["", &other] {
        let operate = |command| {
            sandbox.start_privileged_shell(&format!("{user} ./stanchion {command}")).wait()
        };
        operate("kill").expect(1).says("you have no running job");
        assert_eq!(operate("clean").expect(0).stdout, "");
    }
    let dir = fs::read_dir(sandbox.path("tmp")).unwrap().next().unwrap().unwrap().path();
    let mut socket =
        run_privileged(|| std::os::unix::net::UnixStream::connect(dir.join("control"))).unwrap();
    std::io::Write::write_all(&mut socket, b"{\"Kill\":{\"ranks\":null}}\n").unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(std::io::read_to_string(socket).unwrap().contains("only the job's owner"));
    sandbox.start_privileged_shell(&format!("{owner} ./stanchion kill")).wait().expect(0);
    job.finish().expect(143);
}

#[test]
#[ignore = "needs root and setpriv"]
fn a_descendant_that_may_not_be_killed_is_reported() {
    let (sandbox, stranger) = (open_sandbox(), as_stranger(3));
    let script = sh(&format!(
        "\"$tool\" setsid {stranger} sh -c ': >tmp/up; exec sleep 600' & await tmp/up; echo $!"
    ));
    let line = format!("setpriv --bounding-set -kill ./stanchion run --grace 100ms {script}");
    let outcome = sandbox.start_privileged_shell(&line).wait().expect(0);
    let pid: u32 = outcome.stdout.trim().parse().unwrap();
    assert!(state_of(pid).is_some());
    outcome.says(&format!("process {pid} on")).says("cannot be killed, and outlives the job");
}
