//! What every lane must do. Each case runs on all ranks of a job of any size, and leaves no message
//! behind. The integration tests run the same file over TCP and on mixed jobs.

use std::io::{IoSlice, IoSliceMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use prun_transport::{Error, Pattern, Rank, Region, RegionKey, Remote, SymmetricHeap, Tag, Worker};

pub(crate) type Case = fn(&Worker);

macro_rules! cases {
    ($($case:ident)*) => { pub(crate) const CASES: &[(&str, Case)] = &[$((stringify!($case), $case)),*]; };
}

cases! {
    every_size_arrives_intact late_receives_get_the_same order_is_kept_across_protocols
    receives_match_in_posting_order masks_and_contexts any_source_hears_everyone probe_describes_without_taking
    truncation_keeps_the_beginning cancelled_operations_take_nothing lists_scatter_and_gather
    dropped_and_forgotten_requests a_flood_is_held_back deep_queues_match_in_reverse
    active_messages_run_in_order handlers_may_reply puts_and_gets atomics_lose_no_update
    fence_orders_data_before_flag bad_accesses_are_refused heap_is_symmetric siblings_are_apart
    the_descriptor_wakes all_connect_at_once bad_ranks_are_refused
}

/// Sizes on both sides of each boundary: the first line, the ring, a chunk, rendezvous, a stripe.
const SIZES: [usize; 16] = [
    0, 1, 8, 17, 32, 33, 1000, 2001, 4096, 4097, 16384, 16385, 70_000, 131_072, 262_145, 1_500_001,
];

pub(crate) fn run_all(worker: &Worker) {
    for (_, case) in CASES {
        case(worker);
        barrier(worker);
    }
}

pub(crate) fn barrier(worker: &Worker) {
    worker.allgather(&[0]).unwrap();
}

/// Bytes that depend on the seed, and whose period divides no chunk.
pub(crate) fn bytes(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251)
        .map(|i| (i * 7 + seed * 13 + seed / 19) as u8)
        .collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

fn ring(worker: &Worker) -> (Rank, Rank) {
    (
        (worker.rank() + worker.size() - 1) % worker.size(),
        (worker.rank() + 1) % worker.size(),
    )
}

fn every_size_arrives_intact(worker: &Worker) {
    for len in SIZES {
        let data = bytes(worker.rank() + len, len);
        let mut buffers = vec![vec![0; len + 3]; worker.size()];
        let exchanged = worker.scope(|scope| {
            for (rank, buffer) in buffers.iter_mut().enumerate() {
                scope.recv(Pattern::new(rank, 1), buffer)?;
                scope.send(rank, 1, &data)?;
            }
            Ok(())
        });
        exchanged.unwrap();
        for (rank, buffer) in buffers.iter().enumerate() {
            assert!(
                buffer[..len] == bytes(rank + len, len) && buffer[len..] == [0; 3],
                "{len} bytes from {rank}"
            );
        }
    }
}

fn late_receives_get_the_same(worker: &Worker) {
    let (left, right) = ring(worker);
    let sends = SIZES.map(|len| worker.isend(right, len as u64, bytes(len, len)).unwrap());
    worker.probe(Pattern::new(left, SIZES[15] as u64)).unwrap();
    for len in SIZES.into_iter().rev() {
        let mut buffer = vec![0; len];
        let status = worker.recv(left, len as u64, &mut buffer).unwrap();
        assert_eq!(
            (status.source, status.tag.value, status.len),
            (left, len as u64, len)
        );
        assert!(buffer == bytes(len, len));
    }
    sends
        .into_iter()
        .for_each(|send| assert_eq!(send.wait().0.unwrap().source, right));
}

fn order_is_kept_across_protocols(worker: &Worker) {
    let (left, right) = ring(worker);
    let len = |i: usize| if i % 50 == 7 { 300_000 } else { i * 37 % 5000 };
    let sends: Vec<_> = (0..300)
        .map(|i| worker.isend(right, 2, bytes(i, len(i))).unwrap())
        .collect();
    let mut buffer = vec![0; 300_000];
    for i in 0..300 {
        let status = worker.recv(left, 2, &mut buffer).unwrap();
        assert!(buffer[..status.len] == bytes(i, len(i)), "message {i}");
    }
    sends
        .into_iter()
        .for_each(|send| assert_eq!(send.wait().0.err(), None));
}

fn receives_match_in_posting_order(worker: &Worker) {
    let (left, right) = ring(worker);
    let exact = Pattern::new(left, 3);
    let patterns = [
        Pattern::any_source(3),
        exact,
        exact.masked(0),
        exact,
        Pattern::any_source(0).masked(0),
    ];
    let receives = patterns.map(|pattern| worker.irecv(pattern, vec![9]).unwrap());
    barrier(worker);
    (0..5).for_each(|i| worker.send(right, 3, &[i]).unwrap());
    assert_eq!(receives.map(|receive| receive.wait().1[0]), [0, 1, 2, 3, 4]);
}

fn masks_and_contexts(worker: &Worker) {
    let (left, right) = ring(worker);
    let tags = [
        Tag::new(u32::MAX, 0x15),
        Tag::new(0, 0x25),
        Tag::new(0, u64::MAX),
        Tag::new(0, 0x16),
    ];
    let sends = tags.map(|tag| worker.isend(right, tag, vec![]).unwrap());
    let next = |pattern| worker.recv_matching(pattern, &mut []).unwrap().tag;
    assert_eq!(next(Pattern::new(left, 0x10).masked(0xf0)), tags[3]);
    assert_eq!(next(Pattern::any_source(0).masked(0)), tags[1]);
    assert_eq!(next(Pattern::new(left, 1 << 63).masked(1 << 63)), tags[2]);
    assert_eq!(
        next(Pattern::new(left, Tag::new(u32::MAX, 0)).masked(0)),
        tags[0]
    );
    sends
        .into_iter()
        .for_each(|send| assert_eq!(send.wait().0.err(), None));
}

fn any_source_hears_everyone(worker: &Worker) {
    let sends: Vec<_> = (0..20)
        .map(|i| worker.isend(0, 4, vec![i]).unwrap())
        .collect();
    if worker.rank() == 0 {
        let mut next = vec![0; worker.size()];
        for _ in 0..20 * worker.size() {
            let mut byte = [0];
            let source = worker
                .recv_matching(Pattern::any_source(4), &mut byte)
                .unwrap()
                .source;
            assert_eq!(byte[0], next[source]);
            next[source] += 1;
        }
    }
    sends
        .into_iter()
        .for_each(|send| assert_eq!(send.wait().0.err(), None));
}

fn probe_describes_without_taking(worker: &Worker) {
    let (left, right) = ring(worker);
    for len in [5, 400_000] {
        let send = worker.isend(right, 5, bytes(1, len)).unwrap();
        let status = worker.probe(Pattern::any_source(5)).unwrap();
        assert_eq!((status.source, status.len), (left, len));
        assert_eq!(worker.try_probe(Pattern::new(left, 5)), Ok(Some(status)));
        assert_eq!(worker.try_probe(Pattern::new(left, 6)), Ok(None));
        assert_eq!(worker.recv(left, 5, &mut vec![0; len]), Ok(status));
        send.wait().0.unwrap();
    }
}

fn truncation_keeps_the_beginning(worker: &Worker) {
    let (left, right) = ring(worker);
    for (len, room) in [
        (9, 8),
        (9, 0),
        (50_000, 20_000),
        (400_000, 100),
        (400_000, 0),
    ] {
        for early in [false, true] {
            let send = worker.isend(right, 6, bytes(2, len)).unwrap();
            if early {
                worker.probe(Pattern::new(left, 6)).unwrap();
            }
            let mut buffer = vec![0; room + 1];
            let result = worker.recv(left, 6, &mut buffer[..room]);
            assert!(
                matches!(result, Err(Error::Truncated { status, capacity }) if status.len == len && capacity == room)
            );
            assert!(buffer[..room] == bytes(2, room) && buffer[room] == 0);
            send.wait().0.unwrap();
        }
    }
}

fn cancelled_operations_take_nothing(worker: &Worker) {
    let (left, right) = ring(worker);
    let receive = worker.irecv(Pattern::new(left, 7), vec![0; 4]).unwrap();
    receive.cancel();
    assert_eq!(receive.wait(), (Err(Error::Cancelled), vec![0; 4]));
    barrier(worker);
    // Larger than any credit, so that it is an offer whatever the threshold.
    let send = worker.isend(right, 7, vec![1; 5 << 20]).unwrap();
    worker.probe(Pattern::new(left, 7)).unwrap();
    barrier(worker);
    send.cancel();
    assert_eq!(send.wait().0, Err(Error::Cancelled));
    barrier(worker);
    let send = worker.isend(right, 7, vec![2]).unwrap();
    assert_eq!(worker.recv(left, 7, &mut [0; 4]).unwrap().len, 1);
    send.wait().0.unwrap();
    let failed = worker.scope(|scope| {
        scope
            .recv(Pattern::new(left, 7), &mut [])
            .and(worker.check(worker.size()))
    });
    assert!(matches!(failed, Err(Error::NoSuchRank { .. })));
}

fn lists_scatter_and_gather(worker: &Worker) {
    let (left, right) = ring(worker);
    for (len, gathered, scattered) in [(30, 7, 4), (9000, 11, 5000), (600_000, 100_003, 999)] {
        let (data, mut buffer) = (bytes(3, len), vec![0; len]);
        let from: Vec<_> = data
            .chunks(gathered)
            .flat_map(|part| [IoSlice::new(&[]), IoSlice::new(part)])
            .collect();
        let mut into: Vec<_> = buffer
            .chunks_mut(scattered)
            .rev()
            .map(IoSliceMut::new)
            .collect();
        let exchanged = worker.scope(|scope| {
            scope.send_vectored(right, 8, &from)?;
            worker.recv_vectored(Pattern::new(left, 8), &mut into)
        });
        assert_eq!(exchanged.unwrap().len, len);
        assert!(buffer.chunks(scattered).rev().collect::<Vec<_>>().concat() == data);
    }
}

fn dropped_and_forgotten_requests(worker: &Worker) {
    let (left, right) = ring(worker);
    drop(worker.irecv(Pattern::new(left, 9), vec![0; 100]).unwrap());
    std::mem::forget(worker.irecv(Pattern::new(left, 9), vec![0; 100]).unwrap());
    let kept = worker.irecv(Pattern::new(left, 9), vec![0; 100]).unwrap();
    barrier(worker);
    worker.send(right, 9, &[1; 100]).unwrap();
    worker.send(right, 9, &[2; 100]).unwrap();
    assert_eq!(kept.wait().1, [2; 100]);
}

fn a_flood_is_held_back(worker: &Worker) {
    let (left, right) = ring(worker);
    let data = bytes(4, 30_000);
    let flooded = worker.scope(|scope| {
        let sends: Vec<_> = (0..400)
            .map(|_| scope.send(right, 10, &data))
            .collect::<Result<_, _>>()?;
        scope.send(right, 11, &[])?;
        worker.recv(left, 11, &mut [])?;
        let accepted = sends.iter().filter(|send| send.is_done()).count();
        assert!(
            accepted * data.len() <= 4 << 20,
            "the receiver holds {accepted} messages"
        );
        barrier(worker);
        let mut buffer = vec![0; data.len()];
        (0..400).try_for_each(|_| {
            worker
                .recv(left, 10, &mut buffer)
                .map(|_| assert!(buffer == data))
        })
    });
    flooded.unwrap();
}

fn deep_queues_match_in_reverse(worker: &Worker) {
    let (left, right) = ring(worker);
    let receives: Vec<_> = (0..2000)
        .map(|tag| worker.irecv(Pattern::new(left, tag), vec![0; 8]).unwrap())
        .collect();
    (0..2000u64)
        .rev()
        .for_each(|tag| worker.send(right, tag, &tag.to_le_bytes()).unwrap());
    (0u64..)
        .zip(receives)
        .for_each(|(tag, receive)| assert_eq!(receive.wait().1, tag.to_le_bytes()));
}

fn wait_until(worker: &Worker, done: impl Fn() -> bool) {
    let mut waiter = worker.waiter();
    while !done() {
        waiter.pause(&[]).unwrap();
    }
}

fn active_messages_run_in_order(worker: &Worker) {
    let (left, right) = ring(worker);
    let seen = Arc::new(Mutex::new(Vec::new()));
    for id in [0, u16::MAX] {
        let seen = Arc::clone(&seen);
        let handled = worker.on_active(id, move |_, message| {
            assert!(message.source == left && message.data == bytes(5, message.data.len()));
            seen.lock().unwrap().push((message.id, message.data.len()));
        });
        handled.unwrap();
    }
    let expected: Vec<_> = [0, u16::MAX]
        .into_iter()
        .cycle()
        .zip(SIZES.into_iter().rev())
        .collect();
    expected
        .iter()
        .for_each(|&(id, len)| worker.send_active(right, id, &bytes(5, len)).unwrap());
    wait_until(worker, || seen.lock().unwrap().len() == SIZES.len());
    assert_eq!(*seen.lock().unwrap(), expected);
}

fn handlers_may_reply(worker: &Worker) {
    let replied = Arc::new(AtomicUsize::new(0));
    let total = Arc::clone(&replied);
    worker
        .on_active(1, |worker, message| {
            worker
                .send_active(message.source, 2, &message.data.repeat(100))
                .unwrap()
        })
        .unwrap();
    worker
        .on_active(2, move |_, message| {
            total.fetch_add(message.data.len(), Ordering::Relaxed);
        })
        .unwrap();
    for rank in 0..worker.size() {
        [1, 4000]
            .into_iter()
            .for_each(|len| worker.send_active(rank, 1, &vec![1; len]).unwrap());
    }
    wait_until(worker, || {
        replied.load(Ordering::Relaxed) == worker.size() * 400_100
    });
}

/// Runs `case` with an allocated and then a registered region on each rank.
fn with_regions(worker: &Worker, len: usize, case: impl Fn(&Region<'_>, &[Remote<'_>])) {
    for region in [
        worker.allocate(len).unwrap(),
        worker.register(vec![0; len]).unwrap(),
    ] {
        let keys = worker.allgather(&region.key().to_bytes()).unwrap();
        let remotes: Vec<_> = keys
            .as_chunks()
            .0
            .iter()
            .map(|key| worker.remote(&RegionKey::from_bytes(key)).unwrap())
            .collect();
        case(&region, &remotes);
        barrier(worker);
    }
}

