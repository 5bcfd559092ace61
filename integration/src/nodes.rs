//! A cluster's nodes, as a body on its head sees and changes them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::command::cmd;
use crate::process::{Process, eventually};
use crate::site::{read, write};

/// A node of the cluster, or its head.
#[derive(Clone, Debug)]
pub struct Node {
    /// Its host name.
    pub name: String,
}

/// The node `nK`.
pub fn node(number: usize) -> Node {
    Node {
        name: format!("n{number}"),
    }
}

/// The cluster's head.
pub fn head() -> Node {
    Node {
        name: "head".into(),
    }
}

impl Node {
    /// The processes that run on it.
    pub fn processes(&self) -> Vec<Process> {
        let inode = |path: String| fs::metadata(path).ok().map(|file| file.ino());
        let network = match self.name.as_str() {
            "head" => inode("/proc/1/ns/net".into()),
            name => inode(format!("/run/netns/{name}")),
        };
        let mut all = Process::all();
        all.retain(|process| inode(format!("/proc/{}/ns/net", process.pid)) == network);
        all
    }

    #[track_caller]
    fn sshd(&self) -> Process {
        let listens = |process: &Process| process.command.contains("[listener]");
        // It takes that title a moment after it has begun to listen.
        let mut found = None;
        eventually("sshd listens", || {
            found = self.processes().into_iter().find(listens);
            found.is_some()
        });
        found.unwrap()
    }

    /// Runs a script there as root, in this working folder, with no login.
    #[track_caller]
    pub fn administer(&self, script: &str) -> String {
        let enter = ["--all", "--wd=.", "--target", &self.sshd().pid.to_string()];
        cmd("nsenter")
            .args(enter)
            .args(["bash", "-ec", script])
            .as_root()
            .ok()
            .stdout
    }

    /// Covers a folder with an empty one, on this node alone.
    #[track_caller]
    pub fn hide(&self, folder: &str) {
        self.administer(&format!("mount -t tmpfs tmpfs \"$(realpath {folder})\""));
    }

    /// Removes a system library, such as `libhwloc.so`, from this node alone.
    #[track_caller]
    pub fn remove_library(&self, name: &str) {
        self.administer(&format!(
            r#"folder=$(ldconfig -p | awk '/{name}/ && !found++ {{ print $NF }}' | xargs realpath | xargs dirname)
            layer=$(mktemp -d /run/layer.XXXXXX)
            mkdir $layer/upper $layer/work
            mount -t overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work overlay $folder
            # Newer releases of sshd start this program for each login, and it may need the library.
            session=/usr/lib/openssh/sshd-session
            if [[ -x $session ]]; then
                cp -L $session $folder/{name}* $layer
                printf '#!/bin/sh\nLD_LIBRARY_PATH=%s exec %s/sshd-session "$@"\n' $layer $layer >$layer/run
                chmod 755 $layer $layer/run
                mount --bind $layer/run $session
            fi
            rm $folder/{name}*"#
        ));
    }

    /// Restarts its sshd with these lines at the top of its configuration.
    #[track_caller]
    pub fn configure_sshd(&self, lines: &str) {
        let path = "/run/cluster/sshd_config";
        let starts = || self.log().matches("Server listening on 0.0.0.0").count();
        let (usual, before) = (read(path), starts());
        // Of most settings sshd takes the first, but of MaxStartups the last.
        write(
            path,
            format!("{lines}\n{}", usual.replace("MaxStartups", "#")),
        );
        self.sshd().signal("HUP");
        eventually("sshd restarts", || starts() > before);
        write(path, usual);
    }

    /// What its sshd has logged.
    pub fn log(&self) -> String {
        read(format!("/run/cluster/log/{}", self.name))
    }

    /// The hosts from which someone has logged in, oldest first.
    pub fn logins(&self) -> Vec<String> {
        let source = |line: &str| {
            let address = line.strip_prefix("Accepted ")?.split(' ').nth(4)?;
            Some(match address.strip_prefix("10.77.0.") {
                Some("254") => "head".to_owned(),
                Some(number) => format!("n{number}"),
                None => address.to_owned(),
            })
        };
        self.log().lines().filter_map(source).collect()
    }

    /// Pulls its cable out, or puts it back.
    #[track_caller]
    pub fn plug(&self, plugged: bool) {
        let state = if plugged { "up" } else { "down" };
        cmd("ip")
            .args(["link", "set", &self.name, state])
            .as_root()
            .ok();
    }

    /// Lets it send no faster than this many kilobits a second.
    #[track_caller]
    pub fn throttle(&self, rate: u32) {
        self.administer(&format!(
            "tc qdisc add dev eth0 root tbf rate {rate}kbit burst 8k latency 400ms"
        ));
    }

    /// Kills everything on it. All is stopped first, so that nothing has last words.
    pub fn crash(&self) {
        for signal in ["STOP", "KILL"] {
            self.processes()
                .iter()
                .for_each(|process| process.signal(signal));
        }
    }

    /// Lets no TCP but ssh in through `eth0`; the rest meets this verdict.
    #[track_caller]
    pub fn allow_only_ssh(&self, verdict: &str) {
        let ssh = "tcp sport 22 accept; tcp dport 22 accept";
        self.filter(&format!("{ssh}; iifname eth0 meta l4proto tcp {verdict}"));
    }

    /// Adds an nftables rule for the packets that it receives.
    #[track_caller]
    pub fn filter(&self, rule: &str) {
        let chain = format!("chain input {{ type filter hook input priority 0; {rule}; }}");
        self.administer(&format!("nft 'table inet test {{ {chain}; }}'"));
    }
}
