//! Hosts h1, h2, ... made of network namespaces, which can crash, freeze and be cut off. Needs root.
//!
//! Jobs run as the test's user, and the launcher on h1. Each rig has a name and a network of its own, so many can run at once.

use std::ffi::OsStr;
use std::fs;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::user::{format_unprivileged_prefix, get_user_name, make_privileged};
use super::{BINARY, Job, Outcome, Sandbox, Signal, signal, until};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/rig");
/// For `--ssh-command`: much quicker than ssh, but its streams do not cross the rig's network.
pub const QUICK_SSH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/rig-ssh");

pub struct Rig {
    sandbox: Sandbox,
    name: String,
    hosts: u32,
    /// Takes the rig down when its input ends, so also when the test is killed.
    janitor: Child,
}

impl Deref for Rig {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Rig {
    /// With a real sshd on every host, which plain `ssh` can log in to.
    pub fn with_sshd(hosts: u32) -> Self {
        let rig = Self::new(hosts);
        rig.control(&["sshd"]);
        rig
    }

    pub fn new(hosts: u32) -> Self {
        let mut sandbox = Sandbox::new();
        let name = format!("{:08x}", fastrand::u32(..));
        let [rig, root] =
            [format!("RIG={name}"), format!("RIG_ROOT={}", sandbox.path("rig").display())];
        sandbox.launcher =
            ["env", &rig, &root, SCRIPT, "exec", "h1", BINARY].map(Into::into).into();
        sandbox.is_launcher_privileged = true;
        fs::create_dir(sandbox.path("rig")).unwrap();
        let mut janitor = Command::new("sh");
        make_privileged(&mut janitor);
        janitor.args(["-c", "read -r _; exec \"$0\" down", SCRIPT]);
        janitor.env("RIG", &name).env("RIG_ROOT", sandbox.path("rig"));
        let janitor = janitor.process_group(0).stdin(Stdio::piped()).spawn().unwrap();
        let rig = Self { sandbox, name, hosts, janitor };
        rig.control(&["up", &hosts.to_string(), &get_user_name()]);
        rig
    }

    fn named<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        make_privileged(command).env("RIG", &self.name).env("RIG_ROOT", self.path("rig"))
    }

    /// Runs the rig's script, and returns what it printed.
    #[track_caller]
    pub fn control(&self, arguments: &[&str]) -> String {
        let output = self.named(Command::new(SCRIPT).args(arguments)).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "rig {arguments:?} failed; it needs root: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// A power cut: nothing more reaches the wire, and the host's own files are lost.
    pub fn crash(&self, host: &str) {
        self.control(&["crash", host]);
    }

    pub fn boot(&self, host: &str) {
        self.control(&["boot", host]);
    }

    pub fn freeze(&self, host: &str) {
        self.control(&["freeze", host]);
    }

    pub fn thaw(&self, host: &str) {
        self.control(&["thaw", host]);
    }

    /// Keeps to the time on a busy machine too, where the rig's script can take seconds.
    pub fn freeze_for(&self, host: &str, time: Duration) {
        let pids = self.control(&["pids", host]);
        let tell_all = |which| pids.lines().for_each(|pid| signal(pid.parse().unwrap(), which));
        tell_all(Signal::STOP);
        std::thread::sleep(time);
        tell_all(Signal::CONT);
    }

    /// Drops all traffic between two lists of hosts, such as `h1,h2` and `h3`.
    pub fn cut(&self, these: &str, those: &str) {
        self.control(&["cut", these, those]);
    }

    pub fn heal(&self) {
        self.control(&["heal"]);
    }

    /// Runs a shell script as root on a host to its end, and returns what it printed.
    #[track_caller]
    pub fn shell(&self, host: &str, script: &str) -> String {
        self.control(&["admin", host, "sh", "-ec", script])
    }

    /// Runs `stanchion clean` on the sandbox's `$TMPDIR` under the name of `host`, which may be
    /// down. It leaves alone the directories of other hosts.
    #[track_caller]
    pub fn clean_as_host(&self, host: &str) {
        let unprivileged = format_unprivileged_prefix();
        let script = format!("hostname {host} && exec {unprivileged} \"$STANCHION\" clean");
        self.start_privileged_shell(&format!("unshare --uts sh -c '{script}'")).wait().expect(0);
    }

    /// The path under which each host sees a directory of its own. It is `$TMPDIR` in a login.
    pub fn scratch(&self) -> PathBuf {
        self.path("rig").join(&self.name).join("scratch")
    }

    /// That directory of one host, as seen from outside.
    pub fn scratch_of(&self, host: &str) -> PathBuf {
        self.path("rig").join(&self.name).join(host).join("scratch")
    }

    /// Any program, set up to run in the sandbox on `host`.
    pub fn command_on(&self, host: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.command(SCRIPT);
        self.named(&mut command).args(["exec", host]).arg(program);
        command
    }

    /// `stanchion` on h1 with these arguments, which are split as a shell would.
    pub fn stanchion(&self, arguments: &str) -> Command {
        self.build_launcher_command(arguments)
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Outcome {
        self.finish(self.start(arguments))
    }

    #[track_caller]
    pub fn run_script(&self, options: &str, script: &str) -> Outcome {
        self.finish(self.start_script(options, script))
    }

    /// Waits for the job's end, and until no host has a process or file of it left.
    #[track_caller]
    pub fn finish(&self, job: Job) -> Outcome {
        let outcome = job.wait();
        self.wait_until_clean();
        outcome
    }

    #[track_caller]
    pub fn wait_until_clean(&self) {
        let is_clean = || self.leftovers().is_empty().then_some(());
        until(|| format!("{:?} to go", self.leftovers()), is_clean);
    }

    /// Files in any host's `$TMPDIR`, and the processes of ranks, daemons and the launcher.
    pub fn leftovers(&self) -> Vec<String> {
        let hosts = (1..=self.hosts).map(|number| format!("h{number}"));
        let files = hosts.flat_map(|host| fs::read_dir(self.scratch_of(&host))).flatten().flatten();
        let mark = format!("RIG_SCRATCH={}\0", self.scratch().display());
        let daemons = fs::read_dir("/proc").unwrap().flatten().filter_map(|process| {
            let read = |file| fs::read(process.path().join(file)).ok();
            let command = String::from_utf8(read("cmdline")?).ok()?;
            let is_ours = command.contains("\0daemon\0")
                && String::from_utf8_lossy(&read("environ")?).contains(&mark);
            is_ours.then(|| format!("{}: {command}", process.file_name().display()))
        });
        let files = files.map(|file| format!("{:?}", file.path()));
        files.chain(daemons).chain(self.sandbox.leftovers()).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        _ = self.janitor.wait();
    }
}
