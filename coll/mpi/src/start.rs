//! The end of `MPI_Init`, where the ranks agree on everything, and the start of `MPI_Finalize`.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use prun_coll::Team;
use prun_transport::settings::{self, Settings, Source};
use prun_transport::{Builder, Worker};

use crate::agreement::{Agreement, digest};
use crate::choice::Mode;
use crate::comms::{self, Comms};
use crate::datatypes::Datatypes;
use crate::host::{Handle, Host, SUCCESS, checked};
use crate::layer::{self, Joined, Layer, Location};
use crate::machine::Gpu;
use crate::rules::Why;
use crate::table::Table;
use crate::turns::{self, Turn};
use crate::{nonblocking, persistent, profile, report, say, teams};

/// `MPI_THREAD_FUNNELED` in the ABIs of Open MPI and of MPICH.
const FUNNELED: c_int = 1;

/// Runs the host's `MPI_Init`, which may be built on its `MPI_Init_thread`, and then starts the
/// layer.
pub(crate) fn after(init: impl FnOnce() -> c_int) -> c_int {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    let (began, is_outermost, code) = (Instant::now(), !BEGUN.swap(true, Relaxed), init());
    let mode = Mode::from_environment().transpose();
    let profiles = profile::is_wanted();
    if !is_outermost || code != SUCCESS || mode.is_none() && !profiles {
        return code;
    }
    let Some(host) = Host::get() else {
        if !std::env::var("PRUN_RANK").is_ok_and(|rank| rank != "0") {
            let what = if mode.is_some() {
                "accelerating"
            } else {
                "profiling"
            };
            say(format_args!(
                "not {what}: this MPI has neither the standard ABI, nor Open MPI's, nor MPICH's"
            ));
        }
        return code;
    };
    // The others may have got further, and would wait for this rank.
    let give_up = |what: &str, error: io::Error| {
        say(format_args!("cannot {what}: {error}"));
        host.abort(1)
    };
    if let Some(mode) = mode {
        start(host, mode, began).unwrap_or_else(|error| give_up("accelerate", error));
    }
    if profiles {
        profile::start(host).unwrap_or_else(|error| give_up("profile", error));
    }
    code
}

/// Settings for our transport. In an MPI's job, UCX's and HCOLL's variables are meant for the MPI,
/// so only the choice of devices carries over.
fn builder(settings: &Settings, is_node_only: bool) -> Builder {
    let is_theirs = |name: &str| {
        name != "UCX_NET_DEVICES" && (name.starts_with("UCX_") || name.starts_with("HCOLL_"))
    };
    let known = || settings::SETTINGS.iter().chain(prun_coll::SETTINGS);
    // A rank that slept would keep the host's messages waiting.
    let mut builder = Worker::builder().set("PRUN_SLEEP_AFTER", "inf");
    for setting in known() {
        let source = settings.get(setting).source.clone();
        let is_foreign = matches!(source, Source::Variable(name) if is_theirs(name));
        if is_node_only && setting.name == "PRUN_TLS" && (is_foreign || source == Source::Default) {
            // No socket or RDMA device is then opened.
            builder = builder.set(setting.name, "sm");
        } else if is_foreign {
            builder = builder.set(setting.name, setting.default);
        }
    }
    // The transport would note that these have no effect, which is not so here.
    let idle = settings.variables().filter(|name| {
        let is_alias = known().any(|setting| setting.aliases.contains(name));
        !is_alias
            && (is_theirs(name)
                || name.starts_with("OMPI_MCA_") && !name.starts_with("OMPI_MCA_coll_"))
    });
    idle.fold(builder, |builder, name| builder.set(name, ""))
}

/// The team of all ranks of `comm`. If any cannot have it, the first of them says why, and none
/// has. `rank` is this one's in the job.
fn form_team(host: &Host, comm: Handle, builder: Builder, rank: usize) -> io::Result<Option<Team>> {
    fn agreed<T>(
        host: &Host,
        comm: Handle,
        rank: usize,
        own: Result<T, String>,
    ) -> io::Result<Option<T>> {
        let vote = if own.is_err() {
            -(rank as i64)
        } else {
            i64::MIN
        };
        let first = host.allreduce(comm, host.max, &[vote])?[0];
        if let (Err(why), true) = (&own, first == vote) {
            say(format_args!("not accelerating: rank {rank}: {why}"));
        }
        Ok(own.ok().filter(|_| first == i64::MIN))
    }
    let allgather = |own: &[u8], all: &mut [u8]| host.allgather(comm, own, all);
    let (place, size, _) = host.place(comm)?;
    let worker = builder.join_with(place, size, allgather);
    let Some(worker) = agreed(host, comm, rank, worker.map_err(|it| it.to_string()))? else {
        return Ok(None);
    };
    let team = Team::new_over(worker, allgather);
    agreed(host, comm, rank, team.map_err(|it| it.to_string()))
}

