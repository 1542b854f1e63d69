//! Settings that spare an MPI library work at its start which only RDMA devices and GPUs need.
//!
//! The head allows them only if no host has such a device. A variable would override the files in
//! which users and sites make their own choice, so those are read first.

pub mod linkage;
mod open_mpi;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use stanchion_protocol::Program;

use self::linkage::Linkage;
use self::open_mpi::Parameters;
use crate::os::image::Environment;

/// UCX spins for 400 ms while it hooks the allocator for the sake of its registration cache.
const UCX_MEM_EVENTS: &str = "UCX_MEM_EVENTS";

/// Otherwise hwloc reads every PCI device's registers in each rank, which the kernel serialises.
const WITHOUT_DEVICES: (&str, &str) = ("HWLOC_COMPONENTS", "-pci,-linux:pci,-linux:io");

/// What the user and the site have chosen for one program.
pub struct Choices {
    /// Any other program may be a launcher itself, with hosts of its own.
    links_mpi: bool,
    ucx_mem_events: bool,
    hwloc: bool,
    open_mpi: Parameters,
}

impl Choices {
    pub fn read(program: &Program, env: &Environment) -> Self {
        let (linkage, wdir) = (Linkage::of(program, env), Path::new(&program.wdir));
        let ucx_mem_events = env.contains_key(OsStr::new(UCX_MEM_EVENTS))
            || ucx_files(&linkage, env, wdir).any(|file| mentions(&file, UCX_MEM_EVENTS));
        Self {
            links_mpi: !linkage.mpi.is_empty(),
            ucx_mem_events,
            hwloc: env.keys().any(|name| name.as_encoded_bytes().starts_with(b"HWLOC_")),
            open_mpi: Parameters::read(&linkage, env),
        }
    }

    /// Whether the parameter behind one of Open MPI's variables is known to be set, in any way.
    pub fn sets(&self, variable: &str) -> bool {
        self.open_mpi.sets(variable.trim_start_matches("OMPI_MCA_"))
    }

    /// For a job whose hosts are all this machine.
    pub fn within_one_machine(&self) -> Option<(&'static str, String)> {
        self.open_mpi.within_one_machine(self.links_mpi)
    }

    pub fn tuning(&self) -> Vec<(&'static str, String)> {
        let ucx = (!self.ucx_mem_events).then(|| (UCX_MEM_EVENTS, "no".into()));
        let (name, value) = WITHOUT_DEVICES;
        let hwloc = (self.links_mpi && !self.hwloc).then(|| (name, value.into()));
        ucx.into_iter().chain(self.open_mpi.tuning()).chain(hwloc).collect()
    }
}

fn paths(env: &Environment, name: &str) -> impl Iterator<Item = PathBuf> {
    env.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths)
}

fn ucx_files(linkage: &Linkage, env: &Environment, wdir: &Path) -> impl Iterator<Item = PathBuf> {
    let installed = paths(env, "PATH").chain(linkage.folders.clone());
    let named = paths(env, "UCX_CONFIG_DIR").chain(paths(env, "HOME"));
    let named = named.chain([wdir.into(), "/etc/ucx".into()]);
    installed.map(|dir| dir.join("../etc/ucx")).chain(named).map(|dir| dir.join("ucx.conf"))
}

fn text_of(file: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(file).ok()?).into_owned())
}

fn mentions(file: &Path, setting: &str) -> bool {
    let is_set = |line: &str| line.split(['#', ';']).next().is_some_and(|c| c.contains(setting));
    text_of(file).is_some_and(|text| text.lines().any(is_set))
}
