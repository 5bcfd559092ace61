"""The keys by which a group's ranks know each other. Two ranks need one key in common."""

import contextlib
import hashlib
import os
import re
import secrets
import stat
import tempfile
from pathlib import Path

VARIABLE = "PRUN_TORCH_KEY"
SHORTEST = 16
LONGEST = 4096


def key_file() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config, "prun", "torch.key")


def _create(path: Path) -> None:
    """Of ranks that race, the first wins, and none sees a file that is half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".torch.key.") as new:
        new.write(f"{secrets.token_hex(32)}\n")
        new.flush()
        os.fsync(new.fileno())
        try:
            os.link(new.name, path)
        except FileExistsError:
            return


def _read(path: Path, flags: int) -> bytes:
    with open(os.open(path, os.O_RDONLY | flags), "rb") as file:
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if not (stat.S_ISREG(status.st_mode) and is_private):
            raise ValueError(
                f"{path} must be a file of yours that nobody else may read or write; "
                f"remove it to get a new key, or set {VARIABLE}"
            )
        key = file.read(LONGEST).strip()
    if len(key) < SHORTEST:
        raise ValueError(f"{path} has under {SHORTEST} characters; remove it to get a new key")
    return key


def _users_key() -> bytes:
    """From the home folder or, where that cannot be written, from this host's temporary folder."""
    path = key_file()
    with contextlib.suppress(OSError):
        # For a user without a home folder, the path still starts with "~".
        if path.is_absolute():
            if not path.exists():
                _create(path)
            return _read(path, 0)
    path = Path(tempfile.gettempdir(), f"prun-torch-{os.geteuid()}.key")
    if not path.exists():
        _create(path)
    # Another user may have left a link or a pipe there.
    return _read(path, os.O_NOFOLLOW | os.O_NONBLOCK)


def keys() -> list[bytes]:
    """This rank's keys, best first."""
    if given := os.environ.get(VARIABLE):
        if len(given.strip()) < SHORTEST:
            raise ValueError(f"{VARIABLE} must have at least {SHORTEST} characters")
        return [hashlib.sha256(os.fsencode(given.strip())).digest()]
    # The name of a job of prun's is random, and hidden from other users.
    job = os.environ.get("PMIX_NAMESPACE", "")
    found = [job.encode()] if re.fullmatch(r"prun-[0-9a-f]{32}@\d+", job) else []
    try:
        # A group may span several launchers.
        found.append(_users_key())
    except OSError as error:
        if not found:
            raise ValueError(
                f"cannot keep a key in {key_file()}: {error}; set {VARIABLE}"
            ) from None
    except ValueError:
        # The job's own key is enough where the file is unfit, as on a file system without modes.
        if not found:
            raise
    return [hashlib.sha256(key).digest() for key in found]
