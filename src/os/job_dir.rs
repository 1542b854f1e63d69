//! A job's private directory in `$TMPDIR`: its control socket, and a list of what else to remove.
//!
//! It is locked for as long as a process of its head or daemon lives, which is how `clean` tells the
//! dead from the living.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::geteuid;
use stanchion_protocol::JobId;

use super::{leftovers, request_file, segments};

const LEFTOVERS: &str = "leftovers";
/// A symbolic link whose target is the name of the host that made the directory.
pub const HOST_LINK: &str = "host";

pub struct JobDir {
    path: PathBuf,
    handle: File,
}

fn prefix() -> String {
    format!("stanchion-{}-", geteuid().as_raw())
}

fn root() -> PathBuf {
    std::path::absolute(std::env::temp_dir()).unwrap_or_else(|_| "/tmp".into())
}

/// Records in `directory` that this host uses it.
pub fn record_host(directory: &Path) {
    _ = std::os::unix::fs::symlink(super::host_name(), directory.join(HOST_LINK));
}

/// Returns true if another host uses `directory`. On NFS that host's lock on it is not visible here.
pub fn is_of_other_host(directory: &Path) -> bool {
    fs::read_link(directory.join(HOST_LINK))
        .is_ok_and(|name| name != Path::new(&super::host_name()))
}

impl JobDir {
    /// `suffix` tells the job's heads and daemons apart, which may share a machine.
    pub fn create(job: JobId, suffix: &str) -> Result<Self> {
        let path = root().join(format!("{}{}{suffix}", prefix(), job.0.simple()));
        let try_once = || {
            DirBuilder::new().mode(0o700).create(&path)?;
            match Self::open(path.clone()).and_then(|dir| dir.handle.lock().map(|()| dir)) {
                // `clean` may remove it before it is locked.
                _ if !path.exists() => Ok(None),
                Ok(dir) => {
                    record_host(&path);
                    Ok(Some(dir))
                }
                Err(error) => fs::remove_dir(&path).and(Err(error)),
            }
        };
        std::iter::repeat_with(try_once)
            .find_map(Result::transpose)
            .expect("it is endless")
            .with_context(|| {
                format!(
                    "cannot make a directory in {}; set TMPDIR to another place",
                    root().display()
                )
            })
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        Ok(Self { handle: OpenOptions::new().read(true).custom_flags(flags).open(&path)?, path })
    }

    /// This user's job directories, living or dead.
    pub fn all() -> impl Iterator<Item = Self> {
        let prefix = prefix();
        let is_named_so = move |name: &OsStr| {
            let id = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.split('-').next());
            id.is_some_and(|id| uuid::Uuid::try_parse(id).is_ok())
        };
        let entries = fs::read_dir(root()).into_iter().flatten().flatten();
        let named = entries.filter(move |entry| is_named_so(&entry.file_name()));
        named.filter_map(|entry| Self::open(entry.path()).ok()).filter(|dir| {
            let is_private =
                |meta: fs::Metadata| meta.uid() == geteuid().as_raw() && meta.mode() & 0o022 == 0;
            dir.handle.metadata().is_ok_and(is_private)
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn belongs_to(&self, job: JobId) -> bool {
        self.path.to_string_lossy().contains(&job.0.simple().to_string())
    }

    /// Short enough for a socket's address, however long `$TMPDIR` is.
    pub fn control_socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control", self.handle.as_raw_fd()).into()
    }

    /// Notes a file or directory that a killed rank would leave behind. It may end in `*`.
    pub fn note_leftover(&self, path: &Path) {
        if let Err(error) = leftovers::note(&self.path.join(LEFTOVERS), path) {
            tracing::warn!(?path, %error, "cannot note a leftover");
        }
    }

    /// Records which files with random names belong to the job. Call this before ranks are killed.
    pub fn record_held_files(&self) {
        leftovers::record_held_files(&self.path.join(LEFTOVERS));
    }

    /// Records the file with a random name that a rank names in `data`, which it sends to its peers.
    pub fn record_published_file(&self, data: &[u8]) {
        leftovers::record_published_file(&self.path.join(LEFTOVERS), data);
    }

    /// Call this only when the ranks that made them are dead.
    pub fn remove_leftovers(&self) {
        let list = self.path.join(LEFTOVERS);
        leftovers::record_held_files(&list);
        segments::remove_abandoned(leftovers::begun(&list));
        leftovers::remove(&list);
    }

    pub fn remove(&self) -> io::Result<()> {
        self.remove_leftovers();
        _ = request_file::withdraw(&self.path, false);
        fs::remove_dir_all(&self.path)
    }

    /// Whether it was dead, and has now been removed.
    pub fn remove_if_dead(&self) -> io::Result<bool> {
        let is_dead =
            self.handle.try_lock().is_ok() && self.path.exists() && !is_of_other_host(&self.path);
        if is_dead { self.remove().map(|()| true) } else { Ok(false) }
    }
}
