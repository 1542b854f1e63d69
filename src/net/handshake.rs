//! From a TCP connection to a [`Channel`] between two holders of the job's key (Noise `NNpsk0`).
//!
//! Each side sends a [`Greeting`], and the dialler then sends a [`Request`]. A greeting could be a
//! recording, so the listener acts on nothing before the request. Everything up to the request
//! must stay the same in all releases, for they have to learn each other's version.

use std::{fmt, io};

use bytes::BytesMut;
use futures_util::StreamExt;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snow::HandshakeState;
use snow::params::HashChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};
use socket2::SockRef;
use stanchion_protocol::{HostId, Peer, codec};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::codec::{Decoder, FramedRead, LengthDelimitedCodec};

use super::Contact;
use super::wire::{self, Inbox, Outbox, invalid};

const MAX_GREETING: usize = 255;
/// The kernel takes another record only while it holds fewer unsent bytes than this.
const UNSENT: u32 = 8 << 10;

/// The secret that all processes of one job share.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key([u8; 32]);

impl Key {
    pub fn random() -> Self {
        let mut key = [0; 32];
        rustix::io::retry_on_intr(|| getrandom(&mut key, GetRandomFlags::empty()))
            .expect("Linux fills a request of up to 256 random bytes");
        Self(key)
    }

    pub fn derived_from(secret: &[u8]) -> Self {
        let mut hash = DefaultResolver.resolve_hash(&HashChoice::Blake2s).expect("it is built in");
        hash.input(secret);
        let mut key = [0; 32];
        hash.result(&mut key);
        Self(key)
    }

    pub(super) fn noise(&self) -> snow::Builder<'_> {
        let pattern = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s".parse().expect("a valid pattern");
        snow::Builder::new(pattern).psk(0, &self.0).expect("the pattern has this key")
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

pub(super) struct Identity {
    pub key: Key,
    pub me: Peer,
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub version: String,
    pub from: Peer,
    pub to: Peer,
}

/// What the dialler wants the connection for.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Link,
    /// Answered with `()`.
    Register(Contact),
    /// Answered with a [`Contact`], once there is one.
    LookUp(HostId),
    /// The rest is between the caller and whoever answers calls there.
    Call,
}

pub struct Channel {
    pub(super) reader: FramedRead<OwnedReadHalf, Inbox>,
    pub(super) writer: OwnedWriteHalf,
    pub(super) outbox: Outbox,
}

impl Channel {
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_bytes(&codec::encode(message)).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        codec::decode(&self.receive_bytes().await?).map_err(invalid)
    }

    /// A message that is not encoded. Bulk goes fastest in pieces of [`wire::ONE_RECORD`] bytes.
    pub async fn send_bytes(&mut self, message: &[u8]) -> io::Result<()> {
        self.outbox.push(false, message)?;
        while let Some(record) = self.outbox.next_record(wire::MAX_PLAINTEXT) {
            self.writer.write_all(&record).await?;
        }
        Ok(())
    }

    pub async fn receive_bytes(&mut self) -> io::Result<BytesMut> {
        next_frame(&mut self.reader).await
    }
}

async fn next_frame(
    reader: &mut FramedRead<OwnedReadHalf, impl Decoder<Item = BytesMut, Error = io::Error>>,
) -> io::Result<BytesMut> {
    let closed = || io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed");
    reader.next().await.ok_or_else(closed)?
}

impl Identity {
    /// The dialler's side. `InvalidData` means that something without the key answered.
    pub async fn greet(&self, stream: TcpStream, to: Peer) -> io::Result<(Channel, Greeting)> {
        let mut handshake = Handshake::new(stream, self.key.noise().build_initiator())?;
        handshake.send(self, to).await?;
        let greeting = handshake.receive().await?;
        Ok((handshake.finish()?, greeting))
    }

    /// The listener's side.
    pub async fn answer(&self, stream: TcpStream) -> io::Result<(Channel, Greeting)> {
        let mut handshake = Handshake::new(stream, self.key.noise().build_responder())?;
        match handshake.receive().await {
            Ok(greeting) => {
                handshake.send(self, greeting.from).await?;
                Ok((handshake.finish()?, greeting))
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                // An empty frame tells another job's daemon that its peer has left this port.
                handshake.writer.write_all(&[0, 0]).await?;
                Err(error)
            }
            Err(error) => Err(error),
        }
    }
}

struct Handshake {
    noise: HandshakeState,
    reader: FramedRead<OwnedReadHalf, LengthDelimitedCodec>,
    writer: OwnedWriteHalf,
}

impl Handshake {
    fn new(stream: TcpStream, noise: Result<HandshakeState, snow::Error>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // What the kernel holds cannot be overtaken. Sandboxes that lack the option only lose speed.
        SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT).ok();
        let (reader, writer) = stream.into_split();
        let reader = FramedRead::new(reader, wire::short_frames(MAX_GREETING));
        Ok(Self { noise: noise.map_err(io::Error::other)?, reader, writer })
    }

    async fn send(&mut self, identity: &Identity, to: Peer) -> io::Result<()> {
        let greeting = Greeting { version: identity.version.clone(), from: identity.me, to };
        let mut frame = [0; 2 + MAX_GREETING];
        let length = self.noise.write_message(&codec::encode(&greeting), &mut frame[2..]);
        let length = length.map_err(io::Error::other)?;
        frame[..2].copy_from_slice(&(length as u16).to_be_bytes());
        self.writer.write_all(&frame[..2 + length]).await
    }

    async fn receive(&mut self) -> io::Result<Greeting> {
        let frame = next_frame(&mut self.reader).await?;
        let mut plaintext = [0; MAX_GREETING];
        let length = self.noise.read_message(&frame, &mut plaintext).map_err(invalid)?;
        codec::decode(&plaintext[..length]).map_err(invalid)
    }

    fn finish(self) -> io::Result<Channel> {
        let cipher = self.noise.into_stateless_transport_mode().map_err(io::Error::other)?;
        let (outbox, inbox) = wire::split(cipher);
        Ok(Channel { reader: self.reader.map_decoder(|_| inbox), writer: self.writer, outbox })
    }
}
