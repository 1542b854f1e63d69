//! The SDK's C library and Python package, built from this checkout, and programs that use them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::BINARY;
use super::mpi::Mpi;
use super::user::make_privileged;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PROFILE: &str = if cfg!(debug_assertions) { "dev" } else { "release" };

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn build_dir() -> &'static Path {
    Path::new(BINARY).parent().unwrap()
}

/// What compiles and links a program with the C library.
static C_FLAGS: LazyLock<Vec<String>> = LazyLock::new(|| {
    // `cargo test` builds no C library. With the examples, the dependencies keep their features.
    let build = ["build", "--lib", "--examples", "--profile", PROFILE];
    output_of(make_privileged(Command::new(env!("CARGO")).args(build).current_dir(ROOT)));
    let mut pkg_config = Command::new("pkg-config");
    pkg_config.env("PKG_CONFIG_PATH", Path::new(ROOT).join("sdk"));
    pkg_config.arg(format!("--define-variable=libdir={}", build_dir().display()));
    pkg_config.args(["--cflags", "--libs", concat!("stanchion = ", env!("CARGO_PKG_VERSION"))]);
    shlex::split(&output_of(&mut pkg_config)).unwrap()
});

/// The folder that holds the package. One build serves every version of Python.
static PACKAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = build_dir().join("python");
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--upgrade", "--target"]).arg(&folder).arg(ROOT);
    pip.args(["--config-settings=command=no", &format!("--config-settings=profile={PROFILE}")]);
    output_of(make_privileged(&mut pip));
    folder
});

/// Compiles files, named from the repository's root, into `dir`. Returns the program's path.
pub fn compile(compiler: &str, sources: &[&str], dir: &Path) -> String {
    let words = shlex::split(compiler).unwrap();
    let program = dir.join(Path::new(sources[sources.len() - 1]).file_stem().unwrap());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(["-O1", "-Wall", "-Werror", "-o"]).arg(&program);
    command.args(sources.iter().map(|source| Path::new(ROOT).join(source)));
    output_of(command.args(&*C_FLAGS).current_dir(dir));
    program.display().to_string()
}

/// `examples/heat.c`. It says what the walker says, so `walker::first_step` and its kin read it.
pub fn heat_solver(mpi: Mpi, dir: &Path) -> String {
    mpi.compile_with("examples/heat.c", &C_FLAGS, dir)
}

/// A command line that runs a script, named from the repository's root, with NumPy and PyTorch.
pub fn python(script: &str) -> String {
    // PyTorch would leave its cache in `$TMPDIR`.
    let env = format!("env TORCHINDUCTOR_CACHE_DIR=torch-cache PYTHONPATH={}", PACKAGE.display());
    format!("{env} {} -B {ROOT}/{script}", super::torch::python())
}
