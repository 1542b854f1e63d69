//! Takes one checkpoint in each epoch, and fails once that is committed. The argument says what it saves:
//! an `identical` state, the same step `stamped` with the epoch, or an `advancing` step. A `forgetful`
//! run saves the same three steps in each epoch. With `killed` it dies of SIGKILL with part of a line in its buffer.

use rustix::process::{Signal, getpid, kill_process};

const STEP_COUNT: u8 = 8;

fn main() -> stanchion_sdk::Result<()> {
    let (mut job, mode) = (stanchion_sdk::join()?, std::env::args().nth(1).unwrap());
    let mut state = [0];
    if let Some(snapshot) = job.restore()? {
        snapshot.read_into("state", &mut state)?;
    }
    match mode.as_str() {
        "stamped" => state[0] = job.epoch() as u8,
        "advancing" if state[0] == STEP_COUNT => return Ok(()),
        "advancing" => state[0] += 1,
        "forgetful" => {
            job.checkpoint(&[("state", &[1])])?;
            job.checkpoint(&[("state", &[2])])?;
            state[0] = 3;
        }
        "killed" => print!("partial"),
        _ => {}
    }
    job.checkpoint(&[("state", &state)])?;
    if mode == "killed" {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let count_commits =
        || std::fs::read_to_string("events").unwrap().matches("checkpoint-committed").count();
    let checkpoints_per_epoch = if mode == "forgetful" { 3 } else { 1 };
    while count_commits() < (job.epoch() as usize + 1) * checkpoints_per_epoch {
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    std::process::exit(3)
}
