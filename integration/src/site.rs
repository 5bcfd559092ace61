//! The places where a test's body can run.

use std::cell::Cell;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, thread};

use crate::command::{Cmd, cmd};
use crate::needs::{SKIPPED, debian_root, have, have_command, have_root, say};
use crate::paths::{checkout, peers, profile_dir, script, text};

/// Tells the second run of a test which of its bodies to run.
const BODY: &str = "TEST_BODY";
/// Printed when a body returns, so that a run which never reached it cannot pass.
const FINISHED: &str = "the body finished";
/// Variables through which the caller's own settings or job would reach the tests.
const FOREIGN: [&str; 10] = [
    "PRUN_", "SLURM_", "PBS_", "LSB_", "OMPI_", "PMI", "PRTE_", "HYDRA_", "I_MPI_", "UCX_",
];

static AS_USER: AtomicBool = AtomicBool::new(false);

thread_local! {
    static BODIES_MET: Cell<usize> = const { Cell::new(0) };
}

#[derive(PartialEq)]
enum Kind {
    Host,
    Isolated,
    Cluster(usize),
    Guest,
}

/// A place to run a test's body. All but [`Site::host`] have a private network.
#[must_use]
pub struct Site {
    kind: Kind,
    options: Vec<String>,
    /// The Debian release whose files the site has, if not the machine's own.
    suite: Option<&'static str>,
    as_user: bool,
    seconds: u64,
}

impl Site {
    fn new(kind: Kind) -> Self {
        Self {
            kind,
            options: Vec::new(),
            suite: None,
            as_user: false,
            seconds: 300,
        }
    }

    /// This machine as it is, for tests that open no socket. Needs no root.
    pub fn host() -> Self {
        Self::new(Kind::Host)
    }

    /// Private network, process and mount namespaces: see `bin/isolated`.
    pub fn isolated() -> Self {
        Self::new(Kind::Isolated)
    }

    /// The head of a cluster with nodes `n1`, `n2` and so on: see `bin/cluster`.
    pub fn cluster(nodes: usize) -> Self {
        Self::new(Kind::Cluster(nodes))
    }

    /// An emulated machine with two Soft-RoCE devices: see `bin/guest`. It is slow, so compile
    /// programs before [`Site::run`].
    pub fn guest() -> Self {
        Self::new(Kind::Guest)
    }

    /// Passes options to the site's script, such as `["--cpus", "numa"]`.
    pub fn options(mut self, options: impl IntoIterator<Item: Into<String>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// Runs Slurm on the cluster.
    pub fn slurm(self) -> Self {
        self.options(["--slurm"])
    }

    /// Runs Slurm with cgroup v2 on the cluster, whose nodes have 4 cores of 2 threads. The whole
    /// cluster then runs on the emulated machine, and takes minutes to start.
    pub fn slurm_with_cgroups(self) -> Self {
        self.slurm().options(["--cgroups"])
    }

    /// Gives the site the files of another Debian release: see `bin/debian-root`. There is no
    /// compiler there, so compile programs before [`Site::run`].
    pub fn debian(mut self, suite: &'static str) -> Self {
        self.suite = Some(suite);
        self
    }

    /// Runs the body's commands [as the user](Cmd::as_user). The body itself remains root.
    pub fn as_user(mut self) -> Self {
        self.as_user = true;
        self
    }

    /// Sets how long the whole body may take, in place of five minutes.
    pub fn deadline(mut self, seconds: u64) -> Self {
        self.seconds = seconds;
        self
    }

    /// Whether this is a test's second run, inside a site.
    pub fn is_entered() -> bool {
        env::var_os(BODY).is_some()
    }

    /// Runs the body in this site, or [`skip`](crate::skip)s it if the machine cannot make one.
    ///
    /// The calling test starts again there from its first line, so whatever precedes this call
    /// happens twice. Call it from the test's own thread, as often as needed.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) {
        let number = BODIES_MET.replace(BODIES_MET.get() + 1).to_string();
        match env::var(BODY) {
            Ok(wanted) if wanted == number => {
                AS_USER.store(self.as_user, Ordering::Relaxed);
                // The first run reports a failure; this one need only say what it was.
                if catch_unwind(AssertUnwindSafe(body)).is_err() {
                    process::exit(1);
                }
                say(FINISHED);
                process::exit(0);
            }
            Ok(_) => {}
            Err(_) if self.possible() => self.enter(&number),
            Err(_) => {}
        }
    }

    fn has_option(&self, name: &str) -> bool {
        self.options.iter().any(|option| option == name)
    }

    #[track_caller]
    fn possible(&self) -> bool {
        let slurm = self.has_option("--slurm");
        if self.kind == Kind::Guest || self.has_option("--cgroups") {
            let ready = cmd(script("guest")).arg("--ready").run().status == 0;
            if !have(
                ready,
                "the emulated machine (integration/bin/guest --fetch)",
            ) {
                return false;
            }
        }
        if let Some(suite) = self.suite {
            return have_root() && debian_root(suite).is_some();
        }
        match self.kind {
            Kind::Host | Kind::Guest => true,
            Kind::Isolated => have_root() && have_command("ip"),
            Kind::Cluster(_) => {
                have_root()
                    && have_command("ip")
                    && have_command("sshd")
                    && (!slurm || have_command("slurmctld"))
            }
        }
    }

