//! Decides whether a new version is progress, or only a copy or an amendment of an earlier state.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};

use serde::{Deserialize, Serialize};
use stanchion_protocol::{FileName, FilePosition};

/// The most names that a program may reuse in turn, as in `ck.0` and `ck.1`.
const MAX_RING_SIZE: usize = 8;
/// After so many saves in a row under another kind of name, that name is the progress.
const MAX_OTHER_SAVES: usize = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SaveOrder {
    /// Of the newest version.
    pub position: FilePosition,
    /// The roots of the newest versions, oldest first, without repeats.
    roots: VecDeque<OsString>,
    /// The last name with a lower number than its predecessor, unless progress came since.
    descending_root: Option<OsString>,
    /// The name under which the newest version was created, without its numbers.
    stem: Option<String>,
    /// The same for each save under another kind of name since then.
    other_stems: Vec<String>,
}

fn remove_digits(root: &OsStr) -> String {
    // A simulated time may be 1, 0.5 or 1e-05.
    let is_part_of_number =
        |character: char| character.is_ascii_digit() || ".e+-".contains(character);
    root.to_string_lossy().replace(is_part_of_number, "")
}

impl SaveOrder {
    /// Continues after a restored checkpoint at `root`.
    pub fn new(root: OsString, position: FilePosition) -> Self {
        // A renamed checkpoint does not show what the program's new ones are called.
        let stem = (position.numbers == position.initial_numbers).then(|| remove_digits(&root));
        Self { position, stem, roots: [root].into(), ..Self::default() }
    }

    pub fn is_newest(&self, name: &FileName) -> bool {
        self.roots.back() == Some(&name.root)
    }

    pub fn has_many_names(&self) -> bool {
        self.roots.len() > 1
    }

    /// Whether each save has a new name, so that the program overwrites none.
    pub fn has_unique_names(&self) -> bool {
        self.has_many_names() && !self.position.is_by_creation
    }

    pub fn contains(&self, name: &FileName) -> bool {
        self.roots.contains(&name.root)
    }

    /// Whether a write in place to `name` is the next save of a program that alternates between two
    /// files. In a numbered file that ranks share, it may be the part of a rank that lags behind.
    pub fn is_next_in_small_ring(&self, name: &FileName) -> bool {
        self.roots.len() == 2
            && self.roots[0] == name.root
            && (name.rank.is_some() || name.numbers.is_empty())
    }

    /// Whether `name` is one of the two newest.
    pub fn is_recent(&self, name: &FileName) -> bool {
        self.roots.iter().rev().take(2).any(|root| *root == name.root)
    }

    fn follows_by_name(&self, name: &FileName) -> bool {
        let follows = |previous: &Vec<f64>| previous.is_empty() || name.numbers > *previous;
        self.is_newest(name)
            || follows(&self.position.numbers)
            || follows(&self.position.initial_numbers)
    }

    /// Whether `name`, which is numbered no higher than the newest, shows that numbers do not rise.
    fn breaks_number_order(&mut self, name: &FileName) -> bool {
        let closes_ring =
            self.roots.len() <= MAX_RING_SIZE && self.roots.front() == Some(&name.root);
        let wraps_around = !self.roots.contains(&name.root)
            && match (&self.position.numbers[..], &name.numbers[..]) {
                // The program may have begun, or been resumed, in the middle of a ring.
                ([previous], [0.0]) => *previous < MAX_RING_SIZE as f64,
                ([previous], [1.0]) => *previous <= 3.0,
                _ => false,
            };
        let previous_root = self.descending_root.replace(name.root.clone());
        closes_ring || wraps_around || previous_root.is_some_and(|root| root != name.root)
    }

    fn is_progress(&mut self, name: &FileName) -> bool {
        let stem = remove_digits(&name.root);
        let is_numbered =
            !self.position.numbers.is_empty() || !self.position.initial_numbers.is_empty();
        let has_same_stem = self.stem.as_ref().is_none_or(|known| *known == stem)
            || self.roots.back().is_some_and(|root| remove_digits(root) == stem);
        if has_same_stem || !is_numbered || self.position.is_by_creation && !name.numbers.is_empty()
        {
            if !self.follows_by_name(name) && name.numbers != self.position.numbers {
                self.position.is_by_creation |= self.breaks_number_order(name);
                return self.position.is_by_creation;
            }
            return self.follows_by_name(name);
        }
        // A name such as `best`, `last` or `top10` is no progress beside numbered ones, unless the
        // program goes on writing only those.
        self.other_stems.push(stem.clone());
        self.position.is_by_creation |= self.other_stems.len() >= 2 * MAX_OTHER_SAVES;
        self.other_stems.len() >= 2 * MAX_OTHER_SAVES
            || self.other_stems.iter().filter(|other| **other == stem).count() >= MAX_OTHER_SAVES
    }

    /// Returns true, and makes `name` the newest, if its new version is progress.
    pub fn advance(&mut self, name: &FileName) -> bool {
        if !self.is_progress(name) {
            return false;
        }
        let FilePosition { numbers, initial_numbers, .. } = &mut self.position;
        self.stem = Some(remove_digits(&name.root));
        self.other_stems.clear();
        (*numbers, *initial_numbers) = (name.numbers.clone(), name.numbers.clone());
        self.descending_root = None;
        self.roots.retain(|root| *root != name.root);
        self.roots.push_back(name.root.clone());
        if self.roots.len() > MAX_RING_SIZE + 1 {
            self.roots.pop_front();
        }
        true
    }

    pub fn rename(&mut self, old_name: &FileName, name: &FileName) {
        if self.is_newest(old_name) {
            self.position.numbers = name.numbers.clone();
            self.roots.retain(|root| *root != name.root);
            self.roots.pop_back();
            self.roots.push_back(name.root.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the names that count as progress.
    fn select_progress(names: &str) -> String {
        let mut order = SaveOrder::default();
        let is_progress = |text: &&str| {
            let numbers = text.split('-').filter_map(|part| part.parse().ok()).collect();
            let (path, root, set) = (text.into(), text.into(), text.to_string());
            order.advance(&FileName { path, root, set, rank: None, numbers })
        };
        names.split(' ').filter(is_progress).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn copies_and_amendments_are_not_progress() {
        assert_eq!(select_progress("ck-1 ck-2 best ck-3 best ck-2 ck-4"), "ck-1 ck-2 ck-3 ck-4");
        assert_eq!(select_progress("ck-1 best-1 ck-2 best-1 ck-3 best-1"), "ck-1 ck-2 ck-3");
        assert_eq!(select_progress("ck-1 top-99 ck-2 top-99 ck-3"), "ck-1 ck-2 ck-3");
        assert_eq!(select_progress("0.125 0.5 1 1.0625"), "0.125 0.5 1 1.0625");
    }

    #[test]
    fn creation_order_decides_for_reused_or_descending_names() {
        assert_eq!(select_progress("ck-0 ck-1 ck-0 ck-1 ck-0"), "ck-0 ck-1 ck-0 ck-1 ck-0");
        assert_eq!(select_progress("ck-1 ck-0 ck-1"), "ck-1 ck-0 ck-1");
        assert_eq!(select_progress("ck-1 last last last last ck-5"), "ck-1 last last ck-5");
        assert_eq!(select_progress("a b a b"), "a b a b");
        assert_eq!(select_progress("loss-9 loss-7 loss-6 loss-2"), "loss-9 loss-6 loss-2");
    }
}
