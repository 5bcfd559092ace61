"""Finds the commands that came with this package."""

import functools
from pathlib import Path

from prun import _native
from prun._errors import StartError


@functools.cache
def _folder() -> Path:
    module = Path(_native.__file__).absolute()
    # pip puts commands in PREFIX/bin and the package in PREFIX/lib/pythonX.Y/site-packages, or with
    # --target directly in PREFIX. In a checkout, the module is a link into cargo's folder.
    folders = [module.resolve().parent, *(prefix / "bin" for prefix in module.parents[1:5])]
    for folder in folders:
        if (folder / "prunctl").is_file():
            return folder
    raise StartError(f"the commands of prun are missing for {module.parent}; install it again", 125)


def command(name: str) -> Path:
    """`prun` or `prunctl`. PATH is not searched, since PRRTE also installs a `prun`."""
    return _folder() / name
