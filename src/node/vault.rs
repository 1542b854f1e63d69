//! The snapshots in a host's memory, and their ways to and from other hosts and the directory.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::rc::Rc;
use std::sync::Arc;

use stanchion_actors::daemon::{KeeperInput, Miss, Source};
use stanchion_actors::{Daemon, DaemonInput};
use stanchion_protocol::{CheckpointId, HostId, JobSpec, Peer, Rank, RankSet, Reach};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Mailbox;
use crate::net::{Channel, Network, ONE_RECORD};
use crate::store::directory::Directory;
use crate::store::snapshot::{Seal, Snapshot};
use crate::store::spawn_blocking;

/// Snapshots that are read or written at once. The directory has as many turns of its own, so that
/// a stalled file server holds up nothing else.
const AT_ONCE: usize = 4;
/// Keeps the history of a host under about 2 MB.
const MAX_SEAL_HISTORY: usize = 16_384;

/// The network of this process. The head opens its own only when a second host comes.
pub type Reaching = Rc<dyn Fn() -> Option<Rc<Network>>>;

pub struct Vault {
    job: Arc<JobSpec>,
    daemon: Mailbox<Daemon>,
    network: Reaching,
    is_offered: Cell<bool>,
    snapshots: RefCell<BTreeMap<(CheckpointId, Rank), Arc<Snapshot>>>,
    /// The checksums of the first snapshots, which a program that starts from zero saves again.
    seal_history: RefCell<BTreeSet<(Rank, String)>>,
    memory_turns: Semaphore,
    directory_turns: Semaphore,
}

async fn in_turn<T: Send + 'static>(
    turns: &Semaphore,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let _turn = turns.acquire().await;
    spawn_blocking(work).await
}

impl Vault {
    pub fn new(job: Arc<JobSpec>, daemon: Mailbox<Daemon>, network: Reaching) -> Rc<Self> {
        let (memory_turns, directory_turns) = (Semaphore::new(AT_ONCE), Semaphore::new(AT_ONCE));
        let (is_offered, snapshots, seal_history) = Default::default();
        Rc::new(Self {
            job,
            daemon,
            network,
            is_offered,
            snapshots,
            seal_history,
            memory_turns,
            directory_turns,
        })
    }

    pub fn get(&self, id: CheckpointId, rank: Rank) -> Option<Arc<Snapshot>> {
        self.snapshots.borrow().get(&(id, rank)).cloned()
    }

    /// Seals a rank's own snapshot at once, so that any later change to it shows, and reports whether
    /// it differs from the rank's earlier ones.
    pub fn take_in(self: &Rc<Self>, id: CheckpointId, rank: Rank, snapshot: Snapshot) {
        let (vault, snapshot) = (self.clone(), Arc::new(snapshot));
        let mut snapshots = self.snapshots.borrow_mut();
        let mut earlier = snapshots.range(..(id, Rank(0)));
        let previous = earlier.rfind(|((_, other), _)| *other == rank).map(|(_, it)| it.clone());
        snapshots.entry((id, rank)).or_insert(snapshot.clone());
        let compute_seals = move || {
            // Dropped first, so that the rank can have that buffer back.
            let previous_seal = previous.map(|previous| previous.seal().clone());
            (previous_seal, snapshot.seal().clone())
        };
        actix::spawn(async move {
            let (previous_seal, seal) = in_turn(&vault.memory_turns, compute_seals).await;
            let (mut history, key) = (vault.seal_history.borrow_mut(), (rank, seal.xxh3.clone()));
            let is_repeated = previous_seal == Some(seal) || history.contains(&key);
            if history.len() < MAX_SEAL_HISTORY {
                history.insert(key);
            }
            if !is_repeated {
                vault.tell(KeeperInput::Changed(id));
            }
        });
    }

    pub fn discard(&self, id: CheckpointId, ranks: &RankSet) {
        let mut snapshots = self.snapshots.borrow_mut();
        let spent: Vec<_> = ranks.iter().filter_map(|rank| snapshots.remove(&(id, rank))).collect();
        // Freeing gigabytes takes longer than a heartbeat may wait.
        let (lent, own): (Vec<_>, Vec<_>) =
            spent.into_iter().partition(|snapshot| snapshot.is_lent());
        drop(lent);
        if !own.is_empty() {
            drop(spawn_blocking(|| drop(own)));
        }
    }

    fn tell(&self, input: KeeperInput) {
        self.daemon.send(DaemonInput::Keeper(input));
    }

