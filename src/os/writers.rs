//! Which files the user's processes on this host hold open for writing.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use stanchion_protocol::JobId;

use super::processes;

struct OpenFile {
    pid: u32,
    path: PathBuf,
    device_and_inode: (u64, u64),
}

pub struct WritableFiles(Vec<OpenFile>);

impl WritableFiles {
    pub fn scan() -> Self {
        Self::scan_processes(|_| true)
    }

    fn scan_processes(is_included: impl Fn(u32) -> bool) -> Self {
        let (user, own_pid) = (rustix::process::geteuid().as_raw(), std::process::id());
        let is_users =
            |pid: &u32| fs::metadata(format!("/proc/{pid}")).is_ok_and(|it| it.uid() == user);
        let pids = processes::ids().filter(|pid| *pid != own_pid).filter(is_users);
        let list_files = |pid: u32| {
            let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            links.filter_map(move |link| {
                link.metadata().ok().filter(|link| link.permissions().mode() & 0o200 != 0)?;
                let path = link.path().read_link().ok().filter(|path| path.has_root())?;
                let metadata = link.path().metadata().ok()?;
                Some(OpenFile { pid, path, device_and_inode: (metadata.dev(), metadata.ino()) })
            })
        };
        Self(pids.filter(|pid| is_included(*pid)).flat_map(list_files).collect())
    }

    /// Returns the processes that write the file `root` under any name, or a file in the directory `root`.
    pub fn find_writers(&self, root: &Path) -> Vec<u32> {
        let (Ok(root), Ok(metadata)) = (root.canonicalize(), root.metadata()) else {
            return Vec::new();
        };
        let is_in_root = |file: &&OpenFile| {
            file.device_and_inode == (metadata.dev(), metadata.ino())
                || file.path.starts_with(&root)
        };
        self.0.iter().filter(is_in_root).map(|file| file.pid).collect()
    }
}

/// Whether a process that no rank of `job` has started writes `root`.
pub fn has_foreign_writer(job: JobId, root: &Path) -> bool {
    let variable = format!("STANCHION_JOB={job}");
    let has_variable = |pid| processes::has_variable(pid, &variable);
    // A rank's child may have cleared its environment, and one that is exiting has none.
    let is_foreign = |pid| {
        let mut ancestors = std::iter::successors(Some(pid), |pid| processes::read_parent(*pid));
        !ancestors.any(|pid| pid == std::process::id() || has_variable(pid))
            && !processes::is_dying(pid)
    };
    WritableFiles::scan_processes(|pid| !has_variable(pid))
        .find_writers(root)
        .into_iter()
        .any(is_foreign)
}
