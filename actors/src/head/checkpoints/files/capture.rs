//! Turns the daemons' reports of one epoch into complete sets of proven files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{
    FileActivity, FileName, FilePosition, FileSet, HostId, InspectRequest, InspectResult, Rank,
};

use super::order::SaveOrder;
use super::series::{IdCounter, RequestState, Series};
use super::version::{Conditions, Reference, Status, Version};

/// How many sets may wait for the files of a rank that lags behind.
const MAX_PARTIAL_SETS: usize = 16;

/// A checkpoint of which every file is proven.
pub struct ProvenSet {
    pub set: FileSet,
    /// The lowest [`Version::id`] in it.
    pub first_version_id: u64,
    pub is_present: bool,
    pub is_response: bool,
}

#[derive(Serialize, Deserialize)]
struct PartialSet {
    name: String,
    /// Files that are overwritten belong together only if they were written equally often.
    write_count: Option<u32>,
    versions: BTreeMap<Rank, Version>,
}

/// The last signal that a host has sent to its ranks.
#[derive(Default, Serialize, Deserialize)]
struct SignalState {
    is_stop: bool,
    is_caught: bool,
    /// What its ranks have begun since, if another host reports the activity of its kernel.
    response_roots: BTreeSet<OsString>,
}

/// What the head has asked of the program.
#[derive(Clone, Copy, PartialEq)]
pub enum PendingRequest {
    None,
    BySignal,
    ByFileOrCommand,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Capture {
    /// One for each rank, or one at rank 0 for a checkpoint that all share.
    series: BTreeMap<Rank, Series>,
    changed_series: BTreeSet<Rank>,
    partial_sets: Vec<PartialSet>,
    signals: BTreeMap<HostId, SignalState>,
    conditions: Conditions,
}

impl Capture {
    /// Continues after the checkpoint that the epoch resumes from.
    pub fn resume_from(set: &FileSet) -> Self {
        let build_series = |index: usize| {
            let order = SaveOrder::new(set.get_root(index).into(), set.position.clone());
            let reference = (set.seals.get(index).zip(set.members.get(index)))
                .map(|(seal, member)| Reference::new(seal, member.shape, 0, None));
            (Rank(index as u32), Series::new(order, reference))
        };
        Self { series: (0..set.paths.len()).map(build_series).collect(), ..Self::default() }
    }

    fn get_series(&mut self, rank: Option<Rank>) -> &mut Series {
        let rank = rank.unwrap_or(Rank(0));
        self.changed_series.insert(rank);
        self.series.entry(rank).or_default()
    }

    pub fn iter_versions(&self) -> impl Iterator<Item = &Version> {
        let proven_versions = self.partial_sets.iter().flat_map(|set| set.versions.values());
        self.series.values().flat_map(|series| &series.versions).chain(proven_versions)
    }

    /// Returns how many saves have begun in this epoch, counted on rank 0.
    pub fn count_versions(&self) -> u32 {
        self.series.get(&Rank(0)).map_or(0, |series| series.version_count)
    }

    pub fn has_unique_names(&self) -> bool {
        self.series.values().next().is_some_and(|series| series.order.has_unique_names())
    }

    pub fn is_any_signal_caught(&self) -> bool {
        self.signals.values().any(|signal| signal.is_caught)
    }

    pub fn was_stopped(&self) -> bool {
        self.signals.values().any(|signal| signal.is_stop)
    }

    fn get_request_state(&self, host: HostId, request: PendingRequest) -> RequestState {
        let signal = self.signals.get(&host);
        let is_stopping = signal.is_some_and(|signal| signal.is_stop);
        let write_responds = request == PendingRequest::ByFileOrCommand && !is_stopping;
        let follows_signal = signal.is_some_and(|signal| signal.is_caught)
            && (is_stopping || request == PendingRequest::BySignal);
        RequestState {
            new_version_responds: write_responds || follows_signal,
            write_responds,
            is_stopping,
        }
    }

