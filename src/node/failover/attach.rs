//! Follows a job through its state directory: shows its output, passes signals on, and ends with it.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::Errno;
use stanchion_protocol::{Command, Signal, Term, exit};

use super::{THREAD_ERROR, delivery};
use crate::control::{Address, Client};
use crate::node::interrupts::echo_of;
use crate::os::detach::Child;
use crate::os::signals::{self, Signals};
use crate::store::journal::{self, Description, Extents};
use crate::store::state_dir::StateDir;
use crate::store::story::{self, Piece};
use crate::streams::printer::Printer;

const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// How long the head that this process started may take to clean up.
const LAST_DUTIES: Duration = Duration::from_secs(5);
/// The directory is checked for deletion only once the head has been silent this long.
const DELETION_DELAY: Duration = Duration::from_secs(1);

pub struct Follower {
    dir: StateDir,
    job: Description,
    /// The first head, if this process has started it.
    child: Option<Child>,
    printer: Printer,
    /// The next byte to show.
    cursor: (Term, u64),
    has_lost_reader: bool,
    pub has_shown_all: bool,
}

/// Returns false only if the job has ended, or if no head holds its lock and none has written for
/// three host timeouts and a minute, by this host's clock and by the file server's.
pub fn may_be_alive(dir: &StateDir, job: &Description) -> bool {
    let terms = (Term::FIRST.0..=dir.newest_term(Term::FIRST).map_or(0, |term| term.0)).map(Term);
    let (path, time, exit) = match terms.rev().find_map(|term| Some((term, dir.beat(term)?))) {
        Some((term, beat)) => (dir.path("beat", term), beat.time, beat.exit),
        None => (dir.0.join("job"), job.began, None),
    };
    let max_age = job.host_timeout * 3.0 + 60.0;
    exit.is_none()
        && (journal::now() - time < max_age
            || dir.is_locked_by_head()
            || dir.measure_age(&path).is_ok_and(|age| age.as_secs_f64() < max_age))
}

fn cursor(dir: &StateDir) -> (Term, u64) {
    let stored = std::fs::read(dir.0.join("cursor")).ok();
    stored.and_then(|bytes| journal::first_record(&bytes)).unwrap_or((Term::FIRST, 0))
}

/// Whether the job is over, and all its output has been shown.
pub fn is_spent(dir: &StateDir) -> bool {
    let story =
        || anyhow::Ok(dir.last_state(dir.newest_term(Term::FIRST)?)?.map(|state| state.story));
    let is_shown =
        |story: Extents| story.iter().all(|extent| extent.1 == 0 || *extent <= cursor(dir));
    dir.description().is_ok_and(|job| !may_be_alive(dir, &job))
        && story().is_ok_and(|story| story.is_none_or(is_shown))
}

impl Follower {
    pub fn new(dir: StateDir, job: Description, child: Option<Child>) -> Self {
        let printer = Printer::new(job.id, job.label, None);
        Self {
            cursor: cursor(&dir),
            dir,
            job,
            child,
            printer,
            has_lost_reader: false,
            has_shown_all: false,
        }
    }

    /// For `--detach`. A job that cannot start is followed to its end.
    pub fn until_started(&mut self) -> Result<u8> {
        loop {
            let has_ended = self.child.as_mut().is_some_and(Child::has_ended);
            match self.dir.newest_beat() {
                Some(beat) if beat.has_started => break,
                _ if has_ended => return self.follow(),
                _ => std::thread::sleep(PAUSES[0]),
            }
        }
        writeln!(io::stdout(), "{}", self.job.id)?;
        Ok(0)
    }

    /// Shows the output until the job ends. If the reader of standard output leaves early, nobody
    /// knows how much of it was seen, so the next `attach` shows all of it again.
    pub fn follow(&mut self) -> Result<u8> {
        let start = self.cursor;
        let status = match self.follow_job() {
            Err(_) if self.dir.is_deleted(Term::FIRST) => return Ok(self.report_deletion()),
            result => result?,
        };
        if self.cursor != start
            && (self.has_lost_reader || self.child.is_none() && !delivery::confirm_delivery())
            && let Ok(cursor) = StateDir::open(&self.dir.0.join("cursor"))
        {
            _ = cursor.write_all_at(&journal::line(&start), 0);
        }
        Ok(status)
    }

    fn report_deletion(&mut self) -> u8 {
        self.child.iter_mut().for_each(|child| child.wait(LAST_DUTIES));
        let path = &self.dir.0;
        self.printer.say(&format!(
            "stanchion: the job's state directory {path:?} has been deleted, and the job cannot go on without it"
        ));
        exit::LOST
    }

