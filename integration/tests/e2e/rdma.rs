//! The RDMA lanes on Soft-RoCE. A boot takes long, so each test is a list of checks.

use std::panic::catch_unwind;
use std::time::Instant;

use prun_integration::*;

use crate::collectives::with_library;

const SCENES: &str = env!("CARGO_BIN_EXE_transport-scenes");
/// Gives the ranks of `prun -n 3` two hosts, of which the first has ranks 0 and 1.
const TWO_HOSTS: &str = r#"unshare --uts sh -c 'hostname h$((PRUN_RANK / 2))
    unset PRUN_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE; exec "$@"' -"#;
/// Has a dead peer noticed in about a second.
const IMPATIENT: &str = "UCX_RC_TIMEOUT=130ms UCX_RC_RETRY_COUNT=3 PRUN_PEER_TIMEOUT=2s";

/// Runs them all, prints how long each took, and then fails if any did.
macro_rules! checks {
    ($($check:expr),* $(,)?) => {
        // Files that the host shares are read anew by each process.
        sh(format!("mkdir /run/work && cp {} {SCENES} /run/work", built("prun"))).ok();
        std::env::set_current_dir("/run/work").unwrap();
        let mut failed = Vec::new();
        $(
            let began = Instant::now();
            if is_wanted(stringify!($check)) && catch_unwind(|| _ = $check).is_err() {
                failed.push(stringify!($check));
            }
            println!("{}: {:.1?}", stringify!($check), began.elapsed());
        )*
        assert!(failed.is_empty(), "{failed:?} failed");
    };
}

/// `RUST_TEST_CHECKS=links,costs` picks checks by parts of their text. The guest passes it on.
fn is_wanted(check: &str) -> bool {
    let wanted = std::env::var("RUST_TEST_CHECKS").unwrap_or_default();
    wanted.split(',').any(|part| check.contains(part))
}

/// Emulated CPUs are too scarce to spin on.
fn run(script: impl AsRef<str>) -> Cmd {
    sh(script).env("PRUN_SLEEP_AFTER", "1ms").deadline(300)
}

fn job(settings: &str, ranks: usize, scene: &str) -> Cmd {
    run(format!(
        "{settings} ./prun -n {ranks} ./transport-scenes {scene}"
    ))
}

/// Two ranks with no launcher, one on each device. Their input is open until `release`.
fn pair(settings: &str, scene: &str) -> [Running; 2] {
    sh("rm -f card? gate?; mkfifo gate0 gate1").ok();
    [0, 1].map(|rank| {
        let place = format!("PLACE={rank}/2 UCX_NET_DEVICES=rxe{rank}:1");
        run(format!(
            "{place} {settings} exec ./transport-scenes {scene} <>gate{rank}"
        ))
        .spawn()
    })
}

fn release() {
    sh("echo 1<>gate0; echo 1<>gate1").ok();
}

/// What `hello` prints on two ranks that are nodes of their own.
fn greetings(lane: &str) -> [String; 2] {
    [0, 1].map(|rank| format!("rank {rank} of 2, sum 1, node {rank}, next by {lane}"))
}

fn both_greet(ranks: [Running; 2], lane: &str) -> [Outcome; 2] {
    let ended = ranks.map(|rank| rank.wait().exits(0));
    assert_eq!(
        ended.each_ref().map(|rank| rank.stdout.trim_end()),
        greetings(lane)
    );
    ended
}

/// A counter in a rank's statistics.
fn count(outcome: &Outcome, name: &str) -> u64 {
    let mut words = outcome.stderr.split_whitespace().rev();
    let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.expect(name).parse().unwrap()
}

#[test]
fn the_lanes_conform_and_cost_what_they_should() {
    let reference = with_library("coll_reference", &[]);
    Site::guest().deadline(900).run(|| {
        checks! {
            both_greet(pair("UCX_TLS=rc", "conformance"), "rc"),
            both_greet(pair("UCX_TLS=ud", "conformance"), "ud"),
            two_rails_conform(),
            collectives_are_right(&reference),
            atomics_are_done_by_one_party(),
            job("UCX_TLS=rc PRUN_RCACHE_MAX_SIZE=2M", 2, "rdma").ok(),
            busy_peers_get_connections(),
            single_copy_works_under_yama(),
            costs_are_counted(),
            perftest_runs(),
            datagrams_survive_a_bad_wire(),
            settings_choose_the_lane(),
            jobs_do_without_rdma(),
            locked_memory_is_explained(),
            peers_come_and_go("rc"),
            peers_come_and_go("ud"),
            a_second_rail_may_fail(),
            links_go_down(),
        }
    });
}

