//! Starting one process, at little more than the cost of its `execve`.
//!
//! The child borrows this process's memory and descriptor table, so neither is copied. Its own
//! descriptors wait in low slots, and it takes a private copy of only that end of the table.
//! `posix_spawn` could set neither the parent-death signal nor the binding.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::{DupFlags, Errno};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Resource, Rlimit};
use rustix::termios;
use rustix::thread::{CpuSet, sched_setaffinity};
use stanchion_protocol::{StartError, Variables};

use super::image::{Environment, Image, assignment};
use super::signals::set_of;

/// Shell scripts take descriptors up to 9, and bash those just above, for their own.
const FIRST_PASSED: RawFd = 20;
pub(super) const F_SETSIG: c_int = 10;
/// Room for the descriptors of a thousand ranks.
const TABLE: u64 = 4096;
const STACK: usize = 64 << 10;

pub struct Recipe {
    pub image: Arc<Image>,
    /// They replace those of the image.
    pub variables: Variables,
    pub cpus: Option<Vec<u32>>,
    pub limits: Vec<(Resource, Rlimit)>,
    /// Otherwise it reads `/dev/null`.
    pub piped_stdin: bool,
    /// Its standard output is a pseudo-terminal if one is available, and otherwise a pipe.
    pub stdout_is_terminal: bool,
    /// A rank gets a socket and a lifeline, and is killed if this process dies. Others get SIGTERM.
    pub is_rank: bool,
    /// Then it gets no signal at all.
    pub outlives_parent: bool,
}

impl Recipe {
    /// For a process that is no rank, reads nothing, and ends with this one.
    pub fn plain(image: impl Into<Arc<Image>>) -> Self {
        Self {
            image: image.into(),
            variables: Vec::new(),
            cpus: None,
            limits: Vec::new(),
            piped_stdin: false,
            stdout_is_terminal: false,
            is_rank: false,
            outlives_parent: false,
        }
    }

    /// All of the process's variables.
    pub fn environment(&self) -> Environment {
        self.image.variables().chain(self.variables.iter().cloned()).collect()
    }
}

/// This process's ends, none of which block.
pub struct Started {
    pub pid: u32,
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub socket: Option<OwnedFd>,
    /// When this closes, the kernel kills the rank's process group.
    pub lifeline: Option<OwnedFd>,
}

/// What all children share.
pub(super) struct Setting {
    null: OwnedFd,
    /// The descriptors that the caller passed on, as with `<(command)`, lie below this; so do the slots.
    table_end: RawFd,
    pub socket_fd: RawFd,
    lifeline_fd: RawFd,
    can_cut_table: bool,
    open_files: Rlimit,
}

/// One thread's means of starting processes.
pub(super) struct Starter {
    setting: Arc<Setting>,
    slots: [OwnedFd; 5],
}

fn close_range(first: u32, flags: u32) -> bool {
    // SAFETY: callers own no descriptor from `first` up, or close only their private copies.
    unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, flags) == 0 }
}

/// Call this early, while low descriptors are free. It raises the limit on open files.
pub(super) fn starters(count: usize) -> io::Result<(Arc<Setting>, Vec<Starter>)> {
    let open_files = process::getrlimit(Resource::Nofile);
    _ = process::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
    let null = OwnedFd::from(File::open("/dev/null")?);
    let slot = || null.try_clone();
    let slots: Vec<_> = (0..count)
        .map(|_| Ok([slot()?, slot()?, slot()?, slot()?, slot()?]))
        .collect::<io::Result<_>>()?;
    let open: Vec<RawFd> = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    // Once there are threads, the kernel takes some 10 ms each time that it doubles the table.
    let highest = open_files.maximum.map_or(TABLE, |limit| limit.min(TABLE)) - 1;
    _ = rustix::io::fcntl_dupfd_cloexec(&null, highest as RawFd);
    let mut unused = (FIRST_PASSED..).filter(|fd| !open.contains(fd));
    let setting = Arc::new(Setting {
        null,
        table_end: open.iter().max().map_or(0, |last| last + 1),
        socket_fd: unused.next().expect("the range is endless"),
        lifeline_fd: unused.next().expect("the range is endless"),
        // Linux has had it since 5.9.
        can_cut_table: close_range(u32::MAX, 0),
        open_files,
    });
    let starter = |slots| Starter { setting: setting.clone(), slots };
    let starters = slots.into_iter().map(starter).collect();
    Ok((setting, starters))
}

/// All that the child needs, so that it neither allocates nor locks.
struct Orders<'a> {
    setting: &'a Setting,
    file: &'a CString,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    wdir: &'a CString,
    moves: Vec<(RawFd, RawFd)>,
    cpus: Option<CpuSet>,
    limits: &'a [(Resource, Rlimit)],
    is_rank: bool,
    outlives_parent: bool,
    parent: c_int,
    error: Option<Errno>,
}

fn pointers<'a>(texts: impl Iterator<Item = &'a CString>) -> Vec<*const c_char> {
    texts.map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
}

impl Starter {
    /// The parent-death signal follows the calling thread, which must therefore never end.
    pub fn start(&mut self, recipe: &Recipe) -> Result<Started, StartError> {
        let started = self.try_start(recipe, recipe.image.file()?);
        for slot in &mut self.slots {
            _ = rustix::io::dup3(&self.setting.null, slot, DupFlags::CLOEXEC);
        }
        started.map_err(|error| recipe.image.explain(error))
    }

