//! Tells whether a file has been truncated since some time, however much was written afterwards.
//!
//! inotify reports a truncation and a write alike. But a truncation discards even the private,
//! modified pages of every mapping of the file, so a marker in such a page shows it.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

use memmap2::{MmapMut, MmapOptions};

/// An access beyond the end of the file is an error through this file, where a pointer would raise SIGBUS.
static OWN_MEMORY: LazyLock<Option<File>> =
    LazyLock::new(|| OpenOptions::new().read(true).write(true).open("/proc/self/mem").ok());

pub struct TruncationDetector {
    size: u64,
    /// A private mapping of the file's middle page, and the marker at its start.
    page: Option<(MmapMut, [u8; 16])>,
}

impl TruncationDetector {
    /// Returns `None` unless `path` is a file with content. `is_in_directory` if the program may
    /// remove the file's directory.
    pub fn new(path: &Path, is_in_directory: bool) -> Option<Self> {
        path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        let size = file.metadata().ok().map(|metadata| metadata.len()).filter(|size| *size > 0)?;
        // NFS keeps a mapped file that is deleted under a hidden name, which makes `rmdir` fail.
        let is_nfs =
            || rustix::fs::fstatfs(&file).is_ok_and(|it| it.f_type == rustix::fs::NFS_SUPER_MAGIC);
        let page = if is_in_directory && is_nfs() { None } else { mark_middle_page(&file, size) };
        Some(Self { size, page })
    }

    /// Whether the file, which is at `path`, has lost at least half of the content that it had.
    pub fn is_truncated(&self, path: &Path) -> bool {
        let (Some((mapping, marker)), Some(memory)) = (&self.page, &*OWN_MEMORY) else {
            return path.metadata().is_ok_and(|metadata| metadata.len() <= self.size / 2);
        };
        let mut actual = [0; 16];
        memory.read_exact_at(&mut actual, mapping.as_ptr() as u64).is_err() || actual != *marker
    }
}

fn mark_middle_page(file: &File, size: u64) -> Option<(MmapMut, [u8; 16])> {
    let page_size = rustix::param::page_size() as u64;
    let offset = size.div_ceil(page_size) / 2 * page_size;
    // SAFETY: no reference into the mapping is ever read or written.
    let mapping = unsafe { MmapOptions::new().offset(offset).len(16).map_copy(file) }.ok()?;
    let marker = fastrand::u128(..).to_ne_bytes();
    OWN_MEMORY.as_ref()?.write_all_at(&marker, mapping.as_ptr() as u64).ok()?;
    Some((mapping, marker))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_is_detected_but_appending_and_overwriting_in_place_are_not() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state");
        for size in [3, 5000, 100_000] {
            std::fs::write(&path, vec![1; size]).unwrap();
            let detector = TruncationDetector::new(&path, false).unwrap();
            let file = OpenOptions::new().write(true).open(&path).unwrap();
            file.write_all_at(&vec![2; size * 2], 0).unwrap();
            assert!(!detector.is_truncated(&path));
            assert_eq!(std::fs::read(&path).unwrap(), vec![2; size * 2]);
            std::fs::write(&path, vec![3; size]).unwrap();
            assert!(detector.is_truncated(&path));
        }
    }
}
