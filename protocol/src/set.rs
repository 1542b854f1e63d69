//! Sets of ranks and hosts, kept as ranges so that a million neighbours cost eight bytes.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitOrAssign, Range, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{HostId, Id, Rank};

pub type RankSet = IdSet<Rank>;
pub type HostSet = IdSet<HostId>;

#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub struct IdSet<T> {
    /// Strictly rising: each even entry opens a range, and the next one closes it.
    edges: SmallVec<u32, 4>,
    #[serde(skip)]
    id: PhantomData<T>,
}

/// `SmallVec` would clone edge by edge. Here and below, one range is by far the commonest case.
impl<T> Clone for IdSet<T> {
    fn clone(&self) -> Self {
        let edges = match self.edges[..] {
            [] => SmallVec::new(),
            [start, end] => SmallVec::inline([start, end]),
            _ => SmallVec::from(&self.edges[..]),
        };
        Self { edges, id: PhantomData }
    }
}

impl<T: Id> IdSet<T> {
    pub fn new() -> Self {
        Self { edges: SmallVec::new(), id: PhantomData }
    }

    pub fn range(range: Range<u32>) -> Self {
        if range.is_empty() {
            return Self::new();
        }
        Self { edges: SmallVec::inline([range.start, range.end]), id: PhantomData }
    }

    pub fn one(id: T) -> Self {
        Self::range(id.into()..id.into().saturating_add(1))
    }

    pub fn is_empty(&self) -> bool {
        self.edges.is_empty()
    }

    pub fn len(&self) -> u32 {
        self.ranges().map(|range| range.end - range.start).sum()
    }

    pub fn first(&self) -> Option<T> {
        self.edges.first().map(|&edge| edge.into())
    }

    pub fn contains(&self, id: T) -> bool {
        self.edges_up_to(id.into()) % 2 == 1
    }

    /// How many members are smaller than `id`.
    pub fn position(&self, id: T) -> u32 {
        let id = id.into();
        self.ranges().map(|range| range.end.min(id).saturating_sub(range.start)).sum()
    }

    pub fn insert(&mut self, id: T) {
        let number = id.into();
        match self.edges.last_mut() {
            Some(end) if *end == number => *end += 1,
            Some(end) if *end > number => self.set_range(number..number + 1, true),
            None => *self = Self::one(id),
            Some(_) => self.edges.extend(&[number, number + 1]),
        }
    }

    pub fn remove(&mut self, id: T) {
        *self -= &Self::one(id);
    }

    /// Puts all of a range that is not empty in, or takes it out.
    fn set_range(&mut self, range: Range<u32>, is_in: bool) {
        let from = self.edges.partition_point(|&edge| edge < range.start);
        let to = self.edges_up_to(range.end);
        let new = [range.start, range.end];
        // An edge is needed where the set is not already as the range will be.
        let differs = |passed: usize| (passed % 2 == 1) != is_in;
        let new = &new[usize::from(!differs(from))..1 + usize::from(differs(to))];
        match to - from {
            old if old == new.len() => self.edges[from..to].copy_from_slice(new),
            _ => drop(self.edges.splice(from..to, new.iter().copied())),
        }
    }

    #[inline]
    pub fn is_subset(&self, other: &Self) -> bool {
        match (&self.edges[..], &other.edges[..]) {
            ([], _) => true,
            (_, []) => false,
            ([first, .., last], [start, end]) => start <= first && last <= end,
            _ => self.ranges().all(|range| {
                let passed = other.edges_up_to(range.start);
                passed % 2 == 1 && other.edges.get(passed).is_some_and(|&end| end >= range.end)
            }),
        }
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.ranges().any(|range| {
            let passed = other.edges_up_to(range.start);
            passed % 2 == 1 || other.edges.get(passed).is_some_and(|&start| start < range.end)
        })
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> + '_ {
        self.edges.as_chunks().0.iter().map(|&[start, end]| start..end)
    }

    pub fn iter(&self) -> impl Iterator<Item = T> + '_ {
        self.ranges().flatten().map(T::from)
    }

    fn edges_up_to(&self, number: u32) -> usize {
        self.edges.partition_point(|&edge| edge <= number)
    }

    /// Takes whole runs of one set's edges at a time, so a small set costs little against a large one.
    fn combine(&self, other: &Self, keep: impl Fn(bool, bool) -> bool) -> Self {
        let mut result = Self::new();
        let (mut mine, mut theirs) = (&self.edges[..], &other.edges[..]);
        loop {
            // An odd number of edges is left within a range.
            let (a, b) = (mine.len() % 2 == 1, theirs.len() % 2 == 1);
            let (run, shows) = match (mine.first(), theirs.first()) {
                (None, None) => return result,
                (Some(x), Some(y)) if x == y => {
                    theirs = &theirs[1..];
                    (take_run(&mut mine, Some(x)), keep(a, b) != keep(!a, !b))
                }
                (Some(x), y) if y.is_none_or(|y| x < y) => {
                    (take_run(&mut mine, y), keep(a, b) != keep(!a, b))
                }
                (x, _) => (take_run(&mut theirs, x), keep(a, b) != keep(a, !b)),
            };
            if shows {
                result.edges.extend(run);
            }
        }
    }
}

/// The first edge, and those after it that lie before `limit`.
fn take_run<'a>(edges: &mut &'a [u32], limit: Option<&u32>) -> &'a [u32] {
    let is_before = |edge: &u32| limit.is_none_or(|limit| edge < limit);
    let more = edges.get(1).is_some_and(is_before);
    let run;
    (run, *edges) = edges.split_at(if more { edges.partition_point(is_before) } else { 1 });
    run
}

