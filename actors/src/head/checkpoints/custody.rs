//! Which hosts hold a checkpoint's snapshots: each rank's own, and a partner in another fault group.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stanchion_protocol::{Chore, HostId, HostSet, Parcel, RankSet};

use super::ledger::Shelf;
use crate::head::story::name_ranks;
use crate::head::{Head, Out};

#[derive(Serialize, Deserialize)]
pub struct Custody {
    pub version: u32,
    pub verify: bool,
    pub has_partners: bool,
    parcels: Vec<Arc<Parcel>>,
    pub by_host: Arc<BTreeMap<HostId, Vec<Arc<Parcel>>>>,
}

impl Custody {
    pub fn new(parcels: Vec<Parcel>, version: u32, verify: bool) -> Self {
        let parcels: Vec<_> = parcels.into_iter().map(Arc::new).collect();
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        for parcel in &parcels {
            hosts_of(parcel)
                .into_iter()
                .for_each(|host| by_host.entry(host).or_default().push(parcel.clone()));
        }
        let has_partners = parcels.iter().all(|parcel| parcel.partner.is_some());
        Self { version, verify, has_partners, parcels, by_host: by_host.into() }
    }
}

/// The likeliest to have the snapshots first.
fn hosts_of(parcel: &Parcel) -> Vec<HostId> {
    let mut hosts = Vec::new();
    for host in
        [parcel.home].into_iter().chain(parcel.partner).chain(parcel.holders.iter().copied())
    {
        if !hosts.contains(&host) {
            hosts.push(host);
        }
    }
    hosts
}

/// A partner for each of `homes`, outside its fault group if any host is, and spread evenly.
/// `others` serve only where the homes cannot serve each other.
fn partners<'a>(
    homes: &[HostId],
    others: &[HostId],
    group_of: impl Fn(HostId) -> Option<&'a str>,
) -> BTreeMap<HostId, HostId> {
    let group = |host: &HostId| group_of(*host).ok_or(*host);
    let mut ring = homes.to_vec();
    ring.sort_by_key(group);
    let groups = ring.chunk_by(|a, b| group(a) == group(b));
    let Some(largest) = groups.max_by_key(|members| members.len()) else { return BTreeMap::new() };
    let outside = |hosts: &[HostId]| -> Vec<_> {
        hosts.iter().filter(|host| group(host) != group(&largest[0])).copied().collect()
    };
    let fallback = [outside(&ring), outside(others)].into_iter().find(|hosts| !hosts.is_empty());
    let partner = |(at, home): (usize, &HostId)| {
        let across = ring[(at + largest.len()) % ring.len()];
        let partner = match &fallback {
            _ if group(&across) != group(home) => across,
            Some(outside) => outside[at % outside.len()],
            None if ring.len() > 1 => ring[(at + 1) % ring.len()],
            None => *others.first()?,
        };
        Some((*home, partner))
    };
    ring.iter().enumerate().filter_map(partner).collect()
}

impl Head {
    /// Sends the checkpoint's snapshots to where the ranks now are. Returns the ranks whose snapshots
    /// no host is left to hold.
    pub(super) fn make_parcels(&mut self, at: usize, verify: bool) -> RankSet {
        let (entry, lost) = (&self.checkpoints.ledger[at], &self.orders.lost);
        let (seating, is_durable) = (self.seating(), entry.shelf == Shelf::Durable);
        let living = &self.roster.joined - lost;
        // No parcel is left once the job has been without any host.
        let earlier: Vec<_> = match entry.custody.as_ref().filter(|old| !old.parcels.is_empty()) {
            Some(custody) => {
                custody.parcels.iter().map(|old| (old.ranks.clone(), hosts_of(old))).collect()
            }
            None => vec![(self.launched_ranks(), Vec::new())],
        };
        let (mut parcels, mut homeless) = (Vec::new(), RankSet::new());
        for (ranks, mut holders) in earlier {
            let same_seat = holders.first().and_then(|home| seating.get_key_value(home));
            let seats: Vec<_> = match same_seat.filter(|(_, seated)| ranks.is_subset(seated)) {
                Some(seat) => vec![seat],
                None => seating.iter().filter(|(_, seated)| seated.intersects(&ranks)).collect(),
            };
            holders.retain(|host| living.contains(*host));
            for (seat, seated) in seats {
                let stand_in = holders.first().copied().or(living.first());
                let ranks = &ranks & seated;
                match Some(*seat).filter(|seat| living.contains(*seat)).or(stand_in) {
                    Some(home) => parcels.push(Parcel {
                        ranks,
                        home,
                        partner: None,
                        holders: holders.clone(),
                    }),
                    None => homeless |= &ranks,
                }
            }
        }
        if !is_durable {
            let homes: HostSet = parcels.iter().map(|parcel| parcel.home).collect();
            let others = &living - &homes;
            let others: Vec<_> =
                others.iter().filter(|host| self.roster[*host].is_usable()).collect();
            let group_of = |host| self.roster[host].spec.group.as_deref();
            let partners = partners(&homes.iter().collect::<Vec<_>>(), &others, group_of);
            parcels
                .iter_mut()
                .for_each(|parcel| parcel.partner = partners.get(&parcel.home).copied());
        }
        let all = &mut self.checkpoints;
        all.versions += 1;
        all.ledger[at].custody = Some(Custody::new(parcels, all.versions, verify));
        homeless
    }

