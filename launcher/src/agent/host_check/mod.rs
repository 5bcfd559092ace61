//! What an agent finds out about its host for the doctor. It judges nothing.

mod command;
pub(super) mod program;

use std::ffi::{CStr, OsStr};
use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};

use self::command::first_line;
use super::host_inventory::RDMA_DEVICES;
use crate::sys::{self, entries, path_search::search};
use crate::variables::Table;
use crate::wire::Node;
use crate::wire::host_check::{
    Answer, CHECK_TIMEOUT, CheckRequest, CommandError, Facts, LIBPMIX, Linkage, OnPath, OtherPrun,
    PRUN, Port, Question, Rdma, Slurm, Stuck,
};

const CALL: Duration = Duration::from_secs(3);

/// Open until the agent ends. The kernel answers the one call, and nothing is ever read.
static PORT: OnceLock<TcpListener> = OnceLock::new();

/// A program's file and the variables that its ranks would have, or why it cannot be run.
pub(crate) type Found = Result<(PathBuf, Table), super::program::LaunchError>;

/// What the agent knows already.
pub(crate) struct Agent<F> {
    pub(crate) node: Node,
    pub(crate) environment: Table,
    /// The limit that it was started with, if it has raised that.
    pub(crate) open_files: Option<libc::rlimit>,
    pub(crate) find_program: F,
}

