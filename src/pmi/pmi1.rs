//! The PMI-1 server, which MPICH and its relatives reach through an inherited socket.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, Shutdown};
use stanchion_actors::RankInput;
use stanchion_actors::rank::ABORT_LEAVE;
use stanchion_protocol::{
    self as protocol, Answer, End, Group, Proc, Question, Rank, RankSet, Signal, codec,
};
use tokio::io::unix::AsyncFd;

use super::Generation;
use super::space::{Puts, Space};
use super::spawn::{self, Child, Spawn};
use super::wire::{self, MAX_KEY, MAX_LINE, MAX_NAME, MAX_VALUE, Request};
use crate::os::{processes, signals};

/// The most bytes of keys and values that one rank may put.
const MAX_PUT: usize = 16 << 20;
/// What an entry costs in memory beyond its bytes.
const ENTRY_OVERHEAD: usize = 128;

/// Serves the worlds of one generation on one host.
pub struct Server {
    generation: Rc<Generation>,
    spaces: RefCell<BTreeMap<Rank, Rc<Space>>>,
    clients: RefCell<BTreeMap<Rank, Rc<Client>>>,
}

/// One rank's conversation.
struct Client {
    proc: Proc,
    generation: Rc<Generation>,
    space: Rc<Space>,
    socket: AsyncFd<OwnedFd>,
    /// Between its init and its finalize.
    is_in_mpi: Cell<bool>,
    last_writer: Cell<Option<u32>>,
    spawn: RefCell<spawn::Reader>,
    received: RefCell<Vec<u8>>,
    /// Since the last barrier; and the size of all that the rank ever put.
    puts: RefCell<(Puts, usize)>,
}

/// Why a conversation ends.
enum Parting {
    Closed,
    Aborted(wire::Abort),
    Garbled(String),
}

impl Server {
    pub fn new(generation: Rc<Generation>) -> Self {
        Self { generation, spaces: RefCell::default(), clients: RefCell::default() }
    }

    pub fn serve(&self, proc: Proc, socket: OwnedFd) -> io::Result<()> {
        let (generation, plan) = (self.generation.clone(), self.generation.plan());
        rustix::net::sockopt::set_socket_passcred(&socket, true)?;
        let first = plan.world_of(proc.rank).first;
        let new_space = || Rc::new(Space::new(generation.name_of_world(first), plan, first));
        let client = Rc::new(Client {
            proc,
            space: self.spaces.borrow_mut().entry(first).or_insert_with(new_space).clone(),
            generation,
            socket: crate::os::watch(socket)?,
            is_in_mpi: Cell::new(false),
            last_writer: Cell::new(None),
            spawn: RefCell::default(),
            received: RefCell::default(),
            puts: RefCell::default(),
        });
        self.clients.borrow_mut().insert(proc.rank, client.clone());
        actix::spawn(async move {
            let Err(parting) = client.converse().await;
            client.part(parting);
        });
        Ok(())
    }

    pub fn hear_out(&self, rank: Rank) {
        self.clients.borrow_mut().remove(&rank).inspect(|client| client.hear_out());
    }

    pub fn peers_failed(&self, ranks: &RankSet) {
        self.spaces.borrow().values().for_each(|space| space.note_deaths(ranks));
        for client in self.clients.borrow().values() {
            if client.space.world().ranks().intersects(ranks) && !ranks.contains(client.proc.rank) {
                self.generation.spawn(client.clone().alert());
            }
        }
    }
}

/// MPICH 4 may return from `MPI_Abort`. Ending it before its rank is stopped spares its wrapper.
async fn end_aborted_program(generation: Rc<Generation>, rank: Rank) {
    tokio::time::sleep(ABORT_LEAVE * 4 / 5).await;
    if let Some(pid) = generation.get_wrapped_speaker(rank).filter(|pid| !processes::is_dying(*pid))
    {
        signals::send(pid, Signal::TERM);
    }
}

impl Client {
    /// SIGUSR1 makes MPICH read `PMI_dead_processes`, and kills a process that has no handler yet.
    async fn alert(self: Rc<Self>) {
        let mut pause = Duration::from_millis(1);
        while self.is_in_mpi.get() {
            if let Some(pid) =
                self.last_writer.get().filter(|pid| processes::catches(*pid, Signal::USR1))
            {
                return signals::send(pid, Signal::USR1);
            }
            tokio::time::sleep(pause).await;
            pause = Duration::from_secs(1).min(pause * 2);
        }
    }

    fn tell(&self, input: RankInput) {
        self.is_in_mpi.set(matches!(input, RankInput::Joined));
        if matches!(input, RankInput::Finalized) {
            self.generation.name_speaker(self.proc.rank, |_| None);
        }
        self.generation.desk.tell_rank(self.proc, input);
    }

