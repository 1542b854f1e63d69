//! Makes up a scenario from a seed: the cluster, the policy, the workload and the mix of faults.
//!
//! The result is the text of a scenario file, so that a failing one can be saved and shrunk.

use std::fmt::Display;
use std::ops::RangeInclusive;

use fastrand::Rng;

const MOST_HOSTS: u32 = 32;

struct Author {
    rng: Rng,
    text: String,
    hosts: u32,
    racks: u32,
    ranks: u32,
    /// In milliseconds.
    host_timeout: u32,
    work: u32,
    uses_sdk: bool,
    saves_files: bool,
    prints_tracebacks: bool,
    sends_messages: bool,
    migrates: bool,
    has_failover: bool,
}

type Fault = fn(&mut Author);

const FAULTS: [Fault; 23] = [
    |a| a.at_host("evict-host"),
    Author::kill_rank,
    Author::kill_rank,
    Author::kill_rank,
    |a| a.at_host("kill-rank-on"),
    |a| a.at_host("kill-daemon"),
    |a| a.at_host("kill-daemon"),
    |a| a.for_a_while("crash-host"),
    |a| a.for_a_while("crash-host"),
    |a| a.for_a_while("freeze-host"),
    |a| a.for_a_while("freeze-daemon"),
    |a| a.at_machine("reset-link"),
    |a| a.at_machine("reset-link"),
    Author::partition,
    Author::partition,
    Author::partition,
    Author::slow_link,
    Author::add_host,
    Author::spawn,
    Author::pause,
    Author::operate,
    Author::operate,
    Author::rare_fault,
];

const MOVES: [Fault; 3] = [Author::migrate, |a| a.foresee("drain"), |a| a.foresee("predict-fault")];
/// Of most interest to a job that takes checkpoints.
const CHECKPOINT_FAULTS: [Fault; 7] = [
    Author::checkpoint,
    Author::restart,
    |a| a.pick(&MOVES)(a),
    |a| a.pick(&MOVES)(a),
    Author::corrupt_checkpoint,
    Author::corrupt_checkpoint,
    Author::trouble_the_disk,
];

const HEAD_FAULTS: [Fault; 9] = [
    |a| a.set("kill-head", true),
    |a| a.set("kill-head", true),
    |a| a.word("crash-host", &["head"]),
    |a| a.at_head("freeze-host"),
    |a| a.at_head("partition"),
    |a| a.at_head("stall-disk"),
    Author::freeze_head,
    Author::partition,
    Author::trouble_the_disk,
];

const RECOVERY_EVENTS: [&str; 5] =
    ["epoch-started", "restarting", "rank-failed", "host-lost", "host-suspected"];
const CHECKPOINT_EVENTS: [&str; 7] = [
    "checkpoint-started",
    "checkpoint-started",
    "checkpoint-committed",
    "checkpoint-committed",
    "checkpoint-durable",
    "checkpoint-restored",
    "checkpoint-rejected",
];
const MIGRATION_EVENTS: [&str; 8] = [
    "fault-predicted",
    "migration state=checkpointing",
    "migration state=error",
    "checkpoint-started",
    "restarting",
    "migration state=restarting",
    "migration state=finished",
    "host-drained",
];

pub fn scenario(seed: u64) -> String {
    let mut rng = Rng::with_seed(seed).fork();
    let most = if rng.u32(..4) == 0 { MOST_HOSTS } else { 9 };
    let (hosts, text) = (rng.u32(1..=most), format!("seed = {seed}\n"));
    let mut author = Author {
        rng,
        text,
        hosts,
        racks: 0,
        ranks: 0,
        host_timeout: 10_000,
        work: 0,
        uses_sdk: false,
        saves_files: false,
        prints_tracebacks: seed % 5 == 1,
        sends_messages: seed % 7 < 2,
        migrates: false,
        has_failover: false,
    };
    author.uses_sdk = author.one_in(2);
    author.saves_files = !author.uses_sdk && seed % 3 == 2;
    author.migrates = author.uses_sdk && author.hosts > 1 && author.one_in(2);
    author.has_failover = author.one_in(3);
    if author.has_failover && author.hosts > 2 && author.one_in(6) {
        author.write_takeover_scenario();
    } else if author.one_in(8) {
        author.write_mild_scenario();
    } else {
        author.write_harsh_scenario();
    }
    remove_teardown_if_migrating(author.text)
}

