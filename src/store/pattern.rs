//! Which files are a program's checkpoints: a shell pattern, with `{rank}` where each rank writes one.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use glob::MatchOptions;
use stanchion_protocol::{FileName, FilePolicy, RANK_MARK, Rank};

/// As in a shell.
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

pub struct Pattern {
    base: PathBuf,
    /// `/`, or empty.
    pub root: PathBuf,
    whole: glob::Pattern,
    /// One for each step of a path, with any number in the place of the rank's.
    levels: Vec<glob::Pattern>,
    /// The same steps as the user wrote them.
    steps: Vec<String>,
}

/// Holds Stanchion's own files beside the program's, and never matches.
pub const PRIVATE_DIRECTORY: &str = ".stanchion";
const WILDCARDS: [char; 3] = ['*', '?', '['];

impl Pattern {
    pub fn new(policy: &FilePolicy) -> Result<Self> {
        let text = &policy.pattern;
        ensure!(text.matches(RANK_MARK).count() < 2, "{RANK_MARK} may stand in it only once");
        ensure!(!text.contains("**"), "** is not understood; write */ for each directory");
        ensure!(
            !text.replace(RANK_MARK, "").contains('{'),
            "{RANK_MARK} is all that may stand in braces"
        );
        let path = Path::new(text);
        ensure!(path.file_name().is_some(), "it must name files or directories, as in 'restart.*'");
        let parse = |text: &str| glob::Pattern::new(text).map_err(|error| anyhow!(error.msg));
        let steps = path.components().filter(|step| *step != Component::CurDir);
        let level = |step: Component| {
            parse(
                &step.as_os_str().to_string_lossy().replace(RANK_MARK, "[0-9]*").replace("**", "*"),
            )
        };
        Ok(Self {
            base: policy.base.clone().into(),
            root: if path.has_root() { "/" } else { "" }.into(),
            whole: parse(&steps.clone().collect::<PathBuf>().to_string_lossy())?,
            steps: (steps.clone().filter(|step| *step != Component::RootDir))
                .map(|step| step.as_os_str().to_string_lossy().into_owned())
                .collect(),
            levels: steps
                .filter(|step| *step != Component::RootDir)
                .map(level)
                .collect::<Result<_>>()?,
        })
    }

    /// Where a path that is spelled like the pattern leads.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.base.join(path)
    }

    /// Whether the last step is a fixed name in directories that a wildcard matches, as in
    /// `step-*/index`. All of such a directory is the checkpoint, unless it holds a file for each rank.
    fn has_fixed_last_step(&self) -> bool {
        matches!(&self.steps[..], [.., parent, last] if parent.contains(WILDCARDS) && !last.contains(WILDCARDS))
    }

    fn get_marker(&self) -> Option<&str> {
        let last = self.steps.last().map(String::as_str);
        last.filter(|last| self.has_fixed_last_step() && !last.contains(RANK_MARK))
    }

    /// The depth of the directories that hold each [`FileName::root`].
    pub fn get_root_depth(&self) -> usize {
        self.levels.len() - 1 - usize::from(self.get_marker().is_some())
    }

    /// Returns the directory that a program would take for the checkpoint of which `root` is a part.
    pub fn get_outer_path<'a>(&self, root: &'a Path) -> &'a Path {
        let is_in_directory = self.has_fixed_last_step() && self.get_marker().is_none();
        root.parent().filter(|_| is_in_directory).unwrap_or(root)
    }

    /// Returns the deepest directory that every match lies in.
    pub fn locate_fixed_directory(&self) -> PathBuf {
        let is_fixed = |step: &&String| !step.contains(WILDCARDS) && !step.contains(RANK_MARK);
        let steps = self.steps[..self.get_root_depth()].iter().take_while(is_fixed);
        self.locate(self.root.join(steps.collect::<PathBuf>()))
    }

    pub fn as_str(&self) -> &str {
        self.whole.as_str()
    }

    /// Returns what precedes the first wildcard of the pattern `text`, and what follows the last.
    fn split_fixed_ends(text: &str) -> (&str, &str) {
        let start = text.find(WILDCARDS).unwrap_or(text.len());
        let end = text.rfind(['*', '?', ']']).map_or(text.len(), |index| index + 1);
        (&text[..start], &text[end.max(start)..])
    }

    /// Whether a path may match both this pattern and `other`, which is spelled like [`Self::as_str`].
    pub fn may_overlap(&self, other: &str) -> bool {
        let [own, other] = [self.as_str(), other].map(|text| text.replace(RANK_MARK, "[0-9]*"));
        let matches = |pattern: &str, path: &str| {
            let pattern = glob::Pattern::new(&pattern.replace("**", "*"));
            pattern.is_ok_and(|pattern| pattern.matches_with(path, OPTIONS))
        };
        if !own.contains(WILDCARDS) || !other.contains(WILDCARDS) {
            return matches(&own, &other) || matches(&other, &own);
        }
        let [(own_start, own_end), (start, end)] =
            [&own, &other].map(|text| Self::split_fixed_ends(text));
        own.matches('/').count() == other.matches('/').count()
            && (own_start.starts_with(start) || start.starts_with(own_start))
            && (own_end.ends_with(end) || end.ends_with(own_end))
    }

    pub fn fits(&self, depth: usize, name: &OsStr) -> bool {
        name != PRIVATE_DIRECTORY
            && self.levels[depth].matches_with(&name.to_string_lossy(), OPTIONS)
    }

    /// What may be a match, or lead to one, in a directory of this depth.
    pub fn entries(&self, dir: &Path, depth: usize) -> Vec<PathBuf> {
        let level = self.levels[depth].as_str();
        if !level.contains(WILDCARDS) {
            return Some(dir.join(level))
                .filter(|path| self.locate(path).symlink_metadata().is_ok())
                .into_iter()
                .collect();
        }
        let entries = std::fs::read_dir(self.locate(dir)).into_iter().flatten().flatten();
        let names = entries.map(|entry| entry.file_name());
        names.filter(|name| self.fits(depth, name)).map(|name| dir.join(name)).collect()
    }

    /// Returns the name of the checkpoint whose [`FileName::root`] is `root`, if that matches.
    pub fn parse_root(&self, root: &Path) -> Option<FileName> {
        let path = self.get_marker().map_or(root.to_owned(), |marker| root.join(marker));
        let text = path.to_string_lossy();
        let fits = |set: &str| self.whole.matches_with(set, OPTIONS);
        let (set, rank) = match self.whole.as_str().contains(RANK_MARK) {
            false => (fits(&text).then(|| text.to_string())?, None),
            true => numbers(&text).find_map(|(start, end)| {
                let set = [&text[..start], RANK_MARK, &text[end..]].concat();
                let rank = text[start..end].parse().ok().filter(|_| fits(&set))?;
                Some((set, Some(Rank(rank))))
            })?,
        };
        let (start, end) = Self::split_fixed_ends(self.as_str());
        let variable_part = set.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
        let numbers = parse_numbers(variable_part.unwrap_or_default());
        // A program would take it for an option.
        let is_dashed = path.as_os_str().as_bytes().starts_with(b"-");
        let prefix = Path::new(if is_dashed { "." } else { "" });
        let (path, root) = (prefix.join(&path).into(), prefix.join(root).into());
        Some(FileName { path, root, set, rank, numbers })
    }

    /// Returns the checkpoints that are there now, complete or not.
    pub fn list(&self) -> Vec<FileName> {
        let mut paths = vec![self.root.clone()];
        for depth in 0..=self.get_root_depth() {
            paths = paths.iter().flat_map(|dir| self.entries(dir, depth)).collect();
        }
        // A directory without its marker is a torn checkpoint only if it is numbered like one.
        let is_checkpoint = |name: &FileName| {
            name.path == name.root
                || self.locate(&name.path).exists()
                || !name.numbers.is_empty() && self.locate(&name.root).is_dir()
        };
        paths.iter().filter_map(|path| self.parse_root(path)).filter(is_checkpoint).collect()
    }
}

