//! How the command of a job that resumes differs from the one that wrote the checkpoint.

use std::path::Path;

/// The arguments that only one of two commands has.
#[derive(Debug, PartialEq)]
pub struct CommandChange {
    removed: Vec<String>,
    added: Vec<String>,
    /// The executable, or the script or input that it is given first, is another.
    pub is_other_program: bool,
}

/// Returns the names of the executable, and of the first later argument that names a module or a
/// file in `directory`. Wrappers and interpreters take their program there.
fn identify_program<'a>(command: &'a [String], directory: &Path) -> [Option<&'a str>; 2] {
    let is_program = |pair: &&[String; 2]| pair[0] == "-m" || directory.join(&pair[1]).is_file();
    let script = command.array_windows().find(is_program).map(|[_, script]| script);
    [command.first(), script].map(|path| path.and_then(|path| path.rsplit('/').next()))
}

impl CommandChange {
    /// Returns `None` if the commands are equal. Relative paths in them begin at `directory`.
    pub fn compute(old: &[String], new: &[String], directory: &Path) -> Option<Self> {
        if old == new {
            return None;
        }
        // A value means little without the option before it.
        let subtract = |command: &[String], other: &[String]| {
            let is_shared = |index: usize| match index.checked_sub(1) {
                Some(previous)
                    if command[previous].starts_with('-') && !command[index].starts_with('-') =>
                {
                    other.windows(2).any(|pair| pair == &command[previous..=index])
                }
                _ => other.contains(&command[index]),
            };
            let is_listed = |index: &usize| {
                let is_option_of_value =
                    command[*index].starts_with('-') && index + 1 < command.len();
                !is_shared(*index)
                    || is_option_of_value
                        && !is_shared(index + 1)
                        && !command[index + 1].starts_with('-')
            };
            (0..command.len())
                .filter(is_listed)
                .map(|index| command[index].clone())
                .collect::<Vec<_>>()
        };
        let (mut removed, mut added) = (subtract(old, new), subtract(new, old));
        if removed.is_empty() && added.is_empty() {
            (removed, added) = (old.to_vec(), new.to_vec());
        }
        let ([old_executable, old_script], [executable, script]) =
            (identify_program(old, directory), identify_program(new, directory));
        let has_other_script = script.is_some() && old_script.is_some() && script != old_script;
        Some(Self {
            removed,
            added,
            is_other_program: executable != old_executable || has_other_script,
        })
    }
}

impl std::fmt::Display for CommandChange {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.removed.join(" "), self.added.join(" ")) {
            (removed, added) if removed.is_empty() => write!(f, "without {added:?}"),
            (removed, added) if added.is_empty() => {
                write!(f, "with {removed:?}, which this job lacks")
            }
            (removed, added) => write!(f, "with {removed:?}, where this job has {added:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_are_told_from_arguments_and_differences_are_named() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["a.py", "b.py"] {
            std::fs::write(directory.path().join(name), "").unwrap();
        }
        for (old, new, is_other_program, message) in [
            ("./sums", "./products", true, r#"with "./sums", where this job has "./products""#),
            ("python a.py", "python b.py", true, r#"with "a.py", where this job has "b.py""#),
            ("python -m a", "python -m b", true, r#"with "-m a", where this job has "-m b""#),
            ("/old/x -n 1", "/new/x -n 1", false, r#"with "/old/x", where this job has "/new/x""#),
            (
                "x --a 1 --b 2",
                "x --a 2 --b 2",
                false,
                r#"with "--a 1", where this job has "--a 2""#,
            ),
            ("python a.py", "python a.py -v", false, r#"without "-v""#),
            ("x 1 2", "x 2 1", false, r#"with "x 1 2", where this job has "x 2 1""#),
        ] {
            let [old, new] = [old, new].map(|line| shlex::split(line).unwrap());
            let change = CommandChange::compute(&old, &new, directory.path()).unwrap();
            assert_eq!(
                (change.is_other_program, &*change.to_string()),
                (is_other_program, message)
            );
        }
    }
}