    fn follow_job(&mut self) -> Result<u8> {
        let newest = self
            .dir
            .newest_term(Term::FIRST)
            .with_context(|| format!("cannot read the terms in {:?}", self.dir.0))?;
        let has_ended =
            self.dir.last_state(newest)?.is_some_and(|state| state.digest.exit.is_some());
        if has_ended || !may_be_alive(&self.dir, &self.job) {
            return self.conclude();
        }
        let (signals, dir) = (Signals::take_over()?, self.dir.clone());
        let ends_with_terminal = self.child.is_some() && !self.job.failover;
        std::thread::Builder::new()
            .spawn(move || pass_signals_on(&signals, &dir, ends_with_terminal))
            .context(THREAD_ERROR)?;
        // Daemons without a head leave after two host timeouts.
        let patience =
            Duration::from_secs_f64(self.job.host_timeout * 2.0) + Duration::from_secs(1);
        let (mut last, mut since, mut pause) = (None, Instant::now(), PAUSES[0]);
        loop {
            let has_own_head = self.child.as_mut().map(|child| !child.has_ended());
            let term =
                self.dir.newest_term(last.map_or(newest, |(term, _)| term)).unwrap_or(newest);
            let (beat, shown) = (self.dir.beat(term), self.cursor);
            if let Some(beat) = &beat {
                if let Some(status) =
                    self.show(&beat.story)?.or(beat.exit.inspect(|_| self.has_shown_all = true))
                {
                    self.child.iter_mut().for_each(|child| child.wait(LAST_DUTIES));
                    return Ok(status);
                }
                if last.replace((term, beat.count)) != last {
                    since = Instant::now();
                }
            }
            if since.elapsed() > DELETION_DELAY && self.dir.is_deleted(term) {
                return Ok(self.report_deletion());
            }
            let is_awaited = has_own_head == Some(true) && term == Term::FIRST;
            let has_no_heir = has_own_head == Some(false) && !(self.job.failover && last.is_some());
            if has_no_heir || !is_awaited && since.elapsed() > patience {
                return self.conclude();
            }
            pause = if self.cursor == shown { PAUSES[1].min(pause * 9 / 8) } else { PAUSES[0] };
            if self.child.is_none() && delivery::wait_for_broken_pipe(Duration::ZERO) {
                return self.lose_reader(Errno::PIPE);
            }
            std::thread::sleep(pause);
        }
    }

    /// No head will write any more, so the journal has the last word.
    fn conclude(&mut self) -> Result<u8> {
        let state = self.dir.last_state(self.dir.newest_term(Term::FIRST)?)?;
        if let Some(status) =
            self.show(&state.as_ref().map(|state| state.story.clone()).unwrap_or_default())?
        {
            return Ok(status);
        }
        let exit = state.and_then(|state| state.digest.exit);
        self.has_shown_all = exit.is_some();
        if exit.is_none() {
            let log = std::fs::read_to_string(self.dir.0.join("log")).unwrap_or_default();
            let words = log
                .lines()
                .last()
                .map(|line| format!("\n  its last words: {line}"))
                .unwrap_or_default();
            self.printer
                .say(&format!("stanchion: the head is lost, and the job has ended with it{words}"));
        }
        Ok(exit.unwrap_or(exit::LOST))
    }

    /// Gives a status if the output cannot be written.
    fn show(&mut self, story: &Extents) -> Result<Option<u8>> {
        for &(term, end) in story.iter().filter(|extent| extent.1 > 0) {
            if (term, end) <= self.cursor {
                continue;
            }
            let path = self.dir.path("story", term);
            let damaged = || format!("cannot read the output in {path:?}");
            let cursor = StateDir::open(&self.dir.0.join("cursor"))?;
            let start = if self.cursor.0 == term { self.cursor.1 } else { 0 };
            for piece in story::read(&path, start, end).with_context(damaged)? {
                let (piece, next) = piece.with_context(damaged)?;
                // First, so that a reader which dies now loses its piece and the next repeats none.
                _ = cursor.write_all_at(&journal::line(&(term, next)), 0);
                let printed = match piece {
                    Piece::Output(output) => self.printer.print(&output, None),
                    Piece::Message(message) => {
                        self.printer.say(&format!("stanchion: {message}"));
                        Ok(())
                    }
                };
                if let Err(error) = printed {
                    _ = cursor.write_all_at(&journal::line(&self.cursor), 0);
                    return self.lose_reader(error).map(Some);
                }
                self.cursor = (term, next);
            }
        }
        Ok(None)
    }

    /// `run ... | head` ends the job. `attach | head` does not.
    fn lose_reader(&mut self, error: Errno) -> Result<u8> {
        self.has_lost_reader = true;
        if self.child.is_some() && error == Errno::PIPE {
            _ = send(&self.dir, &Command::Interrupt(Signal::PIPE));
        }
        anyhow::ensure!(error == Errno::PIPE, "cannot write the job's output: {error}");
        Ok(Signal::PIPE.exit_status())
    }
}

fn send(dir: &StateDir, command: &Command) -> Result<()> {
    Client::connect(&Address::Shared(dir.clone()), None)?.ask(command).map(drop)
}

fn pass_signals_on(signals: &Signals, dir: &StateDir, ends_with_terminal: bool) {
    let mut first: Option<Instant> = None;
    loop {
        let signal = signals.wait();
        let command = match signal {
            Signal::HUP if !ends_with_terminal => std::process::exit(signal.exit_status().into()),
            Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT => {
                if first
                    .replace(Instant::now())
                    .is_some_and(|first| first.elapsed() < echo_of(signal))
                {
                    continue;
                }
                Command::Interrupt(signal)
            }
            Signal::USR1 | Signal::USR2 => Command::Signal { signal, ranks: None },
            Signal::TSTP => {
                signals::send(std::process::id(), Signal::STOP);
                continue;
            }
            _ => continue,
        };
        // The head may be changing, or the ranks not have started.
        let dir = dir.clone();
        let deliver = move || {
            while send(&dir, &command).is_err() {
                std::thread::sleep(PAUSES[1]);
            }
        };
        if std::thread::Builder::new().spawn(deliver.clone()).is_err() {
            deliver();
        }
    }
}
