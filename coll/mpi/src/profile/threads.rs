//! How many of this rank's threads want a CPU, and which CPUs they may use.
//!
//! A thread of ours samples that, since the program's threads may be gone by `MPI_Finalize`. It
//! counts those that wait for a CPU too, so the answer does not depend on the machine's load.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::gettid;
use serde::{Deserialize, Serialize};

/// The bounds of the pause between samples, which is a twentieth of the time so far.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The most CPUs that Linux can be built for.
const MOST_CPUS: usize = 8192;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Threads {
    /// The number of threads that ran or were ready to, for at least a quarter of the time.
    pub(super) busy: usize,
    /// How many CPUs, that is hardware threads, they were allowed.
    pub(super) cpus: usize,
    /// The cores of those CPUs, each by the number of its first CPU.
    pub(super) cores: BTreeSet<u16>,
}

pub(super) struct Sampler {
    /// Dropping it ends the thread.
    running: Sender<()>,
    thread: JoinHandle<Threads>,
}

impl Sampler {
    pub(super) fn start() -> io::Result<Self> {
        let (running, stopped) = mpsc::channel();
        let mut cpus = BTreeSet::from_iter(allowed_cpus(gettid().as_raw()));
        let sample = move || {
            let (began, mut times) = (Instant::now(), BTreeMap::new());
            loop {
                let pause = (began.elapsed() / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                let threads = runnable_threads();
                *times.entry(threads.len()).or_default() += pause;
                cpus.extend(threads.into_iter().flat_map(allowed_cpus));
            }
            Threads {
                busy: upper_quartile(&times),
                cpus: cpus.len(),
                cores: cpus.into_iter().map(core_of).collect(),
            }
        };
        // The program's signals must go to its own threads, and a new one inherits this mask.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = (std::thread::Builder::new().name("prun-profile".into())).spawn(sample);
        mask.thread_set_mask()?;
        thread.map(|thread| Self { running, thread })
    }

    pub(super) fn stop(self) -> Threads {
        drop(self.running);
        self.thread.join().unwrap_or_default()
    }
}

/// The greatest count that was reached for a quarter of the time, given the time at each count.
fn upper_quartile(times: &BTreeMap<usize, Duration>) -> usize {
    let (whole, mut reached) = (times.values().sum::<Duration>(), Duration::ZERO);
    let found = times.iter().rev().find(|(_, time)| {
        reached += **time;
        reached >= whole / 4
    });
    found.map_or(0, |(&count, _)| count)
}

/// The ids of this process's other threads that run or wait for a CPU.
fn runnable_threads() -> Vec<libc::pid_t> {
    let own = gettid().as_raw();
    let runnable = |entry: fs::DirEntry| {
        let thread = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state follows the thread's name, which may hold any bytes.
        let state = stat.rsplit(|&byte| byte == b')').next()?;
        (thread != own && state.starts_with(b" R")).then_some(thread)
    };
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten();
    entries.flatten().filter_map(runnable).collect()
}

fn allowed_cpus(thread: libc::pid_t) -> impl Iterator<Item = u16> {
    let mut mask = [0u64; MOST_CPUS / 64];
    // SAFETY: the kernel writes at most that many bytes, and none for a thread that has ended.
    unsafe { libc::sched_getaffinity(thread, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    let words = (0..).step_by(64).zip(mask).filter(|&(_, word)| word != 0);
    words.flat_map(|(first, word): (u16, u64)| {
        (0..64).filter_map(move |bit| (word >> bit & 1 != 0).then_some(first + bit))
    })
}

fn core_of(cpu: u16) -> u16 {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    let first = siblings.split([',', '-', '\n']).next();
    first.and_then(|it| it.parse().ok()).unwrap_or(cpu)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_burst_of_threads_does_not_count() {
        let busy = |times: &[(usize, u64)]| {
            let times = times.iter().map(|&(n, s)| (n, Duration::from_secs(s)));
            upper_quartile(&times.collect())
        };
        assert_eq!(busy(&[(1, 90), (16, 10)]), 1);
        assert_eq!(busy(&[(1, 70), (4, 20), (16, 10)]), 4);
        assert_eq!(busy(&[]), 0);
    }
}
