//! The head's driver for restart files. The user's commands take some time, and succeed.

use std::collections::BTreeSet;
use std::sync::Arc;

use stanchion_actors::HeadInput;
use stanchion_actors::head::{Errand, ErrandOutput, Lookup, Outcome, RestorePlan};
use stanchion_protocol::{FileName, FileSet, Rank, Term};

use super::{File, FileTask, SharedFiles};
use crate::sim::world::{Due, World};

impl World<'_> {
    /// All take equally long, which keeps their order.
    pub fn start_errand(&mut self, term: Term, errand: Errand) {
        let duration = self.scenario.cluster.storage.latency * 3;
        self.expect(duration, Due::Files(FileTask::Errand(term, errand).into()));
    }

    pub(super) fn finish_errand(&mut self, term: Term, errand: Errand) {
        if !self.heads.living.contains_key(&term) {
            return;
        }
        let is_per_rank =
            self.scenario.job.checkpoints.files.as_ref().is_some_and(|it| it.is_per_rank());
        let own_prefix = format!("{}-", self.heads.job.id.short());
        let files = &mut self.restart_files;
        let mut output = ErrandOutput::None;
        match &errand {
            Errand::Ask(_) => _ = files.request.get_or_insert(false),
            Errand::Withdraw { only_if_seen } => {
                if let Some(is_seen) = files.request {
                    files.last_lookup = if is_seen { Lookup::Seen } else { Lookup::Unseen };
                    files.request.take_if(|_| is_seen || !only_if_seen);
                }
                output = ErrandOutput::Withdrawn(files.last_lookup);
            }
            Errand::Record { sets, .. } => files.shared.recorded_sets = sets.clone(),
            Errand::RemoveCopies { kept, max_id } => files.shared.copies.retain(|name, _| {
                let id = name
                    .strip_prefix(&own_prefix)
                    .and_then(|id| id.split('-').next()?.parse::<u64>().ok());
                kept.contains(name) || id.is_some_and(|id| id > *max_id)
            }),
            Errand::Restore(plan) => output = files.shared.restore(plan, is_per_rank),
            Errand::RunHook { .. } | Errand::TestCompletion(_) => {}
        }
        self.tell_head(term, HeadInput::Errand(Outcome::Done(errand, Ok(output))));
    }
}

impl SharedFiles {
    fn restore(&mut self, plan: &RestorePlan, is_per_rank: bool) -> ErrandOutput {
        let mut set = plan.set.as_deref().cloned().unwrap_or_default();
        let find_content = |index: usize| {
            let original = self.files.get(set.get_root(index)).map(|file| file.content);
            let copy = set.members[index].copy.as_ref().and_then(|name| self.copies.get(name));
            original
                .into_iter()
                .chain(copy.copied())
                .find(|it| it.compute_seal().0 == set.seals[index])
        };
        let Some(contents) = (0..set.paths.len()).map(find_content).collect::<Option<Vec<_>>>()
        else {
            return ErrandOutput::Rejected(format!(
                "{:?} has changed since it was sealed",
                set.name
            ));
        };
        let chosen_step = contents.first().map_or(0, |content| content.step);
        self.files.retain(|_, file| {
            file.content.step < chosen_step || plan.spared_names.contains(&file.name.set)
        });
        for (index, content) in contents.into_iter().enumerate() {
            let (root, numbers) = (set.paths[index].clone(), set.position.numbers.clone());
            let rank = is_per_rank.then_some(Rank(index as u32));
            let name = FileName {
                path: root.clone(),
                root: root.clone(),
                set: set.name.clone(),
                rank,
                numbers,
            };
            self.files.insert(root, File { name, content, epoch: None, writers: BTreeSet::new() });
            let member = &mut set.members[index];
            if let Some(copy) = &plan.copy
                && !member.copy.as_ref().is_some_and(|name| self.copies.contains_key(name))
            {
                self.copies
                    .insert(member.copy.insert(format!("{}-{index}", copy.name)).clone(), content);
            }
        }
        let set = plan.set.as_ref().map(|_| Arc::<FileSet>::new(set));
        ErrandOutput::Restored { set, messages: Vec::new() }
    }
}