    #[track_caller]
    fn enter(&self, number: &str) {
        let scratch = tempfile::Builder::new().prefix("t").tempdir().unwrap();
        let root = text(&scratch.path().canonicalize().unwrap());
        for (name, mode) in [("", 0o755), ("work", 0o777), ("tmp", 0o1777)] {
            let folder = format!("{root}/{name}");
            fs::create_dir_all(&folder).unwrap();
            fs::set_permissions(folder, fs::Permissions::from_mode(mode)).unwrap();
        }
        let path = format!("{}:{}", profile_dir(), env::var("PATH").unwrap_or_default());
        let outcome = self
            .entrance(&root)
            .with(|command| {
                command.current_dir(format!("{root}/work"));
                // Cargo's search path would hide a library that cannot be found without it.
                command.env_remove("LD_LIBRARY_PATH");
                for (name, _) in env::vars_os() {
                    if FOREIGN
                        .iter()
                        .any(|prefix| name.to_string_lossy().starts_with(prefix))
                    {
                        command.env_remove(name);
                    }
                }
            })
            .env("TMPDIR", format!("{root}/tmp"))
            .env("GUEST_TIMEOUT", self.seconds.to_string())
            // Given as arguments, since the guest passes on few variables.
            .arg(format!("{BODY}={number}"))
            .arg(format!("PATH={path}"))
            .arg(format!("CI={}", env::var("CI").unwrap_or_default()))
            .arg(format!("TEST_PEERS={}", peers()))
            .arg(format!("XDG_CONFIG_HOME={root}/config"))
            .args(["PRUN_SITE_CONFIG=", "RUST_BACKTRACE=0"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", "--nocapture", "--include-ignored", "--quiet"])
            .arg(thread::current().name().expect("the test's own thread"))
            .deadline(self.seconds + 10)
            .run();
        outcome
            .stderr
            .lines()
            .filter(|line| line.starts_with(SKIPPED))
            .for_each(say);
        print!("{}", outcome.stdout);
        assert!(
            outcome.status == 0 && outcome.stderr.contains(FINISHED),
            "the body failed with status {}:\n{}",
            outcome.status,
            outcome.stderr
        );
    }

    /// The command that runs `env` in the site.
    fn entrance(&self, scratch: &str) -> Cmd {
        let start = |name| [vec![script(name)], self.options.clone()].concat();
        let shares: Vec<_> = reachable(scratch)
            .into_iter()
            .flat_map(|path| ["--share".into(), path])
            .collect();
        let in_root = match self.suite {
            Some(suite) => [&[script("in-root")], &shares[..], &[suite.into()]].concat(),
            None => Vec::new(),
        };
        let words = |words: &[&str]| words.iter().map(|&word| word.to_owned()).collect();
        let mut line: Vec<String> = match self.kind {
            Kind::Host => in_root,
            Kind::Isolated => [in_root, start("isolated"), shares].concat(),
            Kind::Cluster(n) => {
                let nodes = words(&[&n.to_string(), "--"]);
                [in_root, start("cluster"), shares, nodes].concat()
            }
            Kind::Guest => [start("guest"), words(&["--"]), in_root].concat(),
        };
        if self.has_option("--cgroups") {
            let peers = format!("TEST_PEERS={}", peers());
            let guest = [&script("guest"), "--cpus", "smt", "--", "env", &peers];
            line = [words(&guest), line].concat();
        }
        line.push("env".into());
        let entrance = cmd(&line[0]).args(&line[1..]);
        // Signals that nohup or a shell's `&` has left ignored would stay so in prun and its ranks.
        entrance.arg("--default-signal")
    }
}

/// What the unprivileged account must reach. The checkout's own folder may be closed to it.
fn reachable(scratch: &str) -> Vec<String> {
    let mut paths: Vec<_> = fs::read_dir(checkout())
        .unwrap()
        .map(|entry| text(&entry.unwrap().path()))
        .collect();
    paths.extend([profile_dir(), peers(), scratch.to_owned()]);
    paths.retain(|path| Path::new(path).exists());
    paths
}

/// A line of `/etc/passwd`.
pub(crate) struct Account(Vec<String>);

impl Account {
    pub(crate) fn apply(&self, command: &mut Command) {
        let [name, _, uid, gid, _, home, ..] = &self.0[..] else {
            panic!("a short line in /etc/passwd");
        };
        command.uid(uid.parse().unwrap()).gid(gid.parse().unwrap());
        for (variable, value) in [("USER", name), ("LOGNAME", name), ("HOME", home)] {
            if command.get_envs().all(|(set, _)| set != variable) {
                command.env(variable, value);
            }
        }
    }
}

pub(crate) fn unprivileged_account() -> Account {
    let wanted = if Path::new("/run/cluster").exists() {
        "user:"
    } else {
        "nobody:"
    };
    let accounts = read("/etc/passwd");
    let line = accounts
        .lines()
        .find(|line| line.starts_with(wanted))
        .expect(wanted);
    Account(line.split(':').map(str::to_owned).collect())
}

pub(crate) fn default_account() -> Option<Account> {
    AS_USER.load(Ordering::Relaxed).then(unprivileged_account)
}

/// Writes a file and the folders above it. One that starts with `#!` is made executable.
#[track_caller]
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let (path, contents) = (path.as_ref(), contents.as_ref());
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
    if contents.starts_with(b"#!") {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
}

/// Reads a text file.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    match fs::read(&path) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => panic!("cannot read {}: {error}", path.as_ref().display()),
    }
}
