//! Starts a helper as a copy of this process, which saves loading the program again.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{ForkResult, Pid};

use super::processes::Stat;
use super::spawn::{Mask, arrange_descriptors};

/// Proof that this process had one thread a moment ago, and so still has.
pub(crate) struct Forkable {
    /// Where the command line lies in memory.
    arguments: std::ops::Range<u64>,
}

impl Forkable {
    /// Gives `None` if there are other threads, or the kernel cannot close the copy's descriptors.
    pub(crate) fn check() -> Option<Self> {
        let stat = Stat::of("self")?;
        let field = |number| stat.field::<u64>(number);
        // SAFETY: no descriptor has this number, so none is closed.
        let can_close = unsafe { libc::syscall(libc::SYS_close_range, u32::MAX, u32::MAX, 0) } == 0;
        (field(20)? == 1 && can_close).then_some(Self {
            arguments: field(48)?..field(49)?,
        })
    }

    /// Runs `body` in a copy that has only `fds`, as descriptors 0, 1, 2 and so on, all signals
    /// blocked, and `title` for a command line. `body` must use nothing that owns a descriptor.
    pub(crate) fn run(
        self,
        fds: &[BorrowedFd<'_>],
        title: &str,
        body: fn() -> i32,
    ) -> io::Result<Pid> {
        let (mut sent_off, sending) = io::pipe()?;
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: there is no other thread, so the copy holds no lock and may do anything.
        let child = match unsafe { nix::unistd::fork() } {
            Ok(ForkResult::Parent { child }) => {
                send_to_another_cpu(child);
                Ok(child)
            }
            Err(errno) => Err(errno.into()),
            Ok(ForkResult::Child) => {
                // Until the parent has moved it, the copy lacks a CPU, and so would all that it
                // starts.
                drop(sending);
                let _ = sent_off.read(&mut [0]);

                // SAFETY: the copy never returns or unwinds to the owners of the closed descriptors.
                let arranged = unsafe { arrange_descriptors(fds) };
                // Killing the command by a pattern must not kill those who clean up after it.
                let _ = self.retitle(title);
                let status = arranged
                    .then(|| std::panic::catch_unwind(body).ok())
                    .flatten();
                // SAFETY: `_exit` runs none of the original's exit handlers.
                unsafe { libc::_exit(status.unwrap_or(125)) }
            }
        };
        mask.thread_set_mask()?;
        child
    }

    fn retitle(&self, title: &str) -> io::Result<()> {
        let room = self.arguments.end.saturating_sub(self.arguments.start) as usize;
        let mut bytes: Vec<_> = title.bytes().take(room.saturating_sub(1)).collect();
        bytes.resize(room, 0);
        File::options()
            .write(true)
            .open("/proc/self/mem")?
            .write_all_at(&bytes, self.arguments.start)
    }
}

/// A kernel that packs work onto few CPUs leaves a new child waiting behind its parent for
/// milliseconds, though both have work to do. The child keeps all its CPUs.
fn send_to_another_cpu(child: Pid) {
    if let (Ok(all), Ok(here)) = (Mask::of(child), nix::sched::sched_getcpu()) {
        let others: Mask = all.iter().filter(|&cpu| cpu as usize != here).collect();
        if others.apply(child).is_ok() {
            let _ = all.apply(child);
        }
    }
}
