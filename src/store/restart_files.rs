//! Files that the program wrote itself: their seals, their private copies, and what earlier jobs
//! have left.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail, ensure};
use stanchion_actors::head::{SETS_KEPT, count};
use stanchion_protocol::{
    CheckpointId, CopyRequest, Epoch, FileMember, FileName, FilePosition, FileSeal, FileSet, Found,
    JobSpec, Rank, Seq,
};
use twox_hash::XxHash3_64;

use super::file_tree::{FileTree, remove_tree};
use super::pattern::{PRIVATE_DIRECTORY, Pattern};
use crate::os::image::describe;

/// How many members of a set are read at once.
const READERS: usize = 8;

/// Returns a name that tells the files of `pattern` from those of other patterns.
pub fn format_pattern_id(pattern: &Pattern) -> String {
    format!("{:016x}", XxHash3_64::oneshot(pattern.as_str().as_bytes()))
}

/// Returns the directory of the private copies. It is on the file system of the checkpoints, and if
/// possible outside their directory, which the program may remove.
pub fn locate_copies(pattern: &Pattern) -> PathBuf {
    let (fixed_directory, base) = (pattern.locate_fixed_directory(), pattern.locate(""));
    let read_device =
        |path: &Path| path.ancestors().find_map(|path| path.metadata().ok()).map(|it| it.dev());
    let is_in_base = fixed_directory.starts_with(&base)
        && read_device(&fixed_directory) == read_device(&base)
        && rustix::fs::access(&base, rustix::fs::Access::WRITE_OK).is_ok();
    let directory = if is_in_base { base } else { fixed_directory }.join(PRIVATE_DIRECTORY);
    directory.join(format!("copies-{}", format_pattern_id(pattern)))
}

/// Makes the private copy of `tree` that `request` describes.
pub fn make_copy(
    pattern: &Pattern,
    tree: &FileTree,
    request: &CopyRequest,
    is_cancelled: &AtomicBool,
) -> io::Result<FileTree> {
    let directory = locate_copies(pattern);
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    let path = directory.join(&request.name);
    remove_tree(&path)?;
    let copy = tree.copy_to(&path, request.may_link, is_cancelled);
    copy.and_then(|copy| tree.check_unchanged().map(|()| copy))
        .inspect_err(|_| _ = remove_tree(&path))
}

/// Deletes the private copies for whose names `is_unused` holds.
pub fn remove_copies(pattern: &Pattern, is_unused: impl Fn(&str) -> bool) {
    let directory = locate_copies(pattern);
    for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
        if is_unused(&entry.file_name().to_string_lossy())
            && let Err(error) = remove_tree(&entry.path())
        {
            tracing::warn!(path = ?entry.path(), %error, "cannot delete a private copy");
        }
    }
}

/// Whether `error` only means that the program has changed or removed what was being read.
pub fn is_concurrent_change(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), Interrupted | NotFound | NotADirectory | StaleNetworkFileHandle)
}

/// Computes the seal of `name` and brings it to disk. With a `copy_request`, `on_copied` is called
/// as soon as the program may overwrite the original.
pub fn seal(
    pattern: &Pattern,
    name: &FileName,
    copy_request: Option<&CopyRequest>,
    is_cancelled: &AtomicBool,
    on_copied: impl FnOnce(),
) -> io::Result<(FileSeal, FileMember)> {
    let original = FileTree::scan(&pattern.locate(&name.root))?;
    pattern.locate(&name.path).metadata()?;
    let link_target = original.read_link_target();
    let copy =
        match copy_request.map(|request| make_copy(pattern, &original, request, is_cancelled)) {
            Some(Err(error)) if is_concurrent_change(&error) => return Err(error),
            Some(Err(error)) => {
                tracing::warn!(path = ?name.root, %error, "cannot make a private copy");
                None
            }
            copy => copy.transpose()?,
        };
    copy.as_ref().inspect(|_| on_copied());
    let tree = copy.as_ref().unwrap_or(&original);
    let (seal, shape) = tree.compute_seal(is_cancelled)?;
    let samples = if copy.is_some() { tree.read_samples()? } else { Vec::new() };
    tree.sync()?;
    tree.check_unchanged()?;
    if copy.is_some() {
        original.sync().or_else(|error| is_concurrent_change(&error).then_some(()).ok_or(error))?;
    }
    let member = FileMember {
        root: name.root.clone(),
        link_target,
        copy: copy.and(copy_request).map(|request| request.name.clone()),
        modified: original.find_newest_write(),
        shape,
        samples,
    };
    Ok((seal, member))
}

/// Checks that `path` exists, and has `seal` if that is known.
pub fn verify_tree(path: &Path, seal: Option<&FileSeal>) -> Result<FileTree> {
    let describe_error = |error| anyhow!("cannot read {path:?}: {}", describe(error));
    let tree = FileTree::scan(path).map_err(describe_error)?;
    let Some(seal) = seal else { return Ok(tree) };
    let bytes = tree.count_bytes();
    ensure!(bytes == seal.bytes, "{path:?} has {bytes} bytes, but was sealed with {}", seal.bytes);
    let (actual_seal, _) = tree.compute_seal(&AtomicBool::new(false)).map_err(describe_error)?;
    ensure!(actual_seal == *seal, "{path:?} has changed since it was sealed");
    Ok(tree)
}

