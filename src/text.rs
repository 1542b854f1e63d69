//! Text that users write: reading it within limits, and quoting it in messages.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    read_checked_text(path, limit_mib, |_| Ok(()))
}

/// The same, but `check_start` can refuse the file by its first MiB, before the rest is read.
pub fn read_checked_text(
    path: &Path,
    limit_mib: u64,
    check_start: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<String> {
    let (name, limit) = (path.display(), limit_mib << 20);
    let describe_error = || format!("cannot read {name}");
    let (mut file, mut bytes) =
        (File::open(path).with_context(describe_error)?.take(limit + 1), Vec::new());
    (&mut file).take(1 << 20).read_to_end(&mut bytes).with_context(describe_error)?;
    check_start(&bytes)?;
    file.read_to_end(&mut bytes).with_context(describe_error)?;
    ensure!(bytes.len() as u64 <= limit, "{name} is larger than the limit of {limit_mib} MiB");
    ensure!(!bytes.contains(&0), "{name} is not UTF-8 text; save it as UTF-8");
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// From 1, however lines end, and without byte order marks.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    (1..).zip(lines.map(|line| line.trim_start_matches('\u{feff}')))
}

/// Scripts clear a variable by emptying it, so an empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// `NAME` and `VALUE` of `NAME=VALUE`.
pub fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
}

pub fn number(what: &str, text: &str, range: RangeInclusive<u32>) -> Result<u32> {
    text.trim().parse().ok().filter(|number| range.contains(number)).with_context(|| {
        let (least, most) = (range.start(), range.end());
        format!("{what} must be a whole number from {least} to {most}, not {}", quoted(text))
    })
}

/// A user's text for a message: short, and with no control characters.
pub fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(60).collect();
    format!("`{}{}`", shown.escape_debug(), if shown.len() < text.len() { "..." } else { "" })
}
