//! A program's own restart files, when the host that writes them fails.

use crate::common::rig::Rig;
use crate::common::{Signal, state_of, until};

#[test]
#[ignore = "needs root and sshd"]
fn a_file_that_a_replaced_host_closes_as_it_thaws_does_not_count() {
    let rig = Rig::with_sshd(3);
    rig.write("again", "echo from $1; until [ -e go.$STANCHION_EPOCH ]; do sleep 0.05; done; echo 2 >draft; mv draft ck.2; sleep 600");
    let options = "--on-failure restart --hosts h2,h3 --spares 1 --host-timeout 2s \
                   --checkpoint-files 'ck.*' --resume-with 'sh again {checkpoint}'";
    let script =
        "echo 1 >ck.1; exec 3>ck.9; echo writing; while :; do echo torn >&3; sleep 0.01; done";
    let job = rig.start_script(options, script);
    job.wait_for_event("checkpoint-committed", 1);
    job.wait_for_output("writing", 1);
    let writer = job.rank_pid(0);
    rig.freeze("h2");
    job.wait_for_output("from ck.1", 1);
    rig.thaw("h2");
    until(|| "the old writer to die".into(), || state_of(writer).is_none().then_some(()));
    rig.touch("go.1");
    let sealed = job.wait_for_event("checkpoint-committed", 2);
    assert_eq!(sealed["message"], "checkpoint 2 is committed: \"ck.2\"");
    job.signal(Signal::INT);
    rig.finish(job).expect(130);
}
