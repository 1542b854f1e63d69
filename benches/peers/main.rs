//! Runs Stanchion and its peers side by side, and prints a table of ratios.
//!
//! `cargo bench` runs every topic, and `cargo bench -- launch output` only those. The peers come
//! from `tests/install`.

mod checkpoints;
mod commands;
#[path = "../../tests/common/mod.rs"]
mod common;
mod hosts;
mod hydra;
mod measure;
mod moving;
mod mpirun;
mod planning;
mod restart_files;
mod simulation;
mod table;
mod torch;

const TOPICS: &[(&str, fn())] = &[
    ("launch", hydra::launch),
    ("output", hydra::output),
    ("memory", hydra::memory),
    ("mpich", hydra::mpich),
    ("openmpi", mpirun::one_host),
    ("openmpi-ssh", mpirun::over_ssh),
    ("ulfm", mpirun::survivors_told),
    ("checkpoints", checkpoints::checkpoints),
    ("restart-files", restart_files::measure_overhead),
    ("sdk-calls", checkpoints::calls),
    ("commands", commands::all),
    ("torch", torch::recovery),
    ("simulation", simulation::all),
    ("plan", planning::plan),
    ("exact-run", planning::exact_run),
    ("long-run", planning::long_run),
    ("long-run-checkpoints", planning::long_run_with_checkpoints),
    ("hosts", hosts::launch),
    ("hang", hydra::hang),
    ("migration", moving::migration),
    ("head-loss", moving::head_loss),
    ("power-loss", hosts::power_loss),
    ("daemon-cpu", hosts::daemon_cpu),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names: Vec<_> = TOPICS.iter().map(|(name, _)| *name).collect();
    for topic in &wanted {
        assert!(names.contains(&topic.as_str()), "the topics are {}", names.join(", "));
    }
    table::heading();
    for (name, run) in TOPICS {
        if wanted.is_empty() || wanted.iter().any(|topic| topic == name) {
            run();
        }
    }
}