/// Returns `text` as one decimal number, such as a simulated time, or else each integer in it.
fn parse_numbers(text: &str) -> Vec<f64> {
    let number = text.trim_matches(|character: char| !character.is_ascii_digit());
    match number.parse() {
        Ok(number) => vec![number],
        Err(_) => numbers(text).filter_map(|(start, end)| text[start..end].parse().ok()).collect(),
    }
}

/// Where each run of digits starts and ends.
fn numbers(text: &str) -> impl Iterator<Item = (usize, usize)> {
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let spans = runs.scan(0, |end, run| Some((std::mem::replace(end, *end + run.len()), *end)));
    spans.filter(|(start, _)| text.as_bytes()[*start].is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pattern: &str) -> Pattern {
        let (base, pattern) = ("/".into(), pattern.into());
        Pattern::new(&FilePolicy { base, pattern, ..FilePolicy::default() }).unwrap()
    }

    fn name(pattern: &str, path: &str) -> Option<(String, Option<u32>)> {
        let name = parse(pattern).parse_root(Path::new(path))?;
        Some((name.set, name.rank.map(|rank| rank.0)))
    }

    #[test]
    fn numbers_come_from_the_part_that_wildcards_match() {
        let parse_numbers =
            |pattern, root| parse(pattern).parse_root(Path::new(root)).unwrap().numbers;
        assert_eq!(parse_numbers("run2-1.restart*", "run2-1.restart"), [0.0; 0]);
        assert_eq!(parse_numbers("processor{rank}/*/p", "processor3/0.125"), [0.125]);
        assert_eq!(parse_numbers("*", "1e-05"), [0.00001]);
        assert_eq!(parse_numbers("*.ckpt", "epoch=3-step=128.ckpt"), [3.0, 128.0]);
        assert_eq!(parse_numbers("ck.*.{rank}", "ck.100.3"), [100.0]);
    }

    #[test]
    fn patterns_overlap_unless_their_fixed_parts_differ() {
        for (first, second) in
            [("*.restart", "rate*"), ("ck", "ck"), ("ck.{rank}", "ck.*"), ("ck", "c?")]
        {
            assert!(parse(first).may_overlap(second), "{first} {second}");
        }
        for (first, second) in [("a-*", "b-*"), ("ck", "ck2"), ("*.a", "*.b"), ("a/*", "*")] {
            assert!(!parse(first).may_overlap(second), "{first} {second}");
        }
    }

    #[test]
    fn the_rank_is_told_from_the_other_numbers() {
        assert_eq!(name("ck.*.{rank}", "ck.100.3"), Some(("ck.100.{rank}".into(), Some(3))));
        assert_eq!(name("./r{rank}/é*", "r0012/é7"), Some(("r{rank}/é7".into(), Some(12))));
        assert_eq!(name("/a/../ck*", "/a/../ck1"), Some(("/a/../ck1".into(), None)));
        assert_eq!(name("ck.{rank}", "ck.base"), None);
        assert_eq!(name("ck.{rank}", "ck.99999999999"), None);
        assert_eq!(name("*", ".hidden"), None);
    }
}
