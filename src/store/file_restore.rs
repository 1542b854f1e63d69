//! Prepares the program's files for an epoch: the chosen checkpoint is in place, and nothing later
//! is where the program would find it. No file of the user's is deleted.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow, ensure};
use stanchion_actors::head::{ErrandOutput, RestorePlan};
use stanchion_protocol::{CopyRequest, FileMember, FileName, FilePolicy, FileSet, JobId};

use super::file_record::FileRecord;
use super::file_tree::FileTree;
use super::pattern::{PRIVATE_DIRECTORY, Pattern};
use super::restart_files::{locate_copies, make_copy, map_members, verify_tree};
use crate::os::image::describe;

/// A job without a checkpoint may start from zero if the program has begun at most so many.
const MAX_DISCARDED_SETS: usize = 2;

/// Where the content of a member was found intact.
enum Source {
    InPlace,
    /// The program has renamed it, and the head has not heard of that.
    Renamed(FileName),
    /// The symbolic link has moved on, but its former target is intact.
    LinkTarget,
    Copy(FileTree),
}

struct Restorer<'a> {
    pattern: Pattern,
    policy: &'a FilePolicy,
    plan: &'a RestorePlan,
    job: JobId,
    /// What matched the pattern before anything was moved.
    names: Vec<FileName>,
    /// The first new path of each set that was moved aside.
    moved_sets: Vec<(String, PathBuf)>,
}

/// Carries out `plan` for job `job`.
pub fn restore(policy: &FilePolicy, job: JobId, plan: &RestorePlan) -> Result<ErrandOutput> {
    let pattern = Pattern::new(policy)?;
    let names = pattern.list();
    let mut restorer = Restorer { pattern, policy, plan, job, names, moved_sets: Vec::new() };
    let Some(set) = &plan.set else {
        restorer.clear_for_fresh_start()?;
        return Ok(ErrandOutput::Restored { set: None, messages: restorer.format_moves() });
    };
    let sources = match map_members(set.paths.len(), |index| restorer.find_source(set, index)) {
        Ok(sources) => sources,
        Err(error) => return Ok(ErrandOutput::Rejected(format!("{error:#}"))),
    };
    let uses_copy = sources.iter().any(|source| matches!(source, Source::Copy(_)));
    let mut set = FileSet::clone(set);
    for (index, source) in sources.into_iter().enumerate() {
        restorer.put_in_place(&mut set, index, source)?;
    }
    restorer.move_later_sets(&set)?;
    restorer.add_copies(&mut set);
    let mut messages = restorer.format_moves();
    messages.extend(uses_copy.then(|| format!("{:?} is put back from a private copy", set.name)));
    Ok(ErrandOutput::Restored { set: Some(Arc::new(set)), messages })
}

