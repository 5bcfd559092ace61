//! Finding the functions that this library stands in front of.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

pub(crate) type Address = NonNull<c_void>;

/// The loaded file that holds an address.
#[derive(Clone, PartialEq)]
pub(crate) struct Object {
    base: usize,
    pub(crate) path: CString,
}

impl Object {
    /// `dladdr` would also search the file's symbols, which takes tens of microseconds in an MPI.
    pub(crate) fn of(address: Address) -> Option<Self> {
        let mut found = None;
        each_loaded(&mut |base, path, segments| {
            let offset = address.addr().get().wrapping_sub(base) as u64;
            let holds = |it: &libc::Elf64_Phdr| {
                it.p_type == libc::PT_LOAD && offset.wrapping_sub(it.p_vaddr) < it.p_memsz
            };
            if segments.iter().any(holds) {
                let path = path.into();
                found = Some(Self { base, path });
            }
        });
        found
    }

    /// Whether the file's name, without its folder, starts so.
    pub(crate) fn is_called(&self, start: &str) -> bool {
        let name = self.path.as_bytes().rsplit(|&byte| byte == b'/').next();
        name.is_some_and(|name| name.starts_with(start.as_bytes()))
    }

    /// A symbol of this file, or of a library that it needs.
    pub(crate) fn reaches(&self, name: &CStr) -> Option<Address> {
        within(&self.path, name)
    }

    /// A symbol that this very file defines.
    pub(crate) fn defines(&self, name: &CStr) -> Option<Address> {
        self.reaches(name)
            .filter(|&found| Self::of(found).as_ref() == Some(self))
    }
}

/// A symbol of a library that is already loaded, or of those that it needs.
fn within(path: &CStr, name: &CStr) -> Option<Address> {
    // SAFETY: with RTLD_NOLOAD no code is loaded or run.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let library = NonNull::new(library)?;
        let found = NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()));
        // A library that we point into stays open.
        if found.is_none() {
            libc::dlclose(library.as_ptr());
        }
        found
    }
}

type Visitor<'a> = &'a mut dyn FnMut(usize, &CStr, &[libc::Elf64_Phdr]);

/// Shows `visit` each loaded file's base address, path and segments, in the order of loading. The
/// program's own path is empty.
fn each_loaded(mut visit: Visitor) {
    unsafe extern "C" fn one(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `visit` is the variable below.
        unsafe {
            let info = &*info;
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let path = CStr::from_ptr(info.dlpi_name);
            (*visit.cast::<Visitor>())(info.dlpi_addr as usize, path, segments);
        }
        0
    }
    // SAFETY: the callback only calls `visit`.
    unsafe { libc::dl_iterate_phdr(Some(one), (&raw mut visit).cast()) };
}

/// The paths of the loaded libraries, in the order of their loading.
pub(crate) fn libraries() -> Vec<CString> {
    let mut all = Vec::new();
    each_loaded(&mut |_, path, _| all.extend((!path.is_empty()).then(|| path.into())));
    all
}

/// The definition that the process as a whole uses.
pub(crate) fn global(name: &CStr) -> Option<Address> {
    // SAFETY: it only looks.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

/// The first definition after ours, also in a library that was opened privately, as Python does.
pub(crate) fn next(name: &CStr) -> Option<Address> {
    // SAFETY: it only looks.
    let next = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
    NonNull::new(next).or_else(|| {
        let ours = Object::of(NonNull::new(libraries as *mut c_void)?)?;
        let later = libraries().into_iter().skip_while(|it| *it != ours.path);
        later.skip(1).find_map(|path| within(&path, name))
    })
}

/// A function's name with the P, as in `PMPI_Bcast`, and with a NUL at the end.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub(crate) &'static str);

impl Name {
    fn find(self, skip: usize) -> Option<Address> {
        next(CStr::from_bytes_with_nul(&self.0.as_bytes()[skip..]).ok()?)
    }

    /// The host's function, if it has one.
    pub(crate) fn address(self) -> Option<*mut c_void> {
        self.find(0).map(Address::as_ptr)
    }

    /// The host's function, or `otherwise` if it has none.
    pub(crate) fn host(self, otherwise: Option<*mut c_void>) -> *mut c_void {
        self.address().or(otherwise).unwrap_or_else(|| {
            let name = self.0[1..].trim_end_matches('\0');
            crate::say(format_args!(
                "{name} was called, but no MPI that has it is loaded"
            ));
            std::process::exit(127)
        })
    }

    /// The function of the plain name in a library other than the MPI, which then gets those calls.
    /// A profiler comes back to us by the other name, and a stub for serial runs does not.
    pub(crate) fn other(self) -> Option<*mut c_void> {
        let host = self.find(0).and_then(Object::of);
        let other = self.find(1).filter(|&plain| Object::of(plain) != host);
        other.map(Address::as_ptr)
    }
}