fn puts_and_gets(worker: &Worker) {
    let (left, right) = ring(worker);
    with_regions(worker, 1_500_004, |region, remotes| {
        for len in SIZES {
            remotes[right]
                .put(3, &bytes(worker.rank() + len, len))
                .unwrap();
            worker.flush().unwrap();
            barrier(worker);
            let mut here = vec![0; len];
            region.read(3, &mut here).unwrap();
            assert!(here == bytes(left + len, len));
            let (result, there) = remotes[right].iget(3, vec![0; len]).unwrap().wait();
            assert!(result.is_ok() && there == bytes(worker.rank() + len, len));
            barrier(worker);
        }
    });
}

fn atomics_lose_no_update(worker: &Worker) {
    with_regions(worker, 64, |region, remotes| {
        let (home, total) = (&remotes[0], 50 * worker.size());
        let mut tickets = Vec::new();
        for _ in 0..50 {
            home.add(0, -3i32).unwrap();
            tickets.extend(home.fetch_add(8, 1u64).unwrap().to_le_bytes());
        }
        let mut seen = 0u32;
        while let old = home.compare_swap(16, seen, seen + 1).unwrap()
            && old != seen
        {
            seen = old;
        }
        let swapped = home.swap(24, worker.rank() as i64 + 1).unwrap();
        worker.flush().unwrap();
        let words = |part: &[u8]| {
            worker
                .allgather(part)
                .unwrap()
                .as_chunks()
                .0
                .iter()
                .map(|&word| u64::from_le_bytes(word))
                .collect::<Vec<_>>()
        };
        let (mut tickets, swapped) = (words(&tickets), words(&swapped.to_le_bytes()));
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..total as u64));
        if worker.rank() == 0 {
            assert_eq!(
                (region.load(0), region.load(4)),
                (Ok(-3 * total as i32), Ok(0u32))
            );
            assert_eq!(region.load(16), Ok(worker.size() as u32));
            assert_eq!(
                swapped.iter().sum::<u64>() + region.load::<u64>(24).unwrap(),
                (1..=worker.size() as u64).sum()
            );
        }
    });
}

