//! A port that hosts know beforehand, at which holders of a shared secret meet.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;

use serde::de::DeserializeOwned;
use socket2::SockRef;
use stanchion_protocol::{HostId, Peer, VERSION};
use tokio::net::TcpStream;

use super::accept::{Lobby, MAX_STRANGERS, PAUSE_AFTER_ERROR};
use super::address::listen_at;
use super::handshake::Identity;
use super::{Channel, Key};

/// It belongs to no runtime, so callers wait in the kernel's queue while none serves it.
pub struct Endpoint {
    listener: TcpListener,
    key: Key,
}

impl Endpoint {
    pub fn open(address: SocketAddr, key: Key) -> io::Result<Self> {
        Ok(Self { listener: listen_at(address)?, key })
    }

    /// Frees the port for another listener, in every process that has inherited it.
    pub fn shut(&self) {
        _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }

    /// Hands over each caller with its first message, until the endpoint is shut. `InvalidData` is
    /// a caller without the secret.
    pub async fn serve<T: DeserializeOwned + 'static>(
        &self,
        hear: impl Fn(io::Result<(Channel, T)>) + 'static,
    ) -> io::Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
        let identity = Identity { key: self.key.clone(), me: Peer::Head, version: VERSION.into() };
        let shared = Rc::new((identity, Lobby::new(MAX_STRANGERS), hear));
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(()),
                Err(_) => {
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let shared = shared.clone();
            tokio::task::spawn_local(async move {
                let (identity, lobby, hear) = &*shared;
                let first_message = async {
                    let (mut channel, _) = identity.answer(stream).await?;
                    let message = channel.receive().await?;
                    Ok((channel, message))
                };
                hear(lobby.hold(first_message).await);
            });
            tokio::task::yield_now().await;
        }
    }

    /// Returns the other side's version too. `InvalidData` means that it has another secret.
    pub async fn call(addresses: &[SocketAddr], key: &Key) -> io::Result<(Channel, String)> {
        let identity =
            Identity { key: key.clone(), me: Peer::Daemon(HostId(0)), version: VERSION.into() };
        let stream = TcpStream::connect(addresses).await?;
        // A call to a free local port may be given that port, and so reach itself.
        if stream.local_addr()? == stream.peer_addr()? {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (channel, greeting) = identity.greet(stream, Peer::Head).await?;
        Ok((channel, greeting.version))
    }
}