impl Restorer<'_> {
    fn read_newest_write(&self, root: &std::ffi::OsStr) -> Option<i64> {
        FileTree::scan(&self.pattern.locate(root)).ok().map(|tree| tree.find_newest_write())
    }

    fn locate_link_target(&self, member: &FileMember) -> Option<PathBuf> {
        Some(self.pattern.locate(&member.root).with_file_name(member.link_target.as_ref()?))
    }

    fn find_source(&self, set: &FileSet, index: usize) -> Result<Source> {
        let seal = set.seals.get(index);
        let Err(error) = verify_tree(&self.pattern.locate(set.get_root(index)), seal) else {
            return Ok(Source::InPlace);
        };
        let Some(member) = set.members.get(index).filter(|_| seal.is_some()) else {
            return Err(error);
        };
        let verify = |path: &Path| verify_tree(path, seal).ok();
        if self.locate_link_target(member).is_some_and(|target| verify(&target).is_some()) {
            return Ok(Source::LinkTarget);
        }
        let copy = member.copy.as_ref().map(|name| locate_copies(&self.pattern).join(name));
        let is_same_file = |name: &&FileName| {
            name.rank.is_none()
                && self.read_newest_write(&name.root) == Some(member.modified)
                && verify(&self.pattern.locate(&name.root)).is_some()
        };
        (copy.and_then(|path| verify(&path)).map(Source::Copy))
            .or_else(|| self.names.iter().find(is_same_file).cloned().map(Source::Renamed))
            .ok_or(error)
    }

    fn put_in_place(&mut self, set: &mut FileSet, index: usize, source: Source) -> Result<()> {
        let copy = match source {
            Source::InPlace => return Ok(()),
            Source::Renamed(name) => {
                (set.name, set.paths[index], set.members[index].root) =
                    (name.set, name.path, name.root);
                set.position.numbers = name.numbers;
                return Ok(());
            }
            Source::LinkTarget => None,
            Source::Copy(copy) => Some(copy),
        };
        let member = &set.members[index];
        let root = self.pattern.locate(&member.root);
        let destination = self.locate_link_target(member).unwrap_or(root.clone());
        let describe_error = |error| anyhow!("cannot put {root:?} back: {}", describe(error));
        if root.symlink_metadata().is_ok() {
            self.move_aside(&set.name, &root)?;
        }
        if let Some(copy) = copy {
            if destination.symlink_metadata().is_ok() {
                self.move_aside(&set.name, &destination)?;
            }
            destination.parent().map_or(Ok(()), fs::create_dir_all).map_err(describe_error)?;
            copy.copy_to(&destination, false, &AtomicBool::new(false)).map_err(describe_error)?;
        }
        member
            .link_target
            .as_ref()
            .map_or(Ok(()), |target| symlink(target, &root))
            .map_err(describe_error)
    }

    /// Renames `path` into a hidden directory beside it, where no pattern of the program's finds it.
    fn move_aside(&mut self, set_name: &str, path: &Path) -> Result<()> {
        let file_name = path.file_name().unwrap_or_default();
        let build_path = |attempt: u32| {
            let directory = format!("aside-{}-{attempt}", self.job.short());
            path.with_file_name(PRIVATE_DIRECTORY).join(directory).join(file_name)
        };
        let is_free = |path: &PathBuf| path.symlink_metadata().is_err();
        let destination = (1..).map(build_path).find(is_free).expect("the range is endless");
        let rename =
            |directory| fs::create_dir_all(directory).and_then(|()| fs::rename(path, &destination));
        (destination.parent().map_or(Ok(()), rename))
            .map_err(|error| anyhow!("cannot rename {path:?} aside: {}", describe(error)))?;
        if self.moved_sets.iter().all(|(name, _)| name != set_name) {
            let relative_path = destination.strip_prefix(&self.policy.base).unwrap_or(&destination);
            self.moved_sets.push((set_name.to_owned(), relative_path.to_owned()));
        }
        Ok(())
    }

    fn move_names_aside(&mut self, names: Vec<FileName>) -> Result<()> {
        for name in names {
            let path = self.pattern.locate(self.pattern.get_outer_path(name.root.as_ref()));
            if path.symlink_metadata().is_ok() {
                self.move_aside(&name.set, &path)?;
            }
        }
        Ok(())
    }

    /// Whether `name` may be a checkpoint that follows `set`, or a torn one that a program could select.
    fn is_later(&self, name: &FileName, set: &FileSet, newest_writes: &[i64]) -> bool {
        let index = name.rank.map_or(0, |rank| rank.0 as usize);
        let chosen_numbers = &set.position.numbers;
        if index >= set.paths.len()
            || name.root == set.get_root(index)
            || self.plan.spared_names.contains(&name.set)
        {
            return false;
        }
        if self.plan.unproven_names.contains(&name.set) {
            return true;
        }
        let is_rotated = *chosen_numbers != set.position.initial_numbers;
        let is_by_number = !chosen_numbers.is_empty() && !is_rotated;
        if is_by_number && name.numbers.is_empty() && !self.policy.is_self_selecting() {
            return false;
        }
        let is_by_number = is_by_number && !name.numbers.is_empty() && !set.position.is_by_creation;
        // A program that selects the highest number would take even an earlier job's file.
        if is_by_number && (name.numbers <= *chosen_numbers || self.policy.is_self_selecting()) {
            return name.numbers > *chosen_numbers;
        }
        let is_newer =
            |time| time > newest_writes[index] || is_by_number && time == newest_writes[index];
        self.read_newest_write(&name.root).is_some_and(is_newer)
    }

    fn move_later_sets(&mut self, set: &FileSet) -> Result<()> {
        let read_newest_write =
            |index| self.read_newest_write(set.get_root(index)).unwrap_or_default();
        let newest_writes: Vec<_> = (0..set.paths.len()).map(read_newest_write).collect();
        let is_later = |name: &&FileName| self.is_later(name, set, &newest_writes);
        self.move_names_aside(self.names.iter().filter(is_later).cloned().collect())
    }

    /// Moves aside what this job has written, unless that is more than a first save or two.
    fn clear_for_fresh_start(&mut self) -> Result<()> {
        let start_time = FileRecord::new(self.policy)?.read_start_time();
        let is_own = |name: &&FileName| {
            self.plan.unproven_names.contains(&name.set)
                || start_time.is_some_and(|time| self.read_newest_write(&name.root) > Some(time))
        };
        let own_names: Vec<_> = self
            .names
            .iter()
            .filter(|name| !self.plan.spared_names.contains(&name.set))
            .filter(is_own)
            .cloned()
            .collect();
        let set_names: BTreeSet<_> = own_names.iter().map(|name| &name.set).collect();
        ensure!(
            set_names.len() <= MAX_DISCARDED_SETS,
            "the program has written {} checkpoints that match {:?}, but none is known to be \
             complete, and the job would start from zero",
            set_names.len(),
            self.policy.pattern
        );
        self.move_names_aside(own_names)
    }

    /// The resumed program may overwrite its checkpoint before it has finished another.
    fn add_copies(&self, set: &mut FileSet) {
        let Some(CopyRequest { name, may_link }) = &self.plan.copy else { return };
        let is_cancelled = AtomicBool::new(false);
        let add_copy = |index: usize| {
            let root = set.get_root(index);
            let mut member = set.members.get(index).cloned().unwrap_or_default();
            member.root = root.into();
            let has_copy = |name: &String| locate_copies(&self.pattern).join(name).exists();
            if !member.copy.as_ref().is_some_and(has_copy) {
                let request = CopyRequest { name: format!("{name}-{index}"), may_link: *may_link };
                let tree = FileTree::scan(&self.pattern.locate(root));
                let copy =
                    tree.and_then(|tree| make_copy(&self.pattern, &tree, &request, &is_cancelled));
                let copy = copy.and_then(|copy| copy.sync());
                let copy = copy.inspect_err(
                    |error| tracing::warn!(?root, %error, "cannot make a private copy"),
                );
                member.copy = copy.ok().map(|()| request.name);
            }
            Ok(member)
        };
        if !set.seals.is_empty()
            && let Ok(members) = map_members(set.paths.len(), add_copy)
        {
            set.members = members;
        }
    }

    fn format_moves(&self) -> Vec<String> {
        let format_move = |(name, path): &(String, PathBuf)| {
            let others =
                if self.policy.is_per_rank() { ", and likewise for the other ranks" } else { "" };
            format!(
                "{name:?} may be incomplete or later than the checkpoint; it is renamed aside to {path:?}{others}"
            )
        };
        self.moved_sets.iter().map(format_move).collect()
    }
}
