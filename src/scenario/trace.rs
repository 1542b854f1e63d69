//! Recorded faults: the JSON of the InfiniteHBD trace, or a CSV with a row for each fault.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use crate::text::{numbered_lines, quoted, read_text};

const MAX_FILE_MIB: u64 = 64;
const MOST_COLUMNS: usize = 128;
const DAY: f64 = 86_400.0;
/// A trace is no longer than ten years, so a later time is a date.
const LONGEST: f64 = 3650.0 * DAY;
/// How many lines may precede the CSV's heading.
const MAX_TITLE_LINES: usize = 20;
/// A spreadsheet stores a date as days since 1900 or 1904. These are the years 1995 to 2064.
const SERIAL_DATES: Range<f64> = 33_000.0..60_000.0;
/// A later Unix time, past the year 5000, is in a smaller unit than seconds.
const MAX_UNIX_TIME: f64 = 1e11;
/// The names of the CSV's columns, in the order that a file without a heading has them.
const COLUMNS: [&[&str]; 4] = [
    &["time", "start", "at", "timestamp"],
    &["host", "node", "hostname", "nodeid"],
    &["repair", "duration", "downtime", "for"],
    &["end"],
];

/// All times are in seconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// In the order of their times. Those of one host do not overlap.
    pub faults: Vec<Recorded>,
    /// Those that it names.
    pub hosts: u32,
    /// Until its last entry.
    pub length: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recorded {
    pub at: f64,
    /// Hosts are numbered in the order of their first faults.
    pub host: u32,
    pub repair: Option<f64>,
}

struct Row {
    at: f64,
    host: String,
    end: Option<f64>,
}

