//! Runs the real binary in a sandbox, waits on what it says, and checks that it leaves nothing.

// Each test program uses its own part of this.
#![allow(dead_code)]

pub mod dialects;
pub mod gate;
pub mod lammps;
pub mod mpi;
pub mod rig;
pub mod sdk;
pub mod shell;
pub mod slurm;
pub mod torch;
pub mod user;
pub mod walker;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use serde_json::Value;

use self::user::{TEST_USER, make_privileged, run_privileged};

pub const BINARY: &str = env!("CARGO_BIN_EXE_stanchion");
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `check` has a result.
#[track_caller]
pub fn until<T>(what: impl Fn() -> String, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(result) = check() {
            return result;
        }
        assert!(began.elapsed() < PATIENCE, "waited in vain for {}", what());
        thread::sleep(
            (began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
}

pub fn signal(pid: u32, signal: Signal) {
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    if rustix::process::kill_process(pid, signal) == Err(rustix::io::Errno::PERM) {
        _ = run_privileged(|| rustix::process::kill_process(pid, signal));
    }
}

/// Children would inherit what `nohup` or a shell's `&` ignores, but they inherit no handler.
#[allow(unsafe_code)]
fn handle_ignored_signals() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    for number in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: the handler does nothing.
        unsafe {
            let before = libc::signal(number, do_nothing as *const () as libc::sighandler_t);
            if before != libc::SIG_IGN {
                libc::signal(number, before);
            }
        }
    }
}

/// The state letter of `ps`, or `None` once the process has ended.
pub fn state_of(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

/// A working directory with a `$TMPDIR` of its own, so that a test sees only its own jobs.
pub struct Sandbox {
    dir: tempfile::TempDir,
    /// The words that run `stanchion` where jobs are started.
    launcher: Vec<OsString>,
    /// Whether `launcher` must start as root, in order to enter a host of the rig.
    is_launcher_privileged: bool,
}

impl Sandbox {
    pub fn new() -> Self {
        static SIGNALS: Once = Once::new();
        SIGNALS.call_once(handle_ignored_signals);
        LazyLock::force(&TEST_USER);
        let sandbox = Self {
            dir: tempfile::tempdir().unwrap(),
            launcher: vec![BINARY.into()],
            is_launcher_privileged: false,
        };
        fs::create_dir(sandbox.path("tmp")).unwrap();
        sandbox
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Empty if the file does not exist.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// Any program, set up to run in the sandbox.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir.path()).process_group(0);
        command
            .env("TMPDIR", self.path("tmp"))
            .env("SANDBOX", self.dir.path())
            .env("XDG_STATE_HOME", self.path("home"))
            .env("STANCHION", BINARY);
        if let Some(user) = &*TEST_USER {
            command.envs([("HOME", &user.home), ("USER", &user.name), ("LOGNAME", &user.name)]);
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `stanchion` with these arguments, which are split as a shell would.
    pub fn stanchion(&self, arguments: &str) -> Command {
        self.with_arguments(&[BINARY.into()], arguments)
    }

    fn with_arguments(&self, words: &[OsString], arguments: &str) -> Command {
        let mut command = self.command(&words[0]);
        command.args(&words[1..]).args(shlex::split(arguments).expect("the quotes are closed"));
        command
    }

    fn build_launcher_command(&self, arguments: &str) -> Command {
        let mut command = self.with_arguments(&self.launcher, arguments);
        if self.is_launcher_privileged {
            make_privileged(&mut command);
        }
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Job<'_> {
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (Capture::of(child.stdout.take()), Capture::of(child.stderr.take()));
        Job { sandbox: self, stdin: child.stdin.take(), child, stdout, stderr }
    }

    /// Starts `stanchion run`, with an events file.
    pub fn start(&self, arguments: &str) -> Job<'_> {
        _ = fs::remove_file(self.path("events"));
        let arguments = format!("run --events events {arguments}");
        self.spawn(&mut self.build_launcher_command(&arguments))
    }

    /// The same, where the program is a bash script. Tests that may need only Rust use `start_sh`.
    pub fn start_script(&self, options: &str, script: &str) -> Job<'_> {
        self.start(&format!("{options} bash -c {}", shlex::try_quote(script).unwrap()))
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Outcome {
        self.start(arguments).finish()
    }

    #[track_caller]
    pub fn run_script(&self, options: &str, script: &str) -> Outcome {
        self.start_script(options, script).finish()
    }

    /// Runs a command beside a job, such as `ps` or `kill`.
    #[track_caller]
    pub fn operate(&self, arguments: &str) -> Outcome {
        self.spawn(&mut self.stanchion(arguments)).wait()
    }

    pub fn events(&self) -> Vec<Value> {
        let text = self.read("events");
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The living processes that descend from this sandbox's commands, known by their environment.
    pub fn processes(&self) -> Vec<u32> {
        let mark = format!("SANDBOX={}", self.dir.path().display());
        let is_marked = |pid: &u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|byte| *byte == 0).any(|variable| variable == mark.as_bytes())
        };
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        run_privileged(|| pids.filter(is_marked).collect())
    }

    pub fn leftovers(&self) -> Vec<String> {
        let files = fs::read_dir(self.path("tmp"))
            .unwrap()
            .map(|entry| format!("{:?}", entry.unwrap().path()));
        let command_line =
            |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        files
            .chain(self.processes().into_iter().map(|pid| format!("{pid}: {}", command_line(pid))))
            .collect()
    }

    /// For when the launcher was killed, and so cannot be waited for.
    #[track_caller]
    pub fn wait_until_clean(&self) {
        until(
            || format!("{:?} to go", self.leftovers()),
            || self.leftovers().is_empty().then_some(()),
        );
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.processes().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }
}

struct Capture(Arc<Mutex<Vec<u8>>>, JoinHandle<()>);

impl Capture {
    fn of(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = bytes.clone();
        let reader = thread::spawn(move || {
            let (Some(mut pipe), mut piece) = (pipe, vec![0; 1 << 16]) else { return };
            while let Ok(count @ 1..) = pipe.read(&mut piece) {
                shared.lock().unwrap().extend(&piece[..count]);
            }
        });
        Self(bytes, reader)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }
}

pub struct Job<'a> {
    sandbox: &'a Sandbox,
    child: Child,
    pub stdin: Option<ChildStdin>,
    stdout: Capture,
    stderr: Capture,
}

