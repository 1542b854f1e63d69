//! Warnings that many hosts or epochs may raise, and that the user needs once.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{EventKind, HostId, Severity};

use super::{Head, Out};

/// The messages that have been shown.
#[derive(Default, Serialize, Deserialize)]
pub struct Warnings(BTreeSet<String>);

impl Head {
    pub(super) fn warn_once(&mut self, kind: EventKind, host: HostId, text: String, out: &mut Out) {
        if self.warnings.0.insert(text.clone()) {
            self.tell(kind, Severity::Warning, text).host(self.roster.name(host)).say(out);
        }
    }
}
