//! Which of a program's files count as a checkpoint.

use super::{HOSTS, RESTART, format_options, read_files_aside, run_with_restart, start_job};
use crate::common::{Sandbox, Signal, signal};

const TWO_SAVES: &str = "echo one >ck.1; echo two >ck.2";

#[test]
fn closed_file_does_not_count_until_a_later_one_is_begun() {
    let torn_saves = [
        "exec 3>ck.3; echo 3rd >&3; kill -9 $$",
        "sh -c 'exec 3>ck.3; echo 3rd >&3; kill -9 $$'; sleep 0.3; exit 1",
        // It has the size of the others, and its writer lives on after the close.
        "echo 3rd >ck.3; sleep 0.3; exit 1",
        "echo >ck.3; sleep 0.1; echo 3r >>ck.3; sleep 0.1; kill -9 $$",
    ];
    for torn_save in torn_saves {
        for hosts in ["-n 2", HOSTS] {
            let script = format!("[ $rank = 1 ] || idle; {TWO_SAVES}; {torn_save}");
            let outcome = run_with_restart(hosts, "ck.*", &script).expect(0);
            assert_eq!(outcome.stdout, "ck.2: two\n".repeat(2), "{torn_save}");
            outcome.says("\"ck.3\" may be incomplete");
        }
    }
}

#[test]
fn rename_or_link_into_place_counts_at_once() {
    let cases = [
        ("ck", "publish ck 1; publish ck 2", "ck: 2"),
        ("ck.*", "echo 1 >ck.new; mv ck.new ck.1; echo 2 >ck.new; mv ck.new ck.2", "ck.2: 2"),
        ("ck.*", "echo 1 >new; ln new ck.1; rm new", "ck.1: 1"),
        ("last", "echo 1 >a; ln -s a last; await_commit 1; echo 2 >b; ln -sf b last", "last: 2"),
        ("last", "mkdir a; echo 1 >a/x; ln -s a last; await_commit 1; rm last", "last: 1"),
        ("step-*", "mkdir -p new/a; echo 1 >new/a/x; echo 2 >new/y; mv new step-1", "step-1: 1 2"),
        (
            "out/*/ck",
            "mkdir -p out/1 new; echo 0 >out/1/ck; await_copy 0; echo 1 >new/ck; mv new out/3",
            "out/3/ck: 1",
        ),
        (
            "ck*",
            "echo 1 >ck; mv ck ck.bak-1; echo 2 >ck; mv ck.bak-1 ck.bak-2; mv ck ck.bak-1; : >ck",
            "ck.bak-1: 2",
        ),
    ];
    for (pattern, script, expected) in cases {
        let outcome = run_with_restart("", pattern, &format!("{script}; kill -9 $$")).expect(0);
        assert_eq!(outcome.stdout.trim(), expected, "{script}\n{}", outcome.stderr);
    }
}

#[test]
fn rename_or_link_does_not_count_while_a_writer_is_left() {
    let torn_saves = [
        "exec 3>new; echo two >&3; mv new ck.2",
        "exec 3>new; echo two >&3; ln new ck.2; sleep 0.3",
        "exec 3>new; echo two >&3; ln -s new ck.2; sleep 0.3",
        "mkdir new; exec 3>new/part; echo two >&3; mv new ck.2; sleep 0.3",
        "publish ck.2 two; await_commit 2; echo more >>ck.2",
    ];
    for torn_save in torn_saves {
        let script = format!("publish ck.1 one; await_commit 1; {torn_save}; kill -9 $$");
        assert_eq!(
            run_with_restart("", "ck.*", &script).expect(0).stdout,
            "ck.1: one\n",
            "{torn_save}"
        );
    }
}

#[test]
fn file_that_appears_while_a_failed_job_is_stopped_does_not_count() {
    let script = "if [ $rank = 1 ]; then await ready; exit 1; fi
        trap 'publish ck.2 late; exit 0' TERM; publish ck.1 one; await_commit 1; : >ready; idle";
    assert_eq!(run_with_restart(HOSTS, "ck.*", script).expect(0).stdout, "ck.1: one\n".repeat(2));
}

#[test]
fn writer_on_a_host_that_dies_leaves_no_checkpoint() {
    let sandbox = Sandbox::new();
    let script = format!(
        "[ $rank = 1 ] || idle; {TWO_SAVES}; exec 3>ck.3; echo 3rd >&3; await_commit 2; echo writing; idle"
    );
    let job =
        start_job(&sandbox, &format!("{RESTART} {HOSTS} {}", format_options("ck.*")), &script);
    job.wait_for_output("writing", 1);
    signal(job.daemon_pid(1), Signal::KILL);
    assert_eq!(job.finish().expect(0).stdout, "writing\nck.2: two\nck.2: two\n");
    assert_eq!(read_files_aside(&sandbox), ["3rd"]);
}

