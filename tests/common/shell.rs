//! Ranks written in /bin/sh, with a few words of their own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::user::{format_unprivileged_prefix, make_privileged, run_privileged};
use super::{Job, Outcome, Sandbox};

/// `tests/programs/tool.rs`, compiled.
pub static TOOL: LazyLock<PathBuf> = LazyLock::new(|| run_privileged(compile_tool));

fn compile_tool() -> PathBuf {
    let mut hasher = DefaultHasher::new();
    include_str!("../programs/tool.rs").hash(&mut hasher);
    let tool = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("tool-{:x}", hasher.finish()));
    if !tool.exists() {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "tests/programs/tool.rs", "--out-dir"]).arg(dir.path());
        assert!(rustc.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
        std::fs::rename(dir.path().join("tool"), &tool).unwrap();
    }
    tool
}

/// `idle` lets traps run, and `await` waits for files.
const WORDS: &str = r#"
rank=$STANCHION_RANK epoch=$STANCHION_EPOCH
pmi() { "$tool" pmi "$@"; }
init() { pmi 'cmd=init pmi_version=1 pmi_subversion=1' >/dev/null; }
barrier() { pmi cmd=barrier_in >/dev/null; }
finalize() { pmi cmd=finalize >/dev/null; }
abort() { pmi "cmd=abort exitcode=$1" >/dev/null; exit "$(($1 & 255))"; }
await() { for file; do until [ -e "$file" ]; do sleep 0.02; done; done; }
idle() { while :; do sleep 600 & wait; done; }
"#;

/// `sh -c SCRIPT`, quoted.
pub fn sh(script: &str) -> String {
    let script = format!("tool={}{WORDS}{script}", quote(TOOL.to_str().unwrap()));
    format!("sh -c {}", quote(&script))
}

pub fn quote(text: &str) -> String {
    shlex::try_quote(text).unwrap().into_owned()
}

impl Sandbox {
    /// Starts `stanchion run` with `script` as its program.
    pub fn start_sh(&self, options: &str, script: &str) -> Job<'_> {
        self.start(&format!("{options} {}", sh(script)))
    }

    #[track_caller]
    pub fn run_sh(&self, options: &str, script: &str) -> Outcome {
        self.start_sh(options, script).finish()
    }

    /// Starts a command line of the user's shell, in which `$STANCHION` is the binary.
    pub fn shell(&self, line: &str) -> Job<'_> {
        self.spawn(self.command(&*TOOL).args(["plain", "sh", "-c", line]))
    }

    /// The same as root, for a line that sets up namespaces or changes its user.
    pub fn start_privileged_shell(&self, line: &str) -> Job<'_> {
        self.spawn(make_privileged(self.command(&*TOOL).args(["plain", "sh", "-c", line])))
    }

    pub fn touch(&self, name: &str) {
        self.write(name, "");
    }

    /// Starts `stanchion run` with shared memory of its own. The shell outlasts the job, and then
    /// adds to standard output what the job has left there.
    pub fn start_with_own_memory(&self, arguments: &str) -> Job<'_> {
        _ = std::fs::remove_file(self.path("events"));
        let unprivileged = format_unprivileged_prefix();
        let line = format!(
            "mount -t tmpfs shm /dev/shm || exit
             {{ {unprivileged} \"$STANCHION\" run --events events {arguments}; echo $? >status; }} | cat
             ls /dev/shm; tail -n +2 /proc/sysvipc/shm; exit $(cat status)"
        );
        self.spawn(make_privileged(
            self.command("unshare").args(["--mount", "--ipc", "sh", "-c", &line]),
        ))
    }
}
