//! The container runtimes that prun knows, and what their options mean for a rank.

use std::ffi::OsStr;

use super::isolation::Private;
use crate::variables::{Table, matches};
use Effect::{Isolates, Shares};

const VARIABLES: Private = Private::VARIABLES;
const NETWORK: Private = Private::NETWORK;
const DEV_SHM: Private = Private::DEV_SHM;
const PIDS: Private = Private::PROCESS_IDS;
const USERS: Private = Private::USERS;
const EVERYTHING: Private = VARIABLES.and(NETWORK).and(DEV_SHM).and(PIDS);

/// One row of [`RUNTIMES`]. Its lists are words between spaces, and may hold `*`.
pub(super) struct Runtime {
    pub(super) name: &'static str,
    /// The subcommands that run a program, if it has subcommands.
    commands: &'static str,
    /// How many values an option takes, unless it is among the `exceptions`.
    values: usize,
    exceptions: &'static [(usize, &'static str)],
    by_default: Private,
    /// These apply in order. An option with a value is written `--name=value`, and a variable that
    /// acts as an option `$NAME`.
    effects: &'static [(Effect, &'static str)],
    pub(super) variables: Variables,
    pub(super) descriptors: Descriptors,
    /// What to do so that ranks share the host's network, `/dev/shm` and process ids.
    pub(super) remedy: &'static str,
}

#[derive(Clone, Copy)]
enum Effect {
    Isolates(Private),
    Shares(Private),
}

/// The way for a variable into a container that starts without the rank's own.
#[derive(Clone, Copy)]
pub(super) enum Variables {
    /// It needs none.
    Kept,
    /// The runtime takes a copy whose name has one of these prefixes.
    Prefixed(&'static [&'static str]),
    /// The option `--env NAME` takes the value from the runtime's own environment.
    Named,
    /// The option `--args` reads further options from a descriptor, and so hides their values.
    FromDescriptor,
}

/// What becomes of a descriptor that the runtime inherits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Descriptors {
    Kept,
    /// Descriptor 3 is kept with this option.
    KeptWith(&'static str),
    Closed,
}

/// Apptainer's options that keep it from reading the values of variables as a shell would.
pub(super) const NO_EVAL: &str =
    "--no-eval --compat $*_NO_EVAL $APPTAINER_COMPAT $SINGULARITY_COMPAT";
pub(super) const PREFIXES: [&str; 2] = ["APPTAINERENV_", "SINGULARITYENV_"];

const APPTAINER: Runtime = Runtime {
    name: "apptainer",
    commands: "exec run shell",
    values: 0,
    exceptions: &[(
        1,
        "-B -H -S -W -o -s --add-caps --app --apply-cgroups --authfile --bind --blkio-* --cdi-dirs \
         --containlibs --cpu* --cwd --device --dmtcp-* --dns --docker-host --docker-password \
         --docker-username --drop-caps --env --env-file --fusemount --home --hostname --memory* \
         --mount --netns-path --network* --no-env --no-mount --overlay --pem-path --pids-limit \
         --pwd --runscript-timeout --scratch --security --shell --tmpdir --workdir",
    )],
    by_default: Private::NOTHING,
    effects: &[
        (Isolates(VARIABLES), "-e --cleanenv $*_CLEANENV"),
        (Isolates(DEV_SHM), "-c --contain $*_CONTAIN"),
        (
            Isolates(VARIABLES.and(DEV_SHM).and(PIDS)),
            "-C --containall --compat $*_CONTAINALL $APPTAINER_COMPAT $SINGULARITY_COMPAT",
        ),
        (Isolates(PIDS), "-p --pid $APPTAINER_PID $SINGULARITY_PID"),
        (
            Isolates(NETWORK),
            "-n --net --network=* --netns-path=* $APPTAINER_NET $SINGULARITY_NET",
        ),
        (
            Isolates(USERS),
            "-u --userns -f --fakeroot $*_USERNS $*_FAKEROOT",
        ),
        (Shares(PIDS), "--no-pid"),
        (Shares(DEV_SHM), "-B=*/dev/shm* --bind=*/dev/shm*"),
        (Shares(USERS.and(PIDS).and(DEV_SHM)), "--sharens $*_SHARENS"),
    ],
    variables: Variables::Prefixed(&[PREFIXES[0]]),
    descriptors: Descriptors::Kept,
    remedy: "leave out --contain, --containall, --compat, --pid and --net",
};