/// Known defect: a root cause that is stopped for a migration during its teardown is not blamed.
fn remove_teardown_if_migrating(text: String) -> String {
    let keys = ["migrate =", "drain =", "predict-fault =", "evict-host ="];
    if !keys.iter().any(|key| text.contains(key)) {
        return text;
    }
    text.split_inclusive('\n').filter(|line| !line.starts_with("teardown =")).collect()
}

impl Author {
    fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn table(&mut self, name: &str) {
        self.text += &format!("\n{name}\n");
    }

    fn set(&mut self, key: &str, value: impl Display) {
        self.text += &format!("{key} = {value}\n");
    }

    fn number(&mut self, key: &str, range: RangeInclusive<u32>) -> u32 {
        let number = self.rng.u32(range);
        self.set(key, number);
        number
    }

    fn word(&mut self, key: &str, choices: &[&str]) {
        let word = self.pick(choices);
        self.set(key, format!("{word:?}"));
    }

    fn millis(&mut self, key: &str, range: RangeInclusive<u32>) -> u32 {
        let millis = self.rng.u32(range);
        self.set(key, format!("\"{millis}ms\""));
        millis
    }

    fn sometimes(&mut self, one_in: u32, write: impl FnOnce(&mut Self)) {
        if self.one_in(one_in) {
            write(self);
        }
    }

    fn flag(&mut self, one_in: u32, key: &str) {
        self.sometimes(one_in, |author| author.set(key, true));
    }

    fn write_cluster_and_job(&mut self, policies: &[&str]) {
        self.table("[cluster]");
        self.set("hosts", self.hosts);
        let slots = self.number("slots", 1..=3);
        self.sometimes(3, |a| a.racks = a.hosts.div_ceil(a.number("rack", 2..=4)));
        self.sometimes(if self.has_failover { 2 } else { 5 }, |a| a.word("head", &["h1"]));
        self.sometimes(3, |a| a.word("latency", &["5us", "1ms", "4ms"]));
        self.sometimes(3, |a| a.word("login", &["1ms", "700ms"]));
        self.sometimes(3, |a| _ = a.number("drift-ppm", 0..=5000));
        self.sometimes(4, |a| a.word("storage-latency", &["20us", "4ms"]));
        self.sometimes(4, |a| a.word("storage-bandwidth", &["200MB/s", "50GB/s"]));
        let launcher = self.pick(&["ssh", "ssh", "ssh", "slurm", "local"]);

        self.table("[job]");
        self.word("launcher", &[launcher]);
        self.word("on-failure", policies);
        if self.has_failover {
            self.set("head-failover", true);
        } else {
            self.sometimes(16, |a| a.word("state-dir", &["state"]));
        }
        let spares = self.number("spares", self.migrates.into()..=(self.hosts - 1).min(4));
        let room = (self.hosts - spares) * slots;
        self.ranks = room;
        self.sometimes(3, |a| a.ranks = a.number("ranks", 1..=room + 2));
        self.sometimes(4, |a| a.word("map-by", &["host"]));
        if !self.one_in(4) {
            self.number("radix", 2..=3);
        }
    }

    fn write_checkpoint_options(&mut self) {
        match self.rng.u32(..8) {
            0 => self.word("checkpoint-every", &["auto", "never"]),
            _ => _ = self.millis("checkpoint-every", self.host_timeout / 20..=self.host_timeout),
        }
        self.sometimes(2, |a| a.word("checkpoint-dir", &["checkpoints"]));
        self.sometimes(3, |a| _ = a.number("checkpoint-keep", 1..=3));
        self.sometimes(4, |a| _ = a.millis("checkpoint-timeout", 100..=a.host_timeout));
    }

    fn write_restart_file_options(&mut self) {
        let is_per_rank = self.one_in(2) && !self.text.contains("min-ranks");
        self.word("checkpoint-files", &[if is_per_rank { "state*-rank{rank}" } else { "state*" }]);
        self.flag(2, "resume");
        self.sometimes(4, |a| a.word("before-restart", &["true"]));
        if self.one_in(3) {
            self.word("checkpoint-request", &["file:STOP"]);
            self.millis("checkpoint-every", self.host_timeout / 20..=self.host_timeout);
        }
    }

    fn write_saving(&mut self) {
        let step_count = self.number("steps", 3..=12);
        self.word(
            "save-style",
            &["numbered", "newest-only", "alternating", "overwritten", "renamed"],
        );
        self.number("save-fields", 1..=3);
        self.millis("save-time", 1..=self.work / step_count + 1);
        self.sometimes(2, |a| a.set("stop-status", 2));
    }

