//! `mpiexec`, `mpirun` and `torchrun`. `tests/interop/dialects.rs` holds them against the real ones.

use crate::common::Sandbox;
use crate::common::shell::sh;

/// Each line's sorted output.
#[track_caller]
fn check(sandbox: &Sandbox, rows: &[(&str, &str)]) {
    for (line, expected) in rows {
        let outcome = sandbox.script(line);
        let said = (outcome.exit, outcome.sorted_lines().join(" "));
        assert_eq!(said, (0, expected.to_string()), "{line}\n{}", outcome.stderr);
    }
    assert_eq!(sandbox.leftovers(), [""; 0]);
}

#[test]
fn each_family_places_ranks_in_its_own_way_under_either_name() {
    let rows = [
        ("mpiexec -hosts $A,$B -n 5 ./where", "0A 1B 2A 3B 4A"),
        ("mpirun -hosts $A:2,$B -n 7 ./where", "0A 1A 2B 3A 4A 5B 6A"),
        ("mpiexec -hosts $A,$B,$A ./where", "0A 1B 2A"),
        ("mpiexec -hosts $A,$B -ppn 2 -n 5 ./where", "0A 1A 2B 3B 4A"),
        ("mpiexec -H $A,$B,$A ./where", "0A 1A 2B"),
        ("mpirun -H $A:2,$B:2 --map-by node -np 3 ./where", "0A 1B 2A"),
        ("mpirun -H $A:2,$B:2 --map-by node --rank-by slot -np 3 ./where", "0A 1A 2B"),
        ("mpirun -H $A,$B --oversubscribe -N 2 ./where", "0A 1A 2B 3B"),
        ("mpirun -H $B -np 1 ./where : -H $A,$B -np 2 ./where", "0B 1A 2B"),
        ("mpirun --hosts $A,$B -np 4 ./where", "0A 1A 2B 3B"),
        ("mpirun -H localhost,$B ./where", "0 1B"),
        ("mpiexec -hosts $A,$B,$C --spares 1 -n 3 ./where", "0A 1B 2A"),
        ("$STANCHION mpiexec -launcher fork -hosts a,b printenv STANCHION_HOST", "a b"),
        ("$STANCHION mpirun -np 5 ./where", "0 1 2 3 4"),
        ("$STANCHION torchrun --hosts $A,$B --ssh-command ./ssh --no-python ./where", "0A 1B"),
    ];
    check(&Sandbox::with_hosts(), &rows);
}

#[test]
fn open_mpi_asks_hosts_without_slots_for_their_cores() {
    let sandbox = Sandbox::with_hosts();
    // A login that leaves its host one core.
    let first_cpu = "$(sed -n 's/^Cpus_allowed_list:\\t\\([0-9]*\\).*/\\1/p' /proc/self/status)";
    sandbox.write_script("small", &format!("#!/bin/sh\nexec taskset -c {first_cpu} ./ssh \"$@\""));
    sandbox.write("two", "127.0.0.2\n127.0.0.3\n");
    check(&sandbox, &[("mpirun --mca plm_rsh_agent ./small --hostfile two ./where", "0A 1B")]);
}

#[test]
fn variables_and_programs() {
    let sandbox = Sandbox::with_hosts();
    sandbox.write(
        "apps",
        "\u{feff}# two\r\n-n 2 ./where :\r\n\r\n  -env V 'a b' -n 1 ./where # one\r\n",
    );
    let rows = [
        ("mpiexec -env V a -genv V b ./where : ./where", "0,V=a 1,V=b"),
        ("mpiexec -genv V=a=b --env W=c ./where", "0,V=a=b,W=c"),
        (
            "V=v W=w mpiexec -hosts $A -genvlist V ./where : -envnone ./where : -envall ./where",
            "0A,V=v 1A 2A,V=v,W=w",
        ),
        ("mpirun -x V=1 -np 1 ./where : -x W=2 -np 1 ./where", "0,V=1 1,V=1,W=2"),
        ("mpirun -np 1 --mca btl self,tcp printenv OMPI_MCA_btl", "self,tcp"),
        ("mpiexec -configfile apps", "0 1 2,V=a b"),
        ("mpirun --app apps", "0 1 2,V=a b"),
        ("mpiexec -wdir /usr pwd : -wdir / pwd", "/ /usr"),
        ("mpiexec echo a -- : echo b; mpiexec -- echo : c", ": c a -- b"),
        ("echo typed | mpirun -np 2 --stdin 1 sh -c 'sed s/^/$PMI_RANK/'", "1typed"),
    ];
    check(&sandbox, &rows);
    let universe = sh("init; pmi cmd=get_universe_size; finalize");
    check(&sandbox, &[(&format!("mpiexec -usize 7 {universe}"), "cmd=universe_size size=7")]);
}

