//! Jobs whose ranks are threads of this process. They open no socket.

mod conformance;
mod faults;

use std::sync::mpsc;
use std::time::Duration;

use prun_transport::Worker;

/// Runs `rank` on a thread for each worker. Fails at the first panic, or after a minute.
fn run(size: usize, settings: &[(&str, &str)], rank: fn(Worker)) {
    let builder = settings
        .iter()
        .fold(Worker::builder(), |builder, (name, value)| {
            builder.set(name, value)
        });
    let (done, results) = mpsc::channel();
    for worker in builder.local_job(size).unwrap() {
        let done = done.clone();
        std::thread::spawn(move || {
            done.send(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rank(worker))).is_ok(),
            )
        });
    }
    for _ in 0..size {
        assert_eq!(results.recv_timeout(Duration::from_secs(60)), Ok(true));
    }
}

fn conforms(size: usize, settings: &[(&str, &str)]) {
    run(size, settings, |worker| conformance::run_all(&worker));
}

#[test]
fn loopback_conforms() {
    conforms(1, &[]);
}

#[test]
fn shared_memory_conforms() {
    conforms(2, &[]);
    conforms(3, &[]);
}

#[test]
fn rendezvous_alone_conforms() {
    conforms(2, &[("UCX_RNDV_THRESH", "0"), ("UCX_TLS", "^cma")]);
}

#[test]
fn single_copy_conforms() {
    conforms(2, &[("UCX_ZCOPY_THRESH", "100")]);
}

#[test]
fn little_credit_and_constant_sleep_conform() {
    conforms(
        3,
        &[
            ("PRUN_UNEXPECTED_LIMIT", "2K"),
            ("UCX_RNDV_THRESH", "inf"),
            ("PRUN_SLEEP_AFTER", "0"),
        ],
    );
}
