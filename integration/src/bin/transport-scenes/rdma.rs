//! Scenes about what only the RDMA lanes have: registration, native access and counted costs.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use prun_integration::eventually;
use prun_transport::{Error, Lane, Pattern, Region, RegionKey, Result, Worker};

use crate::conformance::{barrier, bytes};
use crate::limits::{ALLOCATIONS, filter};

const MIB: usize = 1 << 20;

/// A mapping of 1 MiB.
struct Pages(*mut [u8]);

impl Pages {
    fn new(contents: &[u8]) -> Pages {
        Pages::map(std::ptr::null_mut(), 0, contents)
    }

    fn map(address: *mut libc::c_void, flags: i32, contents: &[u8]) -> Pages {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: nothing is mapped over, and the new mapping holds the contents.
        unsafe {
            let start = libc::mmap(address, MIB, access, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            let pages = std::ptr::slice_from_raw_parts_mut(start.cast(), MIB);
            (*pages).copy_from_slice(contents);
            Pages(pages)
        }
    }

    /// Puts other pages at the same address.
    fn remap(&mut self, contents: &[u8]) {
        // SAFETY: the mapping is ours, and nothing refers to it.
        assert_eq!(unsafe { libc::munmap(self.0.cast(), MIB) }, 0);
        *self = Pages::map(self.0.cast(), libc::MAP_FIXED_NOREPLACE, contents);
    }

    fn protect(&self, access: i32) {
        // SAFETY: the mapping is ours.
        assert_eq!(unsafe { libc::mprotect(self.0.cast(), MIB, access) }, 0);
    }

    fn holds(&self, contents: &[u8]) -> bool {
        // SAFETY: it is called while no operation is under way.
        unsafe { *self.0 == *contents }
    }

    /// Rank 0 sends its pages to those of rank 1.
    fn transfer(&self, worker: &Worker) -> Result<()> {
        // SAFETY: the pages outlive the wait.
        let operation = unsafe {
            match worker.rank() {
                0 => worker.start_send(1, 0, self.0),
                _ => worker.start_recv(Pattern::new(0, 0), self.0),
            }
        };
        worker.wait(operation?).map(drop)
    }

    /// Transfers and checks new contents of the first `len` bytes. Returns whether this rank had to
    /// register them.
    fn registers(&self, worker: &Worker, len: usize) -> Result<bool> {
        static SEED: AtomicUsize = AtomicUsize::new(0);
        let seed = SEED.fetch_add(2, Relaxed);
        let part = Pages(std::ptr::slice_from_raw_parts_mut(self.0.cast(), len));
        // SAFETY: the part lies within the mapping, and no operation is under way.
        unsafe { (*part.0).copy_from_slice(&bytes(seed + worker.rank(), len)) };
        let before = worker.stats().registrations;
        part.transfer(worker)?;
        assert!(part.holds(&bytes(seed, len)));
        Ok(worker.stats().registrations > before)
    }
}

fn other_key(worker: &Worker, region: &Region<'_>) -> Result<[u8; RegionKey::LEN]> {
    Ok(worker.allgather(&region.key().to_bytes())?.as_chunks().0[1 - worker.rank()])
}

fn is_refused<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Refused { .. }))
}

/// For two ranks that are joined by RC, and have `PRUN_RCACHE_MAX_SIZE=2M`.
pub(crate) fn run_all(worker: Worker) -> Result<()> {
    assert_eq!(worker.lane(1 - worker.rank()), Lane::Rc);

    for scene in [
        no_cpu_copies,
        reuse,
        reuse_of_parts,
        eviction,
        remapping,
        keys,
        an_owner_need_not_attend,
    ] {
        scene(&worker)?;
        barrier(&worker);
    }
    forking(worker)
}

fn no_cpu_copies(worker: &Worker) -> Result<()> {
    let pages = Pages::new(&bytes(worker.rank(), MIB));
    pages.protect(libc::PROT_READ | (worker.rank() as i32 * libc::PROT_WRITE));
    let before = worker.stats();
    pages.transfer(worker)?;
    let after = worker.stats();
    assert!(pages.holds(&bytes(0, MIB)) && after.registrations > before.registrations);
    println!("1 MiB: {} bytes copied", after.copied - before.copied);
    assert!(after.copied - before.copied < 256);

    // A region stays registered, and so can be taken away from the CPU, on pain of a crash.
    let pages = Pages::new(&bytes(worker.rank() + 2, MIB));
    // SAFETY: the pages outlive the region.
    let region = unsafe { worker.register_raw(pages.0) }?;
    let before = worker.stats().registrations;
    pages.protect(libc::PROT_NONE);
    pages.transfer(worker)?;
    pages.protect(libc::PROT_READ);
    assert!(pages.holds(&bytes(2, MIB)) && worker.stats().registrations == before);
    drop(region);
    Ok(())
}

