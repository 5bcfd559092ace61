//! A wheel that is packed from the build under test, and really installed by pip.

use prun_integration::{Mpi, Site, have_file, peers, profile_dir, sh, write};

use super::{PYTHON, python_with_frameworks};
use crate::install::{leave_the_checkout, make, on_two_nodes, privately};
use crate::jobs::hello_lines;

/// Starts two ranks from Python, which sum through the package, and prints 2.
pub(super) const SUM: &str = r#"
import array, sys, prun
if sys.argv[1:]:
    ones = array.array("i", [1])
    prun.world().allreduce(ones)
    print(ones[0])
else:
    job = prun.run([sys.executable, __file__, "rank"], n=2, capture_output=True, check=True)
    print(job.ranks[1].stdout, end="")
"#;

/// pip, with no network and none of this machine's settings.
fn pip() -> String {
    let options = "-q --disable-pip-version-check --isolated";
    format!("{} -m pip {options}", python_with_frameworks())
}

/// Makes `./venv`, and installs the wheel into it.
#[track_caller]
pub(super) fn install_in_venv(wheel: &str) {
    let install = format!("{} --python venv/bin/python install --no-index", pip());
    sh(format!(
        "{PYTHON} -m venv --without-pip venv; {install} {wheel}"
    ))
    .ok();
}

/// Uses every part of the wheel that is installed in `./venv`, as a user on a cluster.
#[track_caller]
pub(super) fn use_every_part() {
    write("sum.py", SUM);
    leave_the_checkout();
    let script = r#"venv=$PWD/venv work=$PWD; cd; PATH=$venv/bin:$PATH
        prun -H n1:1,n2:1 $work/hello
        prun -n 2 --accelerate=report $work/hello 2>report >/dev/null; grep -c 'allreduce .* taken$' report
        prun -n 2 prun-perftest -t allreduce -s 8 --iterations 5 --verify >&2
        prunctl info >&2
        cc $work/launch.c -o launch $(PKG_CONFIG_PATH=$venv/lib/pkgconfig pkg-config --cflags --libs prun)
        LD_LIBRARY_PATH=$venv/lib ./launch 1 true >&2
        PATH=/usr/bin $venv/bin/python $work/sum.py"#;
    let wanted = [hello_lines(&[1, 1]), vec!["1".into(), "2".into()]].concat();
    on_two_nodes("", script).ok().prints(wanted);
}

#[test]
fn pip_installs_the_commands_the_libraries_and_the_package_in_any_layout() {
    let conda = python_with_frameworks();
    if !have_file(&conda) || !have_file(&format!("{}/maturin/bin/maturin", peers())) {
        return;
    }
    let folder = format!("{}/wheel", profile_dir());
    // This needs cargo and perhaps the network, which the site lacks.
    if !Site::is_entered() && Mpi::Ompi4.have() {
        sh(format!("rm -f {folder}/*.whl")).ok();
        make(&format!("wheel TO={folder}")).ok();
    }
    privately(|_| {
        write("sum.py", SUM);
        let (wheel, hello) = (format!("{folder}/*.whl"), Mpi::Ompi4.program("hello"));
        let pip = pip();
        let install = format!("PYTHONUSERBASE=$PWD/user {pip} install --no-index --no-compile");
        sh(format!(
            "{install} --user {wheel}; PYTHONUSERBASE=$PWD/user {conda} sum.py
             user/bin/prun -n 1 --accelerate {hello} >&2
             rm -r user
             {install} --target flat {wheel}; PYTHONPATH=$PWD/flat {conda} sum.py"
        ))
        .deadline(240)
        .ok()
        .prints(["2"; 2]);

        install_in_venv(&wheel);
        sh("head -c 4 venv/bin/prun").ok().prints(["\x7fELF"]);
        let notices = sh("cat venv/lib/*/site-packages/*.dist-info/licenses/THIRD-PARTY-NOTICES");
        assert!(notices.ok().stdout.contains("==== pyo3 "));
        sh("ls venv/lib/*/site-packages/prun/{py.typed,_native.pyi}").ok();
        use_every_part();

        sh(format!(
            "{pip} --python venv/bin/python uninstall -y prun-hpc"
        ))
        .ok();
        sh("find venv -ipath '*prun*' ! -type d")
            .ok()
            .prints([""; 0]);
    });
}
