//! The build script of the C libraries, which gives each its soname.

use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// Raised when a program linked with an earlier release would break.
const ABI: u32 = 0;

fn main() {
    let package = env!("CARGO_PKG_NAME").trim_end_matches("-capi");
    let file = format!("lib{}.so", package.replace('-', "_"));
    let soname = format!("{file}.{ABI}");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");

    // Programs load the library by its soname, and cargo makes no such file. This link serves
    // those that use it uninstalled; it may be there already.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(profile) = out.ancestors().nth(3) {
        let _ = symlink(file, profile.join(soname));
    }
}
