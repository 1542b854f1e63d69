//! What the pages of `report` and `plan` share. They have no script, and load nothing.
//!
//! Whatever comes from a job or a user goes through [`text`].

use std::io::Read;
use std::path::Path;

use strum::VariantArray;

use super::{Spent, Use, length, percent};

const STYLE: &str = include_str!("page.css");
/// So many bytes at the start are the same in every page.
const PREAMBLE_LENGTH: usize = 128;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// Safe between tags, and in a quoted attribute.
pub fn text(raw: &str) -> String {
    let mut safe = String::with_capacity(raw.len());
    for character in raw.chars() {
        match character {
            '&' | '<' | '>' | '"' | '\'' => safe += &format!("&#{};", u32::from(character)),
            '\n' | '\t' => safe.push(character),
            _ if character.is_control() => safe.push(char::REPLACEMENT_CHARACTER),
            _ => safe.push(character),
        }
    }
    safe
}

/// Returns true unless `path` is a regular file that holds something other than a [`document`].
pub fn may_overwrite(path: &Path) -> bool {
    let empty_page = document("", "");
    let preamble = &empty_page.as_bytes()[..PREAMBLE_LENGTH];
    let mut start = Vec::new();
    let read_start = |file: std::fs::File| file.take(preamble.len() as u64).read_to_end(&mut start);
    !path.is_file()
        || std::fs::File::open(path).and_then(read_start).is_ok() && preamble.starts_with(&start)
}

pub fn document(title: &str, body: &str) -> String {
    let title = text(title);
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\
         <meta http-equiv=Content-Security-Policy content=\"{POLICY}\">\
         <meta name=viewport content='width=device-width'>\
         <title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
}

pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let heading = heading.map(|cell| format!("<th>{}", text(cell))).concat();
    let row = |row: [String; N]| row.map(|cell| format!("<td>{}", text(&cell))).concat();
    let rows: String = rows.into_iter().map(|cells| format!("<tr>{}\n", row(cells))).collect();
    format!("<div class=scroll><table><tr>{heading}\n{rows}</table></div>\n")
}

/// A bar of the shares, and its legend.
pub fn breakdown(spent: &Spent) -> String {
    let (mut bar, mut legend) = (String::new(), String::new());
    for &used in Use::VARIANTS {
        let (share, time) = (percent(spent.share(used)), length(spent[used]));
        bar += &format!("<i class={used} style='width:{share}' title='{used}: {time}'></i>");
        legend += &format!("<li><i class={used}></i>{used}<br><b>{share}</b><br>{time}");
    }
    format!(
        "<h2>Where the time goes</h2><div class=bar>{bar}</div><ul class=legend>{legend}</ul>\n"
    )
}
