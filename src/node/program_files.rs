//! Notices that the code of a job has changed on this host since its first epoch.
//!
//! An executable on the command line is *required*: no later epoch runs another version of it. Other
//! files may change for good reasons, as a JIT cache or a system library does, and give a warning.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use stanchion_actors::{Daemon, DaemonInput};
use stanchion_protocol::{EventKind, JobSpec, Plan, Program};
use tokio::time::sleep;
use twox_hash::XxHash3_128;

use super::{Mailbox, environment};
use crate::os::{image, processes, usage};
use crate::store::spawn_blocking;

/// The checksum tells a new version from a file that was only touched. It is taken after the launch.
const CHECKSUM_DELAY: Duration = Duration::from_millis(250);
const MAX_CHECKSUM_BYTES: u64 = 64 << 20;
/// The pauses between the samples of a rank's mappings.
const SAMPLE_DELAYS_MS: [u64; 4] = [20, 1000, 10_000, 60_000];
const MAX_ARGUMENTS: usize = 64;
const SYSTEM_DIRECTORIES: [&str; 5] = ["/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib"];

#[derive(Clone, Default)]
pub struct ProgramFiles(Arc<Mutex<BTreeMap<PathBuf, Record>>>);

#[derive(Clone, Default)]
struct Record {
    /// `None` if the file had been replaced before it was first seen.
    version: Option<Version>,
    checksum: Option<u128>,
    /// The indices of the programs that require it.
    required_by: Vec<usize>,
}

/// The size and the time of the last modification.
type Version = (u64, SystemTime);

/// Opens the file, since only that makes an NFS client check its cached attributes.
fn read_version(path: &Path) -> Option<Version> {
    let path = Some(path).filter(|path| path.is_file())?;
    let metadata = File::open(path).and_then(|file| file.metadata()).ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

/// Returns `None` unless the file has `version` and is small enough.
fn compute_checksum(path: &Path, version: Version) -> Option<u128> {
    let bytes = (version.0 <= MAX_CHECKSUM_BYTES).then(|| fs::read(path))?.ok()?;
    (read_version(path)? == version).then(|| XxHash3_128::oneshot(&bytes))
}

/// Returns `None` for a file that holds no code, and otherwise whether it is a user's executable.
fn classify_file(path: &Path) -> Option<bool> {
    let metadata = path.metadata().ok().filter(fs::Metadata::is_file)?;
    if path.extension().is_some_and(|extension| extension == "py" || extension == "sh") {
        return Some(false);
    }
    let mut magic = [0; 4];
    (metadata.mode() & 0o111 != 0).then(|| File::open(path)?.read_exact(&mut magic))?.ok()?;
    match &magic {
        b"\x7fELF" => Some(!SYSTEM_DIRECTORIES.iter().any(|system| path.starts_with(system))),
        _ => magic.starts_with(b"#!").then_some(false),
    }
}

fn list_command_files(job: &JobSpec, program: &Program) -> impl Iterator<Item = PathBuf> {
    let env = environment::chosen(job, program);
    let arguments = program.argv[1..].iter().take(MAX_ARGUMENTS);
    image::locate(&program.argv[0], &env, &program.wdir)
        .into_iter()
        .chain(arguments.map(|argument| Path::new(&program.wdir).join(argument)))
        .map(|path| path.components().collect())
}

impl Record {
    /// Returns the file's version if its contents are new. A missing file fails the start itself.
    fn find_new_version(&self, path: &Path) -> Option<Version> {
        let version = read_version(path).filter(|version| Some(*version) != self.version)?;
        let is_identical =
            self.checksum.is_some_and(|known| compute_checksum(path, version) == Some(known));
        (!is_identical).then_some(version)
    }
}

impl ProgramFiles {
    /// Records the files that the command lines of `plan` name.
    pub fn record(job: &JobSpec, plan: &Plan) -> Self {
        let files = Self::default();
        for (index, program) in plan.worlds[0].programs.iter().enumerate() {
            for path in list_command_files(job, program) {
                let Some(is_required) = classify_file(&path) else { continue };
                let Some(version) = read_version(&path) else { continue };
                let mut records = files.lock();
                let record = records.entry(path).or_default();
                record.version = Some(version);
                record.required_by.extend(is_required.then_some(index));
            }
        }
        let (shared, records) = (files.clone(), files.lock().clone());
        actix::spawn(async move {
            sleep(CHECKSUM_DELAY).await;
            spawn_blocking(move || {
                for (path, record) in records {
                    let checksum =
                        record.version.and_then(|version| compute_checksum(&path, version));
                    shared.lock().entry(path).and_modify(|record| record.checksum = checksum);
                }
            })
            .await
        });
        files
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Record>> {
        self.0.lock().expect("a panic ends the process")
    }

    fn copy_records(&self, is_required: bool) -> Vec<(PathBuf, Record)> {
        let records = self.lock();
        let selected =
            records.iter().filter(|(_, record)| record.required_by.is_empty() != is_required);
        selected.map(|(path, record)| (path.clone(), record.clone())).collect()
    }

    /// Records the libraries of the rank that `leader` leads, and the programs behind its wrappers.
    pub async fn record_mappings(self, leader: u32, samples_early: bool) {
        for delay in &SAMPLE_DELAYS_MS[usize::from(!samples_early)..] {
            sleep(Duration::from_millis(*delay)).await;
            let files = self.clone();
            spawn_blocking(move || {
                let session = usage::sessions([leader].into_iter()).remove(&leader);
                let pids = session.unwrap_or_default().pids;
                for (path, is_deleted) in pids.into_iter().flat_map(processes::list_mapped_code) {
                    // The lock is not held while a file server is consulted.
                    if files.lock().contains_key(&path) {
                        continue;
                    }
                    let version = read_version(&path).filter(|_| !is_deleted);
                    if version.is_some() || is_deleted {
                        files.lock().insert(path, Record { version, ..Record::default() });
                    }
                }
            })
            .await;
        }
    }

    /// Returns a required file that has changed for each program that has one.
    pub fn find_changed_executables(&self) -> BTreeMap<usize, PathBuf> {
        let mut changed = BTreeMap::new();
        for (path, record) in self.copy_records(true) {
            if record.find_new_version(&path).is_some() {
                changed.extend(record.required_by.iter().map(|index| (*index, path.clone())));
            }
        }
        changed
    }

    /// Checks the other files in the background, so that the restart does not wait for them.
    pub(super) fn warn_of_changes(&self, daemon: Mailbox<Daemon>) {
        let (files, records) = (self.clone(), self.copy_records(false));
        if records.is_empty() {
            return;
        }
        drop(spawn_blocking(move || {
            let mut changed = Vec::new();
            for (path, record) in records {
                if let version @ Some(_) = record.find_new_version(&path) {
                    files.lock().insert(path.clone(), Record { version, ..Record::default() });
                    changed.push(path);
                }
            }
            let subject = match &changed[..] {
                [] => return,
                [path] => format!("{path:?} has"),
                [path, others @ ..] => format!("{path:?} and {} more files have", others.len()),
            };
            let text = format!(
                "{subject} changed since the job started, and restarted ranks run the new code"
            );
            daemon.send(DaemonInput::Warning(EventKind::ProgramChanged, text));
        }));
    }
}
