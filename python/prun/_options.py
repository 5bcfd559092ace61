"""Turns commands and keyword arguments into the words that prun's options take."""

import datetime
import numbers
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

Word: TypeAlias = str | bytes | int | float | os.PathLike[str] | os.PathLike[bytes]
Option: TypeAlias = (
    Word | bool | datetime.timedelta | Sequence[Word] | Mapping[str, Word | None] | None
)

_ALIASES = {"n": "np", "cwd": "wdir"}
# A list sets these options once for each item, by the name on the right.
_REPEATED = {
    "env": "env",
    "path": "path",
    "preload-file": "preload-file",
    "preload-files": "preload-file",
    "ssh-arg": "ssh-arg",
}
# The items of these are the words of a command. Those of all other options are joined by commas.
_COMMANDS = {"ssh", "ssh-args"}


class Program:
    """One of several programs of a job, with options of its own, such as `n`, `env` and `cwd`."""

    def __init__(self, command: Sequence[Word] | os.PathLike[str], **options: Option) -> None:
        words = [command] if isinstance(command, str | bytes | os.PathLike) else command
        self.command = [_word("the command", word) for word in words]
        self.options = options

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Program({self.command!r}{options})"


Command: TypeAlias = Sequence[Word | Program] | os.PathLike[str] | Program


def programs_of(command: Command) -> list[Program]:
    if isinstance(command, Program):
        return [command]
    if isinstance(command, str | bytes | os.PathLike):
        return [Program(command)]
    programs = [item for item in command if isinstance(item, Program)]
    words = [item for item in command if not isinstance(item, Program)]
    if programs and words:
        raise TypeError("a command is a list of words or a list of Program, and not a mixture")
    return programs or [Program(words)]


def settings_of(options: Mapping[str, Option]) -> Iterator[tuple[str, str]]:
    """Each option's name and value as the command takes them. `None` leaves an option out."""
    for keyword, value in options.items():
        name = _ALIASES.get(keyword, keyword.replace("_", "-"))
        if isinstance(value, bool):
            yield name, "yes" if value else "no"
        elif isinstance(value, datetime.timedelta):
            yield name, f"{value.total_seconds():f}"
        elif isinstance(value, Mapping) and name == "env":
            yield from _variables(value)
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
            words = [_word(keyword, item) for item in value]
            if name in _REPEATED:
                yield from ((_REPEATED[name], word) for word in words)
            else:
                yield name, shlex.join(words) if name in _COMMANDS else ",".join(words)
        elif isinstance(value, float):
            # A time cannot have an exponent.
            yield name, f"{value:.9f}"
        elif value is not None:
            yield name, _word(keyword, value)


def _variables(variables: Mapping[str, Word | None]) -> Iterator[tuple[str, str]]:
    for name, value in variables.items():
        if "=" in name:
            raise ValueError(f"env: the name {name!r} holds '='")
        yield ("unset-env", name) if value is None else ("env", f"{name}={_word('env', value)}")


def _word(place: str, value: object) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real):
        return str(value)
    hint = "; the job's input is given as `input`" if place == "stdin" else ""
    raise TypeError(f"{place} takes text, paths and numbers, not {type(value).__name__}{hint}")
