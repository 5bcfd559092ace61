//! Forming a team. Its members talk through a provisional one that has no shared memory.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use prun_transport::settings::Level;
use prun_transport::{Lane, Segment, SegmentKey, Worker};

use super::agreement::digest;
use super::segment::{MAX_RANKS, TeamSegment};
use super::{Engine, Memory, Task, TeamInfo, binding};
use crate::error::name_ranks;
use crate::plan::{Binding, CollArgs, LocalDomains, Network, Nodes, Topology};
use crate::reduce::{Datatype, Reducer};
use crate::tuning::Table;
use crate::tuning::settings::Config;
use crate::{Error, ErrorKind, Kind, Result};

/// A team's id is its first member's rank in the job, above this many bits of that one's count.
const SERIAL_BITS: u32 = 36;
static FORMED: AtomicU64 = AtomicU64::new(0);

/// Another runtime's allgather among a team's members, out of band: from this one's part to all.
pub(crate) type OobAllgather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// What a member tells the others.
struct Introduction {
    /// How many teams its process has begun to form.
    serial: u64,
    /// A digest of its settings.
    settings: u64,
    /// The bytes of the tuning table that it will send.
    table_len: u32,
    /// Its lane to another node.
    network: Network,
    binding: Binding,
    /// Its node's segment, if it has made one.
    segment: Option<SegmentKey>,
}

impl Introduction {
    const LEN: usize = 4 * 8 + 2 + SegmentKey::LEN;
    const NETWORKS: [Network; 3] = [Network::Tcp, Network::Rc, Network::Ud];
    const NOT_BOUND: u32 = u32::MAX;

    fn to_bytes(&self) -> Vec<u8> {
        let Binding {
            socket,
            numa,
            cache,
        } = self.binding;
        let mut bytes = [self.serial, self.settings].map(u64::to_le_bytes).concat();
        let halves = [Some(self.table_len), socket, numa, cache];
        bytes.extend(
            halves
                .into_iter()
                .flat_map(|it| it.unwrap_or(Self::NOT_BOUND).to_le_bytes()),
        );
        bytes.extend([self.network as u8, self.segment.is_some().into()]);
        bytes.extend(
            self.segment
                .map_or([0; SegmentKey::LEN], |key| key.to_bytes()),
        );
        bytes
    }

    fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let half = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[4 + index]);
        let [socket, numa, cache] =
            [1, 2, 3].map(|it| Some(half(it)).filter(|&it| it != Self::NOT_BOUND));
        Self {
            serial: word(0),
            settings: word(1),
            table_len: half(0),
            network: Self::NETWORKS[usize::from(bytes[32]) % Self::NETWORKS.len()],
            binding: Binding {
                socket,
                numa,
                cache,
            },
            segment: bytes
                .last_chunk()
                .filter(|_| bytes[33] == 1)
                .map(SegmentKey::from_bytes),
        }
    }
}

/// Completes the topology with what the members have told.
fn learn(topology: &mut Topology, rank: usize, told: impl Fn(usize) -> Introduction) {
    let nodes = &topology.nodes;
    let bindings = nodes.beside(rank).iter().map(|&local| told(local).binding);
    topology.local = Rc::new(LocalDomains::new(bindings.collect()));
    let sockets = (0..topology.size()).map(|rank| (nodes.of(rank), told(rank).binding.socket));
    topology.sockets = BTreeSet::from_iter(sockets).len();
    topology.network = topology.network.map(|_| told(0).network);
}

fn log_domains(worker: &Worker, local: &LocalDomains) {
    let (ranks, sockets) = (local.bindings.len(), local.count(|it| it.socket));
    let (numa, caches) = (local.count(|it| it.numa), local.count(|it| it.cache));
    if sockets.max(numa).max(caches) > 1 {
        let domains = format!("sockets: {sockets}, NUMA nodes: {numa}, L3 caches: {caches}");
        worker.log(
            Level::Info,
            format_args!("the team's {ranks} ranks on this node are bound to {domains}"),
        );
    }
}

