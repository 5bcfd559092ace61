//! Short ways to write the jobs that the launcher's tests run.

use prun_integration::{Cmd, Mpi, Process, Running, cmd};

/// A rank that prints its process id and waits to be ended.
pub(crate) const IDLE: &str = "echo $$; exec sleep 600";

/// Arguments and values that a shell, or a launcher that builds shell commands, would change.
pub(crate) const AWKWARD: [&[u8]; 15] = [
    b"",
    b"two  words",
    b" edges ",
    b"it's",
    b"\"quoted\"",
    b"$HOME ${PATH} $(touch ran) `touch ran`",
    b"back\\slash\\",
    b"line\nbreak\n",
    b"\ttab\r",
    b"!! !$ %s",
    b"* ? [a] {a,b} ~",
    b"; & | < > ( ) #",
    b"-n",
    "naïve 日本".as_bytes(),
    b"not UTF-8 \xff\xfe",
];

/// prun with these arguments, split at spaces.
pub(crate) fn prun(arguments: &str) -> Cmd {
    cmd("prun").args(arguments.split_whitespace())
}

/// A job whose ranks run a shell script.
pub(crate) fn ranks(options: &str, script: &str) -> Cmd {
    prun(options).args(["sh", "-c", script])
}

/// Those of these builds that are installed; the others are skipped.
pub(crate) fn installed<const N: usize>(builds: [Mpi; N]) -> impl Iterator<Item = Mpi> {
    builds.into_iter().filter(|mpi| mpi.have())
}

/// Shell code that waits until a file exists.
pub(crate) fn await_file(path: &str) -> String {
    format!("until [ -e {path} ]; do sleep 0.05; done")
}

/// The processes whose ids a job prints, once there are this many.
#[track_caller]
pub(crate) fn printed_processes(job: &mut Running, count: usize) -> Vec<Process> {
    let live = |line: &String| Process::get(line.parse().expect(line)).expect("a live process");
    job.await_lines(count).iter().map(live).collect()
}

#[track_caller]
pub(crate) fn parent_of(process: &Process) -> Process {
    Process::get(process.parent).expect("a live parent")
}

/// What `programs/hello.c` prints, given for each rank how many ranks share its node.
pub(crate) fn hello_lines(on_node: &[usize]) -> Vec<String> {
    let size = on_node.len();
    let sum: usize = (0..size).sum();
    let line = |(rank, local)| format!("rank {rank} of {size}, sum {sum}, {local} on this node");
    on_node.iter().enumerate().map(line).collect()
}

/// Checks that [`AWKWARD`] text reaches both ranks of a job unchanged, as arguments and variables.
#[track_caller]
pub(crate) fn awkward_text_arrives(options: &str) {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let texts = AWKWARD.map(OsStr::from_bytes);
    let mut job = prun(options);
    let mut script = String::from(r#"printf '%s\0' "$@""#);
    let mut wanted = texts.to_vec();
    for (index, text) in texts.into_iter().enumerate() {
        let given = [format!("GIVEN{index}=").as_bytes(), text.as_bytes()].concat();
        job = job
            .env(format!("INHERITED{index}"), text)
            .arg("-x")
            .arg(OsStr::from_bytes(&given));
        script += &format!(r#" "${{INHERITED{index}-unset}}" "${{GIVEN{index}-unset}}""#);
        wanted.extend([text, text]);
    }
    job.args(["sh", "-c", &format!("{script} >got.$PRUN_RANK"), "sh"])
        .args(texts)
        .ok();
    wanted.push(OsStr::new(""));
    for file in ["got.0", "got.1"] {
        let got = std::fs::read(file).unwrap();
        let got: Vec<_> = got
            .split(|&byte| byte == 0)
            .map(OsStr::from_bytes)
            .collect();
        assert_eq!(got, wanted, "{options}");
        std::fs::remove_file(file).unwrap();
    }
    assert!(
        !std::path::Path::new("ran").exists(),
        "a shell ran the text"
    );
}
