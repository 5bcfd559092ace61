use std::time::Duration;

use super::*;
use crate::Lane;

pub(crate) fn with(variables: &[(&str, &str)]) -> Settings {
    let environment = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    Settings {
        environment,
        ..Settings::default()
    }
}

fn config(name: &str, value: &str) -> Result<Config> {
    Config::new(&with(&[(name, value)]))
}

#[test]
fn files_are_decoded_and_never_altered() {
    let wide = "\u{feff}[settings]\nrails = 3".encode_utf16();
    let wide: Vec<_> = wide.flat_map(u16::to_le_bytes).collect();
    for bytes in [&wide[..], b"# caf\xe9\n[settings]\nrails = 3"] {
        assert_eq!(parse_file(bytes).unwrap()["PRUN_RAILS"], "3");
    }
    let refusal = parse_file(b"[settings]\nstats_dest = 'file:caf\xe9'").unwrap_err();
    assert!(refusal.starts_with("stats_dest holds a byte"), "{refusal}");
}

#[test]
fn the_nearest_source_wins() {
    let mut settings = with(&[("PRUN_TLS", " "), ("UCX_TLS", "tcp")]);
    let file = |path: &str, text: &str| (path.into(), parse_file(text.as_bytes()).unwrap());
    settings.files = vec![
        file(
            "user",
            "\u{feff}[settings]\r\nrails = 3\r\ntls = ['sm', 'self']",
        ),
        file("site", "[settings]\nrails = 4\nWAIT = 'spin'"),
    ];
    let seen = |settings: &Settings, setting| {
        format!(
            "{} {}",
            settings.get(setting).text,
            settings.get(setting).source
        )
    };
    assert_eq!(
        [&TLS, &RAILS, &WAIT, &PRECONNECT].map(|setting| seen(&settings, setting)),
        ["tcp UCX_TLS", "3 user", "spin site", "no default"]
    );
    settings.environment.insert("PRUN_TLS".into(), "sm".into());
    assert_eq!(seen(&settings, &TLS), "sm PRUN_TLS");
    settings.set("UCX_TLS", "self");
    assert_eq!(seen(&settings, &TLS), "self program");
}

#[test]
fn errors_name_their_source() {
    assert!(
        parse_file(b"[settings]\n\ntls = sm")
            .unwrap_err()
            .starts_with("line 3: ")
    );
    let settings = Settings {
        files: vec![("a.toml".into(), parse_file(b"settings.rails = 0").unwrap())],
        ..Settings::default()
    };
    assert_eq!(
        Config::new(&settings).unwrap_err().to_string(),
        "a.toml: rails = \"0\": expected a number from 1 to 255"
    );
    for (name, value) in [
        ("UCX_TLS", "tpc"),
        ("UCX_RNDV_THRESH", "inner:1"),
        ("UCX_STATS_TRIGGER", "signal:KILL"),
        ("UCX_STATS_DEST", "file:"),
        ("UCX_IB_SL", "16"),
        ("UCX_IB_GID_INDEX", "-1"),
        ("UCX_RC_RETRY_COUNT", "8"),
        ("UCX_RC_MAX_NUM_EPS", "many"),
        ("UCX_ATOMIC_MODE", "nic"),
        ("SHMEM_SYMMETRIC_HEAP_SIZE", "-1"),
    ] {
        assert!(
            config(name, value)
                .unwrap_err()
                .to_string()
                .starts_with(&format!("{name}={value}: "))
        );
    }
}

#[test]
fn sizes_and_times() {
    let sizes =
        ["0", "8k", "8 KB", "1.5MiB", "2g", "12b", "INF"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [0, 8192, 8192, 3 << 19, 2 << 30, 12, usize::MAX]);
    assert!(
        [
            "",
            "k",
            "1.2.3",
            "8x",
            "8ib",
            "-1",
            "99999999T",
            "99999999999999999999"
        ]
        .iter()
        .all(|text| parse_size(text).is_err())
    );
    let times = ["2", "0.5s", "3ms", "2m"].map(|text| parse_duration(text).unwrap());
    assert_eq!(times, [2000, 500, 3, 120_000].map(Duration::from_millis));
    assert_eq!(parse_duration(&"9".repeat(400)), parse_duration("inf"));
}