impl Engine {
    /// Forms the team of `job_ranks`, of which this worker is number `rank`. Without a parent's
    /// table, the first member reads the stored one for all. With `oob`, only a table travels
    /// through the worker.
    pub(crate) fn form(
        worker: Rc<Worker>,
        job_ranks: Vec<usize>,
        rank: usize,
        config: Rc<Config>,
        table: Option<Rc<Table>>,
        oob: Option<OobAllgather>,
    ) -> Result<Rc<Self>> {
        let nodes = Nodes::new(job_ranks.len(), |rank| worker.node_of(job_ranks[rank]));
        let crowded = job_ranks.iter().any(|&rank| worker.is_crowded(rank));
        let mut topology = Topology::new(nodes, rank, crowded, config.chunk);
        let provisional = Self::provisional(&worker, &job_ranks, rank, &topology, &config);
        let mut in_band = |own: &[u8]| provisional.allgather(own);
        let allgather: OobAllgather = match oob {
            Some(oob) => oob,
            None => &mut in_band,
        };

        let nodes = topology.nodes.clone();
        let (locals, size) = (nodes.beside(rank), topology.size());
        let shares = config.shared && (2..=MAX_RANKS).contains(&locals.len());
        let warn = |error| {
            worker.log(
                Level::Warn,
                format_args!("collectives will not use shared memory: {error}"),
            )
        };
        let create = || {
            Segment::create(TeamSegment::bytes(&topology))
                .map_err(warn)
                .ok()
        };
        let created = (shares && locals[0] == rank).then(create).flatten();
        let stored = match table.is_none() && rank == 0 && size > 1 {
            true => Table::for_job(&worker, &config),
            false => Vec::new(),
        };
        let farthest = (0..size).rfind(|&other| nodes.of(other) != nodes.of(rank));
        let own = Introduction {
            serial: FORMED.fetch_add(1, Ordering::Relaxed) % (1 << SERIAL_BITS),
            settings: digest(config.summary().into_bytes()),
            table_len: stored.len() as u32,
            network: match farthest.map(|other| worker.lane(job_ranks[other])) {
                Some(Lane::Rc) => Network::Rc,
                Some(Lane::Ud) => Network::Ud,
                _ => Network::Tcp,
            },
            // Two ranks have no tree to choose.
            binding: (locals.len() > 2)
                .then(binding::current)
                .unwrap_or_default(),
            segment: created.as_ref().map(Segment::key),
        };
        let all = allgather(&own.to_bytes())?;
        let told = |rank: usize| Introduction::from_bytes(&all.as_chunks().0[rank]);
        let (first, settings) = (told(0), |rank| told(rank).settings);
        let odd = (0..size).filter(|&rank| settings(rank) != first.settings);
        check_settings(odd.collect(), &config)?;
        learn(&mut topology, rank, told);
        if rank == 0 {
            log_domains(&worker, &topology.local);
        }

        let open = || Segment::open(&told(locals[0]).segment?).map_err(warn).ok();
        let node = created
            .or_else(open)
            .map(|it| TeamSegment::new(it, &topology, rank));
        let is_ready = node.is_some() || locals.len() == 1;
        topology.shared = config.shared && !allgather(&[is_ready as u8])?.contains(&0) && size > 1;
        let mut node = node.filter(|_| topology.shared).unwrap_or_default();
        node.stop_sharing();
        let table = match table {
            Some(table) => table,
            None => Rc::new(provisional.share_table(stored, first.table_len as usize)?),
        };
        Ok(Self::new(TeamInfo {
            id: (job_ranks[0] as u64) << SERIAL_BITS | first.serial,
            worker,
            rank,
            job_ranks,
            topology,
            config,
            table,
            node,
            idle_hook: Default::default(),
            own_timeout: Default::default(),
            interrupt_hook: Default::default(),
        }))
    }

    fn provisional(
        worker: &Rc<Worker>,
        job_ranks: &[usize],
        rank: usize,
        topology: &Topology,
        config: &Config,
    ) -> Rc<Self> {
        let name = digest(
            job_ranks
                .iter()
                .flat_map(|&rank| (rank as u64).to_le_bytes()),
        );
        Self::new(TeamInfo {
            worker: worker.clone(),
            rank,
            job_ranks: job_ranks.to_vec(),
            topology: topology.clone(),
            config: Rc::new(config.for_set_up()),
            table: Rc::default(),
            // A try that failed may have left messages behind, so each has a tag of its own.
            id: name.wrapping_add(worker.next_in_series(name) << 2) >> 2 | 1 << 62,
            node: TeamSegment::default(),
            idle_hook: Default::default(),
            own_timeout: Default::default(),
            interrupt_hook: Default::default(),
        })
    }

    fn share_table(self: &Rc<Self>, mut bytes: Vec<u8>, len: usize) -> Result<Table> {
        if len == 0 {
            return Ok(Table::default());
        }
        bytes.resize(len, 0);
        self.move_bytes(CollArgs::plain(Kind::Bcast, len), &mut bytes)?;
        postcard::from_bytes(&bytes)
            .map_err(|error| Error::other(format!("rank 0 sent a bad tuning table: {error}")))
    }

    pub(crate) fn allgather(self: &Rc<Self>, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = own.repeat(self.info.topology.size());
        self.move_bytes(
            CollArgs {
                in_place: true,
                ..CollArgs::plain(Kind::Allgather, own.len())
            },
            &mut all,
        )?;
        Ok(all)
    }

    fn move_bytes(self: &Rc<Self>, args: CollArgs, data: &mut [u8]) -> Result<()> {
        let memory = Memory {
            input: std::ptr::null(),
            output: data.as_mut_ptr(),
            lens: [0, data.len()],
        };
        let task = Task {
            args,
            memory,
            reducer: Reducer::None,
            datatype: Datatype::U8,
            op: "",
            accumulator: None,
        };
        // SAFETY: `data` is borrowed for the whole call.
        unsafe { self.run(task, None) }
    }
}

/// `odd` are the ranks whose settings differ from those of rank 0.
fn check_settings(odd: Vec<usize>, config: &Config) -> Result<()> {
    if odd.is_empty() {
        return Ok(());
    }
    let message = format!(
        "the collectives' settings on {} differ from those on rank 0; give all ranks the same (here: {})",
        name_ranks(&odd),
        config.summary()
    );
    Err(Error::new(ErrorKind::Setting, odd, message))
}