impl<T: Id> BitOr for &IdSet<T> {
    type Output = IdSet<T>;

    fn bitor(self, other: Self) -> IdSet<T> {
        self.combine(other, |a, b| a || b)
    }
}

impl<T: Id> BitAnd for &IdSet<T> {
    type Output = IdSet<T>;

    fn bitand(self, other: Self) -> IdSet<T> {
        match (&self.edges[..], &other.edges[..]) {
            ([], _) | (_, []) => IdSet::new(),
            (&[a, b], &[c, d]) => IdSet::range(a.max(c)..b.min(d)),
            _ => self.combine(other, |a, b| a && b),
        }
    }
}

impl<T: Id> Sub for &IdSet<T> {
    type Output = IdSet<T>;

    fn sub(self, other: Self) -> IdSet<T> {
        match (&self.edges[..], &other.edges[..]) {
            ([], _) | (_, []) => self.clone(),
            (&[a, b], &[c, d]) if c <= a => IdSet::range(a.max(d)..b),
            _ => self.combine(other, |a, b| a && !b),
        }
    }
}

impl<T: Id> BitOrAssign<&Self> for IdSet<T> {
    fn bitor_assign(&mut self, other: &Self) {
        // Sets mostly grow at their end, where no merge is needed.
        match (self.edges.last().copied(), &other.edges[..]) {
            (_, []) => {}
            (None, _) => *self = other.clone(),
            (Some(last), &[start, end]) if last == start => {
                let at = self.edges.len() - 1;
                self.edges[at] = end;
            }
            (Some(end), [first, rest @ ..]) if end == *first => {
                self.edges.pop();
                self.edges.extend(rest);
            }
            (end, [first, ..]) if end < Some(*first) => {
                self.edges.extend(&other.edges);
            }
            (_, &[start, end]) => self.set_range(start..end, true),
            _ if other.is_subset(self) => {}
            _ => *self = &*self | other,
        }
    }
}

impl<T: Id> SubAssign<&Self> for IdSet<T> {
    fn sub_assign(&mut self, other: &Self) {
        match other.edges[..] {
            [] => {}
            [start, end] => self.set_range(start..end, false),
            _ => *self = &*self - other,
        }
    }
}

impl<T: Id> FromIterator<T> for IdSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(ids: I) -> Self {
        let mut set = Self::new();
        ids.into_iter().for_each(|id| set.insert(id));
        set
    }
}

/// As in `0-3,7`.
impl<T: Id> fmt::Display for IdSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, range) in self.ranges().enumerate() {
            write!(f, "{}{}", if index > 0 { "," } else { "" }, range.start)?;
            if range.len() > 1 {
                write!(f, "-{}", range.end - 1)?;
            }
        }
        Ok(())
    }
}

impl<T: Id> fmt::Debug for IdSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is neither a number nor a rising range; write a list such as 0-3,7")]
pub struct BadRange(String);

impl<T: Id> FromStr for IdSet<T> {
    type Err = BadRange;

    fn from_str(text: &str) -> Result<Self, BadRange> {
        let mut set = Self::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (first.trim().parse::<u32>(), last.trim().parse::<u32>()) {
                (Ok(first), Ok(last)) if first <= last && last < u32::MAX => {
                    set |= &Self::range(first..last + 1);
                }
                _ => return Err(BadRange(item.to_owned())),
            }
        }
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::codec;

    fn set_of<'a>(numbers: impl IntoIterator<Item = &'a u32>) -> RankSet {
        numbers.into_iter().map(|&number| Rank(number)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_a_plain_set(
            a in prop::collection::vec(0..24u32, 0..30),
            b in prop::collection::vec(0..24u32, 0..30),
        ) {
            let (x, y) = (set_of(&a), set_of(&b));
            let (a, b) = (BTreeSet::from_iter(a), BTreeSet::from_iter(b));
            prop_assert_eq!(x.iter().map(u32::from).collect::<BTreeSet<_>>(), a.clone());
            prop_assert_eq!(&x | &y, set_of(a.union(&b)));
            let mut grown = x.clone();
            grown |= &y;
            prop_assert_eq!(grown, &x | &y);
            prop_assert_eq!(&x & &y, set_of(a.intersection(&b)));
            prop_assert_eq!(&x - &y, set_of(a.difference(&b)));
            prop_assert_eq!(x.is_subset(&y), a.is_subset(&b));
            prop_assert_eq!(x.intersects(&y), !a.is_disjoint(&b));
            prop_assert_eq!(x.contains(Rank(9)), a.contains(&9));
            prop_assert_eq!(x.position(Rank(9)) as usize, a.range(..9).count());
            prop_assert_eq!(&codec::decode::<RankSet>(&codec::encode(&x)).unwrap(), &x);
            prop_assert!(x.is_empty() || x.to_string().parse() == Ok(x));
        }
    }

    #[test]
    fn agrees_with_bit_masks_on_all_small_sets() {
        let set =
            |mask: u32| (0..6).filter(|bit| mask >> bit & 1 == 1).map(Rank).collect::<RankSet>();
        for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
            let (x, y) = (set(a), set(b));
            let (mut more, mut fewer) = (x.clone(), x.clone());
            more |= &y;
            fewer -= &y;
            assert_eq!([more, fewer, &x & &y, &x - &y], [a | b, a & !b, a & b, a & !b].map(set));
            assert_eq!(x.is_subset(&y), a & !b == 0);
        }
    }

    #[test]
    fn refuses_what_is_no_list() {
        for text in ["", "3-1", "1,,2", "x", "-1", "4294967295"] {
            assert!(text.parse::<RankSet>().is_err(), "{text}");
        }
    }
}