/// Joins our transport. With a fabric, only calls within a node are taken unless the user has
/// listed them. Ranks then join only their own node, and learn nothing of the others.
fn join(host: &Host, own_world: Handle, agreed: &Agreement, rank: usize) -> io::Result<Joined> {
    // Staging is slower than an MPI that knows the device, and we can stage only CUDA's buffers.
    let bearable = if agreed.chosen.always {
        Gpu::Cuda
    } else {
        Gpu::None
    };
    let barred = match () {
        () if agreed.chosen.kinds == 0 => Some(Why::NotChosen),
        () if agreed.gpu > bearable && host.place(own_world)?.1 > 1 => Some(Why::Gpu),
        () => None,
    };
    if rank == 0 && barred == Some(Why::Gpu) {
        say(format_args!(
            "not accelerating: a GPU's driver is loaded; set PRUN_COLL_GPU=no if MPI is given no device buffer"
        ));
    }
    let is_node_only = barred.is_none() && agreed.has_fabric && !agreed.chosen.always;
    let (mut comm, builder) = (own_world, builder(&agreed.settings, is_node_only));
    if is_node_only {
        let name = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        comm = host.split(own_world, digest(name))?;
    }
    let size = host.place(comm)?.1;
    let team = match barred {
        Some(why) => Err(why),
        None if size == 1 => Err(if is_node_only {
            Why::Fabric
        } else {
            Why::OtherJob
        }),
        None => form_team(host, comm, builder, rank)?.ok_or(Why::NoTransport),
    };
    let locations = team.map(|team| {
        let location = |rank| Location {
            node: team.worker().node_of(rank),
            crowded: team.worker().is_crowded(rank),
        };
        let locations = (0..size).map(location).collect();
        teams::open(&mut Turn::take(), team, layer::idle);
        locations
    });
    Ok(Joined {
        comm,
        size,
        is_node_only,
        locations,
    })
}

fn start(host: &'static Host, mode: Result<Mode, String>, began: Instant) -> io::Result<()> {
    let ((rank, size, _), version) = (host.place(host.world)?, host.version());
    let (mut level, mut notes) = (host.thread_multiple, Vec::new());
    // SAFETY: MPI is running. Below that level its calls come one at a time, and no turn has begun.
    unsafe {
        checked((host.mpi.query_thread)(&mut level))?;
        if level < host.thread_multiple {
            turns::trust_the_program();
        }
    }
    // A blocking call advances only the requests that its own thread has posted.
    let nonblocking = nonblocking::Functions::find(host, &version).filter(|_| level <= FUNNELED);
    let own = mode
        .and_then(|mode| Agreement::here(mode, rank, &version, nonblocking.is_some(), &mut notes));
    let agreed = Agreement::reach(host, rank, own)?;
    (notes.iter().filter(|_| rank == 0)).for_each(|note| say(format_args!("{note}")));
    let own_world = host.duplicate(host.world)?;
    let layer = Layer {
        host,
        vendor: host.vendor(&version),
        version,
        mode: agreed.mode,
        chosen: agreed.chosen,
        rank,
        size,
        own_world,
        has_fabric: agreed.has_fabric,
        joined: join(host, own_world, &agreed, rank)?,
        began,
        stored: agreed.table.broadcast(host, own_world, agreed.table_len)?,
        table_path: agreed.table_path,
        measured: Mutex::new(Table::new()),
        nonblocking: nonblocking.filter(|_| agreed.is_nonblocking),
        types: Datatypes::new(host)?,
        comms: Comms::new(host)?,
    };
    // `MPI_Finalize` first deletes these attributes, the oldest last. So the collectives that other
    // libraries call from theirs still find the layer, whichever way the program finalizes.
    // SAFETY: a predefined communicator, and our key.
    checked(unsafe { (host.mpi.comm_set_attr)(host.comm_self, host.comm_key(finish)?, 0) })?;
    layer::set(Some(Box::leak(Box::new(layer))));
    Ok(())
}

/// Rank 0 stores what all ranks have measured.
fn store_measurements(layer: &Layer) -> io::Result<()> {
    let own = std::mem::take(
        &mut *layer
            .measured
            .lock()
            .unwrap_or_else(PoisonError::into_inner),
    );
    let all = own.merge(layer.host, layer.own_world, layer.rank)?;
    let Some(path) = &layer.table_path else {
        return Ok(());
    };
    match all.count() {
        (_, 0) => say(format_args!(
            "--accelerate=tune met no call that it could time; --accelerate=report says why"
        )),
        (faster, timed) => {
            all.store(path, &layer.version).map_err(io::Error::other)?;
            let path = path.display();
            say(format_args!(
                "prun's collectives were faster than the MPI's in {faster} of {timed} cases; stored in {path}"
            ));
        }
    }
    Ok(())
}

extern "C" fn finish(_: Handle, _: c_int, _: usize, _: usize) -> c_int {
    let Some(layer) = layer::current() else {
        return SUCCESS;
    };
    let (host, reports) = (layer.host, layer.mode != Mode::Quiet);
    if layer.mode == Mode::Tune {
        store_measurements(layer).unwrap_or_else(|error| say(format_args!("{error}")));
    } else if reports
        && let Ok(sums) = host.allreduce(layer.own_world, host.sum, &report::figures())
        && layer.rank == 0
    {
        let table = report::table(&sums, layer.size, layer.mode == Mode::Verify);
        say(format_args!("{table}"));
    }
    if let Some(functions) = &layer.nonblocking {
        functions.completions.free_sent();
    }
    {
        let turn = &mut Turn::take();
        nonblocking::abandon(turn);
        persistent::drop_all(turn);
        comms::drop_teams(turn);
        let world = teams::close(turn);
        // MPICH 4.0 on TCP hangs if one rank finalizes while another still makes progress, which
        // the sums above make likely. So the ranks leave MPI before any goes on.
        if let Some(world) = world.filter(|_| reports && !layer.has_fabric) {
            let _ = world.barrier();
            world.set_idle_hook(None);
            let _ = world.barrier();
        }
    }
    layer::set(None);
    let node = layer.joined.is_node_only.then_some(layer.joined.comm);
    for mut comm in node.into_iter().chain([layer.own_world, layer.types.alone]) {
        // SAFETY: our own communicators, which nothing uses any more.
        unsafe { (host.mpi.comm_free)(&mut comm) };
    }
    SUCCESS
}