#[test]
fn labels_and_files() {
    let sandbox = Sandbox::with_hosts();
    sandbox.write_script("both", "#!/bin/sh\necho out; echo err >&2");
    sandbox.write("o.1", "of an earlier job\n");
    let rows = [
        (
            "mpiexec -n 2 -l -outfile-pattern o.%r -errfile-pattern e ./both; cat o.1 e",
            "[0] err [1] err [1] out",
        ),
        ("mpirun -np 1 --tag-output ./both 2>&1", "[1,0]<stderr>: err [1,0]<stdout>: out"),
        ("mpirun -np 2 --output-filename 5%r:nocopy ./both; cat 5%r/1/rank.1/*", "err out"),
        (
            "torchrun --nproc-per-node 2 --log-dir l -r 2 -t 1:1 --no-python ./both 2>&1",
            "[default1]:out out",
        ),
        ("cd l/none_*/attempt_0; grep . */*", "0/stderr.log:err 1/stderr.log:err 1/stdout.log:out"),
        ("torchrun --nproc-per-node 2 --local-ranks-filter 1 --no-python ./where", "1"),
    ];
    check(&sandbox, &rows);
    let unwritable = sandbox.script("mpiexec -outfile-pattern both/%r ./both");
    assert_eq!(unwritable.expect(1).says("cannot write \"both/0\"").stdout, "out\n");
    sandbox.script("mpiexec -print-all-exitcodes sh -c 'exit 3'").expect(3).says("has exit code 3");
    sandbox.script("mpirun -np 1 --report-bindings true").expect(0).says("is bound to CPUs");
    sandbox.script("mpiexec -report-bindings true").expect(0).says("is not bound");
}

#[test]
fn resumed_or_requeued_job_appends_to_output_files() {
    let sandbox = Sandbox::with_hosts();
    for (command, path) in [
        ("mpiexec -outfile-pattern o.%r", "o.0"),
        ("mpirun --output-filename o", "o/1/rank.0/stdout"),
    ] {
        sandbox.script(&format!("{command} -n 1 echo replaced")).expect(0);
        sandbox.script(&format!("{command} -n 1 printf fragment")).expect(0);
        let resume = "--checkpoint-dir saved --resume";
        sandbox.script(&format!("{command} {resume} -n 1 echo resumed")).expect(0);
        sandbox.script(&format!("SLURM_RESTART_COUNT=1 {command} -n 1 echo requeued")).expect(0);
        assert_eq!(sandbox.read(path), "fragment\nresumed\nrequeued\n");
    }
}

#[test]
fn failures_and_own_options() {
    let sandbox = Sandbox::with_hosts();
    sandbox.write_script("once", "#!/bin/sh\n[ $STANCHION_EPOCH = 1 ] && echo again");
    sandbox.write_script("half", "#!/bin/sh\n[ $PMI_RANK = 1 ] && echo alive");
    let rows = [
        ("mpiexec --on-failure restart ./once", "again"),
        ("mpirun -np 1 --on-failure=restart --label ./once", "[0] again"),
        ("PET_MAX_RESTARTS=1 torchrun --no_python ./once", "again"),
        ("torchrun --on-failure restart --no-python ./once", "again"),
        ("mpiexec -n 2 -disable-auto-cleanup ./half", "alive"),
        ("mpirun -np 2 --with-ft ulfm ./half", "alive"),
    ];
    check(&sandbox, &rows);
    sandbox.script("torchrun --no-python ./once").expect(1);
    sandbox.script("MPIEXEC_TIMEOUT=1 mpiexec sleep 600").expect(124);
    sandbox.script("mpirun -np 1 --timeout 50ms sleep 600").expect(124);
}

