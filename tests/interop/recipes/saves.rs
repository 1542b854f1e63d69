//! Follows a program's saves through inotify, independently of Stanchion's own watcher.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::programs::Program;

pub struct SaveWatcher {
    program: &'static Program,
    root: PathBuf,
    inotify: OwnedFd,
    /// The path of each watch, relative to `root`.
    directories: HashMap<i32, PathBuf>,
    /// In all epochs together.
    pub save_count: usize,
}

fn is_match(pattern: &str, path: &str) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    Pattern::new(pattern).unwrap().matches_with(path, options)
}

impl SaveWatcher {
    pub fn new(program: &'static Program, root: PathBuf) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).unwrap();
        let mut watcher =
            Self { program, root, inotify, directories: HashMap::new(), save_count: 0 };
        watcher.watch_tree(Path::new(""));
        watcher
    }

    fn watch_tree(&mut self, directory: &Path) {
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::MOVED_TO
            | WatchFlags::DELETE;
        let path = self.root.join(directory);
        // It may have been removed since its event.
        let Ok(watch) = inotify::add_watch(&self.inotify, &path, flags) else { return };
        self.directories.insert(watch, directory.into());
        for entry in std::fs::read_dir(path).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                self.watch_tree(&directory.join(entry.file_name()));
            }
        }
    }

    /// Reads the pending events. Returns, for each one of a save, whether that save continues.
    pub fn read_events(&mut self) -> Vec<bool> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut reader, mut events) = (inotify::Reader::new(&self.inotify, &mut buffer), vec![]);
        while let Ok(event) = reader.next() {
            if let Some(name) = event.file_name() {
                let path = self.directories[&event.wd()].join(&*name.to_string_lossy());
                events.push((event.events(), path));
            }
        }
        events.iter().filter_map(|(flags, path)| self.classify_event(*flags, path)).collect()
    }

    fn classify_event(&mut self, flags: ReadFlags, path: &Path) -> Option<bool> {
        let is_directory = flags.contains(ReadFlags::ISDIR);
        if is_directory && !flags.contains(ReadFlags::DELETE) {
            self.watch_tree(path);
        }
        let path = format!("{}{}", path.display(), if is_directory { "/" } else { "" });
        let is_event =
            |(flag, pattern): &(ReadFlags, &str)| flags.contains(*flag) && is_match(pattern, &path);
        self.save_count += usize::from(is_event(&self.program.counted_event));
        let is_of_save = self.program.save_paths.iter().any(|pattern| is_match(pattern, &path));
        is_of_save.then(|| !self.program.end_events.iter().any(is_event))
    }

    /// Waits for file events, but returns soon enough for the caller to notice the job's end.
    pub fn poll_events(&mut self) {
        let timeout = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
        _ = rustix::event::poll(&mut [PollFd::new(&self.inotify, PollFlags::IN)], Some(&timeout));
        self.read_events();
    }
}
