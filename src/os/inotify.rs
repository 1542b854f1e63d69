//! Translates inotify's events into those of the checkpoints that a pattern matches. Their
//! directories may not exist yet.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use stanchion_actors::file_tracker::{FileEvent, FileId};
use stanchion_protocol::{FileName, RankSet};
use twox_hash::XxHash3_64;

use super::truncation::TruncationDetector;
use crate::store::pattern::Pattern;

const PARENT_EVENTS: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::MOVED_TO).union(WatchFlags::MASK_ADD);
const FILE_EVENTS: WatchFlags = PARENT_EVENTS
    .union(WatchFlags::MOVED_FROM)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::EXCL_UNLINK);
/// Each [`TruncationDetector`] takes one of the process's 65,530 mappings.
const MAX_DETECTORS: usize = 16_384;
const MAX_DETECTORS_PER_ROOT: usize = 512;

pub struct RawEvent {
    descriptor: i32,
    flags: ReadFlags,
    cookie: u32,
    name: Option<OsString>,
}

impl RawEvent {
    pub fn is_overflow(&self) -> bool {
        self.flags.contains(ReadFlags::QUEUE_OVERFLOW)
    }
}

fn explain_error(errno: Errno) -> io::Error {
    match errno {
        Errno::NOSPC => io::Error::other("raise fs.inotify.max_user_watches"),
        Errno::MFILE => io::Error::other("raise fs.inotify.max_user_instances or `ulimit -n`"),
        _ => errno.into(),
    }
}

pub fn open_inotify() -> io::Result<OwnedFd> {
    inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(explain_error)
}

/// Passes each event that is queued on `fd` to `consume`. It never blocks.
pub fn read_events(fd: &OwnedFd, mut consume: impl FnMut(RawEvent)) {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut reader = inotify::Reader::new(fd, &mut buffer);
    while let Ok(event) = reader.next() {
        let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
        consume(RawEvent {
            descriptor: event.wd(),
            flags: event.events(),
            cookie: event.cookie(),
            name,
        });
    }
}

/// Why an inode is watched. A path with `..` in it meets a directory twice.
#[derive(Clone)]
enum Role {
    /// A directory that holds matches, or leads to them, at this depth in the pattern.
    Parent { directory: PathBuf, depth: usize },
    /// A directory of a checkpoint, or the file that a link leads to, with its path in the checkpoint.
    Content { name: Rc<FileName>, relative_path: PathBuf },
}

/// What is reported of the files in a directory when its watch is added.
#[derive(Clone, Copy, PartialEq)]
enum Discovery {
    Existing,
    Created,
    Published,
}

#[derive(Default)]
struct RootResources {
    descriptors: Vec<i32>,
    detectors: HashMap<FileId, TruncationDetector>,
}

pub struct Watch {
    fd: Arc<OwnedFd>,
    pattern: Arc<Pattern>,
    /// Files of other ranks are left to their hosts.
    ranks: RankSet,
    roles: HashMap<i32, Vec<Role>>,
    roots: HashMap<OsString, RootResources>,
    detector_count: usize,
    /// The first half of each rename, by its cookie, with the number of its batch.
    pending_renames: HashMap<u32, (Rc<FileName>, u64)>,
    /// Paths that were found in a new directory, whose own creation may still be reported.
    discovered_paths: HashMap<PathBuf, u64>,
    batch_number: u64,
    pub events: Vec<(Rc<FileName>, FileEvent)>,
}

fn compute_file_id(relative_path: &Path) -> FileId {
    match relative_path.as_os_str().as_bytes() {
        [] => FileId::ROOT,
        bytes => FileId(XxHash3_64::oneshot(bytes)),
    }
}

impl Watch {
    pub fn new(fd: Arc<OwnedFd>, pattern: Arc<Pattern>, ranks: RankSet) -> io::Result<Self> {
        let (roles, roots, pending_renames, discovered_paths, events) = Default::default();
        let (detector_count, batch_number) = (0, 0);
        let mut watch = Self {
            fd,
            pattern,
            ranks,
            roles,
            roots,
            detector_count,
            pending_renames,
            discovered_paths,
            batch_number,
            events,
        };
        watch.add_watches()?;
        Ok(watch)
    }

