//! The ways of naming a host and logging in to it.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use prun_integration::{Site, built, cmd, have_command, head, node, read, sh, write};

use super::{HOME, on_cluster};
use crate::jobs::{awkward_text_arrives, prun, ranks};

const WHO: &str = "echo $(id -un)@$(hostname) $HOME";

#[test]
fn a_host_may_name_its_account() {
    Site::cluster(3).run(|| {
        let wanted = [
            "user@n1 /run/cluster/user",
            "root@n2 /run/cluster/root",
            "user@n3 /run/cluster/user",
        ];
        ranks("-H user@n1,n2,user@n3", WHO).ok().prints(wanted);
        // n2 is logged in to by n1's `user`, and must still get the caller's account.
        write("hosts", "user@n1 slots=1\nn2 slots=1\nuser@n3:1\n");
        ranks("--hostfile hosts --fanout 1", WHO)
            .ok()
            .prints(wanted);
    });
}

#[test]
fn hosts_may_be_addresses_of_either_family() {
    on_cluster(3, || {
        for (host, number) in [(head(), 254), (node(1), 1), (node(2), 2)] {
            host.administer(&format!("ip addr add fd77::{number}/64 dev eth0 nodad"));
        }
        prun("-H [fd77::1]:2,user@[fd77::2]:1,10.77.0.3:1 hostname")
            .ok()
            .prints(["n1", "n1", "n2", "n3"]);
        assert_eq!(node(1).logins(), ["fd77::254"]);
        write("hosts", "fd77::1 slots=1\n[fd77::2]:1\n");
        prun("--hostfile hosts --fanout 1 hostname")
            .ok()
            .prints(["n1", "n2"]);
    });
}

#[test]
fn ssh_config_is_honoured() {
    on_cluster(3, || {
        node(1).configure_sshd("Port 2222");
        let config =
            "Host apple\n HostName n1\n Port 2222\nHost pear\n HostName n2\n ProxyJump n3\n";
        write(format!("{HOME}/.ssh/config"), config);
        prun("-H apple,pear hostname").ok().prints(["n1", "n2"]);
        assert_eq!(node(2).logins(), ["n3"]);
    });
}

#[test]
fn settings_meant_for_interactive_logins_do_no_harm() {
    on_cluster(2, || {
        for setting in [
            "RequestTTY force",
            "RemoteCommand tmux attach",
            "LogLevel DEBUG1",
            "PermitLocalCommand yes\nLocalCommand echo connected",
            "ControlMaster auto\nControlPath ~/.ssh/%h\nControlPersist 600",
        ] {
            println!("{setting}");
            write(format!("{HOME}/.ssh/config"), setting);
            let input: Vec<u8> = b"\n~.\n\x03\x04\r\n"
                .iter()
                .copied()
                .chain(0..=255)
                .collect();
            assert_eq!(
                prun("-H n1,n2 --fanout 1 cat")
                    .stdin(&input)
                    .ok()
                    .quiet()
                    .bytes,
                input
            );
        }
    });
}

#[test]
fn a_custom_agent_and_its_arguments_are_used_under_every_name() {
    on_cluster(2, || {
        let here = std::env::current_dir().unwrap().display().to_string();
        // Like rsh, it takes no option of ssh's.
        write(
            "agent",
            format!("#!/bin/sh\necho $(hostname) $1 $2 >>{here}/calls\nshift\nexec ssh \"$@\"\n"),
        );
        for setting in [
            "prun --ssh \"$PWD/agent mark\"",
            "prun --ssh ./agent --ssh-args mark",
            "prun --mca plm_rsh_agent $PWD/agent --mca plm_rsh_args mark",
            "prun --prtemca plm_ssh_agent $PWD/agent --prtemca plm_ssh_args mark",
            "OMPI_MCA_plm_rsh_agent=\"$PWD/agent mark\" prun",
            "HYDRA_LAUNCHER_EXTRA_ARGS=mark prun -launcher ssh -launcher-exec $PWD/agent",
            "prun -bootstrap-exec $PWD/agent -bootstrap-exec-args mark",
        ] {
            sh(format!("{setting} -H n1,n2 --fanout 1 hostname"))
                .ok()
                .prints(["n1", "n2"]);
            assert_eq!(read("calls"), "head mark n1\nn1 mark n2\n", "{setting}");
            fs::remove_file("calls").unwrap();
        }
    });
}

#[test]
fn a_prefix_names_the_other_hosts_installation() {
    on_cluster(1, || {
        fs::create_dir_all("the prefix/bin").unwrap();
        let prefix = fs::canonicalize("the prefix")
            .unwrap()
            .display()
            .to_string();
        fs::copy(built("prun"), format!("{prefix}/bin/prun")).unwrap();
        write(
            "the prefix/bin/tool",
            "#!/bin/sh\nreadlink /proc/$PPID/exe; echo ${LD_LIBRARY_PATH%%:*}\n",
        );
        prun("-H n1 --prefix")
            .args([&prefix, "tool"])
            .ok()
            .prints([format!("{prefix}/bin/prun"), format!("{prefix}/lib")]);
    });
}

#[test]
fn banners_and_chatty_start_up_files_do_no_harm() {
    on_cluster(2, || {
        write("/run/banner", "AUTHORISED USE ONLY\n".repeat(40));
        node(1).configure_sshd("Banner /run/banner");
        let chatter = r"echo Welcome; echo 'quota: 93% used' >&2; seq 30000; seq 30000 >&2
            printf '\033[1m\0\377 no newline'; cd /; set -u";
        write(format!("{HOME}/.bashrc"), chatter);
        write(format!("{HOME}/.ssh/rc"), "echo from rc");
        prun("-H n1,n2 --fanout 1 hostname")
            .ok()
            .prints(["n1", "n2"])
            .quiet();
    });
}

#[test]
fn text_arrives_unchanged_whatever_the_login_shell() {
    on_cluster(2, || {
        let accounts = read("/etc/passwd");
        for shell in ["bash", "dash", "tcsh", "fish"]
            .into_iter()
            .filter(|shell| have_command(shell))
        {
            println!("{shell}");
            let changed = accounts.replace(
                &format!("{HOME}:/bin/bash"),
                &format!("{HOME}:/bin/{shell}"),
            );
            write("/etc/passwd", changed);
            cmd("ssh")
                .args(["n1", "printenv SHELL"])
                .ok()
                .prints([format!("/bin/{shell}")]);
            awkward_text_arrives("-H n1,n2 --fanout 1");
        }
    });
}

#[test]
fn a_connection_that_sshd_drops_for_load_is_retried() {
    on_cluster(2, || {
        node(2).configure_sshd("MaxStartups 1");
        let mut crowd = TcpStream::connect("n2:22").unwrap();
        crowd.read_exact(&mut [0; 4]).unwrap();
        let mut job = prun("-H n1,n2 hostname").spawn();
        job.until("sshd drops a connection", |_| {
            node(2).log().to_lowercase().contains("maxstartups")
        });
        drop(crowd);
        job.wait().exits(0).prints(["n1", "n2"]);
    });
}

#[test]
fn many_logins_get_through_a_jump_host_with_the_usual_limit() {
    on_cluster(24, || {
        head().configure_sshd("MaxStartups 10:30:100");
        write(format!("{HOME}/.ssh/config"), "Host n*\n ProxyJump head\n");
        prun("-H n[1-24] --no-tree hostname")
            .ok()
            .prints((1..=24).map(|number| format!("n{number}")));
    });
}
