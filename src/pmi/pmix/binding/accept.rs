//! Restricts libpmix's own port to the daemon, with no privilege and no optional kernel feature.
//!
//! libpmix trusts the uid that a client claims, and blocks on a client that sends nothing. The
//! dynamic linker resolves its calls of `accept` and `accept4` to the definitions here, ahead of
//! the C library's. Outside the helper process they are the plain system call.

use std::ffi::c_int;
use std::io::Read;
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use socket2::Socket;

/// Only a libpmix that has accepted the probe, and waits for its first message, takes this long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

static ALLOWED_SOURCE_PORT: OnceLock<u16> = OnceLock::new();

/// From now on, `accept` closes each TCP connection that does not come from `source_port`.
pub fn restrict_source_port(source_port: u16) {
    ALLOWED_SOURCE_PORT.get_or_init(|| source_port);
}

/// Fails unless a connection to `port` from another source port is closed.
pub fn verify_restriction(port: u16) -> Result<()> {
    let mut probe = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    probe.set_read_timeout(Some(PROBE_TIMEOUT))?;
    let is_closed = matches!(probe.read(&mut [0]), Ok(0));
    ensure!(is_closed, "its port {port} would accept connections from other users");
    Ok(())
}

fn is_allowed(connection: &Socket) -> bool {
    ALLOWED_SOURCE_PORT.get().is_none_or(|allowed_port| {
        // A Unix socket has no port. The permissions of the job's directory protect it.
        connection.peer_addr().is_ok_and(|peer| {
            peer.as_socket().is_none_or(|peer| peer.is_ipv4() && peer.port() == *allowed_port)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(
    listener: c_int,
    address: *mut libc::sockaddr,
    address_length: *mut libc::socklen_t,
) -> c_int {
    // SAFETY: the caller follows accept(2).
    unsafe { accept4(listener, address, address_length, 0) }
}

/// A rejected connection gives `EAGAIN`, after which libpmix polls `listener` again.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(
    listener: c_int,
    address: *mut libc::sockaddr,
    address_length: *mut libc::socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller follows accept(2), the new descriptor has no other owner, and `errno` is
    // this thread's.
    unsafe {
        let descriptor =
            libc::syscall(libc::SYS_accept4, listener, address, address_length, flags) as c_int;
        if descriptor < 0 {
            return descriptor;
        }
        let connection = Socket::from_raw_fd(descriptor);
        if is_allowed(&connection) {
            return connection.into_raw_fd();
        }
        drop(connection);
        *libc::__errno_location() = libc::EAGAIN;
        -1
    }
}
