//! Each way of installing, used on two nodes with the checkout and its build folder out of reach.

pub(crate) mod platforms;

use std::path::Path;
use std::{env, fs};

use prun_integration::{Cmd, Mpi, Site, checkout, cmd, have_command, profile_dir, read, sh, write};

use crate::jobs::hello_lines;

/// `make`, on the build under test.
pub(crate) fn make(arguments: &str) -> Cmd {
    let (checkout, built) = (checkout(), profile_dir());
    sh(format!("make -s -C {checkout} FROM={built} {arguments}"))
        .env("MAKEFLAGS", "")
        .deadline(240)
}

/// Runs a body with a private network and private mounts, and gives it its working folder.
#[track_caller]
pub(crate) fn privately(body: impl FnOnce(&str)) {
    if Mpi::Ompi4.have() && have_command("sshd") {
        // Only this needs cargo, which the site may hide.
        if !Site::is_entered() {
            make(&format!("{}/THIRD-PARTY-NOTICES", profile_dir())).ok();
        }
        Site::isolated()
            .deadline(600)
            .run(|| body(env::current_dir().unwrap().to_str().unwrap()));
    }
}

/// Keeps an MPI program, two C programs' sources and the cluster's scripts, and hides the rest.
pub(crate) fn leave_the_checkout() {
    let (checkout, hello) = (checkout(), Mpi::Ompi4.program("hello"));
    sh(format!(
        "cp {hello} {checkout}/examples/{{launch,sample_sort}}.c .; cp -r {checkout}/integration/bin scripts
         mount -t tmpfs tmpfs {}; mount -t tmpfs tmpfs {checkout}",
        profile_dir()
    ))
    .ok();
}

/// Runs a script as a user on the head of two nodes.
pub(crate) fn on_two_nodes(options: &str, script: &str) -> Cmd {
    let cluster = cmd("scripts/cluster").args(options.split_whitespace());
    let shell = ["--user", "2", "--", "bash", "-e", "-o", "pipefail", "-c"];
    cluster.args(shell).arg(script).deadline(240)
}

const HELLO: &str = "prun -H n1:1,n2:1 ./hello";

/// Uses every part of an installation that the shell can find after `prelude`.
fn use_every_part(prelude: &str, prefix: &str) {
    write(
        "plugstack.conf",
        format!("required {prefix}/lib/prun/libprun_spank.so\n"),
    );
    let script = format!(
        r#"{prelude}
        [ "$(realpath "$(command -v prun)")" = {prefix}/bin/prun ]
        {HELLO}
        srun -Q --prun -N 2 ./hello
        prun -H n1:1,n2:1 --accelerate=report ./hello 2>&1 | grep -i allreduce >&2
        cc -o sort sample_sort.c $(pkg-config --cflags --libs prun-comm)
        readelf -d sort | grep -F '[libprun_comm.so.0]' >&2
        prun -H n1:1,n2:1 ./sort 1000 >&2
        prun -H n1:1,n2:1 prun-perftest -t allreduce -s 8 --iterations 5 --verify >&2
        cc -o launch launch.c $(pkg-config --cflags --libs prun)
        readelf -d launch | grep -F '[libprun.so.0]' >&2
        ./launch 2 ./hello | grep 'rank 1 of 2, sum 1' >&2
        man -w prun prunctl prunctl-info >&2"#
    );
    let hello = hello_lines(&[1, 1]);
    on_two_nodes("--slurm --plugstack plugstack.conf", &script)
        .ok()
        .prints([&hello[..]; 2].concat());
}

#[test]
fn make_install_needs_no_root_and_may_be_moved() {
    if !["slurmctld", "modulecmd", "man"]
        .into_iter()
        .all(have_command)
    {
        return;
    }
    privately(|here| {
        make(&format!(
            "install DESTDIR='{here}/a stage' PREFIX=/opt/prun"
        ))
        .as_user()
        .ok();
        fs::rename("a stage/opt/prun", "moved").unwrap();
        leave_the_checkout();
        // A site links the module file into its own tree of them.
        sh("mkdir -p modules/prun; ln -s $PWD/moved/share/modulefiles/prun/* modules/prun").ok();
        let load = format!("eval \"$(MODULEPATH={here}/modules modulecmd bash load prun)\"");
        use_every_part(&load, &format!("{here}/moved"));
    });
}

