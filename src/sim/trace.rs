//! How effects appear in a trace.

use std::fmt::Debug;

use stanchion_actors::{DaemonEffect, HeadEffect, RankEffect};
use stanchion_protocol::JournalEntry;

pub trait TracedEffect: Debug {
    fn format_for_trace(&self) -> String {
        format!("{self:?}")
    }
}

impl TracedEffect for DaemonEffect {}

impl TracedEffect for RankEffect {}

impl TracedEffect for HeadEffect {
    /// Omits the head's encoded state, which changes with its field layout and not its behaviour.
    fn format_for_trace(&self) -> String {
        let Self::Journal(entry) = self else { return format!("{self:?}") };
        let JournalEntry { state, story, offer } = &**entry;
        let digest = state.as_ref().map(|(digest, _)| digest);
        format!("Journal({digest:?}, {story:?}, {offer:?})")
    }
}
