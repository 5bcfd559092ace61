//! Finds out which MPI a program uses. The program itself never runs.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::command::{self, first_line};
use crate::sys::spawn::c_string;
use crate::variables::{Table, matches_any};
use crate::wire::PROTOCOL;
use crate::wire::host_check::Linkage;
use crate::wire::invocation::{AGENT_FLAG, Mode};

/// The libraries that hold an MPI's C functions.
const MPI_LIBRARIES: &[&str] = &[
    "libmpi.so*",
    "libmpich.so*",
    "libmpi_abi.so*",
    "libmpi_cray.so*",
    "libmpi_gnu*.so*",
    "libmpi_ibm.so*",
];
/// Libraries may print as they are loaded.
const MARK: &str = "@prun version ";

pub(super) fn linkage(file: &Path, variables: &Table) -> Linkage {
    let mut start = [0; 4];
    if let Err(error) = std::fs::File::open(file).and_then(|mut file| file.read(&mut start)) {
        return Linkage::Opaque(crate::sys::reason(&error));
    }
    if start != *b"\x7fELF" {
        return Linkage::Script;
    }
    let Some(ldd) = command::find("ldd", &Table::new()) else {
        return Linkage::Opaque("there is no ldd".into());
    };
    let listing = match command::output(&ldd, &[file.as_ref()], variables) {
        Ok(listing) => listing,
        Err(why) => return Linkage::Opaque(why.to_string()),
    };
    let (found, missing) = libraries(&listing);
    let is_mpi =
        |path: &&PathBuf| (path.file_name()).is_some_and(|name| matches_any(MPI_LIBRARIES, name));
    let describe = |path: &PathBuf| (path.clone(), version(path, &found, variables));
    match found.iter().filter(is_mpi).map(describe).collect() {
        _ if !missing.is_empty() => Linkage::Broken(missing),
        _ if found.is_empty() => {
            Linkage::Opaque("it is linked statically, or for another machine".into())
        }
        mpis if Vec::is_empty(&mpis) => Linkage::NoMpi,
        mpis => Linkage::Mpi(mpis),
    }
}

/// The libraries that ldd found, and the names of those that it did not.
fn libraries(listing: &str) -> (Vec<PathBuf>, Vec<String>) {
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    for line in listing.lines() {
        match line.split_once(" => ") {
            Some((name, "not found")) => missing.push(first_line(name)),
            Some((_, place)) => found.extend(place.rsplit_once(" (0x").map(|(it, _)| it.into())),
            // As in "./app: /lib/libc.so.6: version `GLIBC_2.38' not found (required by ./app)".
            None => {
                let version = line.split_once("version `").map(|(_, rest)| rest);
                let version = version.and_then(|rest| rest.split_once("' not found"));
                missing.extend(version.map(|(name, _)| first_line(name)));
            }
        }
    }
    missing.sort();
    missing.dedup();
    (found, missing)
}

/// Loading an MPI may crash or hang, so another process of the agent's binary does it.
fn version(library: &Path, others: &[PathBuf], variables: &Table) -> String {
    // The path gets the folders of the program's own run path, and those that a copied agent needs.
    let own = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = others
        .iter()
        .filter_map(|path| path.parent().map(Into::into));
    let own = std::env::split_paths(&own).filter(|folder| folder.is_absolute());
    let mut variables = variables.clone();
    let path = std::env::join_paths(folders.chain(own)).unwrap_or_default();
    variables.insert("LD_LIBRARY_PATH".into(), path);
    let args = [AGENT_FLAG, PROTOCOL, Mode::MPI_VERSION].map(OsStr::new);
    let args = [&args[..], &[library.as_ref()]].concat();
    let said = command::output("/proc/self/exe".as_ref(), &args, &variables).unwrap_or_default();
    said.split_once(MARK).map_or(
        "an MPI that does not tell its version".into(),
        |(_, text)| short_version(text),
    )
}

/// An MPI's name and number, without its build's details.
fn short_version(text: &str) -> String {
    let line = first_line(text).replace("Version:", "");
    let name = line.split(", ").next().unwrap_or_default();
    let name = name.split(" for Linux").next().unwrap_or_default();
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Runs the process that [`version`] starts. MPI allows this one call before `MPI_Init`.
pub(crate) fn print_mpi_version(args: &[OsString]) -> io::Result<i32> {
    let path = c_string(args.first().map_or(OsStr::new(""), |path| path))?;
    // The buffer is well above any MPI's MPI_MAX_LIBRARY_VERSION_STRING.
    let (mut text, mut length) = (vec![0u8; 1 << 16], 0);
    // SAFETY: the standard fixes the function's type, and the buffer has room.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL);
        if library.is_null() {
            return Ok(1);
        }
        let symbol = libc::dlsym(library, c"MPI_Get_library_version".as_ptr());
        let function: Option<unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int> =
            std::mem::transmute(symbol);
        if function.is_none_or(|ask| ask(text.as_mut_ptr().cast(), &mut length) != 0) {
            return Ok(1);
        }
    }
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    writeln!(io::stdout(), "{MARK}{}", text.to_string_lossy())?;
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_tells_found_from_missing() {
        let listing = "./app: /lib/libc.so.6: version `GLIBC_2.38' not found (required by ./app)\n\
                       \tlinux-vdso.so.1 (0x00007ffc)\n\
                       \tlibmpi.so.40 => /opt/my mpi (new)/libmpi.so.40 (0x00007f00)\n\
                       \tlibfftw3.so.3 => not found\n\
                       \tlibfftw3.so.3 => not found\n";
        let (found, missing) = libraries(listing);
        assert_eq!(found, [Path::new("/opt/my mpi (new)/libmpi.so.40")]);
        assert_eq!(missing, ["GLIBC_2.38", "libfftw3.so.3"]);
    }
}
