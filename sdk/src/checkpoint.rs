//! Taking and restoring checkpoints.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::Instant;

use stanchion_protocol::sdk::FromRank;
use stanchion_protocol::{Intake, Origin, Question, Request, Seq};

use crate::output::flush_output;
use crate::snapshot::{self, Snapshot};
use crate::{Error, Job, Result, Room};

impl Job {
    /// Whether to take a checkpoint now. All ranks get `true` from the same call, counted from the
    /// epoch's start, so all must call it equally often. Most calls only touch memory.
    #[inline]
    pub fn checkpoint_due(&mut self) -> Result<bool> {
        let Some(session) = &mut self.session else { return Ok(false) };
        session.announce_main_loop()?;
        // The daemon counts a message as sent before it reads this counter. So either this call is
        // counted in a poll, or it hears of the poll and waits for the result.
        let call = session.board.calls.fetch_add(1, Ordering::SeqCst) + 1;
        let is_due = session.wait_for(|session| {
            let poll = session.briefing.poll;
            (poll.number == 0 || poll.due.is_some()).then(|| session.due.remove(&call))
        })?;
        self.warn_of_migration();
        Ok(is_due)
    }

    /// Readies memory for snapshots of this size in the background, so that the first checkpoint is as
    /// quick as the later ones.
    pub fn reserve(&mut self, bytes: usize) {
        if let Some(session) = &mut self.session {
            session.buffers.prepare(bytes);
        }
    }

    /// Copies these named regions, and returns while the launcher makes them safe. All ranks must call
    /// it equally often, whether or not a checkpoint is due. It waits if the last one is not yet
    /// committed. Standard output and the streams of C are flushed first.
    pub fn checkpoint(&mut self, regions: &[(&str, &[u8])]) -> Result<()> {
        let layout: Vec<_> = regions.iter().map(|(name, bytes)| (*name, bytes.len())).collect();
        self.checkpoint_with(&layout, |room| {
            regions.iter().try_for_each(|(_, bytes)| room.append(bytes))
        })
    }

    /// The same, for regions of these names and lengths which `fill` writes one after the other. That
    /// saves a copy of data that is scattered, or on a device. If `fill` fails, so does the checkpoint.
    pub fn checkpoint_with(
        &mut self,
        layout: &[(&str, usize)],
        fill: impl FnOnce(&mut Room) -> Result<()>,
    ) -> Result<()> {
        let index = snapshot::index(layout)?;
        let Some(session) = &mut self.session else { return Ok(()) };
        flush_output();
        session.announce_main_loop()?;
        let intake = session.wait_for(|session| match session.briefing.intake {
            Intake::Open(id) if Some(id.seq) > session.contributed => Some(Some(id)),
            Intake::Open(_) | Intake::Closed => None,
            Intake::Over => Some(None),
        });
        let Some(id) = intake? else { return Ok(()) };
        let began = Instant::now();
        let size = index.len() + layout.iter().map(|(_, length)| length).sum::<usize>();
        session.contributed = Some(id.seq);
        match session.buffers.take(size) {
            Ok(mut memory) => {
                let mut room = memory.room(size);
                let filled = room.append(&index).and_then(|()| fill(&mut room));
                if let Err(error) = filled.and_then(|()| room.close()) {
                    session.send(&FromRank::NoSnapshot { id, reason: error.to_string() }, None)?;
                    return Err(error);
                }
                let (buffer, pause) = (session.buffers.next_id(), began.elapsed());
                let message = FromRank::Snapshot { id, buffer, size: size as u64, pause };
                session.send(&message, Some(memory.file.as_fd()))?;
                session.buffers.lend(memory, size);
            }
            // That fails the checkpoint, not the program.
            Err(error) => {
                let reason = format!("cannot get {size} bytes of memory: {error}");
                session.send(&FromRank::NoSnapshot { id, reason }, None)?;
            }
        }
        session.wait_for(|session| {
            session.briefing.halt.is_none_or(|halt| id.seq < halt).then_some(())
        })
    }

    /// This rank's part of the checkpoint from which the epoch begins, or `None` if it begins from zero.
    /// Call it at the start, and after [`Error::NewEpoch`].
    pub fn restore(&mut self) -> Result<Option<Snapshot<'_>>> {
        let Some(session) = &mut self.session else { return Ok(None) };
        let (file, size) = loop {
            session.enter_newest_epoch()?;
            if session.contributed.is_some() {
                return Err(Error::Refused(
                    "restore must come before the epoch's first checkpoint".into(),
                ));
            }
            let id = match session.briefing.origin {
                Origin::Undecided => {
                    session.receive()?;
                    continue;
                }
                Origin::Beginning => return Ok(None),
                Origin::Checkpoint(id) => id,
            };
            match session.fetch_snapshot(id)? {
                _ if session.briefing.epoch != session.epoch => {}
                Some(found) => break found,
                None => {
                    return Err(Error::Refused(format!(
                        "checkpoint {} is no longer in memory",
                        id.seq
                    )));
                }
            }
        };
        Snapshot::open(self, file, size as usize).map(Some)
    }

    /// Has the whole job started again from this checkpoint, or else from the newest. It uses no
    /// restart. Once it returns, this process is about to get SIGTERM.
    pub fn request_restart(&mut self, from: Option<u32>) -> Result<()> {
        let alone = || Error::Refused("the program does not run under the launcher".into());
        flush_output();
        let restart = Question::Restart { from: from.map(Seq) };
        self.session.as_mut().ok_or_else(alone)?.ask(Request::Ask(restart)).map(drop)
    }
}
