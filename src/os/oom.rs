//! Tells a SIGKILL of the kernel's out-of-memory killer from any other, by the cgroup's kill count.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use stanchion_protocol::OomKill;

const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A kill that no rank has died of within this time concerned another process.
const ATTRIBUTION_TIMEOUT: Duration = Duration::from_secs(60);

pub struct OomMonitor {
    /// `None` if the kernel keeps no count.
    counter_path: Option<PathBuf>,
    kill_count: Cell<u64>,
    unattributed_count: Cell<u64>,
    last_kill_time: Cell<Instant>,
}

/// Returns the files that may count this process's kills, the most specific first.
fn list_counter_paths(cgroups: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for line in cgroups.lines() {
        let (mount, group, file) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "memory", group] => ("/sys/fs/cgroup/memory", group, "memory.oom_control"),
            [_, "", group] => ("/sys/fs/cgroup", group, "memory.events"),
            _ => continue,
        };
        // The controller may be enabled only above, and a container has its own group at the mount.
        let groups = std::path::Path::new(group.trim_start_matches('/')).ancestors();
        paths.extend(groups.map(|group| PathBuf::from(mount).join(group).join(file)));
    }
    paths.push("/proc/vmstat".into());
    paths
}

fn read_kill_count(path: &PathBuf) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

impl OomMonitor {
    /// Call this before the first rank starts.
    pub fn start() -> Rc<Self> {
        let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut paths = list_counter_paths(&cgroups).into_iter();
        let (kill_count, counter_path) =
            paths.find_map(|path| Some((read_kill_count(&path)?, path))).unzip();
        let monitor = Rc::new(Self {
            counter_path,
            kill_count: kill_count.unwrap_or(0).into(),
            unattributed_count: Cell::new(0),
            last_kill_time: Instant::now().into(),
        });
        let polled = monitor.clone();
        actix::spawn(async move {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                polled.poll_counter();
            }
        });
        monitor
    }

    fn poll_counter(&self) {
        if self.last_kill_time.get().elapsed() > ATTRIBUTION_TIMEOUT {
            self.unattributed_count.set(0);
        }
        let Some(count) = self.counter_path.as_ref().and_then(read_kill_count) else { return };
        let new_count = count.saturating_sub(self.kill_count.replace(count));
        if new_count > 0 {
            self.unattributed_count.update(|old_count| old_count + new_count);
            self.last_kill_time.set(Instant::now());
        }
    }

    /// Call this for a rank that has failed. Each kill explains one rank that `got_sigkill`.
    pub fn attribute_kill(&self, got_sigkill: bool) -> Option<OomKill> {
        self.poll_counter();
        let remaining_count = self.unattributed_count.get().checked_sub(1)?;
        if !got_sigkill {
            return Some(OomKill::OtherProcess);
        }
        self.unattributed_count.set(remaining_count);
        Some(OomKill::Rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kill_explains_one_sigkill() {
        let counter = tempfile::NamedTempFile::new().unwrap();
        let monitor = OomMonitor {
            counter_path: Some(counter.path().into()),
            kill_count: Cell::new(3),
            unattributed_count: Cell::new(0),
            last_kill_time: Instant::now().into(),
        };
        fs::write(&counter, "oom_kill_disable 0\noom_kill 3\n").unwrap();
        assert_eq!(monitor.attribute_kill(true), None);
        fs::write(&counter, "oom 9\noom_kill 4\noom_group_kill 0\n").unwrap();
        assert_eq!(monitor.attribute_kill(false), Some(OomKill::OtherProcess));
        assert_eq!(monitor.attribute_kill(true), Some(OomKill::Rank));
        assert_eq!(monitor.attribute_kill(true), None);
    }

    #[test]
    fn counter_is_sought_from_the_own_cgroup_upwards() {
        let expected = [
            "/sys/fs/cgroup/memory/job/memory.oom_control",
            "/sys/fs/cgroup/memory/memory.oom_control",
            "/sys/fs/cgroup/step/memory.events",
            "/sys/fs/cgroup/memory.events",
            "/proc/vmstat",
        ];
        let paths = list_counter_paths("4:memory:/job\n3:cpuset:/\n0::/step\n");
        assert_eq!(paths, expected.map(PathBuf::from));
    }
}
