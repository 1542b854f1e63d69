//! The checkpoint directory. A checkpoint is written as `checkpoint-000026.partial`, and loses that
//! ending only once all of it is on disk. Only files that Stanchion provably wrote are ever removed.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use stanchion_protocol::{CheckpointId, Found, JobId, JobSpec, Rank, RankSet, Seq};

use super::manifest::{Manifest, TooNew};
use super::ownership::{Contents, has_signature};
use super::snapshot::Snapshot;
use super::{restart_files, snapshot_file};
use crate::events::json_line;
use crate::os::image::describe;

pub(super) const MANIFEST: &str = "manifest";
/// Locked by the job that uses the directory, whose id it holds.
const LOCK: &str = "stanchion.lock";
/// A JSON list of the checkpoints that a rollback has discarded.
const UNDONE: &str = "stanchion.undone";

#[derive(Clone)]
pub struct Directory(pub PathBuf);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    pub seq: Seq,
    pub is_partial: bool,
}

impl Folder {
    fn name(self) -> String {
        format!("checkpoint-{:06}{}", self.seq, if self.is_partial { ".partial" } else { "" })
    }

    fn named(name: &str) -> Option<Self> {
        let number = name.strip_prefix("checkpoint-")?.trim_end_matches(".partial");
        let folder =
            Self { seq: Seq(number.parse().ok()?), is_partial: name.ends_with(".partial") };
        (folder.name() == name && folder.seq.0 < u32::MAX / 2).then_some(folder)
    }
}

/// Names the path in the error.
fn at<T>(verb: &str, path: &Path, outcome: io::Result<T>) -> Result<T> {
    outcome.map_err(|error| anyhow!("cannot {verb} {path:?}: {}", describe(error)))
}

