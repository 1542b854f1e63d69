//! Keeps standard input from being applied twice to restored state.
//!
//! Each epoch gets the input from its start. That suits a program that reads its settings there. One
//! that reads records in its main loop cannot be restored, since only its own stdio buffer knows how
//! many of them a checkpoint has seen.

use serde::{Deserialize, Serialize};
use stanchion_protocol::{EventKind, HostId, Origin, Proc, Rank, exit};

use super::recovery::{Ending, Phase};
use super::{Head, Out};

#[derive(Default, Serialize, Deserialize)]
pub struct StdinReplay {
    streaming_rank: Option<Rank>,
    /// A reader in an epoch that may turn out to begin at a checkpoint.
    reader: Option<(HostId, Proc)>,
}

impl StdinReplay {
    pub fn record_read(&mut self, host: HostId, proc: Proc, is_streaming: bool) {
        self.reader = Some((host, proc));
        self.streaming_rank = self.streaming_rank.or(is_streaming.then_some(proc.rank));
    }
}

impl Head {
    /// Returns the reason if no checkpoint of this job may be restored.
    pub(super) fn check_stdin_allows_restore(&self) -> Result<(), String> {
        match self.stdin_replay.streaming_rank.filter(|_| self.job.is_stdin_replay_unsafe()) {
            Some(rank) => Err(format!(
                "rank {rank} reads standard input in its main loop, or buffered it before it joined \
                 the SDK, so a restored checkpoint would get input that it has seen; give \
                 --stdin-replay if the program skips that input or reads only settings"
            )),
            None => Ok(()),
        }
    }

    /// After `--resume`, or a failure before the second record, only the restored rank shows how it reads.
    pub(super) fn check_stdin_replay(&mut self, out: &mut Out) {
        let origin = self.origin();
        if let (Origin::Checkpoint(_), Phase::Running) = (origin, &self.phase)
            && let Err(reason) = self.check_stdin_allows_restore()
        {
            return self
                .end_job(Ending::because(exit::LOST, format!("giving up: {reason}")), false);
        }
        if let Some((host, proc)) =
            self.stdin_replay.reader.take_if(|_| origin != Origin::Undecided)
            && origin != Origin::Beginning
            && proc.epoch == self.epoch()
            && self.job.is_stdin_replay_unsafe()
        {
            let text = "a restored rank reads standard input again from its start; the result is \
                        wrong if the checkpoint includes the effect of that input. \
                        --stdin-replay states that the program allows for this";
            self.warn_once(EventKind::StdinReplayed, host, text.into(), out);
        }
    }
}
