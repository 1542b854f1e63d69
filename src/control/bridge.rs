//! The control socket of a head on another host, reached over the job's own encrypted links.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bytes::{Bytes, BytesMut};
use stanchion_protocol::{Peer, Term};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::net::{Channel, Network};
use crate::node::failover::{Heritage, THREAD_ERROR};
use crate::store::state_dir::StateDir;

const PATIENCE: Duration = Duration::from_secs(3);
const HEAD_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Until either end closes.
async fn pump(mut channel: Channel, mut socket: tokio::net::UnixStream) -> io::Result<()> {
    loop {
        let mut said = BytesMut::with_capacity(32 << 10);
        tokio::select! {
            heard = channel.receive::<Bytes>() => socket.write_all(&heard?).await?,
            count = socket.read_buf(&mut said) => match count? {
                0 => return Ok(()),
                _ => channel.send(&said.freeze()).await?,
            },
        }
    }
}

/// For the head.
pub fn offer(network: &Network, control_socket: PathBuf) -> io::Result<()> {
    network.answer_calls(move |channel| {
        let path = control_socket.clone();
        actix::spawn(
            async move { pump(channel, tokio::net::UnixStream::connect(path).await?).await },
        );
    })
}

/// Returns once the head of `term` has been replaced, or has not written for `timeout`. A head that
/// is frozen, or whose host has lost power, never closes its connections.
async fn wait_for_head_loss(dir: &StateDir, term: Term, timeout: Duration) {
    let (mut last_count, mut last_change) = (None, Instant::now());
    while last_change.elapsed() < timeout && !dir.is_over(term).unwrap_or(false) {
        tokio::time::sleep(HEAD_POLL_INTERVAL).await;
        if let Some(beat) = dir.beat(term)
            && last_count.replace(beat.count) != last_count
        {
            last_change = Instant::now();
        }
    }
}

pub(super) fn connect(dir: &StateDir) -> Result<UnixStream> {
    let (dir, job) = (dir.clone(), dir.description()?);
    let (key, term) = (Heritage::read_key(&job)?, dir.newest_term(Term::FIRST)?);
    let head = dir.beat(term).context("the job has no head at the moment")?.contact;
    // Daemons without a head leave after two host timeouts.
    let silence_timeout = Duration::try_from_secs_f64(job.host_timeout * 2.0 + 1.0)?;
    let ((ours, theirs), (tell, reached)) = (UnixStream::pair()?, std::sync::mpsc::channel());
    theirs.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let carry = async move || {
        let network = Network::operator(key, job.release, head, PATIENCE);
        let channel = network.call(Peer::Head).await;
        _ = tell.send(channel.as_ref().map(drop).map_err(|error| anyhow!("{error}")));
        let (channel, socket) = (channel?, tokio::net::UnixStream::from_std(theirs)?);
        tokio::select! {
            biased;
            result = pump(channel, socket) => result,
            () = wait_for_head_loss(&dir, term, silence_timeout) => Ok(()),
        }
    };
    std::thread::Builder::new()
        .spawn(move || tokio::task::LocalSet::new().block_on(&runtime, carry()))
        .context(THREAD_ERROR)?;
    reached.recv()?.context("cannot reach the job's head")?;
    Ok(ours)
}