impl Job<'_> {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    fn story(&self, awaited: &str) -> String {
        let events = self.sandbox.read("events");
        format!(
            "{awaited}\nstdout: {:.4000}\nstderr: {:.4000}\nevents: {events}",
            self.stdout.text(),
            self.stderr.text()
        )
    }

    /// Waits until standard output holds `text` so many times, and returns all of it.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str, times: usize) -> String {
        let enough = |output: &String| output.matches(text).count() >= times;
        until(
            || self.story(&format!("{times} of {text:?}")),
            || Some(self.stdout.text()).filter(enough),
        )
    }

    /// Waits for the `nth` event of this kind, counting from 1.
    #[track_caller]
    pub fn wait_for_event(&self, kind: &str, nth: usize) -> Value {
        let find = || {
            self.sandbox.events().into_iter().filter(|event| event["event"] == kind).nth(nth - 1)
        };
        until(|| self.story(&format!("{kind} number {nth}")), find)
    }

    /// What `ps --json` says of the job.
    #[track_caller]
    pub fn status(&self) -> Value {
        let jobs: Value =
            serde_json::from_str(&self.sandbox.operate("ps --json").expect(0).stdout).unwrap();
        jobs[0].clone()
    }

    #[track_caller]
    pub fn wait_for_spares(&self) {
        let all_joined = || (self.status()["host_counts"]["launching"] == 0).then_some(());
        until(|| self.story("the spares"), all_joined);
    }

    #[track_caller]
    pub fn rank_pid(&self, rank: usize) -> u32 {
        let pid = || self.status()["ranks"][rank]["pid"].as_u64();
        until(|| self.story(&format!("rank {rank} to run")), pid) as u32
    }

    #[track_caller]
    pub fn daemon_pid(&self, host: usize) -> u32 {
        let pid = || self.status()["hosts"][host]["pid"].as_u64();
        until(|| self.story(&format!("daemon {host} to run")), pid) as u32
    }

    /// Waits for the command's end. A signal that killed it shows as a negative status.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        drop(self.stdin.take());
        let is_over = || {
            state_of(self.pid()).is_none()
                && self.stdout.1.is_finished()
                && self.stderr.1.is_finished()
        };
        until(|| self.story("the end"), || is_over().then_some(()));
        let status = self.child.wait().unwrap();
        Outcome {
            exit: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
            bytes: self.stdout.0.lock().unwrap().clone(),
            events: self.sandbox.events(),
        }
    }

    /// The same, and checks that no process or file of the job is left.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        let sandbox = self.sandbox;
        let outcome = self.wait();
        assert_eq!(sandbox.leftovers(), [""; 0], "{}", outcome.stderr);
        outcome
    }
}

pub struct Outcome {
    pub exit: i32,
    pub stdout: String,
    pub stderr: String,
    /// Standard output as it came.
    pub bytes: Vec<u8>,
    pub events: Vec<Value>,
}

impl Outcome {
    #[track_caller]
    pub fn expect(self, exit: i32) -> Self {
        assert_eq!(
            self.exit, exit,
            "\nstdout: {:.4000}\nstderr: {:.4000}",
            self.stdout, self.stderr
        );
        self
    }

    /// Checks that standard error holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{text:?} is not in:\n{:.4000}", self.stderr);
        self
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    pub fn events_of(&self, kind: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["event"] == kind).collect()
    }
}
