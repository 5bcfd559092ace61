//! Forming a team. Its members talk through a provisional one that has no shared memory.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use prun_transport::settings::Level;
use prun_transport::{Segment, SegmentKey, Worker};

use super::agreement::digest;
use super::memory::{NodeMemory, SMALL_SLOT};
use super::{Call, Engine, Members, Memory};
use crate::error::name_ranks;
use crate::plan::{Problem, Shape};
use crate::reduce::{Datatype, Reducer};
use crate::tuning::Table;
use crate::tuning::settings::Config;
use crate::{Error, ErrorKind, Kind, Result};

/// What a plan stages at once.
const SEGMENT: usize = 1 << 20;
/// A bulk slot, unless set. Where ranks share cores, twice that saves context switches.
const CHUNK: usize = 32 << 10;
/// Plans count a node's ranks and a round's phases in 16 bits.
const MOST_SHARING: usize = 1 << 15;

/// A team's id is its first member's rank in the job, above this many bits of that one's count.
const SERIAL_BITS: u32 = 36;
static FORMED: AtomicU64 = AtomicU64::new(0);

/// Another runtime's allgather among a team's members: from this one's part to all of them.
pub(crate) type Gather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// What a member tells the others: three numbers, the name of a lane, and its node's segment if it made one.
const CARD: usize = 4 * 8 + 1 + SegmentKey::LEN;

fn number(card: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(card.as_chunks().0[index])
}

fn shape_of(worker: &Worker, job_ranks: &[usize], config: &Config) -> Shape {
    let node = Shape::numbered(job_ranks.iter().map(|&rank| worker.node_of(rank)));
    let crowded = job_ranks.iter().any(|&rank| worker.is_crowded(rank));
    Shape {
        nodes: node.iter().max().map_or(0, |last| last + 1),
        node,
        socket: Shape::numbered(
            job_ranks
                .iter()
                .map(|&rank| (worker.node_of(rank), worker.socket_of(rank))),
        ),
        shared: false,
        crowded,
        slot: [
            SMALL_SLOT,
            config
                .chunk
                .unwrap_or(if crowded { 2 * CHUNK } else { CHUNK }),
        ],
        segment: SEGMENT,
    }
}

