//! A daemon's part in checkpoints that the program writes itself. It relays between the head and
//! the driver's watcher, and adds what it knows of its ranks.

use stanchion_protocol::{
    Epoch, FileCommand, FileReport, InspectRequest, InspectResult, Lane, Orders, Plan, Signal,
    StopMode, ToHead,
};

use super::{Daemon, DaemonEffect, Out};

/// The driver's reports follow all the file system events that preceded the effect.
#[derive(Clone, Debug, PartialEq)]
pub enum FileEffect {
    /// Watch afresh before any rank starts, or not at all.
    Watch(Option<Epoch>),
    /// `pids` are those of the live ranks, which are all of the host's if `are_ranks_alive`.
    Inspect {
        request: Box<InspectRequest>,
        pids: Vec<u32>,
        are_ranks_alive: bool,
    },
    /// The ranks with these `pids` are about to get `signal`.
    ReportSignal {
        signal: Signal,
        is_stop: bool,
        pids: Vec<u32>,
    },
    Flush {
        is_clean: bool,
    },
}

/// Exists while the host has ranks of a program that writes its own checkpoints.
pub struct FileWatch {
    epoch: Epoch,
    /// A rank of this epoch was killed or has crashed, so any file that it wrote last may be torn.
    pub has_crashed_rank: bool,
}

impl Daemon {
    pub(super) fn update_file_watch(&mut self, plan: &Plan, out: &mut Out) {
        let epoch = plan.seat(self.config.host).map(|_| plan.epoch);
        if epoch != self.file_watch.as_ref().map(|watch| watch.epoch) {
            self.file_watch = epoch.map(|epoch| FileWatch { epoch, has_crashed_rank: false });
            out.push(DaemonEffect::Files(FileEffect::Watch(epoch)));
        }
    }

    fn collect_rank_pids(&self) -> Vec<u32> {
        self.ranks.pids().into_iter().map(|(_, pid)| pid).collect()
    }

    /// Call this before the signals that the current orders add to `previous` are sent.
    pub(super) fn report_signals(&self, previous: &Orders, out: &mut Out) {
        if self.file_watch.is_none() {
            return;
        }
        let signals = self.orders.signals.iter().filter(|(serial, ..)| *serial > previous.serial);
        let stop_signal = match self.orders.stop_mode {
            StopMode::Signal(signal) => signal,
            StopMode::UnlessFinalized => Signal::TERM,
            StopMode::Kill => Signal::KILL,
        };
        let stop = (!self.orders.stop.is_subset(&previous.stop)).then_some((stop_signal, true));
        for (signal, is_stop) in signals.map(|(_, signal, _)| (*signal, false)).chain(stop) {
            let pids = self.collect_rank_pids();
            out.push(DaemonEffect::Files(FileEffect::ReportSignal { signal, is_stop, pids }));
        }
    }

    pub(super) fn handle_file_command(
        &mut self,
        epoch: Epoch,
        command: FileCommand,
        out: &mut Out,
    ) {
        let watch = self.file_watch.as_ref().filter(|watch| watch.epoch == epoch);
        let report = match (command, watch) {
            (FileCommand::Inspect(request), Some(_)) => {
                let are_ranks_alive =
                    self.ranks.progress.ended.is_empty() && self.ranks.progress.failed.is_empty();
                let pids = self.collect_rank_pids();
                let effect = FileEffect::Inspect { request, pids, are_ranks_alive };
                return out.push(DaemonEffect::Files(effect));
            }
            (FileCommand::Flush, Some(watch)) => {
                let is_clean = !watch.has_crashed_rank;
                return out.push(DaemonEffect::Files(FileEffect::Flush { is_clean }));
            }
            (FileCommand::Inspect(request), None) => FileReport::Inspected {
                request_id: request.request_id,
                rank: request.name.rank,
                result: InspectResult::Changed,
            },
            (FileCommand::Flush, None) => FileReport::Flushed { is_clean: false },
        };
        self.write(Lane::Control, ToHead::Files(epoch, report), out);
    }
}
