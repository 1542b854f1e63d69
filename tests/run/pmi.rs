//! PMI-1, spoken by shell scripts.

use crate::blame::causes;
use crate::common::mpi::Mpi;
use crate::common::shell::sh;
use crate::common::{Sandbox, Signal};

#[test]
fn ranks_of_several_programs_exchange_keys_at_a_barrier() {
    let script = sh(r#"init; pmi "cmd=put kvsname=k key=k$rank value=v$rank" >/dev/null; barrier
        echo $rank $(pmi cmd=get_appnum "cmd=get kvsname=k key=k$(((rank + 1) % 3))"); finalize"#);
    let outcome = Sandbox::new().run(&format!("-n 2 {script} : {script}")).expect(0);
    let line = |rank, app, next| {
        format!("{rank} cmd=appnum appnum={app} cmd=get_result rc=0 value=v{next}")
    };
    assert_eq!(outcome.sorted_lines(), [line(0, 0, 1), line(1, 0, 2), line(2, 1, 0)]);
}

#[test]
fn a_new_epoch_knows_no_key_or_name_of_the_old_one() {
    let script = "init; pmi cmd=get_my_kvsname 'cmd=get kvsname=k key=a' 'cmd=lookup_name service=s' \
        'cmd=put kvsname=k key=a value=b' 'cmd=publish_name service=s port=p' cmd=barrier_in \
        'cmd=lookup_name service=s'; finalize; [ $epoch = 1 ]";
    let outcome = Sandbox::new().run_sh("--on-failure restart", script).expect(0);
    let lines: Vec<_> = outcome.stdout.lines().collect();
    let (old, new) = lines.split_at(7);
    assert_ne!(old[0], new[0]);
    assert_eq!(old[1..], new[1..]);
    assert!(new[1].contains("rc=1") && new[2].contains("rc=1") && new[6].ends_with("rc=0 port=p"));
}

#[test]
fn a_bad_line_fails_its_rank_with_the_cause_and_loses_no_output() {
    let cases = [
        ("pmi hello", "a PMI line without `cmd=`"),
        ("pmi cmd=fly", "the unknown PMI command `fly`"),
        ("pmi 'cmd=put value=v'", "a PMI line without `key=`"),
        ("pmi 'cmd=abort exitcode=99999999999'", "`exitcode` is no number"),
        (r"printf 'cmd=\377\033\n' | pmi", r"`\xff\x1b`"),
        ("pmi </dev/zero", "a PMI line longer than 64 KiB"),
        ("yes cmd=get_maxes | pmi", "it does not read its PMI replies"),
    ];
    for (misdeed, cause) in cases {
        let script = format!("printf before$rank; init; barrier; [ $rank = 1 ] && {misdeed}; idle");
        let outcome = Sandbox::new().run_sh("-n 2 --grace 200ms", &script).expect(1).says(cause);
        assert_eq!(causes(&outcome), [(1, "communication-failed")]);
        assert!(outcome.stdout.contains("before0") && outcome.stdout.contains("before1"));
    }
}

#[test]
fn a_rank_that_would_run_on_after_its_abort_is_killed_at_once() {
    let script = "trap '' TERM; init; echo cmd=abort exitcode=7 message=abort | pmi; idle";
    let outcome = Sandbox::new().run_sh("--grace 1h", script).expect(7);
    assert_eq!(causes(&outcome), [(0, "called-abort")]);
}

#[test]
fn a_private_segment_goes_with_the_killed_rank_that_made_it() {
    let sandbox = Sandbox::new();
    let start = || {
        let job = sandbox.start_sh("", r#"init; exec "$tool" segment"#);
        (job.wait_for_output("\n", 1), job)
    };
    let exists = |id: &str| {
        let table = std::fs::read_to_string("/proc/sysvipc/shm").unwrap();
        table.lines().any(|row| row.split_whitespace().nth(1) == Some(id.trim()))
    };
    let [(firsts, first), (seconds, second)] = [start(), start()];
    first.signal(Signal::TERM);
    first.wait();
    assert_eq!((exists(&firsts), exists(&seconds)), (false, true));
    second.signal(Signal::KILL);
    second.wait();
    assert!(!exists(&seconds));
}

#[test]
fn mpichs_shared_memory_goes_with_a_killed_job() {
    let sandbox = Sandbox::new();
    let script = "init; file=$(mktemp /dev/shm/mpich_shar_tmpXXXXXX); exec 7>$file; echo x >&7; echo $file; idle";
    let start = || {
        let job = sandbox.start_sh("--grace 200ms", script);
        let file = std::path::PathBuf::from(job.wait_for_output("\n", 1).trim());
        (job, file)
    };
    let [(first, firsts), (second, seconds)] = [start(), start()];
    first.signal(Signal::KILL);
    first.wait();
    assert_eq!((firsts.exists(), seconds.exists()), (false, true));
    second.signal(Signal::TERM);
    second.finish().expect(143);
    assert!(!seconds.exists());
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn continue_ends_with_the_reason_if_the_library_lacks_ulfm() {
    let sandbox = Sandbox::new();
    for mpi in [Mpi::Mpich4, Mpi::Mpich5, Mpi::OpenMpi4] {
        let [program, wrapped, _] = mpi.ways_to_run_fate(&sandbox.path(""));
        for (hosts, command) in [("-n 3", program), ("--launcher local --hosts a:2,b:1", wrapped)] {
            let job = sandbox.start(&format!("{hosts} --on-failure continue {command} kill"));
            job.finish().expect(137).says("cannot go on without rank 1").says("(ULFM)");
        }
    }
}