    fn hear_out(&self) {
        // A child of the rank may still be writing, so this reads only what is there now.
        let waiting = rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize;
        let enough = self.received.borrow().len() + waiting;
        while self.received.borrow().len() < enough && matches!(self.receive(), Ok(1..)) {}
        loop {
            match self.next_request() {
                Ok(Some(Request::Init { .. })) => self.tell(RankInput::Joined),
                Ok(Some(Request::Finalize)) => self.tell(RankInput::Finalized),
                Ok(Some(Request::Abort(abort))) => return self.part(Parting::Aborted(abort)),
                Ok(Some(_)) => {}
                Ok(None) => return,
                Err(parting) => return self.part(parting),
            }
        }
    }

    fn part(&self, parting: Parting) {
        let input = match parting {
            Parting::Closed => return self.tell(RankInput::Disconnected),
            Parting::Aborted(wire::Abort { code, runs_on }) => {
                let aborted = RankInput::Aborted {
                    end: End::CalledAbort(code),
                    last_words: self.generation.last_words(self.proc.rank),
                };
                if runs_on {
                    self.tell(aborted);
                    return match self.generation.get_wrapped_speaker(self.proc.rank) {
                        Some(pid) => signals::send(pid, Signal::KILL),
                        None => self.tell(RankInput::Signal(Signal::KILL)),
                    };
                }
                // MPICH 3 and 4 wait for a reply without a name, and complain of any other.
                _ = self.send(b"cmd=\n");
                self.generation.spawn(end_aborted_program(self.generation.clone(), self.proc.rank));
                aborted
            }
            Parting::Garbled(reason) => RankInput::Garbled(reason),
        };
        self.tell(input);
        _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }

    fn receive(&self) -> Result<usize, Errno> {
        let mut piece = [0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let (mut extras, into) =
            (RecvAncillaryBuffer::new(&mut space), IoSliceMut::new(&mut piece));
        let flags = RecvFlags::CMSG_CLOEXEC;
        let count = rustix::net::recvmsg(&self.socket, &mut [into], &mut extras, flags)?.bytes;
        // Only what was written after an init is sure to name its writer.
        if count > 0
            && self.is_in_mpi.get()
            && let Some(RecvAncillaryMessage::ScmCredentials(writer)) = extras.drain().next()
        {
            // A script may run a short-lived process for each request.
            let writer = Some(writer.pid.as_raw_nonzero().get() as u32);
            let is_steady = self.last_writer.replace(writer) == writer;
            self.generation.name_speaker(self.proc.rank, |_| writer.filter(|_| is_steady));
        }
        self.received.borrow_mut().extend(&piece[..count]);
        Ok(count)
    }

    fn next_request(&self) -> Result<Option<Request>, Parting> {
        let (mut received, mut spawn) = (self.received.borrow_mut(), self.spawn.borrow_mut());
        loop {
            let end = memchr::memchr(b'\n', &received);
            if end.unwrap_or(received.len()) > MAX_LINE {
                let reason = format!("it sent a PMI line longer than {} KiB", MAX_LINE >> 10);
                return Err(Parting::Garbled(reason));
            }
            let Some(end) = end else { return Ok(None) };
            let line = received.drain(..=end);
            let line = &line.as_slice()[..end];
            if !spawn.wants(line) {
                return wire::parse(line).map(Some).map_err(Parting::Garbled);
            }
            if let Some(request) = spawn.read(line).map_err(Parting::Garbled)? {
                return Ok(Some(Request::Spawn(request)));
            }
        }
    }

    async fn converse(&self) -> Result<std::convert::Infallible, Parting> {
        loop {
            tokio::task::consume_budget().await;
            if let Some(request) = self.next_request()? {
                let mut reply = self.answer(request).await?;
                reply.push(b'\n');
                self.send(&reply)?;
                continue;
            }
            let mut ready = self.socket.readable().await.map_err(|_| Parting::Closed)?;
            match self.receive() {
                Ok(1..) => {}
                Err(Errno::AGAIN) => ready.clear_ready(),
                Ok(0) | Err(_) => return Err(Parting::Closed),
            }
        }
    }

    /// A client waits for each reply, so there is always room for one.
    fn send(&self, reply: &[u8]) -> Result<(), Parting> {
        match rustix::net::send(&self.socket, reply, SendFlags::NOSIGNAL) {
            Ok(sent) if sent == reply.len() => Ok(()),
            Ok(_) | Err(Errno::AGAIN) => {
                Err(Parting::Garbled("it does not read its PMI replies".into()))
            }
            // What it wrote before it left is still to be read.
            Err(_) => Ok(()),
        }
    }

    async fn answer(&self, request: Request) -> Result<Vec<u8>, Parting> {
        let reply = match request {
            Request::Init { version } => {
                self.join();
                let rc = if version == 1 { 0 } else { -1 };
                format!("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={rc}")
            }
            Request::GetMaxes => {
                format!(
                    "cmd=maxes kvsname_max={MAX_NAME} keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"
                )
            }
            Request::GetAppnum => {
                format!("cmd=appnum appnum={}", self.space.world().program_of(self.proc.rank).0)
            }
            Request::GetMyKvsname => format!("cmd=my_kvsname kvsname={}", self.space.name),
            Request::GetUniverseSize => format!(
                "cmd=universe_size size={}",
                self.generation.job.universe.map_or(-1, i64::from)
            ),
            Request::Put { key, value } => {
                self.put(key, value)?;
                "cmd=put_result rc=0".into()
            }
            Request::Get { key } => match self.space.get(&key) {
                Some(value) => return Ok([b"cmd=get_result rc=0 value=", &value[..]].concat()),
                None => "cmd=get_result rc=1 msg=key_not_found".into(),
            },
            Request::Barrier => {
                self.barrier().await?;
                "cmd=barrier_out".into()
            }
            Request::Publish { service, port } => {
                let publish = Question::Publish { name: service, value: port, once: false };
                return self.name_service("publish", publish).await;
            }
            Request::Lookup { service } => {
                return self
                    .name_service("lookup", Question::Lookup { name: service, wait: false })
                    .await;
            }
            Request::Unpublish { service } => {
                return self.name_service("unpublish", Question::Unpublish { name: service }).await;
            }
            Request::Spawn(request) => match self.spawn(request).await? {
                Answer::Spawned(_) => "cmd=spawn_result rc=0".into(),
                _ => "cmd=spawn_result rc=1".into(),
            },
            Request::Abort(abort) => return Err(Parting::Aborted(abort)),
            Request::Finalize => {
                self.tell(RankInput::Finalized);
                "cmd=finalize_ack".into()
            }
        };
        Ok(reply.into_bytes())
    }

    fn join(&self) {
        if !self.space.has_joiners.replace(true) {
            self.space
                .shared_memory(self.proc.rank)
                .iter()
                .for_each(|path| self.generation.desk.note_leftover(path));
        }
        self.tell(RankInput::Joined);
    }

    fn put(&self, key: Bytes, value: Bytes) -> Result<(), Parting> {
        let (puts, size) = &mut *self.puts.borrow_mut();
        *size += key.len() + value.len() + ENTRY_OVERHEAD;
        if *size > MAX_PUT {
            return Err(Parting::Garbled(format!(
                "it put more than {} MiB of PMI keys",
                MAX_PUT >> 20
            )));
        }
        self.space.put(key.clone(), value.clone());
        puts.push((key, value));
        Ok(())
    }

    async fn ask(&self, request: protocol::Request) -> Result<Answer, Parting> {
        self.generation.desk.ask(self.proc, request).await.map_err(|_| Parting::Closed)
    }

    async fn barrier(&self) -> Result<(), Parting> {
        let puts = std::mem::take(&mut self.puts.borrow_mut().0);
        let collect = protocol::Request::Collect {
            group: Group { ranks: self.space.world().ranks(), tag: "pmi".into() },
            ranks: protocol::RankSet::one(self.proc.rank),
            data: if puts.is_empty() { Bytes::new() } else { codec::encode(&puts).into() },
        };
        let Answer::Gathered(gathered) = self.ask(collect).await? else {
            return Err(Parting::Closed);
        };
        self.space.merge(&gathered);
        Ok(())
    }

    async fn spawn(&self, Spawn { programs, preset }: Spawn) -> Result<Answer, Parting> {
        let program = |Child { mut argv, ranks, wdir, path }| {
            let name = std::mem::take(&mut argv[0]);
            let mut program =
                self.generation.child_program(self.proc.rank, argv, ranks, Vec::new(), &wdir);
            let folders = path.iter().flat_map(std::env::split_paths);
            let mut files =
                folders.map(|folder| std::path::Path::new(&program.wdir).join(folder).join(&name));
            program.argv[0] =
                files.find(|file| file.is_file()).map_or(name.clone(), OsString::from);
            program
        };
        let programs = programs.into_iter().map(program).collect();
        self.ask(protocol::Request::Ask(Question::Spawn { programs, preset })).await
    }

    async fn name_service(&self, verb: &str, question: Question) -> Result<Vec<u8>, Parting> {
        let outcome = match self.ask(protocol::Request::Ask(question)).await? {
            Answer::Done => b"rc=0".to_vec(),
            Answer::Value(port) => [b"rc=0 port=", &port[..]].concat(),
            _ => format!("rc=1 msg=cannot_{verb}_that_name").into_bytes(),
        };
        Ok([format!("cmd={verb}_result ").into_bytes(), outcome].concat())
    }
}