#[test]
fn directory_counts_as_a_whole() {
    let save = "save() { mkdir -p step-$1/shards; echo a$1 >step-$1/shards/0; echo b$1 >step-$1/shards/1; echo $1 >step-$1/index; }";
    let torn_saves = [
        "mkdir step-3; publish step-3/index 3; sleep 0.3",
        // One rank has run ahead of another, which has yet to write its shard.
        "mkdir -p step-3/shards step-4; echo a3 >step-3/shards/0; echo 3 >step-3/index; echo 4 >step-4/index",
    ];
    for torn_save in torn_saves {
        let script =
            format!("{save}; save 1; await_copy b1; save 2; sleep 0.1; {torn_save}; kill -9 $$");
        assert_eq!(run_with_restart("", "step-*", &script).expect(0).stdout, "step-2: 2 a2 b2\n");
        assert_eq!(
            run_with_restart("", "step-*/index", &script).expect(0).stdout,
            "step-2/index: 2\n"
        );
    }
}

#[test]
fn save_that_is_smaller_than_its_steady_predecessors_is_doubtful() {
    let saves = "for n in 1 2 3; do seq $n$n $((n * 11 + 30)) >ck.$n; done";
    for torn_save in ["seq 44 70 >ck.4; echo dump >ck.5", "seq 44 70 >new; mv new ck.4"] {
        let outcome = run_with_restart("", "ck.*", &format!("{saves}; {torn_save}; exit 1"));
        assert!(outcome.expect(0).stdout.starts_with("ck.3: 33"), "{torn_save}");
    }
}

#[test]
fn checkpoint_without_the_part_of_a_stalled_rank_does_not_count() {
    let writers = [
        "write() { mkdir -p ck.$1; echo part >ck.$1/$2; }",
        "write() { printf %016d $1 | dd of=ck.$1 bs=16 seek=$2 conv=notrunc status=none; sleep 0.05; }",
    ];
    for writer in writers {
        let script = format!(
            "[ $rank = 0 ] || idle; {writer}
             for n in 1 2 3; do write $n 0; write $n 1; done; for n in 4 5 6 7; do write $n 1; done; exit 1"
        );
        assert!(
            run_with_restart("-n 2", "ck.*", &script).expect(0).stdout.starts_with("ck.3:"),
            "{writer}"
        );
    }
}

#[test]
fn file_of_another_program_is_neither_used_nor_moved() {
    let sandbox = Sandbox::new();
    let options = format!("{RESTART} {}", format_options("ck.*"));
    let job = start_job(
        &sandbox,
        &options,
        "publish ck.1 own; await closed; publish ck.2 own; kill -9 $$",
    );
    job.wait_for_event("checkpoint-committed", 1);
    let script = "exec 3>ck.50; echo other >&3; until grep -q 'another program' events; do sleep 0.02; done; : >closed";
    sandbox.spawn(sandbox.command("sh").args(["-c", script])).wait().expect(0);
    assert_eq!(job.finish().expect(0).stdout, "ck.2: own\n");
    assert_eq!(sandbox.read("ck.50"), "other\n");
}

#[test]
fn program_that_writes_after_its_rename_is_no_longer_trusted_on_it() {
    let script = "for n in 1 2 3; do publish ck.$n head$n; echo body >>ck.$n; done
        publish ck.4 head4-of-same-size; exit 1";
    let outcome = run_with_restart("", "ck.*", script);
    assert!(outcome.expect(0).stdout.ends_with(" body\n"));
}

#[test]
fn saves_that_outpace_their_checksums_still_count() {
    let script = "for n in $(seq 100 400); do echo $n >ck.$n.$rank; done; : >done.$rank; await done.0 done.1; exit 1";
    let outcome = run_with_restart("-n 2", "ck.*.{rank}", script).expect(0);
    assert_eq!(outcome.sorted_lines(), ["ck.399.0: 399", "ck.399.1: 399"]);
}

#[test]
fn set_counts_when_every_rank_has_finished_its_file() {
    let script = "echo first >ck.1.$rank; echo second >ck.2.$rank
        if [ $rank = 0 ]; then echo third >ck.3.0; : >done; idle; fi; await done; exit 1";
    let outcome = run_with_restart(HOSTS, "ck.*.{rank}", script).expect(0);
    assert_eq!(outcome.sorted_lines(), ["ck.1.0: first", "ck.1.1: first"]);
}

