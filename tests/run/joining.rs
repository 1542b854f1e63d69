//! torchrun's way of starting, with several commands on this machine as its hosts.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use crate::common::shell::sh;
use crate::common::{Job, Sandbox, Signal};

struct Nodes {
    sandbox: Sandbox,
    /// Bound without listening, so that nothing else is given its port.
    reserved: socket2::Socket,
}

impl Nodes {
    fn new() -> Self {
        let address = (Ipv4Addr::LOCALHOST, 0).into();
        Self { sandbox: Sandbox::new(), reserved: stanchion::net::bound_socket(address).unwrap() }
    }

    fn port(&self) -> u16 {
        self.reserved.local_addr().unwrap().as_socket().unwrap().port()
    }

    fn start(&self, variables: &[(&str, &str)], options: &str, script: &str) -> Job<'_> {
        let (port, script) = (self.port(), sh(script));
        let line =
            format!("torchrun --rdzv-endpoint 127.0.0.1:{port} {options} --no-python {script}");
        let mut command = self.sandbox.stanchion(&line);
        self.sandbox.spawn(command.env("HOME", self.sandbox.path("")).envs(variables.to_vec()))
    }
}

#[test]
fn numbered_hosts_keep_their_own_variables_and_commands_and_free_the_port() {
    let nodes = Nodes::new();
    let start = |node: &str, each: u32| {
        let options = format!("--nnodes 3 --node-rank {node} --nproc-per-node {each}");
        let script = format!("echo $RANK/$WORLD_SIZE $GROUP_RANK $V {node} $MASTER_PORT; await go");
        nodes.start(&[("V", node)], &options, &script)
    };
    let (last, leader, middle) = (start("2", 1), start("0", 1), start("1", 2));
    leader.wait_for_output("\n", 4);
    let port = nodes.port();
    drop(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).expect("rank 0 can listen"));
    nodes.sandbox.touch("go");
    for member in [last, middle] {
        let outcome = member.wait().expect(0);
        assert_eq!(outcome.stdout + &outcome.stderr, "");
    }
    let expected =
        ["0/4 0 0 0", "1/4 1 1 1", "2/4 1 1 1", "3/4 2 2 2"].map(|line| format!("{line} {port}"));
    assert_eq!(leader.finish().expect(0).sorted_lines(), expected);
    let secret = nodes.sandbox.path(".stanchion/secret").metadata().unwrap();
    assert_eq!(secret.permissions().mode() & 0o777, 0o600);
}

#[test]
fn one_of_equal_commands_leads_and_all_exit_with_the_jobs_status() {
    let nodes = Nodes::new();
    let secret = [("STANCHION_SECRET", "sixteen or more characters")];
    let script = "printenv STANCHION_SECRET; [ $RANK = 1 ] && exit 7; idle";
    let jobs = [(); 3].map(|()| nodes.start(&secret, "--nnodes 3 --rdzv-backend c10d", script));
    for job in jobs {
        assert_eq!(job.wait().expect(7).stdout, "");
    }
    nodes.sandbox.wait_until_clean();
}

#[test]
fn strangers_are_turned_away_and_told_why() {
    let nodes = Nodes::new();
    let leader = nodes.start(&[], "--nnodes 2", "echo $RANK");
    for (variables, options, complaint) in [
        (&[("STANCHION_SECRET", "not the leader's secret")][..], "", "has another secret"),
        (&[("STANCHION_SECRET", "short")], "", "too short"),
        (&[("HOME", "/nonexistent")], "", "in the variable STANCHION_SECRET"),
        (&[], "--rdzv-id other", "but this host has --rdzv-id \"other\""),
        (&[], "--node-rank 0", "is in use"),
    ] {
        let options = format!("--nnodes 2 --node-rank 1 {options}");
        nodes.start(variables, &options, "echo $RANK").wait().expect(2).says(complaint);
    }
    nodes.start(&[], "--nnodes 2 --node-rank 1", "echo $RANK").wait().expect(0);
    assert_eq!(leader.finish().expect(0).sorted_lines(), ["0", "1"]);
}

#[test]
fn nobody_waits_for_ever() {
    let nodes = Nodes::new();
    let alone =
        |options| nodes.start(&[], &format!("--nnodes 2 --rdzv-conf timeout=0 {options}"), "true");
    alone("--node-rank 0").finish().expect(2).says("only 1 of 2 hosts joined");
    alone("--node-rank 1").finish().expect(69).says("cannot join 127.0.0.1:");
}

#[test]
fn an_elastic_job_grows_and_shrinks() {
    let nodes = Nodes::new();
    let options =
        "--nnodes 1:2 --rdzv-backend c10d --rdzv-conf last_call_timeout=0 --max-restarts 1";
    let start =
        || nodes.start(&[], options, "echo $RANK/$WORLD_SIZE@$epoch; [ $epoch = 2 ] || idle");
    let leader = start();
    leader.wait_for_output("0/1@0", 1);
    let member = start();
    leader.wait_for_output("/2@1", 2);
    member.signal(Signal::KILL);
    member.wait();
    assert_eq!(leader.wait().expect(0).sorted_lines(), ["0/1@0", "0/1@2", "0/2@1", "1/2@1"]);
    nodes.sandbox.wait_until_clean();
}

#[test]
fn a_job_waits_for_a_lost_host_to_be_started_again() {
    let nodes = Nodes::new();
    let start = |node| {
        let options = format!("--nnodes 2 --node-rank {node} --max-restarts 1 --events events");
        nodes.start(&[], &options, "echo $RANK@$epoch; [ $epoch = 1 ] || idle")
    };
    let (leader, member) = (start(0), start(1));
    leader.wait_for_output("@0", 2);
    member.signal(Signal::INT);
    member.wait().expect(69).says("this host has left the job");
    leader.wait_for_event("host-awaited", 1);
    start(1).wait().expect(0);
    assert_eq!(leader.finish().expect(0).sorted_lines(), ["0@0", "0@1", "1@0", "1@1"]);
}

#[test]
fn joined_host_passes_signals_to_its_own_ranks() {
    let nodes = Nodes::new();
    let script = "trap 'echo usr1 $RANK' USR1; trap 'echo saved $RANK; exit 0' TERM; echo up; idle";
    let start = |node| nodes.start(&[], &format!("--nnodes 2 --node-rank {node}"), script);
    let (leader, member) = (start(0), start(1));
    leader.wait_for_output("up", 2);
    member.signal(Signal::USR1);
    leader.wait_for_output("usr1 1", 1);
    member.signal(Signal::TERM);
    member.wait().expect(69).says("this host has left the job: its command got SIGTERM");
    let outcome = leader.finish().expect(69).says("is lost: its command got SIGTERM");
    assert_eq!(outcome.stdout, "up\nup\nusr1 1\nsaved 1\nsaved 0\n");
}