/// A buffer is registered once for as long as its pages stay, and again when any are replaced.
fn reuse(worker: &Worker) -> Result<()> {
    let zeros = vec![0; MIB];
    let (bystander, mut pages) = (Pages::new(&zeros), Pages::new(&zeros));
    assert!(bystander.registers(worker, MIB)? && pages.registers(worker, MIB)?);
    for change in ["madvise", "mmap", "munmap", "mremap"] {
        assert!(!pages.registers(worker, MIB)?, "before {change}");
        let start = pages.0.cast::<libc::c_void>();
        match change {
            "madvise" => {
                // SAFETY: the mapping is ours, and nothing refers to it.
                let advised = unsafe { libc::madvise(start, MIB / 2, libc::MADV_DONTNEED) };
                assert_eq!(advised, 0);
            }
            "mmap" => pages = Pages::map(start, libc::MAP_FIXED, &zeros),
            "munmap" => pages.remap(&zeros),
            _ => {
                let (flags, to) = (
                    libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
                    Pages::new(&zeros),
                );
                let to = to.0.cast::<libc::c_void>();
                // SAFETY: both mappings are ours, and nothing refers to them.
                assert_eq!(unsafe { libc::mremap(start, MIB, MIB, flags, to) }, to);
                pages = Pages::map(start, libc::MAP_FIXED_NOREPLACE, &zeros);
            }
        }
        assert!(pages.registers(worker, MIB)?, "after {change}");
        assert!(!bystander.registers(worker, MIB)?, "beside {change}");
    }
    Ok(())
}

/// A registration serves the bytes that it covers, and no more.
fn reuse_of_parts(worker: &Worker) -> Result<()> {
    let pages = Pages::new(&vec![0; MIB]);
    for (len, is_new) in [(MIB / 2, true), (MIB / 2 - 1, false), (MIB / 2 + 1, true)] {
        assert_eq!(pages.registers(worker, len)?, is_new, "{len} bytes");
    }
    Ok(())
}

/// The cache has room for two of these buffers, and drops the one that was used least recently.
fn eviction(worker: &Worker) -> Result<()> {
    let buffers = [(); 3].map(|()| Pages::new(&vec![0; MIB]));
    let uses = [0, 1, 0, 2, 0, 1].map(|nth| buffers[nth].registers(worker, MIB).unwrap());
    assert_eq!(uses, [true, true, false, true, false, true]);
    Ok(())
}

fn remapping(worker: &Worker) -> Result<()> {
    let mut pages = Pages::new(&bytes(0, MIB));
    let mut stale = Vec::new();
    for round in 1..5 {
        pages.remap(&bytes(round * 2 + worker.rank(), MIB));
        // SAFETY: the region is dropped before the pages are unmapped.
        let region = (round % 2 == 1).then(|| unsafe { worker.register_raw(pages.0) });
        if let Some(region) = &region {
            let key = other_key(worker, region.as_ref().unwrap())?;
            let mut word = [0; 8];
            for old in &stale {
                assert!(is_refused(worker.remote(old)?.get(0, &mut word)));
            }
            stale.push(RegionKey::from_bytes(&key));
            worker
                .remote(&RegionKey::from_bytes(&key))?
                .get(0, &mut word)?;
            assert_eq!(word[..], bytes(round * 2 + 1 - worker.rank(), 8));
            barrier(worker);
        }
        pages.transfer(worker)?;
        assert!(pages.holds(&bytes(round * 2, MIB)), "round {round}");
    }
    Ok(())
}

