//! Appends a line of JSON for each event, in one piece, so that jobs can share a file.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Delivery, Kind, Note, Notifier};
use crate::events::json_line;
use crate::os::children::Children;
use crate::store::spawn_blocking;

pub const KIND: Kind =
    Kind { name: "file", summary: "appends events to a file", check: || Ok(()), open };

struct Appender(Arc<File>);

fn open(path: &str) -> Result<Box<dyn Notifier>> {
    // A pipe without a reader must not hold the launch up.
    let file = File::options().create(true).append(true).custom_flags(libc::O_NONBLOCK).open(path);
    Ok(Box::new(Appender(file.with_context(|| format!("cannot write to {path:?}"))?.into())))
}

impl Notifier for Appender {
    fn deliver<'a>(&'a self, note: &'a Note, _: &'a Children) -> Delivery<'a> {
        let (file, line) = (self.0.clone(), json_line(note));
        Box::pin(async { Ok(spawn_blocking(move || (&*file).write_all(&line)).await?) })
    }
}
