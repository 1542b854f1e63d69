//! A file or directory tree that the program wrote: its listing, its checksum and its copies.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::Hasher;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use stanchion_protocol::{FileSeal, FileShape};
use twox_hash::{XxHash3_64, XxHash3_128};
use walkdir::WalkDir;

const READ_SIZE: usize = 256 << 10;
const SAMPLE_COUNT: u64 = 256;
/// A copy can be cancelled after each chunk of this size.
const COPY_CHUNK_SIZE: u64 = 64 << 20;
/// A tree with more files is brought to disk by one `syncfs`.
const MAX_SINGLE_SYNCS: usize = 64;

/// Differs after a write, and for another file of the same name.
pub fn compute_stamp(metadata: &Metadata) -> impl PartialEq + use<> {
    (metadata.ino(), metadata.len(), metadata.modified().ok())
}

fn get_modified_nanos(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec())
}

/// Opening a named pipe that has replaced a file would wait for its writer.
fn open_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn check_cancelled(is_cancelled: &AtomicBool) -> io::Result<()> {
    match is_cancelled.load(Ordering::Relaxed) {
        true => Err(io::ErrorKind::Interrupted.into()),
        false => Ok(()),
    }
}

pub fn remove_tree(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

struct Entry {
    /// Relative to the root, so it is empty for the root itself.
    path: PathBuf,
    metadata: Metadata,
}

/// The entries under a root at one time. A root that is a symbolic link is followed.
pub struct FileTree {
    root: PathBuf,
    /// Sorted, with each directory before its contents.
    entries: Vec<Entry>,
}

/// Finds the longest run of zero bytes, in whole 64-bit words.
#[derive(Default)]
struct ZeroRun {
    current: u64,
    longest: u64,
}

impl ZeroRun {
    fn update(&mut self, bytes: &[u8]) {
        for word in bytes.as_chunks::<8>().0 {
            self.current = if *word == [0; 8] { self.current + 8 } else { 0 };
            self.longest = self.longest.max(self.current);
        }
    }
}

impl FileTree {
    pub fn scan(root: &Path) -> io::Result<Self> {
        let mut entries = vec![Entry { path: PathBuf::new(), metadata: root.metadata()? }];
        for entry in WalkDir::new(root).min_depth(1).sort_by_file_name() {
            let entry = entry?;
            let path = entry.path().strip_prefix(root).map_err(io::Error::other)?.to_owned();
            entries.push(Entry { path, metadata: entry.path().symlink_metadata()? });
        }
        Ok(Self { root: root.to_owned(), entries })
    }

    fn locate(root: &Path, entry: &Entry) -> PathBuf {
        if entry.path.as_os_str().is_empty() { root.to_owned() } else { root.join(&entry.path) }
    }

    fn iter_files(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.metadata.is_file())
    }

    fn is_directory(&self) -> bool {
        self.entries[0].metadata.is_dir()
    }

    pub fn count_bytes(&self) -> u64 {
        self.iter_files().map(|entry| entry.metadata.len()).sum()
    }

    /// Returns the newest modification time of a file, or else of the root, in nanoseconds since 1970.
    pub fn find_newest_write(&self) -> i64 {
        let newest = self.iter_files().map(|entry| get_modified_nanos(&entry.metadata)).max();
        newest.unwrap_or_else(|| get_modified_nanos(&self.entries[0].metadata))
    }

    /// Fails with [`io::ErrorKind::Interrupted`] if any file has changed since the scan.
    pub fn check_unchanged(&self) -> io::Result<()> {
        let list_stamps = |tree: &Self| {
            let get_stamp = |entry: &Entry| (entry.path.clone(), compute_stamp(&entry.metadata));
            tree.iter_files().map(get_stamp).collect::<Vec<_>>()
        };
        let is_unchanged = list_stamps(self) == list_stamps(&Self::scan(&self.root)?);
        is_unchanged.then_some(()).ok_or(io::ErrorKind::Interrupted.into())
    }

    /// Reads every file. The checksum of a single file is that of its bytes. That of a directory
    /// also covers the path and size of each file, and the target of each symbolic link.
    pub fn compute_seal(&self, is_cancelled: &AtomicBool) -> io::Result<(FileSeal, FileShape)> {
        let (mut hasher, mut layout) = (XxHash3_128::new(), XxHash3_64::new());
        let mut shape = FileShape { is_directory: self.is_directory(), ..FileShape::default() };
        let (mut buffer, mut bytes) = (vec![0; READ_SIZE], 0);
        for entry in self.entries.iter().filter(|entry| !entry.metadata.is_dir()) {
            let (path, name) = (Self::locate(&self.root, entry), entry.path.as_os_str().as_bytes());
            let size = entry.metadata.len().to_le_bytes();
            if shape.is_directory {
                [name, b"\0", &size].iter().for_each(|part| hasher.write(part));
            }
            name.split(u8::is_ascii_digit).chain([&size[..]]).for_each(|part| layout.write(part));
            if entry.metadata.is_symlink() {
                hasher.write(path.read_link()?.as_os_str().as_bytes());
            } else if entry.metadata.is_file() {
                let (mut file, mut zero_run) = (open_file(&path)?, ZeroRun::default());
                while let length @ 1.. = file.read(&mut buffer)? {
                    check_cancelled(is_cancelled)?;
                    hasher.write(&buffer[..length]);
                    zero_run.update(&buffer[..length]);
                    bytes += length as u64;
                }
                shape.file_count += 1;
                shape.zero_run += zero_run.longest;
            }
        }
        shape.layout_hash = layout.finish();
        let checksum = hasher.finish_128();
        Ok((FileSeal { bytes, checksum: [(checksum >> 64) as u64, checksum as u64] }, shape))
    }

    /// Returns [`SAMPLE_COUNT`] bytes of a single file, or all of a smaller one.
    pub fn read_samples(&self) -> io::Result<Vec<u8>> {
        let size = self.count_bytes();
        if self.is_directory() || size == 0 {
            return Ok(Vec::new());
        }
        // A fixed stride could hit the same byte of every number.
        let (file, mut random) = (open_file(&self.root)?, fastrand::Rng::with_seed(size));
        let sample_count = size.min(SAMPLE_COUNT);
        let read_sample = |index: u64| {
            let (offset, mut byte) =
                (random.u64(size * index / sample_count..size * (index + 1) / sample_count), [0]);
            file.read_at(&mut byte, offset).map(|_| byte[0])
        };
        (0..sample_count).map(read_sample).collect()
    }

    /// Brings every file to disk.
    pub fn sync(&self) -> io::Result<()> {
        if self.iter_files().count() > MAX_SINGLE_SYNCS {
            return Ok(rustix::fs::syncfs(open_file(&self.root)?)?);
        }
        self.iter_files()
            .try_for_each(|entry| open_file(&Self::locate(&self.root, entry))?.sync_data())
    }

    /// Copies the tree to `destination`, which must not exist, and returns the copy. Files become
    /// hard links if `may_link` and the file system allows it.
    pub fn copy_to(
        &self,
        destination: &Path,
        may_link: bool,
        is_cancelled: &AtomicBool,
    ) -> io::Result<Self> {
        let source_root = self.root.canonicalize()?;
        let mut entries = Vec::new();
        for entry in &self.entries {
            check_cancelled(is_cancelled)?;
            let (source, target) =
                (Self::locate(&source_root, entry), Self::locate(destination, entry));
            if entry.metadata.is_dir() {
                fs::create_dir(&target)?;
            } else if entry.metadata.is_symlink() {
                symlink(source.read_link()?, &target)?;
            } else if !entry.metadata.is_file() {
                continue;
            } else if may_link && fs::hard_link(&source, &target).is_ok() {
                // The stamp from the scan shows a write that comes through the other name.
                entries.push(Entry { path: entry.path.clone(), metadata: entry.metadata.clone() });
                continue;
            } else {
                copy_file(&source, &target, &entry.metadata, is_cancelled)?;
            }
            entries.push(Entry { path: entry.path.clone(), metadata: target.symlink_metadata()? });
        }
        Ok(Self { root: destination.to_owned(), entries })
    }

    pub fn read_link_target(&self) -> Option<OsString> {
        self.root.read_link().ok().map(Into::into)
    }
}

/// `io::copy` uses `copy_file_range`, which makes a reflink or a server-side copy where it can.
fn copy_file(
    source: &Path,
    target: &Path,
    metadata: &Metadata,
    is_cancelled: &AtomicBool,
) -> io::Result<()> {
    let source = open_file(source)?;
    let mut target = OpenOptions::new().write(true).create_new(true).mode(0o600).open(target)?;
    // The program needs room for its next save.
    let space = rustix::fs::fstatvfs(&target)?;
    if space.f_bavail.saturating_mul(space.f_frsize) < metadata.len().saturating_mul(2) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    while io::copy(&mut (&source).take(COPY_CHUNK_SIZE), &mut target)? > 0 {
        check_cancelled(is_cancelled)?;
    }
    target.set_permissions(metadata.permissions())?;
    target.set_modified(metadata.modified()?)
}
