//! Checkpoints that a program writes itself: how they are found, asked for and resumed from.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};

use crate::{Rank, Signal};

/// In a pattern, the number of the rank that writes the file.
pub const RANK_MARK: &str = "{rank}";
/// In a command, the file to resume from.
pub const FILE_MARK: &str = "{checkpoint}";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FilePolicy {
    /// Where relative names begin.
    pub base: OsString,
    pub pattern: String,
    /// A command for each program, or none if the original ones run again.
    pub resume_with: Vec<Vec<OsString>>,
    pub request: Option<FileRequest>,
    /// A shell command that exits with status 0 if the program's work is complete.
    pub completion_test: Option<OsString>,
}

impl FilePolicy {
    pub fn is_per_rank(&self) -> bool {
        self.pattern.contains(RANK_MARK)
    }

    /// Whether the resume command names no checkpoint, so that the program may select any.
    pub fn is_self_selecting(&self) -> bool {
        let mut arguments = self.resume_with.iter().flatten();
        arguments.all(|argument| with_file(argument, "".as_ref()) == *argument)
    }
}

/// How the program is asked to write a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileRequest {
    Signal(Signal),
    File(OsString),
    Command(OsString),
}

/// The size and checksum of a file or of a directory tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSeal {
    pub bytes: u64,
    pub checksum: [u64; 2],
}

/// What two complete checkpoints of one program can have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileShape {
    pub is_directory: bool,
    pub file_count: u64,
    /// Of the files' sizes, and of their names without digits.
    pub layout_hash: u64,
    /// The longest run of zero bytes. A preallocated file that is torn has a longer one.
    pub zero_run: u64,
}

/// One checkpoint: a single file or directory, or one for each rank in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileSet {
    /// What the paths have in common.
    pub name: String,
    /// The values of [`FILE_MARK`].
    pub paths: Vec<OsString>,
    /// Empty for files that an earlier job has left without any.
    pub seals: Vec<FileSeal>,
    /// One for each path. Empty where `seals` is, and in checkpoint format 1.
    #[serde(default)]
    pub members: Vec<FileMember>,
    #[serde(default)]
    pub position: FilePosition,
}

impl FileSet {
    /// Returns the file or directory that the seal at `index` covers.
    pub fn get_root(&self, index: usize) -> &OsStr {
        self.members.get(index).map_or(&self.paths[index], |member| &member.root)
    }
}

/// What is recorded of one path of a [`FileSet`], besides its seal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileMember {
    /// See [`FileName::root`].
    pub root: OsString,
    /// Set if `root` is a symbolic link.
    pub link_target: Option<OsString>,
    /// The name of the private copy, if there is one.
    pub copy: Option<String>,
    /// The newest modification time, in nanoseconds since 1970.
    pub modified: i64,
    pub shape: FileShape,
    /// Bytes of a single file at offsets that depend only on its size. Empty once it is committed.
    pub samples: Vec<u8>,
}

/// The position of a checkpoint in the program's progress.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FilePosition {
    /// The numbers in its name.
    pub numbers: Vec<f64>,
    /// The same for the name under which it was created, which a rename does not change.
    pub initial_numbers: Vec<f64>,
    /// The program's names do not rise with its progress, so the order of creation decides.
    pub is_by_creation: bool,
}

/// A file or directory that the pattern matches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileName {
    pub path: OsString,
    /// All that belongs to the checkpoint: `path`, or its directory if `path` only marks that.
    pub root: OsString,
    /// See [`FileSet::name`].
    pub set: String,
    pub rank: Option<Rank>,
    /// The numbers in the part that the wildcards match.
    pub numbers: Vec<f64>,
}

/// What a host has seen the program do to one [`FileName`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileActivity {
    /// A new version has begun. One that `is_published` was renamed or linked into place.
    Created {
        is_published: bool,
    },
    /// The new version was renamed into place, so it had content before any write that follows.
    MovedIn,
    /// The new version has replaced every file that the previous version wrote.
    Overwritten,
    Modified,
    /// It was open for writing, but no write was seen.
    Reopened,
    /// Every file that was written is closed again.
    Closed(WriteCounts),
    /// It had this other name that matches.
    Renamed(Box<FileName>),
    /// It is removed, or files of it are being removed.
    Deleted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteCounts {
    /// How often this version was written and closed; for a directory, how many files it wrote.
    pub version: u32,
    /// How often any version of this name was written and closed in this epoch.
    pub total: u32,
}

/// Asks a host whether a checkpoint has a writer there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InspectRequest {
    pub request_id: u64,
    pub name: FileName,
    /// If no writer is found, this host also seals it, provided that its [`WriteCounts::total`]
    /// still has this value.
    pub seals_at: Option<u32>,
    pub copy: Option<CopyRequest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyRequest {
    pub name: String,
    /// Hard links suffice for files that the program deletes or replaces, but never overwrites.
    pub may_link: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum InspectResult {
    /// No process of this host has it open for writing.
    NoWriter {
        /// No rank of this host had ended or was exiting.
        are_ranks_alive: bool,
        sealed: Option<Box<(FileSeal, FileMember)>>,
    },
    HasWriter,
    /// It changed while it was read, or it is missing.
    Changed,
    Failed(String),
}

/// From a daemon, about one epoch, in the order in which things happened on its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileReport {
    /// With a name for its kernel: daemons that share one see each other's writers.
    Watching(String),
    CannotWatch(String),
    Activity(Box<FileName>, FileActivity),
    /// A process outside the job is writing the set of this name, so its activity is not reported.
    Foreign(String),
    /// The kernel dropped events.
    Overflowed,
    /// The host's ranks get a signal now. `is_caught` if any of their processes has a handler.
    Signalled {
        is_stop: bool,
        is_caught: bool,
    },
    /// To the [`InspectRequest`] with this `request_id`, about this rank's files.
    Inspected {
        request_id: u64,
        rank: Option<Rank>,
        result: InspectResult,
    },
    /// To a [`FileCommand::Flush`]. `is_clean` if every rank of the host exited by itself.
    Flushed {
        is_clean: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileCommand {
    Inspect(Box<InspectRequest>),
    /// All ranks have ended. Report all remaining activity.
    Flush,
}

/// `word` with `file` in the place of each [`FILE_MARK`].
pub fn with_file(word: &OsStr, file: &OsStr) -> OsString {
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some((first, others)) = rest.split_first() {
        let after = rest.strip_prefix(FILE_MARK.as_bytes());
        filled.extend(after.map_or(std::slice::from_ref(first), |_| file.as_bytes()));
        rest = after.unwrap_or(others);
    }
    OsString::from_vec(filled)
}
