//! Tags, files, and the ways in which prun's own output can fail.

use prun_integration::*;

const BOTH: &str = "sh -c 'echo out$PRUN_RANK; echo err$PRUN_RANK >&2'";

#[test]
fn each_flag_keeps_its_own_format() {
    Site::isolated().run(|| {
        let host = sh("hostname").ok().stdout.trim().to_owned();
        for (option, out, err) in [
            ("--tag-output", "[1,0]<stdout>:", "[1,0]<stderr>:"),
            ("--output tag", "[1,0]<stdout>: ", "[1,0]<stderr>: "),
            ("-l", "[0] ", "[0] "),
            (
                "-prepend-pattern '%h/%r%% '",
                &format!("{host}/0% "),
                &format!("{host}/0% "),
            ),
        ] {
            let run = sh(format!("prun -n 1 {option} {BOTH}")).ok();
            assert_eq!(
                (&run.stdout, &run.stderr),
                (&format!("{out}out0\n"), &format!("{err}err0\n"))
            );
        }
        let ctime = r"\w{3} \w{3} [ 0-9]{2} [0-9:]{8} [0-9]{4}";
        for (option, format) in [
            (
                "--timestamp-output --tag-output",
                format!(r"{ctime}\[1,0\]<stdout>:"),
            ),
            ("--output timestamp", format!(r"\[{ctime}\]<stdout>: ")),
            ("-prepend-timestamp", "[-0-9]{10} [0-9:]{8} : ".into()),
        ] {
            sh(format!(
                "prun -n 1 {option} echo hi | grep -xE '{format}hi'"
            ))
            .ok();
        }
    });
}

#[test]
fn tagged_lines_are_neither_glued_nor_split() {
    Site::isolated().run(|| {
        sh("prun -q -l -n 3 printf 'a\\nlast'").ok().prints([
            "[0] a", "[0] last", "[1] a", "[1] last", "[2] a", "[2] last",
        ]);
        let long = sh("prun -l -n 1 sh -c 'head -c 3000000 /dev/zero; echo'").ok();
        assert!(long.bytes == [&b"[0] "[..], &[0; 3_000_000], b"\n"].concat());
        let many = sh("prun -q -l -n 4 seq 30000").ok();
        for rank in 0..4 {
            let tag = format!("[{rank}] ");
            let own = many
                .stdout
                .lines()
                .filter_map(|line| line.strip_prefix(&tag)?.parse().ok());
            assert!((1..=30_000).eq(own.map(|n: u32| n)), "rank {rank}");
        }
    });
}

#[test]
fn merged_streams_keep_their_order() {
    Site::isolated().run(|| {
        let script = "sh -c 'echo 1; echo 2 >&2; echo 3'";
        assert_eq!(
            sh(format!("prun -n 1 --merge-stderr-to-stdout {script}"))
                .ok()
                .quiet()
                .stdout,
            "1\n2\n3\n"
        );
    });
}

#[test]
fn ranks_get_their_own_files() {
    Site::isolated().run(|| {
        sh(format!("prun -n 2 --output-filename logs {BOTH}"))
            .ok()
            .prints(["out0", "out1"])
            .says("err1");
        assert_eq!(
            [read("logs/1/rank.0/stdout"), read("logs/1/rank.1/stderr")],
            ["out0\n", "err1\n"]
        );
        sh("prun -n 2 --output dir=logs:nocopy true").ok();
        assert_eq!(read("logs/1/rank.0/stdout"), "");

        sh(format!("prun -q -n 2 --output file=job:nocopy {BOTH}"))
            .ok()
            .quiet()
            .prints([""; 0]);
        assert_eq!(
            [read("job.1.1.out"), read("job.1.0.err")],
            ["out1\n", "err0\n"]
        );

        write("out.1", "from an earlier, longer run\n");
        let line =
            format!("prun -q -l -n 2 -outfile-pattern out.%r -errfile-pattern new/errors {BOTH}");
        sh(line).ok().quiet().prints([""; 0]);
        assert_eq!(read("out.1"), "[1] out1\n");
        sh("cat new/errors").ok().prints(["[0] err0", "[1] err1"]);

        sh("prun -n 1 -outfile-pattern out.1/%r touch ran")
            .exits(2)
            .says("out.1 is not a directory");
        sh("test ! -e ran").ok();
    });
}

#[test]
fn files_may_outnumber_descriptors() {
    Site::isolated().run(|| {
        sh(format!(
            "ulimit -Sn 200; prun -n 150 --output dir=logs:nocopy {BOTH}"
        ))
        .ok();
        assert_eq!(sh("cat logs/1/*/std*").ok().lines().len(), 300);
        assert_eq!(read("logs/1/rank.007/stdout"), "out7\n");
    });
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    Site::isolated().run(|| {
        sh("prun -q -n 2 yes | head -1")
            .exits(141)
            .quiet()
            .prints(["y"]);
        sh("prun --dry-run --json --topology pu:8 -H 'n[1-999]:8' a | head -c 1")
            .exits(141)
            .quiet();
    });
}

#[test]
fn a_full_disk_is_an_error() {
    Site::isolated().run(|| {
        sh("prun -n 2 yes > /dev/full")
            .exits(125)
            .says("cannot write to stdout: No space left");
        sh("prun -n 1 echo last > /dev/full")
            .exits(125)
            .says("No space left");
        sh("prun -n 1 -outfile-pattern /dev/full yes")
            .exits(125)
            .says("cannot write to /dev/full");
        sh("prun --dry-run --topology pu:2 a > /dev/full")
            .exits(125)
            .says("No space left");
    });
}

#[test]
fn a_stdout_that_does_not_block_loses_nothing() {
    Site::isolated().run(|| {
        let unblock = "python3 -c 'import os; os.set_blocking(1, False)'";
        let job = format!("{{ {unblock}; prun -n 1 seq 400000; }} | dd bs=512 status=none | cksum");
        assert_eq!(sh(job).ok().stdout, sh("seq 400000 | cksum").ok().stdout);
    });
}