#[test]
fn overwritten_set_is_never_mixed() {
    let script = "for n in 1 2; do echo $n-$rank >ck.$rank; await_copy $n-$rank; done
        if [ $rank = 0 ]; then echo 3-0 >ck.0; await_copy 3-0; : >done; idle; fi; await done; exit 1";
    let outcome = run_with_restart("-n 2", "ck.{rank}", script).expect(0);
    assert_eq!(outcome.sorted_lines(), ["ck.0: 1-0", "ck.1: 1-1"]);
}

#[test]
fn only_checkpoint_survives_its_overwriting_or_deletion() {
    let save_tree =
        "save() { mkdir -p ck; echo a$1 >ck/a; echo b$1 >ck/b; await_copy b$1; }; save 1; save 2";
    let cases = [
        (
            "ck",
            "echo 1 >ck; await_copy 1; echo 2 >ck; await_copy 2; exec 3>ck; printf torn >&3",
            "ck: 2",
        ),
        ("ck", "echo 1 >ck; await_copy 1; rm ck; echo torn >ck", "ck: 1"),
        (
            "out/ck",
            "for n in 1 2; do rm -rf out; mkdir out; echo $n >out/ck; await_copy $n; done",
            "out/ck: 1",
        ),
        // Reopening for another field is no new save.
        (
            "ck",
            "echo a1 >ck; echo b1 >>ck; await_copy b1; echo a2 >ck; await_copy a2; echo b >>ck",
            "ck: a1 b1",
        ),
        ("ck", &format!("{save_tree}; save 3; echo a4 >ck/a"), "ck: a2 b2"),
        ("ck", &format!("{save_tree}; rm -r ck; mkdir ck; echo a3 >ck/a"), "ck: a2 b2"),
        (
            "ck.*",
            "for n in 1 2 3; do echo $n >ck.$n; await_copy $n; rm -f ck.$((n - 1)); done",
            "ck.2: 2",
        ),
        ("ck.?", "echo 1 >ck.a; await_copy 1; echo 2 >ck.b; await_copy 2; exec 3>ck.a", "ck.b: 2"),
    ];
    for (pattern, script, expected) in cases {
        let outcome = run_with_restart("", pattern, &format!("{script}; kill -9 $$")).expect(0);
        assert_eq!(outcome.stdout.trim(), expected, "{script}\n{}", outcome.stderr);
    }
}

#[test]
fn rewrite_in_place_counts_once_the_next_has_changed_the_same_bytes() {
    let write = "write() { printf $3 | dd of=$1 bs=1 seek=$2 conv=notrunc status=none; }";
    let cases = [
        (
            "ck",
            "for n in 11 22 33 44; do write ck 0 $n; await_copy $n; done; write ck 0 5",
            "ck: 33",
        ),
        (
            "ck",
            "write ck 0 11; for n in 2 3 4; do write ck 0 $n; await_copy $n.; write ck 1 $n; await_copy $n$n; done",
            "from zero",
        ),
        (
            "ck.?",
            "write ck.a 0 11; write ck.b 0 22; await_commit 1; write ck.a 0 33; await_commit 2; write ck.b 0 4",
            "ck.a: 33",
        ),
    ];
    for (pattern, script, expected) in cases {
        let outcome =
            run_with_restart("", pattern, &format!("{write}; {script}; kill -9 $$")).expect(0);
        assert_eq!(outcome.stdout.trim(), expected, "{script}\n{}", outcome.stderr);
    }
}

#[test]
fn checkpoints_are_ordered_by_progress_and_not_by_their_last_write() {
    let saves = "for n in 8 9 10; do publish ck.$n $n; done; await_commit 3";
    for later_write in
        ["cp ck.8 ck.best", "publish ck.best 8", "echo score >>ck.9", "publish ck.9 9"]
    {
        let outcome =
            run_with_restart("", "ck.*", &format!("{saves}; {later_write}; kill -9 $$")).expect(0);
        assert_eq!(outcome.stdout, "ck.10: 10\n", "{later_write}");
        assert!(!outcome.stderr.contains("aside"), "{}", outcome.stderr);
    }
}

#[test]
fn two_jobs_cannot_share_their_files() {
    let sandbox = Sandbox::new();
    let job = start_job(&sandbox, "--checkpoint-files '*.restart'", "echo ready; await end");
    job.wait_for_output("ready", 1);
    for pattern in ["*.restart", "rate*"] {
        sandbox
            .operate(&format!("run --checkpoint-files '{pattern}' true"))
            .expect(2)
            .says("another job is using");
    }
    sandbox.operate("run --checkpoint-files '*.state' true").expect(0);
    sandbox.touch("end");
    job.finish().expect(0);
}
