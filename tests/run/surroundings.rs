//! Arguments, variables, directories and limits: what ranks get, and what the launcher puts up with.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use crate::common::Sandbox;
use crate::common::shell::sh;

#[test]
fn arguments_variables_and_paths_arrive_whatever_bytes_they_hold() {
    let odd = OsStr::from_bytes(b"a b\t'\"$(x)`y`*\\\n\xff\x01=-;");
    for hosts in ["", "--launcher local --hosts a"] {
        let sandbox = Sandbox::new();
        std::fs::create_dir(sandbox.path(odd)).unwrap();
        std::os::unix::fs::symlink("/bin/sh", sandbox.path(odd).join(odd)).unwrap();
        let mut command = sandbox.stanchion(&format!("run {hosts}"));
        command
            .env("INHERITED", odd)
            .arg("--env")
            .arg([OsStr::new("GIVEN="), odd].join(OsStr::new("")));
        command.arg("--wdir").arg(odd).arg(sandbox.path(odd).join(odd));
        command.args(["-c", r#"printf '%s\0' "$INHERITED" "$GIVEN" "${PWD##*/}" "$@""#, "sh"]);
        command.arg(odd).args(["", "-n", "--help", "--", ":"]);
        let bytes = sandbox.spawn(&mut command).finish().expect(0).bytes;
        let words: Vec<_> = bytes.split(|byte| *byte == 0).map(OsStr::from_bytes).collect();
        assert_eq!(words[..4], [odd; 4]);
        assert_eq!(words[4..], ["", "-n", "--help", "--", ":", ""]);
    }
}

#[test]
fn each_program_has_its_own_ranks_variables_and_directory() {
    let show = sh(
        r#"echo "$rank/$STANCHION_SIZE $STANCHION_LOCAL_RANK/$STANCHION_LOCAL_SIZE $A ${PWD##*/}""#,
    );
    let outcome = Sandbox::new()
        .run(&format!("-n 2 --env A=1 --wdir tmp {show} : --env A=2 --wdir / {show}"))
        .expect(0);
    assert_eq!(outcome.sorted_lines(), ["0/3 0/3 1 tmp", "1/3 1/3 1 tmp", "2/3 2/3 2 "]);
}

#[test]
fn a_colon_is_literal_after_two_dashes_or_as_an_options_value() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run("-- echo a : b").expect(0).stdout, "a : b\n");
    assert_eq!(sandbox.run("true : -- echo a : b").expect(0).stdout, "a : b\n");
    assert_eq!(sandbox.run("--name : echo a").expect(0).stdout, "a\n");
}

#[test]
fn an_outer_launchers_variables_stay_behind() {
    let sandbox = Sandbox::new();
    let mut command =
        sandbox.stanchion(&format!("run {}", sh("echo $PMI_RANK $rank $PMI_PORT $SLURM_PROCID")));
    command
        .envs(["PMI_RANK", "STANCHION_RANK", "PMI_PORT", "SLURM_PROCID"].map(|name| (name, "7")));
    assert_eq!(sandbox.spawn(&mut command).finish().expect(0).stdout, "0 0\n");
}

#[test]
fn a_job_can_run_inside_a_job() {
    let inner = format!("\"$STANCHION\" run -n 3 {}", sh("init; barrier; echo $rank; finalize"));
    let outcome = Sandbox::new().run_sh("-n 2", &inner).expect(0);
    assert_eq!(outcome.sorted_lines(), ["0", "0", "1", "1", "2", "2"]);
}

#[test]
fn ranks_inherit_the_callers_limits_signals_cpus_and_descriptors() {
    // Signals 32 and 33 are the C library's own.
    let show = "grep -h -e SigBlk -e SigIgn -e Cpus_allowed: -e 'open files' -e 'core file' -e Umask \
                /proc/self/status /proc/self/limits /dev/fd/7 | sed 's/^SigIgn:.\\{10\\}//'";
    let line = |run| format!("echo Umask >f; exec 7<f; umask 027; ulimit -Sn 200; {run} {show}");
    let sandbox = Sandbox::new();
    let direct = sandbox.shell(&line("")).finish().expect(0).stdout;
    assert_eq!(sandbox.shell(&line("\"$STANCHION\" run")).finish().expect(0).stdout, direct);
}