    fn write_workload(&mut self) {
        if self.uses_sdk {
            self.write_checkpoint_options();
        }
        self.saves_files &= !self.text.contains("\"continue\"");
        if self.saves_files {
            self.write_restart_file_options();
        }
        self.table("[workload]");
        if self.uses_sdk {
            self.word("checkpoint-size", &["1KiB", "1MiB", "64MiB", "1GiB"]);
            self.word("iteration", &["10us", "1ms", "30ms", "700ms"]);
        }
        self.work = self.millis("work", self.host_timeout / 10..=self.host_timeout * 4);
        self.sometimes(3, |a| a.word("kind", &["independent"]));
        if self.saves_files {
            self.write_saving();
        } else {
            self.sometimes(2, |a| _ = a.number("steps", 2..=8));
        }
        self.sometimes(2, |a| _ = a.millis("imbalance", 0..=a.work / 4));
        self.sometimes(3, |a| _ = a.number("lines", 1..=2));
        if self.sends_messages && (self.uses_sdk || !self.text.contains("\"independent\"")) {
            self.number("messages", 1..=4);
            self.flag(2, "revokes");
        }
        self.flag(4, "fetches");
        self.flag(if self.prints_tracebacks { 1 } else { 3 }, "victims");
        if self.prints_tracebacks {
            self.set("tracebacks", true);
            self.millis("teardown", 0..=6000);
        }
        // Known defect: a root cause that survives SIGTERM and then exits is not blamed.
        if self.one_in(6) && !self.prints_tracebacks {
            self.set("ignores-sigterm", true);
        }
        self.flag(8, "lacks-ulfm");
        self.sometimes(4, |a| _ = a.millis("wind-down", 0..=a.work));
    }

    /// The caller adds what the fault is.
    fn begin_job_with_one_fault(&mut self) {
        self.write_cluster_and_job(&["abort", "restart", "restart", "replace", "continue"]);
        self.write_workload();
        self.table("[[fault]]");
        self.word("on", &["epoch-started"]);
        self.millis("after", 0..=self.work);
    }

    /// Under the default settings, five seconds of trouble cost nothing.
    fn write_mild_scenario(&mut self) {
        self.begin_job_with_one_fault();
        match self.rng.u32(..5) {
            0 => self.at_machine("freeze-host"),
            1 => self.at_host("freeze-daemon"),
            2 if !self.has_failover => self.set("pause", true),
            _ => self.sides(),
        }
        let least = self.pick(&[1, 5000]);
        self.millis("for", least..=5000);
        self.expect_no_harm();
    }

