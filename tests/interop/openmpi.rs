//! Open MPI 4.1 and 5.0 over PMIx.

use crate::common::mpi::{Mpi, OPEN_MPI};
use crate::common::user::{format_unprivileged_prefix, make_privileged};
use crate::common::{Sandbox, Signal, signal};

const TWO_HOSTS: &str = "--launcher local --hosts a:1,b:2";

fn helper_of(daemon: u32) -> u32 {
    let is_helper = |stat: &String| {
        let rest = stat.split_once(" (stanchion-pmix) ").map(|(_, rest)| rest);
        rest.is_some_and(|rest| rest.split(' ').nth(1) == Some(&daemon.to_string()))
    };
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let mut stats = processes.flat_map(|entry| std::fs::read_to_string(entry.path().join("stat")));
    stats.find(is_helper).unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs Open MPI and mpi4py"]
fn programs_abort_and_restart_directly_in_a_wrapper_and_through_mpi4py() {
    let sandbox = Sandbox::new();
    for way in OPEN_MPI.into_iter().flat_map(|mpi| mpi.ways_to_run_fate(&sandbox.path(""))) {
        sandbox.run(&format!("-n 3 {way} kill")).expect(137).says("stanchion: rank 1 on");
        let outcome = sandbox.run(&format!("-n 3 --on-failure restart {way} kill")).expect(0);
        assert_eq!(outcome.says("restart 1 of 3").stdout, "sum 3\n", "{way}");
    }
}

#[test]
#[ignore = "needs Open MPI and root"]
fn each_end_of_a_rank_is_named_and_leaves_no_shared_memory() {
    let sandbox = Sandbox::new();
    for mpi in OPEN_MPI {
        let program = mpi.compile("tests/programs/fate.c", &sandbox.path(""));
        for (how, exit, words) in [
            ("abort", 7, "called MPI_Abort with code 7"),
            ("abort", 7, "MPI_ABORT was invoked on rank 1"),
            ("exit", 3, "exited with status 3"),
            ("unfinalized", 1, "exited without MPI_Finalize"),
            ("absent", 1, "exited before MPI_Init while others waited"),
        ] {
            let job = sandbox.start_with_own_memory(&format!("-n 3 {program} {how}"));
            let outcome = job.finish().expect(exit).says("stanchion: rank 1 on").says(words);
            assert_eq!(outcome.stdout.replace("still in the buffer\n", ""), "", "{mpi:?} {how}");
        }
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn ranks_know_their_hosts_and_programs_however_they_exchange_addresses() {
    let sandbox = Sandbox::new();
    let on_demand =
        "--env OMPI_MCA_pmix_base_async_modex=1 --env OMPI_MCA_pmix_base_collect_data=0";
    for mpi in OPEN_MPI {
        let program = mpi.compile("tests/programs/place.c", &sandbox.path(""));
        for (arguments, last_program) in [
            (format!("{on_demand} -n 3 {program}"), 0),
            (format!("-n 2 {program} : -n 1 {program}"), 1),
        ] {
            let hosts = "--launcher local --hosts a.example,b.example --map-by host";
            let outcome = sandbox.run(&format!("{hosts} {arguments}")).expect(0);
            let expected = [
                "0 of 3: 2 on its host, program 0, sum 3",
                "1 of 3: 1 on its host, program 0, sum 3",
                &format!("2 of 3: 2 on its host, program {last_program}, sum 3"),
            ];
            assert_eq!(
                (outcome.sorted_lines(), &*outcome.stderr),
                (expected.into(), ""),
                "{mpi:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn ranks_publish_connect_and_accept() {
    let sandbox = Sandbox::new();
    for (mpi, hosts) in OPEN_MPI.into_iter().flat_map(|mpi| [(mpi, "-n 3"), (mpi, TWO_HOSTS)]) {
        let program = mpi.compile("tests/programs/rendezvous.c", &sandbox.path(""));
        let outcome = sandbox.run(&format!("{hosts} {program}")).expect(0);
        assert_eq!(outcome.stdout, "the others sum to 1, and the name is gone\n", "{mpi:?}");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn sessions_make_communicators() {
    let sandbox = Sandbox::new();
    let program = Mpi::OpenMpi5.compile("tests/programs/sessions.c", &sandbox.path(""));
    for hosts in ["-n 3", TWO_HOSTS] {
        let outcome = sandbox.run(&format!("{hosts} {program}")).expect(0);
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("sums 3 and 6 of 3\n", ""));
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn ranks_yield_only_where_they_outnumber_the_cores() {
    let sandbox = Sandbox::new();
    let cpu = rustix::thread::sched_getcpu();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5] {
        let program = mpi.compile("tests/programs/place.c", &sandbox.path(""));
        for (ranks, expected) in [("-n 1", "spins\n"), ("-n 2", "yields\nyields\n")] {
            let line = format!("taskset -c {cpu} \"$STANCHION\" run {ranks} {program} waiting");
            assert_eq!(sandbox.shell(&line).finish().expect(0).stdout, expected, "{mpi:?}");
        }
    }
}

#[test]
#[ignore = "needs Open MPI and root"]
fn ranks_never_run_as_jobs_of_size_one() {
    let sandbox = Sandbox::new();
    for mpi in OPEN_MPI {
        let program = mpi.compile("tests/programs/sum.c", &sandbox.path(""));
        let in_slurm = "--env SLURM_JOBID=1 --env SLURM_JOB_ID=1 --env SLURM_NODELIST=n1";
        let outcome = sandbox.run(&format!("-n 2 {in_slurm} {program}")).expect(0);
        assert_eq!(outcome.stdout, "sum 1 of 2\n", "{mpi:?}");

        let outcome = sandbox.run(&format!("-n 2 --pmix-library missing.so {program}")).expect(1);
        assert_eq!(outcome.says("No such file").says("--pmix-library").stdout, "", "{mpi:?}");

        // Another user cannot enter the sandbox, but can run a file that is already open.
        let as_nobody = "exec setpriv --reuid 65534 /proc/self/fd/3 3<\"$0\"";
        // Only a rank of root's can change its user.
        let line = format!("\"$STANCHION\" run -n 2 sh -c '{as_nobody}' {program}");
        let outcome = sandbox.start_privileged_shell(&line).finish().expect(1);
        assert_eq!(outcome.says("only the job's owner may").stdout, "", "{mpi:?}");

        let without_loopback = format!(
            "unshare --net {} \"$STANCHION\" run -n 2 {program}",
            format_unprivileged_prefix()
        );
        let outcome = sandbox.start_privileged_shell(&without_loopback).finish();
        assert!(outcome.exit != 0 && outcome.stdout.is_empty(), "{mpi:?}: {}", outcome.stdout);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn a_named_library_serves_ranks_that_have_another() {
    let sandbox = Sandbox::new();
    let program = Mpi::OpenMpi4.compile("tests/programs/sum.c", &sandbox.path(""));
    let library = Mpi::OpenMpi5.prefix().unwrap().join("lib/libpmix.so.2");
    let outcome = sandbox.run(&format!("-n 2 --pmix-library {} {program}", library.display()));
    assert_eq!(outcome.expect(0).stdout, "sum 1 of 2\n");
}

#[test]
#[ignore = "needs Open MPI, ss and root"]
fn libpmix_takes_no_connection_of_its_own_and_its_crash_costs_one_restart() {
    let sandbox = Sandbox::new();
    for mpi in OPEN_MPI {
        let program = mpi.compile("tests/programs/fate.c", &sandbox.path(""));
        let job = sandbox.start(&format!("-n 2 --on-failure restart {program} wait"));
        job.wait_for_output("waiting", 1);
        let helper = helper_of(job.daemon_pid(0));
        let sockets = sandbox.shell("ss -Hltnp").wait().expect(0).stdout;
        let listener = sockets.lines().find(|line| line.contains(&format!("pid={helper},")));
        let address = listener.unwrap().split_whitespace().nth(3).unwrap();
        let port: u16 = address.strip_prefix("127.0.0.1:").unwrap().parse().unwrap();
        // libpmix would keep each of these open, and wait for its first message.
        let client = format!("exec 3<>/dev/tcp/127.0.0.1/{port} && cat <&3");
        for uid in [rustix::process::geteuid().as_raw(), 65534] {
            let mut command = sandbox.command("setpriv");
            command.args(["--reuid", &uid.to_string(), "bash", "-c", &client]);
            assert_eq!(sandbox.spawn(make_privileged(&mut command)).wait().expect(0).stdout, "");
        }

        signal(helper, Signal::KILL);
        let outcome = job.finish().expect(0).says("libpmix failed: its process was killed by");
        assert_eq!(outcome.says("restart 1 of 3").stdout, "waiting\nsum 1\n", "{mpi:?}");
    }
}

#[test]
#[ignore = "needs Open MPI, and no GPU or RDMA device"]
fn tuning_yields_to_the_files_of_the_user_and_of_a_site_found_by_rpath() {
    let sandbox = Sandbox::new();
    let prefix = Mpi::OpenMpi5.prefix().unwrap();
    let (prefix, source) = (prefix.display(), env!("CARGO_MANIFEST_DIR"));
    let build = format!(
        "mkdir -p site/lib site/etc/ucx .openmpi && ln -s {prefix}/lib/libmpi.so* site/lib &&
         gcc -I{prefix}/include {source}/tests/programs/sum.c -L{prefix}/lib -lmpi \
             -Wl,-rpath-link,{prefix}/lib '-Wl,-rpath,$ORIGIN/site/lib' -o sum"
    );
    sandbox.shell(&build).wait().expect(0);
    let tuned = |options: &str| {
        let plan =
            sandbox.operate(&format!("run --dry-run --env HOME=. {options} ./sum")).expect(0);
        let names = plan.stdout.split("tuning: ").skip(1).filter_map(|line| line.split('=').next());
        names.map(|name| name.trim_start_matches("OMPI_MCA_")).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        tuned(""),
        "UCX_MEM_EVENTS HWLOC_COMPONENTS",
        "the site's parameters are not in sight"
    );
    sandbox.write("site/etc/openmpi-mca-params.conf", "");
    assert_eq!(tuned(""), "UCX_MEM_EVENTS pml btl osc coll HWLOC_COMPONENTS");
    assert_eq!(tuned("--no-tuning"), "");
    sandbox.write("site/etc/openmpi-mca-params.conf", "btl = self,tcp\r\n");
    sandbox.write("site/etc/ucx/ucx.conf", "UCX_MEM_EVENTS=yes\n");
    assert_eq!(tuned("--env HWLOC_THISSYSTEM=1"), "pml osc coll");
    sandbox.write(".openmpi/mca-params.conf", "osc = sm\n");
    assert_eq!(tuned("--env OMPI_MCA_pml=ob1"), "coll HWLOC_COMPONENTS");
}
