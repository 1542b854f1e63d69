//! The list of files that killed ranks would leave behind. It is on disk, so that whoever outlives the
//! ranks can act on it: the worker, its guardian or `stanchion clean`.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::exec::F_SETSIG;
use super::{processes, segments};

/// Precedes the path of a file with a random name that a process of the job has used.
const HELD_PREFIX: &[u8] = b"+";
/// How long a rank on a busy host may take from a write to a new segment until it has unlinked it.
const CREATION_TIME: Duration = Duration::from_secs(1);

thread_local! {
    /// The files whose holders have been searched for. A creator holds its file from the start, so
    /// a second search would find nothing new.
    static SEARCHED_PATHS: RefCell<HashSet<PathBuf>> = RefCell::default();
}

/// A `*` at the end of `path` stands for a random part of the name. Other programs choose such
/// names too, so a matching file is removed only after [`record_held_files`] has recorded it.
pub fn note(list: &Path, path: &Path) -> io::Result<()> {
    append_entry(list, path.as_os_str().as_bytes())
}

fn append_entry(list: &Path, entry: &[u8]) -> io::Result<()> {
    OpenOptions::new().create(true).append(true).open(list)?.write_all(&[entry, b"\0"].concat())
}

/// An entry without its terminator was cut short, and may name something else.
fn split_entries(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == 0).filter_map(|entry| entry.strip_suffix(b"\0"))
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// When the first entry was made, which is before MPI makes anything.
pub fn begun(list: &Path) -> Option<SystemTime> {
    birth(&list.metadata().ok()?).ok()
}

/// Returns the files that match a pattern of `list`, are newer than `list`, and have no owner yet.
fn find_candidates(list: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read(list) else { return vec![] };
    let Some(since) = begun(list) else { return vec![] };
    let patterns = split_entries(&entries).filter_map(|entry| entry.strip_suffix(b"*"));
    let paths = patterns.flat_map(|pattern| find_new_files(as_path(pattern), since));
    paths.filter(|path| !SEARCHED_PATHS.with_borrow(|searched| searched.contains(path))).collect()
}

fn record_own_file(list: &Path, path: PathBuf) {
    _ = append_entry(list, &[HELD_PREFIX, path.as_os_str().as_bytes()].concat());
    SEARCHED_PATHS.with_borrow_mut(|searched| searched.insert(path));
}

/// Records the file whose name a rank publishes in `data`, as MPICH does in text or hexadecimal.
pub fn record_published_file(list: &Path, data: &[u8]) {
    let is_published = |name: &[u8]| {
        let hex: String = name.iter().map(|byte| format!("{byte:02X}")).collect();
        [name, hex.as_bytes()].iter().any(|needle| memchr::memmem::find(data, needle).is_some())
    };
    if is_published(b"mpich_shar_tmp") {
        let has_published_name =
            |path: &PathBuf| path.file_name().is_some_and(|name| is_published(name.as_bytes()));
        let paths = find_candidates(list).into_iter().filter(has_published_name);
        paths.for_each(|path| record_own_file(list, path));
    }
}

/// Records the files with random names that a descendant of this process has open or mapped, and
/// those that a killed child was in the middle of creating.
pub fn record_held_files(list: &Path) {
    let mut paths = find_candidates(list);
    if paths.is_empty() {
        return;
    }
    let mut is_any_exiting = false;
    for pid in processes::descendants(std::process::id(), |_| false) {
        let held_paths = list_held_paths(pid);
        paths
            .extract_if(.., |path| held_paths.contains(path))
            .for_each(|path| record_own_file(list, path));
        is_any_exiting |= processes::is_dying(pid);
    }
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    is_any_exiting |= matches!(waitid(WaitId::All, options), Ok(Some(_)));
    for path in paths {
        if is_unfinished_segment(&path).unwrap_or(false) {
            record_own_file(list, path);
        } else if !is_any_exiting {
            SEARCHED_PATHS.with_borrow_mut(|searched| searched.insert(path));
        }
    }
}

/// Nothing records who held a file once that process is dead. MPI fills a new segment with zeros and
/// keeps it open, so a killed child has left `path` if it was last written just before that child
/// was killed, nobody holds it, and it has no data.
fn is_unfinished_segment(path: &Path) -> io::Result<bool> {
    let modified = path.metadata()?.modified()?;
    if !segments::was_child_killed_during(modified..modified + CREATION_TIME) || !is_unused(path) {
        return Ok(false);
    }
    let (mut file, mut chunk) = (File::open(path)?, vec![0; 64 << 10]);
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(true),
            count if chunk[..count].iter().any(|byte| *byte != 0) => return Ok(false),
            _ => {}
        }
    }
}

