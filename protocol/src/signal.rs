//! Linux signals by number and name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Signal(pub i32);

macro_rules! signals {
    ($($name:ident = $number:ident),* $(,)?) => {
        impl Signal {
            $(pub const $name: Signal = Signal(libc::$number);)*
            const NAMED: &[(Signal, &str)] = &[$((Signal::$name, stringify!($name))),*];
        }
    };
}

signals! {
    HUP = SIGHUP, INT = SIGINT, QUIT = SIGQUIT, ILL = SIGILL, TRAP = SIGTRAP, ABRT = SIGABRT,
    BUS = SIGBUS, FPE = SIGFPE, KILL = SIGKILL, USR1 = SIGUSR1, SEGV = SIGSEGV, USR2 = SIGUSR2,
    PIPE = SIGPIPE, ALRM = SIGALRM, TERM = SIGTERM, CHLD = SIGCHLD, CONT = SIGCONT, STOP = SIGSTOP,
    TSTP = SIGTSTP, TTIN = SIGTTIN, TTOU = SIGTTOU, URG = SIGURG, XCPU = SIGXCPU, XFSZ = SIGXFSZ,
    VTALRM = SIGVTALRM, PROF = SIGPROF, WINCH = SIGWINCH, IO = SIGIO, PWR = SIGPWR, SYS = SIGSYS,
}

impl Signal {
    /// Whether it ends a process for an error or by force, as against asking it for something.
    pub fn is_crash(self) -> bool {
        [
            Self::KILL,
            Self::SEGV,
            Self::BUS,
            Self::ABRT,
            Self::ILL,
            Self::FPE,
            Self::PIPE,
            Self::XFSZ,
        ]
        .contains(&self)
    }

    /// The status that a shell gives a process which this signal ended.
    pub fn exit_status(self) -> u8 {
        (128 + self.0) as u8
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match Self::NAMED.iter().find(|(signal, _)| signal == self) {
            Some((_, name)) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no signal; give a name such as USR1, or a number from 1 to 64")]
pub struct UnknownSignal(String);

impl FromStr for Signal {
    type Err = UnknownSignal;

    fn from_str(text: &str) -> Result<Self, UnknownSignal> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let named = Self::NAMED.iter().find(|(_, known)| *known == name).map(|(signal, _)| *signal);
        named
            .or_else(|| text.parse().ok().filter(|number| (1..=64).contains(number)).map(Signal))
            .ok_or_else(|| UnknownSignal(text.to_owned()))
    }
}
