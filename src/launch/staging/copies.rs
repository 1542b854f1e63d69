//! A host's side of `--stage`: the copies, which of them serve, and their removal.
//!
//! The daemon locks the directory and lists its copies there, so that `clean` can do its part after
//! a power cut.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use stanchion_protocol::{Plan, codec};

use super::{Manifest, Origin, WORK, is_path};
use crate::os::job_dir::{HOST_LINK, is_of_other_host, record_host};

/// As the login's script names them.
const PREFIX: &str = "stanchion-staged.";
const BINARY: &str = "stanchion";
const LIST: &str = "copies";
/// A binary without a list may still be arriving, until it has not changed for this long.
const ARRIVAL: Duration = Duration::from_secs(600);

/// The copies on one host.
pub struct Copies {
    root: PathBuf,
    /// In the order of their making, and for a file with the time of its last change.
    made: Vec<(PathBuf, Option<SystemTime>)>,
    _lock: File,
}

/// For each program of the manifest: the name and the working directory that serve on this host.
#[derive(Clone, Default)]
pub struct Relocation(Vec<(Origin, OsString, OsString)>);

impl Copies {
    /// In the directory that the login made for this binary.
    pub fn beside_binary() -> Result<Self> {
        let root = std::env::current_exe()?.with_file_name("");
        let lock = File::open(&root).with_context(|| format!("cannot open {root:?}"))?;
        // A file system without locks gives `clean` none either.
        _ = lock.lock();
        record_host(&root);
        Ok(Self { root, made: Vec::new(), _lock: lock })
    }

    /// This user's in `$TMPDIR` whose daemon is dead. The binary counts among them.
    pub fn abandoned() -> impl Iterator<Item = Self> {
        let entries = std::env::temp_dir().canonicalize().and_then(fs::read_dir);
        entries.into_iter().flatten().filter_map(|entry| Self::if_abandoned(&entry.ok()?))
    }

    fn if_abandoned(entry: &fs::DirEntry) -> Option<Self> {
        let is_private = |meta: fs::Metadata| {
            meta.is_dir()
                && meta.uid() == rustix::process::geteuid().as_raw()
                && meta.mode() & 0o022 == 0
        };
        if !entry.file_name().to_str()?.starts_with(PREFIX) || !is_private(entry.metadata().ok()?) {
            return None;
        }
        let root = Some(entry.path()).filter(|root| !is_of_other_host(root))?;
        let lock = File::open(&root).ok().filter(|lock| lock.try_lock().is_ok())?;
        let arrived = root.join(BINARY).metadata().and_then(|meta| meta.modified()).ok()?;
        let listed: Vec<(OsString, _)> = match fs::read(root.join(LIST)) {
            Ok(list) => codec::decode(&list).unwrap_or_default(),
            Err(_) if arrived.elapsed().is_ok_and(|age| age > ARRIVAL) => Vec::new(),
            Err(_) => return None,
        };
        let mut made = vec![(root.clone(), None), (root.join(BINARY), Some(arrived))];
        made.extend(listed.into_iter().map(|(name, changed)| (root.join(name), changed)));
        Some(Self { root, made, _lock: lock })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn unpack(&mut self, manifest: &Manifest, archive: impl Read) -> Result<Relocation> {
        self.extract(archive).with_context(|| format!("cannot stage files in {:?}", self.root))?;
        let work = self.root.join(WORK);
        let relocate = |(index, origin): (usize, &Origin)| {
            let wdir = Path::new(&origin.wdir);
            let is_there = |(copy, changed): &(PathBuf, Option<_>)| match copy.strip_prefix(&work) {
                Ok(name) if changed.is_some() => is_same(copy, &wdir.join(name)),
                Ok(name) => wdir.join(name).is_dir(),
                Err(_) => true,
            };
            let stays = self.made.iter().all(is_there);
            let copy = self.root.join(origin.copy(index));
            let name = match &origin.file {
                None => origin.name.clone(),
                // An interpreter from PATH needs the libraries of its own host.
                Some(_) if !is_path(&origin.name) && is_installed(origin) => origin.name.clone(),
                Some(file) if stays && is_same(&copy, file.as_ref()) => origin.name.clone(),
                Some(_) => copy.into(),
            };
            (origin.clone(), name, if stays { wdir } else { &work }.into())
        };
        Ok(Relocation(manifest.0.iter().enumerate().map(relocate).collect()))
    }

    fn extract(&mut self, archive: impl Read) -> io::Result<()> {
        self.make_folders(WORK.as_ref())?;
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry?;
            let name = entry.path()?.into_owned();
            // Without its mode, which could forbid removing the files in it.
            if entry.header().entry_type().is_dir() {
                self.make_folders(&name)?;
                continue;
            }
            self.make_folders(name.parent().unwrap_or(&name))?;
            let path = self.root.join(name);
            entry.unpack_in(&self.root).inspect_err(|_| _ = fs::remove_file(&path))?;
            let changed = path.metadata()?.modified()?;
            self.made.push((path, Some(changed)));
        }
        let names = self.made.iter().filter_map(|(path, changed)| {
            Some((path.strip_prefix(&self.root).ok()?.as_os_str(), changed))
        });
        fs::write(self.root.join(LIST), codec::encode(&names.collect::<Vec<_>>()))
    }

