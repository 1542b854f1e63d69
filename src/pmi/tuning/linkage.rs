//! Where a program will find its libraries, which tells whose settings apply to it.

use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH};
use elf::endian::AnyEndian;
use stanchion_protocol::Program;

use crate::os::image::{self, Environment};

#[derive(Default)]
pub struct Linkage {
    /// Those that come before the system's own.
    pub folders: Vec<PathBuf>,
    /// The names of the MPI libraries that the program itself needs. Wrappers need none.
    pub mpi: Vec<String>,
    pub needs_sdk: bool,
}

impl Linkage {
    pub fn of(program: &Program, env: &Environment) -> Self {
        let file = image::locate(&program.argv[0], env, &program.wdir);
        let mut linkage = file.and_then(|file| Self::read(&file)).unwrap_or_default();
        linkage.folders.extend(super::paths(env, "LD_LIBRARY_PATH"));
        // MPI may find UCX in a prefix of its own.
        let indirect = linkage.mpi_file().and_then(|file| Self::read(&file));
        linkage.folders.extend(indirect.unwrap_or_default().folders);
        linkage
    }

    /// Unless it is the system's.
    pub fn mpi_file(&self) -> Option<PathBuf> {
        let in_folders = |name| self.folders.iter().map(move |folder| folder.join(name));
        self.mpi.iter().flat_map(in_folders).find(|file| file.exists())
    }

    fn read(file: &Path) -> Option<Self> {
        let opened = File::open(Some(file).filter(|file| file.is_file())?).ok()?;
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(opened).ok()?;
        let entries: Vec<_> = elf.dynamic().ok()??.iter().collect();
        let section = *elf.section_header_by_name(".dynstr").ok()??;
        let (texts, mut linkage) = (elf.section_data_as_strtab(&section).ok()?, Self::default());
        for entry in entries {
            match (entry.d_tag, || texts.get(entry.d_val() as usize).ok()) {
                (DT_NEEDED, text) => {
                    linkage.needs_sdk |= text().is_some_and(|name| name.contains("libstanchion"));
                    linkage.mpi.extend(text().filter(|n| n.starts_with("libmpi")).map(Into::into));
                }
                (DT_RPATH | DT_RUNPATH, text) => {
                    let file = file.canonicalize().ok()?;
                    let origin = file.parent()?.to_string_lossy();
                    let list = text()?.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", &origin);
                    linkage.folders.extend(std::env::split_paths(&list));
                }
                _ => {}
            }
        }
        Some(linkage)
    }
}
