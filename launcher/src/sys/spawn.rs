//! Starts a process as fast as `posix_spawn` does, and binds it before its first instruction.
//!
//! The child borrows this process's memory until it calls exec, while the calling thread is
//! suspended. It may therefore only make system calls: no allocation, no lock, no panic.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_ulong, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;

/// Standard input, output and error, and two more.
pub(crate) const MAX_FDS: usize = 5;
const STACK: usize = 64 << 10;
const WORD_BITS: usize = c_ulong::BITS as usize;
/// The kernel's largest `NR_CPUS`.
const MAX_CPUS: usize = 8192;

/// A set of CPUs or NUMA nodes as the kernel takes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mask(Vec<c_ulong>);

impl Mask {
    /// Room for the kernel to write any set of CPUs.
    pub(crate) fn room() -> Self {
        Self(vec![0; MAX_CPUS / WORD_BITS])
    }

    /// The CPUs of a thread; 0 is the calling one.
    pub(crate) fn of(thread: Pid) -> nix::Result<Self> {
        let mut mask = Self::room();
        mask.read(thread).map(|()| mask)
    }

    /// Makes only a system call, and so may run in a child that has not called exec.
    fn read(&mut self, thread: Pid) -> nix::Result<()> {
        let (thread, bytes, words) = (thread.as_raw(), self.bytes(), self.0.as_mut_ptr());
        // SAFETY: the pointer and the length describe the mask.
        let status = unsafe { libc::syscall(libc::SYS_sched_getaffinity, thread, bytes, words) };
        Errno::result(status).map(drop)
    }

    /// Confines a thread to these CPUs. Like [`read`](Self::read), it makes only a system call.
    pub(crate) fn apply(&self, thread: Pid) -> nix::Result<()> {
        let (thread, bytes, words) = (thread.as_raw(), self.bytes(), self.0.as_ptr());
        // SAFETY: the pointer and the length describe the mask.
        let status = unsafe { libc::syscall(libc::SYS_sched_setaffinity, thread, bytes, words) };
        Errno::result(status).map(drop)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let words = self.0.iter().enumerate().filter(|&(_, &word)| word != 0);
        words.flat_map(|(at, word)| {
            let bits = (0..WORD_BITS).filter(move |bit| word >> bit & 1 == 1);
            bits.map(move |bit| (at * WORD_BITS + bit) as u32)
        })
    }

    fn bytes(&self) -> usize {
        size_of_val(self.0.as_slice())
    }
}

impl FromIterator<u32> for Mask {
    fn from_iter<I: IntoIterator<Item = u32>>(bits: I) -> Self {
        let mut words = Vec::new();
        let bits = bits.into_iter().map(|bit| bit as usize);
        for bit in bits.filter(|&bit| bit < MAX_CPUS) {
            words.resize(words.len().max(bit / WORD_BITS + 1), 0);
            words[bit / WORD_BITS] |= 1 << (bit % WORD_BITS);
        }
        Self(words)
    }
}

/// How a child stands to its parent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// It has its own session, and all signals are blocked until it has set up its handling.
    Keeper,
    /// It has its own process group, and is killed when the calling thread ends.
    Dependent,
}

/// A process to start.
pub(crate) struct Spawn<'a> {
    pub(crate) path: &'a CStr,
    pub(crate) argv: &'a [CString],
    pub(crate) environment: &'a [&'a CStr],
    /// They become descriptors 0, 1, 2 and so on; all others are closed.
    pub(crate) fds: &'a [BorrowedFd<'a>],
    pub(crate) role: Role,
    pub(crate) setup: Setup<'a>,
}

