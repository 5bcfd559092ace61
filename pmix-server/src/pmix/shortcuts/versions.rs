//! Lists the releases of libpmix on which each short cut has been tried.

use Shortcut::*;

/// A short cut, which has the module of its name, unless its comment says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shortcut {
    UnixListener,
    /// Clients' requests are read, and [lost ranks](super::lost_ranks) are taken out of collectives.
    RequestParser,
    ProgressThread,
    SharedStore,
    StoreTrimming,
    TopologyCopies,
    /// The fence's upcall frees its data. The standard does not say who does, and a wrong guess
    /// would free it twice, so this needs a release that was tried and not only its series.
    FreeFenceData,
}

/// These keep other users out and wrong results away, so they are taken on every release.
const SAFEGUARDS: [Shortcut; 2] = [UnixListener, RequestParser];

/// The releases that share their first two numbers.
struct Series {
    number: [u32; 2],
    /// The last numbers of the releases that were tried.
    tried: &'static [u32],
    shortcuts: &'static [Shortcut],
}

#[rustfmt::skip]
const TABLE: [Series; 6] = [
    Series { number: [4, 0], tried: &[0], shortcuts: &[
        UnixListener, RequestParser, ProgressThread,
    ] },
    Series { number: [4, 2], tried: &[2], shortcuts: &[
        UnixListener, RequestParser, ProgressThread, SharedStore, StoreTrimming, TopologyCopies, FreeFenceData,
    ] },
    Series { number: [5, 0], tried: &[6, 7, 8], shortcuts: &[
        UnixListener, RequestParser, ProgressThread, SharedStore, TopologyCopies, FreeFenceData,
    ] },
    Series { number: [6, 0], tried: &[0], shortcuts: &[
        UnixListener, RequestParser, ProgressThread, SharedStore, TopologyCopies,
    ] },
    Series { number: [6, 1], tried: &[0], shortcuts: &[
        UnixListener, RequestParser, ProgressThread, SharedStore, TopologyCopies,
    ] },
    Series { number: [7, 0], tried: &[0], shortcuts: &[
        UnixListener, RequestParser, ProgressThread, SharedStore, TopologyCopies,
    ] },
];

/// The three numbers of a release. The default is an unknown release, which allows only the [`SAFEGUARDS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Version(pub(crate) [u32; 3]);

impl Version {
    /// Reads a text such as `OpenPMIx 4.2.2 (PMIx Standard: ...)`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let parts = text.split(|c: char| !c.is_ascii_digit());
        let numbers: Vec<_> = parts.filter_map(|digits| digits.parse().ok()).collect();
        numbers.first_chunk().copied().map(Self)
    }

    pub(crate) fn allows(self, shortcut: Shortcut) -> bool {
        let [number @ .., patch] = self.0;
        SAFEGUARDS.contains(&shortcut)
            || TABLE.iter().any(|series| {
                series.number == number
                    && series.shortcuts.contains(&shortcut)
                    && (shortcut != FreeFenceData || series.tried.contains(&patch))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_cuts_are_taken_by_series() {
        let allows = |text, shortcut| Version::parse(text).unwrap_or_default().allows(shortcut);
        assert!(allows("OpenPMIx 4.2.2 (PMIx Standard: 4.2)", FreeFenceData));
        assert!(allows("OpenPMIx 5.0.9a1", UnixListener));
        assert!(!allows("OpenPMIx 5.0.9a1", FreeFenceData));
        for text in ["OpenPMIx 5.1.0", "OpenPMIx 8.0.0", "another library"] {
            assert!(
                TABLE[1]
                    .shortcuts
                    .iter()
                    .all(|&it| allows(text, it) == matches!(it, UnixListener | RequestParser)),
                "{text}"
            );
        }
    }

    #[test]
    fn the_manual_shows_the_table() {
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/internals/wire-up.md");
        let manual = std::fs::read_to_string(manual).unwrap();
        let row = |cell: &dyn Fn(&Series) -> String| {
            format!(
                " | {} |",
                crate::util::joined(TABLE.iter().map(cell), " | ")
            )
        };
        let heading = row(&|Series {
                                number: [a, b],
                                tried,
                                ..
                            }| {
            crate::util::joined(tried.iter().map(|c| format!("{a}.{b}.{c}")), ", ")
        });
        let mut lines = manual
            .lines()
            .skip_while(|line| !line.ends_with(&heading))
            .skip(2);
        for shortcut in TABLE[1].shortcuts {
            let cells = row(&|it| {
                if it.shortcuts.contains(shortcut) {
                    "yes"
                } else {
                    "no"
                }
                .into()
            });
            assert!(
                lines.next().is_some_and(|line| line.ends_with(&cells)),
                "{shortcut:?}"
            );
        }
    }
}
