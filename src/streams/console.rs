//! The threads that write for the head, so that a slow reader or disk never holds up a heartbeat.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use rustix::io::Errno;
use stanchion_actors::HeadInput;
use stanchion_protocol::{
    Down, Event, HostId, JobId, Output, Plan, Severity, Signal, Stream, exit,
};
use tokio::sync::oneshot;

use super::layout::{Layout, Rule};
use super::printer::Printer;
use crate::events::EventFile;
use crate::os::image::describe;

#[derive(Default)]
pub struct ConsoleOptions {
    pub label: bool,
    /// It exists.
    pub log_dir: Option<PathBuf>,
    pub events: Option<EventFile>,
    pub rules: Vec<Rule>,
    /// The files of `rules` keep an earlier job's output.
    pub appends: bool,
    /// The user reads output and messages from the state directory.
    pub is_muted: bool,
}

enum Work<T> {
    Write(T),
    Flush(oneshot::Sender<()>),
}

/// A thread that takes items in order.
struct Scribe<T>(mpsc::Sender<Work<T>>);

impl<T: Send + 'static> Scribe<T> {
    fn start(mut write: impl FnMut(T) + Send + 'static) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel();
        std::thread::Builder::new().stack_size(256 << 10).spawn(move || {
            for work in queue {
                match work {
                    Work::Write(item) => write(item),
                    Work::Flush(done) => _ = done.send(()),
                }
            }
        })?;
        Ok(Self(sender))
    }

    fn write(&self, item: T) {
        _ = self.0.send(Work::Write(item));
    }

    async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        _ = self.0.send(Work::Flush(done));
        _ = flushed.await;
    }
}

enum Text {
    Rank(HostId, Output),
    Own(String),
    Plan(Arc<Plan>),
    Headway(Option<String>),
}

pub struct Console {
    terminal: Scribe<Text>,
    events: Option<Scribe<Event>>,
    /// For the terminal and for the events file: odd while a write is under way.
    steps: [Arc<AtomicU64>; 2],
    /// The last plan that the layout was given, if there is a layout.
    plan: Option<RefCell<Arc<Plan>>>,
    is_muted: bool,
}

impl Console {
    pub fn start(
        job: JobId,
        options: ConsoleOptions,
        tell_head: impl Fn(HeadInput) + Send + 'static,
    ) -> io::Result<Self> {
        let mut printer = Printer::new(job, options.label, options.log_dir);
        let plan = (!options.rules.is_empty()).then(RefCell::default);
        let mut layout = plan
            .as_ref()
            .map(|_| Layout::new(options.rules, printer.most_open_logs, options.appends));
        if options.is_muted {
            printer.mute();
        }
        let steps: [Arc<AtomicU64>; 2] = Default::default();
        let [counter, event_counter] = steps.clone();
        let terminal = Scribe::start(move |text| {
            counter.fetch_add(1, Ordering::Relaxed);
            match text {
                Text::Own(text) => printer.say(&text),
                Text::Plan(plan) => {
                    if let Some(Err(error)) = layout.as_mut().map(|layout| layout.adopt(plan)) {
                        tell_head(unwritable(error));
                    }
                }
                Text::Headway(line) => printer.show(line.as_deref()),
                Text::Rank(host, output) => {
                    // What its file cannot take is shown instead.
                    let route = layout.as_mut().and_then(|layout| {
                        layout.keep(&output).map_err(|error| tell_head(unwritable(error))).ok()?
                    });
                    if let Err(error) = printer.print(&output, route.as_deref()) {
                        tell_head(quit(output.stream, error));
                    }
                    tell_head(HeadInput::OutputWritten(host, 1));
                }
            }
            counter.fetch_add(1, Ordering::Relaxed);
        })?;
        let mut console = Self { terminal, events: None, steps, plan, is_muted: options.is_muted };
        if let Some(file) = options.events {
            let (mut file, terminal) = (Some(file), Scribe(console.terminal.0.clone()));
            console.events = Some(Scribe::start(move |event| {
                event_counter.fetch_add(1, Ordering::Relaxed);
                let written = file.as_mut().map(|file| file.write(&event));
                event_counter.fetch_add(1, Ordering::Relaxed);
                if let Some(Err(error)) = written {
                    file = None;
                    terminal
                        .write(Text::Own(format!("stanchion: the events file ends here: {error}")));
                }
            })?);
        }
        Ok(console)
    }

    pub fn output(&self, host: HostId, output: Output) {
        self.terminal.write(Text::Rank(host, output));
    }

    /// Learns where the ranks are, for labels and files that tell it.
    pub fn overhear(&self, message: &Down) {
        if let (Some(known), Down::Orders(orders)) = (&self.plan, message)
            && let Some(plan) = &orders.plan
            && !Arc::ptr_eq(&known.replace(plan.clone()), plan)
        {
            self.terminal.write(Text::Plan(plan.clone()));
        }
    }

    pub fn say(&self, text: String) {
        self.terminal.write(Text::Own(text));
    }

    /// Puts a line on the terminal until the next write, or takes it away.
    pub fn show(&self, line: Option<String>) {
        self.terminal.write(Text::Headway(line));
    }

    pub fn event(&self, event: Event) {
        if event.severity > Severity::Info && !self.is_muted {
            self.say(format!("stanchion: {}", event.message));
        }
        if let Some(events) = &self.events {
            events.write(event);
        }
    }

    /// Names the write that is under way, if one is.
    pub fn current_write(&self) -> Option<(usize, u64)> {
        let steps = self.steps.iter().map(|steps| steps.load(Ordering::Relaxed));
        steps.enumerate().find(|(_, steps)| steps % 2 == 1)
    }

    pub async fn flush(&self) {
        if let Some(events) = &self.events {
            events.flush().await;
        }
        self.terminal.flush().await;
    }
}

fn unwritable(error: io::Error) -> HeadInput {
    HeadInput::Quit { exit: exit::FAILED, reason: Some(error.to_string()) }
}

fn quit(stream: Stream, error: Errno) -> HeadInput {
    if error == Errno::PIPE {
        return HeadInput::Quit { exit: Signal::PIPE.exit_status(), reason: None };
    }
    let name = if stream == Stream::Stdout { "output" } else { "error" };
    let reason = format!("cannot write to standard {name}: {}", describe(error));
    HeadInput::Quit { exit: exit::FAILED, reason: Some(reason) }
}