fn two_rails_conform() {
    // Two of these ranks share memory, and all have both devices.
    run(format!(
        "UCX_ZCOPY_THRESH=16K ./prun -n 3 {TWO_HOSTS} ./transport-scenes conformance"
    ))
    .ok()
    .prints([
        "rank 0 of 3, sum 3, node 0, next by sm",
        "rank 1 of 3, sum 3, node 0, next by rc",
        "rank 2 of 3, sum 3, node 1, next by rc",
    ]);
    // A message is read half through each device.
    let packets = || {
        ["rxe0", "rxe1"].map(|device| {
            let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts");
            read(counter).trim().parse::<usize>().unwrap()
        })
    };
    let before = packets();
    job("UCX_TLS=rc", 2, "rails").ok();
    let shares = [0, 1].map(|rail| packets()[rail] - before[rail]);
    assert!(
        shares.iter().all(|&share| share >= (3 << 19) / 4096),
        "{shares:?}"
    );
}

fn collectives_are_right(reference: &str) {
    for (settings, hosts) in [
        ("UCX_TLS=rc UCX_NET_DEVICES=rxe0:1", ""),
        ("UCX_TLS=ud", ""),
        ("UCX_TLS=ib UCX_NET_DEVICES=rxe0:1 UCX_RC_MAX_NUM_EPS=1", ""),
        ("UCX_ZCOPY_THRESH=16K", TWO_HOSTS),
    ] {
        run(format!(
            "{settings} ./prun -n 3 {hosts} {reference} 7 20000"
        ))
        .ok()
        .prints(["all right on 3 ranks"]);
    }
}

fn atomics_are_done_by_one_party() {
    let job = |settings| {
        run(format!(
            "{settings} ./prun -n 3 {TWO_HOSTS} ./transport-scenes contention"
        ))
        .ok()
    };
    job("").prints([0, 1, 2].map(|rank| format!("rank {rank} by the adapter")));
    job("UCX_ATOMIC_MODE=cpu").prints([
        "rank 0 by the CPU",
        "rank 1 by the CPU",
        "rank 2 by frames",
    ]);
}

fn busy_peers_get_connections() {
    let settings = "UCX_TLS=ib UCX_NET_DEVICES=rxe0:1 UCX_RC_MAX_NUM_EPS=1";
    job(settings, 3, "busy-peers").ok().prints([
        "rank 1: read, 1 connections",
        "rank 2: copied, 0 connections",
    ]);
}

/// This has nothing to do with RDMA, but only the guest's kernel may be set so.
fn single_copy_works_under_yama() {
    let scope = |scope| sh(format!("echo {scope} >/proc/sys/kernel/yama/ptrace_scope")).ok();
    scope(1);
    let settings = "UCX_TLS=sm UCX_ZCOPY_THRESH=64K UCX_STATS_DEST=stderr";
    let job = run(format!(
        "{settings} /usr/bin/mpiexec.hydra -n 2 sh -c 'exec ./transport-scenes rails </dev/null'"
    ));
    job.as_user().ok().says(" single_copy=3 ");
    scope(0);
}

fn costs_are_counted() {
    let scene = |lane, scene| run(format!("UCX_TLS={lane} ./transport-scenes {scene}")).ok();
    scene("rc", "posts").prints(["300 sends, 300 posts, 0 bytes copied"]);
    // The copy is what would be sent again.
    scene("ud", "posts").prints(["300 sends, 300 posts, 9600 bytes copied"]);
    let bytes: usize = scene("ud", "peer-cost").stdout.trim().parse().unwrap();
    println!("a peer costs {bytes} bytes on UD");
    // An idle peer has an address and some counters, in tables that grow by doubling. It must hold no
    // packet, of which one takes 4 KiB.
    assert!((1..4096).contains(&bytes));
}

fn perftest_runs() {
    let tests = "tag_lat,tag_bw,am_lat,put_lat,put_bw,get_lat,add_rate,fadd_lat,swap_lat,cswap_lat";
    let perftest = format!("prun-perftest -d rxe0:1 -t {tests} -s 8 -n 3 --verify --json");
    let job = run(format!("UCX_LOG_LEVEL=info ./prun -n 2 {perftest}")).ok();
    assert_eq!(job.stdout.matches("\"verified\":true").count(), 10, "{job}");
    job.says("is reached through rc");
}

fn datagrams_survive_a_bad_wire() {
    let netem = "root netem delay 1ms loss 5% duplicate 5% reorder 20%";
    sh(format!(
        "for n in 0 1; do tc qdisc add dev rail$n {netem}; done"
    ))
    .ok();
    let ranks = pair("UCX_TLS=ud UCX_STATS_DEST=stderr", "rails");
    let [sender, receiver] = ranks.map(|mut rank| {
        rank.await_lines(1);
        rank
    });
    release();
    receiver.wait().exits(0);
    assert!(count(&sender.wait().exits(0), "resent") > 10);
    let dropped = sh("tc -s qdisc show dev rail0 | grep -o 'dropped [0-9]*'").ok();
    assert_ne!(dropped.stdout, "dropped 0\n");
    sh("for n in 0 1; do tc qdisc del dev rail$n root; done").ok();
}

