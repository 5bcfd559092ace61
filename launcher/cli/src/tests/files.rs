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

#[test]
fn an_app_file_s_arguments_keep_their_bytes() {
    let arguments = |text: &[u8]| -> Vec<Vec<Vec<u8>>> {
        let (_file, path) = file(text);
        let programs = build(&format!("--app {path}")).job.programs.into_iter();
        let bytes = |args: Vec<OsString>| args.into_iter().map(OsString::into_vec).collect();
        programs.map(|program| bytes(program.args)).collect()
    };
    for word in [
        &b"caf\xe9"[..],
        b"\xbb\xa0\xbc",
        "a\u{200c}b".as_bytes(),
        "\u{200f}a\u{ad}".as_bytes(),
        "a\u{3000}b\u{fffd}\x1a.".as_bytes(),
    ] {
        let text = [b"# \xfc\r\n-n 1 app ", word, b" '", word, b"' # \xe9\r\n"].concat();
        assert_eq!(arguments(&text), [[word, word]], "{}", word.escape_ascii());
    }
    assert_eq!(
        arguments(b"-n 1 a x # C:\\\n\xef\xbb\xbf-n 1 b y\\\\\n-n 1 c \\\nz"),
        [[b"x".to_vec()], [b"y\\".to_vec()], [b"z".to_vec()]]
    );
}

#[test]
fn values_in_config_and_tune_files_keep_their_bytes() {
    let values = |option: &str, text: &[u8]| -> Vec<Vec<u8>> {
        let (_file, path) = file(text);
        let set = build(&format!("{option} {path} app")).job.environment.set;
        let own = set.into_iter().filter(|(name, _)| name != "PRUN_CONFIG");
        own.map(|(_, value)| value.into_vec()).collect()
    };
    for value in [&b"caf\xe9 \xa0."[..], "a\u{200c}\u{a0}\u{3000}b".as_bytes()] {
        let fill = |form: &[u8]| {
            form.split(|&byte| byte == b'@')
                .collect::<Vec<_>>()
                .join(value)
        };
        let config = b"# it's \xfc\x1b\n[env]\xe2\x80\x8b\nA\xa0=\xc2\xa0'@'\n\
            B = \"\"\"\n@\"\"\"\nC = \"\\\"@\"\n[mca]\nd = [ # \xe9\n'@']";
        let wanted = [value, value, &fill(b"\"@"), value];
        assert_eq!(values("--config", &fill(config)), wanted);
        assert_eq!(
            values("--tune", &fill(b"-x 'A=@'\nb = @ # \xe9")),
            [value; 2]
        );
    }
    let time = values("--config", b"[env]\nA = 2020-01-02 03:04:05.10");
    assert_eq!(time, [b"2020-01-02 03:04:05.10"]);
    let (_file, path) = file(r#"ssh = ["ssh", "a\tb'"]"#);
    let job = build(&format!("--config {path} app")).job;
    assert_eq!(job.remote.ssh, ["ssh", "a\tb'"]);
}
