//! A daemon's driver for restart files. It runs the production tracker on the model's events.

use stanchion_actors::DaemonInput;
use stanchion_actors::daemon::FileEffect;
use stanchion_actors::file_tracker::{FileEvent, FileTracker};
use stanchion_protocol::{
    Epoch, FileMember, FileName, FileReport, HostId, InspectRequest, InspectResult, RankSet,
};

use super::FileTask;
use crate::sim::world::{Due, World};

pub struct Watcher {
    epoch: Epoch,
    ranks: RankSet,
    tracker: FileTracker,
    /// The inspections whose seals are being computed, and that no event has cancelled.
    pending_seals: Vec<(u64, FileName)>,
}

impl World<'_> {
    fn shares_kernel(&self, host: HostId, other: HostId) -> bool {
        host == other || self.scenario.cluster.is_local
    }

    fn send_file_report(&mut self, host: HostId, report: FileReport) {
        if let Some(watcher) = self.restart_files.watchers.get(&host) {
            self.tell_daemon(host, DaemonInput::Files(watcher.epoch, report));
        }
    }

    fn send_file_activity(&mut self, host: HostId) {
        let watcher = self.restart_files.watchers.get_mut(&host);
        for (name, activity) in
            watcher.map(|watcher| std::mem::take(&mut watcher.tracker.reports)).unwrap_or_default()
        {
            self.send_file_report(host, FileReport::Activity(name.into(), activity));
        }
    }

    /// Shows `events`, which a process on `origin` has caused, to each host of that kernel.
    pub(super) fn deliver_file_events(
        &mut self,
        origin: HostId,
        name: &FileName,
        events: Vec<FileEvent>,
    ) {
        self.stir();
        let hosts = self.restart_files.watchers.keys().copied();
        for host in hosts.filter(|host| self.shares_kernel(*host, origin)).collect::<Vec<_>>() {
            let watcher = self.restart_files.watchers.get_mut(&host).expect("it was listed");
            if name.rank.is_none_or(|rank| watcher.ranks.contains(rank)) {
                watcher.pending_seals.retain(|(_, sealed_name)| sealed_name != name);
                events
                    .iter()
                    .for_each(|event| watcher.tracker.handle_event(self.now, name, event.clone()));
                watcher.tracker.report_closed(self.now);
                self.send_file_activity(host);
            }
        }
    }

    pub fn execute_file_effect(&mut self, host: HostId, effect: FileEffect) {
        let report = match effect {
            FileEffect::Watch(epoch) => {
                let plan = self.daemon(host).and_then(|daemon| daemon.plan.as_ref());
                let ranks = plan.map(|plan| plan.ranks_on(host)).unwrap_or_default();
                let (tracker, pending_seals) = Default::default();
                let watchers = &mut self.restart_files.watchers;
                match epoch {
                    Some(epoch) => {
                        watchers.insert(host, Watcher { epoch, ranks, tracker, pending_seals })
                    }
                    None => watchers.remove(&host),
                };
                FileReport::Watching(if self.scenario.cluster.is_local {
                    String::new()
                } else {
                    host.to_string()
                })
            }
            FileEffect::Inspect { request, pids, are_ranks_alive } => {
                let are_ranks_alive = are_ranks_alive
                    && pids.into_iter().all(|pid| self.processes.living(pid).is_some());
                let Some(result) = self.start_inspection(host, &request, are_ranks_alive) else {
                    return;
                };
                FileReport::Inspected {
                    request_id: request.request_id,
                    rank: request.name.rank,
                    result,
                }
            }
            FileEffect::ReportSignal { is_stop, .. } => {
                FileReport::Signalled { is_stop, is_caught: false }
            }
            FileEffect::Flush { is_clean } => {
                self.restart_files
                    .watchers
                    .entry(host)
                    .and_modify(|watcher| watcher.tracker.report_all_closed());
                self.send_file_activity(host);
                FileReport::Flushed { is_clean }
            }
        };
        self.send_file_report(host, report);
    }

    /// Returns the result, unless a seal must be computed first.
    fn start_inspection(
        &mut self,
        host: HostId,
        request: &InspectRequest,
        are_ranks_alive: bool,
    ) -> Option<InspectResult> {
        let file = self.restart_files.shared.files.get(&request.name.root);
        let writers = file.map(|file| file.writers.clone()).unwrap_or_default();
        let writer_hosts: Vec<_> =
            writers.into_iter().filter_map(|pid| Some(self.processes.get(pid)?.daemon)).collect();
        let has_writer = writer_hosts.into_iter().any(|other| self.shares_kernel(host, other));
        let watcher = self.restart_files.watchers.get_mut(&host)?;
        match request.seals_at {
            Some(write_count) if !watcher.tracker.is_unchanged(&request.name.root, write_count) => {
                Some(InspectResult::Changed)
            }
            _ if has_writer => Some(InspectResult::HasWriter),
            None => Some(InspectResult::NoWriter { are_ranks_alive, sealed: None }),
            Some(_) => {
                watcher.pending_seals.push((request.request_id, request.name.clone()));
                let task = FileTask::Seal {
                    host,
                    epoch: watcher.epoch,
                    request: request.clone().into(),
                    are_ranks_alive,
                };
                let duration = self.about(self.scenario.cluster.storage.latency * 3);
                self.expect(duration, Due::Files(task.into()));
                None
            }
        }
    }

    pub(super) fn finish_seal(
        &mut self,
        (host, epoch): (HostId, Epoch),
        request: &InspectRequest,
        are_ranks_alive: bool,
    ) {
        let is_running = self.daemon(host).is_some();
        let files = &mut self.restart_files;
        let Some(watcher) =
            files.watchers.get_mut(&host).filter(|watcher| is_running && watcher.epoch == epoch)
        else {
            return;
        };
        let is_valid =
            watcher.pending_seals.extract_if(.., |(id, _)| *id == request.request_id).count() > 0;
        let content = files
            .shared
            .files
            .get(&request.name.root)
            .filter(|_| is_valid)
            .map(|file| file.content);
        let result = content.map_or(InspectResult::Changed, |content| {
            let (seal, shape) = content.compute_seal();
            let copy = request.copy.as_ref().map(|copy| copy.name.clone());
            files.shared.copies.extend(copy.clone().map(|name| (name, content)));
            let member = FileMember {
                root: request.name.root.clone(),
                copy,
                shape,
                ..FileMember::default()
            };
            InspectResult::NoWriter { are_ranks_alive, sealed: Some((seal, member).into()) }
        });
        self.send_file_report(
            host,
            FileReport::Inspected {
                request_id: request.request_id,
                rank: request.name.rank,
                result,
            },
        );
    }
}
