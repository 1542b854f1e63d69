//! Real MPI libraries on one machine. `tests/install` provides them; run with `--ignored`.

#[path = "../common/mod.rs"]
mod common;

mod dialects;
mod hangs;
mod lammps;
mod lammps_restart;
mod mpich;
mod openmpi;
mod recipes;
mod sdk;
mod soak;
mod spawn;
mod standby;
mod torch;
mod ulfm;