fn has_name_prefix(path: &Path, prefix: &OsStr) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// Returns the canonical paths of this user's files that start with `prefix` and were created at or
/// after `since`.
fn find_new_files(prefix: &Path, since: SystemTime) -> Vec<PathBuf> {
    let Some((directory, name)) = prefix.parent().zip(prefix.file_name()) else { return vec![] };
    let is_new = |meta: fs::Metadata| {
        meta.is_file()
            && meta.uid() == rustix::process::geteuid().as_raw()
            && birth(&meta).is_ok_and(|time| time >= since)
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| has_name_prefix(&entry.path(), name) && entry.metadata().is_ok_and(is_new))
        .filter_map(|entry| entry.path().canonicalize().ok())
        .collect()
}

/// Returns the files that process `pid` has open or mapped. Descriptors are read first, because MPI
/// maps a file before it closes it.
fn list_held_paths(pid: u32) -> HashSet<PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut paths: HashSet<_> = descriptors.flat_map(|fd| fs::read_link(fd.path())).collect();
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let lines = maps.split(|byte| *byte == b'\n');
    paths.extend(
        lines.filter_map(|line| Some(as_path(&line[memchr::memchr(b'/', line)?..]).into())),
    );
    paths
}

/// Removes what the list names, and then the list.
pub fn remove(list: &Path) {
    let Ok(entries) = fs::read(list) else { return };
    for entry in split_entries(&entries).filter(|entry| !entry.ends_with(b"*")) {
        match entry.strip_prefix(HELD_PREFIX).map(as_path) {
            Some(path) if is_unused(path) => _ = fs::remove_file(path),
            Some(_) => {}
            None => {
                _ = fs::remove_file(as_path(entry)).or_else(|_| fs::remove_dir_all(as_path(entry)))
            }
        }
    }
    _ = fs::remove_file(list);
    SEARCHED_PATHS.take();
}

fn birth(meta: &fs::Metadata) -> io::Result<SystemTime> {
    meta.created().or_else(|_| meta.modified())
}

/// The kernel grants a write lease only on a file that nobody else has open or mapped.
fn is_unused(path: &Path) -> bool {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let Ok(file) = File::options().read(true).custom_flags(flags).open(path) else { return false };
    // SAFETY: no memory is involved. Should the lease be broken, SIGURG is ignored, unlike SIGIO.
    unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn pattern_removes_only_new_unused_files_that_a_descendant_held() {
        let dir = tempfile::tempdir().unwrap();
        let create_file = |name: &str| {
            fs::write(dir.path().join(name), "").unwrap();
            dir.path().join(name)
        };
        let get_birth = |path: &Path| birth(&path.metadata().unwrap()).unwrap();
        let old = create_file("seg_old");
        let lists = std::iter::repeat_with(|| {
            _ = fs::remove_file(dir.path().join("list"));
            create_file("list")
        });
        let list = { lists }.find(|list| get_birth(list) > get_birth(&old)).unwrap();
        note(&list, &dir.path().join("seg_*")).unwrap();
        let [own, shared, unmatched, foreign] =
            ["seg_own", "seg_shared", "segment", "seg_foreign"].map(create_file);
        let holders = [&old, &own, &shared, &unmatched].map(|path| {
            let file = File::open(path).unwrap();
            Command::new("cat").stdin(Stdio::piped()).stdout(file).spawn().unwrap()
        });
        record_held_files(&list);
        for mut holder in holders {
            holder.wait().unwrap();
        }
        let _reader = File::open(&shared).unwrap();
        remove(&list);
        assert!(!own.exists());
        assert_eq!([old, shared, unmatched, foreign].map(|path| path.exists()), [true; 4]);
    }

    #[test]
    fn published_files_and_empty_segments_of_a_killed_child_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let list = dir.path().join("list");
        note(&list, &dir.path().join("mpich_shar_tmp*")).unwrap();
        let create_file = |suffix: &str, contents: &[u8]| {
            let path = dir.path().join(format!("mpich_shar_tmp{suffix}"));
            fs::write(&path, contents).map(|()| path).unwrap()
        };
        let [text, hex, with_data] = ["T", "H", "D"].map(|suffix| create_file(suffix, b"\0data"));
        record_published_file(&list, b"mpich_shar_tmpT 6D706963685F736861725F746D7048");
        let [unfinished, old] = ["U", "O"].map(|suffix| create_file(suffix, &[0; 100]));
        File::open(&old).unwrap().set_modified(SystemTime::now() - CREATION_TIME * 2).unwrap();
        segments::note_killed(u32::MAX);
        record_held_files(&list);
        remove(&list);
        assert_eq!([text, hex, unfinished].map(|path| path.exists()), [false; 3]);
        assert_eq!([with_data, old].map(|path| path.exists()), [true; 2]);
    }
}