#[test]
fn make_install_and_uninstall_touch_only_their_own_files() {
    Site::host().run(|| {
        let listing = || sh("find p ! -type d -o -name '*prun*'").ok();
        let prefix = "PREFIX=$PWD/p";
        write("p/bin/prun", "PRRTE's");
        make(&format!("install {prefix}"))
            .exits(2)
            .says("p/bin/prun belongs to something else");
        make(&format!("uninstall {prefix}"))
            .exits(2)
            .says("not installed");
        listing().prints(["p/bin/prun"]);

        fs::rename("p/bin/prun", "p/bin/other").unwrap();
        make(&format!("install {prefix}")).ok();
        // An upgrade drops the files that only the older release had.
        let list = "p/share/prun/installed-files";
        write("p/bin/prun-old", "");
        write(list, read(list) + "bin/prun-old\n");
        make("install 'PREFIX=~/p'")
            .env("HOME", env::current_dir().unwrap())
            .ok();
        assert!(!Path::new("p/bin/prun-old").exists());
        assert!(read("p/share/doc/prun/THIRD-PARTY-NOTICES").contains("==== hwlocality "));

        make(&format!("uninstall {prefix}")).ok();
        listing().prints(["p/bin/other"]);
    });
}

#[test]
fn the_debian_package_works_and_clashes_with_nothing() {
    if !["slurmctld", "dpkg-shlibdeps", "man"]
        .into_iter()
        .all(have_command)
        || !Mpi::Ompi5.have()
    {
        return;
    }
    privately(|here| {
        make(&format!("deb TO={here}"))
            .env("DPKG_DEB_COMPRESSOR_TYPE", "none")
            .ok();
        // conda's Open MPI 5 holds PRRTE, whose files a distribution would put under /usr.
        let prrte = crate::wire_up::home(Mpi::Ompi5);
        assert!(Path::new(&format!("{prrte}/bin/prun")).exists());
        let files = sh("dpkg-deb --fsys-tarfile prun_*.deb | tar -t | grep '[^/]$'").ok();
        for file in files
            .lines()
            .iter()
            .filter_map(|line| line.strip_prefix("./usr"))
        {
            for theirs in [file, file.trim_end_matches(".gz")] {
                assert!(!Path::new(&format!("{prrte}{theirs}")).exists(), "{file}");
            }
        }

        leave_the_checkout();
        // From here on, the system's folders change for this test alone.
        sh("mkdir layers; mount -t tmpfs tmpfs layers
            for folder in etc opt usr var/{cache,lib,log}; do
                mkdir -p layers/$folder/{upper,work}
                mount -t overlay -o lowerdir=/$folder,upperdir=layers/$folder/upper,workdir=layers/$folder/work overlay /$folder
            done
            rm -f /usr/bin/prun /var/lib/man-db/auto-update /etc/dpkg/dpkg.cfg.d/*
            dpkg --install prun_*.deb")
        .ok();
        use_every_part("PATH=/usr/bin", "/opt/prun");

        // PRRTE comes later, and keeps its command through our upgrade and our removal.
        sh("rm /usr/bin/prun; echo PRRTE >/usr/bin/prun; dpkg --install prun_*.deb")
            .ok()
            .says("/usr/bin/prun is another program");
        sh("dpkg --purge prun >&2; cat /usr/bin/prun; find layers/{etc,opt,usr}/upper -name '*prun*'")
            .ok()
            .prints(["PRRTE", "layers/usr/upper/bin/prun"]);
    });
}

#[test]
#[ignore = "a whole fresh build: `make release-check` runs it"]
fn cargo_installs_the_commands_from_git() {
    let root = format!("{}/cargo-install", profile_dir());
    // The build needs the network, which the site lacks.
    if !Site::is_entered() {
        let source = format!("--git file://{} prun-cli prun-perftest", checkout());
        sh(format!(
            "cargo install --debug --locked --force --root {root} {source}"
        ))
        .deadline(1800)
        .ok();
    }
    privately(|_| {
        sh(format!("cp -r {root}/bin .")).ok();
        leave_the_checkout();
        let script = format!("PATH=$PWD/bin:$PATH; prunctl info >&2; {HELLO}");
        on_two_nodes("", &script).ok().prints(hello_lines(&[1, 1]));
    });
}

#[test]
fn man_pages_and_completions_hold_the_options() {
    if !["man", "zsh", "fish"].into_iter().all(have_command) {
        return;
    }
    Site::host().run(|| {
        sh("prunctl generate .").ok().quiet();
        let page = sh("MANWIDTH=200 LC_ALL=C man --warnings -l man/man1/prun.1").ok().quiet();
        let help = sh("prun --help-all").ok();
        let options = help.stdout.split([' ', ',', '.', '\n']).filter(|word| word.starts_with("--"));
        for text in options.chain(["PRUN_MAP_BY", "EXIT STATUS"]) {
            assert!(page.stdout.contains(text), "the page lacks {text}");
        }
        assert!(page.stdout.contains("DESCRIPTION"));
        // Both commands check the whole line before they print their help.
        for (name, with_help) in [("prun", "s/prun/& --help/p"), ("prunctl", "s/$/ --help/p")] {
            sh(format!(
                "MANWIDTH=200 LC_ALL=C man -l man/man1/{name}.1 |
                    sed -nE '/^EXAMPLES/,/^[NS]/ {{ /^ +{name} / {with_help} }}' >examples
                grep -q . examples; sh -e examples"
            ))
            .ok();
        }
        sh("for page in man/man1/prunctl*; do man --warnings -l $page; done").ok().quiet();

        let bash = |line: &str| {
            sh(format!(
                "for file in bash-completion/completions/*; do . $file; done
                COMP_WORDS=({line}) COMP_CWORD=1; _$COMP_WORDS {line} $COMP_WORDS; echo $COMPREPLY"
            ))
        };
        bash("prun --report-bi").ok().prints(["--report-bindings"]);
        bash("prunctl inf").ok().prints(["info"]);
        sh("fish --no-config -c 'source fish/*/prun.fish; complete -C \"prun --report-bi\"' | cut -f 1")
            .ok()
            .prints(["--report-bindings"]);
        sh("for file in zsh/*/*; do zsh -n $file; done; grep -q -e --report-bindings zsh/*/_prun").ok();
    });
}