fn settings_choose_the_lane() {
    let hello = |settings: &str| job(settings, 2, "hello");
    hello("UCX_TLS=ib UCX_RC_MAX_NUM_EPS=0")
        .ok()
        .prints(greetings("ud"));
    let tuned = "UCX_IB_GID_INDEX=0 UCX_IB_SL=3 UCX_IB_TRAFFIC_CLASS=106 UCX_LOG_LEVEL=info";
    hello(&format!(
        "UCX_TLS=^sm UCX_RC_MAX_NUM_EPS=1 UCX_NET_DEVICES=rxe1 {tuned}"
    ))
    .ok()
    .prints(greetings("rc"))
    .says("using rxe1:1 (RoCE v2, GID 0 is fe80::")
    .says("with relaxed ordering");
    let noted =
        hello("UCX_TLS=dc_x UCX_DC_MLX5_NUM_DCI=8 UCX_RC_MLX5_TM_ENABLE=y UCX_RC_MLX5_DM_SIZE=0");
    let noted = noted.ok().prints(greetings("ud")).says("dc_x taken as ud");
    assert_eq!(noted.stderr.matches("no effect").count(), 1, "{noted}");
    hello("UCX_NET_DEVICES=rxe0:2")
        .exits(1)
        .says("no network device rxe0:2")
        .says("rxe0:1, rxe1:1");
    let info = run("prunctl info").ok().stdout;
    assert!(
        info.contains("rxe1:1 (RoCE v2, GID 1 is 10.0.0.2"),
        "{info}"
    );
}

fn jobs_do_without_rdma() {
    let hidden =
        "unshare -m sh -c 'mount --bind /dev/null /usr/lib/*/libibverbs.so.1; exec \"$@\"' -";
    job(&format!("UCX_TLS=^sm {hidden}"), 2, "hello")
        .ok()
        .prints(greetings("tcp"))
        .says("using TCP in place of RDMA: libibverbs cannot be loaded");
    job(&format!("UCX_TLS=rc {hidden}"), 2, "hello")
        .exits(1)
        .says("UCX_TLS=rc: RDMA cannot be used: libibverbs cannot be loaded");
}

fn locked_memory_is_explained() {
    let limited = |kib: usize, lanes: &str, scene: &str| {
        job(&format!("ulimit -l {kib}; UCX_TLS={lanes}"), 2, scene)
            .env("TMPDIR", "/dev/shm")
            .as_user()
    };
    let advice =
        "the locked-memory limit of 64 KiB is too low; raise it with `ulimit -l unlimited`";
    let job = limited(64, "^sm", "hello").ok().prints(greetings("tcp"));
    assert_eq!(job.stderr.matches(advice).count(), 1, "{job}");
    limited(64, "rc", "hello").exits(1).says(advice);
    // Enough for smaller buffers, and not for a message.
    limited(1000, "rc", "rails")
        .ok()
        .says("copying memory")
        .says("limit of 1000 KiB");
}

fn peers_come_and_go(lane: &str) {
    let settings = format!("UCX_TLS={lane} {IMPATIENT}");
    for cause in ["died", "has left the job"] {
        let [mut survivor, mut deserter] = pair(&settings, "desertion");
        survivor.await_lines(1);
        deserter.await_lines(1);
        match cause {
            "died" => deserter.signal("KILL"),
            _ => release(),
        }
        survivor
            .wait()
            .exits(1)
            .says(&format!("rank 1 on guest {cause}"));
    }
    let [survivor, _victim] = pair(&settings, "stillbirth");
    survivor
        .wait()
        .exits(1)
        .says("rank 1 on guest")
        .says("died");

    let [sender, receiver] = pair(&settings, "parting");
    sender.wait().exits(0);
    release();
    receiver.wait().exits(0);

    // One that computes is not lost, and on RC not even one that is stopped.
    let [mut patient, mut absent] = pair(&settings, "absence");
    absent.await_lines(1);
    absent.signal(if lane == "rc" { "STOP" } else { "CONT" });
    patient.await_lines(1);
    absent.signal("CONT");
    release();
    patient.wait().exits(0);
}

fn a_second_rail_may_fail() {
    let mut ranks = pair(
        &format!("UCX_TLS=rc UCX_NET_DEVICES=all {IMPATIENT}"),
        "rails",
    );
    ranks.iter_mut().for_each(|rank| drop(rank.await_lines(1)));
    sh("ip addr del 10.0.0.2/24 dev rail1").ok();
    release();
    let [_, receiver] = ranks.map(|rank| rank.wait().exits(0));
    receiver.says("going on with fewer rails");
    sh("ip addr add 10.0.0.2/24 dev rail1").ok();
}

fn links_go_down() {
    let mut survivors = Vec::new();
    let mut others = Vec::new();
    for lane in ["rc", "ud"] {
        let [mut survivor, mut other] = pair(&format!("UCX_TLS={lane} {IMPATIENT}"), "desertion");
        survivor.await_lines(1);
        other.await_lines(1);
        survivors.push(survivor);
        others.push(other);
    }
    sh("ip link set rail0 down").ok();
    for survivor in survivors {
        survivor
            .wait()
            .exits(1)
            // A send may fail a moment before the port says that it is down.
            .says("rank 1 on guest was cut off: ")
            .says("rxe0:1");
    }
}