/// The further settings that a rank's process needs.
#[derive(Default)]
pub(crate) struct Setup<'a> {
    pub(crate) directory: Option<&'a CStr>,
    pub(crate) cpus: Option<&'a Mask>,
    /// A mode of `set_mempolicy` and its nodes.
    pub(crate) memory: Option<(c_int, &'a Mask)>,
    pub(crate) limits: &'a [(Resource, libc::rlimit)],
    /// Receives the CPUs that the kernel allows the child.
    pub(crate) applied: Option<&'a mut Mask>,
    /// Gives it a session of its own, controlled by the terminal that is its standard input.
    pub(crate) takes_terminal: bool,
    /// Leaves it stopped before its program's first instruction, for any debugger to attach.
    pub(crate) held: bool,
    /// Leaves it stopped likewise for this process to trace, unless the system forbids tracing.
    pub(crate) watched: bool,
}

/// The step at which a child failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Create,
    Directory,
    Cpus,
    Memory,
    Hold,
    Exec,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SpawnError {
    pub(crate) stage: Stage,
    pub(crate) errno: Errno,
}

impl From<SpawnError> for io::Error {
    fn from(error: SpawnError) -> Self {
        error.errno.into()
    }
}

struct Shared<'a> {
    spawn: Spawn<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    parent: libc::pid_t,
    failure: Option<SpawnError>,
}

impl Spawn<'_> {
    /// Returns once the program is running, or has failed to.
    pub(crate) fn run(self) -> Result<Pid, SpawnError> {
        let create = |errno| SpawnError {
            stage: Stage::Create,
            errno,
        };
        assert!(self.fds.len() <= MAX_FDS);
        let argv = self.argv.iter().map(|arg| arg.as_ptr());
        let envp = self.environment.iter().map(|entry| entry.as_ptr());
        let mut shared = Shared {
            argv: argv.chain([ptr::null()]).collect(),
            envp: envp.chain([ptr::null()]).collect(),
            spawn: self,
            parent: nix::unistd::getpid().as_raw(),
            failure: None,
        };
        // u128 gives the 16-byte alignment that a stack needs.
        let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>());
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        // A handler must not run in the child while it shares our memory.
        let mask = SigSet::all()
            .thread_swap_mask(SigmaskHow::SIG_SETMASK)
            .map_err(create)?;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: CLONE_VFORK suspends this thread until the child has left our memory, so `stack`
        // and `shared` outlive its use of them and nothing else touches them meanwhile.
        let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut shared).cast()) };
        let pid = Errno::result(pid).map(Pid::from_raw);
        mask.thread_set_mask().map_err(create)?;
        let pid = pid.map_err(create)?;
        match shared.failure {
            None if shared.spawn.setup.held || shared.spawn.setup.watched => {
                leave_stopped(pid);
                Ok(pid)
            }
            None => Ok(pid),
            Some(failure) => {
                let _ = nix::sys::wait::waitpid(pid, None);
                Err(failure)
            }
        }
    }
}

/// Turns the trap that ends a traced child's exec into an ordinary stop.
fn leave_stopped(child: Pid) {
    use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
    let stop = libc::SIGSTOP as usize;
    // SAFETY: detaching touches no memory; the last argument is a signal's number.
    let detach = || unsafe { libc::ptrace(libc::PTRACE_DETACH, child.as_raw(), 0usize, stop) };
    // The thread that reaps may take the report of the trap, so there is nothing to wait on. A child
    // that died instead is left to that thread.
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let is_gone = || {
        let status = waitid(Id::Pid(child), flags);
        matches!(
            status,
            Err(_) | Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..))
        )
    };
    while detach() < 0 && !is_gone() {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `run` passes its `Shared`, and sleeps until we are done with it.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    let stage = prepare_and_exec(shared);
    shared.failure = Some(SpawnError {
        stage,
        errno: Errno::last(),
    });
    // SAFETY: `_exit` runs none of the parent's exit handlers.
    unsafe { libc::_exit(127) }
}