    pub fn handle_activity(
        &mut self,
        host: HostId,
        name: &FileName,
        activity: &FileActivity,
        request: PendingRequest,
        ids: &mut IdCounter,
    ) {
        let request = self.get_request_state(host, request);
        let is_created = matches!(activity, FileActivity::Created { .. });
        self.get_series(name.rank).handle_activity(host, name, activity, request, ids);

        let is_amended = *activity == FileActivity::Modified && self.has_unique_names();
        let Some(rank) = name.rank else { return };
        for set in self.partial_sets.iter_mut().filter(|set| set.name == name.set) {
            if is_amended {
                set.versions.remove(&rank);
            } else if is_created || *activity == FileActivity::Deleted {
                set.versions.entry(rank).and_modify(|version| version.is_present = false);
            }
        }
    }

    /// Takes in a repeat of what another host of the same kernel reports. Only `host` knows whether
    /// its own ranks had their signal by then.
    pub fn handle_repeated_activity(
        &mut self,
        host: HostId,
        name: &FileName,
        activity: &FileActivity,
        request: PendingRequest,
    ) {
        if matches!(activity, FileActivity::Created { .. })
            && self.get_request_state(host, request).new_version_responds
            && let Some(signal) = self.signals.get_mut(&host)
        {
            signal.response_roots.insert(name.root.clone());
        }
    }

    /// A stop may cut short any save that has begun, even the response to an earlier request.
    pub fn record_signal(&mut self, host: HostId, is_stop: bool, is_caught: bool) {
        let is_stop = is_stop || self.signals.get(&host).is_some_and(|signal| signal.is_stop);
        self.signals.insert(host, SignalState { is_stop, is_caught, ..SignalState::default() });
        if is_stop {
            let versions = self.series.values_mut().flat_map(|series| &mut series.versions);
            let own_versions = versions.filter(|version| version.writers.contains_key(&host));
            own_versions.for_each(|version| version.is_response = false);
        }
    }

    /// After lost events, any unproven version may have changed.
    pub fn invalidate_versions(&mut self) {
        for (rank, series) in &mut self.series {
            series.versions.iter_mut().for_each(Version::invalidate);
            self.changed_series.insert(*rank);
        }
    }

    /// Returns the error that the response reports, if any.
    pub fn record_inspection(
        &mut self,
        host: HostId,
        (rank, request_id): (Option<Rank>, u64),
        result: InspectResult,
    ) -> Option<String> {
        self.get_series(rank).record_inspection(host, request_id, result)
    }

    fn update_conditions(&mut self, conditions: Conditions) {
        if conditions == self.conditions {
            return;
        }
        let is_first_clean_stop = conditions.is_clean_stop && !self.conditions.is_clean_stop;
        self.conditions = conditions;
        self.changed_series.extend(self.series.keys());
        let newest_versions =
            self.series.values_mut().filter_map(|series| series.versions.back_mut());
        for version in newest_versions.filter(|_| is_first_clean_stop) {
            let has_root =
                |signal: &SignalState| signal.response_roots.contains(&version.name.root);
            version.is_response |=
                version.name.rank.is_none() && self.signals.values().any(has_root);
            if let Status::Unsealable = version.status {
                version.status = Status::Uninspected;
            }
        }
    }

    /// Appends the inspections that are due to `requests`, and returns the newly complete sets.
    /// A set has `member_count` members.
    pub fn poll(
        &mut self,
        conditions: Conditions,
        member_count: u32,
        copy_prefix: Option<&str>,
        ids: &mut IdCounter,
        requests: &mut Vec<(HostId, InspectRequest)>,
    ) -> Vec<ProvenSet> {
        self.update_conditions(conditions);
        let mut proven_sets = Vec::new();
        for rank in std::mem::take(&mut self.changed_series) {
            let series = self.series.get_mut(&rank).expect("it has changed");
            series.start_inspections(&self.conditions, copy_prefix, ids, requests);
            let versions: Vec<_> =
                std::iter::from_fn(|| series.pop_proven_version(&self.conditions)).collect();
            let (has_many_names, is_by_creation) =
                (series.order.has_many_names(), series.order.position.is_by_creation);
            for version in versions {
                let is_last_response =
                    version.is_response && !version.is_overwritten && self.conditions.is_clean_stop;
                let is_directory =
                    version.get_sealed().is_some_and(|(_, member)| member.shape.is_directory);
                let is_overwriting = match has_many_names {
                    true => version.is_rewrite && !is_directory,
                    false => version.is_rewrite || !version.is_published,
                };
                let is_overwriting = is_overwriting && !is_last_response;
                let set = self.add_to_set(rank, version, is_overwriting, member_count);
                proven_sets.extend(set.map(|set| set.into_proven(is_by_creation)));
            }
        }
        proven_sets
    }

