//! The launcher's resource limits and umask, for the ranks of every host.

use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit};
use stanchion_protocol::ProcessLimits;

const RESOURCES: [Resource; 16] = {
    use Resource::*;
    [
        As, Core, Cpu, Data, Fsize, Locks, Memlock, Msgqueue, Nice, Nofile, Nproc, Rss, Rtprio,
        Rttime, Sigpending, Stack,
    ]
};
/// The limits that users raise on purpose. Hosts differ in the others without harm.
const REPORTED: [(Resource, &str); 2] = [(Resource::Stack, "-s"), (Resource::Core, "-c")];
const UNLIMITED: u64 = u64::MAX;

fn get_limit(resource: Resource) -> (u64, u64) {
    let Rlimit { current, maximum } = process::getrlimit(resource);
    (current.unwrap_or(UNLIMITED), maximum.unwrap_or(UNLIMITED))
}

/// Call this before the limit on open files is raised, and while no other thread creates files.
pub fn read_limits() -> ProcessLimits {
    let umask = process::umask(Mode::RWXG | Mode::RWXO);
    process::umask(umask);
    ProcessLimits { umask: umask.bits(), resources: RESOURCES.map(get_limit).into() }
}

/// Returns the limits that a child of this process must set in order to have the job's.
pub fn resolve_limits(job: &ProcessLimits) -> Vec<(Resource, Rlimit)> {
    let resolve = |(resource, &(soft, hard)): (Resource, &(u64, u64))| {
        let (host_soft, host_hard) = get_limit(resource);
        let limit = match resource {
            // RDMA needs what a compute node allows, which is far more than a login node does.
            Resource::Memlock => (soft.clamp(host_soft, host_hard), host_hard),
            _ => (soft.min(host_hard), hard.min(host_hard)),
        };
        let [current, maximum] = [limit.0, limit.1].map(|n| (n != UNLIMITED).then_some(n));
        // A child resets its limit on open files, which this process has raised.
        (limit != (host_soft, host_hard) || resource == Resource::Nofile)
            .then_some((resource, Rlimit { current, maximum }))
    };
    RESOURCES.into_iter().zip(&job.resources).filter_map(resolve).collect()
}

/// Gives this process the job's umask. Returns a warning for each limit that it cannot grant.
pub fn adopt_limits(job: &ProcessLimits) -> Vec<String> {
    process::umask(Mode::from_bits_truncate(job.umask));
    let describe = |(resource, (soft, _)): (Resource, &(u64, u64))| {
        let (_, option) = REPORTED.iter().find(|(reported, _)| *reported == resource)?;
        let host_hard = Some(get_limit(resource).1).filter(|hard| hard < soft)?;
        Some(format!(
            "a host's hard limit of {} KiB is below the job's `ulimit {option}`, and its ranks get \
             the lower one",
            host_hard >> 10
        ))
    };
    RESOURCES.into_iter().zip(&job.resources).filter_map(describe).collect()
}
