//! A snapshot's file: a line of JSON that says what it is, and then its bytes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};
use stanchion_protocol::{CheckpointId, Rank};

use super::snapshot::{Seal, Sealing, Snapshot};

const LONGEST_HEADER: u64 = 1024;
const SAMPLES: u64 = 16;
const SAMPLE: u64 = 16 << 10;
const WRITE_BEHIND: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    checkpoint: CheckpointId,
    rank: Rank,
    seal: Seal,
    lz4: bool,
}

/// Compression is worth its time where samples shrink to half.
fn compresses_well(snapshot: &Snapshot) -> io::Result<bool> {
    let mut samples = Vec::new();
    if snapshot.size >= SAMPLES * SAMPLE {
        for nth in 0..SAMPLES {
            snapshot
                .reader(snapshot.size / SAMPLES * nth)
                .take(SAMPLE)
                .read_to_end(&mut samples)?;
        }
    }
    Ok(lz4_flex::block::compress(&samples).len() * 2 < samples.len())
}

/// Has the disk write while more is coming, and keeps the file out of the page cache, whose fresh
/// pages cost several times the copy.
struct WriteBehind<'a> {
    file: &'a File,
    waiting: usize,
}

impl Write for WriteBehind<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.waiting >= WRITE_BEHIND {
            // It starts the writing of dirty pages, and frees those that have been written.
            _ = fadvise(self.file, 0, None, Advice::DontNeed);
            self.waiting = 0;
        }
        self.file.write(bytes).inspect(|count| self.waiting += count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn write(
    snapshot: &Snapshot,
    checkpoint: CheckpointId,
    rank: Rank,
    file: &File,
) -> io::Result<()> {
    let lz4 = compresses_well(snapshot)?;
    let header = |seal| serde_json::to_string(&Header { checkpoint, rank, seal, lz4 });
    let mut target = WriteBehind { file, waiting: 0 };
    // Another thread is still making the seal, so a blank one keeps its place.
    target.write_all((header(Seal::new(snapshot.size, 0))? + "\n").as_bytes())?;
    if lz4 {
        let frames = FrameInfo::new().block_size(BlockSize::Max256KB);
        snapshot.copy_to(FrameEncoder::with_frame_info(frames, target))?.finish()?;
    } else {
        snapshot.copy_to(target)?;
    }
    file.write_all_at(header(snapshot.seal().clone())?.as_bytes(), 0)
}

/// Passes the file's snapshot through `sealing`, and gives the seal that it should have.
fn unpack(
    path: &Path,
    id: CheckpointId,
    rank: Rank,
    sealing: &mut Sealing<impl Write>,
) -> io::Result<Seal> {
    let invalid = |why: &str| io::Error::new(io::ErrorKind::InvalidData, why);
    let (mut file, mut line) = (BufReader::new(File::open(path)?), Vec::new());
    (&mut file).take(LONGEST_HEADER).read_until(b'\n', &mut line)?;
    let header: Header =
        serde_json::from_slice(&line).map_err(|_| invalid("its header is damaged"))?;
    if (header.checkpoint, header.rank) != (id, rank) {
        return Err(invalid("it belongs to another checkpoint or rank"));
    }
    let bytes: Box<dyn Read> =
        if header.lz4 { Box::new(FrameDecoder::new(file)) } else { Box::new(file) };
    sealing.pass_all(bytes.take(header.seal.size.saturating_add(1)))?;
    Ok(header.seal)
}

pub fn read(path: &Path, id: CheckpointId, rank: Rank) -> io::Result<Snapshot> {
    let mut copy = Snapshot::begin_copy()?;
    let seal = unpack(path, id, rank, &mut copy)?;
    Snapshot::copied(copy, seal)
}

pub fn verify(path: &Path, id: CheckpointId, rank: Rank) -> io::Result<()> {
    let mut sealing = Sealing::new(io::sink());
    let seal = unpack(path, id, rank, &mut sealing)?;
    sealing.check(&seal).map(drop)
}
