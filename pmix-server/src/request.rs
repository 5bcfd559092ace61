//! Defines what ranks ask of the launcher that only it can do, in the same terms for PMIx and PMI.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A rank's request to [`Host::ask`](crate::Host::ask). Each may be [refused](Answer::Refused).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Request {
    /// Start a new job. Answer with [`Answer::Spawned`] once its ranks run, and it is
    /// [registered](crate::Server::register) on every node whose ranks may meet them.
    Spawn(Spawn),
    /// Keep these values under these keys. Answer with [`Answer::Done`].
    Publish {
        /// The keys, each with its value as opaque bytes.
        #[serde(with = "byte_values")]
        entries: Vec<(String, Vec<u8>)>,
        /// The ranks that can look the values up.
        data_range: DataRange,
        /// The time for which the values are kept.
        persistence: Persistence,
    },
    /// Look values up. Answer with [`Answer::Found`].
    Lookup {
        /// The keys to look for.
        keys: Vec<String>,
        /// The number of keys that must have been published before the answer is given.
        at_least: u32,
        /// The longest time to wait for them.
        timeout: Option<Duration>,
    },
    /// Withdraw these keys of the asking rank, or all its keys if none is named.
    Unpublish(Vec<String>),
    /// Send a signal. Answer with [`Answer::Done`].
    Signal {
        /// The ranks that get the signal.
        targets: Vec<Peer>,
        /// The signal's number.
        signal: i32,
        /// Whether the targets are meant to end, so that their ending is no failure.
        dismiss: bool,
    },
}

/// The launcher's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Answer {
    /// The request was carried out.
    Done,
    /// The new job's [name](crate::Namespace::name).
    Spawned(String),
    /// Those of the keys that have been published, which may be none.
    Found(Vec<Published>),
    /// The request was not carried out.
    Refused(Refusal),
}

/// Says why a request was refused, as far as the protocols can say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Refusal {
    /// The launcher does not do that.
    Unsupported,
    /// The request makes no sense.
    Invalid,
    /// There is no such key, job or rank.
    NotFound,
    /// The key is taken.
    Duplicate,
    /// The time is up.
    Timeout,
    /// There is no room, for the ranks or for the data.
    Full,
    /// The ranks could not be started.
    Failed,
}

/// A rank or a whole job, by a name that means the same on all nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// The job's [name](crate::Namespace::name).
    pub job: String,
    /// The rank, or `None` for all of the job's ranks.
    pub rank: Option<u32>,
}

/// A value that was looked up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Published {
    /// The value's key.
    pub key: String,
    /// The value as it was published.
    #[serde(with = "serde_bytes")]
    pub value: Vec<u8>,
    /// The rank that published the value.
    pub owner: Peer,
}

/// Says who can look up a published value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DataRange {
    /// The value's owner.
    Rank,
    /// The ranks on its owner's node.
    Node,
    /// Its owner's job.
    Job,
    /// Every job.
    All,
}

/// Says how long a published value stays, unless it is withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Persistence {
    /// The value stays until it is looked up. Such values may share a key, and are read in turn.
    FirstRead,
    /// The value stays until its owner ends.
    Rank,
    /// The value stays until its owner's job ends.
    Job,
    /// The value stays until all jobs have ended.
    All,
}

/// A job that a rank wants started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spawn {
    /// The job's programs, in rank order. There is at least one.
    pub programs: Vec<SpawnProgram>,
    /// The entries for [`Namespace::inherited`](crate::Namespace::inherited).
    pub inherited: Vec<(Vec<u8>, Vec<u8>)>,
    /// Whether the parent will wait until the new ranks have called `MPI_Init`.
    pub awaited: bool,
    /// Whether the parent wants a [`Notice::JobEnded`](crate::Notice::JobEnded).
    pub notify: bool,
}

/// One program of a [`Spawn`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SpawnProgram {
    /// The file to run.
    pub program: OsString,
    /// The arguments after its name.
    pub args: Vec<OsString>,
    /// The number of its ranks, or `None` to fill the free slots.
    pub ranks: Option<u32>,
    /// Variables to set, on top of the parent job's.
    pub variables: Vec<(OsString, OsString)>,
    /// Keys and values as in an `MPI_Info`; of two with one key, the later counts. PMIx's
    /// directives come as `host`, `hostfile`, `add-host`, `add-hostfile`, `wdir`, `path`, `map_by`,
    /// `rank_by`, `bind_to` and `pset`, and any others under their own names.
    pub hints: Vec<(String, OsString)>,
}

/// PMI's values are text, and so can be read through PMIx. Others are in libpmix's own format.
pub(crate) const TEXT_VALUE: u8 = b't';
pub(crate) const PACKED_VALUE: u8 = b'p';

/// Serde would take the values byte by byte.
mod byte_values {
    use serde::{Deserialize, Deserializer, Serializer};
    use serde_bytes::{ByteBuf, Bytes};

    type Entry = (String, Vec<u8>);

    pub(super) fn serialize<S: Serializer>(entries: &[Entry], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(entries.iter().map(|(key, value)| (key, Bytes::new(value))))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Entry>, D::Error> {
        let entries = Vec::<(String, ByteBuf)>::deserialize(from)?.into_iter();
        Ok(entries
            .map(|(key, value)| (key, value.into_vec()))
            .collect())
    }
}