impl<F: FnOnce(&CheckRequest) -> Option<Found> + Send + 'static> Agent<F> {
    pub(crate) fn answer(self, question: Question) -> Answer {
        match question {
            Question::Time => Answer::Time(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            Question::Listen(addresses) => {
                let own = addresses.get(&self.node);
                let bound = own.and_then(|&ip| TcpListener::bind((ip, 0)).ok());
                let address = bound.and_then(|port| PORT.get_or_init(|| port).local_addr().ok());
                Answer::Listening(address.map(|address| address.port()))
            }
            Question::Facts(brief) => Answer::Facts(self.gather_in_time(brief)),
        }
    }

    /// A file system or a name server that hangs holds only the thread, and is named.
    fn gather_in_time(self, brief: Arc<CheckRequest>) -> Result<Box<Facts>, Stuck> {
        let (steps, taken) = mpsc::channel();
        let (sender, facts) = mpsc::channel();
        let gather = move || {
            let facts = self.gather(&brief, &|step| steps.send(step).unwrap_or(()));
            let _ = sender.send(Box::new(facts));
        };
        if let Err(error) = thread::Builder::new().spawn(gather) {
            return Err(Stuck(format!(
                "starting a thread ({})",
                sys::reason(&error)
            )));
        }
        (facts.recv_timeout(CHECK_TIMEOUT))
            .map_err(|_| Stuck(taken.try_iter().last().unwrap_or_default().into()))
    }

    fn gather(self, brief: &CheckRequest, begin: &dyn Fn(&'static str)) -> Facts {
        let own = &self.environment;
        let limit = |resource| getrlimit(resource).unwrap_or_default();
        begin("looking for prun");
        let agent = std::env::current_exe().unwrap_or_default();
        let is_installed = brief.installed.iter().any(|path| is_agent(path));
        let passed_over = (!is_installed).then(|| {
            let there = brief.installed.iter().find(|path| path.is_file());
            there.map(|path| other_prun(path, own))
        });
        let on_path = on_path(own);
        begin("loading libpmix");
        let given = brief.variables.iter().rfind(|(name, _)| name == LIBPMIX);
        let chosen = given.map(|(_, path)| path).or(own.get(OsStr::new(LIBPMIX)));
        let chosen = chosen.filter(|path| !path.is_empty());
        let pmix = prun_pmix_server::pmix_version(chosen.map(Path::new));
        let pmix =
            pmix.map_err(|error| crate::wire::host_check::NoLibpmix(error.cause().to_string()));
        begin("looking at the program");
        let program = (self.find_program)(brief).map(|found| match found {
            Ok((file, variables)) => program::linkage(&file, &variables),
            Err((_, why)) => Linkage::Missing(why),
        });
        begin("looking up its own name");
        let name_is_loopback = name_is_loopback();
        begin("looking at its RDMA devices");
        let rdma = rdma();
        begin("running srun");
        let slurm = on("srun", own).map(|srun| slurm(&srun, own));
        begin("reading /etc/os-release");
        let (system, kernel) = system();
        begin("calling another host");
        Facts {
            agent,
            passed_over,
            on_path,
            system,
            kernel,
            pmix,
            program,
            open_files: (self.open_files).map_or_else(
                || limit(Resource::RLIMIT_NOFILE),
                |given| (given.rlim_cur, given.rlim_max),
            ),
            locked_memory: limit(Resource::RLIMIT_MEMLOCK).0,
            call: brief.calls.get(&self.node).and_then(failed_call),
            name_is_loopback,
            rdma,
            slurm,
        }
    }
}

/// A command on `PATH`.
pub(super) fn on(name: &str, variables: &Table) -> Option<PathBuf> {
    let path = variables.get(OsStr::new("PATH"));
    search(name.as_ref(), &[], path, "/".as_ref()).ok()
}

fn is_agent(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(path).is_some_and(|it| Some(it) == identity("/proc/self/exe".as_ref()))
}

fn other_prun(path: &Path, variables: &Table) -> OtherPrun {
    let said = command::output(path, &["--version".as_ref()], variables);
    OtherPrun {
        path: path.into(),
        says: first_line(&said.unwrap_or_else(|why| why.to_string())),
    }
}

fn on_path(variables: &Table) -> OnPath {
    match on("prun", variables) {
        None => OnPath::Nothing,
        Some(path) if is_agent(&path) => OnPath::Ours(path),
        Some(path) => match other_prun(&path, variables) {
            other if other.says == PRUN => OnPath::Ours(path),
            other => OnPath::Other(other),
        },
    }
}

fn system() -> (String, String) {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let mut lines = release.lines();
    let name = lines.find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let name = first_line(name.unwrap_or("Linux").trim_matches(['"', '\'']));
    #[cfg(target_env = "gnu")]
    // SAFETY: it returns a static string.
    let name = format!("{name}, glibc {}", unsafe {
        CStr::from_ptr(libc::gnu_get_libc_version()).to_string_lossy()
    });
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    (
        format!("{name}, {}", std::env::consts::ARCH),
        format!("Linux {}", first_line(&kernel)),
    )
}

fn name_is_loopback() -> bool {
    let name = nix::unistd::gethostname().unwrap_or_default();
    let addresses = (&*name.to_string_lossy(), 0).to_socket_addrs();
    addresses.is_ok_and(|mut all| all.all(|address| address.ip().is_loopback()))
}

fn failed_call(address: &SocketAddr) -> Option<String> {
    let error = TcpStream::connect_timeout(address, CALL).err()?;
    Some(sys::reason(&error))
}

fn rdma() -> Rdma {
    let mut ports = Vec::new();
    for device in entries(RDMA_DEVICES) {
        for port in entries(device.path().join("ports")) {
            let read =
                |name| first_line(&fs::read_to_string(port.path().join(name)).unwrap_or_default());
            let (device, number) = (device.file_name(), port.file_name());
            ports.push(Port {
                name: format!("{}:{}", device.display(), number.display()),
                // As in "4: ACTIVE".
                state: read("state").rsplit(' ').next().unwrap_or_default().into(),
                kind: format!("{}, {}", read("link_layer"), read("rate")),
            });
        }
    }
    if ports.is_empty() {
        return Rdma::default();
    }
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    let files = entries("/dev/infiniband")
        .filter(|file| file.file_name().as_encoded_bytes().starts_with(b"uverbs"));
    let mut closed = Some("there is no /dev/infiniband/uverbs*".to_owned());
    for file in files.map(|file| file.path()) {
        let denied = access(&file, AccessFlags::R_OK | AccessFlags::W_OK).err();
        closed = closed.and(denied.map(|errno| format!("{}: {}", file.display(), errno.desc())));
    }
    // SAFETY: its constructors have no preconditions, and it stays loaded.
    let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY) };
    Rdma {
        ports,
        closed,
        has_library: !library.is_null(),
    }
}

fn slurm(srun: &Path, variables: &Table) -> Slurm {
    let ask = |option: &str| command::output(srun, &[option.as_ref()], variables);
    let version = ask("--version").and_then(|said| {
        let line = said.lines().find(|line| line.starts_with("slurm"));
        let number = line.and_then(|line| line.split_whitespace().nth(1));
        number
            .map(first_line)
            .ok_or_else(|| CommandError::Complaint(first_line(&said)))
    });
    // Plugins add their options to the help.
    let help = ask("--help");
    let complaint = |said: &str| {
        let mut lines = said.lines().filter(|line| line.contains("prun"));
        lines
            .find(|line| line.contains("error"))
            .map(first_line)
            .map(CommandError::Complaint)
    };
    let plugin = help.and_then(|said| complaint(&said).map_or(Ok(said.contains("--prun")), Err));
    Slurm { version, plugin }
}
