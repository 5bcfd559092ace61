//! Ranks that die, leave or stall, and callers that panic.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use prun_transport::{Error, Pattern, RegionKey, Worker};

use crate::conformance::{barrier, bytes};
use crate::run;

/// A worker that is dropped during a panic says no goodbye.
fn die(worker: Worker) {
    let _ = catch_unwind(AssertUnwindSafe(move || {
        let _held = worker;
        resume_unwind(Box::new(()))
    }));
}

fn blames(result: Result<impl Sized, Error>, culprit: usize) -> bool {
    matches!(result, Err(Error::PeerLost { rank, .. }) if rank == culprit)
}

#[test]
fn any_source_hears_of_a_death_once_and_goes_on() {
    run(3, &[], |worker| {
        barrier(&worker);
        match worker.rank() {
            0 => {
                let next = || worker.recv_matching(Pattern::any_source(0), &mut []);
                assert!(blames(next(), 1));
                worker.send(2, 0, &[]).unwrap();
                assert_eq!(next().unwrap().source, 2);
                assert!(blames(next(), 2), "nobody is left");
            }
            1 => die(worker),
            _ => worker
                .recv(0, 0, &mut [])
                .and(worker.send(0, 0, &[]))
                .unwrap(),
        }
    });
}

#[test]
fn a_loop_over_mapped_regions_hears_of_each_owners_death() {
    run(3, &[], |worker| {
        let region = worker.allocate(8).unwrap();
        let keys = worker.allgather(&region.key().to_bytes()).unwrap();
        // Dropping it would tell the peers.
        std::mem::forget(region);
        if worker.rank() > 0 {
            worker.recv(0, 0, &mut []).unwrap();
            return die(worker);
        }
        let remotes = [1, 2].map(|rank| {
            let key = RegionKey::from_bytes(&keys.as_chunks().0[rank]);
            let remote = worker.remote(&key).unwrap();
            assert!(remote.as_ptr().is_some());
            worker.send(rank, 0, &[]).unwrap();
            remote
        });
        let mut blamed = [false; 2];
        while blamed != [true; 2] {
            for (blamed, remote) in blamed.iter_mut().zip(&remotes) {
                *blamed |= blames(remote.get(0, &mut [0; 8]), remote.owner());
            }
        }
    });
}

#[test]
fn a_sender_that_is_away_has_its_message_pulled() {
    let workers = Worker::local_job(2).unwrap();
    let send = workers[0].isend(1, 0, bytes(0, 1 << 20)).unwrap();
    let receive = workers[1]
        .irecv(Pattern::new(0, 0), vec![0; 1 << 20])
        .unwrap();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
    while !receive.test() {
        assert!(std::time::Instant::now() < deadline);
    }
    assert!(receive.wait().1 == bytes(0, 1 << 20) && send.wait().0.is_ok());
}

#[test]
fn stalled_receivers_block_nobody_else() {
    run(
        8,
        &[("UCX_RNDV_THRESH", "inf"), ("PRUN_UNEXPECTED_LIMIT", "4M")],
        |worker| {
            static GO: std::sync::Barrier = std::sync::Barrier::new(8);
            static STALLED: std::sync::Barrier = std::sync::Barrier::new(8);
            let data = bytes(1, 1 << 20);
            let expect = || {
                assert!(
                    worker
                        .irecv(Pattern::new(0, 0), vec![0; 1 << 20])
                        .unwrap()
                        .wait()
                        .1
                        == data
                )
            };
            worker.connect_all().unwrap();
            if worker.rank() == 0 {
                (1..8).for_each(|rank| worker.send(rank, 0, &data).unwrap());
                STALLED.wait();
                let sends: Vec<_> = (1..7)
                    .map(|rank| worker.isend(rank, 0, data.clone()).unwrap())
                    .collect();
                worker.send(7, 0, &data).unwrap();
                GO.wait();
                sends
                    .into_iter()
                    .for_each(|send| assert_eq!(send.wait().0.err(), None));
            } else {
                expect();
                STALLED.wait();
                if worker.rank() == 7 {
                    expect();
                }
                GO.wait();
                if worker.rank() < 7 {
                    expect();
                }
            }
        },
    );
}

#[test]
fn a_panicking_hook_frees_the_borrowed_buffer() {
    let worker = Worker::alone().unwrap();
    let mut buffer = [0; 4];
    worker.set_idle_hook(Some(Box::new(|| resume_unwind(Box::new(())))));
    assert!(catch_unwind(AssertUnwindSafe(|| worker.recv(0, 0, &mut buffer))).is_err());
    worker.send(0, 0, &[1; 4]).unwrap();
    assert_eq!(buffer, [0; 4]);
    assert_eq!(
        worker.recv(0, 0, &mut buffer).map(|status| status.len),
        Ok(4)
    );
}

/// More peers than are polled, so that some must knock.
#[test]
fn a_large_node_hears_every_rank() {
    run(20, &[], |worker| {
        for (name, case) in crate::conformance::CASES {
            if [
                "any_source_hears_everyone",
                "handlers_may_reply",
                "atomics_lose_no_update",
            ]
            .contains(name)
            {
                case(&worker);
                barrier(&worker);
            }
        }
    });
}

#[test]
fn a_rank_that_cannot_start_tells_the_others() {
    let mut excuse = Vec::new();
    let failed = Worker::builder()
        .set("UCX_TLS", "warp")
        .join_with(0, 1, |own, _| {
            excuse = own.to_vec();
            Ok(())
        });
    assert!(matches!(failed, Err(Error::Setting { .. })));
    let told = Worker::builder()
        .set("UCX_TLS", "sm")
        .join_with(0, 2, |own, all| {
            all.copy_from_slice(&[own, &excuse].concat());
            Ok(())
        });
    assert!(
        told.unwrap_err()
            .to_string()
            .contains("rank 1 could not start: PRUN_TLS=warp: there is no transport warp")
    );
}

