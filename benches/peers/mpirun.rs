//! Open MPI programs, against Open MPI's mpirun.

use crate::common::mpi::Mpi;
use crate::common::rig::Rig;
use crate::common::{BINARY, Sandbox};
use crate::measure::{TUNED, in_a_loop, recovery_time, recovery_time_of, side_by_side, wall_time};
use crate::table;

/// It hangs now and then, hence the limit. Like Stanchion, it does not bind.
fn mpirun() -> String {
    let prefix = Mpi::OpenMpi5.prefix().unwrap();
    format!("timeout 20 {}/bin/mpirun --allow-run-as-root --bind-to none", prefix.display())
}

fn compile(sandbox: &Sandbox, name: &str) -> String {
    Mpi::OpenMpi5.compile(&format!("benches/programs/{name}.c"), &sandbox.path(""))
}

pub fn one_host() {
    let sandbox = Sandbox::new();
    let (hello, recover) = (compile(&sandbox, "hello"), compile(&sandbox, "recover"));
    for (setting, prefix, rounds, targets) in
        [("", "", 5, [5.0, 2.0, 10.0]), (", tuned", TUNED, 11, [1.0, 1.0, 2.0])]
    {
        let ours = format!("{prefix} {BINARY} run");
        // Stanchion keeps a job on one machine to loopback too.
        let theirs = format!("{prefix} {} --oversubscribe --mca btl_tcp_if_include lo", mpirun());
        for (ranks, target) in [2, 8].into_iter().zip(targets) {
            let time = |run: &str| wall_time(&sandbox, &format!("{run} -n {ranks} {hello}"));
            let [ours, theirs] = side_by_side(rounds, [&|| time(&ours), &|| time(&theirs)]);
            let work = format!("Open MPI hello, {ranks} ranks{setting}");
            table::ratio(&work, ours, ("mpirun", theirs), target);
        }
        let ours = format!("{ours} --on-failure restart -n 4 {recover}");
        let theirs = in_a_loop(&format!("{theirs} -n 4 {recover}"));
        let time = |line| recovery_time(&sandbox, line);
        let [ours, theirs] = side_by_side(rounds, [&|| time(&ours), &|| time(&theirs)]);
        let work = format!("Rank killed, 4 Open MPI ranks{setting}");
        table::ratio(&work, ours, ("mpirun in a loop", theirs), targets[2]);
    }
}

pub fn over_ssh() {
    let rig = Rig::with_sshd(4);
    let job = format!("-n 4 {}", compile(&rig, "recover"));
    let time = |line: &str| {
        let mut command = rig.command_on("h1", "sh");
        // The hosts share this machine's cores, and neither launcher can know.
        command.args(["-c", line]).env("OMPI_MCA_mpi_yield_when_idle", "1");
        recovery_time_of(&rig, command)
    };
    for (setting, prefix, export, target) in
        [("", "", "", 10.0), (", tuned", TUNED, "-x UCX_MEM_EVENTS", 5.0)]
    {
        let ours = format!("{prefix} {BINARY} run --hosts h1,h2,h3,h4 --on-failure restart {job}");
        let theirs = in_a_loop(&format!("{prefix} {} {export} --host h1,h2,h3,h4 {job}", mpirun()));
        let [ours, theirs] = side_by_side(5, [&|| time(&ours), &|| time(&theirs)]);
        let work = format!("Rank killed, 4 hosts over ssh{setting}");
        table::ratio(&work, ours, ("mpirun in a loop", theirs), target);
    }
}

pub fn survivors_told() {
    let sandbox = Sandbox::new();
    let job = format!("-n 4 {}", compile(&sandbox, "told"));
    let ours = format!("{TUNED} {BINARY} run --on-failure continue {job}");
    for (work, setting) in [
        ("Rank killed, survivors told", ""),
        ("The same, with the peer's ranks polling as often", "OMPI_MCA_mpi_event_tick_rate=1000"),
    ] {
        // Its status is that of the dead rank.
        let run = format!("{} --oversubscribe --with-ft ulfm {job}; true", mpirun());
        let theirs = format!("{TUNED} {setting} sh -c '{run}'");
        let time = |line: &str| recovery_time(&sandbox, line);
        let [ours, theirs] = side_by_side(21, [&|| time(&ours), &|| time(&theirs)]);
        table::ratio(work, ours, ("mpirun", theirs), 1.0);
    }
}
