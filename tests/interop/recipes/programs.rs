//! The programs of `docs/recipes.md`: how each one saves, and what its result is.

use rustix::fs::inotify::ReadFlags;

use crate::common::Sandbox;

pub struct Program {
    /// The heading of its recipe.
    pub heading: &'static str,
    /// Its directory in `tests/recipes`.
    pub directory: &'static str,
    /// Ranks below this number write the files of a save.
    pub writer_count: u32,
    /// Patterns of all that a save touches. The path of a directory ends with a slash.
    pub save_paths: &'static [&'static str],
    /// An event that each save causes once, in a directory that exists before it.
    pub counted_event: (ReadFlags, &'static str),
    /// The event with which each writer ends a save.
    pub end_events: &'static [(ReadFlags, &'static str)],
    /// About how many file events one save causes.
    pub events_per_save: usize,
    /// Whether each save is a checkpoint. Otherwise only a response to a request is.
    pub is_each_save_resumable: bool,
    pub result: ResultFormat,
}

pub enum ResultFormat {
    /// These files are the same in every byte.
    Exact(&'static [&'static str]),
    /// The function's numbers agree within the tolerance, since a resume rounds the state.
    Approximate(fn(&Sandbox) -> Vec<f64>, f64),
}

/// How often each input with `is_each_save_resumable` saves in an unbroken run.
pub const SAVE_COUNT: usize = 40;

pub const LAMMPS: Program = Program {
    heading: "LAMMPS",
    directory: "lammps",
    writer_count: 1,
    save_paths: &["liquid.*.restart"],
    counted_event: (ReadFlags::CLOSE_WRITE, "liquid.*.restart"),
    end_events: &[(ReadFlags::CLOSE_WRITE, "liquid.*.restart")],
    events_per_save: 6,
    is_each_save_resumable: true,
    result: ResultFormat::Exact(&["final.dump"]),
};

pub const GROMACS: Program = Program {
    heading: "GROMACS",
    directory: "gromacs",
    writer_count: 1,
    save_paths: &["argon*.cpt"],
    counted_event: (ReadFlags::MOVED_TO, "argon.cpt"),
    end_events: &[(ReadFlags::MOVED_TO, "argon.cpt")],
    events_per_save: 10,
    is_each_save_resumable: true,
    result: ResultFormat::Exact(&["argon.gro", "argon.trr", "argon.edr"]),
};

pub const OPENFOAM: Program = Program {
    heading: "OpenFOAM",
    directory: "openfoam",
    writer_count: 2,
    save_paths: &["processor?/[0-9]*/**"],
    counted_event: (ReadFlags::CREATE, "processor0/[0-9]*/"),
    end_events: &[
        (ReadFlags::CLOSE_WRITE, "processor0/*/uniform/functionObjects/*"),
        (ReadFlags::CLOSE_WRITE, "processor1/*/uniform/functionObjects/*"),
    ],
    events_per_save: 40,
    is_each_save_resumable: true,
    result: ResultFormat::Exact(&[
        "processor0/2.5/U",
        "processor0/2.5/p",
        "processor1/2.5/U",
        "processor1/2.5/p",
    ]),
};

pub const CP2K: Program = Program {
    heading: "CP2K",
    directory: "cp2k",
    writer_count: 1,
    save_paths: &["argon-1.restart*"],
    counted_event: (ReadFlags::CLOSE_WRITE, "argon-1.restart"),
    end_events: &[(ReadFlags::CLOSE_WRITE, "argon-1.restart")],
    events_per_save: 9,
    is_each_save_resumable: true,
    result: ResultFormat::Approximate(read_cp2k_state, 1e-9),
};

pub const TRAINER: Program = Program {
    heading: "Hugging Face Trainer",
    directory: "trainer",
    writer_count: 2,
    save_paths: &["out/checkpoint-*/**"],
    counted_event: (ReadFlags::CREATE, "out/checkpoint-*/"),
    end_events: &[
        (ReadFlags::CLOSE_WRITE, "out/checkpoint-*/trainer_state.json"),
        (ReadFlags::CLOSE_WRITE, "out/checkpoint-*/rng_state_1.pth"),
    ],
    events_per_save: 40,
    is_each_save_resumable: true,
    result: ResultFormat::Exact(&["final/model.safetensors"]),
};

pub const LIGHTNING: Program = Program {
    heading: "Lightning",
    directory: "lightning",
    writer_count: 1,
    save_paths: &["checkpoints/*.ckpt", "tmp/tmp*"],
    counted_event: (ReadFlags::DELETE, "checkpoints/*.ckpt"),
    end_events: &[(ReadFlags::DELETE, "checkpoints/*.ckpt")],
    events_per_save: 6,
    is_each_save_resumable: true,
    result: ResultFormat::Exact(&["final.txt"]),
};

pub const ESPRESSO: Program = Program {
    heading: "Quantum ESPRESSO",
    directory: "espresso",
    writer_count: 1,
    save_paths: &["out/silicon.md", "out/silicon.update", "out/silicon.save/*.*"],
    counted_event: (ReadFlags::CLOSE_WRITE, "out/silicon.save/data-file-schema.xml"),
    end_events: &[(ReadFlags::CLOSE_WRITE, "out/silicon.save/data-file-schema.xml")],
    events_per_save: 30,
    is_each_save_resumable: false,
    result: ResultFormat::Approximate(read_espresso_state, 1e-6),
};

fn parse_numbers(text: &str) -> impl Iterator<Item = f64> {
    text.split_whitespace().flat_map(str::parse)
}

/// Returns the last step's number, positions and velocities.
fn read_cp2k_state(sandbox: &Sandbox) -> Vec<f64> {
    let restart = sandbox.read("argon-1.restart");
    let sections = [("STEP_START_VAL", "\n"), ("&COORD", "&END"), ("&VELOCITY", "&END")];
    let texts = sections.map(|(start, end)| {
        let section = restart.split_once(start).and_then(|(_, rest)| rest.split_once(end));
        section.unwrap_or_else(|| panic!("argon-1.restart has no complete {start}")).0
    });
    texts.into_iter().flat_map(parse_numbers).collect()
}

/// Returns the last step's energy, its number and the six coordinates.
fn read_espresso_state(sandbox: &Sandbox) -> Vec<f64> {
    parse_numbers(&sandbox.read("out/silicon.md")).take(8).collect()
}

impl ResultFormat {
    /// Returns how the result in `actual` differs from that in `expected`, if it does.
    pub fn find_difference(&self, actual: &Sandbox, expected: &Sandbox) -> Option<String> {
        match self {
            Self::Exact(names) => names.iter().find_map(|name| {
                let expected = std::fs::read(expected.path(name)).expect(name);
                assert!(!expected.is_empty(), "{name} is empty");
                let is_equal =
                    std::fs::read(actual.path(name)).is_ok_and(|bytes| bytes == expected);
                (!is_equal).then(|| format!("{name} is missing or differs"))
            }),
            Self::Approximate(read_numbers, tolerance) => {
                let (actual, expected) = (read_numbers(actual), read_numbers(expected));
                assert!(expected.len() >= 8, "the result is only {expected:?}");
                let is_equal = actual.len() == expected.len()
                    && actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= *tolerance);
                (!is_equal).then(|| format!("got {actual:?}, expected {expected:?}"))
            }
        }
    }
}
