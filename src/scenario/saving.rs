//! The keys of `[workload]` that describe how a program writes its own restart files.

use std::time::Duration;

use anyhow::Result;

use super::table::Table;

pub const KEYS: [&str; 4] = ["save-style", "save-fields", "save-time", "stop-status"];

/// How each save relates to the files of the previous ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SaveStyle {
    Numbered,
    /// Numbered, and the previous file is deleted afterwards.
    NewestOnly,
    Alternating,
    Overwritten,
    /// Written under a temporary name, and renamed over the only file.
    Renamed,
}

#[derive(Clone, Debug)]
pub struct Saving {
    pub style: SaveStyle,
    /// Each writer opens the file once for each field.
    pub field_count: u32,
    /// Of each field. The writer pauses for as long between two.
    pub field_time: Duration,
    /// With which a rank exits when it has saved on request.
    pub stop_status: u8,
}

impl Saving {
    pub(super) fn read(table: &Table) -> Result<Self> {
        let styles = [
            ("numbered", SaveStyle::Numbered),
            ("newest-only", SaveStyle::NewestOnly),
            ("alternating", SaveStyle::Alternating),
            ("overwritten", SaveStyle::Overwritten),
            ("renamed", SaveStyle::Renamed),
        ];
        let style = table.read("save-style", |entry| entry.choice(&styles))?;
        let field_count = table.number("save-fields", 1..=100)?.unwrap_or(1);
        let save_time = table.duration("save-time")?.unwrap_or(Duration::from_secs(1));
        Ok(Self {
            style: style.unwrap_or(SaveStyle::Numbered),
            field_count,
            field_time: (save_time / (2 * field_count - 1)).max(Duration::from_nanos(1)),
            stop_status: table.number("stop-status", 0..=125)?.unwrap_or(0) as u8,
        })
    }
}
