//! Which hosts share a kernel, and so see the same file system events.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{HostId, HostSet};

#[derive(Default, Serialize, Deserialize)]
pub struct Kernels {
    /// The hosts that have ranks in this epoch.
    pub hosts: HostSet,
    watching_hosts: HostSet,
    /// The first host of each kernel to watch. Ranks start after their own host's watch, so it
    /// misses none of their events.
    reporters: HostSet,
    kernel_ids: BTreeSet<String>,
}

impl Kernels {
    pub fn add_host(&mut self, host: HostId, kernel_id: String) {
        self.hosts.insert(host);
        self.watching_hosts.insert(host);
        if self.kernel_ids.insert(kernel_id) {
            self.reporters.insert(host);
        }
    }

    pub fn is_reporter(&self, host: HostId) -> bool {
        self.reporters.contains(host)
    }

    /// Whether the hosts may have more than one kernel. A host that is lost before it watches has
    /// written nothing.
    pub fn are_many(&self, lost_hosts: &HostSet) -> bool {
        self.reporters.len() > 1 || !(&self.hosts - lost_hosts).is_subset(&self.watching_hosts)
    }
}