impl Engine {
    /// Forms the team of `job_ranks`, of which this worker is number `rank`. Without a parent's
    /// table, the first member reads the stored one for all. With `outside`, only a table travels
    /// through the worker.
    pub(crate) fn form(
        worker: Rc<Worker>,
        job_ranks: Vec<usize>,
        rank: usize,
        config: Rc<Config>,
        table: Option<Rc<Table>>,
        outside: Option<Gather>,
    ) -> Result<Rc<Self>> {
        let mut shape = shape_of(&worker, &job_ranks, &config);
        let members = |id, shape, lane, node, config, table| Members {
            worker: worker.clone(),
            rank,
            job_ranks: job_ranks.clone(),
            shape,
            lane,
            config,
            table,
            id,
            node,
            idle_hook: Default::default(),
        };
        let name = digest(
            job_ranks
                .iter()
                .flat_map(|&rank| (rank as u64).to_le_bytes()),
        );
        // A try that failed may have left messages behind, so each has a tag of its own.
        let name = name.wrapping_add(worker.next_in_series(name) << 2) >> 2 | 1 << 62;
        let plain = members(
            name,
            shape.clone(),
            String::new(),
            NodeMemory::none(),
            Rc::new(config.for_set_up()),
            Rc::default(),
        );
        let provisional = Self::new(plain);
        let mut inside = |own: &[u8]| provisional.allgather(own);
        let allgather: Gather = match outside {
            Some(outside) => outside,
            None => &mut inside,
        };

        let locals: Vec<_> = (0..shape.size())
            .filter(|&r| shape.node[r] == shape.node[rank])
            .collect();
        let shares = config.shared && (2..=MOST_SHARING).contains(&locals.len());
        let warn = |error| {
            worker.log(
                Level::Warn,
                format_args!("collectives will not use shared memory: {error}"),
            )
        };
        let bytes = NodeMemory::bytes(locals.len(), &shape);
        let mut segment = (shares && locals[0] == rank)
            .then(|| Segment::create(bytes).map_err(warn).ok())
            .flatten();
        let stored = if table.is_none() && rank == 0 && shape.size() > 1 {
            Table::for_job(&worker, &config)
        } else {
            Vec::new()
        };

        let numbers = [
            FORMED.fetch_add(1, Ordering::Relaxed) % (1 << SERIAL_BITS),
            digest(config.summary().into_bytes()),
            stored.len() as u64,
        ];
        let mut card = numbers.map(u64::to_le_bytes).concat();
        // On one node this is any other rank; on several, one that is elsewhere.
        let far = (0..shape.size()).max_by_key(|&r| (shape.node[r] != shape.node[rank], r != rank));
        card.extend(format!("{:8.8}", worker.lane(job_ranks[far.unwrap_or(0)])).bytes());
        card.extend(
            segment
                .iter()
                .flat_map(|segment| [1].into_iter().chain(segment.key().to_bytes())),
        );
        card.resize(CARD, 0);
        let cards = allgather(&card)?;
        let cards: Vec<_> = cards.chunks(CARD).collect();
        check_settings(&cards, &config)?;
        let id = (job_ranks[0] as u64) << SERIAL_BITS | number(cards[0], 0);

        if let (None, [1, key @ ..]) = (&segment, &cards[locals[0]][4 * 8..]) {
            let key = SegmentKey::from_bytes(key.try_into().expect("a card ends with a key"));
            segment = Segment::open(&key).map_err(warn).ok();
        }
        let ready = segment.is_some() || locals.len() == 1;
        shape.shared =
            config.shared && !allgather(&[ready as u8])?.contains(&0) && shape.size() > 1;
        let node = match segment.filter(|_| shape.shared) {
            Some(mut segment) => {
                segment.stop_sharing();
                let me = locals.partition_point(|&local| local < rank);
                NodeMemory::new(segment, locals, me, &shape)
            }
            None => NodeMemory::none(),
        };
        let table = match table {
            Some(table) => table,
            None => Rc::new(provisional.share_table(stored, number(cards[0], 2) as usize)?),
        };
        let lane = String::from_utf8_lossy(cards[0][3 * 8..4 * 8].trim_ascii()).into();
        Ok(Self::new(members(id, shape, lane, node, config, table)))
    }

    fn share_table(self: &Rc<Self>, mut bytes: Vec<u8>, len: usize) -> Result<Table> {
        if len == 0 {
            return Ok(Table::default());
        }
        bytes.resize(len, 0);
        self.move_bytes(Problem::plain(Kind::Bcast, len), &mut bytes)?;
        postcard::from_bytes(&bytes)
            .map_err(|error| Error::other(format!("rank 0 sent a bad tuning table: {error}")))
    }

    pub(crate) fn allgather(self: &Rc<Self>, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = own.repeat(self.members.shape.size());
        self.move_bytes(
            Problem {
                in_place: true,
                ..Problem::plain(Kind::Allgather, own.len())
            },
            &mut all,
        )?;
        Ok(all)
    }

    fn move_bytes(self: &Rc<Self>, problem: Problem, data: &mut [u8]) -> Result<()> {
        let memory = Memory {
            input: std::ptr::null(),
            output: data.as_mut_ptr(),
            lens: [0, data.len()],
        };
        let call = Call {
            problem,
            memory,
            reducer: Reducer::None,
            datatype: Datatype::U8,
            op: "",
            accumulator: None,
        };
        // SAFETY: `data` is borrowed for the whole call.
        unsafe { self.run(call, None) }
    }
}

fn check_settings(cards: &[&[u8]], config: &Config) -> Result<()> {
    let odd: Vec<_> = (0..cards.len())
        .filter(|&rank| number(cards[rank], 1) != number(cards[0], 1))
        .collect();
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
