//! What any thread can do, even while another waits in one of the job's calls.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use stanchion_protocol::End;
use stanchion_protocol::sdk::FromRank;

use crate::session::{Line, Session};
use crate::shared::Board;

/// The default is that of a job without the launcher.
#[derive(Clone, Default)]
pub struct Handle {
    board: Option<Arc<Board>>,
    line: Weak<Line>,
}

impl Handle {
    pub(crate) fn of(session: &Session) -> Self {
        Self { board: Some(session.board.clone()), line: Arc::downgrade(&session.line) }
    }

    /// See [`Job::beat`](crate::Job::beat).
    #[inline]
    pub fn beat(&self) {
        if let Some(board) = &self.board {
            board.beats.store(board.beats.load(Relaxed) + 1, Relaxed);
        }
    }

    /// See [`Job::abort`](crate::Job::abort).
    pub fn abort(&self, code: i32, reason: &str) -> ! {
        let abort = FromRank::Abort { code, reason: reason.into() };
        let is_told = self.line.upgrade().is_some_and(|line| line.send(&abort, None).is_ok());
        if !is_told && !reason.is_empty() {
            eprintln!("{reason}");
        }
        std::process::exit(End::CalledSdkAbort(code).exit_status().into())
    }
}
