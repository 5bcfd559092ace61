//! What the ranks agree on in `MPI_Init`. It takes one short allreduce, however large the job is.

use std::ffi::c_int;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io;
use std::path::PathBuf;

use prun_coll::tuning::file;
use prun_transport::settings::{self, Settings};

use crate::choice::{self, Chosen, Mode};
use crate::host::Host;
use crate::machine::{self, Gpu};
use crate::say;
use crate::table::Table;

/// The exit status for a bad setting, as prun's own.
const BAD_SETTING: c_int = 2;
/// Open MPI's switches for other libraries of collectives.
const SHADOWED: [&str; 2] = ["coll_hcoll_enable", "coll_ucc_enable"];

/// A number of 31 bits that is the same in every process with this build of the library.
pub(crate) fn digest(value: impl Hash) -> c_int {
    (BuildHasherDefault::<DefaultHasher>::default().hash_one(value) >> 33) as c_int
}

/// One rank's view at first, and then the job's. Rank 0's wishes hold for all.
pub(crate) struct Agreement {
    pub(crate) mode: Mode,
    pub(crate) chosen: Chosen,
    /// Whether any rank has a fabric, and the most awkward GPU that any has.
    pub(crate) has_fabric: bool,
    pub(crate) gpu: Gpu,
    /// Whether every rank can take non-blocking calls.
    pub(crate) is_nonblocking: bool,
    /// Rank 0's table and its file, which the others do not have yet; and how many shapes it has.
    pub(crate) table: Table,
    pub(crate) table_path: Option<PathBuf>,
    pub(crate) table_len: usize,
    pub(crate) settings: Settings,
}

/// The stored table and its file. One that cannot be read is passed over, but never overwritten.
fn read_table(
    settings: &Settings,
    mode: Mode,
    mpi: &str,
    notes: &mut Vec<String>,
) -> Result<(Table, Option<PathBuf>), String> {
    let setting = choice::setting("PRUN_COLL_ACCELERATE_TABLE");
    let Some((path, is_named)) = file::path(settings, setting, "accelerate.toml") else {
        return match mode {
            Mode::Tune => Err(format!(
                "--accelerate=tune has nowhere to store its table; set {} to a file",
                setting.name
            )),
            _ => Ok((Table::new(), None)),
        };
    };
    let read = file::check_named(&path, is_named && mode != Mode::Tune);
    let table = match read.and_then(|()| Table::read(&path, mpi)) {
        Ok(table) => table,
        Err(error) if mode == Mode::Tune => {
            return Err(format!(
                "{error}; mend or remove it, or name another in {}",
                setting.name
            ));
        }
        Err(error) => {
            notes.push(format!(
                "passing over the table of --accelerate=tune, {error}"
            ));
            Table::new()
        }
    };
    Ok((table, Some(path)))
}

pub(crate) fn complain_of_absence() {
    say(format_args!(
        "libprun_mpi.so has waited 10 s for the other ranks in MPI_Init; it waits for ever if one lacks \
         the library, as a static program does, or one whose wrapper drops LD_PRELOAD"
    ));
}

impl Agreement {
    /// This rank's view. `mpi` is the host's version.
    pub(crate) fn here(
        mode: Mode,
        rank: usize,
        mpi: &str,
        is_nonblocking: bool,
        notes: &mut Vec<String>,
    ) -> Result<Self, String> {
        let settings = Settings::load().map_err(|error| error.to_string())?;
        let is_on = |switch: &str| {
            let value = settings.variable(&format!("OMPI_MCA_{switch}"));
            value.is_some_and(|value| settings::parse_bool(value) == Ok(true))
        };
        for switch in SHADOWED.into_iter().filter(|switch| is_on(switch)) {
            notes.push(format!(
                "{switch} applies only to the calls that --accelerate passes on"
            ));
        }
        let mut chosen = Chosen::load(&settings, notes)?;
        if is_on("mpi_ft_enable") {
            chosen.kinds = 0;
            notes.push("not accelerating: with mpi_ft_enable, only the MPI's own collectives notice a revoked communicator".into());
        }
        if rank == 0 && mode == Mode::Tune && chosen.always {
            return Err("--accelerate=tune has nothing to decide while PRUN_COLL_ACCELERATE lists the collectives to take; unset it".into());
        }
        let (table, table_path) = match rank {
            0 => read_table(&settings, mode, mpi, notes)?,
            _ => (Table::new(), None),
        };
        Ok(Self {
            mode,
            chosen,
            has_fabric: machine::has_fabric(),
            gpu: if choice::may_use_devices(&settings) {
                Gpu::loaded()
            } else {
                Gpu::None
            },
            is_nonblocking,
            table_len: table.len(),
            table,
            table_path,
            settings,
        })
    }

    /// Makes the job's view of each rank's `own`. A bad setting on any rank ends the job.
    pub(crate) fn reach(host: &Host, rank: usize, own: Result<Self, String>) -> io::Result<Self> {
        let version = i64::from(digest(env!("CARGO_PKG_VERSION")));
        let refusal = if own.is_err() {
            -(rank as i64)
        } else {
            i64::MIN
        };
        // All releases keep the length, and the meaning of the first two words.
        let mut words = [0; 16];
        words[..3].copy_from_slice(&[version, -version, refusal]);
        if let Ok(own) = &own {
            let Chosen { kinds, always } = own.chosen;
            let wishes = [
                own.mode as i64,
                kinds.into(),
                always.into(),
                own.table_len as i64,
            ];
            let found = [
                own.has_fabric.into(),
                own.gpu as i64,
                (!own.is_nonblocking).into(),
            ];
            words[3..7].copy_from_slice(&wishes.map(|it| it * i64::from(rank == 0)));
            words[7..10].copy_from_slice(&found);
        }
        let all = host.allreduce_watched(host.world, host.max, &words, complain_of_absence)?;
        if all[0] != -all[1] {
            return Err(io::Error::other(
                "the ranks have different versions of libprun_mpi.so",
            ));
        }
        match own {
            Ok(own) if all[2] == i64::MIN => Ok(Self {
                mode: Mode::ALL[all[3] as usize],
                chosen: Chosen {
                    kinds: all[4] as u16,
                    always: all[5] != 0,
                },
                table_len: all[6] as usize,
                has_fabric: all[7] != 0,
                gpu: Gpu::ALL[all[8] as usize],
                is_nonblocking: all[9] == 0,
                ..own
            }),
            own => {
                if let (Err(why), true) = (own, all[2] == refusal) {
                    say(format_args!("{why}"));
                }
                // The message comes before anyone's abort.
                host.allreduce(host.world, host.max, &[0])?;
                host.abort(BAD_SETTING)
            }
        }
    }
}
