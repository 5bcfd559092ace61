//! Checks the bindings against the installed libpmix's headers.

use std::mem::offset_of;
use std::process::Command;

use super::ffi::*;
use super::upcalls::{SLOTS, UPCALLS};

#[test]
fn the_bindings_match_the_headers() {
    let flags = Command::new("pkg-config")
        .args(["--cflags", "pmix"])
        .output();
    let Some(flags) = flags.ok().filter(|flags| flags.status.success()) else {
        assert_ne!(
            std::env::var("CI").as_deref(),
            Ok("true"),
            "libpmix's headers are missing"
        );
        return eprintln!("skipped: libpmix's headers are missing");
    };
    let mut facts: Vec<String> = CONSTANTS
        .iter()
        .map(|(name, value)| format!("PMIX_{name} == {value:?}"))
        .collect();
    facts.extend(
        key::CONSTANTS
            .iter()
            .map(|(name, value)| format!("!__builtin_strcmp(PMIX_{name}, {value:?})")),
    );

    let layout = [
        ("sizeof(pmix_proc_t)", size_of::<Proc>()),
        ("sizeof(pmix_info_t)", size_of::<Info>()),
        ("sizeof(pmix_pdata_t)", size_of::<PData>()),
        ("sizeof(pmix_app_t)", size_of::<App>()),
        ("sizeof(pmix_query_t)", size_of::<Query>()),
        ("sizeof(pmix_proc_info_t)", size_of::<ProcInfo>()),
        ("sizeof(pmix_envar_t)", size_of::<Envar>()),
        (
            "offsetof(pmix_proc_info_t, state)",
            offset_of!(ProcInfo, state),
        ),
        ("offsetof(pmix_app_t, info)", offset_of!(App, info)),
        ("sizeof(pmix_data_array_t)", size_of::<DataArray>()),
        ("sizeof(pmix_data_buffer_t)", size_of::<DataBuffer>()),
        ("sizeof(pmix_topology_t)", size_of::<HwlocObject>()),
        ("sizeof(pmix_cpuset_t)", size_of::<HwlocObject>()),
        (
            "offsetof(pmix_info_t, value.data)",
            offset_of!(Info, value.data),
        ),
        (
            "offsetof(pmix_data_buffer_t, bytes_used)",
            offset_of!(DataBuffer, used),
        ),
    ];
    facts.extend(layout.map(|(expression, ours)| format!("{expression} == {ours}")));
    let word = size_of::<usize>();
    facts.extend(UPCALLS.map(|(slot, name, _)| {
        format!("offsetof(pmix_server_module_t, {name}) == {}", slot * word)
    }));
    facts.push(format!("sizeof(pmix_server_module_t) <= {}", SLOTS * word));

    let checks: String = facts
        .iter()
        .map(|fact| format!("_Static_assert({fact}, {fact:?});\n"))
        .collect();
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(
        &source,
        format!("#include <stddef.h>\n#include <pmix_server.h>\n{checks}"),
    )
    .unwrap();
    let flags = String::from_utf8(flags.stdout).unwrap();
    let compiler = Command::new("cc")
        .arg("-fsyntax-only")
        .args(flags.split_whitespace())
        .arg(source.path())
        .output()
        .unwrap();
    assert!(
        compiler.status.success(),
        "{}",
        String::from_utf8_lossy(&compiler.stderr)
    );
}
