//! Programs that write their own checkpoints: which files count, and how they are asked for and used.

mod evidence;
mod requests;
mod resuming;

use crate::common::shell::quote;
use crate::common::{Job, Outcome, Sandbox};

const RESTART: &str = "--on-failure restart";
const HOSTS: &str = "--launcher local --hosts a:1,b:1,c:1 --spares 1";
/// Prints what it was given, and fails on a file that says so.
const READER: &str = r#"sh -c 'echo "$1: $(find -L "$1" -type f | sort | xargs -r cat | paste -sd " ")"; ! grep -rq bad "$1"' sh {checkpoint}"#;
/// `publish NAME TEXT` saves by a rename. `await_commit N` waits for the Nth checkpoint, and
/// `await_copy TEXT` for a private copy that has been sealed.
const FUNCTIONS: &str = r#"
publish() { echo "$2" >new.$rank; mv new.$rank "$1"; }
await_commit() { until [ "$(grep -c checkpoint-committed events)" -ge "$1" ]; do sleep 0.02; done; }
await_copy() { until grep -rqsx "$1" .stanchion; do sleep 0.02; done; sleep 0.2; }
"#;

fn format_options(pattern: &str) -> String {
    format!("--checkpoint-files {} --resume-with {}", quote(pattern), quote(READER))
}

fn start_job<'a>(sandbox: &'a Sandbox, options: &str, script: &str) -> Job<'a> {
    sandbox.start_sh(options, &format!("{FUNCTIONS}{script}"))
}

/// Runs `script` until it fails, and then the reader on the checkpoint that is chosen.
fn run_with_restart(options: &str, pattern: &str, script: &str) -> Outcome {
    let sandbox = Sandbox::new();
    let script = format!("[ $epoch = 0 ] || {{ echo from zero; exit; }}\n{script}");
    start_job(&sandbox, &format!("{RESTART} {options} {}", format_options(pattern)), &script)
        .finish()
}

/// Returns the contents of the files that were renamed aside, sorted.
fn read_files_aside(sandbox: &Sandbox) -> Vec<String> {
    let entries = walkdir::WalkDir::new(sandbox.path("")).into_iter().flatten();
    let is_aside = |path: &std::path::PathBuf| {
        path.to_string_lossy().contains(".stanchion/aside-") && path.is_file()
    };
    let paths = entries.map(|entry| entry.path().to_owned()).filter(is_aside);
    let mut contents: Vec<_> =
        paths.map(|path| std::fs::read_to_string(path).unwrap().trim().to_owned()).collect();
    contents.sort();
    contents
}

#[test]
fn options_that_cannot_work_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.touch("STOP");
    for (options, complaint) in [
        ("--resume-with x", "--checkpoint-files"),
        ("--checkpoint-files 'ck.[0'", "--checkpoint-files: invalid range"),
        ("--checkpoint-files 'ck.{a,b}'", "{rank} is all that may stand in braces"),
        ("--checkpoint-files ..", "must name files"),
        ("--checkpoint-files ck --resume-with \"a 'b\"", "a quote is not closed"),
        ("--checkpoint-files ck --resume-with ''", "name is missing"),
        ("--checkpoint-files ck --checkpoint-request USR1", "give signal:SIG"),
        ("--checkpoint-files ck --checkpoint-request signal:KILL", "no program can answer"),
        ("--checkpoint-files ck --checkpoint-request file:STOP", "remove it first"),
        ("--checkpoint-files '*' --checkpoint-request file:HALT", "must not match"),
        ("--checkpoint-files ck --checkpoint-every 1m", "needs --checkpoint-request"),
        ("--checkpoint-files 'ck.{rank}' -n 2 --min-ranks 1 --on-failure restart", "--min-ranks"),
    ] {
        sandbox.run(&format!("{options} true")).expect(2).says(complaint);
    }
}
