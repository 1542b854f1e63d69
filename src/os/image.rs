//! A program with its arguments, environment and directory, prepared once for all its processes.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::Access;
use rustix::io::Errno;
use stanchion_protocol::{StartError, exit};

use crate::text::split_at_equals;

pub type Environment = BTreeMap<OsString, OsString>;

pub struct Image {
    pub(super) argv: Vec<CString>,
    pub(super) env: Vec<CString>,
    pub(super) wdir: CString,
    name: PathBuf,
    search: OsString,
    file: OnceLock<Result<CString, StartError>>,
}

/// Ends the text at its first NUL, as the kernel would.
fn c_string(bytes: &[u8]) -> CString {
    let end = memchr::memchr(0, bytes).unwrap_or(bytes.len());
    CString::new(&bytes[..end]).expect("no NUL is left")
}

pub(super) fn assignment(name: &OsStr, value: &OsStr) -> CString {
    c_string(&[name.as_bytes(), b"=", value.as_bytes()].concat())
}

/// Without the number that `io::Error` appends.
pub fn describe(error: impl Into<io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

/// The file that a program of this name would run.
pub fn locate(name: &OsStr, env: &Environment, wdir: &OsStr) -> Option<PathBuf> {
    let search =
        env.get_key_value(OsStr::new("PATH")).map(|(name, path)| (name.clone(), path.clone()));
    Image::new(&[name.into()], &search.into_iter().collect(), wdir).find().ok()
}

impl Image {
    /// `argv` is not empty.
    pub fn new(argv: &[OsString], env: &Environment, wdir: &OsStr) -> Self {
        Self {
            argv: argv.iter().map(|word| c_string(word.as_bytes())).collect(),
            env: env.iter().map(|(name, value)| assignment(name, value)).collect(),
            wdir: c_string(wdir.as_bytes()),
            name: argv[0].clone().into(),
            search: env.get(OsStr::new("PATH")).cloned().unwrap_or("/usr/bin:/bin".into()),
            file: OnceLock::new(),
        }
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.env.iter().filter_map(|setting| {
            let (name, value) = split_at_equals(OsStr::from_bytes(setting.to_bytes()));
            Some((name.into(), value?.into()))
        })
    }

    /// The file to execute. This may wait for a file server.
    pub(super) fn file(&self) -> Result<&CString, StartError> {
        let found =
            self.file.get_or_init(|| self.find().map(|path| c_string(path.as_os_str().as_bytes())));
        found.as_ref().map_err(Clone::clone)
    }

    /// Looks along `PATH`, and then in the working directory, as mpiexec does.
    fn find(&self) -> Result<PathBuf, StartError> {
        let wdir = Path::new(OsStr::from_bytes(self.wdir.as_bytes()));
        if let Err(error) = rustix::fs::access(wdir.join("."), Access::EXEC_OK) {
            let reason =
                format!("cannot enter the working directory {wdir:?}: {}", describe(error));
            return Err(StartError { exit_status: exit::CANNOT_RUN, reason });
        }
        if self.name.as_os_str().as_bytes().contains(&b'/') {
            return Ok(wdir.join(&self.name));
        }
        let folders = std::env::split_paths(&self.search).chain([PathBuf::new()]);
        let files = folders.map(|folder| wdir.join(folder).join(&self.name));
        let mut forbidden = None;
        for file in files.filter(|file| file.is_file()) {
            if rustix::fs::access(&file, Access::EXEC_OK).is_ok() {
                return Ok(file);
            }
            forbidden.get_or_insert(file);
        }
        let reason = || format!("there is no program {:?} on PATH or in {wdir:?}", self.name);
        forbidden.ok_or_else(|| StartError { exit_status: exit::NOT_FOUND, reason: reason() })
    }

    pub(super) fn explain(&self, error: Errno) -> StartError {
        let name = &self.name;
        let exists = self.file().is_ok_and(|file| rustix::fs::stat(file).is_ok());
        let reason = match error {
            Errno::NOENT | Errno::NOTDIR if !exists => {
                return StartError { exit_status: exit::NOT_FOUND, reason: format!("there is no program {name:?}") };
            }
            Errno::NOENT => "its interpreter is missing; check its #! line, and that its lines do not end in CRLF".into(),
            Errno::NOEXEC => "it is no program for this machine; a script needs a #! line".into(),
            Errno::MFILE => "each rank needs four open files; raise `ulimit -Hn`".into(),
            Errno::AGAIN => "there are too many processes; raise `ulimit -u`".into(),
            _ => describe(error),
        };
        StartError {
            exit_status: exit::CANNOT_RUN,
            reason: format!("cannot run {name:?}: {reason}"),
        }
    }
}