#[test]
fn transport_lists_read_as_in_ucx() {
    let lanes = |list| {
        config("UCX_TLS", list)
            .map(|config| [config.shared_memory, config.single_copy, config.tcp])
            .unwrap()
    };
    assert_eq!(lanes("self,posix"), [true, false, false]);
    assert_eq!(lanes("rc_x, SHM,cuda_copy"), [true, true, false]);
    assert_eq!(lanes("^cma,ud:aux"), [true, false, true]);
    assert_eq!(lanes("^posix"), [true, true, true]);
    assert_eq!(lanes("^posix,sysv,tcp"), [false, true, false]);
}

#[test]
fn rdma_settings_read_as_in_ucx() {
    let rdma = |name, text| config(name, text).unwrap().rdma;
    for (list, wanted) in [
        ("all", [true, true]),
        ("ib,sm", [true, true]),
        ("rc_x,ud:aux", [true, false]),
        ("dc_x", [false, true]),
        ("tcp", [false, false]),
        ("^ib", [false, false]),
        ("^rc", [false, true]),
        ("^dc,rc_x,ud:aux", [true, true]),
    ] {
        let lanes = rdma("UCX_TLS", list);
        assert_eq!([lanes.rc, lanes.ud], wanted, "{list}");
    }
    let codes = ["1s", "67ms", "0", "inf"].map(|text| rdma("UCX_RC_TIMEOUT", text).timeout_code());
    assert_eq!(rdma("UCX_IB_PATH_MTU", "1024").mtu, 3);
    assert_eq!(codes, [18, 14, 1, 31]);
    // By default the last retry comes 7 times 34 s after the first try.
    let shares = ["", "8s"].map(|text| rdma("PRUN_PEER_TIMEOUT", text).timeout_code());
    assert_eq!(shares, [23, 18]);
    assert_eq!(rdma("UCX_IB_TRAFFIC_CLASS", "0x6a").traffic_class, 106);
}

#[test]
fn thresholds_may_differ_by_distance() {
    let sizes = |name, text| {
        [Lane::SharedMemory, Lane::Tcp]
            .map(|lane| config(name, text).unwrap().rendezvous.towards(lane))
    };
    let [intra, inter] = sizes("UCX_RNDV_THRESH", "auto");
    assert_eq!(sizes("UCX_RNDV_THRESH", "1k"), [1024, 1024]);
    assert_eq!(
        sizes("UCX_RNDV_THRESH", "intra:8,inter:inf"),
        [8, usize::MAX]
    );
    assert_eq!(sizes("UCX_RNDV_THRESH", "inter:8"), [intra, 8]);
    assert_eq!(sizes("UCX_ZCOPY_THRESH", "16"), [16, inter]);
}

#[test]
fn only_settings_that_do_nothing_get_a_note() {
    assert_eq!(
        with(&[
            ("UCX_TLS", "^rc"),
            ("UCX_IB_GID_INDEX", "3"),
            ("PRUN_RANK", "0")
        ])
        .notes(),
        [""; 0]
    );
    let notes = with(&[
        ("UCX_RC_MLX5_TM_ENABLE", "y"),
        ("UCX_STATS_DEST", "udp:n1"),
        ("PRUN_RNDV_TRESH", "1"),
    ])
    .notes();
    let wanted = [
        "UCX_RC_MLX5_TM_ENABLE: no effect",
        "UCX_STATS_DEST=udp:n1: no report",
        "PRUN_RNDV_TRESH is not a setting; did you mean PRUN_RNDV_THRESH?",
    ];
    assert!(
        notes.len() == 3
            && notes
                .iter()
                .zip(wanted)
                .all(|(note, wanted)| note.starts_with(wanted)),
        "{notes:?}"
    );
}