fn fence_orders_data_before_flag(worker: &Worker) {
    let (left, right) = ring(worker);
    let heap = SymmetricHeap::with_size(worker, 8).unwrap();
    with_regions(worker, 300_000, |region, remotes| {
        let before: u64 = heap.local().load(0).unwrap();
        barrier(worker);
        remotes[right]
            .put(0, &bytes(worker.rank(), 300_000))
            .unwrap();
        worker.fence().unwrap();
        heap.on(right).unwrap().add(0, 1u64).unwrap();
        wait_until(worker, || heap.local().load(0) == Ok(before + 1));
        let mut data = vec![0; 300_000];
        region.read(0, &mut data).unwrap();
        assert!(data == bytes(left, 300_000));
    });
}

fn bad_accesses_are_refused(worker: &Worker) {
    let (_, right) = ring(worker);
    let refused = |result: Result<(), Error>| {
        assert!(
            matches!(result, Err(Error::Refused { rank, .. }) if rank == right),
            "{result:?}"
        )
    };
    for region in [
        worker.allocate(100).unwrap(),
        worker.register(vec![0; 100]).unwrap(),
    ] {
        let mut key = worker
            .allgather(&region.key().to_bytes())
            .unwrap()
            .as_chunks()
            .0[right];
        let remote = worker.remote(&RegionKey::from_bytes(&key)).unwrap();
        refused(remote.put(99, &[1, 1]));
        refused(remote.get(usize::MAX, &mut [0; 2]));
        refused(remote.add(96, 1u64));
        refused(remote.add(2, 1u32));
        // The owner does not take a key's word for the size.
        key[18] = 1;
        let stretched = worker.remote(&RegionKey::from_bytes(&key)).unwrap();
        refused(stretched.put(90, &[1; 9000]).and_then(|()| worker.flush()));
        refused(stretched.get(90, &mut [0; 11]));
        refused(stretched.swap(96, 1u64).map(drop));
        barrier(worker);
        assert_eq!(region.into_vec(), [0; 100]);
        barrier(worker);
        refused(remote.get(0, &mut [0]));
        refused(remote.add(0, 1u64).and_then(|()| worker.flush()));
    }
}

