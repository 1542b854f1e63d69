//! The successive versions that one rank writes, or that all ranks write together.

use std::collections::VecDeque;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    CopyRequest, FileActivity, FileName, HostId, HostSet, InspectRequest, InspectResult,
    WriteCounts,
};

use super::order::SaveOrder;
use super::rewrite::ChangedSamples;
use super::version::{Conditions, Inspection, Reference, Status, Version};

/// A program may save faster than its checkpoints can be sealed. Some are then skipped.
const MAX_PENDING_VERSIONS: usize = 16;
const MAX_INSPECTIONS: usize = 4;

/// What the ranks of the reporting host had been asked when the activity occurred.
#[derive(Clone, Copy)]
pub struct RequestState {
    /// A version that begins now responds to a request or to SIGTERM.
    pub new_version_responds: bool,
    /// So does a write to an existing version, since no signal interrupts the program.
    pub write_responds: bool,
    pub is_stopping: bool,
}

/// The source of ids for versions, inspections and private copies.
#[derive(Default, Serialize, Deserialize)]
pub struct IdCounter(pub u64);

impl IdCounter {
    fn allocate_id(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    /// The unproven versions, oldest first.
    pub versions: VecDeque<Version>,
    pub order: SaveOrder,
    pub reference: Option<Reference>,
    /// The last root that was written without being progress. It may be a temporary name.
    ignored_root: Option<OsString>,
    /// Of the newest proven version.
    write_count: Option<u32>,
    pub version_count: u32,
    /// The program has written to a checkpoint that already had evidence of being complete.
    completes_late: bool,
}

impl Series {
    pub fn new(order: SaveOrder, reference: Option<Reference>) -> Self {
        Self { order, reference, ..Self::default() }
    }

    /// Returns the newest version of `name`, unless it is proven or overwritten.
    fn find_version(&mut self, name: &FileName) -> Option<&mut Version> {
        let newest = self.versions.iter_mut().rfind(|version| version.name.root == name.root);
        newest.filter(|version| !version.is_overwritten)
    }

    pub fn handle_activity(
        &mut self,
        host: HostId,
        name: &FileName,
        activity: &FileActivity,
        request: RequestState,
        ids: &mut IdCounter,
    ) {
        match activity {
            FileActivity::Created { is_published } => {
                // Each host reports its own first write to a file that they share.
                let is_joining = self.find_version(name).is_some_and(|version| {
                    version.is_present && !version.writers.contains_key(&host)
                });
                if is_joining {
                    self.record_write(host, name, request, ids);
                } else {
                    self.begin_version(host, name, *is_published, request, ids);
                }
            }
            FileActivity::MovedIn => {
                self.find_version(name).into_iter().for_each(|version| version.was_moved_in = true);
            }
            FileActivity::Overwritten => {
                let mut versions = self.versions.iter_mut().rev();
                if versions.any(|version| version.name.root == name.root)
                    && let Some(previous) = versions.find(|version| version.name.root == name.root)
                {
                    previous.is_overwritten = previous.busy_hosts.is_empty();
                }
            }
            FileActivity::Modified
                if self.order.is_next_in_small_ring(name) && self.find_version(name).is_none() =>
            {
                self.begin_version(host, name, false, request, ids);
            }
            FileActivity::Modified => self.record_write(host, name, request, ids),
            FileActivity::Reopened => {
                if let Some(version) = self.find_version(name) {
                    version.invalidate();
                    version.busy_hosts.insert(host);
                }
            }
            FileActivity::Closed(counts) => {
                if let Some(version) = self.find_version(name) {
                    version.writers.insert(host, *counts);
                    version.busy_hosts.remove(host);
                    if let Status::Unsealable = version.status {
                        version.status = Status::Uninspected;
                    }
                }
            }
            FileActivity::Renamed(old_name) => self.rename(host, old_name, name, request, ids),
            FileActivity::Deleted => {
                self.find_version(name).into_iter().for_each(|version| version.is_present = false);
            }
        }
    }

