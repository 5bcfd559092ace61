//! Chooses which of libpmix's data stores a job's ranks use.
//!
//! With `hash`, each rank asks the server for each peer's data: work that grows with the square of
//! the job. libpmix's default stores share that data in memory, but they need libpmix running before
//! the ranks start, serve only one program a rank, and crash the server of libpmix 4 on a value over
//! 4 MiB. So they are used where a job is large and only Open MPI, whose values are small, puts
//! anything.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use memchr::memmem;

use super::ranks_libpmix::serves_better;
use crate::App;
use crate::job::Job;
use crate::pmix::SONAME;

pub(crate) const HASH_STORE: &str = "hash";
/// libpmix 4's shared store indexes the ranks in pieces of this size. Server and clients must agree
/// on it. This holds 10,000 ranks; the default takes 4 MiB from the start.
pub(crate) const INDEX_SIZE: (&str, &str) = ("NS_META_SEG_SIZE", "262144");
/// Below this, starting libpmix first costs more than the store saves.
const MIN_SHARED_RANKS: u32 = 16;
/// Open MPI's library has this name from 3.0 on.
const OPEN_MPI: &[u8] = b"\0libmpi.so.40";
/// A program that spawns will meet other jobs, which the shared store serves poorly. One that calls
/// libpmix itself may put values of any size.
const EXCLUDING_SYMBOLS: [&[u8]; 3] = [b"\0MPI_Comm_spawn", b"\0mpi_comm_spawn", b"\0PMIx_"];
/// The names of a program's libraries follow its dynamic symbols, near the start of the file.
const MAX_SEARCHED: u64 = 256 << 10;

/// Returns whether the choice of store is left to libpmix and its settings. `ours` is the libpmix
/// that serves unless the ranks bring a better one, which can be known only once they run.
pub(crate) fn is_shared(job: &Job, is_allowed: bool, ours: Option<&Path>) -> bool {
    let spec = &job.spec;
    let suits = |app| suits_shared_store(job, app, ours) == Some(true);
    match spec.setting("PMIX_MCA_gds") {
        _ if job.local.is_empty() => false,
        Some(chosen) => chosen != HASH_STORE,
        None if !is_allowed => false,
        None => {
            job.size() >= MIN_SHARED_RANKS && spec.parent.is_none() && spec.apps.iter().all(suits)
        }
    }
}

fn suits_shared_store(job: &Job, app: &App, ours: Option<&Path>) -> Option<bool> {
    let program = Path::new(app.argv.first()?);
    let path = if program.as_os_str().as_bytes().contains(&b'/') {
        Some(app.wdir.join(program)).filter(|path| path.is_file())?
    } else {
        let search = job.spec.setting("PATH")?;
        let mut files = std::env::split_paths(&search).map(|folder| folder.join(program));
        files.find(|path| path.is_file())?
    };
    let mut head = Vec::new();
    let file = File::open(path).ok()?;
    file.take(MAX_SEARCHED).read_to_end(&mut head).ok()?;
    let find = |name: &&[u8]| memmem::find(&head, name);
    let at = find(&OPEN_MPI).filter(|_| head.starts_with(b"\x7fELF"))?;
    if EXCLUDING_SYMBOLS.iter().find_map(find).is_some() {
        return Some(false);
    }
    // The program's own search path is among the strings that follow.
    let strings = head[at + 1..]
        .split(|&byte| byte == 0)
        .take_while(|text| !text.is_empty());
    let search = job.spec.setting("LD_LIBRARY_PATH").unwrap_or_default();
    let mut files = strings
        .chain([search.as_bytes()])
        .flat_map(|text| text.split(|&byte| byte == b':'))
        .filter(|folder| folder.starts_with(b"/"))
        .map(|folder| Path::new(OsStr::from_bytes(folder)).join(SONAME));
    let both = files.find(|file| file.exists()).zip(ours);
    Some(!both.is_some_and(|(theirs, ours)| serves_better(&theirs, ours)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_large_jobs_of_open_mpi_share_a_store_unless_the_user_chooses() {
        let folder = tempfile::tempdir().unwrap();
        let ours = folder.path().join("libpmix.so.2.6.2");
        let five = folder.path().join("libpmix.so.2.13.8");
        [&ours, &five]
            .map(std::fs::File::create)
            .into_iter()
            .for_each(|made| drop(made.unwrap()));
        std::os::unix::fs::symlink(five, folder.path().join(SONAME)).unwrap();
        let shared = |ranks: usize, program: &[u8], store: Option<&str>| {
            std::fs::write(folder.path().join("app"), program).unwrap();
            let mut spec = crate::tests::sample(&vec![0; ranks], 0).spec.clone();
            spec.note_environment(&[("PATH".into(), folder.path().into())]);
            spec.note_environment(&store.map(|store| ("PMIX_MCA_gds".into(), store.into())));
            is_shared(&Job::new(crate::NamespaceId(0), spec), true, Some(&ours))
        };
        let client = b"\x7fELF\0libmpi.so.40\0";
        assert!(shared(16, client, None));
        let with_its_own = [
            client,
            &b"libc.so.6\0/nowhere:"[..],
            folder.path().as_os_str().as_bytes(),
        ];
        assert!(!shared(16, &with_its_own.concat(), None));
        assert!(!shared(
            16,
            b"\x7fELF\0MPI_Comm_spawn\0libmpi.so.40\0",
            None
        ));
        assert!(!shared(16, b"\x7fELF\0PMIx_Put\0libmpi.so.40\0", None));
        assert!(!shared(16, b"\x7fELF\0libpmix.so.2\0", None));
        assert!(!shared(15, client, None));
        assert!(!shared(16, b"\x7fELF\0libmpi.so.12\0", None));
        assert!(!shared(16, client, Some("hash")));
        assert!(shared(1, b"#!/bin/sh", Some("ds21,hash")));
    }
}
