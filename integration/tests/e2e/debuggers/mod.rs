//! Parallel debuggers and other tools that read a job's process table.

pub(crate) mod mpir;
pub(crate) mod pmix_tools;

use prun_integration::*;

/// One rank in a table that a tool has printed as `row RANK HOST PID ... PROGRAM`.
#[derive(Debug, PartialEq)]
pub(crate) struct Row {
    pub(crate) host: String,
    pid: u32,
    pub(crate) program: String,
}

/// Waits until the tool has printed this many rows, and returns them.
#[track_caller]
fn await_rows(tool: &mut Running, count: usize) -> Vec<Row> {
    let has_all = |now: &Outcome| now.stdout.ends_with('\n') && rows(now).len() >= count;
    rows(&tool.until("the table is printed", has_all))
}

fn rows(outcome: &Outcome) -> Vec<Row> {
    let row = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        ["row", _, host, pid, .., program] => Some(Row {
            host: host.into(),
            pid: pid.parse().ok()?,
            program: program.into(),
        }),
        _ => None,
    };
    outcome.stdout.lines().filter_map(row).collect()
}

/// Requires that each row names the process of that rank on its node, and that all are in this state.
#[track_caller]
pub(crate) fn check_processes(rows: &[Row], state: &str) {
    for (rank, Row { host, pid, program }) in rows.iter().enumerate() {
        let node = node(host[1..].parse().unwrap());
        let look = format!(
            "[ /proc/{pid}/exe -ef {program} ]; grep -z ^PRUN_RANK= /proc/{pid}/environ | tr '\\0' ' '
            cut -d' ' -f3 /proc/{pid}/stat"
        );
        let wanted = format!("PRUN_RANK={rank} {state}\n");
        eventually(&format!("{host} has {wanted}"), || {
            node.administer(&look) == wanted
        });
    }
}