/// Returns only on failure, with the cause in errno.
fn prepare_and_exec(shared: &mut Shared<'_>) -> Stage {
    let Spawn {
        path, fds, role, ..
    } = shared.spawn;
    let (setup, this_thread) = (&mut shared.spawn.setup, Pid::from_raw(0));
    // SAFETY: plain system calls, on pointers that `Shared` keeps alive with their true lengths.
    unsafe {
        if role == Role::Keeper {
            libc::setsid();
        } else {
            if setup.takes_terminal {
                libc::setsid();
                let terminal = fds.first().map_or(-1, AsRawFd::as_raw_fd);
                libc::ioctl(terminal, libc::TIOCSCTTY, 0);
            } else {
                libc::setpgid(0, 0);
            }
            // Under Yama, only a process's ancestors could take its stack.
            let tracer = if setup.held {
                libc::PR_SET_PTRACER_ANY
            } else {
                shared.parent as c_ulong
            };
            libc::prctl(libc::PR_SET_PTRACER, tracer);
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as c_ulong);
            if libc::getppid() != shared.parent {
                return Stage::Create;
            }
        }
        if !arrange_descriptors(fds) {
            return Stage::Create;
        }
        if let Some(directory) = setup.directory
            && libc::chdir(directory.as_ptr()) < 0
        {
            return Stage::Directory;
        }
        if setup.cpus.is_some_and(|it| it.apply(this_thread).is_err()) {
            return Stage::Cpus;
        }
        if let Some((mode, nodes)) = setup.memory {
            // The kernel reads one bit fewer than it is told.
            let bits = nodes.bytes() * 8 + 1;
            if libc::syscall(libc::SYS_set_mempolicy, mode, nodes.0.as_ptr(), bits) < 0 {
                return Stage::Memory;
            }
        }
        if let Some(applied) = &mut setup.applied {
            let _ = applied.read(this_thread);
        }
        for (resource, limit) in setup.limits {
            libc::setrlimit(*resource as _, limit);
        }
        if role == Role::Dependent {
            // libpmix may have set it to be ignored, which exec would keep.
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_SETMASK, SigSet::empty().as_ref(), ptr::null_mut());
        }
        if (setup.held || setup.watched)
            && libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) < 0
        {
            if setup.held {
                return Stage::Hold;
            }
            setup.watched = false;
        }
        libc::execve(path.as_ptr(), shared.argv.as_ptr(), shared.envp.as_ptr());
    }
    Stage::Exec
}

/// Makes `fds` descriptors 0, 1, 2 and so on, and closes all others. It only makes system calls.
///
/// # Safety
/// Nothing that owns a descriptor may be used or dropped afterwards.
pub(super) unsafe fn arrange_descriptors(fds: &[BorrowedFd<'_>]) -> bool {
    // SAFETY: these calls take numbers alone, and the caller answers for what they close.
    unsafe {
        // A source that sits where another must go is moved out of the way first.
        let count = fds.len() as c_int;
        let mut sources = [-1; MAX_FDS];
        for (source, fd) in sources.iter_mut().zip(fds.iter().map(AsRawFd::as_raw_fd)) {
            *source = if fd < count {
                libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, count)
            } else {
                fd
            };
        }
        for (target, source) in (0..count).zip(sources) {
            if libc::dup2(source, target) < 0 {
                return false;
            }
        }
        // Kernels before 5.9 lack this; there, only descriptors marked close-on-exec are closed.
        libc::syscall(libc::SYS_close_range, count, libc::c_uint::MAX, 0);
    }
    true
}

/// Text for the kernel, which cannot hold a NUL.
pub(crate) fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// An entry of an environment.
pub(crate) fn c_variable(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> io::Result<CString> {
    let entry = [name.as_ref().as_bytes(), b"=", value.as_ref().as_bytes()].concat();
    Ok(CString::new(entry)?)
}

/// An environment, less any entry that holds a NUL.
pub(crate) fn c_environment<N: AsRef<OsStr>, V: AsRef<OsStr>>(
    variables: impl IntoIterator<Item = (N, V)>,
) -> Vec<CString> {
    let entry = |(name, value)| c_variable(name, value).ok();
    variables.into_iter().filter_map(entry).collect()
}
