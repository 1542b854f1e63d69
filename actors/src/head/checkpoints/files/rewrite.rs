//! Recognises a program that saves by rewriting its file in place, without truncating it.
//!
//! Between two closes such a program changes the bytes that it had changed just before. One that
//! reopens its file for each field, or whose ranks take turns, changes other bytes each time.

use serde::{Deserialize, Serialize};

/// Which of a file's sampled bytes its last write has changed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ChangedSamples(Vec<bool>);

impl ChangedSamples {
    /// Samples of files of different sizes come from different offsets, so do not compare those.
    pub fn compute(before: &[u8], after: &[u8]) -> Self {
        Self(before.iter().zip(after).map(|(before, after)| before != after).collect())
    }

    /// Whether `later` has changed most of these bytes again.
    pub fn is_repeated_by(&self, later: &Self) -> bool {
        let changed_count = self.0.iter().filter(|is_changed| **is_changed).count();
        let repeated_count = self.0.iter().zip(&later.0).filter(|(a, b)| **a && **b).count();
        repeated_count * 2 > changed_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_rewrite([first, second, third]: [&str; 3]) -> bool {
        let compute = |before: &str, after: &str| {
            ChangedSamples::compute(before.as_bytes(), after.as_bytes())
        };
        compute(first, second).is_repeated_by(&compute(second, third))
    }

    #[test]
    fn whole_saves_repeat_their_changes_but_fields_do_not() {
        assert!(is_rewrite(["h1111", "h2222", "h3333"]));
        assert!(!is_rewrite(["h1111", "h2211", "h2222"]));
        assert!(!is_rewrite(["a1111", "b2121", "c2222"]));
        assert!(!is_rewrite(["h1111", "h1111", "h1111"]));
    }
}