    /// Watches all that exists now, without reporting it.
    pub fn add_watches(&mut self) -> io::Result<()> {
        self.watch_parent(&self.pattern.root.clone(), 0, Discovery::Existing)
    }

    fn add_watch(&mut self, path: &Path, flags: WatchFlags, role: Role) -> io::Result<Option<i32>> {
        let descriptor = match inotify::add_watch(&*self.fd, path, flags) {
            Ok(descriptor) => descriptor,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            Err(Errno::ACCESS) if flags == PARENT_EVENTS => return Ok(None),
            Err(errno) => return Err(explain_error(errno)),
        };
        let roles = self.roles.entry(descriptor).or_default();
        roles.retain(|known| match (known, &role) {
            (Role::Parent { depth, .. }, Role::Parent { depth: new_depth, .. }) => {
                depth != new_depth
            }
            (Role::Content { name, .. }, Role::Content { name: new_name, .. }) => {
                name.root != new_name.root
            }
            _ => true,
        });
        roles.push(role);
        Ok(Some(descriptor))
    }

    fn parse_root(&self, path: &Path) -> Option<Rc<FileName>> {
        let name = self.pattern.parse_root(path)?;
        name.rank.is_none_or(|rank| self.ranks.contains(rank)).then(|| name.into())
    }

    fn watch_parent(
        &mut self,
        directory: &Path,
        depth: usize,
        discovery: Discovery,
    ) -> io::Result<()> {
        let holds_roots = depth == self.pattern.get_root_depth();
        let flags = if holds_roots { FILE_EVENTS } else { PARENT_EVENTS };
        // The directory that had this name before may have been renamed, and still be watched.
        for roles in self.roles.values_mut().filter(|_| discovery == Discovery::Published) {
            roles.retain(
                |role| !matches!(role, Role::Parent { directory: known, .. } if known == directory),
            );
        }
        let role = Role::Parent { directory: directory.into(), depth };
        self.add_watch(&self.pattern.locate(directory), flags, role)?;
        let mut paths = self.pattern.entries(directory, depth);
        if !holds_roots {
            return paths.iter().try_for_each(|path| self.watch_parent(path, depth + 1, discovery));
        }
        if discovery != Discovery::Existing {
            let read_time = |path: &PathBuf| {
                self.pattern.locate(path).metadata().and_then(|it| it.modified()).ok()
            };
            paths
                .sort_by_cached_key(|path| (read_time(path), path.as_os_str().len(), path.clone()));
        }
        for name in paths.iter().filter_map(|path| self.parse_root(path)).collect::<Vec<_>>() {
            let location = self.pattern.locate(&name.root);
            match discovery {
                Discovery::Published => self.publish(&name, FileEvent::Published)?,
                Discovery::Existing if !location.is_dir() => {}
                _ => self.watch_content(&name, Path::new(""), discovery)?,
            }
        }
        Ok(())
    }

    fn locate_content(&self, name: &FileName, relative_path: &Path) -> PathBuf {
        let root = self.pattern.locate(&name.root);
        if relative_path.as_os_str().is_empty() { root } else { root.join(relative_path) }
    }

