//! Checks the bindings against the installed libpmix's headers.

use std::mem::offset_of;
use std::process::Command;

use super::ffi::*;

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
    let module = |slot| format!("offsetof(pmix_server_module_t, {slot})");
    let layout = [
        ("sizeof(pmix_proc_t)".into(), size_of::<Proc>()),
        ("sizeof(pmix_info_t)".into(), size_of::<Info>()),
        ("sizeof(pmix_pdata_t)".into(), size_of::<PData>()),
        ("sizeof(pmix_app_t)".into(), size_of::<App>()),
        ("sizeof(pmix_query_t)".into(), size_of::<Query>()),
        ("sizeof(pmix_proc_info_t)".into(), size_of::<ProcInfo>()),
        ("sizeof(pmix_envar_t)".into(), size_of::<Envar>()),
        (
            "offsetof(pmix_proc_info_t, state)".into(),
            offset_of!(ProcInfo, state),
        ),
        ("offsetof(pmix_app_t, info)".into(), offset_of!(App, info)),
        (module("publish"), offset_of!(Module, publish)),
        (module("lookup"), offset_of!(Module, lookup)),
        (module("unpublish"), offset_of!(Module, unpublish)),
        (module("spawn"), offset_of!(Module, spawn)),
        (module("connect"), offset_of!(Module, connect)),
        (module("disconnect"), offset_of!(Module, disconnect)),
        (module("query"), offset_of!(Module, query)),
        (module("group"), offset_of!(Module, group)),
        ("sizeof(pmix_data_array_t)".into(), size_of::<DataArray>()),
        ("sizeof(pmix_data_buffer_t)".into(), size_of::<DataBuffer>()),
        ("sizeof(pmix_topology_t)".into(), size_of::<Sourced>()),
        ("sizeof(pmix_cpuset_t)".into(), size_of::<Sourced>()),
        (
            "offsetof(pmix_info_t, value.data)".into(),
            offset_of!(Info, value.data),
        ),
        (
            "offsetof(pmix_data_buffer_t, bytes_used)".into(),
            offset_of!(DataBuffer, used),
        ),
        (module("direct_modex"), offset_of!(Module, direct_modex)),
        (module("notify_event"), offset_of!(Module, notify_event)),
        (module("log"), offset_of!(Module, log)),
        (module("job_control"), offset_of!(Module, job_control)),
    ];
    facts.extend(layout.map(|(expression, ours)| format!("{expression} == {ours}")));
    facts.push(format!(
        "sizeof(pmix_server_module_t) <= {}",
        size_of::<Module>()
    ));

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
