//! The manual: its commands run, and its links lead somewhere. docs/testing.md has the rules.

mod blocks;
mod commands;
mod links;

use std::fs;

use prun_integration::{Site, checkout, have_command, read, sh};

/// The pages, by their paths in the checkout, with their texts.
fn pages() -> Vec<(String, String)> {
    let docs = fs::read_dir(format!("{}/docs", checkout())).unwrap();
    let mut paths: Vec<_> = docs
        .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()))
        .filter(|path| path.ends_with(".md"))
        .chain(["README.md".to_owned()])
        .collect();
    paths.sort();
    let with_text = |path: String| {
        let text = read(format!("{}/{path}", checkout()));
        (path, text)
    };
    paths.into_iter().map(with_text).collect()
}

#[test]
fn the_plots_show_the_tables_of_the_benchmarks() {
    if !have_command("python3") {
        return;
    }
    Site::host().run(|| {
        let redraw = format!(
            "python3 {}/integration/bench --redraw benchmarks.md",
            checkout()
        );
        let docs = format!("{}/docs", checkout());
        sh(format!("cp {docs}/benchmarks.md .; {redraw}")).ok();
        // If this fails, run the same command on the page itself.
        sh(format!(
            "diff benchmarks.md {docs}; diff -r plots {docs}/plots"
        ))
        .ok();

        sh(format!(
            "sed -Ei 's/\\| [0-9.]+x \\|/| 0.31x |/' benchmarks.md; {redraw}"
        ))
        .ok();
        for plot in ["overview", "launch"] {
            assert!(read(format!("plots/{plot}.svg")).contains(">0.31x"));
        }
    });
}
