//! Names that users have in their scripts and files. A name may be added, but none may change.

use std::process::Command;

use stanchion::scenario::Scenario;
use stanchion_protocol::EventKind;

/// Returns the first token of each line of `text`, with the other tokens of that line.
fn parse_rows(text: &str) -> impl Iterator<Item = (&str, impl Iterator<Item = &str>)> {
    text.lines().map(|line| {
        let mut tokens = line.split(' ');
        (tokens.next().unwrap(), tokens)
    })
}

#[test]
fn commands_and_options_keep_their_spelling() {
    for (command, options) in parse_rows(include_str!("commands.txt")) {
        let mut stanchion = Command::new(env!("CARGO_BIN_EXE_stanchion"));
        let output = stanchion.args([command, "--help"]).output().unwrap();
        assert!(output.status.success(), "`stanchion {command} --help` failed");
        let help = String::from_utf8(output.stdout).unwrap();
        let is_separator = |c: char| !c.is_alphanumeric() && !"-_".contains(c);
        let option_lines = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let tokens: Vec<_> = option_lines.flat_map(|line| line.split(is_separator)).collect();
        for option in options {
            assert!(tokens.contains(&option), "`stanchion {command}` has no option {option}");
        }
    }
}

#[test]
fn events_keep_their_spelling() {
    for name in include_str!("events.txt").lines() {
        let kind: EventKind = name.parse().expect(name);
        assert_eq!(kind.to_string(), name);
        assert_eq!(serde_json::to_value(kind).unwrap(), name);
    }
}

#[test]
fn scenario_keys_keep_their_spelling() {
    for (table, keys) in parse_rows(include_str!("scenario-keys.txt")) {
        let is_unknown = |key: &str| {
            let result = Scenario::parse(&format!("{table}\n{key} = 1"));
            result.is_err_and(|error| format!("{error:#}").contains("no such key"))
        };
        assert!(is_unknown("misspelled"), "{table} accepts any key");
        for key in keys {
            assert!(!is_unknown(key), "{table} has no key {key}");
        }
    }
}
