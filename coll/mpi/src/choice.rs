//! What the user has asked for.

use prun_coll::Kind;
use prun_transport::settings::{Setting, Settings, parse_bool};

/// Set by the launcher.
const MODE: &str = "PRUN_ACCELERATE";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Quiet,
    Report,
    Verify,
    Tune,
}

impl Mode {
    pub(crate) const ALL: [Self; 4] = [Self::Quiet, Self::Report, Self::Verify, Self::Tune];

    /// `None` if the layer is to keep out altogether.
    pub(crate) fn from_environment() -> Result<Option<Self>, String> {
        let text = std::env::var_os(MODE).unwrap_or_default();
        match text.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" => Ok(Some(Self::Quiet)),
            "report" => Ok(Some(Self::Report)),
            "verify" => Ok(Some(Self::Verify)),
            "tune" => Ok(Some(Self::Tune)),
            other => parse_bool(other)
                .map(|on| on.then_some(Self::Quiet))
                .map_err(|_| format!("{MODE}={other}: expected yes, no, tune, report or verify")),
        }
    }
}

/// The collectives that may be taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Chosen {
    /// A bit for each.
    pub(crate) kinds: u16,
    /// Whether they are taken also where the host may be faster.
    pub(crate) always: bool,
}

pub(crate) fn setting(name: &str) -> &'static Setting {
    let found = prun_coll::SETTINGS.iter().find(|it| it.name == name);
    found.expect("it is in the collectives' table")
}

/// Whether buffers may lie on a device.
pub(crate) fn may_use_devices(settings: &Settings) -> bool {
    // HCOLL's name for it says nothing of the buffers that the MPI itself is given.
    let own = Setting {
        aliases: &[],
        ..*setting("PRUN_COLL_GPU")
    };
    parse_bool(&settings.get(&own).text).unwrap_or(true)
}

impl Chosen {
    pub(crate) fn has(self, kind: Kind) -> bool {
        self.kinds >> kind as u16 & 1 != 0
    }

    pub(crate) fn load(settings: &Settings, notes: &mut Vec<String>) -> Result<Self, String> {
        settings
            .parse(setting("PRUN_COLL_ACCELERATE"), |text| {
                Self::parse(text, notes)
            })
            .map_err(|error| error.to_string())
    }

    fn parse(text: &str, notes: &mut Vec<String>) -> Result<Self, String> {
        let text = text.to_ascii_lowercase().replace('-', "_");
        let (list, excludes) = match text.as_str() {
            "auto" => ("", true),
            text => text
                .strip_prefix('^')
                .map_or((text, false), |list| (list, true)),
        };
        let named = |word: &str| Kind::all().find(|&kind| kind.mpi_name() == word);
        let mut kinds = 0;
        for word in list.split([',', ' ']).filter(|word| !word.is_empty()) {
            let word = word.strip_prefix("mpi_").unwrap_or(word);
            let blocking = word.strip_suffix("_init").or(word.strip_prefix('i'));
            match (word, named(word)) {
                (_, Some(kind)) => kinds |= 1 << kind as u16,
                ("all", _) => kinds = u16::MAX,
                ("none", _) => {}
                ("alltoallw", _) => notes.push(format!("{word} is always left to the MPI")),
                _ if blocking.and_then(named).is_some() => notes.push(format!(
                    "{word} has no effect in the list of collectives; {} stands for all its forms",
                    blocking.unwrap_or(word)
                )),
                _ => {
                    let all: Vec<_> = Kind::all().map(Kind::mpi_name).collect();
                    return Err(format!(
                        "there is no collective {word:?}; write auto, all, none, or some of {}",
                        all.join(", ")
                    ));
                }
            }
        }
        Ok(Self {
            kinds: if excludes { !kinds } else { kinds },
            always: !excludes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_choose_and_exclude() {
        let mut notes = Vec::new();
        let mut parse = |text| Chosen::parse(text, &mut notes);
        let names = |chosen: Chosen| {
            let kinds = Kind::all().filter(|&kind| chosen.has(kind));
            (kinds.map(Kind::mpi_name).collect::<Vec<_>>(), chosen.always)
        };
        assert_eq!(
            names(parse("MPI_Reduce_scatter, bcast,igather").unwrap()),
            (vec!["bcast", "reduce_scatter"], true)
        );
        let (rest, always) = names(parse("^allreduce").unwrap());
        assert!(rest.len() == 15 && !rest.contains(&"allreduce") && !always);
        assert_eq!(parse("auto"), parse("^none"));
        assert_eq!(names(parse("all").unwrap()).0.len(), Kind::COUNT);
        assert!(parse("alreduce").unwrap_err().contains("\"alreduce\""));
        assert_eq!(
            notes,
            ["igather has no effect in the list of collectives; gather stands for all its forms"]
        );
    }
}