fn heap_is_symmetric(worker: &Worker) {
    let (left, right) = ring(worker);
    let heap = SymmetricHeap::with_size(worker, 1 << 16).unwrap();
    let blocks =
        [(1, 1), (100, 8), (8, 4096)].map(|(len, align)| heap.alloc(len, align).unwrap().offset());
    assert_eq!(blocks, [0, 64, 4096]);
    heap.free(64).unwrap();
    assert!(heap.free(64).is_err() && heap.alloc(1 << 16, 8).is_err() && heap.alloc(8, 3).is_err());
    assert_eq!(heap.alloc(4000, 8).unwrap().offset(), 64);
    assert_eq!(
        heap.on(right).unwrap().as_ptr().is_some(),
        worker.node_of(right) == worker.node_of(worker.rank())
    );
    heap.on(right)
        .unwrap()
        .put(4096, &worker.rank().to_ne_bytes())
        .unwrap();
    worker.flush().unwrap();
    barrier(worker);
    assert_eq!(heap.local().load(4096), Ok(left as u64));
    assert_eq!(
        SymmetricHeap::with_size(worker, 64 + worker.rank()).is_ok(),
        worker.size() == 1
    );
}

fn siblings_are_apart(worker: &Worker) {
    let exchange = |worker: &Worker, byte: u8| {
        let (left, right) = ring(worker);
        let receive = worker.irecv(Pattern::new(left, 12), vec![0]).unwrap();
        worker.send(right, 12, &[byte]).unwrap();
        assert_eq!(receive.wait().1, [byte]);
        barrier(worker);
    };
    let sibling = worker.sibling().unwrap();
    let thread = std::thread::spawn(move || exchange(&sibling, 1));
    exchange(worker, 2);
    thread.join().unwrap();
}

