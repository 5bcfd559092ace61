"""Makes wheels: for `make wheel` as a script, and for pip as the build backend.

maturin builds the Python package, but cannot put commands beside a module. So its wheel is given
the tree of `packaging/install` as data, which pip spreads over the environment's prefix. The
commands then find their libraries as in any other installation.
"""

import argparse
import base64
import csv
import hashlib
import io
import os
import platform
import shutil
import stat
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

PACKAGING = Path(__file__).resolve().parent
CHECKOUT = PACKAGING.parent
# The srun plugin belongs to one release of Slurm, and pip keeps its own list of files.
LEFT_OUT = (
    "lib/prun/libprun_spank.so",
    "lib/prun/prun",
    "share/modulefiles/",
    "share/prun/installed-files",
)


def run(*command: str | Path) -> str:
    """Runs a command in the checkout, and returns its output."""
    try:
        done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    except FileNotFoundError:
        sys.exit(f"wheel: {command[0]} is not installed, or not on PATH")
    if done.returncode != 0:
        sys.exit(f"wheel: `{' '.join(map(str, command))}` failed")
    return done.stdout


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file with its relative name. A link counts as its target, since wheels have none."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.relative_to(folder).parts:
            yield str(path.relative_to(folder)), path


def build_package(work: Path, options: Sequence[str], before: Sequence[str | Path] = ()) -> Path:
    """Has maturin build its wheel, and returns the folder into which that is unpacked."""
    # maturin would warn that it is not the backend that pip calls.
    os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
    run(*before, "maturin", "build", "--locked", "--out", work / "maturin", *options)
    (wheel,) = (work / "maturin").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(work / "package")
    return work / "package"


def copy_package(work: Path, built: Path) -> Path:
    """Makes the same folder with the module in `built`, and so compiles nothing."""
    folder = work / "package"
    for name, path in files_in(CHECKOUT / "python" / "prun"):
        (folder / "prun" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "prun" / name).symlink_to(path)
    (folder / "prun" / "_native.abi3.so").symlink_to(built / "libprun_python.so")
    options = ["--compatibility", "linux", "--interpreter", sys.executable]
    run("maturin", "pep517", "write-dist-info", "--metadata-directory", folder, *options)
    return folder


def install_tree(work: Path, built: Path, native: Path) -> Path:
    """Installs the build `built`. `native` is one that runs here, to write the man pages."""
    run(PACKAGING / "install", built, work / "tree", native)
    return work / "tree"


def pack(package: Path, tree: Path, folder: Path, compress: bool = True) -> Path:
    """Writes the wheel of a package and an installed tree into `folder`."""
    (info,) = (path.name for path in package.glob("*.dist-info"))
    release = info.removesuffix(".dist-info")
    lines = (package / info / "WHEEL").read_text().splitlines()
    (tag,) = (line.removeprefix("Tag: ") for line in lines if line.startswith("Tag: "))

    files = dict(files_in(package))
    files.pop(f"{info}/RECORD", None)
    files[f"{info}/licenses/THIRD-PARTY-NOTICES"] = tree / "share/doc/prun/THIRD-PARTY-NOTICES"
    for name, path in files_in(tree):
        if name.startswith("bin/"):
            files[f"{release}.data/scripts/{path.name}"] = path
        elif not name.startswith(LEFT_OUT):
            files[f"{release}.data/data/{name}"] = path

    folder.mkdir(parents=True, exist_ok=True)
    wheel, record = folder / f"{release}-{tag}.whl", io.StringIO()
    draft, rows = wheel.with_suffix(f".{os.getpid()}"), csv.writer(record, lineterminator="\n")
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(draft, "w") as archive:

        def add(name: str, data: bytes, mode: int = 0o644) -> None:
            # Every entry keeps the default date, so that equal builds give equal wheels.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(entry, data, method)

        # The format recommends that the metadata come last.
        for name in sorted(files, key=lambda name: name.startswith(info)):
            data = files[name].read_bytes()
            add(name, data, 0o755 if name.startswith(f"{release}.data/scripts/") else 0o644)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            rows.writerow([name, f"sha256={digest.decode()}", len(data)])
        rows.writerow([f"{info}/RECORD", "", ""])
        add(f"{info}/RECORD", record.getvalue().encode())
    return draft.replace(wheel)


def manylinux_wheel(work: Path, folder: Path, arch: str) -> Path:
    """The wheel that needs only glibc 2.28. It shares its build with the release archive."""
    target = folder / "build"
    builds = {
        each: Path(run(PACKAGING / "portable-build", target, each).rstrip("\n"))
        for each in {arch, platform.machine()}
    }
    tree = install_tree(work, builds[arch], builds[platform.machine()])
    run(PACKAGING / "check-glibc", *tree.glob("bin/*"), *tree.glob("lib/**/*.so"))
    options = ["--release", "--target-dir", str(target)]
    options += ["--compatibility", "manylinux_2_28", "--auditwheel", "check"]
    return pack(build_package(work, options, [PACKAGING / "toolchain", arch]), tree, folder)


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """PEP 517's hook: a wheel for this system, built with its Rust and linked to its hwloc.

    The one setting is `profile`, which names a profile of cargo's.
    """
    profile = (config_settings or {}).get("profile", "release")
    target = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target")
    built = target / ("debug" if profile == "dev" else profile)
    if not shutil.which("cargo"):
        sys.exit(
            "wheel: building prun needs Rust, but cargo is not on PATH; install it with rustup"
        )
    options = ["--profile", profile, "--target-dir", str(target)]
    unused = [f"--exclude=prun-{name}" for name in ("spank", "examples", "integration")]
    run("cargo", "build", "--locked", "--workspace", *unused, *options)
    (built / "THIRD-PARTY-NOTICES").write_text(run(PACKAGING / "notices"))
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        options += ["--compatibility", "linux", "--auditwheel", "skip"]
        package, tree = build_package(work, options), install_tree(work, built, built)
        return pack(package, tree, Path(wheel_directory)).name


class UnsupportedOperation(Exception):
    """PEP 517's way for a backend to say that it makes no source distribution."""


def build_sdist(sdist_directory: str, config_settings: dict[str, str] | None = None) -> str:
    raise UnsupportedOperation("prun has no source distribution; build a wheel from a checkout")


def main() -> None:
    parser = argparse.ArgumentParser(prog="wheel", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the wheels go")
    parser.add_argument("arches", nargs="*", metavar="ARCH", help="x86_64 or aarch64")
    parser.add_argument("--from", dest="built", type=Path, help="pack this build, as it is")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    for arch in arguments.arches or [platform.machine()]:
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            if arguments.built:
                built = arguments.built.resolve()
                package, tree = copy_package(work, built), install_tree(work, built, built)
                print(pack(package, tree, folder, compress=False))
            else:
                print(manylinux_wheel(work, folder, arch))


if __name__ == "__main__":
    main()