    pub(in crate::head) fn move_copies_off(&mut self, host: HostId) {
        for at in 0..self.checkpoints.ledger.len() {
            let Some(custody) = &self.checkpoints.ledger[at].custody else { continue };
            if custody
                .by_host
                .get(&host)
                .into_iter()
                .flatten()
                .any(|parcel| parcel.partner == Some(host))
            {
                self.make_parcels(at, custody.verify);
            }
        }
    }

    /// Whether each snapshot is wherever it can be, so that its earlier holders are not needed.
    pub(in crate::head) fn copies_are_complete(&self) -> bool {
        let ranks = self.launched_ranks();
        self.checkpoints.ledger.iter().all(|entry| {
            let (Some(custody), copies) = (&entry.custody, self.copies_of(entry)) else {
                return true;
            };
            let is_over = |chore: &Chore| ranks.is_subset(&chore.done) || chore.trouble.is_some();
            is_over(&copies.home) && (!custody.has_partners || is_over(&copies.partner))
        })
    }

    pub(super) fn make_up_for_lost_hosts(&mut self, out: &mut Out) {
        let lost = self.orders.lost.len();
        if std::mem::replace(&mut self.checkpoints.lost_hosts, lost) == lost {
            return;
        }
        for at in (0..self.checkpoints.ledger.len()).rev() {
            let entry = &self.checkpoints.ledger[at];
            let Some(custody) = &entry.custody else { continue };
            let copied = &self.copies_of(entry).partner.done;
            let is_lost = |parcel: &&Arc<Parcel>| {
                !entry.committed
                    && self.orders.lost.contains(parcel.home)
                    && !parcel.ranks.is_subset(copied)
            };
            let gone = match custody.parcels.iter().find(is_lost) {
                Some(parcel) => parcel.ranks.clone(),
                None => RankSet::new(),
            };
            let gone = &gone | &self.make_parcels(at, custody.verify);
            if !gone.is_empty() && self.checkpoints.ledger[at].shelf != Shelf::Durable {
                self.reject(
                    at,
                    &format!("the snapshots of {} were on a lost host", name_ranks(&gone)),
                    out,
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each host's group, `-` for none; hosts after the space have no ranks.
    fn partners_in(cluster: &'static str) -> Vec<u32> {
        let homes = cluster.find(' ').unwrap_or(cluster.len());
        let ids =
            |range: std::ops::Range<usize>| range.map(|at| HostId(at as u32)).collect::<Vec<_>>();
        let group_of =
            |host: HostId| Some(&cluster[host.index()..][..1]).filter(|name| *name != "-");
        partners(&ids(0..homes), &ids(homes + 1..cluster.len()), group_of)
            .values()
            .map(|host| host.0)
            .collect()
    }

    #[test]
    fn a_partner_is_in_another_group_whenever_a_host_is() {
        assert_eq!(partners_in("---"), [1, 2, 0]);
        assert_eq!(partners_in("aabb"), [2, 3, 0, 1]);
        assert_eq!(partners_in("aaab"), [3, 3, 3, 2]);
        assert_eq!(partners_in("aa ab"), [4, 4]);
        assert_eq!(partners_in("aa a"), [1, 0]);
        assert_eq!(partners_in("a a"), [2]);
        assert_eq!(partners_in("-"), [0; 0]);
    }
}
