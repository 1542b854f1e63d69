//! Labels and files for the ranks' output, laid out as another launcher would.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use stanchion_protocol::{Epoch, Output, Plan, Proc, Stream};

/// Text in which these stand for a rank's place:
///
/// `%r` its rank in its world, and `%R` that padded with zeros; `%g` the world's number; `%l` its
/// rank on its host; `%h` and `%p` the host's name and number; `%e` the epoch; `%t` the job's start
/// in Unix time; `%%` itself.
#[derive(Clone, Debug, Default)]
pub struct Pattern(pub Vec<u8>);

/// What becomes of one stream of some ranks.
#[derive(Clone, Debug)]
pub struct Rule {
    pub stream: Stream,
    /// Without it, the rule is for all ranks.
    pub local_rank: Option<u32>,
    pub label: Pattern,
    pub is_shown: bool,
    pub file: Option<Pattern>,
    pub labels_file: bool,
    /// The file is made even if the rank stays silent.
    pub makes_empty_file: bool,
}

/// A rule, filled in for one process.
pub struct Route {
    pub label: Vec<u8>,
    pub is_shown: bool,
    file: Option<PathBuf>,
    labels_file: bool,
}

pub(super) struct Layout {
    /// The first that fits is followed.
    rules: Vec<Rule>,
    began: u64,
    /// The newest, and the one before it, whose ranks' last output may still be on its way.
    plans: Vec<Arc<Plan>>,
    routes: HashMap<(Proc, Stream), Option<Arc<Route>>>,
    /// The files that this job has begun, each with the epoch of the open line in which it ends.
    begun: HashMap<PathBuf, Option<Epoch>>,
    open: HashMap<PathBuf, File>,
    most_open: usize,
    /// The job continues an earlier one, whose output stays in the files.
    appends: bool,
}

impl Pattern {
    pub fn literal(text: &[u8]) -> Self {
        Self(text.split(|byte| *byte == b'%').collect::<Vec<_>>().join(&b"%%"[..]))
    }

    pub fn then(mut self, pattern: &str) -> Self {
        self.0.extend(pattern.as_bytes());
        self
    }

    fn fill(&self, value: impl Fn(u8) -> String) -> Vec<u8> {
        let (mut text, mut bytes) = (Vec::new(), self.0.iter().copied());
        while let Some(byte) = bytes.next() {
            match byte {
                b'%' => text.extend(bytes.next().map(&value).unwrap_or_default().as_bytes()),
                _ => text.push(byte),
            }
        }
        text
    }
}

impl Rule {
    /// It changes nothing.
    pub fn plain(stream: Stream) -> Self {
        Self {
            stream,
            local_rank: None,
            label: Pattern::default(),
            is_shown: true,
            file: None,
            labels_file: false,
            makes_empty_file: false,
        }
    }
}

/// Opens `path` for appending, and ends the line that an earlier job has left open.
fn open_after_last_line(path: &Path) -> io::Result<File> {
    let mut file = OpenOptions::new().read(path.is_file()).append(true).create(true).open(path)?;
    let mut last_byte = *b"\n";
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        _ = file.read_at(&mut last_byte, offset);
    }
    if last_byte != *b"\n" {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

impl Layout {
    pub fn new(rules: Vec<Rule>, most_open: usize, appends: bool) -> Self {
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (plans, routes, begun, open) = Default::default();
        Self { rules, began, plans, routes, begun, open, most_open, appends }
    }

    pub fn adopt(&mut self, plan: Arc<Plan>) -> io::Result<()> {
        self.plans.truncate(1);
        self.plans.insert(0, plan.clone());
        self.routes.clear();
        for stream in [Stream::Stdout, Stream::Stderr] {
            if self.rules.iter().any(|rule| rule.stream == stream && rule.makes_empty_file) {
                for rank in plan.ranks().iter() {
                    if let Some(route) = self.route(plan.proc(rank), stream) {
                        self.append(&route, plan.epoch, b"")?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn route(&mut self, proc: Proc, stream: Stream) -> Option<Arc<Route>> {
        if let Some(known) = self.routes.get(&(proc, stream)) {
            return known.clone();
        }
        let route = self.follow_rules(proc, stream).map(Arc::new);
        self.routes.entry((proc, stream)).or_insert(route).clone()
    }

    fn follow_rules(&self, proc: Proc, stream: Stream) -> Option<Route> {
        let seated = self.plans.iter().filter_map(|plan| Some((plan, plan.seat_of(proc.rank)?)));
        let (plan, seat) = seated.min_by_key(|(plan, _)| plan.proc(proc.rank) != proc)?;
        let (world, local_rank) = (plan.world_of(proc.rank), seat.ranks.position(proc.rank));
        let rank = proc.rank.0 - world.first.0;
        let value = |letter| match letter {
            b'r' => rank.to_string(),
            b'R' => format!("{rank:0width$}", width = world.size().to_string().len()),
            b'g' => plan.worlds.partition_point(|other| other.first < world.first).to_string(),
            b'l' => local_rank.to_string(),
            b'h' => seat.name.clone(),
            b'p' => seat.host.to_string(),
            b'e' => proc.epoch.to_string(),
            b't' => self.began.to_string(),
            other => char::from(other).into(),
        };
        let fits = |rule: &&Rule| {
            rule.stream == stream && rule.local_rank.is_none_or(|only| only == local_rank)
        };
        let rule = self.rules.iter().find(fits)?;
        Some(Route {
            label: rule.label.fill(value),
            is_shown: rule.is_shown,
            file: rule.file.as_ref().map(|file| OsString::from_vec(file.fill(value)).into()),
            labels_file: rule.labels_file,
        })
    }

    /// Writes the output's file, if it has one.
    pub fn keep(&mut self, output: &Output) -> io::Result<Option<Arc<Route>>> {
        let route = self.route(output.proc, output.stream);
        route.iter().try_for_each(|route| self.append(route, output.proc.epoch, &output.bytes))?;
        Ok(route)
    }

    fn append(&mut self, route: &Route, epoch: Epoch, bytes: &[u8]) -> io::Result<()> {
        let Some(path) = &route.file else { return Ok(()) };
        let named = |error: io::Error| io::Error::other(format!("cannot write {path:?}: {error}"));
        if !self.open.contains_key(path) {
            if self.open.len() >= self.most_open {
                self.open.clear();
            }
            let file = match self.begun.contains_key(path) {
                true => OpenOptions::new().append(true).open(path),
                false => path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| {
                    if self.appends { open_after_last_line(path) } else { File::create(path) }
                }),
            };
            self.open.insert(path.clone(), file.map_err(named)?);
        }
        let (mut file, open_line) = (&self.open[path], self.begun.entry(path.clone()).or_default());
        if bytes.is_empty() {
            return Ok(());
        }
        let previous = std::mem::replace(open_line, (!bytes.ends_with(b"\n")).then_some(epoch));
        if previous.is_some_and(|previous| previous != epoch) {
            file.write_all(b"\n").map_err(named)?;
        }
        if !route.labels_file || route.label.is_empty() {
            return file.write_all(bytes).map_err(named);
        }
        let mut labelled = Vec::new();
        for (index, line) in bytes.split_inclusive(|byte| *byte == b'\n').enumerate() {
            if index > 0 || previous != Some(epoch) {
                labelled.extend(&route.label);
            }
            labelled.extend(line);
        }
        file.write_all(&labelled).map_err(named)
    }
}
