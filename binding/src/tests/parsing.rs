//! Tests host lists and policies, as people write and save them.

use super::{hostfile, request, text};
use crate::hostlist::Slots;
use crate::text::{TextFile, nearest};
use crate::{CpuSet, HostList, limits};

fn shown(list: &HostList) -> String {
    let entries = list.entries.iter().map(|entry| {
        let user = entry.extras().user.iter().map(|user| format!("{user}@"));
        let slots = match entry.slots {
            Slots::Unstated => String::new(),
            Slots::Stated(count) => format!("={count}"),
            Slots::PerCpu => "=*".to_owned(),
        };
        format!("{}{}{slots}", user.collect::<String>(), entry.name)
    });
    entries.collect::<Vec<_>>().join(" ")
}

#[test]
fn every_form_of_host_is_read() {
    for (written, expected) in [
        ("a,b:4, c:*,d:AUTO,", "a b=4 c=* d=*"),
        ("h[08-10]:2", "h08=2 h09=2 h10=2"),
        ("r[9-10]n[1,3]-ib", "r9n1-ib r9n3-ib r10n1-ib r10n3-ib"),
        ("me@a:2,1997,192.0.2.7:3", "me@a=2 1997 192.0.2.7=3"),
        (
            "[2001:db8::1]:4,2001:db8::4,me@[fe80::1%ib0]",
            "2001:db8::1=4 2001:db8::4 me@fe80::1%ib0",
        ),
        ("a:4:mlx5_0,b:4:mlx5_0:2", "a=4 b=4"),
    ] {
        assert_eq!(shown(&written.parse().unwrap()), expected);
        assert_eq!(shown(&hostfile(written).unwrap()), expected);
    }
    for (line, expected) in [
        ("a SLOTS = 2 Max-Slots=4", "a=2"),
        ("a : 2", "a=2"),
        ("a 2", "a=2"),
        ("a 2 all.q@a.example.org UNDEFINED", "a=2"),
        ("// b\na slots=2 // c", "a=2"),
        ("a slots=2, user=me port=2222", "me@a=2"),
        ("a:2 binding=user:0,1 ifhn=a-ib", "a=2"),
        ("2001:db8:: slots=2", "2001:db8::=2"),
    ] {
        assert_eq!(shown(&hostfile(line).unwrap()), expected);
    }
}

#[test]
fn a_name_is_never_an_option_or_a_command() {
    for name in [
        "-oProxyCommand=x",
        "-l@a",
        "a@-b",
        "a;b",
        "$(a)",
        "a b",
        "-[1-2]",
        "a/b",
        "'a'",
        "a[1-2];",
    ] {
        assert!(name.parse::<HostList>().is_err(), "{name}");
        assert!(HostList::default().push(name, None).is_err(), "{name}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "# rack 1\na slots=2\nb:3\n";
    let typed = "\u{feff}# 机架 — it's Ü\r\na\u{a0}slots\u{3000}=\t2\u{200b}\r\n\r\nb:3\u{1a}";
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let forms: [Vec<u8>; 5] = [
        typed.into(),
        clean.replace('\n', "\r").into(),
        utf16(typed, u16::to_le_bytes),
        utf16(typed, u16::to_be_bytes),
        b"# \xbb\xfa\xbc\xdc\x85 x\na\xa0slots=2\nb:3".into(),
    ];
    for bytes in forms {
        assert_eq!(hostfile(&bytes), hostfile(clean), "{bytes:?}");
    }
}

#[test]
fn a_value_has_the_bytes_of_the_file() {
    use std::os::unix::ffi::OsStrExt;
    let mut rng = fastrand::Rng::with_seed(1);
    let alphabet = b"a \xa0\xc2\xe9\xe2\x80\x8c\xef\xbf\xbd\xf0\x9f\xed";
    for _ in 0..5000 {
        let value: Vec<u8> = (0..8).filter_map(|_| rng.choice(*alphabet)).collect();
        let file = text([b"\xef\xbb\xbf# \xfc\r\n", &value[..]].concat()).unwrap();
        let line = file.text().lines().nth(1).unwrap();
        let exact = file.exact(file.span_of(line).unwrap(), line).unwrap();
        assert_eq!(exact.as_bytes(), value);
    }
    let half_a_pair = text(b"\xff\xfe\n\0\x00\xd8a\0").unwrap();
    let error = half_a_pair
        .exact(1..5, &half_a_pair.text()[1..])
        .unwrap_err();
    assert!(error.to_string().starts_with("file:2:1: "), "{error}");
}

#[test]
fn a_mistake_shows_its_file_line_and_a_caret() {
    assert_eq!(
        hostfile("# é\r\nn1\r\nn2\tslots=many # x\r\n")
            .unwrap_err()
            .to_string(),
        "file:3:10: expected a number of slots, found 'many'\n  3 | n2 slots=many # x\n    |          ^^^^"
    );
    for (lines, part) in [
        (
            "a slost=2",
            ":1:3: unknown host setting 'slost'; did you mean 'slots'?",
        ),
        (
            "a slots=2\nA slots=2",
            ":2:3: the slots of A are stated twice",
        ),
        ("a slots=3 max_slots=2", "above max_slots"),
        ("a slots=-1", "found '-1'"),
        ("a b", ":1:3: expected a setting"),
        ("a[3-1]", ":1:3: the range '3-1' runs backwards"),
        ("a[1-2", ":1:2: this '[' is never closed"),
        ("a\nb\u{200c}c", ":2:1: 'b\u{200c}c' is not a host name"),
        ("a\0\n\0", "UTF-16 with a byte-order mark"),
        ("# only this", "file: names no host"),
        ("\x7fELF\x02\0\0\0", "not a text file"),
    ] {
        let error = hostfile(lines).unwrap_err().to_string();
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn an_error_stays_short_and_printable() {
    let error = hostfile(format!("{}a\x1b[2J{}", " ".repeat(9999), "x".repeat(9999))).unwrap_err();
    let error = error.to_string();
    assert!(error.len() < 500 && !error.contains('\x1b'), "{error}");
}

#[test]
fn a_huge_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(limits::FILE_BYTES + 1).unwrap();
    for path in [file.path(), "/dev/zero".as_ref()] {
        let error = TextFile::read(path).unwrap_err().to_string();
        assert!(error.contains("limit of 64 MiB"), "{error}");
    }
}

#[test]
fn an_unknown_word_gets_the_nearest() {
    for (words, hint) in [
        ("map=sockt", "'socket'"),
        ("map=ppr:2:nuam", "'numa'"),
        ("map=core:oversubcribe", "'OVERSUBSCRIBE'"),
        ("map=rack", "choose from slot, node"),
        ("bind=core:overlod", "'overload-allowed'"),
        ("rank=spam", "'span'"),
        ("memory=interleaved", "'interleave'"),
        ("dialect=hidra", "'hydra'"),
    ] {
        let error = request(words).unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
    assert_eq!(nearest("zzz", ["slot", "node"]), None);
}

#[test]
fn a_cpu_set_has_one_form() {
    let set: CpuSet = "8,2-3,0-2,4".parse().unwrap();
    assert_eq!((set.to_string().as_str(), set.len()), ("0-4,8", 6));
    assert_eq!(set, set.iter().collect());
    assert!(set.contains(4) && !set.contains(5));
}
