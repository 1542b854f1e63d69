//! What the processes of each rank use and do. A rank leads a session, to which all of them belong.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use stanchion_actors::rank::ProcessSample;
use stanchion_protocol::{Activity, Usage};

use super::process_tree::{get_field, read_proc_file};
use super::processes;

#[derive(Default)]
pub struct Session {
    pub pids: Vec<u32>,
    pub usage: Usage,
    pub activity: Activity,
}

/// By their leaders. One without a living process is left out.
pub fn sessions(leaders: impl Iterator<Item = u32>) -> HashMap<u32, Session> {
    let mut sessions: HashMap<_, _> = leaders.map(|pid| (pid, Session::default())).collect();
    // SAFETY: no memory is involved.
    let [page, ticks] =
        [libc::_SC_PAGESIZE, libc::_SC_CLK_TCK].map(|name| unsafe { libc::sysconf(name) } as u64);
    for pid in processes::ids() {
        // SAFETY: no memory is involved. rustix would not take the kernel's own session, which is 0.
        let leader = unsafe { libc::getsid(pid as i32) };
        // That call costs a hundredth of what reading the file does.
        let Some(session) = sessions.get_mut(&(leader as u32)) else { continue };
        let Some(stat) = processes::stat(pid).filter(|stat| !stat.is_zombie) else { continue };
        session.pids.push(pid);
        session.usage.cpu += Duration::from_millis(stat.cpu_ticks * 1000 / ticks);
        session.usage.memory += stat.resident_pages * page;
        session.activity = session.activity.max(stat.activity);
    }
    sessions.retain(|_, session| !session.pids.is_empty());
    sessions
}

/// Samples the processes of the session that `leader` started.
pub fn sample_session(leader: u32) -> ProcessSample {
    let session = sessions([leader].into_iter()).remove(&leader).unwrap_or_default();
    let mut sample = ProcessSample { cpu_time: session.usage.cpu, ..ProcessSample::default() };
    for pid in session.pids {
        let (status, io) = (read_proc_file(pid, "status"), read_proc_file(pid, "io"));
        sample.is_dumping_core |= get_field(&status, "CoreDumping") == Some("1");
        sample.written_bytes += get_field(&io, "wchar").and_then(|n| n.parse().ok()).unwrap_or(0);
    }
    sample
}

/// In bytes, with each shared page divided among its users. This may block.
pub fn proportional_memory(pids: &[u32]) -> u64 {
    let kibibytes = |pid| {
        let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix("Pss:"))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    pids.iter().filter_map(kibibytes).sum::<u64>() << 10
}

pub fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
