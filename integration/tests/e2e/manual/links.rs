//! Links between the pages, and to the source.

use std::path::Path;

use prun_integration::{checkout, read};

use super::pages;

/// The lines that are not inside a fence.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("\n```").step_by(2).flat_map(str::lines)
}

fn links(page: &str) -> Vec<&str> {
    let outside_code = prose(page).flat_map(|line| line.split('`').step_by(2));
    let starts = outside_code.flat_map(|text| text.split("](").skip(1));
    starts
        .filter_map(|rest| Some(rest.split_once(')')?.0))
        .collect()
}

/// The name by which a link points at a heading.
fn anchor(heading: &str) -> String {
    let text = heading.trim_start_matches('#').trim().to_lowercase();
    let kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
    text.replace(' ', "-").chars().filter(kept).collect()
}

fn leads_somewhere(page: &str, link: &str) -> bool {
    let page = Path::new(&checkout()).join(page);
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() {
        page
    } else {
        page.with_file_name(file)
    };
    let has_heading = || prose(&read(&target)).any(|l| l.starts_with('#') && anchor(l) == heading);
    link.contains("://") || target.exists() && (heading.is_empty() || has_heading())
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for (path, text) in pages() {
        let lost = links(&text)
            .into_iter()
            .filter(|link| !leads_somewhere(&path, link));
        broken.extend(lost.map(|link| format!("{path}: {link}")));
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(!leads_somewhere(
        "README.md",
        "docs/limits.md#no-such-heading"
    ));
    assert!(!leads_somewhere("README.md", "docs/no-such-page.md"));
}

#[test]
fn the_index_lists_every_page_and_the_page_of_limits_every_list_of_them() {
    let [index, limits] =
        ["docs/README.md", "docs/limits.md"].map(|p| read(format!("{}/{p}", checkout())));
    for (path, text) in pages() {
        let Some(name) = path.strip_prefix("docs/") else {
            continue;
        };
        assert!(
            name == "README.md" || links(&index).contains(&name),
            "docs/README.md lacks a link to {name}"
        );
        if prose(&text).any(|line| line == "## Limits") {
            let link = format!("{name}#limits");
            assert!(
                links(&limits).contains(&&*link),
                "docs/limits.md lacks {link}"
            );
        }
    }
}