/// A key opens its own bytes, and not their neighbours in the page.
fn keys(worker: &Worker) -> Result<()> {
    let pages = Pages::new(&vec![0; MIB]);
    let part =
        |start| std::ptr::slice_from_raw_parts_mut(pages.0.cast::<u8>().wrapping_add(start), 64);
    // SAFETY: the pages outlive the regions.
    let [first, second] =
        [64, 256].map(|start| unsafe { worker.register_raw(part(start)) }.unwrap());
    let [key, other] = [other_key(worker, &first)?, other_key(worker, &second)?];
    let open = |key| worker.remote(&RegionKey::from_bytes(&key));
    // The fourth word of a key is the region's address for adapters.
    let shifted = |by: i64| {
        let mut key = key;
        let word = &mut key.as_chunks_mut::<8>().0[3];
        *word = (i64::from_le_bytes(*word) + by).to_le_bytes();
        open(key)
    };
    assert!(is_refused(shifted(-1)?.get(0, &mut [0])));
    assert!(is_refused(shifted(64)?.fetch_add(0, 1u64)));
    // Accesses that are behind a refused one take effect all the same, and once.
    let (astray, sound) = (shifted(192)?, open(other)?);
    sound.add(8, 1u64)?;
    astray.put(0, &[9; 8])?;
    sound.put(0, &[1; 8])?;
    sound.add(8, 1u64)?;
    assert!(is_refused(worker.flush()));
    worker.flush()?;
    barrier(worker);
    let mut wanted = vec![0; MIB];
    wanted[256..264].fill(1);
    wanted[264..272].copy_from_slice(&2u64.to_ne_bytes());
    assert!(pages.holds(&wanted));
    Ok(())
}

/// Rank 1 makes no call from before the first connection until rank 0 has done.
fn an_owner_need_not_attend(elder: &Worker) -> Result<()> {
    let worker = elder.sibling()?;
    let region = worker.allocate(MIB)?;
    let remote = worker.remote(&RegionKey::from_bytes(&other_key(elder, &region)?))?;
    if worker.rank() == 1 {
        eventually("the flag", || region.load(0) == Ok(7u64));
    } else {
        let mut back = vec![0; 300_000];
        for len in [8, 20_000, back.len()] {
            remote.put(64, &bytes(len, len))?;
            remote.get(64, &mut back[..len])?;
            assert!(back[..len] == bytes(len, len));
        }
        assert_eq!(remote.fetch_add(8, 5u64)?, 0);
        assert_eq!(remote.compare_swap(8, 5u64, 6)?, 5);
        assert_eq!(remote.swap(8, 1u64)?, 6);
        worker.fence()?;
        remote.add(0, 7u64)?;
        worker.flush()?;
    }
    barrier(elder);
    Ok(())
}

/// Both ranks fork with memory registered, and then write to it, as their children do.
fn forking(worker: Worker) -> Result<()> {
    let (region, other) = (worker.register(vec![0; MIB])?, 1 - worker.rank());
    let remote = worker.remote(&RegionKey::from_bytes(&other_key(&worker, &region)?))?;
    let send = worker.isend(other, 1, bytes(worker.rank(), MIB))?;
    // SAFETY: the child needs no lock that another thread could hold.
    let child = unsafe { libc::fork() };
    if child == 0 {
        region.write(0, &vec![0xff; MIB])?;
        std::mem::forget(send);
        drop((remote, region));
        drop(worker);
        // SAFETY: this takes no pointer.
        unsafe { libc::_exit(0) };
    }
    region.write(0, &vec![1; MIB])?;
    let mut status = 1;
    // SAFETY: the status is ours.
    let ended = unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((ended, status), (child, 0));
    barrier(&worker);
    let mut buffer = vec![0; MIB];
    remote.get(0, &mut buffer)?;
    assert!(buffer == vec![1; MIB]);
    remote.put(0, &bytes(5, MIB))?;
    worker.flush()?;
    worker.recv(other, 1, &mut buffer)?;
    assert!(buffer == bytes(other, MIB));
    send.wait().0?;
    barrier(&worker);
    assert!(region.into_vec() == bytes(5, MIB));
    Ok(())
}

