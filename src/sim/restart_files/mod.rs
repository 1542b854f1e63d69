//! Restart files on the shared file system: the program that writes them, each daemon's watch on
//! them, and the head's errands.
//!
//! A host sees only its own writes, as on NFS, unless all daemons are local.

mod errands;
mod watcher;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::Arc;

use stanchion_actors::head::{Errand, Lookup};
use stanchion_protocol::{
    CheckpointId, Epoch, FileSeal, FileSet, FileShape, HostId, InspectRequest, Term,
};

use self::watcher::Watcher;
pub use self::writer::SaveProgress;
use super::process::Pid;
use super::world::World;

const BYTES_PER_WRITE: u64 = 4096;

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Content {
    /// The steps that the program had done.
    pub step: u32,
    pub write_count: u32,
    pub expected_write_count: u32,
}

impl Content {
    pub fn is_complete(self) -> bool {
        self.write_count == self.expected_write_count
    }

    fn compute_seal(self) -> (FileSeal, FileShape) {
        let bytes = u64::from(self.write_count) * BYTES_PER_WRITE;
        let shape = FileShape { file_count: 1, layout_hash: bytes, ..FileShape::default() };
        (FileSeal { bytes, checksum: [self.step.into(), bytes] }, shape)
    }
}

struct File {
    name: stanchion_protocol::FileName,
    content: Content,
    /// The epoch of the save that it holds, unless an earlier job wrote it.
    epoch: Option<Epoch>,
    writers: BTreeSet<Pid>,
}

/// The part of the model that outlives a job.
#[derive(Default)]
pub struct SharedFiles {
    files: BTreeMap<OsString, File>,
    copies: BTreeMap<String, Content>,
    /// The last [`Errand::Record`].
    pub recorded_sets: Vec<(CheckpointId, Arc<FileSet>)>,
}

impl SharedFiles {
    /// Without seals, `--resume` judges files by their names, or refuses. That is not modelled.
    pub fn can_be_resumed(&self) -> bool {
        !self.recorded_sets.is_empty() || self.files.is_empty()
    }
}

#[derive(Default)]
pub struct RestartFiles {
    pub shared: SharedFiles,
    watchers: BTreeMap<HostId, Watcher>,
    /// While the request's file exists, whether the program has seen it.
    request: Option<bool>,
    last_lookup: Lookup,
    /// For each epoch and step, whether the program stops after that save. Its ranks agree on it.
    stops: BTreeMap<(Epoch, u32), bool>,
}

impl RestartFiles {
    pub fn new(mut shared: SharedFiles) -> Self {
        for file in shared.files.values_mut() {
            (file.epoch, file.writers) = (None, BTreeSet::new());
        }
        Self { shared, ..Self::default() }
    }
}

/// Work that takes the file system some time.
pub enum FileTask {
    Seal { host: HostId, epoch: Epoch, request: Box<InspectRequest>, are_ranks_alive: bool },
    Errand(Term, Errand),
}

impl World<'_> {
    pub fn finish_file_task(&mut self, task: FileTask) {
        self.stir();
        match task {
            FileTask::Seal { host, epoch, request, are_ranks_alive } => {
                self.finish_seal((host, epoch), &request, are_ranks_alive);
            }
            FileTask::Errand(term, errand) => self.finish_errand(term, errand),
        }
    }
}
