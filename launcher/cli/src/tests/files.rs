//! Files as people save them, and errors that point into them.

use super::*;

#[test]
fn errors_in_files_point_at_the_place() {
    for (option, text, wanted) in [
        (
            "--config",
            "\nmap_bye = 'core'",
            ":2:1: unknown key; did you mean 'map-by'?",
        ),
        (
            "--config",
            "bind-to = 'cor'",
            ":1:11: bind-to: unknown binding policy",
        ),
        ("--config", "bind-to = core", ":1:11: text needs quotes"),
        ("--config", "map-by=numa", ":1:8: text needs quotes"),
        ("--config", "bind-to = “core”", ":1:11: a typographic quote"),
        (
            "--config",
            "future = 1\nversion = 2",
            ":2:11: this prun reads config files of version 1",
        ),
        (
            "--config",
            "dry-run = true",
            "only be given on the command line",
        ),
        (
            "--config",
            "[env]\nmap-by = 'core'",
            ":2:1: this option belongs above",
        ),
        (
            "--config",
            "map-by = 'core'\nMAP_BY = 'numa'",
            ":2:1: this is already set",
        ),
        ("--tune", "-x A=1\n-n 4", ":2:1: expected --mca"),
        ("--tune", "-x A='1", ":1:6: this quote is never closed"),
        (
            "--app",
            "-n 1 a\n-n two b",
            ":2:4: -n: expected a whole number",
        ),
        ("--app", "–n 1 a", ":1:1: '–n' has a typographic dash"),
        ("--app", "--app x", "only the command line"),
    ] {
        let (_file, path) = file(text);
        let report = refusal(&format!(
            "{option} {path} {}",
            if option == "--app" { "" } else { "app" }
        ));
        assert!(
            report.contains(wanted) && report.contains('^'),
            "{text}: {report}"
        );
    }
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    for (option, text, line) in [
        (
            "--config",
            "# узлы\nMap_By = 'numa'\nhosts = ['a:2', 'b']\n\
             ssh = ['ssh', '-o', 'A B']\n[mca]\npml = 'ob1'\n",
            "--map-by numa --hosts a:2,b --ssh \"ssh -o 'A B'\" --mca pml ob1 app",
        ),
        (
            "--tune",
            "# 注\n-x A = 1 --mca pml ob1\nbtl = \"^openib\" # old\n\
             hwloc_base_binding_policy=core\n",
            "-x A=1 --mca pml ob1 --mca btl ^openib --bind-to core app",
        ),
        (
            "--app",
            "# é\n-genv A 1\n\n-n 2 \\\n one 'a b' :\n-n 1 -x B=2 two # last",
            "-genv A 1 -n 2 one 'a b' : -n 1 -x B=2 two",
        ),
    ] {
        let utf16 = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let forms: [Vec<u8>; 5] = [
            text.into(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
            text.replace(" = ", "\u{a0}=\t")
                .replace("-n ", "-n\u{a0}")
                .into(),
            text.replace('\n', " \r").into(),
            utf16,
        ];
        for form in forms {
            let (_file, path) = file(&form);
            let built = match option {
                "--config" => try_build("app", &[("PRUN_CONFIG", &path)]).unwrap(),
                "--tune" => build(&format!("--tune {path} app")),
                _ => build(&format!("--app {path}")),
            };
            assert_eq!(built.whole, build(line).whole, "{}", form.escape_ascii());
        }
    }
}
