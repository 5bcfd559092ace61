//! Ranks in containers. bubblewrap stands in for the runtimes that `platforms` runs.

mod docker;
mod platforms;

use prun_integration::{Cmd, Mpi, Outcome, Site, built, have_command, sh, write};

use crate::jobs::{AWKWARD, hello_lines, installed, prun};
use crate::wire_up::{libpmi2_program, scenes, with};

const BWRAP: &str = "bwrap --dev-bind / /";

/// Stands in for `apptainer exec --cleanenv IMAGE`, which expands the values of its own variables.
pub(crate) const APPTAINER: &str = r#"#!/bin/bash
for name in ${!APPTAINERENV_*}; do
    eval "kept+=(\"${name#APPTAINERENV_}=${!name//\"/\\\"}\")"
done
exec env -i "${kept[@]}" "${@:4}"
"#;

#[track_caller]
fn with_bubblewrap(body: impl FnOnce()) {
    if have_command("bwrap") {
        Site::isolated().as_user().run(body);
    }
}

/// Two ranks of a command, with the variables that an MPI needs even where the others are cleared.
fn two_ranks(mpi: Mpi, command: &str) -> Cmd {
    let names = mpi.env().into_iter().map(|(name, _)| format!("-x {name} "));
    let names: String = names.collect();
    with(mpi, format!("prun -n 2 -x OMPI_MCA_btl {names}{command}"))
}

/// Checks that two ranks get 16 MiB across in this way.
#[track_caller]
fn sends(job: Cmd, way: &str) -> Outcome {
    let job = job.ok();
    assert!(job.lines().contains(&way), "{job}");
    job
}

/// Checks that values which a shell would change get into a container as they are.
#[track_caller]
fn awkward_values_enter(container: &str) {
    // The runtimes that are written in Go replace bytes that are not UTF-8.
    let values: Vec<_> = AWKWARD.into_iter().flat_map(str::from_utf8).collect();
    let names: Vec<_> = (0..values.len()).map(|at| format!("TEXT{at}")).collect();
    let job = prun(&format!("-n 1 -x TEXT* {container} printenv -0")).args(&names);
    let job = job.envs(names.iter().zip(&values)).ok();
    assert!(job.stdout == values.join("\0") + "\0", "{job}");
}

#[test]
fn open_mpi_runs_with_a_private_tmp_also_where_prun_cannot_see_the_runtime() {
    with_bubblewrap(|| {
        write(
            "hidden",
            "#!/usr/bin/python3 -S\nimport os, sys\nos.execvp(sys.argv[1], sys.argv[1:])\n",
        );
        for (mpi, wrapper) in [(Mpi::Ompi4, ""), (Mpi::Ompi5, ""), (Mpi::Ompi5, "./hidden")] {
            if mpi.have() {
                let hello = mpi.program("hello");
                two_ranks(mpi, &format!("{wrapper} {BWRAP} --tmpfs /tmp {hello}"))
                    .ok()
                    .prints(hello_lines(&[2, 2]))
                    .quiet();
            }
        }
    });
}

#[test]
fn open_mpi_runs_where_it_cannot_write_in_tmpdir() {
    with_bubblewrap(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Ompi5]) {
            let inside = format!("{BWRAP} --tmpfs $TMPDIR --remount-ro $TMPDIR");
            two_ranks(mpi, &format!("{inside} {}", mpi.program("hello")))
                .ok()
                .prints(hello_lines(&[2, 2]))
                .quiet();
        }
        sh("find /dev/shm $TMPDIR -mindepth 1").ok().prints([""; 0]);
    });
}

#[test]
fn pmi_reaches_into_a_private_network_and_open_mpi_is_told_why_not() {
    with_bubblewrap(|| {
        let inside = format!("{BWRAP} --unshare-net");
        write(
            "twice",
            format!("#!/bin/sh -e\n{inside} \"$1\"\n{inside} \"$1\"\n"),
        );
        for mpi in installed([Mpi::Mpich4, Mpi::Mpich5, Mpi::Impi]) {
            two_ranks(mpi, &format!("{inside} {}", mpi.program("hello")))
                .ok()
                .prints(hello_lines(&[2, 2]))
                .quiet();
        }
        for mpi in installed([Mpi::Mpich5]) {
            two_ranks(mpi, &format!("{inside} {} abort", scenes(mpi))).exits(42);
            two_ranks(mpi, &format!("./twice {}", mpi.program("hello")))
                .ok()
                .prints([hello_lines(&[2, 2]), hello_lines(&[2, 2])].concat());
        }
        if let Some(client) = libpmi2_program() {
            let line = |rank| format!("rank {rank} of 2, led by 0, in (vector,(0,1,2))");
            prun(&format!("-n 2 {inside} {client}"))
                .ok()
                .prints([0, 1].map(line));
        }
        for mpi in installed([Mpi::Ompi4]) {
            let job = two_ranks(mpi, &format!("{inside} {}", mpi.program("hello"))).run();
            let job = job.says("from which Open MPI cannot reach prun; leave out --unshare-net");
            assert_ne!(job.status, 0, "{job}");
        }
    });
}

