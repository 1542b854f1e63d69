//! Whether a program that writes its own restart files resumes from complete ones.

use stanchion_protocol::Proc;

use super::{Rule, Rules};
use crate::sim::restart_files::Content;

impl Rules {
    /// `chosen` is what the process finds under the name that it was given, if it was given one.
    /// `newest` is what it would find if it selected its checkpoint itself.
    pub fn resumed_from_file(
        &mut self,
        proc: Proc,
        chosen: Option<Option<Content>>,
        newest: Option<Content>,
    ) {
        let step = chosen.flatten().map_or(0, |content| content.step);
        let fault = match chosen {
            Some(None) => "finds no restart file",
            Some(Some(content)) if !content.is_complete() => "resumes from a torn restart file",
            _ if newest.is_some_and(|content| !content.is_complete() && content.step > step) => {
                "could select a torn restart file"
            }
            _ if *self.resumed_steps.entry(proc.epoch).or_insert(step) != step => {
                "resumes from another step than its peers"
            }
            _ => return,
        };
        self.broken(Rule::NoTornResume, format!("{proc} {fault}"));
    }

    /// The program has seen a request, and its ranks exit with their work unfinished.
    pub fn stopped_on_request(&mut self) {
        self.may_restart_unhurt = true;
        self.restarts_since_fault = 0;
    }
}

#[cfg(test)]
mod tests {
    use stanchion_protocol::{Epoch, Rank};

    use super::*;

    #[test]
    fn torn_missing_and_mixed_files_break_the_rule() {
        let build_content =
            |step, write_count| Content { step, write_count, expected_write_count: 2 };
        let (whole, torn) = (build_content(1, 2), build_content(2, 1));
        let cases = [
            (Some(Some(whole)), Some(whole), false),
            (Some(Some(torn)), Some(torn), true),
            (Some(Some(whole)), Some(torn), true),
            (Some(None), None, true),
            (Some(Some(build_content(2, 2))), None, true),
            (None, None, true),
        ];
        for (chosen, newest, is_broken) in cases {
            let mut rules = Rules::default();
            rules.resumed_from_file(
                Proc { rank: Rank(0), epoch: Epoch(1) },
                Some(Some(whole)),
                None,
            );
            rules.resumed_from_file(Proc { rank: Rank(1), epoch: Epoch(1) }, chosen, newest);
            assert_eq!(rules.verdict().map(|it| it.rule), is_broken.then_some(Rule::NoTornResume));
        }
    }
}