#[test]
fn the_licence_check_refuses_a_crate_under_another_licence() {
    Site::host().run(|| {
        let manifest = |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\n");
        let vendored = "[source.crates-io]\nreplace-with = 'v'\n[source.v]\ndirectory = 'vendor'";
        write(".cargo/config.toml", vendored);
        write(
            "Cargo.toml",
            manifest("ours") + "[dependencies]\ntheirs = '1'\n[workspace]",
        );
        write("vendor/theirs/.cargo-checksum.json", r#"{"files":{}}"#);
        write("vendor/theirs/LICENSE", "Their terms");
        write(
            "packaging/notices",
            read(format!("{}/packaging/notices", checkout())),
        );
        for file in ["src/lib.rs", "vendor/theirs/src/lib.rs"] {
            write(file, "");
        }
        let under = |licence: &str| {
            write(
                "vendor/theirs/Cargo.toml",
                manifest("theirs") + &format!("license = '{licence}'"),
            );
            cmd("packaging/notices").run()
        };
        assert!(
            under("(GPL-3.0 OR MIT) AND ISC")
                .exits(0)
                .stdout
                .contains("Their terms")
        );
        for licence in ["GPL-3.0", "MIT AND GPL-3.0", ""] {
            under(licence).exits(1).says("theirs 1.0.0 is under");
        }
    });
}

#[test]
fn the_release_check_names_whatever_glibc_2_28_lacks() {
    Site::host().run(|| {
        let check = |source: &str, flags: &str| {
            sh(format!("cc -w -shared -fPIC -x c - -o lib.so {flags}"))
                .stdin(source)
                .ok();
            cmd(format!("{}/packaging/check-glibc", checkout()))
                .arg("lib.so")
                .run()
        };
        check("int getpid(); int f() { return getpid(); }", "")
            .exits(0)
            .quiet();
        let source = "int gettid(), absent(); int f() { return gettid() + absent(); }";
        check(source, "-Wl,-rpath,/opt,--no-as-needed -lgcc_s")
            .exits(1)
            .says("the version GLIBC_2.30")
            .says("the symbol absent")
            .says("the library [libgcc_s.so.1]")
            .says("the search path [/opt]");
    });
}

#[test]
fn the_archive_and_the_wheel_say_that_they_need_conda() {
    Site::isolated().run(|| {
        for target in ["dist", "wheel"] {
            let setup = cmd(prun_integration::script("setup")).arg(target);
            let setup = setup.envs([
                ("PATH", "/usr/bin:/bin"),
                ("TEST_PEERS", "none"),
                ("CI", ""),
            ]);
            setup.exits(1).says("needs micromamba, mamba or conda");
        }
    });
}