/// All ranks add to two words of rank 0, and say whether their adapter did it.
pub(crate) fn contention(worker: &Worker) -> Result<()> {
    const ROUNDS: u64 = 200;
    let region = worker.allocate(16)?;
    let keys = worker.allgather(&region.key().to_bytes())?;
    let home = worker.remote(&RegionKey::from_bytes(&keys.as_chunks().0[0]))?;
    let before = worker.stats();
    (0..ROUNDS).try_for_each(|_| home.fetch_add(0, 1u64).map(drop))?;
    let after = worker.stats();
    let by = match (
        after.posts - before.posts >= ROUNDS,
        after.copied - before.copied >= ROUNDS * 48,
    ) {
        (_, true) => "frames",
        (true, _) => "the adapter",
        _ => "the CPU",
    };
    // Or the owner would count the frames that it serves for a faster rank.
    barrier(worker);
    (0..ROUNDS).try_for_each(|_| home.add(8, 1u32))?;
    worker.flush()?;
    barrier(worker);
    if worker.rank() == 0 {
        let total = ROUNDS * worker.size() as u64;
        assert_eq!(
            (region.load(0), region.load(8)),
            (Ok(total), Ok(total as u32))
        );
    }
    println!("rank {} by {by}", worker.rank());
    Ok(())
}

/// For three ranks with room for one connection each. Ranks 0 and 1 are busy first and get theirs, so
/// rank 2 is declined. Prints whether a large message was then copied.
pub(crate) fn busy_peers(worker: &Worker) -> Result<()> {
    let rank = worker.rank();
    barrier(worker);
    assert_eq!(
        (worker.lane((rank + 1) % 3), worker.stats().connections),
        (Lane::Ud, 0)
    );
    for peer in [1, 2] {
        let other = if rank == 0 { peer } else { 0 };
        if rank == 0 || rank == peer {
            // The messages must keep their order while they change from datagrams to the connection.
            // A pause starts the count anew, so the first pair goes on until it has connected.
            for round in 0.. {
                let sends = (0..100).map(|nth| worker.isend(other, 0, bytes(round + nth, nth * 9)));
                let sends: Vec<_> = sends.collect::<Result<_>>()?;
                for nth in 0..100 {
                    let mut buffer = vec![0; nth * 9];
                    worker.recv(other, 0, &mut buffer)?;
                    assert!(buffer == bytes(round + nth, nth * 9), "message {nth}");
                }
                sends
                    .into_iter()
                    .try_for_each(|send| send.wait().0.map(drop))?;
                let (ours, mut theirs) = ([worker.stats().connections as u8], [0]);
                worker.send(other, 1, &ours)?;
                worker.recv(other, 1, &mut theirs)?;
                if round >= 2 && (peer == 2 || [ours, theirs] == [[1]; 2]) {
                    break;
                }
            }
            let mut copied = 0;
            // The connection may have been made only just now, so the second message counts.
            for _ in 0..2 {
                let (before, mut buffer) = (worker.stats().copied, bytes(rank, MIB));
                match rank {
                    0 => worker.send(other, 2, &buffer)?,
                    _ => _ = worker.recv(other, 2, &mut buffer)?,
                }
                assert!(buffer == bytes(0, MIB));
                copied = worker.stats().copied - before;
            }
            if rank > 0 {
                let how = if copied < MIB as u64 / 2 {
                    "read"
                } else {
                    "copied"
                };
                println!(
                    "rank {rank}: {how}, {} connections",
                    worker.stats().connections
                );
            }
        }
        barrier(worker);
    }
    Ok(())
}

/// A large message, a pause until the input ends, and two more.
pub(crate) fn rails(worker: &Worker) -> Result<()> {
    let mut pages = Pages::new(&vec![0; MIB]);
    for round in 0..3 {
        pages.remap(&bytes(round * 2 + worker.rank(), MIB));
        pages.transfer(worker)?;
        assert!(pages.holds(&bytes(round * 2, MIB)));
        if round == 0 {
            println!("paused");
            let _ = std::io::stdin().read_line(&mut String::new());
        }
    }
    Ok(())
}

/// Rank 1 stays out of the library until its input ends, while rank 0 waits for it.
pub(crate) fn absence(worker: &Worker) -> Result<()> {
    barrier(worker);
    if worker.rank() == 1 {
        println!("away");
        let _ = std::io::stdin().read_line(&mut String::new());
        return worker.send(0, 0, &[]);
    }
    let (receive, mut waiter) = (worker.irecv(Pattern::new(1, 0), vec![])?, worker.waiter());
    while waiter.elapsed() < Duration::from_secs(3) {
        waiter.pause(&[1])?;
    }
    println!("still there");
    receive.wait().0.map(drop)
}