    fn expect_no_harm(&mut self) {
        self.table("[expect]");
        self.set("exit", 0);
        self.set("never", r#"["host-lost says='is lost'", "rank-failed"]"#);
    }

    /// Whatever happens to the head alone, the ranks notice nothing.
    fn write_takeover_scenario(&mut self) {
        self.begin_job_with_one_fault();
        match self.rng.u32(..5) {
            0 | 1 => self.set("kill-head", true),
            2 => self.freeze_head(),
            3 => self.at_head("stall-disk"),
            _ => self.trouble_the_disk(),
        }
        self.expect_no_harm();
    }

    fn write_harsh_scenario(&mut self) {
        let policies = [
            "abort", "restart", "restart", "restart", "replace", "replace", "continue", "continue",
        ];
        self.write_cluster_and_job(&policies);
        self.host_timeout = self.pick(&[2000, 10_000, 10_000]);
        self.millis("host-timeout", self.host_timeout..=self.host_timeout);
        self.sometimes(2, |a| _ = a.number("max-restarts", 0..=12));
        if !self.uses_sdk {
            self.sometimes(3, |a| _ = a.number("min-ranks", 1..=a.ranks));
        }
        self.sometimes(6, |a| a.set("fatal-exit", 42));
        self.sometimes(4, |a| _ = a.millis("grace", 0..=20_000));
        // Only a time limit or a sensor ends a job in which a rank hangs.
        let may_hang = self.one_in(8);
        if may_hang {
            let (limit, beyond_any_step) =
                (self.rng.u32(1..=self.host_timeout * 10), self.host_timeout * 6);
            if limit % 2 == 0 {
                self.set("timeout", format!("\"{limit}ms\""));
            } else {
                self.set("hang-timeout", format!("\"{beyond_any_step}ms\""));
                self.set("startup-timeout", format!("\"{}ms\"", beyond_any_step * 2));
            }
        }
        let waits_for_hosts = self.one_in(5);
        if waits_for_hosts {
            self.millis("wait-for-hosts", 1..=self.host_timeout * 8);
        }
        self.write_workload();
        self.sometimes(5, |a| _ = a.millis("start-up", 0..=a.host_timeout));
        if self.uses_sdk {
            self.sometimes(5, |a| _ = a.millis("checkpoint-pause", 0..=a.host_timeout / 2));
        }
        if waits_for_hosts {
            self.write_outage();
        }
        // A few kinds, so that each has the chance to meet itself.
        let kinds: Vec<_> = (0..self.rng.u32(1..=6)).map(|_| self.kind_of_fault()).collect();
        let focus = self.rng.u32(..=self.work);
        if self.migrates {
            self.table("[[fault]]");
            if self.one_in(2) {
                self.millis("at", focus..=focus);
            } else {
                self.word("on", &["checkpoint-started"]);
                let soon = self.pick(&[1, 40]);
                self.millis("after", 0..=soon);
            }
            self.pick(&MOVES)(self);
        }
        if self.prints_tracebacks {
            self.table("[[fault]]");
            self.trigger(focus);
            self.at_rank("kill-rank");
            self.word("status", &["1", "42"]);
        }
        for _ in 0..self.rng.u32(1..=8) {
            self.table("[[fault]]");
            self.trigger(focus);
            if may_hang && self.one_in(3) {
                self.at_rank("hang-rank");
                self.flag(3, "unkillable");
            } else {
                self.pick(&kinds)(self);
            }
        }
    }

    /// Many hosts or all go down together, and come back one by one.
    fn write_outage(&mut self) {
        let first = if self.one_in(2) { 1 } else { self.rng.u32(1..=self.hosts) };
        let hosts: Vec<_> = (first..=self.hosts).map(|number| format!("h{number}")).collect();
        self.table("[[fault]]");
        self.millis("at", 0..=self.work);
        self.set("crash-host", format!("{hosts:?}"));
        self.millis("for", 1..=self.host_timeout);
        for host in hosts {
            self.table("[[fault]]");
            self.word("on", &["host-awaited"]);
            self.millis("after", 0..=self.host_timeout);
            self.word("add-host", &[&host]);
        }
    }

    fn kind_of_fault(&mut self) -> Fault {
        if self.has_failover && self.one_in(2) {
            return self.pick(&HEAD_FAULTS);
        }
        let one_in = if self.uses_sdk {
            2
        } else if self.saves_files {
            4
        } else {
            12
        };
        if self.one_in(one_in) { self.pick(&CHECKPOINT_FAULTS) } else { self.pick(&FAULTS) }
    }

    /// Faults crowd around the `focus`, the launch and the steps of a recovery.
    fn trigger(&mut self, focus: u32) {
        let soon = self.pick(&[0, 2, 20, 600, self.host_timeout * 3 / 2]);
        match self.rng.u32(..12) {
            0 => _ = self.millis("at", 0..=soon.max(300)),
            1..4 => _ = self.millis("at", focus..=focus + soon),
            4..6 => _ = self.millis("at", 0..=self.work * 2),
            6 => {
                self.millis("every", self.work / 8..=self.work);
                self.number("times", 2..=5);
            }
            7 => {
                self.word("on", &["epoch-started"]);
                self.millis("after", self.work.saturating_sub(soon)..=self.work + 20);
            }
            _ => {
                let events: &[&str] = match self.rng.u32(..4) {
                    1 if self.has_failover => &["head-changed"],
                    2.. if self.migrates => &MIGRATION_EVENTS,
                    1.. if self.uses_sdk => &CHECKPOINT_EVENTS,
                    _ => &RECOVERY_EVENTS,
                };
                self.word("on", events);
                self.sometimes(4, |a| _ = a.number("nth", 1..=3));
                self.sometimes(4, |a| _ = a.number("times", 2..=4));
                self.millis("after", 0..=soon);
            }
        }
    }

    /// Low numbers are the inner nodes of the tree.
    fn host(&mut self) -> String {
        let most = if self.one_in(2) { self.hosts } else { self.hosts.min(4) };
        format!("h{}", self.rng.u32(1..=most))
    }

    fn at_host(&mut self, key: &str) {
        let target = match self.rng.u32(..8) {
            0 if self.racks > 0 => format!("rack{}", self.rng.u32(1..=self.racks)),
            1 => "random".into(),
            _ => self.host(),
        };
        self.word(key, &[&target]);
    }

    fn at_machine(&mut self, key: &str) {
        if self.one_in(6) { self.word(key, &["head"]) } else { self.at_host(key) }
    }

    fn at_rank(&mut self, key: &str) {
        self.number(key, 0..=self.ranks - 1);
    }

    /// Often close to the host timeout, where the lease and the head's patience race.
    fn length(&mut self) {
        let timeout = self.host_timeout;
        let range = match self.rng.u32(..3) {
            0 => 1..=timeout,
            1 => timeout * 8 / 10..=timeout * 11 / 10,
            _ => 1..=timeout * 4,
        };
        self.millis("for", range);
    }

    fn for_a_while(&mut self, key: &str) {
        self.at_host(key);
        // A frozen host may be the head's, and then nobody could end the job.
        if key != "crash-host" || self.one_in(2) {
            self.length();
        }
    }

    fn kill_rank(&mut self) {
        self.at_rank("kill-rank");
        match self.rng.u32(..8) {
            0 | 1 => self.word("status", &["0", "1", "3", "42"]),
            2 => self.word("abort", &["0", "7", "256"]),
            3 => {
                self.word("signal", &["SEGV", "ABRT"]);
                self.millis("dump", 0..=3000);
            }
            _ => {}
        }
    }

    fn sides(&mut self) {
        let mut machines: Vec<_> = (1..=self.hosts).map(|number| format!("h{number}")).collect();
        machines.push("head".into());
        self.rng.shuffle(&mut machines);
        let cut = if self.one_in(2) { 1 } else { self.rng.usize(1..machines.len()) };
        let (mut side, mut others) = machines.split_at(cut);
        if self.one_in(2) {
            (side, others) = (others, side);
        }
        self.set("partition", format!("[{side:?}, {others:?}]"));
        self.flag(2, "one-way");
        self.flag(3, "spares-head");
    }

    fn partition(&mut self) {
        self.sides();
        if !self.one_in(4) {
            self.length();
        }
    }

    fn slow_link(&mut self) {
        self.at_machine("slow-link");
        let most = self.host_timeout / self.pick(&[1, 2, 5, 20]);
        self.millis("latency", 0..=most);
        self.sometimes(4, |a| a.word("bandwidth", &["2kB/s", "100kB/s"]));
        if !self.one_in(3) {
            self.length();
        }
    }

    fn add_host(&mut self) {
        let host = if self.one_in(2) { self.host() } else { format!("h{}", self.hosts + 1) };
        self.word("add-host", &[&host]);
    }

    fn spawn(&mut self) {
        self.number("spawn", 1..=4);
        self.at_rank("by");
    }

    fn at_head(&mut self, key: &str) {
        self.word(key, &["head"]);
        self.length();
    }

    fn freeze_head(&mut self) {
        self.set("freeze-head", true);
        self.length();
    }

    fn pause(&mut self) {
        // A job with a state directory goes on while its reader is stopped.
        if self.has_failover {
            return self.freeze_head();
        }
        self.set("pause", true);
        self.length();
    }

    fn operate(&mut self) {
        match self.rng.u32(..6) {
            0 => self.set("ps", true),
            1 | 2 => self.at_rank("kill"),
            3 => self.word("interrupt", &["INT", "TERM"]),
            _ => {
                self.word("send-signal", &["USR1", "HUP", "KILL"]);
                self.sometimes(2, |a| a.at_rank("ranks"));
            }
        }
    }

    fn checkpoint(&mut self) {
        self.set("checkpoint", true);
        self.flag(4, "stop");
    }

    fn restart(&mut self) {
        self.set("restart", true);
        self.sometimes(2, |a| _ = a.number("from", 1..=3));
    }

    fn migrate(&mut self) {
        self.at_rank("migrate");
        match self.rng.u32(..4) {
            0 => self.word("onto", &[&format!("h{}", self.hosts)]),
            1 => self.at_rank("near"),
            _ => {}
        }
    }

    fn foresee(&mut self, key: &str) {
        self.at_host(key);
        let most = self.pick(&[0, self.host_timeout]);
        self.sometimes(2, |a| _ = a.millis("within", 0..=most));
    }

    fn corrupt_checkpoint(&mut self) {
        self.word("corrupt-checkpoint", &["newest"]);
        self.at_rank("ranks");
        self.word("copies", &["all", "directory", "memory", "home"]);
    }

    fn trouble_the_disk(&mut self) {
        match self.rng.u32(..4) {
            0 | 1 => self.set("fill-disk", true),
            2 => self.set("stall-disk", true),
            _ => self.at_machine("stall-disk"),
        }
        self.length();
    }

    fn rare_fault(&mut self) {
        match self.rng.u32(..5) {
            0 => self.set("kill-head", true),
            1 => self.word("kill", &["all"]),
            2 => self.at_host("remove-program"),
            3 => self.word("crash-host", &["head"]),
            _ => self.at_head("freeze-host"),
        }
    }
}
