//! Which files in a `checkpoint-NNNNNN` directory Stanchion wrote. Programs choose such names too,
//! so only a file's contents can prove it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::directory::MANIFEST;
use super::manifest::Manifest;

/// How each manifest and each snapshot names its checkpoint, within [`HEADER_LENGTH`] bytes.
const SIGNATURE: &[u8] = br#""checkpoint":{"seq":"#;
const HEADER_LENGTH: u64 = 64;

/// The entries of one directory, by what their names suggest.
#[derive(Default)]
pub struct Contents {
    manifest: Option<PathBuf>,
    snapshots: Vec<PathBuf>,
    /// Unfinished manifests and snapshots, whose names end in a random id.
    drafts: Vec<PathBuf>,
    other_count: usize,
}

fn is_snapshot_name(name: &str) -> bool {
    name.strip_prefix("rank-").is_some_and(|rank| rank.parse::<u32>().is_ok())
}

fn is_draft_name(name: &str) -> bool {
    name.split_once('.').is_some_and(|(stem, id)| {
        (stem == MANIFEST || is_snapshot_name(stem)) && uuid::Uuid::try_parse(id).is_ok()
    })
}

pub fn has_signature(path: &Path) -> bool {
    let mut header = Vec::new();
    _ = File::open(path).and_then(|file| file.take(HEADER_LENGTH).read_to_end(&mut header));
    memchr::memmem::find(&header, SIGNATURE).is_some()
}

impl Contents {
    pub fn read(directory: &Path) -> io::Result<Self> {
        let mut contents = Self::default();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let is_file = entry.path().is_file();
            match entry.file_name().to_str().filter(|_| is_file).unwrap_or_default() {
                MANIFEST => contents.manifest = Some(entry.path()),
                name if is_snapshot_name(name) => contents.snapshots.push(entry.path()),
                name if is_draft_name(name) => contents.drafts.push(entry.path()),
                _ => contents.other_count += 1,
            }
        }
        Ok(contents)
    }

    pub fn entry_count(&self) -> usize {
        self.manifest.iter().len() + self.snapshots.len() + self.drafts.len() + self.other_count
    }

    /// Returns true if the directory is a checkpoint, or could be one that is damaged beyond proof.
    pub fn may_be_checkpoint(&self) -> bool {
        self.other_count == 0 && self.entry_count() > 0 || !self.list_own_files().is_empty()
    }

    /// Returns the files that Stanchion provably wrote, with the manifest last.
    pub fn list_own_files(&self) -> Vec<&PathBuf> {
        let read_manifest = |path| Manifest::parse(&fs::read_to_string(path).ok()?).ok();
        let owns_snapshots =
            self.manifest.as_ref().and_then(read_manifest).is_some_and(|it| it.files.is_none())
                || self.snapshots.iter().any(|path| has_signature(path));
        let snapshots = self.snapshots.iter().filter(|_| owns_snapshots);
        let manifest = self.manifest.iter().filter(|path| owns_snapshots || has_signature(path));
        self.drafts.iter().chain(snapshots).chain(manifest).collect()
    }
}
