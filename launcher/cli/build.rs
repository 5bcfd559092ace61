//! Exports the MPIR symbols from `prun`, since only dynamic symbols survive `strip`.

fn main() {
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let list = std::path::Path::new(&folder).join("dynamic.list");
    std::fs::write(&list, "{ MPIR_*; };\n").expect("OUT_DIR can be written");
    println!("cargo::rerun-if-changed=build.rs");
    // `-Wl` would split a path at its commas.
    println!("cargo::rustc-link-arg-bin=prun=-Xlinker");
    println!(
        "cargo::rustc-link-arg-bin=prun=--dynamic-list={}",
        list.display()
    );
}