#[test]
fn many_more_ranks_than_cores_or_than_the_soft_limit_of_files_will_run() {
    let line = format!(
        "ulimit -Sn 64; \"$STANCHION\" run -n 100 {}",
        sh("init; barrier; echo $rank; finalize")
    );
    assert_eq!(Sandbox::new().shell(&line).finish().expect(0).stdout.lines().count(), 100);
}

#[test]
fn under_any_limit_of_files_a_job_runs_or_names_the_limit() {
    let sandbox = Sandbox::new();
    for limit in (5..64).step_by(2).chain([64]) {
        let line = format!(
            "echo in | (ulimit -n {limit}; exec \"$STANCHION\" run -n 3 --log-dir logs cat)"
        );
        let outcome = sandbox.shell(&line).finish();
        let has_run = outcome.exit == 0 && outcome.stdout == "in\n";
        let has_said_why =
            limit < 64 && [1, 126].contains(&outcome.exit) && outcome.stderr.contains("ulimit");
        assert!(has_run || has_said_why, "{limit}: {} {}", outcome.exit, outcome.stderr);
    }
}

#[test]
fn it_runs_within_tight_limits_of_memory_and_with_a_bare_environment() {
    let line = r#"ulimit -v 200000; ulimit -s 2048
        echo in | env -i TMPDIR="$TMPDIR" "$STANCHION" run -n 8 --on-failure restart cat"#;
    assert_eq!(Sandbox::new().shell(line).finish().expect(0).stdout, "in\n");
}

#[test]
fn a_long_temporary_directory_works_and_a_missing_one_is_named() {
    let sandbox = Sandbox::new();
    let long = sandbox.path("d".repeat(200));
    let run = || {
        sandbox
            .spawn(
                sandbox.stanchion(&format!("run {}", sh("\"$STANCHION\" ps"))).env("TMPDIR", &long),
            )
            .finish()
    };
    run().expect(1).says("set TMPDIR to another place");
    std::fs::create_dir(&long).unwrap();
    assert!(run().expect(0).stdout.contains("running"));
    std::fs::remove_dir(&long).unwrap();
}

#[test]
#[ignore = "needs root and unshare"]
fn it_runs_as_the_first_process_of_a_container_without_a_network_or_a_known_name() {
    let sandbox = Sandbox::new();
    let script = sh(
        "init; barrier; [ $rank@$epoch = 1@0 ] && exit 1; barrier; echo $STANCHION_HOST; finalize",
    );
    sandbox.write("init", format!(
        "hostname nowhere.invalid; exec {} \"$STANCHION\" run -n 2 --grace 200ms --on-failure restart {script}",
        crate::common::user::format_unprivileged_prefix()
    ));
    let outcome = sandbox
        .start_privileged_shell("unshare --uts --net --pid --fork --mount-proc sh init")
        .finish();
    assert_eq!(outcome.expect(0).stdout, "nowhere.invalid\n".repeat(2));
}

#[test]
fn stray_connections_to_the_control_socket_change_nothing() {
    let sandbox = Sandbox::new();
    let job = sandbox.start_sh("", "echo up; await go");
    job.wait_for_output("up", 1);
    let dir = std::fs::read_dir(sandbox.path("tmp")).unwrap().next().unwrap().unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&dir.metadata().unwrap()) & 0o777, 0o700);
    let handle = std::fs::File::open(dir.path()).unwrap();
    let socket = format!("/proc/self/fd/{}/control", std::os::fd::AsRawFd::as_raw_fd(&handle));
    let say = |words: &[u8]| {
        let mut stray = UnixStream::connect(&socket).unwrap();
        _ = stray.write_all(words);
        stray
    };
    let _held = [&b""[..], b"GET / HTTP/1.0\r\n\r\n", b"{\"Kill\"", &vec![b'['; 5 << 20]].map(say);
    assert_eq!(job.status()["state"], "running");
    sandbox.touch("go");
    assert_eq!(job.finish().expect(0).stderr, "");
}