    /// Watches the directory at `relative_path` in checkpoint `name`, and all below it.
    fn watch_content(
        &mut self,
        name: &Rc<FileName>,
        relative_path: &Path,
        discovery: Discovery,
    ) -> io::Result<()> {
        let location = self.locate_content(name, relative_path);
        if discovery == Discovery::Created && !location.is_dir() {
            self.report_discovered_file(name, relative_path);
            return Ok(());
        }
        let role = Role::Content { name: name.clone(), relative_path: relative_path.into() };
        let descriptor = self.add_watch(&location, FILE_EVENTS, role)?;
        self.roots.entry(name.root.clone()).or_default().descriptors.extend(descriptor);
        for entry in std::fs::read_dir(location).into_iter().flatten().flatten() {
            let relative_path = relative_path.join(entry.file_name());
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                self.watch_content(name, &relative_path, discovery)?;
            } else if discovery == Discovery::Created {
                self.report_discovered_file(name, &relative_path);
            }
        }
        Ok(())
    }

    fn report_discovered_file(&mut self, name: &Rc<FileName>, relative_path: &Path) {
        let location = self.locate_content(name, relative_path);
        if self.discovered_paths.insert(location, self.batch_number).is_none() {
            self.events.push((name.clone(), FileEvent::Created(compute_file_id(relative_path))));
            self.arm_detector(name, relative_path);
        }
    }

    /// Reports `event`, which has put something new at the root of `name`.
    fn publish(&mut self, name: &Rc<FileName>, event: FileEvent) -> io::Result<()> {
        self.release_root(&name.root);
        self.events.push((name.clone(), event));
        self.arm_detector(name, Path::new(""));
        // The parent directory does not report writes that come through another name.
        let metadata = self.pattern.locate(&name.root).symlink_metadata();
        match metadata.is_ok_and(|metadata| !metadata.is_file() || metadata.nlink() > 1) {
            true => self.watch_content(name, Path::new(""), Discovery::Existing),
            false => Ok(()),
        }
    }

    fn arm_detector(&mut self, name: &FileName, relative_path: &Path) {
        let (file, location) =
            (compute_file_id(relative_path), self.locate_content(name, relative_path));
        let root = Path::new(&name.root);
        let is_in_directory = file != FileId::ROOT || self.pattern.get_outer_path(root) != root;
        let detectors = &mut self.roots.entry(name.root.clone()).or_default().detectors;
        self.detector_count -= usize::from(detectors.remove(&file).is_some());
        if detectors.len() < MAX_DETECTORS_PER_ROOT
            && self.detector_count < MAX_DETECTORS
            && let Some(detector) = TruncationDetector::new(&location, is_in_directory)
        {
            detectors.insert(file, detector);
            self.detector_count += 1;
        }
    }

    fn remove_detector(&mut self, name: &FileName, file: FileId) {
        let detector = self.roots.get_mut(&name.root).and_then(|root| root.detectors.remove(&file));
        self.detector_count -= usize::from(detector.is_some());
    }

    /// Stops watching the contents of `root`.
    pub fn release_root(&mut self, root: &OsStr) {
        let Some(resources) = self.roots.remove(root) else { return };
        self.detector_count -= resources.detectors.len();
        for descriptor in resources.descriptors.into_iter().collect::<HashSet<_>>() {
            let Some(roles) = self.roles.get_mut(&descriptor) else { continue };
            roles.retain(|role| !matches!(role, Role::Content { name, .. } if name.root == root));
            if roles.is_empty() {
                self.roles.remove(&descriptor);
                _ = inotify::remove_watch(&*self.fd, descriptor);
            }
        }
    }

    /// Appends to [`Self::events`] what `event` means.
    pub fn translate_event(&mut self, event: &RawEvent) -> io::Result<()> {
        if event.flags.contains(ReadFlags::IGNORED) {
            self.roles.remove(&event.descriptor);
        }
        for role in self.roles.get(&event.descriptor).cloned().unwrap_or_default() {
            match (role, &event.name) {
                (Role::Parent { directory, depth }, Some(name))
                    if self.pattern.fits(depth, name) =>
                {
                    self.translate_parent_event(&directory.join(name), depth, event)?;
                }
                (Role::Parent { .. }, _) => {}
                (Role::Content { name, relative_path }, Some(file_name)) => {
                    self.translate_content_event(
                        &name,
                        &relative_path.join(file_name),
                        event.flags,
                    )?;
                }
                (Role::Content { name, relative_path }, None) => {
                    self.translate_content_event(&name, &relative_path, event.flags)?;
                }
            }
        }
        Ok(())
    }

    fn translate_parent_event(
        &mut self,
        path: &Path,
        depth: usize,
        event: &RawEvent,
    ) -> io::Result<()> {
        let action = event.flags - ReadFlags::ISDIR;
        if depth < self.pattern.get_root_depth() {
            return match action {
                ReadFlags::CREATE => self.watch_parent(path, depth + 1, Discovery::Created),
                ReadFlags::MOVED_TO => self.watch_parent(path, depth + 1, Discovery::Published),
                _ => Ok(()),
            };
        }
        let Some(name) = self.parse_root(path) else { return Ok(()) };
        self.expire_renames(|old_name, _| old_name.root == name.root);
        let location = self.pattern.locate(&name.root);
        match action {
            ReadFlags::CREATE if action != event.flags => {
                self.watch_content(&name, Path::new(""), Discovery::Created)?;
            }
            ReadFlags::CREATE if self.discovered_paths.remove(&location).is_some() => {}
            ReadFlags::CREATE => self.publish(&name, FileEvent::Published)?,
            ReadFlags::MOVED_TO => {
                let old_name = self.pending_renames.remove(&event.cookie).map(|(name, _)| name);
                let old_name = old_name.filter(|old_name| old_name.rank == name.rank);
                let renamed =
                    old_name.map(|old_name| FileEvent::RenamedFrom(FileName::clone(&old_name)));
                self.publish(&name, renamed.unwrap_or(FileEvent::MovedIn))?;
            }
            ReadFlags::MOVED_FROM | ReadFlags::DELETE => {
                self.discovered_paths.remove(&location);
                self.release_root(&name.root);
                match action {
                    ReadFlags::DELETE => self.events.push((name, FileEvent::Removed)),
                    _ => _ = self.pending_renames.insert(event.cookie, (name, self.batch_number)),
                }
            }
            _ => self.translate_content_event(&name, Path::new(""), event.flags)?,
        }
        Ok(())
    }

    fn translate_content_event(
        &mut self,
        name: &Rc<FileName>,
        relative_path: &Path,
        flags: ReadFlags,
    ) -> io::Result<()> {
        let (file, location) =
            (compute_file_id(relative_path), self.locate_content(name, relative_path));
        let event = match flags - ReadFlags::ISDIR {
            ReadFlags::CREATE | ReadFlags::MOVED_TO if flags.contains(ReadFlags::ISDIR) => {
                return self.watch_content(name, relative_path, Discovery::Created);
            }
            ReadFlags::CREATE | ReadFlags::MOVED_TO => {
                if self.discovered_paths.remove(&location).is_some() {
                    return Ok(());
                }
                if flags == ReadFlags::MOVED_TO {
                    self.arm_detector(name, relative_path);
                }
                FileEvent::Created(file)
            }
            action @ (ReadFlags::MOVED_FROM | ReadFlags::DELETE) => {
                self.discovered_paths.remove(&location);
                self.remove_detector(name, file);
                FileEvent::Unlinked { file, is_renamed: action == ReadFlags::MOVED_FROM }
            }
            ReadFlags::MODIFY if flags == ReadFlags::MODIFY => {
                let detector =
                    self.roots.get(&name.root).and_then(|root| root.detectors.get(&file));
                let is_truncated =
                    detector.is_some_and(|detector| detector.is_truncated(&location));
                if is_truncated {
                    self.remove_detector(name, file);
                }
                FileEvent::Written { file, is_truncated }
            }
            ReadFlags::CLOSE_WRITE => {
                self.arm_detector(name, relative_path);
                FileEvent::Closed(file)
            }
            _ => return Ok(()),
        };
        self.events.push((name.clone(), event));
        Ok(())
    }

    /// Reports as removed each name that `is_expired`, given the number of the batch of its rename.
    fn expire_renames(&mut self, is_expired: impl Fn(&FileName, u64) -> bool) {
        let expired = self
            .pending_renames
            .extract_if(|_, (name, batch_number)| is_expired(name, *batch_number));
        self.events.extend(expired.map(|(_, (name, _))| (name, FileEvent::Removed)));
    }

    /// Call this after each batch of events. An event's counterpart is in the next batch at the latest.
    pub fn finish_batch(&mut self) {
        let current_batch = self.batch_number;
        self.expire_renames(|_, batch_number| batch_number < current_batch);
        self.discovered_paths.retain(|_, batch_number| *batch_number == current_batch);
        self.batch_number += 1;
    }
}