fn the_descriptor_wakes(worker: &Worker) {
    let (left, right) = ring(worker);
    let token = worker
        .irecv(Pattern::new(left, 13), vec![0; 300_000])
        .unwrap();
    let mut send =
        (worker.rank() == 0).then(|| worker.isend(right, 13, bytes(6, 300_000)).unwrap());
    while !token.is_done() || send.as_ref().is_none_or(|send| !send.is_done()) {
        if token.is_done() && send.is_none() {
            send = Some(worker.isend(right, 13, bytes(6, 300_000)).unwrap());
        } else if worker.arm().unwrap() {
            let mut descriptors = [nix::poll::PollFd::new(
                worker.descriptor().unwrap(),
                nix::poll::PollFlags::POLLIN,
            )];
            assert_eq!(nix::poll::poll(&mut descriptors, 30_000u16), Ok(1));
            worker.progress();
        }
    }
    assert!(token.wait().1 == bytes(6, 300_000));
}

fn all_connect_at_once(worker: &Worker) {
    let sibling = worker.sibling().unwrap();
    sibling.connect_all().unwrap();
    let ranks = sibling.allgather(&[sibling.rank() as u8]).unwrap();
    assert!(
        ranks
            .into_iter()
            .eq((0..worker.size()).map(|rank| rank as u8))
    );
}

fn bad_ranks_are_refused(worker: &Worker) {
    let error = Error::NoSuchRank {
        rank: worker.size(),
        size: worker.size(),
    };
    assert_eq!(worker.send(worker.size(), 0, &[]), Err(error.clone()));
    assert_eq!(worker.recv(worker.size(), 0, &mut []), Err(error.clone()));
    assert_eq!(worker.probe(Pattern::new(worker.size(), 0)), Err(error));
}