    fn make_folders(&mut self, name: &Path) -> io::Result<()> {
        let mut folder = self.root.clone();
        for part in name.components().filter(|part| matches!(part, Component::Normal(_))) {
            folder.push(part);
            if !folder.is_dir() {
                fs::create_dir(&folder)?;
                self.made.push((folder.clone(), None));
            }
        }
        Ok(())
    }

    /// Removes the copies, but nothing that ranks wrote. Returns where that is, if there is any.
    pub fn remove(self) -> Option<PathBuf> {
        _ = fs::remove_file(self.root.join(LIST));
        _ = fs::remove_file(self.root.join(HOST_LINK));
        for (path, changed) in self.made.iter().rev() {
            if changed.is_none() {
                _ = fs::remove_dir(path);
            } else if path.metadata().and_then(|meta| meta.modified()).ok() == *changed {
                _ = fs::remove_file(path);
            }
        }
        Some(self.root.join(WORK)).filter(|work| work.exists())
    }
}

/// Whether this host has the program where `PATH` led on the head's.
fn is_installed(origin: &Origin) -> bool {
    let file = origin.file.as_ref().map(Path::new);
    file.is_some_and(|file| file.is_file() && !file.starts_with(&origin.wdir))
}

fn is_same(copy: &Path, own: &Path) -> bool {
    let compare = || {
        let size = copy.metadata()?.len();
        if own.metadata()?.len() != size {
            return Ok(false);
        }
        let (copy, own) = (File::open(copy)?, File::open(own)?);
        let piece = |file: &File| {
            let mut bytes = Vec::with_capacity(size.min(1 << 20) as usize);
            file.take(1 << 20).read_to_end(&mut bytes).map(|_| bytes)
        };
        for _ in 0..size.div_ceil(1 << 20) {
            if piece(&copy)? != piece(&own)? {
                return Ok(false);
            }
        }
        io::Result::Ok(true)
    };
    compare().unwrap_or(false)
}

impl Relocation {
    pub fn apply(&self, mut plan: Arc<Plan>) -> Arc<Plan> {
        if self.0.is_empty() {
            return plan;
        }
        for program in Arc::make_mut(&mut plan).worlds.iter_mut().flat_map(|w| &mut w.programs) {
            let is_it = |(origin, ..): &&(Origin, _, _)| {
                origin.name == program.argv[0] && origin.wdir == program.wdir
            };
            if let Some((_, name, wdir)) = self.0.iter().find(is_it) {
                (program.argv[0], program.wdir) = (name.clone(), wdir.clone());
            }
        }
        plan
    }
}
