//! The file that asks a program for a checkpoint, and whether the program has looked at it.
//!
//! It is a symbolic link to a hidden, empty file, since following a link updates the link's access
//! time while `stat` and `access` leave no trace on a file. A note in the directory `notes` says
//! which one was made, so that whoever outlives the head can remove it, and never takes the user's
//! own for it.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT};
use serde::{Deserialize, Serialize};
use stanchion_actors::head::Lookup;

use super::image::describe;

const NOTE: &str = "request";
/// File systems on which every lookup reaches the inode. Network clients follow a link from their cache.
const LOCAL_FILE_SYSTEMS: [u32; 7] = [
    0xef53,      // ext2, ext3 and ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x0102_1994, // tmpfs
    0x794c_7630, // overlayfs
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
];

#[derive(Serialize, Deserialize)]
struct Note {
    path: OsString,
    /// The empty file, if `path` is a link to it.
    target: Option<OsString>,
    /// Of `path` and of the file that it leads to.
    stamps: [Stamp; 2],
    directory_access_time: (i64, i64),
    /// Set once the request is withdrawn. A new head may repeat the withdrawal.
    lookup: Option<Lookup>,
}

type Stamp = (u64, u64, i64, i64);

fn compute_stamp(metadata: io::Result<Metadata>) -> Stamp {
    metadata.map(|it| (it.ino(), it.len(), it.mtime(), it.mtime_nsec())).unwrap_or_default()
}

fn read_stamps(path: &Path, target: Option<&OsString>) -> [Stamp; 2] {
    [path, target.map_or(path, Path::new)].map(|path| compute_stamp(path.symlink_metadata()))
}

fn read_directory_access_time(path: &Path) -> (i64, i64) {
    let metadata = path.parent().and_then(|directory| directory.metadata().ok());
    metadata.map(|metadata| (metadata.atime(), metadata.atime_nsec())).unwrap_or_default()
}

fn read_note(notes: &Path) -> Option<Note> {
    serde_json::from_slice(&fs::read(notes.join(NOTE)).ok()?).ok()
}

fn reset_access_time(link: &Path) -> io::Result<()> {
    let [last_access, last_modification] =
        [0, UTIME_OMIT].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
    let times = Timestamps { last_access, last_modification };
    Ok(rustix::fs::utimensat(CWD, link, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Makes `path` a link whose access time shows a lookup, and returns its target. Returns `None`
/// where access times cannot show that.
fn make_link(path: &Path) -> io::Result<Option<PathBuf>> {
    let target_name = format!(".stanchion-request-{}", uuid::Uuid::new_v4().simple());
    let target = path.with_file_name(&target_name);
    let draft = target.with_extension("link");
    let file_system = rustix::fs::fstatfs(File::create_new(&target)?)?.f_type as u32;
    let test_link = || {
        symlink(&target_name, &draft)?;
        reset_access_time(&draft)?;
        draft.metadata()?;
        let shows_lookup = draft.symlink_metadata()?.atime() != 0;
        reset_access_time(&draft)?;
        io::Result::Ok(shows_lookup)
    };
    let is_usable = LOCAL_FILE_SYSTEMS.contains(&file_system) && test_link().unwrap_or(false);
    let is_linked = is_usable && fs::hard_link(&draft, path).is_ok();
    _ = fs::remove_file(&draft);
    if !is_linked {
        fs::remove_file(&target)?;
    }
    Ok(is_linked.then_some(target))
}

pub fn make(notes: &Path, path: &Path) -> Result<()> {
    // An earlier head may have got this far.
    if read_note(notes).is_some_and(|note| read_stamps(path, note.target.as_ref()) == note.stamps) {
        return Ok(());
    }
    _ = fs::remove_file(notes.join(NOTE));
    let make = || {
        let target = make_link(path)?.map(OsString::from);
        let own_stamp = match target {
            Some(_) => compute_stamp(path.symlink_metadata()),
            None => compute_stamp(File::create_new(path)?.metadata()),
        };
        let target_stamp =
            target.as_ref().map_or(own_stamp, |target| compute_stamp(fs::metadata(target)));
        let directory_access_time = read_directory_access_time(path);
        let note = Note {
            path: path.into(),
            target,
            stamps: [own_stamp, target_stamp],
            directory_access_time,
            lookup: None,
        };
        fs::write(notes.join(NOTE), serde_json::to_vec(&note)?)
            .inspect_err(|_| _ = remove_files(&note))
    };
    make().map_err(|error| anyhow!("cannot make {path:?}: {}", describe(error)))
}

/// Removes what `note` describes, unless the user has changed it.
fn remove_files(note: &Note) -> io::Result<()> {
    let path = Path::new(&note.path);
    let [own_stamp, target_stamp] = read_stamps(path, note.target.as_ref());
    let is_own_name = own_stamp == note.stamps[0];
    let result = match &note.target {
        // The user has written to it through the link.
        Some(target) if target_stamp != note.stamps[1] && is_own_name => fs::rename(target, path),
        Some(target) if is_own_name => fs::remove_file(path).and(fs::remove_file(target)),
        Some(target) => fs::remove_file(target),
        None if is_own_name => fs::remove_file(path),
        None => Ok(()),
    };
    result.or_else(|error| (error.kind() == io::ErrorKind::NotFound).then_some(()).ok_or(error))
}

/// Removes the request, and returns whether the program has seen it. With `only_if_seen`, one that
/// it has certainly not seen stays.
pub fn withdraw(notes: &Path, only_if_seen: bool) -> Result<Lookup> {
    let Some(note) = read_note(notes) else { return Ok(Lookup::Unseen) };
    if let Some(lookup) = note.lookup {
        return Ok(lookup);
    }
    let path = Path::new(&note.path);
    let is_in_place = read_stamps(path, note.target.as_ref()) == note.stamps;
    // The descriptor shows a lookup that comes just before the removal.
    let link =
        rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    let read_lookup = || match link.as_ref().ok().and_then(|link| rustix::fs::fstat(link).ok()) {
        Some(_) if is_in_place && note.target.is_none() => Lookup::Unknown,
        Some(status) if is_in_place && status.st_atime == 0 => {
            // A program may find the name in a listing.
            let is_listed = read_directory_access_time(path) != note.directory_access_time;
            if is_listed { Lookup::Unknown } else { Lookup::Unseen }
        }
        _ => Lookup::Seen,
    };
    if only_if_seen && read_lookup() == Lookup::Unseen {
        return Ok(Lookup::Unseen);
    }
    remove_files(&note).map_err(|error| anyhow!("cannot remove {path:?}: {}", describe(error)))?;
    let lookup = read_lookup();
    // Without this record a repeat finds the file gone, and takes it for seen.
    _ = fs::write(notes.join(NOTE), serde_json::to_vec(&Note { lookup: Some(lookup), ..note })?);
    Ok(lookup)
}
