//! Jobs with a state directory: `--state-dir`, `--detach` and `--head-failover`.
//!
//! The command that the user typed starts the first head as another process, and then only follows
//! the directory, as `attach` does. A daemon starts each later head.

pub mod attach;
mod delivery;
pub(super) mod heir;
pub(super) mod regent;
mod stdin;

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use stanchion_actors::head::Arrival;
use stanchion_protocol::{HostId, JobSpec, Journalling, Program, StdinTo, Term, VERSION, codec};

use self::attach::Follower;
use self::regent::Reign;
use super::audience::Invitation;
use super::bootstrap::Settings;
use super::head::{self, Launch};
use crate::events::EventFile;
use crate::net::Key;
use crate::os::detach;
use crate::store::journal::{self, Description, Opaque};
use crate::store::state_dir::StateDir;
use crate::streams::console::ConsoleOptions;

pub const THREAD_ERROR: &str = "cannot start a thread; raise `ulimit -u`";

pub struct StateOptions {
    pub root: PathBuf,
    /// Otherwise the job's folder goes once a reader that stayed has shown everything.
    pub is_chosen: bool,
    pub detach: bool,
    pub events: PathBuf,
}

/// What every head of the job needs. Commands of all releases read `key` as its third field.
#[derive(Serialize, Deserialize)]
pub struct Heritage {
    job: JobSpec,
    settings: Settings,
    key: Key,
    log_dir: Option<OsString>,
    events: Option<OsString>,
    invitation: Invitation,
}

impl Heritage {
    pub fn of(description: &Description) -> Result<Self> {
        let release = &description.release;
        ensure!(release == VERSION, "the job runs stanchion {release}, but this is {VERSION}");
        codec::decode(&description.heritage.0).context("the job runs another build of stanchion")
    }

    /// Reads the job's key, whichever release the job runs.
    pub fn read_key(description: &Description) -> Result<Key> {
        let heritage =
            codec::decode::<AnyHeritage>(&description.heritage.0).with_context(|| {
                format!(
                    "the job runs stanchion {}; use that release's commands",
                    description.release
                )
            })?;
        Ok(heritage.0)
    }
}

/// The key of a [`Heritage`] that has any number of other fields, of any types.
struct AnyHeritage(Key);

impl<'de> Deserialize<'de> for AnyHeritage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(KeyVisitor).map(Self)
    }
}

struct KeyVisitor;

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = Key;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list whose third item is the job's key")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Key, A::Error> {
        fields.next_element::<IgnoredAny>()?;
        fields.next_element::<IgnoredAny>()?;
        let key = fields.next_element()?.ok_or_else(|| serde::de::Error::missing_field("key"))?;
        IgnoredAny.visit_seq(fields).map(|_| key)
    }
}

fn describe(launch: &Launch, key: &Key, events: &PathBuf) -> Result<Description> {
    let absolute = |path: Option<&PathBuf>| {
        path.map(std::path::absolute).transpose().map(|path| path.map(Into::into))
    };
    let (job, log_dir) = (&launch.job, absolute(launch.console.log_dir.as_ref())?);
    let (settings, key) = (launch.settings.clone(), key.clone());
    let command = |program: &Program| {
        program.argv.iter().map(|word| word.to_string_lossy().into_owned()).collect()
    };
    Ok(Description {
        format: journal::FORMAT,
        release: VERSION.into(),
        id: job.id,
        name: job.name.clone(),
        commands: job.programs.iter().map(command).collect(),
        began: journal::now(),
        host_timeout: job.host_timeout.as_secs_f64(),
        failover: job.journalling == Journalling::Failover,
        label: launch.console.label,
        heritage: Opaque(codec::encode(&Heritage {
            job: job.clone(),
            settings,
            key,
            log_dir,
            events: absolute(Some(events))?,
            invitation: launch.audience.invitation.clone(),
        })),
    })
}

/// A head that nobody watches says what it must in a file.
fn log_to_file(dir: &StateDir) -> Result<()> {
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(dir.0.join("log"))?;
    rustix::stdio::dup2_stdout(&log)?;
    Ok(rustix::stdio::dup2_stderr(&log)?)
}

pub fn run(mut launch: Launch, options: StateOptions) -> Result<u8> {
    let is_terminal = std::io::stdin().is_terminal();
    if options.detach && is_terminal {
        launch.job.stdin = StdinTo::Nobody;
    }
    let key = Key::random();
    let description = describe(&launch, &key, &options.events)?;
    let dir = StateDir::create(&options.root, &description)?;
    let launcher = (!options.detach).then(std::process::id);
    let has_input = launch.job.stdin != StdinTo::Nobody;
    if has_input {
        stdin::create_copy(&dir, is_terminal).context("cannot keep standard input")?;
    }
    let launcher_copies_input = has_input && !options.detach && !is_terminal;
    let forked = detach::fork(options.detach);
    let Some(child) = forked.context("cannot start the head; `ulimit -u` may be too low")? else {
        if options.detach {
            log_to_file(&dir)?;
        }
        launch.console.is_muted = true;
        let copies_input = has_input && !launcher_copies_input;
        let reign = Reign { dir, term: Term::FIRST, key, launcher, copies_input, inherited: None };
        return head::run(Launch { reign: Some(reign), ..launch });
    };
    drop(launch);
    if launcher_copies_input {
        stdin::start_copying(dir.clone(), true)?;
    }
    let mut follower = Follower::new(dir.clone(), description, Some(child));
    if options.detach {
        return follower.until_started();
    }
    let status = follower.follow()?;
    if !options.is_chosen && follower.has_shown_all {
        _ = std::fs::remove_dir_all(dir.0);
    }
    Ok(status)
}

/// The life of a later head, whose term the daemon of `host` has claimed.
pub fn succeed(dir: StateDir, term: Term, host: HostId, by_offer: bool) -> Result<u8> {
    log_to_file(&dir)?;
    let Heritage { job, settings, key, log_dir, events, invitation } =
        Heritage::of(&dir.description()?)?;
    dir.depose_all_before(term).context("cannot mark the earlier terms")?;
    let state = dir.last_state(term)?.context("no head has written a journal")?;
    let downtime = Duration::try_from_secs_f64(journal::now() - state.time).unwrap_or_default();
    let events = events.and_then(|path| {
        EventFile::append(path.as_ref())
            .inspect_err(|error| _ = writeln!(std::io::stderr(), "{error:#}"))
            .ok()
    });
    let console = ConsoleOptions {
        log_dir: log_dir.map(Into::into),
        events,
        is_muted: true,
        ..ConsoleOptions::default()
    };
    let inherited = Some((state, Arrival { term, host, downtime, by_offer }));
    let reign = Some(Reign { dir, term, key, launcher: None, copies_input: false, inherited });
    let audience = invitation.reopen();
    head::run(Launch { job, settings, console, audience, reign, ..Launch::default() })
}