    pub async fn store(self: Rc<Self>, id: CheckpointId, rank: Rank) {
        let Some(snapshot) = self.get(id, rank) else { return };
        let directory = Directory::of(&self.job);
        let stored =
            in_turn(&self.directory_turns, move || directory.store(&snapshot, id, rank)).await;
        self.tell(KeeperInput::Stored(id, rank, stored.map_err(|error| format!("{error:#}"))));
    }

    pub async fn obtain(self: Rc<Self>, id: CheckpointId, rank: Rank, source: Source) {
        let copy = match source {
            Source::Memory => {
                let outcome = self.verify(id, rank).await;
                return self.tell(KeeperInput::Obtained(id, RankSet::one(rank), source, outcome));
            }
            Source::Host(host) => self.pull(id, rank, host).await,
            Source::Directory => {
                let directory = Directory::of(&self.job);
                let loaded = in_turn(&self.directory_turns, move || directory.load(id, rank)).await;
                loaded.map_err(|error| Miss::Unusable(format!("{error:#}")))
            }
        };
        let outcome =
            copy.map(|copy| _ = self.snapshots.borrow_mut().insert((id, rank), copy.into()));
        self.tell(KeeperInput::Obtained(id, RankSet::one(rank), source, outcome));
    }

    async fn verify(&self, id: CheckpointId, rank: Rank) -> Result<(), Miss> {
        let snapshot = self.get(id, rank).ok_or(Miss::Absent)?;
        let checked = in_turn(&self.memory_turns, move || snapshot.copy_to(io::sink())).await;
        checked.map(drop).map_err(|error| {
            self.discard(id, &RankSet::one(rank));
            Miss::Unusable(format!("in memory, {error}"))
        })
    }

    async fn pull(&self, id: CheckpointId, rank: Rank, host: HostId) -> Result<Snapshot, Miss> {
        let spec = self.job.hosts.get(host.index());
        let is_embedded = spec.is_some_and(|spec| spec.reach == Reach::Embedded);
        let patience = self.job.host_timeout;
        let pulled = async {
            let network = (self.network)().ok_or(io::ErrorKind::NotConnected)?;
            let mut channel =
                network.call(if is_embedded { Peer::Head } else { Peer::Daemon(host) }).await?;
            channel.send(&(id, rank)).await?;
            // The holder may still have to seal it, behind others.
            let Some(seal): Option<Seal> = timeout(patience * 6, channel.receive()).await?? else {
                return Ok(None);
            };
            let mut copy = Snapshot::begin_copy()?;
            while let piece = timeout(patience, channel.receive_bytes()).await??
                && !piece.is_empty()
            {
                copy.pass(&piece)?;
                tokio::task::yield_now().await;
            }
            io::Result::Ok(Some(Snapshot::copied(copy, seal)))
        };
        let name = spec.map_or("an added host", |spec| &spec.name);
        let copy = pulled
            .await
            .map_err(|error| Miss::Unreachable(format!("cannot get it from {name}: {error}")))?;
        copy.ok_or(Miss::Absent)?.map_err(|error| Miss::Unusable(format!("on {name}, {error}")))
    }

    /// Lets other hosts pull what is held here. A job without checkpoints opens no port for that.
    pub fn offer(self: &Rc<Self>) {
        if self.is_offered.get() {
            return;
        }
        let (Some(network), vault) = ((self.network)(), self.clone()) else { return };
        match network.answer_calls(move |channel| _ = actix::spawn(vault.clone().serve(channel))) {
            Ok(()) => self.is_offered.set(true),
            Err(error) => tracing::error!(%error, "cannot offer snapshots to other hosts"),
        }
    }

    async fn serve(self: Rc<Self>, mut channel: Channel) -> io::Result<()> {
        let patience = self.job.host_timeout;
        let (id, rank) = timeout(patience, channel.receive()).await??;
        let Some(snapshot) = self.get(id, rank) else { return channel.send(&None::<Seal>).await };
        let sealed = snapshot.clone();
        channel
            .send(&Some(in_turn(&self.memory_turns, move || sealed.seal().clone()).await))
            .await?;
        let (mut reader, mut piece) = (snapshot.reader(0), vec![0; ONE_RECORD]);
        loop {
            let count = reader.read(&mut piece)?;
            timeout(patience, channel.send_bytes(&piece[..count])).await??;
            if count == 0 {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }
}