#[test]
fn torchrun_runs_python_with_its_variables() {
    let shown =
        "printenv OMP_NUM_THREADS MASTER_ADDR MASTER_PORT ROLE_NAME TORCHELASTIC_RUN_ID | xargs";
    let fixed = format!(
        "PET_ROLE=a PET_RDZV_ID=b torchrun --nproc 2 --rdzv_id c --master_port=1234 --no-python sh -c '{shown}'"
    );
    let rows = [
        (
            "PYTHON_EXEC=echo torchrun --nnode=1 train.py --nnodes 2 : -m",
            "-u train.py --nnodes 2 : -m",
        ),
        ("ln -s /bin/echo bin/python3; bin/torchrun --standalone -m train", "-u -m train"),
        (&fixed, "1 127.0.0.1 1234 a c 1 127.0.0.1 1234 a c"),
        ("SLURM_JOB_NODELIST=n[1-2] torchrun --no-python printenv WORLD_SIZE", "1"),
    ];
    check(&Sandbox::with_hosts(), &rows);
}

#[test]
fn a_copy_under_a_tools_name_starts_its_own_daemons() {
    let line = "ln $STANCHION mpiexec.x 2>/dev/null || cp $STANCHION mpiexec.x
        ./mpiexec.x -launcher fork -hosts a,b printenv STANCHION_HOST";
    check(&Sandbox::with_hosts(), &[(line, "a b")]);
}

#[test]
fn what_cannot_be_followed_is_refused() {
    let sandbox = Sandbox::with_hosts();
    sandbox.write("apps", "-n 1 true\n-n two true\n");
    sandbox.write("loop", "-configfile loop\n");
    for (line, complaint) in [
        ("mpiexec", "no program is given"),
        ("mpiexec -n", "-n needs a value"),
        ("mpiexec -membind interleave true", "`-membind` is not supported"),
        ("mpirun --oversubscibe true", "did you mean --oversubscribe?"),
        ("mpiexec -bind-to l2cache true", "`l2cache` is not supported"),
        ("mpiexec -launcher lsf true", "give ssh, slurm or fork"),
        ("mpiexec -outfile-pattern %x true", "a % must be followed"),
        ("mpiexec -configfile apps", "apps, line 2: -n"),
        ("mpiexec -configfile loop", "cannot be used within such a file"),
        ("mpiexec true :", "must stand between two programs"),
        ("mpirun --map-by core:span true", "`span` is not supported"),
        ("mpirun --mca rmaps seq true", "`rmaps` is not supported"),
        ("mpirun -H $A -np 2 true", "add --oversubscribe"),
        ("mpirun true : true", "needs -np"),
        ("torchrun --numa-binding node x", "--numa-binding is not supported"),
        ("PET_VIRTUAL_LOCAL_RANK=1 torchrun x", "--virtual-local-rank is not supported"),
        ("torchrun --rdzv-backend etcd x", "give c10d or static"),
        ("torchrun --rdzv x x", "could be --rdzv-backend or"),
        ("torchrun --nnodes 3:2 x", "the maximum of --nnodes"),
        ("torchrun --nnodes= x", "--nnodes must be a whole number"),
        ("torchrun --node-rank 1 x", "less than --nnodes"),
        ("torchrun --tee 4 x", "--tee"),
    ] {
        sandbox.script(line).expect(2).says(complaint);
    }
    assert!(sandbox.script("mpirun -h").expect(0).stdout.contains("-outfile-pattern"));
}

#[test]
fn ranks_of_every_host_get_the_launchers_limits_and_umask() {
    let sandbox = Sandbox::with_hosts();
    // A login has limits of its own.
    let login =
        "#!/bin/sh\numask 022; ulimit -Ss 2048; ulimit -Sn 900; ulimit -Sc 0; exec ./ssh \"$@\"";
    sandbox.write_script("login", login);
    let script = sh("[ $STANCHION_HOST@$epoch = $B@0 ] && kill -KILL $PPID && idle
                     echo $STANCHION_HOST@$epoch $(umask) $(ulimit -s) $(ulimit -n) $(ulimit -t)");
    let outcome = sandbox.script(&format!(
        "umask 027; ulimit -Ss 4096; ulimit -Sn 300; ulimit -St 500
         $STANCHION run --hosts $B,$C --spares 1 --ssh-command ./login --on-failure restart {script}"
    ));
    assert_eq!(outcome.expect(0).stdout, "127.0.0.4@1 0027 4096 300 500\n");
}
