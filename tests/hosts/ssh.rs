//! Launching over real ssh, and all that can keep a host from joining.

use serde_json::Value;

use crate::common::gate::{Gate, RESTART, WAITER};
use crate::common::mpi::Mpi;
use crate::common::rig::{QUICK_SSH, Rig};
use crate::common::user::get_user_name;
use crate::common::{BINARY, Sandbox, Signal, state_of, until};

#[test]
#[ignore = "needs root and sshd"]
fn ranks_run_on_the_hosts_named() {
    let rig = Rig::with_sshd(3);
    let user_name = get_user_name();
    let options = format!("--hosts h1,{user_name}@h2:2,10.77.0.3 -n 4 --env 'ODD=a b$(c)'");
    let outcome = rig.run_script(&options, "echo $STANCHION_RANK $(uname -n) $ODD").expect(0);
    let expected = ["0 h1 a b$(c)", "1 h2 a b$(c)", "2 h2 a b$(c)", "3 h3 a b$(c)"];
    assert_eq!(outcome.sorted_lines(), expected);
    assert_eq!(outcome.stderr, "");
}

#[test]
#[ignore = "needs root and sshd"]
fn ranks_have_the_uid_of_the_test_and_no_extra_capability() {
    let rig = Rig::with_sshd(2);
    let script = "echo $(grep -E '^(Uid|CapPrm)' /proc/self/status)";
    let expected = Sandbox::new().run_script("", script).expect(0).stdout.repeat(2);
    for ssh_command in ["ssh", QUICK_SSH] {
        let options = format!("--hosts h1,h2 --ssh-command {ssh_command}");
        assert_eq!(rig.run_script(&options, script).expect(0).stdout, expected);
    }
}

#[test]
#[ignore = "needs root and sshd"]
fn daemons_log_in_to_their_children_and_pass_the_options_on() {
    let rig = Rig::with_sshd(7);
    let options = "--hosts h[2-7] --radix 2 --log-level debug";
    let outcome = rig.run_script(options, "echo $STANCHION_HOST from ${SSH_CLIENT%% *}").expect(0);
    let parents = [1, 1, 2, 2, 3, 3].iter().zip(2..);
    let expected: Vec<_> = parents.map(|(by, host)| format!("h{host} from 10.77.0.{by}")).collect();
    assert_eq!(outcome.sorted_lines(), expected);
    outcome.says("host=5}: new plan");
}

#[test]
#[ignore = "needs root and sshd"]
fn the_head_logs_in_where_hosts_cannot_log_in_to_each_other() {
    let rig = Rig::with_sshd(5);
    rig.shell("h2", "mount --bind /dev/null /etc/ssh/ssh_config");
    let outcome = rig.run_script("--hosts h[2-5] --radix 2", "echo ${SSH_CLIENT%% *}").expect(0);
    assert_eq!((&*outcome.stdout, &*outcome.stderr), (&*"10.77.0.1\n".repeat(4), ""));
}

/// h2 is well. h3 is dead, h4 wants a password, h5 lacks the binary, and h6 cannot call the head.
fn rig_of_troubles() -> Rig {
    let rig = Rig::with_sshd(6);
    rig.crash("h3");
    rig.shell(
        "h4",
        "/usr/sbin/sshd -f /dev/null -p 2222 -h $RIG_ROOT/$RIG/host_key -o PidFile=none",
    );
    rig.shell("h5", &format!("mount -t tmpfs none \"$(dirname '{BINARY}')\""));
    let wall = "add table ip wall; add chain ip wall out { type filter hook output priority 0; }; \
                add rule ip wall out tcp sport != 22 drop";
    rig.shell("h6", &format!("nft '{wall}'"));
    rig
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_that_cannot_join_fails_the_launch_by_name_or_is_replaced() {
    let rig = rig_of_troubles();
    for (host, cause) in [
        ("h9", "Could not resolve"),
        ("h3", "check that the host is up"),
        ("h4 port=2222", "never asks for a password"),
        ("h5", "stanchion is missing there"),
    ] {
        let named = format!("host {} could not be started", &host[..2]);
        let outcome = rig.run(&format!("--hosts 'h2,{host}' echo ran")).expect(69);
        assert_eq!(outcome.says(&named).says(cause).stdout, "");
    }
    let outcome = rig.run("--hosts h5,h2 --spares 1 uname -n").expect(0).says("--stage");
    assert_eq!(outcome.stdout, "h2\n");
}

#[test]
#[ignore = "needs root and sshd"]
fn doctor_names_each_problem_and_its_remedy() {
    let rig = rig_of_troubles();
    let doctor = |options| rig.finish(rig.spawn(&mut rig.stanchion(&format!("doctor {options}"))));
    let report = doctor("--json --hosts 'h[1-3],h4 port=2222,h5,h6,h9'").expect(1).stdout;
    let report: Vec<Value> = serde_json::from_str(&report).unwrap();
    let failed: Vec<_> = report.iter().map(|host| host["failed"].as_str().unwrap_or("")).collect();
    assert_eq!(failed, ["", "", "login", "login", "binary", "link", "login"], "{report:#?}");
    for (host, remedy) in report[2..].iter().zip(["is up", "key", "--stage", "--ports", "spelling"])
    {
        assert!(host["remedy"].as_str().unwrap().contains(remedy), "{host}");
    }
    assert!(!doctor("--hosts h1,h2").expect(0).stdout.contains("FAILED"));
}

#[test]
#[ignore = "needs root, sshd and MPICH"]
fn an_mpi_job_loses_a_host_and_finishes_with_the_right_answer() {
    let rig = Rig::with_sshd(5);
    let program = Mpi::Mpich5.compile("tests/programs/squares.c", &rig.path(""));
    let options = "--hosts h[2-5] --spares 1 --radix 2 --host-timeout 3s --env UCX_TLS=tcp,self";
    let job = rig.start(&format!("{options} {RESTART} {program}"));
    job.wait_for_output("half way in epoch 0", 1);
    rig.crash("h3");
    job.wait_for_output("half way", 2);
    rig.write("go", "");
    let outcome = rig.finish(job).expect(0);
    assert!(outcome.stdout.ends_with("sum 333833500 on 3 ranks\n"), "{}", outcome.stdout);
    assert_eq!(outcome.lost_hosts(), ["h3"]);
}

#[test]
#[ignore = "needs root and sshd"]
fn ctrl_z_outlasts_the_lease() {
    let rig = Rig::with_sshd(2);
    let gate = Gate::closed(&rig);
    let job = rig.start_script("--hosts h2 --host-timeout 2s", WAITER);
    job.wait_for_output("@0", 1);
    let rank = job.rank_pid(0);
    job.signal(Signal::TSTP);
    let is_stopped = |pid| state_of(pid) == Some('T');
    until(|| "the pause".into(), || (is_stopped(job.pid()) && is_stopped(rank)).then_some(()));
    std::thread::sleep(std::time::Duration::from_secs(3));
    job.signal(Signal::CONT);
    gate.open();
    assert_eq!(rig.finish(job).expect(0).stderr, "");
}
