//! Runs a helping command beside a job, such as a health check, and hears how it went.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use anyhow::{Result, anyhow};
use stanchion_protocol::{ExitStatus, Signal, Variables};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use super::children::{Children, Recipe, Started};
use super::image::Image;
use super::signals;

/// How much of each stream is kept, and how much of that a complaint quotes.
const KEPT: usize = 1 << 20;
const QUOTED: usize = 300;
const QUOTED_LINES: usize = 40;

pub struct Helper {
    pub image: Image,
    /// Text from elsewhere goes here or into `input`, never into a command line.
    pub variables: Variables,
    pub input: Option<Vec<u8>>,
    /// After this its process group is killed.
    pub limit: Duration,
}

pub struct Ran {
    /// `None` if it ran out of time.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
    limit: Duration,
}

pub fn shell(line: &OsStr) -> [OsString; 3] {
    ["/bin/sh".into(), "-c".into(), line.into()]
}

impl Helper {
    pub fn new(image: Image, limit: Duration) -> Self {
        Self { image, variables: Vec::new(), input: None, limit }
    }

    /// An error completes "the command ...". What it leaves in the background is not waited for.
    pub async fn run(self, children: &Children) -> Result<Ran> {
        let Self { image, variables, input, limit } = self;
        let piped_stdin = input.is_some();
        let recipe = Recipe { variables, piped_stdin, ..Recipe::plain(image) };
        let (Started { pid, stdin, stdout, stderr, .. }, status) = children
            .start(recipe)
            .await
            .map_err(|error| anyhow!("could not start: {}", error.reason))?;
        let pipes = [
            pipe::Receiver::from_owned_fd_unchecked(stdout)?,
            pipe::Receiver::from_owned_fd_unchecked(stderr)?,
        ];
        let mut streams = pipes.map(|pipe| (pipe, Vec::new()));
        let feed = async {
            let mut pipe = pipe::Sender::from_owned_fd_unchecked(stdin?).ok()?;
            pipe.write_all(&input?).await.ok()
        };
        let [out, err] = &mut streams;
        let attend = async {
            tokio::join!(feed, listen(out), listen(err));
            std::future::pending::<()>().await
        };
        let status = tokio::select! {
            status = timeout(limit, status) => status.ok().transpose()?,
            () = attend => None,
        };
        if status.is_none() {
            signals::send_to_group(pid, Signal::KILL);
        }
        let [stdout, stderr] = streams.map(|(pipe, kept)| {
            let mut rest = vec![0; rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize];
            let length = rustix::io::read(&pipe, &mut rest).unwrap_or(0);
            String::from_utf8_lossy(&[&kept, &rest[..length]].concat()).into_owned()
        });
        Ok(Ran { status, stdout, stderr, limit })
    }
}

async fn listen((pipe, kept): &mut (pipe::Receiver, Vec<u8>)) {
    let mut piece = vec![0; 4096];
    while let Ok(length @ 1..) = pipe.read(&mut piece).await {
        if kept.len() < KEPT {
            kept.extend(&piece[..length]);
        }
    }
}

impl Ran {
    /// An error completes "the command ...".
    pub fn check(&self) -> Result<()> {
        let said = [&self.stderr, &self.stdout].map(|text| text.trim());
        let said = said.into_iter().find(|text| !text.is_empty());
        let said =
            said.map(|text| format!(": {:?}", text.chars().take(QUOTED).collect::<String>()));
        self.check_status().map_err(|error| anyhow!("{error}{}", said.unwrap_or_default()))
    }

    /// The same, without quoting the output.
    pub fn check_status(&self) -> Result<()> {
        Err(match self.status {
            Some(ExitStatus::Code(0)) => return Ok(()),
            Some(ExitStatus::Code(code)) => anyhow!("exited with status {code}"),
            Some(ExitStatus::Signal(signal)) => anyhow!("was killed by {signal}"),
            None => anyhow!("did not end within {}", humantime::format_duration(self.limit)),
        })
    }

    /// Returns the last lines of both streams, each indented on a line of its own.
    pub fn format_output(&self) -> String {
        let format_stream = |text: &String| {
            let lines: Vec<_> = text.lines().collect();
            let last_lines = lines[lines.len().saturating_sub(QUOTED_LINES)..].iter();
            let format_line = |line: &&str| {
                let printable =
                    line.chars().take(QUOTED).map(|it| if it.is_control() { ' ' } else { it });
                format!("\n  {}", printable.collect::<String>())
            };
            last_lines.map(format_line).collect::<String>()
        };
        [&self.stdout, &self.stderr].map(format_stream).concat()
    }
}
