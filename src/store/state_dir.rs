//! One job's folder in the state directory, which all its hosts share.
//!
//! It relies on two promises of NFS and Lustre: `link` makes a name once, and whoever opens a file
//! sees what was synced before. No decision rests on a name being absent, which a client may cache.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Timespec, Timestamps, UTIME_NOW, futimens};
use serde::{Deserialize, Serialize};
use stanchion_protocol::{HostSet, Term};

use super::directory::write_whole;
use super::journal::{self, Description, Extents, FORMAT, State};
use crate::net::Contact;

/// The first byte of a term's file.
const CURRENT: u8 = b'+';
const OVER: u8 = b'-';
/// Each living head holds a shared lock on this file.
const LOCK: &str = "lock";

#[derive(Clone)]
pub struct StateDir(pub PathBuf);

/// What a head has last made known. It says only what is in the journal, and can be lost.
#[derive(Clone, Serialize, Deserialize)]
pub struct Beat {
    pub count: u64,
    pub time: f64,
    pub contact: Contact,
    pub offer: HostSet,
    pub story: Extents,
    pub has_started: bool,
    pub exit: Option<u8>,
}

/// Where jobs keep their state unless they are told otherwise.
pub fn default_root() -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_STATE_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("stanchion"))
}

impl StateDir {
    pub fn create(root: &Path, description: &Description) -> Result<Self> {
        let dir = Self(std::path::absolute(root)?.join(description.id.to_string()));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir.0);
        made.with_context(|| format!("cannot keep the job's state in {root:?}"))?;
        dir.claim(Term::FIRST).with_context(|| format!("cannot make a hard link in {root:?}"))?;
        write_whole(&dir.0.join("job"), |mut file| file.write_all(&journal::line(description)))?;
        Ok(dir)
    }

    /// This user's.
    pub fn all(root: &Path) -> impl Iterator<Item = Self> + use<> {
        let is_job = |entry: &fs::DirEntry| {
            uuid::Uuid::try_parse_ascii(entry.file_name().as_encoded_bytes()).is_ok()
                && entry
                    .metadata()
                    .is_ok_and(|meta| meta.uid() == rustix::process::geteuid().as_raw())
        };
        fs::read_dir(root)
            .into_iter()
            .flatten()
            .flatten()
            .filter(is_job)
            .map(|entry| Self(entry.path()))
    }

    pub fn path(&self, kind: &str, term: Term) -> PathBuf {
        self.0.join(format!("{kind}-{term}"))
    }

    /// For writing, and made if need be.
    pub fn open(path: &Path) -> io::Result<File> {
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
    }

    fn open_lock(&self) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.0.join(LOCK))
    }

    /// Shows, until the returned file is closed, that a head lives, even while it is suspended.
    pub fn lock_as_head(&self) -> Option<File> {
        self.open_lock().ok().filter(|file| file.try_lock_shared().is_ok())
    }

    pub fn is_locked_by_head(&self) -> bool {
        self.open_lock().is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// Returns the time since `path` was written by the file server's clock, which all hosts share.
    pub fn measure_age(&self, path: &Path) -> io::Result<Duration> {
        let (probe, now) = (self.open_lock()?, Timespec { tv_sec: 0, tv_nsec: UTIME_NOW });
        futimens(&probe, &Timestamps { last_access: now, last_modification: now })?;
        let written = File::open(path)?.metadata()?.modified()?;
        Ok(probe.metadata()?.modified()?.duration_since(written).unwrap_or_default())
    }

    /// Returns true if the files that no head can do without have been deleted.
    pub fn is_deleted(&self, term: Term) -> bool {
        use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
        let is_missing = |path| {
            File::open(path)
                .is_err_and(|error| matches!(error.kind(), NotFound | StaleNetworkFileHandle))
        };
        [self.0.join("job"), self.path("term", term)].into_iter().any(is_missing)
    }

    pub fn description(&self) -> Result<Description> {
        let path = self.0.join("job");
        let record: serde_json::Value =
            journal::last_record(&path)?.with_context(|| format!("{path:?} is damaged"))?;
        let format = record["format"].as_u64().unwrap_or_default();
        ensure!(
            format <= FORMAT.into(),
            "{path:?} has format {format}, which needs a newer stanchion"
        );
        serde_json::from_value(record).with_context(|| format!("{path:?} is damaged"))
    }

    /// Whether this process got the term. Only one ever does.
    pub fn claim(&self, term: Term) -> io::Result<bool> {
        let mut draft = tempfile::Builder::new().prefix("claim-").tempfile_in(&self.0)?;
        writeln!(draft, "{} {}", char::from(CURRENT), crate::os::host_name())?;
        draft.as_file().sync_all()?;
        match fs::hard_link(&draft, self.path("term", term)) {
            // NFS may repeat a request whose answer was lost, and then fail it.
            Err(_) if draft.path().metadata()?.nlink() == 2 => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            linked => linked.map(|()| true),
        }
    }

    /// Tells all earlier heads that they are replaced. Only then may the journal be read.
    pub fn depose_all_before(&self, term: Term) -> io::Result<()> {
        (Term::FIRST.0..term.0).map(Term).try_for_each(|earlier| {
            let file = OpenOptions::new().write(true).open(self.path("term", earlier))?;
            file.write_all_at(&[OVER], 0).and_then(|()| file.sync_data())
        })
    }

    pub fn is_over(&self, term: Term) -> io::Result<bool> {
        Ok(fs::read(self.path("term", term))?.first() != Some(&CURRENT))
    }

    pub fn newest_term(&self, mut known: Term) -> io::Result<Term> {
        while self.is_over(known)? {
            known = known.next();
        }
        Ok(known)
    }

    /// `None` before the first, and for a moment while it is written.
    pub fn beat(&self, term: Term) -> Option<Beat> {
        journal::first_record(&fs::read(self.path("beat", term)).ok()?)
    }

    /// That of the newest head, if it has made any known.
    pub fn newest_beat(&self) -> Option<Beat> {
        self.beat(self.newest_term(Term::FIRST).ok()?)
    }

    /// The last state that any head up to `term` has written.
    pub fn last_state(&self, term: Term) -> Result<Option<State>> {
        let journals = (Term::FIRST.0..=term.0).rev().map(|term| self.path("journal", Term(term)));
        let mut states =
            journals.filter(|path| path.exists()).map(|path| journal::last_record(&path));
        states.find_map(Result::transpose).transpose()
    }
}