    fn try_start(&mut self, recipe: &Recipe, file: &CString) -> Result<Started, Errno> {
        let (setting, image) = (&*self.setting, &*recipe.image);
        let (mut moves, mut slots) = (Vec::new(), self.slots.iter_mut());
        let mut stage = |theirs: OwnedFd, ours: OwnedFd, target| {
            let slot = slots.next().expect("there is a slot for each descriptor");
            rustix::io::dup3(theirs.as_fd(), slot, DupFlags::CLOEXEC)?;
            moves.push((slot.as_raw_fd(), target));
            rustix::io::ioctl_fionbio(&ours, true).map(|()| ours)
        };
        let terminal = recipe.stdout_is_terminal.then(open_terminal).and_then(Result::ok);
        let terminal = terminal.map(|(master, slave)| stage(slave, master, 1));
        let mut pipe = |target, child_reads: bool| {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
            if child_reads { stage(read, write, target) } else { stage(write, read, target) }
        };
        let stdin = recipe.piped_stdin.then(|| pipe(0, true)).transpose()?;
        let (stdout, stderr) = (terminal.unwrap_or_else(|| pipe(1, false))?, pipe(2, false)?);
        let lifeline = recipe.is_rank.then(|| pipe(setting.lifeline_fd, true)).transpose()?;
        let socket = recipe.is_rank.then(|| {
            let (theirs, ours) =
                socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            stage(theirs, ours, setting.socket_fd)
        });
        let socket = socket.transpose()?;
        moves.extend(stdin.is_none().then_some((setting.null.as_raw_fd(), 0)));

        let own: Vec<_> =
            recipe.variables.iter().map(|(name, value)| assignment(name, value)).collect();
        let is_replaced = |shared: &CString| {
            recipe.variables.iter().any(|(name, _)| {
                let rest = shared.as_bytes().strip_prefix(name.as_encoded_bytes());
                rest.is_some_and(|rest| rest.starts_with(b"="))
            })
        };
        let cpus = recipe.cpus.as_ref().map(|cpus| {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|cpu| set.set(*cpu as usize));
            set
        });
        let mut orders = Orders {
            setting,
            file,
            argv: pointers(image.argv.iter()),
            env: pointers(image.env.iter().filter(|shared| !is_replaced(shared)).chain(&own)),
            wdir: &image.wdir,
            moves,
            cpus,
            limits: &recipe.limits,
            is_rank: recipe.is_rank,
            outlives_parent: recipe.outlives_parent,
            parent: std::process::id() as c_int,
            error: None,
        };
        let shared_table = if setting.can_cut_table { libc::CLONE_FILES } else { 0 };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | shared_table | libc::SIGCHLD;
        let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>());
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        // SAFETY: with CLONE_VFORK this thread sleeps until the child has called `execve` or ended,
        // so until then the child has the orders and the stack to itself.
        let pid =
            checked(unsafe { libc::clone(child, top.cast(), flags, (&raw mut orders).cast()) })?;
        match orders.error {
            Some(error) => Err(error),
            None => Ok(Started { pid: pid as u32, stdin, stdout, stderr, socket, lifeline }),
        }
    }
}

/// Returns the master and the slave of a pseudo-terminal that changes no byte.
fn open_terminal() -> Result<(OwnedFd, OwnedFd), Errno> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/ptmx", flags, Mode::empty())?;
    // SAFETY: no memory is involved, and the new descriptor has no other owner.
    let slave = unsafe {
        checked(libc::unlockpt(master.as_raw_fd()))?;
        let slave = libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags.bits());
        OwnedFd::from_raw_fd(checked(slave)?)
    };
    let mut settings = termios::tcgetattr(&slave)?;
    settings.make_raw();
    termios::tcsetattr(&slave, termios::OptionalActions::Now, &settings)?;
    Ok((master, slave))
}

fn last_error() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)
}

fn checked(result: c_int) -> Result<c_int, Errno> {
    if result == -1 { Err(last_error()) } else { Ok(result) }
}

extern "C" fn child(orders: *mut c_void) -> c_int {
    // SAFETY: `try_start` passes its orders, and sleeps meanwhile.
    let orders = unsafe { &mut *orders.cast::<Orders>() };
    orders.error = become_program(orders).err();
    1
}

fn become_program(orders: &Orders) -> Result<(), Errno> {
    let setting = orders.setting;
    if setting.can_cut_table && !close_range(setting.table_end as u32, libc::CLOSE_RANGE_UNSHARE) {
        return Err(last_error());
    }
    // In a session of its own, a rank gets a fair share of the CPU and no terminal's signals.
    let group = process::setsid()?.as_raw_nonzero().get();
    let farewell = if orders.is_rank { process::Signal::KILL } else { process::Signal::TERM };
    process::set_parent_process_death_signal((!orders.outlives_parent).then_some(farewell))?;
    if process::Pid::as_raw(process::getppid()) != orders.parent {
        return Err(Errno::SRCH);
    }
    if let Some(cpus) = &orders.cpus {
        sched_setaffinity(None, cpus)?;
    }
    process::chdir(orders.wdir.as_c_str())?;
    // SAFETY: the descriptor table and the signal state are the child's own by now, and the lists
    // of pointers end in null.
    unsafe {
        for (slot, target) in &orders.moves {
            checked(libc::dup2(*slot, *target))?;
        }
        if orders.is_rank {
            checked(libc::fcntl(setting.lifeline_fd, libc::F_SETOWN, -group))?;
            checked(libc::fcntl(setting.lifeline_fd, F_SETSIG, libc::SIGKILL))?;
            checked(libc::fcntl(setting.lifeline_fd, libc::F_SETFL, libc::O_ASYNC))?;
        }
        process::setrlimit(Resource::Nofile, setting.open_files)?;
        for (resource, limit) in orders.limits {
            process::setrlimit(*resource, *limit)?;
        }
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_SETMASK, &set_of(&[]), std::ptr::null_mut());
        checked(libc::execve(orders.file.as_ptr(), orders.argv.as_ptr(), orders.env.as_ptr()))
            .map(drop)
    }
}
