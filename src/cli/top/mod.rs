//! `stanchion top`: a job's hosts, ranks and latest events, live.
//!
//! Threads talk to the head, so the keys work while it is slow or stopped.

mod screen;
mod view;

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use stanchion_protocol::{Command, Event, JobStatus};

use self::screen::{Input, Screen};
use self::view::View;
use super::jobs::{JobName, status};
use super::table;
use crate::control::{Address, Client};
use crate::node::failover::THREAD_ERROR;

const REFRESH: Duration = Duration::from_secs(1);
/// CPU use is the difference of two looks, so the second comes soon.
const SECOND_LOOK: Duration = Duration::from_millis(300);
/// A large job is asked less often, so that its head spends one part in so many on it at most.
const REST: u32 = 10;
const KEY_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    job: JobName,
    /// Print it once, as without a terminal
    #[arg(long)]
    once: bool,
    /// Print it once, as JSON
    #[arg(long)]
    json: bool,
}

enum News {
    Status(Option<JobStatus>),
    Event(Event),
    Ended,
}

impl Top {
    pub fn run(self) -> Result<()> {
        let address = self.job.find()?;
        let first = status(&address, &Command::Status)?;
        if self.json {
            return Ok(table::print_json(&first)?);
        }
        let (mut view, client) = (View::new(first), Client::connect(&address, None)?);
        if self.once || !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
            return print_once(&address, view, client);
        }
        let last_word = live(address, &mut view, client)?;
        Ok(last_word.iter().try_for_each(|word| writeln!(io::stdout(), "{word}"))?)
    }
}

fn print_once(address: &Address, mut view: View, mut client: Client) -> Result<()> {
    client.ask_and_listen(&Command::Events { follow: false }, |event| {
        view.hear(event);
        Ok(())
    })?;
    thread::sleep(SECOND_LOOK);
    view.update(status(address, &Command::Status).ok());
    let mut out = io::BufWriter::new(io::stdout().lock());
    view.all_lines().iter().try_for_each(|line| writeln!(out, "{}", line.text))?;
    Ok(out.flush()?)
}

/// Returns how the job ended, if it did.
fn live(address: Address, view: &mut View, mut client: Client) -> Result<Option<String>> {
    let mut screen = Screen::open()?;
    let (sender, news) = mpsc::channel();
    let events = sender.clone();
    let follow_events = move || {
        let hear = |event| events.send(News::Event(event)).map_err(io::Error::other);
        _ = client.ask_and_listen(&Command::Events { follow: true }, hear);
        _ = events.send(News::Ended);
    };
    let poll_status = move || {
        thread::sleep(SECOND_LOOK);
        let mut asked = Instant::now();
        while sender.send(News::Status(status(&address, &Command::Status).ok())).is_ok() {
            thread::sleep((asked.elapsed() * REST).clamp(REFRESH, REFRESH * REST));
            asked = Instant::now();
        }
    };
    thread::Builder::new().spawn(follow_events).context(THREAD_ERROR)?;
    thread::Builder::new().spawn(poll_status).context(THREAD_ERROR)?;
    loop {
        for news in news.try_iter() {
            match news {
                News::Status(status) => view.update(status),
                News::Event(event) => view.hear(event),
                News::Ended => return Ok(Some(view.last_word())),
            }
        }
        let (width, height) = screen.size();
        screen.draw(&view.page(height), width)?;
        for input in screen.wait(KEY_PATIENCE)? {
            match input {
                Input::Quit => return Ok(None),
                Input::Key(key) => view.press(key),
            }
        }
    }
}