const PODMAN: Runtime = Runtime {
    name: "podman",
    commands: "run",
    values: 1,
    exceptions: &[(
        0,
        "-P -d -i -q -t --detach --disable-content-trust --env-host --http-proxy --init \
         --interactive --no-* --oom-kill-disable --passwd --privileged --publish-all --quiet \
         --read-only* --replace --rm --rmi --rootfs --sig-proxy --tls-verify --tty --unsetenv-all",
    )],
    by_default: EVERYTHING,
    effects: &[
        (Shares(VARIABLES), "--env-host"),
        (Shares(NETWORK), "--network=host --net=host"),
        (
            Shares(DEV_SHM),
            "--ipc=host -v=/dev/shm:* --volume=/dev/shm:*",
        ),
        (Shares(PIDS), "--pid=host"),
        (Isolates(USERS), "--userns=* --uidmap=*"),
        (Shares(USERS), "--userns=host"),
    ],
    variables: Variables::Named,
    descriptors: Descriptors::KeptWith("--preserve-fds=1"),
    remedy: "add --network=host --ipc=host --pid=host",
};

#[rustfmt::skip]
static RUNTIMES: [Runtime; 7] = [
    APPTAINER,
    // Apptainer has this name too, and remarks on a variable that has only the older prefix.
    Runtime { name: "singularity", variables: Variables::Prefixed(&PREFIXES), ..APPTAINER },
    PODMAN,
    Runtime { name: "docker", descriptors: Descriptors::Closed, ..PODMAN },
    Runtime {
        name: "enroot",
        commands: "start",
        values: 0,
        exceptions: &[(1, "-c -e -m --conf --env --mount --rc")],
        by_default: VARIABLES.and(USERS),
        effects: &[
            (Isolates(NETWORK), "--net $ENROOT_UNSHARE_NET"),
            (Isolates(DEV_SHM), "--ipc $ENROOT_UNSHARE_IPC"),
            (Isolates(PIDS), "--pid $ENROOT_UNSHARE_PID"),
        ],
        variables: Variables::Named,
        descriptors: Descriptors::Closed,
        remedy: "leave out --net, --ipc and --pid",
    },
    Runtime {
        name: "bwrap",
        commands: "",
        values: 1,
        exceptions: &[
            (0, "--unshare-* --share-net --clearenv --new-session --die-with-parent --as-pid-1 \
                 --disable-userns --assert-userns-disabled --level-prefix"),
            (2, "--*bind --*bind-try --*bind-data --*bind-fd --chmod --file --setenv --symlink"),
            (3, "--overlay"),
        ],
        by_default: DEV_SHM.and(USERS),
        effects: &[
            (Isolates(VARIABLES), "--clearenv"),
            (Isolates(NETWORK), "--unshare-net --unshare-all"),
            (Shares(NETWORK), "--share-net"),
            (Isolates(PIDS), "--unshare-pid --unshare-all"),
            (Shares(DEV_SHM), "--bind=/ --dev-bind=/ --bind=/dev --dev-bind=/dev"),
            (Isolates(DEV_SHM), "--dev=/dev --tmpfs=/dev/shm"),
            (Shares(DEV_SHM), "--bind=/dev/shm --dev-bind=/dev/shm"),
        ],
        variables: Variables::FromDescriptor,
        descriptors: Descriptors::Kept,
        remedy: "leave out --unshare-net and --unshare-pid, and bind /dev/shm",
    },
    Runtime {
        name: "unshare",
        commands: "",
        values: 0,
        exceptions: &[(1, "-G -R -S -w --propagation --root --setgid --setgroups --setuid --wd")],
        by_default: Private::NOTHING,
        effects: &[
            (Isolates(NETWORK), "-n --net"),
            (Isolates(PIDS), "-p --pid"),
            (Isolates(USERS), "-U -c -r --user --map-*"),
        ],
        variables: Variables::Kept,
        descriptors: Descriptors::Kept,
        remedy: "leave out --net and --pid",
    },
];

fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|it| matches(it, word.as_ref()))
}

/// One command that starts a container.
pub(super) struct Invocation {
    pub(super) runtime: &'static Runtime,
    /// Its options, and the variables that act as options, in the form of [`Runtime::effects`].
    options: Vec<String>,
    /// The index of the word before which further options take effect, and give way to the user's.
    pub(super) room: usize,
    /// Whether the options end at a shell's variable, which may hold more of them.
    is_cut_short: bool,
}

impl Invocation {
    /// Reads a command, if its first word is a runtime that is to run a program.
    pub(super) fn read(words: &[&str], variables: &Table) -> Option<Self> {
        let name = words.first()?.rsplit('/').next()?;
        let runtime = RUNTIMES.iter().find(|runtime| runtime.name == name)?;
        let mut at = runtime.first_option(words)?;
        let (mut options, mut room) = (Runtime::switched_on(variables), at);
        while let Some(word) = words
            .get(at)
            .filter(|it| it.starts_with('-') && **it != "--")
        {
            at += 1 + runtime.read_option(word, &words[at + 1..], &mut options);
            // bubblewrap acts on its options in order.
            room = if *word == "--clearenv" { at } else { room };
        }
        Some(Self {
            runtime,
            options,
            room,
            is_cut_short: words.get(at).is_some_and(|word| word.starts_with('$')),
        })
    }

    pub(super) fn is_docker(&self) -> bool {
        self.runtime.name == "docker"
    }

    pub(super) fn has(&self, list: &str) -> bool {
        self.options.iter().any(|option| is_among(list, option))
    }

    /// Returns what the container has to itself. `besides` is known from the installation.
    pub(super) fn private(&self, besides: Private) -> Private {
        let effects = self
            .runtime
            .effects
            .iter()
            .filter(|(_, list)| self.has(list));
        let mut start = self.runtime.by_default.and(besides);
        // A job that works must not be slowed down for a default that unseen options may change.
        if self.is_cut_short {
            start = start.without(NETWORK.and(DEV_SHM).and(PIDS));
        }
        effects.fold(start, |private, (effect, _)| match *effect {
            Isolates(more) => private.and(more),
            Shares(less) => private.without(less),
        })
    }
}

impl Runtime {
    /// Returns the index of the word after the subcommand. Only options may come before that.
    fn first_option(&self, words: &[&str]) -> Option<usize> {
        if self.commands.is_empty() {
            return Some(1);
        }
        let is_global = |at: usize| {
            let may_be_value = words[at - 1].starts_with('-') && words[at] != "compose";
            words[at].starts_with('-') || may_be_value || words[at] == "container"
        };
        let is_command = |at: usize| is_among(self.commands, words[at]);
        let at = (1..words.len()).find(|&at| is_command(at) || !is_global(at))?;
        is_command(at).then_some(at + 1)
    }

    /// Returns the runtimes' variables that are switched on, each as `$NAME`.
    fn switched_on(variables: &Table) -> Vec<String> {
        let is_off = |value: &OsStr| {
            let words = ["", "0", "n", "no", "false"];
            words.iter().any(|word| value.eq_ignore_ascii_case(word))
        };
        let on = variables.iter().filter(|(_, value)| !is_off(value));
        let names = on.filter_map(|(name, _)| name.to_str());
        let is_ours = |name: &&str| is_among("APPTAINER_* SINGULARITY_* ENROOT_*", name);
        names
            .filter(is_ours)
            .map(|name| format!("${name}"))
            .collect()
    }