/// Calls `process` with each index below `count`, on several threads, and returns the results in order.
pub fn map_members<T: Send>(
    count: usize,
    process: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (indices, results) = (Mutex::new(0..count), Mutex::new(BTreeMap::new()));
    let process_remaining = || {
        while let Some(index) = indices.lock().ok().and_then(|mut indices| indices.next()) {
            let result = process(index);
            results.lock().expect("a panic ends the process").insert(index, result);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..count.min(READERS) {
            _ = std::thread::Builder::new().spawn_scoped(scope, process_remaining);
        }
        process_remaining();
    });
    results.into_inner().expect("a panic ends the process").into_values().collect()
}

/// Checks each member of `set`, or else its private copy in `copy_directory`.
pub fn verify(base: &Path, set: &FileSet, copy_directory: Option<&Path>) -> Result<()> {
    let verify_member = |index: usize| {
        let seal = set.seals.get(index);
        let copy = set.members.get(index).and_then(|member| member.copy.as_ref());
        verify_tree(&base.join(set.get_root(index)), seal).or_else(|error| {
            let copy = copy_directory.zip(copy).map(|(directory, name)| directory.join(name));
            copy.and_then(|path| verify_tree(&path, seal).ok()).ok_or(error)
        })
    };
    map_members(set.paths.len(), |index| verify_member(index).map(drop)).map(drop)
}

/// One set of the files that match the pattern now.
pub struct ListedSet {
    pub name: String,
    pub members: BTreeMap<Option<Rank>, FileName>,
    pub numbers: Vec<f64>,
    /// The newest write, in nanoseconds since 1970.
    pub modified: i64,
}

/// Returns the sets in the order of their progress: by their numbers, and else by their age.
pub fn list_sets(pattern: &Pattern) -> Vec<ListedSet> {
    let mut sets = BTreeMap::new();
    for name in pattern.list() {
        let Ok(tree) = FileTree::scan(&pattern.locate(&name.root)) else { continue };
        let set = sets.entry(name.set.clone()).or_insert_with(|| ListedSet {
            name: name.set.clone(),
            members: BTreeMap::new(),
            numbers: name.numbers.clone(),
            modified: 0,
        });
        set.modified = set.modified.max(tree.find_newest_write());
        set.members.insert(name.rank, name);
    }
    let mut sets: Vec<_> = sets.into_values().collect();
    sets.sort_by(|a, b| {
        let by_numbers = a.numbers.partial_cmp(&b.numbers).expect("no number is NaN");
        by_numbers.then(a.modified.cmp(&b.modified))
    });
    sets
}

/// What `job` can resume from where there are no seals, oldest first. The only evidence is then
/// that the program has begun a later checkpoint.
pub fn survey(mut sets: Vec<ListedSet>, job: &JobSpec) -> Result<Vec<Found>> {
    for ListedSet { name, members, .. } in &sets {
        let rank_count =
            members.keys().last().copied().flatten().map_or(0, |rank| rank.0.saturating_add(1));
        ensure!(
            rank_count <= job.size(),
            "cannot resume from {name:?}: it was written by {}, but this job has {}",
            count(rank_count, "rank"),
            job.size()
        );
    }
    let is_numbered = sets.last().is_some_and(|set| !set.numbers.is_empty());
    let last_write = sets.iter().map(|set| set.modified).max();
    sets.retain(|set| set.numbers.is_empty() != is_numbered);
    let Some(newest) = sets.pop() else { return Ok(Vec::new()) };
    sets.retain(|set| !is_numbered || set.numbers != newest.numbers);
    // A rank that lags behind may still have been writing the newest set that it has begun.
    let is_complete = |set: &ListedSet| {
        set.members.contains_key(&None) || set.members.len() == job.size() as usize
    };
    if !is_complete(&newest) {
        sets.truncate(sets.iter().rposition(is_complete).unwrap_or(0));
    }
    sets.retain(|set| {
        is_complete(set) && (Some(set.modified) != last_write || set.modified == newest.modified)
    });
    if sets.is_empty() {
        bail!(
            "cannot resume from {:?}: no seal or later checkpoint shows that it is complete\n  \
             if it is, start the program on it without --resume; if not, move it away",
            newest.name
        );
    }
    let recent_sets = sets.split_off(sets.len().saturating_sub(SETS_KEPT));
    let build_found = |(set, seq): (ListedSet, Seq)| {
        let written = UNIX_EPOCH + Duration::from_nanos(set.modified.max(0) as u64);
        let build_member =
            |name: &FileName| FileMember { root: name.root.clone(), ..FileMember::default() };
        let (numbers, initial_numbers) = (set.numbers.clone(), set.numbers);
        let files = FileSet {
            name: set.name,
            paths: set.members.values().map(|name| name.path.clone()).collect(),
            seals: Vec::new(),
            members: set.members.values().map(build_member).collect(),
            position: FilePosition { numbers, initial_numbers, is_by_creation: false },
        };
        let id = CheckpointId { seq, job: job.id, epoch: Epoch(0) };
        Found::Whole { id, age: written.elapsed().unwrap_or_default(), files: Some(files) }
    };
    Ok(recent_sets.into_iter().zip((1..).map(Seq)).map(build_found).collect())
}