#[test]
fn ranks_that_leave_with_replies_in_flight_do_not_wait_for_each_other() {
    run(2, &[], |worker| {
        let (other, (called, calls)) = (1 - worker.rank(), std::sync::mpsc::channel());
        let reply = move |worker: &Worker, _: prun_transport::ActiveMessage<'_>| {
            // No handler will ever take it.
            worker.send_active(other, 1, &vec![0; 1 << 20]).unwrap();
            called.send(()).unwrap();
        };
        worker.on_active(0, reply).unwrap();
        worker.send_active(worker.rank(), 0, &[]).unwrap();
        while calls.try_recv().is_err() {
            worker.progress();
        }
    });
}

/// Long enough for both ways of moving a large message to be tried, whichever wins.
#[test]
fn both_ends_copy_a_half() {
    run(2, &[("UCX_RNDV_THRESH", "32K")], |worker| {
        let mut buffer = vec![0; 100_001];
        for nth in 0..40 {
            let data = bytes(nth, buffer.len() + nth % 2);
            if worker.rank() == nth / 20 {
                worker.send(1 - worker.rank(), 0, &data).unwrap();
            } else {
                assert_eq!(
                    worker.recv(nth / 20, 0, &mut buffer).is_ok(),
                    data.len() == buffer.len()
                );
                assert!(data.starts_with(&buffer));
            }
        }
        assert!(worker.stats().single_copy > 0);
    });
}

#[test]
fn a_disconnected_peer_gets_no_freed_memory() {
    let mut workers = Worker::builder()
        .set("UCX_ZCOPY_THRESH", "1K")
        .local_job(2)
        .unwrap();
    let send = workers[0].isend(1, 0, bytes(0, 1 << 20)).unwrap();
    workers[0].disconnect(1, "was too slow").unwrap();
    let (result, _still_readable) = send.wait();
    assert!(result.unwrap_err().to_string().ends_with(" was too slow"));
    let (absent, (done, results)) = (workers.remove(1), std::sync::mpsc::channel());
    std::thread::spawn(move || done.send(absent.recv(0, 0, &mut vec![0; 1 << 20])));
    let error = results
        .recv_timeout(std::time::Duration::from_secs(30))
        .unwrap()
        .unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with(" has disconnected from this rank"),
        "{error}"
    );
}

#[test]
fn a_sleeper_is_woken_without_a_message() {
    use nix::poll::{PollFd, PollFlags, poll};

    let workers = Worker::local_job(2).unwrap();
    // The first sleep is short in any case. The second lasts 100 ms unless the rank is woken.
    assert!(workers[1].arm().unwrap() && workers[1].arm().unwrap());
    workers[0].wake(1);
    let descriptor = workers[1].descriptor().unwrap();
    assert_eq!(
        poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], 0u16),
        Ok(1)
    );
    assert!(!workers[1].progress());
}

/// Replies come in borrowed chunks, and every way to copy gets its trial. Ranks 0 and 1 stop when
/// rank 1 holds chunks of rank 0, which must still be able to talk to rank 2.
#[test]
fn long_conversations_arrive_intact() {
    run(3, &[], |worker| {
        for peer in [1, 2]
            .into_iter()
            .filter(|peer| [0, *peer].contains(&worker.rank()))
        {
            let other = peer - worker.rank();
            for len in [1025, 8192, 8193, 70_001, 500_000, 3000, 500_000] {
                let mut buffer = vec![0; len];
                for nth in 0..25 {
                    let data = bytes(nth, len - nth % 3);
                    if (nth % 2 == 0) == (worker.rank() == 0) {
                        worker.send(other, 0, &data).unwrap();
                    } else {
                        let status = worker.recv(other, 0, &mut buffer).unwrap();
                        assert!(buffer[..status.len] == data, "message {nth} of {len} bytes");
                    }
                }
            }
        }
    });
}

/// The ranks take turns outside the library, so each message is there when its receive begins.
#[test]
fn a_waiting_message_of_one_chunk_needs_no_request() {
    run(2, &[], |worker| {
        static SENT: std::sync::Barrier = std::sync::Barrier::new(2);
        let other = 1 - worker.rank();
        worker.connect_all().unwrap();
        barrier(&worker);
        for len in [1025, 5000, 8192] {
            let mut at_once = 0;
            for nth in 0..200 {
                let data = bytes(nth, len);
                // Some messages are replies, in lent chunks, and some follow another.
                let sends = (nth % 3 == 0) == (worker.rank() == 0);
                if sends {
                    worker.send(other, 7, &data).unwrap();
                }
                SENT.wait();
                if !sends {
                    let mut buffer = vec![0; len + 1];
                    // SAFETY: the buffer outlives the wait.
                    let receive =
                        unsafe { worker.start_recv(Pattern::new(other, 7), &raw mut buffer[..]) };
                    let receive = receive.unwrap();
                    at_once += usize::from(worker.is_done(&receive));
                    assert_eq!(worker.wait(receive).unwrap().len, len);
                    assert!(buffer[..len] == data && buffer[len] == 0, "message {nth}");
                }
                SENT.wait();
            }
            // The others are the tuner's trials.
            assert!(at_once > 30, "{at_once} messages of {len} bytes");
        }
    });
}
