//! `stanchion checkpoints`: what a directory holds.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde::Serialize;
use stanchion_protocol::{CheckpointId, Seq};

use super::table;
use crate::store::directory::{Directory, Folder};

#[derive(Args)]
pub struct Checkpoints {
    dir: PathBuf,
    /// Read every snapshot and check its checksum; fail if a checkpoint is damaged
    #[arg(long)]
    verify: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    checkpoint: Seq,
    state: &'static str,
    name: Option<String>,
    ranks: Option<u32>,
    bytes: u64,
    written: Option<String>,
    problem: Option<String>,
}

impl Checkpoints {
    fn inspect(&self, directory: &Directory, folder: Folder, undone: &[CheckpointId]) -> Row {
        let manifest = Some(folder)
            .filter(|folder| !folder.is_partial)
            .map(|folder| directory.manifest(folder.seq));
        let (state, problem) = match &manifest {
            None => ("partial", None),
            Some(Err(error)) => ("damaged", Some(format!("{error:#}"))),
            Some(Ok(manifest)) if undone.contains(&manifest.checkpoint) => ("undone", None),
            Some(Ok(_)) if !self.verify => ("durable", None),
            Some(Ok(manifest)) => match directory.verify(manifest) {
                Ok(()) => ("verified", None),
                Err(error) => ("damaged", Some(format!("{error:#}"))),
            },
        };
        let manifest = manifest.and_then(Result::ok);
        Row {
            checkpoint: folder.seq,
            state,
            ranks: manifest.as_ref().map(|manifest| manifest.ranks()),
            bytes: match manifest.as_ref().and_then(|manifest| manifest.files.as_ref()) {
                Some((_, set)) => set.seals.iter().map(|seal| seal.bytes).sum(),
                None => directory.bytes(folder),
            },
            written: manifest
                .as_ref()
                .map(|manifest| humantime::format_rfc3339_seconds(manifest.time()).to_string()),
            name: manifest.map(|manifest| manifest.name),
            problem,
        }
    }

    pub fn run(self) -> Result<()> {
        let directory = Directory(self.dir.clone());
        let undone = directory.read_undone()?;
        let rows: Vec<_> = directory
            .folders()?
            .into_iter()
            .map(|folder| self.inspect(&directory, folder, &undone))
            .collect();
        if self.json {
            table::print_json(&rows)?;
        } else {
            let cells = |row: &Row| {
                let ranks = row.ranks.map(|ranks| ranks.to_string());
                let [name, ranks, written] = [&row.name, &ranks, &row.written]
                    .map(|cell| cell.clone().unwrap_or("-".into()));
                let (size, problem) =
                    (ByteSize(row.bytes).to_string(), row.problem.clone().unwrap_or_default());
                [row.checkpoint.to_string(), row.state.into(), name, ranks, size, written, problem]
            };
            table::print(
                ["CHECKPOINT", "STATE", "JOB", "RANKS", "SIZE", "WRITTEN", ""],
                rows.iter().map(cells),
            )?;
        }
        let damaged: Vec<_> = rows
            .iter()
            .filter(|row| row.problem.is_some())
            .map(|row| row.checkpoint.to_string())
            .collect();
        ensure!(!self.verify || damaged.is_empty(), "damaged: checkpoint {}", damaged.join(", "));
        Ok(())
    }
}