    fn values_of(&self, option: &str) -> usize {
        let exception = self
            .exceptions
            .iter()
            .find(|(_, list)| is_among(list, option));
        exception.map_or(self.values, |&(values, _)| values)
    }

    /// Adds the options of one word, and returns how many of the `next` words are its values.
    fn read_option(&self, word: &str, next: &[&str], options: &mut Vec<String>) -> usize {
        let mut last = word.to_owned();
        if word.starts_with("--") && word.contains('=') {
            options.push(last);
            return 0;
        } else if !word.starts_with("--") {
            // One word may hold several letters, and then the value of the last.
            for (at, letter) in word.char_indices().skip(1) {
                let rest = &word[at + letter.len_utf8()..];
                last = format!("-{letter}");
                if rest.is_empty() {
                    break;
                } else if self.values_of(&last) > 0 {
                    options.push(format!("{last}={}", rest.trim_start_matches('=')));
                    return 0;
                }
                options.push(last.clone());
            }
        }
        let values = self.values_of(&last).min(next.len());
        options.push(match next.first().filter(|_| values > 0) {
            Some(value) => format!("{last}={value}"),
            None => last,
        });
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Option<Invocation> {
        let words: Vec<_> = line.split(' ').collect();
        let (set, words) = words.split_at(words.iter().take_while(|it| it.contains('=')).count());
        let pairs = set.iter().filter_map(|it| it.split_once('='));
        let variables = pairs.map(|(name, value)| (name.into(), value.into()));
        Invocation::read(words, &variables.collect())
    }

    #[test]
    fn options_count_up_to_the_image() {
        let nothing = Private::NOTHING;
        for (line, private) in [
            ("apptainer exec a.sif bash -c x", nothing),
            ("apptainer run --nv a.sif -e --net", nothing),
            ("/opt/bin/apptainer -q exec -B /a -e a.sif app", VARIABLES),
            ("singularity exec -ceB/dev/shm a.sif app", VARIABLES),
            (
                "apptainer exec --compat --no-pid a.sif app",
                VARIABLES.and(DEV_SHM),
            ),
            ("APPTAINER_CLEANENV=1 apptainer exec a.sif app", VARIABLES),
            (
                "APPTAINER_CLEANENV=false APPTAINER_NO_PID=1 apptainer exec a app",
                nothing,
            ),
            ("podman run --rm -it image app --network=host", EVERYTHING),
            (
                "podman --root /r container run --net host -v /a:/a --ipc=host image",
                VARIABLES.and(PIDS),
            ),
            (
                "docker run --network=host --ipc host --pid=host image",
                VARIABLES,
            ),
            (
                "enroot start -m a:b --net name app --ipc",
                VARIABLES.and(USERS).and(NETWORK),
            ),
            ("bwrap --dev-bind / / --tmpfs /tmp app --clearenv", USERS),
            (
                "bwrap --unshare-all --share-net --dev /dev app",
                USERS.and(PIDS).and(DEV_SHM),
            ),
            ("podman run --rm $OPTIONS image", VARIABLES),
            ("unshare -rn app -p", USERS.and(NETWORK)),
            ("bwrap --setenv", USERS.and(DEV_SHM)),
        ] {
            assert_eq!(read(line).unwrap().private(nothing), private, "{line}");
        }
        for line in [
            "podman",
            "podman images run",
            "docker -D compose run service",
            "apptainer pull exec",
            "app podman run",
        ] {
            assert!(read(line).is_none(), "{line}");
        }
    }

    #[test]
    fn further_options_go_first_or_after_the_clearing() {
        assert_eq!(read("podman --root /r run --rm image").unwrap().room, 4);
        let line = "bwrap --setenv A 1 --clearenv --setenv B 2 app --clearenv";
        assert_eq!(read(line).unwrap().room, 5);
    }
}
