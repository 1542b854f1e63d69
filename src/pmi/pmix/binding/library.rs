//! The calls into libpmix.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null;

use anyhow::{Context, Result, bail};
use libloading::os::unix::{self as dl, RTLD_GLOBAL, RTLD_LAZY};
use socket2::SockRef;
use stanchion_protocol::Ticket;

use super::abi::{self, Arena, Info, OPERATION_SUCCEEDED, Proc, SUCCESS, Status};
use super::{accept, channel, module};
use crate::pmi::pmix::messages::{FromHelper, Infos, Name, Value};

/// `PMIX_ERR_PROC_TERM_WO_SYNC`, which Open MPI's fault tolerance listens for.
const PROC_DIED: Status = -200;
const RANGE_LOCAL: u8 = 2;

/// Without a callback, a call waits until it is done.
type NoCallback = *const c_void;
type OnFetched = unsafe extern "C" fn(Status, *const u8, usize, Box<Ticket>);
type OnNotified = extern "C" fn(Status, Box<Arena>);

pub struct Library {
    server: Name,
    describe: extern "C" fn(Status) -> *const c_char,
    register_nspace: unsafe extern "C" fn(
        *const u8,
        c_int,
        *const Info,
        usize,
        NoCallback,
        NoCallback,
    ) -> Status,
    register_client:
        unsafe extern "C" fn(&Proc, u32, u32, *const c_void, NoCallback, NoCallback) -> Status,
    deregister_client: unsafe extern "C" fn(&Proc, NoCallback, NoCallback),
    dmodex_request: extern "C" fn(&Proc, OnFetched, Box<Ticket>) -> Status,
    notify_event: unsafe extern "C" fn(
        Status,
        &Proc,
        u8,
        *const Info,
        usize,
        OnNotified,
        Box<Arena>,
    ) -> Status,
}

impl Library {
    /// Starts the library's server, and returns its port.
    pub fn start(file: &OsStr, server: Name, settings: &Infos, source: u16) -> Result<(Self, u16)> {
        type Init = unsafe extern "C" fn(*const *const (), *const Info, usize) -> Status;
        // SAFETY: this process exists to run that file's code. The symbols have these types in
        // every PMIx, and the library is never unloaded.
        let (library, init): (_, Init) = unsafe {
            // Its plug-ins look for its symbols.
            let loaded = dl::Library::open(Some(file), RTLD_LAZY | RTLD_GLOBAL)?;
            let loaded = std::mem::ManuallyDrop::new(loaded);
            let init = *loaded.get(b"PMIx_server_init")?;
            let library = Self {
                server,
                describe: *loaded.get(b"PMIx_Error_string")?,
                register_nspace: *loaded.get(b"PMIx_server_register_nspace")?,
                register_client: *loaded.get(b"PMIx_server_register_client")?,
                deregister_client: *loaded.get(b"PMIx_server_deregister_client")?,
                dmodex_request: *loaded.get(b"PMIx_server_dmodex_request")?,
                notify_event: *loaded.get(b"PMIx_Notify_event")?,
            };
            (library, init)
        };
        accept::restrict_source_port(source);
        let (inherited, mut arena) = (descriptors()?, Arena::default());
        let (table, (settings, count)) =
            (arena.keep(module::table().into()), arena.infos(settings));
        // The library may keep pointers to both.
        std::mem::forget(arena);
        // SAFETY: the table is long enough, and its functions have the types of their slots.
        library.check("start", unsafe { init(table, settings, count) })?;
        let port = find_listening_port(&descriptors()? - &inherited)?;
        accept::verify_restriction(port)?;
        Ok((library, port))
    }

    fn check(&self, what: &str, status: Status) -> Result<()> {
        if status != SUCCESS && status != OPERATION_SUCCEEDED {
            // SAFETY: it returns a static string for any status.
            let reason = unsafe { CStr::from_ptr((self.describe)(status)) };
            bail!("it failed to {what}: {}", reason.to_string_lossy());
        }
        Ok(())
    }

    pub fn register(&self, nspace: String, local_ranks: &[u32], facts: &Infos) -> Result<()> {
        let (mut arena, mut name) = (Arena::default(), Name { nspace, rank: 0 });
        let (facts, count) = arena.infos(facts);
        let (first, local) = (Proc::new(&name), local_ranks.len() as c_int);
        // SAFETY: the arena outlives the call.
        let status = unsafe {
            (self.register_nspace)(first.nspace.as_ptr(), local, facts, count, null(), null())
        };
        self.check("register the job", status)?;
        let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
        let (user, group) = (user.as_raw(), group.as_raw());
        for rank in local_ranks {
            name.rank = *rank;
            let proc = Proc::new(&name);
            // SAFETY: the other pointers may be null.
            let status =
                unsafe { (self.register_client)(&proc, user, group, null(), null(), null()) };
            self.check("register a rank", status)?;
        }
        Ok(())
    }

    /// If this succeeds, the outcome is sent later.
    pub fn fetch(&self, owner: &Name, ticket: Ticket) -> Result<()> {
        unsafe extern "C" fn done(status: Status, data: *const u8, size: usize, to: Box<Ticket>) {
            // SAFETY: libpmix passes `size` bytes.
            let data = Value::Bytes(unsafe { abi::read_bytes(data, size) });
            let outcome =
                if status == SUCCESS { Ok(Some(data)) } else { Err("it has no data".into()) };
            channel().send(&FromHelper::Outcome(*to, outcome));
        }
        self.check("fetch", (self.dmodex_request)(&Proc::new(owner), done, ticket.into()))
    }

    pub fn announce_death(&self, dead: Name) -> Result<()> {
        extern "C" fn done(_: Status, _: Box<Arena>) {}
        let (mut arena, source) = (Box::<Arena>::default(), Proc::new(&self.server));
        let (infos, count) = arena.infos(&[("pmix.evproc", Value::Name(dead))].into());
        // SAFETY: the arena lives until the callback drops it.
        let status = unsafe {
            (self.notify_event)(PROC_DIED, &source, RANGE_LOCAL, infos, count, done, arena)
        };
        self.check("announce a death", status)
    }

    /// Each call takes a turn on the library's thread. By the second, it has polled its sockets.
    pub fn catch_up(&self) {
        let nobody = Name { nspace: "nobody".into(), rank: 0 };
        (0..2).for_each(|_| self.forget(&nobody));
    }

    pub fn forget(&self, client: &Name) {
        // SAFETY: the callback may be null.
        unsafe { (self.deregister_client)(&Proc::new(client), null(), null()) }
    }
}

fn descriptors() -> Result<BTreeSet<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
    // That of the listing itself is about to close.
    let sockets = entries.filter(|entry| {
        std::fs::read_link(entry.path()).is_ok_and(|target| !target.starts_with("/"))
    });
    Ok(sockets.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

fn find_listening_port(opened: BTreeSet<RawFd>) -> Result<u16> {
    let port = opened.into_iter().find_map(|descriptor| {
        // SAFETY: both calls only read socket options, and fail if the descriptor has been closed.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let socket = SockRef::from(&descriptor);
        let address = socket.local_addr().ok()?.as_socket_ipv4()?;
        socket.is_listener().ok()?.then_some(address.port())
    });
    port.context("it listens on no IPv4 port")
}