#[derive(Deserialize)]
struct Change {
    node_id: String,
    /// In days.
    event_time: f64,
    event_type: Edge,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Edge {
    FaultStart,
    FaultEnd,
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, MAX_FILE_MIB)?;
        Self::parse(&text).map_err(|error| anyhow!("{}: {error:#}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let is_json = text.trim_start().starts_with(['[', '{']);
        let mut rows = if is_json { from_json(text)? } else { from_csv(text)? };
        rows.sort_by(|a, b| a.at.total_cmp(&b.at));
        let first = rows.first().context("it has no faults")?.at;
        let origin = if first > LONGEST { first } else { 0.0 };
        let length = rows.iter().map(|row| row.end.unwrap_or(row.at)).fold(0.0, f64::max) - origin;
        ensure!((1.0..=LONGEST).contains(&length), "it must span between a second and ten years");
        let (mut faults, mut latest) = (Vec::<Recorded>::new(), HashMap::<_, usize>::new());
        for Row { at, host, end } in rows {
            let (name, at, end) = (host.to_lowercase(), at - origin, end.map(|end| end - origin));
            let host = match latest.get(&name).map(|index| &mut faults[*index]) {
                Some(last) if at <= last.at + last.repair.unwrap_or(0.0) => {
                    let longer = end.map(|end| (end - last.at).max(last.repair.unwrap_or(0.0)));
                    last.repair = longer.or(last.repair);
                    continue;
                }
                Some(last) => last.host,
                None => latest.len() as u32,
            };
            latest.insert(name, faults.len());
            faults.push(Recorded { at, host, repair: end.map(|end| end - at) });
        }
        Ok(Self { faults, hosts: latest.len() as u32, length })
    }
}

fn from_json(text: &str) -> Result<Vec<Row>> {
    let mut changes: Vec<Change> = serde_json::from_str(text)?;
    changes.sort_by(|a, b| a.event_time.total_cmp(&b.event_time));
    let (mut rows, mut open) = (Vec::new(), HashMap::<_, Vec<usize>>::new());
    for Change { node_id, event_time, event_type } in changes {
        ensure!(event_time >= 0.0, "the event_time {event_time} is negative");
        let open = open.entry(node_id.clone()).or_default();
        if event_type == Edge::FaultStart {
            open.push(rows.len());
            rows.push(Row { at: event_time * DAY, host: node_id, end: None });
        } else if let Some(row) = open.pop() {
            rows[row].end = Some(event_time * DAY);
        }
    }
    Ok(rows)
}

fn from_csv(text: &str) -> Result<Vec<Row>> {
    let lines = numbered_lines(text);
    let is_blank = |line: &str| line.chars().all(|c| c.is_whitespace() || ",;\"".contains(c));
    let lines: Vec<_> = lines.filter(|(_, line)| !is_blank(line) && !is_comment(line)).collect();
    let lines = &lines[count_title_lines(&lines)..];
    let mut reader = create_reader(lines.first().map_or("", |(_, line)| line));
    let (mut rows, mut columns, mut serial_dates) = (Vec::new(), None, Vec::new());
    for &(number, line) in lines {
        let line_number = || format!("line {number}");
        let cells = split(&mut reader, line).with_context(line_number)?;
        if columns.is_none() && !cells[0].starts_with(|c: char| c.is_ascii_digit()) {
            columns = Some((heading(&cells).with_context(line_number)?, cells.len()));
            continue;
        }
        let (places, width) = *columns.get_or_insert(([Some(0), Some(1), Some(2), None], 3));
        if cells.iter().skip(width).any(|cell| !cell.is_empty()) {
            bail!("line {number}: it has more than {width} cells");
        }
        let cells = places.map(|at| Some(cells.get(at?)?.as_str()).filter(|cell| !cell.is_empty()));
        let time = cells[0].and_then(|cell| cell.parse::<f64>().ok());
        serial_dates
            .extend(time.filter(|time| SERIAL_DATES.contains(time)).map(|time| (number, time)));
        rows.push(row(cells).with_context(line_number)?);
    }
    if let Some((number, time)) = serial_dates.first().filter(|_| serial_dates.len() == rows.len())
    {
        bail!(
            "line {number}: the time {time} and all others look like a spreadsheet's serial dates; format the \
             column as 2025-03-01 14:30:00, or write {time}s for seconds"
        );
    }
    Ok(rows)
}

/// Returns a reader for the delimiter that `line` uses.
fn create_reader(line: &str) -> csv_core::Reader {
    let delimiter = b"\t;".iter().copied().find(|mark| line.as_bytes().contains(mark));
    csv_core::ReaderBuilder::new().delimiter(delimiter.unwrap_or(b',')).build()
}

/// Returns how many of `lines` precede the heading. Without a heading only lines of one cell count,
/// so that a mistyped heading or fault is reported rather than skipped.
fn count_title_lines(lines: &[(usize, &str)]) -> usize {
    let mut single_cell_count = 0;
    for (index, (_, line)) in lines.iter().enumerate().take(MAX_TITLE_LINES + 1) {
        let Ok(cells) = split(&mut create_reader(line), line) else { continue };
        if heading(&cells).is_ok() {
            return index;
        } else if moment(&cells[0]).is_ok() && cells.iter().skip(1).any(|cell| !cell.is_empty()) {
            return single_cell_count;
        }
        let is_title =
            cells.iter().filter(|cell| !cell.is_empty()).count() == 1 && moment(&cells[0]).is_err();
        single_cell_count += usize::from(is_title && single_cell_count == index);
    }
    if single_cell_count < lines.len() { single_cell_count } else { 0 }
}

/// A spreadsheet's errors, such as `#N/A` and `#REF!`, are none.
fn is_comment(line: &str) -> bool {
    let first = line.split([',', ';', '\t']).find(|cell| !cell.is_empty()).unwrap_or("").trim();
    let is_error = first == "#N/A" || first.ends_with(['!', '?']) && !first.contains(' ');
    line.trim_start().starts_with('#') && !is_error
}

fn split(reader: &mut csv_core::Reader, line: &str) -> Result<Vec<String>> {
    let line = format!("{line}\n");
    let (mut bytes, mut ends) = (vec![0; line.len()], [0; MOST_COLUMNS]);
    let (outcome, _, _, cells) = reader.read_record(line.as_bytes(), &mut bytes, &mut ends);
    ensure!(
        outcome == csv_core::ReadRecordResult::Record,
        "it has an open quote, or more than {MOST_COLUMNS} cells"
    );
    let cell = |(start, end): (&usize, &usize)| {
        String::from_utf8_lossy(&bytes[*start..*end]).trim().to_owned()
    };
    Ok([0].iter().chain(&ends).zip(&ends[..cells]).map(cell).collect())
}

fn heading(cells: &[String]) -> Result<[Option<usize>; 4]> {
    let plain = |cell: &String| cell.to_lowercase().replace([' ', '_', '-'], "");
    let names: Vec<_> = cells.iter().map(plain).collect();
    let mut places = [None; 4];
    for (place, known) in places.iter_mut().zip(COLUMNS) {
        let mut found = (0..names.len()).filter(|at| known.contains(&names[*at].as_str()));
        *place = found.next();
        ensure!(found.next().is_none(), "two columns give the {}", known[0]);
    }
    ensure!(
        places[0].is_some() && places[1].is_some(),
        "the heading must name the columns time and host, and may name repair or end"
    );
    Ok(places)
}

fn row([at, host, repair, end]: [Option<&str>; 4]) -> Result<Row> {
    let at = moment(at.context("it has no time")?)?;
    ensure!(
        at <= MAX_UNIX_TIME,
        "the time {at} is too large for seconds; convert it to seconds or to a date"
    );
    let end = match repair {
        Some(repair) => Some(at + seconds(repair)?),
        None => end.map(moment).transpose()?,
    };
    ensure!(end.is_none_or(|end| end >= at), "the fault ends before it starts");
    Ok(Row { at, host: host.context("it has no host")?.into(), end })
}

fn moment(text: &str) -> Result<f64> {
    match humantime::parse_rfc3339_weak(text) {
        Ok(date) => Ok(date.duration_since(UNIX_EPOCH)?.as_secs_f64()),
        Err(_) => seconds(text).map_err(|error| anyhow!("{error}, or 2025-03-01T14:30:00Z")),
    }
}

fn seconds(text: &str) -> Result<f64> {
    // To humantime, `M` is a month.
    let with_unit = || Some(humantime::parse_duration(&text.to_lowercase()).ok()?.as_secs_f64());
    let seconds = text.parse().ok().or_else(with_unit).filter(|s: &f64| s.is_finite() && *s >= 0.0);
    seconds.with_context(|| format!("{} is no time; write seconds, or 90m", quoted(text)))
}