    fn begin_version(
        &mut self,
        host: HostId,
        name: &FileName,
        is_published: bool,
        request: RequestState,
        ids: &mut IdCounter,
    ) {
        let is_rewrite = self.order.contains(name);
        if !self.order.advance(name) {
            self.find_version(name).into_iter().for_each(|version| version.is_present = false);
            self.ignored_root = Some(name.root.clone());
            return;
        }
        let newest_id = self.versions.back().map_or(0, |version| version.id);
        // A version that its successor has only partly overwritten can get no more evidence.
        self.versions.retain(|version| {
            version.name.root != name.root
                || version.is_present
                || version.has_evidence(&Conditions::default())
                || version.id == newest_id
        });
        for version in &mut self.versions {
            // A file without a number beside numbered ones is something else, such as settings.
            let is_same_kind = version.initial_numbers.is_empty() == name.numbers.is_empty();
            if version.name.root == name.root {
                version.record_replacement(host);
            } else if version.busy_hosts.is_empty() && is_same_kind && !version.is_overwritten {
                version.successor_count += 1;
            }
            if let Status::Unsealable = version.status {
                version.status = Status::Uninspected;
            }
        }
        self.version_count += 1;
        let previous_write_count = self.versions.back().map(Version::count_writes);
        self.push_version(host, name, ids);
        let version = self.versions.back_mut().expect("it was just added");
        version.previous_write_count = previous_write_count.or(self.write_count);
        // A script may rename the file of a program that the stop has cut short.
        version.is_published = is_published && !request.is_stopping;
        (version.is_rewrite, version.is_response) = (is_rewrite, request.new_version_responds);
    }

    fn push_version(&mut self, host: HostId, name: &FileName, ids: &mut IdCounter) {
        if self.versions.len() >= MAX_PENDING_VERSIONS {
            let older_versions = self.versions.iter().enumerate().take(MAX_PENDING_VERSIONS - 2);
            let skipped = older_versions.min_by_key(|(_, version)| version.compute_priority());
            self.versions.remove(skipped.map_or(0, |(index, _)| index));
        }
        let id = ids.allocate_id();
        self.versions.push_back(Version {
            id,
            ordinal: self.version_count,
            was_reopened: false,
            was_moved_in: false,
            name: name.clone(),
            initial_numbers: self.order.position.initial_numbers.clone(),
            writers: [(host, WriteCounts::default())].into(),
            busy_hosts: HostSet::one(host),
            status: Status::Uninspected,
            is_present: true,
            is_rewrite: true,
            previous_write_count: None,
            is_published: false,
            is_response: false,
            is_overwritten: false,
            successor_count: 0,
            is_confirmed: false,
            copy_id: id,
            previous_state: None,
            changed_samples: ChangedSamples::default(),
            is_rewritten_in_place: false,
        });
    }

    fn record_write(
        &mut self,
        host: HostId,
        name: &FileName,
        request: RequestState,
        ids: &mut IdCounter,
    ) {
        let is_proven = self.find_version(name).is_none();
        let had_evidence = match self.find_version(name) {
            Some(version) => {
                version.successor_count > 0
                    || version.is_published && (version.was_moved_in || version.has_content())
            }
            None => self.order.is_recent(name),
        };
        self.completes_late |= had_evidence && self.order.has_many_names();
        // The newest proven version needs new evidence. An older one is superseded anyway.
        if is_proven && self.order.is_newest(name) {
            self.push_version(host, name, ids);
        }
        if let Some(version) = self.find_version(name) {
            version.was_reopened |= is_proven || had_evidence || version.has_content();
            version.save_state(|| ids.allocate_id());
            version.invalidate();
            version.is_present = true;
            version.is_response |= request.write_responds;
            version.writers.entry(host).or_default();
            version.busy_hosts.insert(host);
        }
    }

    fn rename(
        &mut self,
        host: HostId,
        old_name: &FileName,
        name: &FileName,
        request: RequestState,
        ids: &mut IdCounter,
    ) {
        if self.ignored_root.take_if(|root| *root == old_name.root).is_some() {
            return self.begin_version(host, name, true, request, ids);
        }
        self.find_version(name).into_iter().for_each(|version| version.is_present = false);
        self.order.rename(old_name, name);
        let Some(version) = self.find_version(old_name) else { return };
        version.name = name.clone();
        version.is_published = version.busy_hosts.is_empty() && !request.is_stopping;
        version.is_response |= request.new_version_responds;
        if version.get_sealed().is_none() {
            version.status = Status::Uninspected;
        }
    }

