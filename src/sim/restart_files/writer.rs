//! The program's side: it saves after each step, field by field, and resumes from its file.
//!
//! With `{rank}` in the pattern each rank has its own file. Otherwise all MPI ranks write their
//! parts of one file, and of independent ranks only rank 0 writes.

use std::collections::BTreeSet;

use stanchion_actors::file_tracker::{FileEvent, FileId};
use stanchion_protocol::{FileName, Plan, Proc, Rank};

use super::{Content, File};
use crate::scenario::SaveStyle;
use crate::sim::process::Pid;
use crate::sim::workload::Activity;
use crate::sim::world::World;

#[derive(Clone, Copy, PartialEq)]
pub struct SaveProgress {
    field_index: u32,
    is_open: bool,
}

impl World<'_> {
    /// Whether the process belongs to a program that writes restart files.
    pub fn saves_files(&mut self, pid: Pid) -> bool {
        self.scenario.job.checkpoints.files.is_some()
            && self.processes.get(pid).is_some_and(|process| process.task.world.start == 0)
    }

    fn is_per_rank(&self) -> bool {
        self.scenario.job.checkpoints.files.as_ref().is_some_and(|policy| policy.is_per_rank())
    }

    /// Whether all ranks write the same file.
    fn shares_file(&self) -> bool {
        let workload = &self.scenario.workload;
        !self.is_per_rank() && workload.mpi && workload.saving.style != SaveStyle::Renamed
    }

    fn build_file_name(&self, rank: Rank, step: u32) -> FileName {
        let number = match self.scenario.workload.saving.style {
            SaveStyle::Numbered | SaveStyle::NewestOnly => Some(step),
            SaveStyle::Alternating => Some(step % 2),
            SaveStyle::Overwritten | SaveStyle::Renamed => None,
        };
        let set = number.map_or("state".into(), |number| format!("state.{number}"));
        let rank = self.is_per_rank().then_some(rank);
        let path = rank.map_or(set.clone(), |rank| format!("{set}-rank{rank}"));
        let numbers = number.into_iter().map(f64::from).collect();
        FileName { root: path.clone().into(), path: path.into(), set, rank, numbers }
    }

    /// Returns the steps that a new process of `plan` has done, by the file that it resumes from.
    pub fn read_restart_file(&mut self, plan: &Plan, proc: Proc) -> u32 {
        if self.scenario.job.checkpoints.files.is_none() || proc.rank.0 >= plan.worlds[0].size() {
            return 0;
        }
        let files = &self.restart_files.shared.files;
        let content =
            plan.restart_file(proc.rank).map(|path| files.get(path).map(|file| file.content));
        // A program that selects its own checkpoint would take this one.
        let own_files =
            files.values().filter(|file| file.name.rank.is_none_or(|rank| rank == proc.rank));
        let newest =
            own_files.filter(|file| file.epoch != Some(proc.epoch)).map(|file| file.content);
        self.rules.resumed_from_file(proc, content, newest.max_by_key(|content| content.step));
        content.flatten().map_or(0, |content| content.step)
    }

    pub fn begin_save(&mut self, pid: Pid) {
        let Some(rank) = self.processes.get(pid).map(|process| process.proc.rank) else { return };
        if self.is_per_rank() || self.shares_file() || rank == Rank(0) {
            self.continue_save(pid, SaveProgress { field_index: 0, is_open: false });
        } else {
            self.finish_save(pid);
        }
    }

    /// Opens the file for a field or closes it again. Each of the two writes half the field.
    pub fn continue_save(&mut self, pid: Pid, SaveProgress { field_index, is_open }: SaveProgress) {
        let saving = &self.scenario.workload.saving;
        let is_last = is_open && field_index + 1 == saving.field_count;
        if saving.style != SaveStyle::Renamed || is_last {
            self.write_half_field(pid, is_open);
        }
        if is_last {
            return self.finish_save(pid);
        }
        let next =
            SaveProgress { field_index: field_index + u32::from(is_open), is_open: !is_open };
        self.occupy(pid, Activity::Saving(next), Some(saving.field_time));
    }

    fn write_half_field(&mut self, pid: Pid, closes: bool) {
        let Some(process) = self.processes.get(pid) else { return };
        let (proc, host, step) = (process.proc, process.daemon, process.task.steps_done);
        let rank_count = process.task.world.end;
        let saving = &self.scenario.workload.saving;
        let writer_count = if self.shares_file() { rank_count } else { 1 };
        let expected_write_count = 2 * saving.field_count * writer_count;
        let name = self.build_file_name(proc.rank, step);
        let files = &mut self.restart_files.shared.files;
        let is_same_save =
            |file: &File| (file.epoch, file.content.step) == (Some(proc.epoch), step);
        let mut events = Vec::new();
        if !files.get(&name.root).is_some_and(is_same_save) {
            let content = Content { step, write_count: 0, expected_write_count };
            let file = File {
                name: name.clone(),
                content,
                epoch: Some(proc.epoch),
                writers: BTreeSet::new(),
            };
            let is_truncated = files.insert(name.root.clone(), file).is_some()
                && saving.style != SaveStyle::Renamed;
            events.push(match is_truncated {
                true => FileEvent::Written { file: FileId::ROOT, is_truncated },
                false => FileEvent::Published,
            });
        }
        let file = files.get_mut(&name.root).expect("it exists now");
        if saving.style == SaveStyle::Renamed {
            file.content.write_count = expected_write_count;
        } else {
            file.content.write_count += 1;
            events.push(FileEvent::Written { file: FileId::ROOT, is_truncated: false });
            events.extend(closes.then_some(FileEvent::Closed(FileId::ROOT)));
            _ = if closes { file.writers.remove(&pid) } else { file.writers.insert(pid) };
        }
        let is_complete = file.content.is_complete();
        self.deliver_file_events(host, &name, events);
        let previous_name = self.build_file_name(proc.rank, step - 1);
        if is_complete
            && saving.style == SaveStyle::NewestOnly
            && self.restart_files.shared.files.remove(&previous_name.root).is_some()
        {
            self.deliver_file_events(host, &previous_name, vec![FileEvent::Removed]);
        }
    }

    /// The kernel closes the files of a process that ends.
    pub fn close_files(&mut self, pid: Pid) {
        let files = self.restart_files.shared.files.values_mut();
        let names: Vec<_> =
            files.filter_map(|file| file.writers.remove(&pid).then(|| file.name.clone())).collect();
        let Some(host) = self.processes.get(pid).map(|process| process.daemon) else { return };
        for name in names {
            self.deliver_file_events(host, &name, vec![FileEvent::Closed(FileId::ROOT)]);
        }
    }

    /// Looks for the request's file, as an MPI program does before the save of `step`.
    pub fn poll_request(&mut self, proc: Proc, step: u32) {
        let (files, is_mpi) = (&mut self.restart_files, self.scenario.workload.mpi);
        files.stops.entry((proc.epoch, step)).or_insert_with(|| {
            files.request.as_mut().filter(|_| is_mpi).map(|is_seen| *is_seen = true).is_some()
        });
    }

    fn finish_save(&mut self, pid: Pid) {
        let Some(process) = self.processes.get(pid) else { return };
        let key = (process.proc.epoch, process.task.steps_done);
        process.task.stops_on_request = self.restart_files.stops.get(&key) == Some(&true);
        self.begin_next_step(pid);
    }
}
