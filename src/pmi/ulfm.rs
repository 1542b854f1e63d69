//! Whether the MPI library of a running process can go on after a peer has died.
//!
//! No library says so through its wire protocol, so this reads the library's file.

use std::fs::File;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;
use memchr::memmem;

use crate::os::processes;

pub const MPICH_SWITCH: &str = "MPIR_CVAR_ENABLE_FT";
pub const OPEN_MPI_SWITCH: &str = "OMPI_MCA_mpi_ft_enable";

pub struct MpiLibrary {
    pub description: String,
    pub has_ulfm: bool,
    /// The variable that turns its fault tolerance on.
    pub switch: &'static str,
}

/// Returns `None` if the process has exited, or has no known library. This may block.
pub fn identify_library(pid: u32) -> Option<MpiLibrary> {
    let mapped = processes::list_mapped_code(pid).into_iter().map(|(path, _)| path);
    let is_mpi = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libmpi"))
    };
    // The program itself comes first in the list. MPI may be linked into it.
    let (programs, libraries): (Vec<_>, Vec<_>) = mapped.partition(|path| !is_mpi(path));
    libraries.iter().chain(programs.first()).find_map(|path| read_library(pid, path))
}

fn read_library(pid: u32, path: &Path) -> Option<MpiLibrary> {
    // The process may run in a container.
    let file =
        File::open(Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").ok()?));
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(file.ok()?).ok()?;
    let section = *elf.section_header_by_name(".rodata").ok()??;
    let (constants, _) = elf.section_data(&section).ok()?;
    let contains = |text: &str| memmem::find(constants, text.as_bytes()).is_some();
    let (family, has_ulfm, switch) = if contains(MPICH_SWITCH) {
        // Only the ch3 device fails the calls that wait for a dead rank.
        ("MPICH", contains("ch3:nemesis\0") || contains("ch3:sock\0"), MPICH_SWITCH)
    } else if contains("Open MPI v") {
        ("Open MPI", contains("MPIX_Comm_revoke"), OPEN_MPI_SWITCH)
    } else {
        return None;
    };
    Some(MpiLibrary { description: format!("the {family} in {path:?}"), has_ulfm, switch })
}
