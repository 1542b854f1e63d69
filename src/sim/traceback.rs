//! Uncaught exceptions of a PyTorch program, and the stderr tails that they leave.

use stanchion_protocol::Rank;

use super::process::{Pid, ProcessDue};
use super::world::World;

#[derive(Clone, Copy, PartialEq)]
pub enum Exception {
    ProgramError,
    LostPeer,
}

impl Exception {
    /// Returns the traceback as the exception hook of `torch.distributed` prints it on `rank`.
    pub fn format_traceback(self, rank: Rank) -> String {
        let message = match self {
            Self::ProgramError => "ValueError: the loss is not finite",
            Self::LostPeer => {
                "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
            }
        };
        let frame = "  File \"train.py\", line 7, in <module>";
        let lines = ["Traceback (most recent call last):", frame, message];
        lines.map(|line| format!("[rank{rank}]: {line}")).join("\n")
    }
}

impl World<'_> {
    /// The process closes its connections to its peers at once, but exits with `exit_code` only
    /// after the workload's `teardown`, so its victims may exit first.
    pub fn raise_exception(&mut self, pid: Pid, exit_code: u8) {
        self.cut_batch_short(pid);
        let Some(process) = self.processes.living(pid) else { return };
        (process.exception, process.task.is_hung) = (Some(Exception::ProgramError), true);
        self.upset_neighbour(pid);
        self.expect_of(pid, self.scenario.workload.teardown, ProcessDue::TeardownEnded(exit_code));
    }
}