    /// Returns the set of `version` if that completes it.
    fn add_to_set(
        &mut self,
        rank: Rank,
        version: Version,
        is_overwriting: bool,
        member_count: u32,
    ) -> Option<PartialSet> {
        let total: u32 = version.writers.values().map(|counts| counts.total).sum();
        let write_count = is_overwriting.then_some(total);
        let is_match = |set: &PartialSet| {
            set.name == version.name.set
                && set.write_count.unwrap_or(1) == write_count.unwrap_or(1)
                && !set.versions.contains_key(&rank)
        };
        let index = self.partial_sets.iter().rposition(is_match).unwrap_or_else(|| {
            if self.partial_sets.len() == MAX_PARTIAL_SETS {
                let compute_priority =
                    |set: &PartialSet| set.versions.values().next().map(Version::compute_priority);
                let older_sets = self.partial_sets.iter().enumerate().take(MAX_PARTIAL_SETS / 2);
                let skipped = older_sets.min_by_key(|(_, set)| compute_priority(set));
                self.partial_sets.remove(skipped.map_or(0, |(index, _)| index));
            }
            let name = version.name.set.clone();
            self.partial_sets.push(PartialSet { name, write_count, versions: BTreeMap::new() });
            self.partial_sets.len() - 1
        });
        let versions = &mut self.partial_sets[index].versions;
        versions.insert(rank, version);
        let is_complete = versions.len() == member_count as usize;
        is_complete.then(|| self.partial_sets.drain(..=index).next_back()).flatten()
    }

    /// Whether every series has a closed version with at least the id `min_id`.
    pub fn has_closed_response(&self, min_id: u64, member_count: u32) -> bool {
        self.series.len() == member_count as usize
            && self.series.values().all(|series| {
                series
                    .versions
                    .back()
                    .is_some_and(|version| version.id >= min_id && version.get_sealed().is_some())
            })
    }

    /// Whether the program has a file of its newest save open.
    pub fn is_saving(&self) -> bool {
        let mut newest_versions = self.series.values().filter_map(|series| series.versions.back());
        newest_versions.any(|version| !version.busy_hosts.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        self.changed_series.is_empty()
            && !self.series.values().any(|series| series.has_pending_proof(&self.conditions))
    }
}

impl PartialSet {
    fn into_proven(self, is_by_creation: bool) -> ProvenSet {
        let first = self.versions.values().next().expect("a set has a member");
        let (numbers, initial_numbers) =
            (first.name.numbers.clone(), first.initial_numbers.clone());
        let position = FilePosition { numbers, initial_numbers, is_by_creation };
        let mut proven = ProvenSet {
            set: FileSet { name: self.name, position, ..FileSet::default() },
            first_version_id: u64::MAX,
            is_present: true,
            is_response: true,
        };
        for version in self.versions.into_values() {
            let (seal, mut member) = version.get_sealed().cloned().expect("it is proven");
            (member.root, member.samples) = (version.name.root, Vec::new());
            proven.set.paths.push(version.name.path);
            proven.set.seals.push(seal);
            proven.set.members.push(member);
            proven.first_version_id = proven.first_version_id.min(version.id);
            proven.is_present &= version.is_present;
            proven.is_response &= version.is_response;
        }
        proven
    }
}
