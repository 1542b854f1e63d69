//! What `/proc` says of processes, and the hunt for those that a job has left behind.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::{WaitId, WaitIdOptions, waitid};
use stanchion_protocol::{Activity, Signal};

use super::guardian::DAEMON_GUARDIAN;
use super::signals;

/// After SIGKILL a process runs no more of its code, but freeing its memory takes a while.
const TEARDOWN: Duration = Duration::from_secs(5);
/// The kernel's `PF_EXITING`, `PF_DUMPCORE` and `PF_SIGNALED`.
const DYING_FLAGS: u64 = 0x4 | 0x200 | 0x400;

pub(super) struct Stat {
    pid: u32,
    name: String,
    parent: u32,
    group: u32,
    pub is_zombie: bool,
    is_dying: bool,
    /// Of its first thread.
    pub activity: Activity,
    /// With those of the children that it has reaped.
    pub cpu_ticks: u64,
    pub resident_pages: u64,
}

pub(super) fn stat(pid: u32) -> Option<Stat> {
    let text = super::process_tree::read_proc_file(pid, "stat");
    let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<_> = rest.split(' ').collect();
    // Numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let (flags, threads, pending) = (field(9)?, field(20)?, field(31)?);
    Some(Stat {
        pid,
        name: name.to_owned(),
        parent: field(4)? as u32,
        group: field(5)? as u32,
        is_zombie: matches!(fields[0], "Z" | "X") && threads <= 1,
        is_dying: flags & DYING_FLAGS != 0 || pending & 1 << (Signal::KILL.0 - 1) != 0,
        activity: match fields[0] {
            "R" => Activity::Running,
            "D" => Activity::Blocked,
            "T" => Activity::Stopped,
            _ => Activity::Sleeping,
        },
        cpu_ticks: (14..=17).filter_map(field).sum(),
        resident_pages: field(24).unwrap_or(0),
    })
}

pub(super) fn ids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn all() -> impl Iterator<Item = Stat> {
    ids().filter_map(stat)
}

impl Stat {
    /// Another daemon cleans up after itself, and a shared ssh connection serves the user's other
    /// logins too.
    fn has_own_life(&self) -> bool {
        let is_shared_connection = || {
            let title = fs::read_to_string(format!("/proc/{}/cmdline", self.pid));
            title.is_ok_and(|title| title.starts_with("ssh: ") && title.contains("[mux]"))
        };
        self.name.as_bytes() == DAEMON_GUARDIAN.to_bytes()
            || self.name == "ssh" && is_shared_connection()
    }
}

/// Whether the process has ended, or has begun to, of its own accord or by a signal.
pub fn is_dying(pid: u32) -> bool {
    stat(pid).is_none_or(|stat| stat.is_dying)
}

pub fn is_in_session(pid: u32, leader: u32) -> bool {
    // SAFETY: no memory is involved.
    unsafe { libc::getsid(pid as i32) == leader as i32 }
}

/// Returns true if the process is computing or waiting for a disk.
pub fn is_active(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| matches!(stat.activity, Activity::Running | Activity::Blocked))
}

/// Lists the files that the process has mapped as code, and whether each has been unlinked since.
pub fn list_mapped_code(pid: u32) -> Vec<(PathBuf, bool)> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let parse_line = |line: &[u8]| {
        line.split(|byte| *byte == b' ').nth(1).filter(|mode| mode.contains(&b'x'))?;
        let path = &line[memchr::memchr(b'/', line)?..];
        let unlinked = path.strip_suffix(b" (deleted)");
        Some((OsStr::from_bytes(unlinked.unwrap_or(path)).into(), unlinked.is_some()))
    };
    maps.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

/// Which of `root` and its descendants has this socket open.
pub fn holder_of_socket(root: u32, inode: u32) -> Option<u32> {
    let children = fs::read_to_string(format!("/proc/{root}/task/{root}/children")).ok()?;
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let is_it = |entry: fs::DirEntry| fs::read_link(entry.path()).is_ok_and(|to| to == socket);
    if fs::read_dir(format!("/proc/{root}/fd")).ok()?.flatten().any(is_it) {
        return Some(root);
    }
    children.split_whitespace().find_map(|child| holder_of_socket(child.parse().ok()?, inode))
}

/// The process groups that have a member which is no zombie.
pub fn living_groups() -> HashSet<u32> {
    all().filter(|stat| !stat.is_zombie).map(|stat| stat.group).collect()
}

/// Whether a descendant of this process runs as `user`.
pub fn any_descendant_is(user: u32) -> bool {
    use std::os::unix::fs::MetadataExt;
    let is_theirs = |pid| fs::metadata(format!("/proc/{pid}")).is_ok_and(|meta| meta.uid() == user);
    descendants(std::process::id(), |_| false).into_iter().any(is_theirs)
}

/// The members of these process groups, and whether each is dying.
pub fn members(groups: &HashSet<u32>) -> impl Iterator<Item = (u32, bool)> {
    all().filter(|stat| groups.contains(&stat.group)).map(|stat| (stat.pid, stat.is_dying))
}

/// Whether the process has a handler for `signal`.
pub fn catches(pid: u32, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let caught = |line: &str| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok();
    let caught = String::from_utf8_lossy(&status).lines().find_map(caught);
    caught.is_some_and(|caught| caught & 1 << (signal.0 - 1) != 0)
}

/// Whether `root` or one of its descendants has a handler for `signal`.
pub fn is_caught_in_tree(root: u32, signal: Signal) -> bool {
    catches(root, signal)
        || list_children(root).into_iter().any(|child| is_caught_in_tree(child, signal))
}

/// Returns the children of the thread whose directory in `/proc` is `thread_directory`.
pub(super) fn read_children(thread_directory: PathBuf) -> Vec<u32> {
    let children = fs::read_to_string(thread_directory.join("children")).unwrap_or_default();
    children.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// Returns the children of the main thread of `pid`.
pub(super) fn list_children(pid: u32) -> Vec<u32> {
    read_children(format!("/proc/{pid}/task/{pid}").into())
}

/// Whether the environment of `pid` holds `variable`, which is `NAME=value`.
pub(super) fn has_variable(pid: u32, variable: &str) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes())
}

pub(super) fn read_parent(pid: u32) -> Option<u32> {
    stat(pid).map(|stat| stat.parent).filter(|parent| *parent > 0)
}

/// The living descendants of `root`, less those that are `spared` and all below them.
pub fn descendants(root: u32, spared: impl Fn(u32) -> bool) -> Vec<u32> {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if root == std::process::id() && waitid(WaitId::All, look).is_err() {
        return Vec::new();
    }
    let mut children: HashMap<u32, Vec<Stat>> = HashMap::new();
    for stat in all() {
        children.entry(stat.parent).or_default().push(stat);
    }
    let (mut found, mut unvisited) = (Vec::new(), vec![root]);
    while let Some(parent) = unvisited.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            if !spared(child.pid) && !child.has_own_life() {
                unvisited.push(child.pid);
                found.extend((!child.is_zombie).then_some(child.pid));
            }
        }
    }
    found
}

/// Kills [`descendants`] until none is left, since one may fork while they are being listed. Returns
/// those that cannot be killed.
pub fn kill_descendants(root: u32, spared: impl Fn(u32) -> bool) -> Vec<u32> {
    let began = Instant::now();
    loop {
        let living = descendants(root, &spared);
        let forbidden = living.iter().filter(|pid| !signals::try_send(**pid, Signal::KILL)).count();
        if forbidden == living.len() || began.elapsed() >= TEARDOWN {
            return living;
        }
        std::thread::sleep(began.elapsed() / 4);
    }
}