/// Counts what sends of 8 bytes cost, in a thread that dies of nearly any system call.
pub(crate) fn posts() -> Result<()> {
    const SENDS: u64 = 300;
    let builder = Worker::builder().set("PRUN_WAIT", "spin");
    let workers = builder.set("PRUN_SLEEP_AFTER", "inf").local_job(2)?;
    let (sender, receiver) = (&workers[0], &workers[1]);
    // Returns how often the sends allocated.
    let exchange = |count| -> Result<usize> {
        let mut allocations = 0;
        for _ in 0..count {
            let before = ALLOCATIONS.load(Relaxed);
            sender.send(1, 0, &[7; 8])?;
            allocations += ALLOCATIONS.load(Relaxed) - before;
            receiver.recv(0, 0, &mut [0; 8])?;
            sender.progress();
        }
        Ok(allocations)
    };
    exchange(100)?;
    // Soft-RoCE's doorbell is a `write`, so the kernel counts posts too.
    let accounts = File::open("/proc/thread-self/io").unwrap();
    let writes = || -> u64 {
        let mut text = [0; 256];
        let len = accounts.read_at(&mut text, 0).unwrap();
        let mut words = str::from_utf8(&text[..len]).unwrap().split_whitespace();
        words.find(|&word| word == "syscw:");
        words.next().unwrap().parse().unwrap()
    };
    let mut allowed = vec![
        libc::SYS_write,
        libc::SYS_pread64,
        libc::SYS_clock_gettime,
        libc::SYS_exit_group,
    ];
    // On UD the worker shares a lock with the lane's thread.
    allowed.extend((sender.lane(1) == Lane::Ud).then_some(libc::SYS_futex));
    filter(
        &allowed,
        libc::SECCOMP_RET_ALLOW,
        libc::SECCOMP_RET_KILL_PROCESS,
    );
    let (before, earlier, written) = (sender.stats(), receiver.stats(), writes());
    let allocations = exchange(SENDS)?;
    let (after, later, written) = (sender.stats(), receiver.stats(), writes() - written);
    let (posts, copied) = (after.posts - before.posts, after.copied - before.copied);
    assert!((SENDS..=posts + later.posts - earlier.posts).contains(&written));
    // On UD a late acknowledgement has the queue of packets grow, or one be set apart and repeated.
    let resent = after.resent - before.resent;
    let excused = if sender.lane(1) == Lane::Ud {
        4 + 64 * resent
    } else {
        0
    };
    assert!(allocations as u64 <= excused, "{allocations} allocations");
    println!(
        "{SENDS} sends, {} posts, {copied} bytes copied",
        posts - resent
    );
    // SAFETY: this takes no pointer.
    unsafe { libc::_exit(0) }
}

/// Prints by how many bytes a worker's heap grows for each further peer that it has talked with.
pub(crate) fn peer_cost() -> Result<()> {
    // SAFETY: this takes no pointer. An arena for each thread would blur the count.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    // This counts the provider's allocations, and the allocator's own overhead.
    let heap = || {
        // SAFETY: this takes no pointer.
        let usage = unsafe { libc::mallinfo() };
        (usage.uordblks + usage.hblkhd) as usize
    };
    let mut jobs = Vec::new();
    let mut cost = |size: usize| -> Result<usize> {
        let before = heap();
        let workers = Worker::local_job(size)?;
        let data = bytes(0, 5000);
        for step in 1..size {
            for (rank, worker) in workers.iter().enumerate() {
                let to = (rank + step) % size;
                worker.send(to, 0, &data)?;
                workers[to].recv(rank, 0, &mut [0; 5000])?;
            }
        }
        // What only a conversation needs is given back after two ticks of 0.1 s.
        for _ in 0..3 {
            let began = Instant::now();
            eventually("a tick", || began.elapsed() > Duration::from_millis(120));
            workers.iter().for_each(|worker| while worker.progress() {});
        }
        jobs.push(workers);
        Ok((heap() - before) / size)
    };
    // The first loads the library. From 9 ranks on, the buffers that all peers share grow no more.
    let [_, few, many] = [cost(2)?, cost(10)?, cost(20)?];
    println!("{}", (many - few) / 10);
    std::process::exit(0)
}
