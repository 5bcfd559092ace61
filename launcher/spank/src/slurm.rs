//! The few SPANK calls that the plugin makes, behind a safe type. Their numbers and signatures are
//! part of Slurm's interface to plugins.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use crate::sys;

pub(crate) type Callback =
    unsafe extern "C" fn(number: c_int, value: *const c_char, remote: c_int) -> c_int;

#[repr(C)]
struct RawOption {
    name: *const c_char,
    value_name: *const c_char,
    usage: *const c_char,
    has_value: c_int,
    number: c_int,
    callback: Callback,
}

unsafe extern "C" {
    safe fn spank_context() -> c_int;
    fn spank_option_register(handle: *mut c_void, option: *const RawOption) -> c_int;
    fn spank_get_item(handle: *mut c_void, item: c_int, ...) -> c_int;
    fn spank_getenv(
        handle: *mut c_void,
        name: *const c_char,
        buffer: *mut u8,
        size: c_int,
    ) -> c_int;
    fn spank_setenv(
        handle: *mut c_void,
        name: *const c_char,
        value: *const c_char,
        overwrite: c_int,
    ) -> c_int;
    fn spank_unsetenv(handle: *mut c_void, name: *const c_char) -> c_int;
}

/// The program that has loaded the plugin.
pub(crate) enum Context {
    Srun,
    Stepd,
    /// sbatch or salloc.
    Allocator,
    Other,
}

pub(crate) fn context() -> Context {
    match spank_context() {
        1 => Context::Srun,
        2 => Context::Stepd,
        3 => Context::Allocator,
        _ => Context::Other,
    }
}

/// The items of `spank_get_item` that are 32 bits wide.
pub(crate) enum Number {
    Uid = 0,
    Gid = 1,
    LocalTasks = 6,
    LocalId = 11,
    /// Within its component of a heterogeneous step.
    Rank = 12,
    WaitStatus = 13,
}

/// The name of an option's value that may be left out.
pub(crate) const OPTIONAL_MODE: &CStr = c"MODE";

const ARGUMENTS: c_int = 9;
const ENVIRONMENT: c_int = 10;
const STEP_CORES: c_int = 27;

#[derive(Clone, Copy)]
pub(crate) struct Spank(*mut c_void);

impl Spank {
    /// # Safety
    /// `handle` is a hook's, and the result is not kept beyond that hook.
    pub(crate) unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle)
    }

    pub(crate) fn register(
        self,
        number: c_int,
        [name, value_name, usage]: [&'static CStr; 3],
        callback: Callback,
    ) {
        let has_value = !value_name.is_empty();
        // Slurm takes 2 for a value that may be left out, and adds the brackets itself.
        let is_optional = value_name == OPTIONAL_MODE;
        let option = RawOption {
            name: name.as_ptr(),
            value_name: if has_value {
                value_name.as_ptr()
            } else {
                ptr::null()
            },
            usage: usage.as_ptr(),
            has_value: c_int::from(has_value) + c_int::from(is_optional),
            number,
            callback,
        };
        // SAFETY: Slurm copies the option.
        unsafe { spank_option_register(self.0, &option) };
    }

    pub(crate) fn number(self, item: Number) -> Option<u32> {
        let mut value = 0u32;
        // SAFETY: each of these items is written through one pointer to 32 bits.
        (unsafe { spank_get_item(self.0, item as c_int, &raw mut value) } == 0).then_some(value)
    }

    pub(crate) fn arguments(self) -> Vec<OsString> {
        let (mut count, mut words): (c_int, *const *const c_char) = (0, ptr::null());
        // SAFETY: the item takes these two places, and leaves them or fills them with Slurm's array.
        unsafe {
            spank_get_item(self.0, ARGUMENTS, &raw mut count, &raw mut words);
            sys::strings(words, count as usize)
        }
    }

    pub(crate) fn environment(self) -> Vec<OsString> {
        let mut entries: *const *const c_char = ptr::null();
        // SAFETY: the item leaves this place, or fills it with an array that ends in null.
        unsafe {
            spank_get_item(self.0, ENVIRONMENT, &raw mut entries);
            sys::strings(entries, usize::MAX)
        }
    }

    /// The step's cores on this node in Slurm's numbering, such as `0-3,8`.
    pub(crate) fn cores(self) -> OsString {
        let mut list: *const c_char = ptr::null();
        // SAFETY: the item leaves this place, or fills it with a string.
        unsafe {
            spank_get_item(self.0, STEP_CORES, &raw mut list);
            sys::strings(&list, 1).pop().unwrap_or_default()
        }
    }

    /// A short variable of the step.
    pub(crate) fn variable(self, name: &str) -> Option<String> {
        let (name, mut buffer) = (CString::new(name).ok()?, [0; 256]);
        // SAFETY: Slurm writes no more than the size that it is given.
        let status = unsafe {
            spank_getenv(
                self.0,
                name.as_ptr(),
                buffer.as_mut_ptr(),
                buffer.len() as c_int,
            )
        };
        let value = CStr::from_bytes_until_nul(&buffer)
            .ok()
            .filter(|_| status == 0)?;
        Some(value.to_string_lossy().into())
    }

    /// Sets a variable of the step or task, or removes it. Says whether that was done.
    pub(crate) fn set_variable(self, name: &OsStr, value: Option<&OsStr>) -> bool {
        let text = |text: &OsStr| CString::new(text.as_bytes());
        let (Ok(name), Ok(value)) = (text(name), value.map(text).transpose()) else {
            return false;
        };
        // SAFETY: Slurm copies the strings.
        unsafe {
            match value {
                Some(value) => spank_setenv(self.0, name.as_ptr(), value.as_ptr(), 1) == 0,
                None => spank_unsetenv(self.0, name.as_ptr()) == 0,
            }
        }
    }
}
