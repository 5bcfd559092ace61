//! The manual: its commands run, and its links lead somewhere. docs/internals/testing.md has the
//! rules.

mod blocks;
pub(crate) mod commands;
mod links;

use std::fs;

use prun_integration::{Site, checkout, have_command, read, sh};

/// The pages, by their paths in the checkout, with their texts.
fn pages() -> Vec<(String, String)> {
    let mut paths = vec!["README.md".to_owned(), "CONTRIBUTING.md".to_owned()];
    let mut folders = vec!["docs".to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(format!("{}/{folder}", checkout())).unwrap() {
            let entry = entry.unwrap();
            let path = format!("{folder}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                folders.push(path);
            } else if path.ends_with(".md") {
                paths.push(path);
            }
        }
    }
    paths.sort();
    let with_text = |path: String| {
        let text = read(format!("{}/{path}", checkout()));
        (path, text)
    };
    paths.into_iter().map(with_text).collect()
}

#[test]
fn the_page_of_benchmarks_agrees_with_its_plots() {
    if !have_command("python3") {
        return;
    }
    Site::host().run(|| {
        let redraw = format!(
            "python3 {}/integration/bench --redraw benchmarks.md",
            checkout()
        );
        let docs = format!("{}/docs", checkout());
        sh(format!(
            "cp -r {docs}/benchmarks.md {docs}/plots .; {redraw}"
        ))
        .ok();
        // If this fails, run the same command on the page itself.
        sh(format!(
            "diff benchmarks.md {docs}; diff -r plots {docs}/plots"
        ))
        .ok();

        let change = r#"sed -Ei 's/"ratio": [0-9.]+/"ratio": 0.31/g' plots/launch.svg"#;
        sh(format!("{change}; {redraw}")).ok();
        assert!(read("benchmarks.md").contains("| 0.31x |"));
        for plot in ["overview", "launch"] {
            assert!(read(format!("plots/{plot}.svg")).contains(">0.31x"));
        }
    });
}
