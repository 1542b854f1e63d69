//! What a job with `--checkpoint-files` keeps in its working directory: a lock on its pattern, and,
//! without `--checkpoint-dir`, the manifests of its newest checkpoints.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use stanchion_protocol::{FilePolicy, Found, JobSpec};

use super::directory::write_whole;
use super::file_tree::FileTree;
use super::manifest::{Manifest, TooNew};
use super::pattern::{PRIVATE_DIRECTORY, Pattern};
use super::restart_files::format_pattern_id;

const SEALS_PREFIX: &str = "seals-";
const LOCK_PREFIX: &str = "lock-";

pub struct FileRecord {
    pattern: Pattern,
    directory: PathBuf,
}

impl FileRecord {
    pub fn new(policy: &FilePolicy) -> Result<Self> {
        let pattern = Pattern::new(policy)?;
        let fixed_directory = pattern.locate_fixed_directory();
        let is_outside = !fixed_directory.starts_with(&policy.base);
        let parent = if is_outside { fixed_directory } else { policy.base.clone().into() };
        Ok(Self { pattern, directory: parent.join(PRIVATE_DIRECTORY) })
    }

    fn locate(&self, prefix: &str) -> PathBuf {
        self.directory.join(format!("{prefix}{}", format_pattern_id(&self.pattern)))
    }

    /// Makes the matching files this job's for as long as the returned file is open. File system
    /// events do not name their process, so two jobs could not tell their checkpoints apart.
    /// Returns `None` if the directory is read-only.
    pub fn claim(&self) -> Result<Option<File>> {
        let own_path = self.locate(LOCK_PREFIX);
        let open_lock = |path: &Path| OpenOptions::new().append(true).create(true).open(path);
        let Ok(lock) = fs::create_dir_all(&self.directory).and_then(|()| open_lock(&own_path))
        else {
            return Ok(None);
        };
        let is_locked = |file: &File| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        let refuse = |other_pattern: &str| {
            bail!(
                "another job is using --checkpoint-files {other_pattern:?} in {:?}; give each job \
                 its own directory, or a pattern that matches only its own files",
                self.directory.parent().unwrap_or(&self.directory)
            )
        };
        if is_locked(&lock) {
            return refuse(self.pattern.as_str());
        }
        // The time of this write is the job's start on the file server's clock.
        _ = lock.set_len(0).and_then(|()| (&lock).write_all(self.pattern.as_str().as_bytes()));
        for entry in fs::read_dir(&self.directory)?.flatten() {
            let is_other_lock = entry.file_name().to_string_lossy().starts_with(LOCK_PREFIX)
                && entry.path() != own_path;
            if is_other_lock
                && let Ok(other_pattern) = fs::read_to_string(entry.path())
                && self.pattern.may_overlap(&other_pattern)
                && open_lock(&entry.path()).is_ok_and(|file| is_locked(&file))
            {
                return refuse(&other_pattern);
            }
        }
        Ok(Some(lock))
    }

    /// Returns the time of the last claim, in nanoseconds since 1970.
    pub fn read_start_time(&self) -> Option<i64> {
        FileTree::scan(&self.locate(LOCK_PREFIX)).ok().map(|tree| tree.find_newest_write())
    }

    /// Returns the time of the last [`Self::write`], in nanoseconds since 1970.
    pub fn read_write_time(&self) -> Option<i64> {
        FileTree::scan(&self.locate(SEALS_PREFIX)).ok().map(|tree| tree.find_newest_write())
    }

    /// Replaces the record with `manifests`, oldest first.
    pub fn write(&self, manifests: impl Iterator<Item = Manifest>) -> Result<()> {
        let text: String = manifests.map(|manifest| manifest.text()).collect();
        _ = fs::create_dir_all(&self.directory);
        write_whole(&self.locate(SEALS_PREFIX), |mut file| file.write_all(text.as_bytes()))
    }

    /// Returns the recorded manifests that are intact, oldest first.
    pub fn read(&self) -> Result<Vec<Manifest>> {
        let text = fs::read_to_string(self.locate(SEALS_PREFIX)).unwrap_or_default();
        let lines: Vec<_> = text.lines().collect();
        let manifests = lines.chunks(2).map(|pair| Manifest::parse(&pair.join("\n")));
        let is_damaged =
            |manifest: &Result<_>| manifest.as_ref().is_err_and(|error| !error.is::<TooNew>());
        manifests.filter(|manifest| !is_damaged(manifest)).collect()
    }

    /// Returns what `job` can resume from among `manifests`.
    pub fn survey(&self, manifests: Vec<Manifest>, job: &JobSpec) -> Result<Vec<Found>> {
        let check_manifest = |manifest: Manifest| {
            let seq = manifest.checkpoint.seq;
            manifest.check_fit(job).with_context(|| {
                format!("cannot resume from checkpoint {seq} in {:?}", self.directory)
            })?;
            Ok(manifest.into_found())
        };
        manifests.into_iter().map(check_manifest).collect()
    }
}
