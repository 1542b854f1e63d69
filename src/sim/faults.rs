//! What each fault does to the models, and how it is repaired.

use stanchion_actors::{DaemonInput, HeadInput};
use stanchion_protocol::{Command, HostId, HostSpec, RankSet, Reach, Signal, Term, Ticket, Time};

use super::hosts::{Place, Places};
use super::network::Node;
use super::process::Pid;
use super::world::{Due, World};
use crate::scenario::{Action, Link, Strike};

pub enum Repair {
    Reboot(Place),
    Thaw(Place),
    ContinueDaemon(HostId),
    ContinueHead(Term),
    Reconnect(Box<(Places, Places)>),
    SpeedUp(Place, Link),
    Resume,
    FreeSpace,
    Remount(Place),
    Everything,
}

impl World<'_> {
    pub fn plan_next_fault(&mut self) {
        if let Some(time) = self.script.next_due() {
            self.expect((Time::ZERO + time) - self.now, Due::Script);
        }
    }

    /// One at a time, so that each has had its first effects before the next.
    pub fn strike(&mut self) {
        let time = self.now - Time::ZERO;
        let due = self.outcome.exit.is_none().then(|| self.script.take_due(time));
        let Some(strike) = due.flatten() else { return };
        self.disturb_head();
        self.rules.struck(&strike.action);
        self.outcome.strikes.push((time, self.outcome.events.len(), strike.clone()));
        for repair in self.apply(&strike) {
            if let Some(lasts) = strike.lasts {
                self.expect(lasts, Due::Repair(repair));
            }
        }
        self.plan_next_fault();
    }

    fn apply(&mut self, strike: &Strike) -> Vec<Repair> {
        let places = self.hosts.all_named(&strike.hosts);
        let (ranks, head) = (strike.ranks.clone(), self.heads.current);
        match strike.action {
            Action::KillRank(death) => {
                self.victims_of(strike, &places)
                    .into_iter()
                    .for_each(|pid| self.strike_down(pid, death));
            }
            Action::HangRank { unkillable } => {
                self.victims_of(strike, &places)
                    .into_iter()
                    .for_each(|pid| self.hang(pid, unkillable));
            }
            Action::Spawn(size) => {
                self.victims_of(strike, &places)
                    .into_iter()
                    .for_each(|pid| self.ask_to_spawn(pid, size));
            }
            Action::Partition { ref others, one_way, spares_head } => {
                let others = others.as_ref().map(|others| self.hosts.all_named(others));
                return self.partition(places, others, one_way, spares_head);
            }
            Action::KillHead => {
                self.rules.troubled(&Places::new(), true);
                self.end_head(head, true);
            }
            Action::FreezeHead => {
                self.rules.troubled(&Places::new(), true);
                self.disturb(None);
                self.heads.living.entry(head).and_modify(|head| head.stopped += 1);
                return vec![Repair::ContinueHead(head)];
            }
            Action::SendSignal(signal) => self.command(Command::Signal { signal, ranks }),
            Action::Kill => {
                self.rules.interruptions += u32::from(ranks.is_none());
                self.command(Command::Kill { ranks });
            }
            Action::Interrupt(signal) => {
                self.rules.interruptions += 1;
                self.tell_head(head, HeadInput::Interrupt(signal));
            }
            Action::Pause => {
                let ticket = self.new_ticket();
                self.tell_head(head, HeadInput::Pause(ticket));
                return vec![Repair::Resume];
            }
            Action::Ps
            | Action::Checkpoint { .. }
            | Action::Restart(_)
            | Action::Migrate(_)
            | Action::Drain(_) => {
                strike
                    .command(self.scenario.job.size())
                    .into_iter()
                    .for_each(|command| self.command(command));
            }
            Action::CorruptCheckpoint { seq, copies } => {
                let all = || RankSet::range(0..self.scenario.job.size());
                self.corrupt(seq, &ranks.unwrap_or_else(all), copies);
            }
            Action::PredictFault(ref prediction) => {
                for host in
                    places.iter().flat_map(|place| self.daemons_at(place)).collect::<Vec<_>>()
                {
                    self.tell_daemon(host, DaemonInput::Doomed(prediction.clone()));
                }
            }
            Action::FillDisk => {
                self.storage.full += 1;
                return vec![Repair::FreeSpace];
            }
            Action::StallDisk => {
                let places = if places.is_empty() { self.hosts.places() } else { places };
                self.storage.cut_off.extend(places.iter());
                return places.iter().map(Repair::Remount).collect();
            }
            ref action => {
                return places.iter().flat_map(|place| self.strike_host(place, action)).collect();
            }
        }
        Vec::new()
    }

    fn strike_host(&mut self, place: Place, action: &Action) -> Vec<Repair> {
        let (daemons, has_head) = (self.daemons_at(place), place == self.hosts.head);
        let is_embedded = has_head && self.has_embedded_daemon();
        if !matches!(action, Action::AddHost | Action::RemoveProgram | Action::ResetLink) {
            self.rules.troubled(&Places::one(place), has_head);
            let hosts = daemons.iter().copied().map(Some).chain(has_head.then_some(None));
            hosts.for_each(|host| self.disturb(host));
        }
        match *action {
            Action::KillDaemon | Action::EvictHost if is_embedded => {
                self.end_head(Term::FIRST, true)
            }
            Action::EvictHost => {
                for host in daemons {
                    self.tell_daemon(host, DaemonInput::LocalSignal(Signal::TERM));
                }
            }
            Action::KillDaemon => {
                let reason = format!("its daemon was killed by {}", Signal::KILL);
                daemons.into_iter().for_each(|host| self.end_daemon(host, Some(reason.clone())));
            }
            Action::FreezeDaemon if !is_embedded => {
                for host in &daemons {
                    self.daemon_mut(*host).into_iter().for_each(|daemon| daemon.stopped += 1);
                }
                return daemons.into_iter().map(Repair::ContinueDaemon).collect();
            }
            Action::FreezeHost | Action::FreezeDaemon => {
                self.hosts[place].frozen += 1;
                for pid in daemons.into_iter().flat_map(|h| self.pids_of(h)).collect::<Vec<_>>() {
                    self.update_running(pid);
                }
                return vec![Repair::Thaw(place)];
            }
            Action::CrashHost => {
                self.hosts[place].down += 1;
                self.heads.at(place).into_iter().for_each(|term| self.end_head(term, false));
                daemons.into_iter().for_each(|host| self.end_daemon(host, None));
                return vec![Repair::Reboot(place)];
            }
            Action::SlowLink(link) => {
                self.hosts[place].slow.push(link);
                return vec![Repair::SpeedUp(place, link)];
            }
            Action::ResetLink => {
                self.rules.troubled(&Places::new(), false);
                let peers = daemons
                    .into_iter()
                    .map(Node::Daemon)
                    .chain(self.heads.at(place).into_iter().map(Node::Head));
                peers.for_each(|peer| self.reset_links(peer));
            }
            Action::RemoveProgram => self.hosts[place].lacks_program = true,
            _ => {
                let is_local = self.scenario.cluster.is_local || has_head;
                let reach = if is_local { Reach::Local } else { Reach::Remote };
                let spec = HostSpec { reach, ..HostSpec::named(self.hosts.name(place)) };
                self.command(Command::AddHost(spec));
            }
        }
        Vec::new()
    }

    fn victims_of(&mut self, strike: &Strike, places: &Places) -> Vec<Pid> {
        if !places.is_empty() {
            let daemons = places.iter().flat_map(|place| self.daemons_at(place));
            return daemons.filter_map(|host| self.pids_of(host).first().copied()).collect();
        }
        let all = RankSet::range(0..self.processes.ranks());
        let ranks = strike.ranks.as_ref().map_or_else(|| all.clone(), |ranks| ranks & &all);
        ranks.iter().filter_map(|rank| self.processes.of_rank(rank)).collect()
    }

    fn hang(&mut self, pid: Pid, unkillable: bool) {
        self.cut_batch_short(pid);
        if let Some(process) = self.processes.living(pid) {
            process.task.is_hung = true;
            process.is_unkillable |= unkillable;
            self.rules.hung(process.proc);
            self.update_running(pid);
        }
    }

    fn partition(
        &mut self,
        mut side: Places,
        others: Option<Places>,
        one_way: bool,
        spares_head: bool,
    ) -> Vec<Repair> {
        let head = self.hosts.head;
        let mut others = &others.unwrap_or_else(|| self.hosts.places()) - &side;
        if spares_head {
            side.remove(head);
            others.remove(head);
        } else if !side.contains(head) && !others.contains(head) {
            if side.len() >= others.len() { &mut side } else { &mut others }.insert(head);
        }
        let cut_off =
            [(&side, &others), (&others, &side)].into_iter().find(|(a, _)| a.contains(head));
        let mut far = cut_off.map(|(_, far)| far.clone()).unwrap_or_default();
        // The job may then go on over there instead.
        let daemons = || self.daemons.iter().flatten();
        let are_far = daemons().filter(|daemon| far.contains(daemon.place)).count();
        if self.has_failover() && are_far * 2 >= daemons().count() {
            far = self.hosts.places();
        }
        self.rules.troubled(&far, false);
        self.disturb(None);
        let back = (!one_way).then(|| (others.clone(), side.clone()));
        let cuts: Vec<_> = back.into_iter().chain([(side, others)]).collect();
        self.network.cuts.extend(cuts.clone());
        cuts.into_iter().map(|cut| Repair::Reconnect(Box::new(cut))).collect()
    }

    fn new_ticket(&mut self) -> Ticket {
        self.heads.tickets += 1;
        Ticket(self.heads.tickets)
    }

    fn command(&mut self, command: Command) {
        let ticket = self.new_ticket();
        self.tell_head(self.heads.current, HeadInput::Command(ticket, command));
    }

    pub fn repair(&mut self, repair: Repair) {
        match repair {
            Repair::Reboot(_) => self.disturb_head(),
            _ => self.disturb(None),
        }
        match repair {
            Repair::Reboot(place) => {
                self.hosts[place].down = self.hosts[place].down.saturating_sub(1)
            }
            Repair::Thaw(place) => {
                self.hosts[place].frozen = self.hosts[place].frozen.saturating_sub(1);
                self.wake_up(place);
            }
            Repair::ContinueDaemon(host) => {
                self.daemon_mut(host)
                    .into_iter()
                    .for_each(|d| d.stopped = d.stopped.saturating_sub(1));
                self.continue_daemon(host);
            }
            Repair::ContinueHead(term) => {
                self.heads
                    .living
                    .entry(term)
                    .and_modify(|head| head.stopped = head.stopped.saturating_sub(1));
                self.continue_head(term);
            }
            Repair::Reconnect(cut) => remove_one(&mut self.network.cuts, &cut),
            Repair::SpeedUp(place, link) => remove_one(&mut self.hosts[place].slow, &link),
            Repair::Resume => self.tell_head(self.heads.current, HeadInput::Resume),
            Repair::FreeSpace => self.storage.full = self.storage.full.saturating_sub(1),
            Repair::Remount(place) => remove_one(&mut self.storage.cut_off, &place),
            Repair::Everything => {
                (self.storage.full, self.storage.cut_off) = (0, Vec::new());
                self.network.cuts.clear();
                self.heads.living.values_mut().for_each(|head| head.stopped = 0);
                self.daemons.iter_mut().flatten().for_each(|daemon| daemon.stopped = 0);
                for place in self.hosts.places().iter() {
                    let host = &mut self.hosts[place];
                    (host.down, host.frozen, host.slow) = (0, 0, Vec::new());
                    self.wake_up(place);
                }
            }
        }
        self.retry_storage();
    }

    fn wake_up(&mut self, place: Place) {
        self.heads.at(place).into_iter().for_each(|term| self.continue_head(term));
        for host in self.daemons_at(place) {
            self.enforce_lease(host);
            self.continue_daemon(host);
            self.pids_of(host).into_iter().for_each(|pid| self.update_running(pid));
        }
    }
}

fn remove_one<T: PartialEq>(items: &mut Vec<T>, item: &T) {
    if let Some(at) = items.iter().position(|other| other == item) {
        items.remove(at);
    }
}
