//! Jobs on many hosts: the rig, with real sshd and Slurm. `tests/with-real-parts` runs them.

#[path = "../common/mod.rs"]
mod common;

mod failover;
mod joining;
mod links;
mod losses;
mod migration;
mod openmpi;
mod plan;
mod restart_files;
mod slurm;
mod ssh;
mod staging;
mod torch;