    /// Returns the error of a response to a current inspection, if it has one.
    pub fn record_inspection(
        &mut self,
        host: HostId,
        request_id: u64,
        result: InspectResult,
    ) -> Option<String> {
        let index = self.versions.iter().position(|version| {
            matches!(&version.status, Status::Inspecting(current) if current.request_id == request_id)
        })?;
        let error = self.versions[index].record_inspection(host, result);
        if let Some(previous) = self.versions[index].split_rewritten_state() {
            self.versions.insert(index, previous);
        }
        error
    }

    /// Starts the inspections that are due. `copy_prefix` is set while private copies are needed.
    pub fn start_inspections(
        &mut self,
        conditions: &Conditions,
        copy_prefix: Option<&str>,
        ids: &mut IdCounter,
        requests: &mut Vec<(HostId, InspectRequest)>,
    ) {
        let has_unique_names = self.order.has_unique_names();
        self.versions.iter_mut().for_each(|version| version.abandon_lost_hosts(conditions));
        let mut inspection_count =
            self.versions.iter().filter(|version| version.is_inspecting()).count();
        for version in &mut self.versions {
            let has_unseen_writers = version.has_unseen_writers(conditions);
            let is_due = version.busy_hosts.is_empty()
                && version.is_present
                && (inspection_count < MAX_INSPECTIONS || conditions.is_epoch_ending)
                && (version.has_evidence(conditions) || !conditions.is_epoch_ending);
            let needs_confirmation = has_unseen_writers
                && !version.is_confirmed
                && (version.is_overwritten || version.successor_count > 0);
            let mut inspection = match &mut version.status {
                Status::Uninspected if is_due => Inspection::default(),
                Status::Inspected(inspection) if needs_confirmation => std::mem::take(inspection),
                _ => continue,
            };
            version.is_confirmed = needs_confirmation;
            let live_hosts = &conditions.hosts - &conditions.lost_hosts;
            let writer = version.writers.keys().copied().find(|host| live_hosts.contains(*host));
            let Some(writer) =
                writer.filter(|_| !has_unseen_writers || live_hosts == conditions.hosts)
            else {
                version.status = Status::Unsealable;
                continue;
            };
            inspection.request_id = ids.allocate_id();
            inspection.pending_hosts = match version.name.rank {
                Some(_) => HostSet::one(writer),
                None => live_hosts,
            };
            let may_link = has_unique_names && !version.is_rewrite || version.is_published;
            for host in inspection.pending_hosts.iter() {
                let seals = host == writer && inspection.sealed.is_none();
                let copy = copy_prefix.filter(|_| seals).map(|prefix| CopyRequest {
                    name: format!("{prefix}{}", version.copy_id),
                    may_link,
                });
                let seals_at = seals.then(|| version.writers[&writer].total);
                let (request_id, name) = (inspection.request_id, version.name.clone());
                requests.push((host, InspectRequest { request_id, name, seals_at, copy }));
            }
            version.status = Status::Inspecting(inspection);
            inspection_count += 1;
        }
    }

    /// Removes and returns the oldest proven version, and gives up those before it.
    pub fn pop_proven_version(&mut self, conditions: &Conditions) -> Option<Version> {
        let has_unique_name =
            |version: &Version| self.order.has_many_names() && !version.is_rewrite;
        let index = self.versions.iter().position(|version| {
            let awaits_write =
                self.completes_late && !version.was_reopened && version.successor_count < 2;
            (!awaits_write || conditions.is_clean_stop || conditions.is_finished)
                && version.is_proven(self.reference.as_ref(), has_unique_name(version), conditions)
        });
        let Some(index) = index else {
            self.discard_overwritten_versions();
            return None;
        };
        let version = self.versions.drain(..=index).next_back()?;
        self.reference = version.build_reference(self.reference.as_ref());
        self.write_count = Some(version.count_writes());
        Some(version)
    }

    /// No further evidence can come for them. If the program's saves have become smaller, the next
    /// one is compared with the smaller size.
    fn discard_overwritten_versions(&mut self) {
        self.versions.retain(|version| {
            let is_final = version.is_overwritten && !version.is_inspecting();
            if is_final && let Some(reference) = version.build_reference(self.reference.as_ref()) {
                self.reference = Some(reference);
            }
            !is_final
        });
    }

    /// Whether an inspection is under way that could prove a version.
    pub fn has_pending_proof(&self, conditions: &Conditions) -> bool {
        self.versions
            .iter()
            .any(|version| version.is_inspecting() && version.has_evidence(conditions))
    }
}