#[test]
fn variables_get_into_a_cleared_environment_and_into_no_argument_list() {
    with_bubblewrap(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Ompi5, Mpi::Mpich5]) {
            two_ranks(mpi, &format!("{BWRAP} --clearenv {}", mpi.program("hello")))
                .ok()
                .prints(hello_lines(&[2, 2]))
                .quiet();
        }
        let script = "echo $SET/$INHERITED/$OWN/$PRUN_SIZE; ! grep -q -e $PMIX_NAMESPACE -e $SET /proc/$PPID/cmdline";
        prun(&format!(
            "-n 1 -x SET -x OWN=outer {BWRAP} --clearenv --setenv OWN inner sh -c"
        ))
        .arg(script)
        .envs([("SET", "hunter2"), ("INHERITED", "1")])
        .ok()
        .prints(["hunter2//inner/1"]);
        awkward_values_enter(&format!("{BWRAP} --clearenv"));
    });
}

#[test]
fn enroot_and_apptainer_are_given_the_variables_in_their_own_ways() {
    // This stands in for enroot, which passes only the variables that `--env` names.
    let enroot = r#"#!/bin/bash
shift; kept=()
while [[ $1 == --env ]]; do kept+=("$2=${!2}"); shift 2; done
exec env -i "${kept[@]}" "${@:2}"
"#;
    Site::isolated().run(|| {
        write("enroot", enroot);
        write("apptainer", APPTAINER);
        let apptainer = "./apptainer exec --cleanenv image";
        write("script", format!("#!/bin/sh\n{apptainer} \"$@\"\n"));
        for mpi in installed([Mpi::Mpich4]) {
            for runtime in ["./enroot start image", "./script"] {
                two_ranks(mpi, &format!("{runtime} {}", mpi.program("hello")))
                    .ok()
                    .prints(hello_lines(&[2, 2]));
            }
        }
        awkward_values_enter(apptainer);
        // The user's own copy stands, and that of an enclosing job does not.
        prun(&format!(
            "-n 1 -x A=1 -x PATH {apptainer} printenv A PMI_SIZE PATH"
        ))
        .envs([("APPTAINERENV_A", "2"), ("APPTAINERENV_PMI_SIZE", "9")])
        .exits(1)
        .prints(["2", "1"]);
    });
}

#[test]
fn a_wrappers_variables_are_not_outranked_by_the_copies_for_apptainer() {
    Site::isolated().run(|| {
        // Without `--cleanenv`, the copies are laid over the other variables.
        write("apptainer", APPTAINER.replace("env -i", "env"));
        write(
            "choose",
            "#!/bin/sh\nexport A=script; unset B\nexec \"$@\"\n",
        );
        let command = "env C=env ./choose ./apptainer exec --nv image sh -c";
        prun(&format!("-n 1 -x A=1 -x B=2 -x C=3 -x D=4 {command}"))
            .arg("echo $A/$B/$C/$APPTAINERENV_D")
            .ok()
            .prints(["script//env/4"]);
    });
}

#[test]
fn a_job_of_singletons_fails_and_a_program_that_starts_no_mpi_does_not() {
    with_bubblewrap(|| {
        write(
            "cleared",
            format!("#!/bin/sh\nexec {BWRAP} --clearenv \"$@\"\n"),
        );
        let mut usages = Vec::new();
        for mpi in Mpi::installed() {
            let needed = mpi
                .env()
                .into_iter()
                .map(|(name, value)| format!("{name}={value} "));
            let cleared = format!(
                "./cleared env HOME=/ PATH=/usr/bin:/bin {}",
                String::from_iter(needed)
            );
            two_ranks(mpi, &format!("{cleared} {}", mpi.program("mpi_idle")))
                .exits(125)
                .says("mpi_idle has started MPI without prun's variables");
            usages.push(two_ranks(mpi, &format!("{cleared} {} --help", scenes(mpi))).spawn());
        }
        for job in usages {
            job.wait().exits(0).prints(["usage"; 2]).quiet();
        }
        for mpi in installed([Mpi::Mpich4]) {
            let job = two_ranks(mpi, &format!("env -i PRUN_SIZE=1 {}", mpi.program("hello")));
            job.ok()
                .prints([hello_lines(&[1]), hello_lines(&[1])].concat());
        }
    });
}

#[test]
fn large_messages_cross_between_user_namespaces_in_shared_memory() {
    with_bubblewrap(|| {
        for mpi in Mpi::installed() {
            let command = format!("{BWRAP} --unshare-user {} neighbours", scenes(mpi));
            sends(two_ranks(mpi, &command), "shared memory").quiet();
        }
        let allreduce = built("examples/allreduce");
        prun(&format!("-n 2 {BWRAP} --unshare-user {allreduce}")).ok();
    });
}

#[test]
fn ranks_that_share_no_memory_use_the_network_with_a_note() {
    with_bubblewrap(|| {
        let inside = format!("{BWRAP} --unshare-pid --proc /proc --tmpfs /dev/shm");
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5]) {
            let command = format!("{inside} {} neighbours", scenes(mpi));
            sends(two_ranks(mpi, &command), "network").says("which slows MPI down");
        }
        sh(format!("prun -n 2 {inside} true")).ok().quiet();
    });
}
