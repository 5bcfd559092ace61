//! Standard input, and the prompts that ask for it.

use std::io::{Write, pipe};

use prun_integration::{Site, sh, write};

use crate::jobs::{await_file, ranks};

#[test]
fn input_that_rank_0_does_not_read_stays_for_the_next_command() {
    Site::isolated().run(|| {
        write("list", "a\nb\nc\n");
        let each = "while read -r item; do prun -n 2 true; echo $item; done";
        sh(format!("{each} <list")).ok().prints(["a", "b", "c"]);
        sh(format!("cat list | {each}"))
            .ok()
            .prints(["a", "b", "c"]);
        sh("cat list | { prun -n 1 sh -c 'read x; echo got $x'; cat; }")
            .ok()
            .prints(["got a", "b", "c"]);
    });
}

#[test]
fn the_chosen_ranks_read_all_the_input_and_the_others_none() {
    Site::isolated().run(|| {
        let input = "0123456789\n".repeat(30_000);
        let cases = [
            ("", [1, 0, 0]),
            ("--stdin 2", [0, 0, 1]),
            ("--stdin 0,2", [1, 0, 1]),
            ("--stdin all", [1, 1, 1]),
            ("--stdin none", [0, 0, 0]),
        ];
        for (option, reads) in cases {
            ranks(&format!("-n 3 {option}"), "echo $PRUN_RANK $(wc -c)")
                .stdin(&input)
                .ok()
                .prints((0..3).map(|rank| format!("{rank} {}", reads[rank] * input.len())));
        }
    });
}

#[test]
fn endless_or_closed_input_holds_up_nothing() {
    Site::isolated().run(|| {
        sh("prun -n 2 --stdin all head -n 1 < <(yes)")
            .ok()
            .prints(["y", "y"]);
        sh("prun -n 2 --stdin all sh -c '[ $PRUN_RANK = 0 ] || head -c 5000000 | wc -c' </dev/zero")
            .ok()
            .prints(["5000000"]);
        sh("prun -n 2 sh -c 'cat; echo done' <&-")
            .ok()
            .prints(["done", "done"]);
        sh("prun -n 2 true <&- >&- 2>&-").ok();
    });
}

#[test]
fn lost_output_or_input_is_a_failure() {
    Site::cluster(1).run(|| {
        sh("prun -n 2 echo lost >&-")
            .exits(125)
            .says("cannot write to stdout");
        sh("prun -n 2 echo lost <&- >&- 2>&-").exits(125);
        for input in ["</", "0>written"] {
            sh(format!("prun -H n1 wc -c {input}"))
                .exits(125)
                .says("cannot read the job's input")
                .prints([""; 0]);
        }
    });
}

#[test]
fn a_prompt_shows_before_its_answer_is_typed() {
    Site::isolated().run(|| {
        let (reader, mut keyboard) = pipe().unwrap();
        let script = "[ $PRUN_RANK != 0 ] || { printf 'Name? '; read name; echo hello $name; }";
        let mut job = ranks("-n 2", script)
            .with(|job| _ = job.stdin(reader))
            .spawn();
        job.until("the prompt shows", |now| now.stdout == "Name? ");
        keyboard.write_all(b"Ada\n").unwrap();
        job.wait().exits(0).prints(["Name? hello Ada"]);
    });
}

#[test]
fn each_step_of_a_progress_bar_shows_as_it_is_drawn() {
    Site::isolated().run(|| {
        let script = format!(
            r"[ $PRUN_RANK = 1 ] || exit 0; for step in 1 2 3; do printf '\r%s0%%' $step >&2; {}; done",
            await_file("seen.$step")
        );
        let mut job = ranks("-n 2", &script).spawn();
        for step in 1..=3 {
            job.until("the step shows", |now| now.stderr.ends_with(&format!("\r{step}0%")));
            write(format!("seen.{step}"), "");
        }
        assert_eq!(job.wait().exits(0).stderr, "\r10%\r20%\r30%");
    });
}
