//! A job's control socket: one command, perhaps events, and one reply, each a line of JSON.
//!
//! It lies in the job's private directory, and the head also checks who is calling.

pub mod bridge;
mod history;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use stanchion_protocol::{Command, Event, Reply};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::sync::{RwLock, oneshot};
use tokio::time::{sleep, timeout};

pub use self::history::History;
use crate::events::json_line;
use crate::os::job_dir::JobDir;
use crate::store::state_dir::StateDir;

const LONGEST_COMMAND: u64 = 4 << 20;
/// How long a caller may take to speak, and at the job's end to listen.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Server {
    /// Each caller who is owed a reply holds a read lock.
    owed: Rc<RwLock<()>>,
}

pub fn record(history: &History, event: &Event) {
    history.add(&json_line(&Reply::Event(event.clone().into())));
}

impl Server {
    pub fn start(
        dir: &JobDir,
        history: Rc<History>,
        submit: impl Fn(Command) -> oneshot::Receiver<Reply> + 'static,
    ) -> io::Result<Self> {
        let listener = UnixListener::bind(dir.control_socket())?;
        let (submit, owed) = (Rc::new(submit), Rc::new(RwLock::new(())));
        let server = Self { owed: owed.clone() };
        actix::spawn(async move {
            loop {
                let Ok((caller, _)) = listener.accept().await else {
                    // Out of descriptors.
                    sleep(PATIENCE / 20).await;
                    continue;
                };
                let (submit, owed, history) = (submit.clone(), owed.clone(), history.clone());
                actix::spawn(async move { serve(caller, &*submit, &history, &owed).await });
            }
        });
        Ok(server)
    }

    pub async fn flush(&self) {
        _ = timeout(PATIENCE, self.owed.write()).await;
    }
}

async fn serve(
    mut caller: tokio::net::UnixStream,
    submit: &impl Fn(Command) -> oneshot::Receiver<Reply>,
    history: &History,
    owed: &RwLock<()>,
) -> Result<()> {
    let is_owner = caller.peer_cred()?.uid() == rustix::process::geteuid().as_raw();
    let mut text = Vec::new();
    let mut reader = tokio::io::BufReader::new((&mut caller).take(LONGEST_COMMAND));
    timeout(PATIENCE, reader.read_until(b'\n', &mut text)).await??;
    let owing = owed.read().await;
    let reply = match serde_json::from_slice(&text) {
        _ if !is_owner => Reply::Refused("only the job's owner may control it".into()),
        Ok(Command::Signal { signal, .. } | Command::Interrupt(signal))
            if !(1..=libc::SIGRTMAX()).contains(&signal.0) =>
        {
            Reply::Refused(format!("{signal} does not exist; expected 1 to {}", libc::SIGRTMAX()))
        }
        Ok(command @ Command::Events { .. }) => {
            narrate(&mut caller, history, 0, submit(command)).await?
        }
        Ok(command @ Command::Migrate(_)) => {
            narrate(&mut caller, history, history.end(), submit(command)).await?
        }
        Ok(command) => submit(command).await?,
        Err(error) => Reply::Refused(format!("the job does not know this command: {error}")),
    };
    caller.write_all(&json_line(&reply)).await?;
    drop(owing);
    // The caller may wait for this end to close, which shows that the head has gone.
    _ = caller.read(&mut [0]).await?;
    Ok(())
}

/// Sends the history from `offset`, and on until the reply is there.
async fn narrate(
    caller: &mut tokio::net::UnixStream,
    history: &History,
    mut offset: u64,
    mut reply: oneshot::Receiver<Reply>,
) -> Result<Reply> {
    let mut answer = None;
    loop {
        while offset < history.end() {
            let lines = history.read(offset)?;
            offset += lines.len() as u64;
            caller.write_all(&lines).await?;
        }
        if let Some(answer) = answer {
            return Ok(answer);
        }
        let mut hang_up = [0];
        tokio::select! {
            () = history.grown.notified() => {}
            reply = &mut reply => answer = Some(reply?),
            _ = caller.read(&mut hang_up) => bail!("the caller has gone"),
        }
    }
}

pub enum Address {
    Local(JobDir),
    Shared(StateDir),
}

pub struct Client(BufReader<UnixStream>);

impl Client {
    /// Fails if no head listens there.
    pub fn connect(address: &Address, patience: Option<Duration>) -> Result<Self> {
        let stream = match address {
            Address::Local(dir) => UnixStream::connect(dir.control_socket())?,
            Address::Shared(dir) => bridge::connect(dir)?,
        };
        stream.set_read_timeout(patience)?;
        Ok(Self(BufReader::new(stream)))
    }

    /// A refusal is an error.
    pub fn ask(&mut self, command: &Command) -> Result<Reply> {
        self.ask_and_listen(command, |_| Ok(()))
    }

    pub fn ask_and_listen(
        &mut self,
        command: &Command,
        mut hear: impl FnMut(Event) -> io::Result<()>,
    ) -> Result<Reply> {
        self.0.get_mut().write_all(&json_line(command)).context("the job did not answer")?;
        loop {
            let mut text = Vec::new();
            if self.0.read_until(b'\n', &mut text).context("the job did not answer")? == 0 {
                bail!("the job's head ended or was lost before it answered");
            }
            match serde_json::from_slice(&text)
                .context("the job runs another release of stanchion; use that release's commands")?
            {
                Reply::Event(event) => hear(*event)?,
                Reply::Refused(reason) => bail!(reason),
                reply => return Ok(reply),
            }
        }
    }

    pub fn wait_until_gone(mut self) {
        _ = self.0.read(&mut [0]);
    }
}