/// Only its owner can read it, and it is whole before it has its name.
pub fn write_whole(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let draft = path.with_extension(uuid::Uuid::new_v4().simple().to_string());
    let write = || {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        fill(&file)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    at("write", path, write().inspect_err(|_| _ = fs::remove_file(&draft)))
}

/// Makes the names in a directory durable.
pub fn sync(dir: &Path) -> Result<()> {
    at("sync", dir, File::open(dir).and_then(|dir| dir.sync_all()))
}

impl Directory {
    /// For a job that has one.
    pub fn of(job: &JobSpec) -> Self {
        Self(job.checkpoints.dir.clone().unwrap_or_default().into())
    }

    fn path(&self, seq: Seq, is_partial: bool) -> PathBuf {
        self.0.join(Folder { seq, is_partial }.name())
    }

    fn snapshot_path(&self, seq: Seq, is_partial: bool, rank: Rank) -> PathBuf {
        self.path(seq, is_partial).join(format!("rank-{rank}"))
    }

    /// The checkpoints, oldest first. A program's own directories of such a name are left out.
    pub fn folders(&self) -> Result<Vec<Folder>> {
        let may_be_checkpoint = |folder: &Folder| match Contents::read(&self.0.join(folder.name()))
        {
            Ok(contents) => {
                contents.may_be_checkpoint() || folder.is_partial && contents.entry_count() == 0
            }
            Err(error) => error.kind() != io::ErrorKind::NotADirectory,
        };
        Ok(self.list_folders_by_name()?.into_iter().filter(may_be_checkpoint).collect())
    }

    fn list_folders_by_name(&self) -> Result<Vec<Folder>> {
        let entries = at(
            "read",
            &self.0,
            fs::read_dir(&self.0).and_then(Iterator::collect::<io::Result<Vec<_>>>),
        )?;
        let mut folders: Vec<_> =
            entries.iter().filter_map(|entry| Folder::named(entry.file_name().to_str()?)).collect();
        folders.sort();
        Ok(folders)
    }

    pub fn manifest(&self, seq: Seq) -> Result<Manifest> {
        let path = self.path(seq, false).join(MANIFEST);
        let manifest =
            Manifest::parse(&String::from_utf8_lossy(&at("read", &path, fs::read(&path))?))?;
        ensure!(
            manifest.checkpoint.seq == seq,
            "its manifest is that of checkpoint {}",
            manifest.checkpoint.seq
        );
        Ok(manifest)
    }

    pub fn bytes(&self, folder: Folder) -> u64 {
        let files = fs::read_dir(self.0.join(folder.name())).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
    }

    /// Makes the directory this job's, for as long as the returned file is open.
    pub fn claim(&self) -> Result<File> {
        at("make", &self.0, DirBuilder::new().recursive(true).mode(0o700).create(&self.0))?;
        let path = self.0.join(LOCK);
        let lock = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
        let lock = at("write", &path, lock)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another job is using {:?}", self.0),
            // Lustre may be mounted without locks. A checkpoint still cannot replace another.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(lock),
        }
    }

    /// Records that `job` has claimed the directory.
    pub fn record_owner(&self, job: JobId) {
        // On a full disk the file stays empty, which excludes nobody.
        _ = fs::write(self.0.join(LOCK), job.to_string());
    }

    /// Fails if a job other than `job` has claimed the directory since.
    fn check_owner(&self, job: JobId) -> Result<()> {
        let owner = fs::read_to_string(self.0.join(LOCK)).unwrap_or_default();
        ensure!(
            owner.is_empty() || owner == job.to_string(),
            "job {owner} has taken {:?} over",
            self.0
        );
        Ok(())
    }

    /// Makes and claims the directory again if it has been deleted, and checks that it is `job`'s.
    pub fn renew_claim(&self, job: JobId) -> Result<()> {
        if !at("read", &self.0, self.0.join(LOCK).try_exists())? {
            // The lock lasts as long as this process.
            std::mem::forget(self.claim()?);
            self.record_owner(job);
        }
        self.check_owner(job)
    }

    pub fn record_undone(&self, ids: &[CheckpointId]) -> Result<()> {
        write_whole(&self.0.join(UNDONE), |mut file| file.write_all(&json_line(&ids)))?;
        sync(&self.0)
    }

    pub fn read_undone(&self) -> Result<Vec<CheckpointId>> {
        let path = self.0.join(UNDONE);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            bytes => serde_json::from_slice(&at("read", &path, bytes)?).with_context(|| {
                format!("{path:?}, which lists the checkpoints that were rolled back, is damaged")
            }),
        }
    }

    /// What `job` can resume from.
    pub fn survey(&self, job: &JobSpec) -> Result<Vec<Found>> {
        let inspect = |Folder { seq, is_partial }| {
            let found = match self.manifest(seq) {
                _ if is_partial => Ok(Found::Partial(seq)),
                Ok(manifest) => manifest.check_fit(job).map(|()| manifest.into_found()),
                Err(error) if error.is::<TooNew>() => Err(error),
                Err(error) => Ok(Found::Damaged { seq, reason: format!("{error:#}") }),
            };
            found.with_context(|| format!("cannot resume from checkpoint {seq} in {:?}", self.0))
        };
        self.folders()?.into_iter().map(inspect).collect()
    }

    pub fn store(&self, snapshot: &Snapshot, id: CheckpointId, rank: Rank) -> Result<()> {
        let folder = self.path(id.seq, true);
        self.check_owner(id.job)?;
        at("make", &folder, DirBuilder::new().recursive(true).mode(0o700).create(&folder))?;
        write_whole(&self.snapshot_path(id.seq, true, rank), |file| {
            snapshot_file::write(snapshot, id, rank, file)
        })
    }

    pub fn load(&self, id: CheckpointId, rank: Rank) -> Result<Snapshot> {
        let path = self.snapshot_path(id.seq, false, rank);
        at("use", &path, snapshot_file::read(&path, id, rank))
    }

    pub fn verify(&self, manifest: &Manifest) -> Result<()> {
        if let Some((base, set)) = &manifest.files {
            let copy_directory =
                manifest.copy_directory.as_ref().map(|path| Path::new(base).join(path));
            return restart_files::verify(base.as_ref(), set, copy_directory.as_deref());
        }
        (0..manifest.ranks()).map(Rank).try_for_each(|rank| {
            let path = self.snapshot_path(manifest.checkpoint.seq, false, rank);
            at("use", &path, snapshot_file::verify(&path, manifest.checkpoint, rank))
        })
    }

    /// Makes a checkpoint durable, once every host has stored its snapshots.
    pub fn publish(&self, manifest: &Manifest) -> Result<()> {
        let seq = manifest.checkpoint.seq;
        // An earlier head of the job may have got this far.
        if self.manifest(seq).is_ok_and(|there| there.checkpoint == manifest.checkpoint) {
            return sync(&self.0);
        }
        let mut paths = (0..manifest.ranks()).map(|rank| self.snapshot_path(seq, true, Rank(rank)));
        if let Some(path) = paths.find(|path| !path.exists()) {
            bail!(
                "{path:?} was written, but is not to be seen here; all hosts must share the directory, \
                 and nothing may delete it"
            );
        }
        self.record(manifest)
    }

    /// Writes the manifest, which is all that is stored of files that the program wrote. It changes
    /// when the program renames them.
    pub fn record(&self, manifest: &Manifest) -> Result<()> {
        let seq = manifest.checkpoint.seq;
        let whole = self.path(seq, false);
        let is_changed = manifest.files.is_some() && whole.exists();
        let existing = whole.join(MANIFEST);
        ensure!(
            !existing.exists() || has_signature(&existing),
            "{existing:?} is another program's file; give --checkpoint-dir a directory of its own"
        );
        let folder = self.path(seq, !is_changed);
        at("make", &folder, DirBuilder::new().recursive(true).mode(0o700).create(&folder))?;
        write_whole(&folder.join(MANIFEST), |mut file| file.write_all(manifest.text().as_bytes()))?;
        sync(&folder)?;
        at("make", &whole, fs::rename(&folder, &whole))?;
        sync(&self.0)
    }

    /// For a drill: cuts these ranks' snapshots short, in this checkpoint or else in the newest.
    pub fn damage(&self, seq: Option<Seq>, ranks: &RankSet) -> Result<()> {
        let newest = self.folders()?.into_iter().rfind(|folder| !folder.is_partial);
        let seq = seq.or(newest.map(|folder| folder.seq)).context("no checkpoint is durable")?;
        ranks.iter().try_for_each(|rank| {
            let path = self.snapshot_path(seq, false, rank);
            let file = OpenOptions::new().write(true).open(&path);
            at("change", &path, file.and_then(|file| file.set_len(file.metadata()?.len() / 2)))
        })
    }

    /// Deletes the checkpoints that `is_spent` picks.
    pub fn sweep(&self, is_spent: impl Fn(Folder) -> bool) {
        let folders = self.list_folders_by_name().unwrap_or_default().into_iter().rev();
        for folder in folders.filter(|folder| is_spent(*folder)) {
            if let Err(error) = self.remove_checkpoint(folder) {
                tracing::warn!(name = folder.name(), %error, "cannot delete a checkpoint");
            }
        }
    }

    /// Removes the files of `folder` that Stanchion wrote, and `folder` itself if it has no others.
    fn remove_checkpoint(&self, folder: Folder) -> io::Result<()> {
        let path = self.0.join(folder.name());
        if !path.symlink_metadata()?.is_dir() {
            return Ok(());
        }
        let contents = Contents::read(&path)?;
        let own_files = contents.list_own_files();
        if own_files.len() < contents.entry_count() || own_files.is_empty() && !folder.is_partial {
            return own_files.into_iter().try_for_each(fs::remove_file);
        }
        // One that is half deleted is then known to be partial.
        let partial = self.path(folder.seq, true);
        fs::rename(&path, &partial)?;
        let mut names = own_files.into_iter().filter_map(|file| file.file_name());
        names.try_for_each(|name| fs::remove_file(partial.join(name)))?;
        fs::remove_dir(&partial)
    }
}
