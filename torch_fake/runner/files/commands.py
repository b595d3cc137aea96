"""Child processes. Plain file commands act on the overlay; other programs run, with its paths in their arguments."""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch_fake.runner.files.programs import admit, admit_line, program_position
from torch_fake.runner.files.redirection import is_path, redirects, to_read, to_write, using

_SHELLS = {"sh", "bash", "zsh", "dash"}
# A word with its quotes, or one of the shell's operators.
_TOKEN = re.compile(r"""\d?>&\d|[\d&]?>>?|&&|\|\||[;|&<()\n]|(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;|&<>()"'\\])+""")
_REDIRECTION = re.compile(r"[\d&]?>>?")
_SEPARATORS = {";", "&&", "||", "|", "&", "\n", "(", ")"}
_TOO_RICH = re.compile(r"[$`{#]|<<|\bcd\s")

# Each is given a command's words and environment, and gives the words to run in its place, or None.
STAND_INS: list[Callable[[list[str], Mapping[str, str]], list[str] | None]] = []


def _remove(flags: str, paths: list[str]) -> None:
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path) and "r" in flags.lower():
            shutil.rmtree(path)
        elif "f" not in flags or os.path.lexists(path):
            os.unlink(path)


def _pairs(paths: list[str]) -> list[tuple[str, str]]:
    *sources, target = paths
    into = os.path.isdir(target)
    return [(each, os.path.join(target, os.path.basename(each.rstrip("/"))) if into else target) for each in sources]


def _copy(flags: str, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        if os.path.isdir(source) and set(flags) & set("rRa"):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)


def _move(flags: str, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        shutil.move(source, target)


def _link(flags: str, paths: list[str]) -> None:
    replaces_link = "n" in flags and os.path.islink(paths[-1])
    for source, target in [(paths[0], paths[-1])] if replaces_link else _pairs(paths):
        if "f" in flags and os.path.lexists(target):
            os.unlink(target)
        (os.symlink if "s" in flags else os.link)(source, target)


def _each(act: Callable[[str, Path], object]) -> Callable[[str, list[str]], object]:
    return lambda flags, paths: [act(flags, Path(path)) for path in paths]


# Each program, with the flags that are understood.
_EMULATED: dict[str, tuple[str, Callable[[str, list[str]], object]]] = {
    "rm": ("rRfv", _remove),
    "cp": ("rRafpv", _copy),
    "mv": ("fv", _move),
    "ln": ("sfnv", _link),
    "mkdir": ("pv", _each(lambda flags, path: path.mkdir(parents="p" in flags, exist_ok="p" in flags))),
    "rmdir": ("v", _each(lambda flags, path: path.rmdir())),
    "touch": ("", _each(lambda flags, path: path.touch())),
}


def _emulate(words: list[str], folder: str) -> str | None:
    """Carry out a file command. Gives "true" or "false" to run in its place, or None if it is not one."""
    known, act = _EMULATED.get(os.path.basename(words[0]), ("", None))
    flags = "".join(word[1:] for word in words[1:] if word.startswith("-"))
    paths = [word for word in words[1:] if not word.startswith("-")]
    if act is None or not paths or not set(flags) <= set(known):
        return None
    kept = len(paths) - 1 if act is _link and "s" in flags else 0  # a link holds its text as written
    try:
        act(flags, paths[:kept] + [os.path.join(folder, path) for path in paths[kept:]])
    except OSError as error:
        print(f"{words[0]}: {error}", file=sys.stderr)
        return "false"
    return "true"


def _translate(word: str, folder: str) -> str:
    path = os.path.join(folder, word)
    return actual if word and os.path.isfile(path) and (actual := to_read(path)) != path else word


def _rewrite_words(words: list[str], folder: str, environment: Mapping[str, str]) -> list[str]:
    if os.path.basename(words[0]) in _SHELLS and words[1:2] == ["-c"] and len(words) > 2:
        return [*words[:2], _rewrite_line(words[2], folder, environment), *words[3:]]
    outcome = _emulate(words, folder)
    return [outcome] if outcome else _for_real(words, folder, environment)


def _for_real(words: list[str], folder: str, environment: Mapping[str, str]) -> list[str]:
    if stand_in := next(filter(None, (find(words, environment) for find in STAND_INS)), None):
        return stand_in
    admit(words)
    return [_translate(word, folder) for word in words]


def _expand(token: str, folder: str) -> list[str]:
    (word,) = shlex.split(token)
    if word != token:
        return [word]
    word = os.path.expanduser(word)
    return sorted(glob.glob(word, root_dir=folder or None)) or [word]


def _rewrite_line(line: str, folder: str, environment: Mapping[str, str]) -> str:
    """File commands take effect at once, so only those before any other program in the line can be emulated."""
    tokens = _TOKEN.findall(line)
    if _TOO_RICH.search(line) or "".join("".join(tokens).split()) != "".join(line.split()):
        admit_line(line)
        return line
    rewritten: list[str] = []
    command: list[str] = []
    for token in [*tokens, "\n"]:
        if token in _SEPARATORS:
            is_certain = all(each in ("true", "&&", ";", "\n") for each in rewritten)
            rewritten += [*_rewrite_command(command, folder, environment, is_certain), token]
            command = []
        else:
            command.append(token)
    return " ".join(rewritten)


def _rewrite_command(tokens: list[str], folder: str, environment: Mapping[str, str], is_certain: bool) -> list[str]:
    words: list[str] = []
    redirections: list[str] = []
    remaining = iter(tokens)
    for token in remaining:
        if _REDIRECTION.fullmatch(token):
            target = os.path.join(folder, _expand(next(remaining, "''"), folder)[0])
            redirections += [token, shlex.quote(to_write(target, keep=token.endswith(">>")))]
        else:
            (redirections if ">&" in token else words).append(token)
    start = program_position(words)
    if start == len(words):
        return [*words, *redirections]
    expanded = [word for token in words[start:] for word in _expand(token, folder)]
    if is_certain and (outcome := _emulate(expanded, folder)):
        return [outcome, *redirections]
    real = _for_real(expanded, folder, environment)
    return [*words[:start], *(words[start:] if real == expanded else map(shlex.quote, real)), *redirections]


@redirects(os, "system")
def _system(original: Any, command: Any) -> int:
    return original(_rewrite_line(os.fsdecode(command), "", os.environ))


@redirects(os, "execv", "execve", "posix_spawn", "posix_spawnp")
def _start_directly(original: Any, path: Any, argv: Any, *rest: Any, **options: Any) -> Any:
    """All of `os.exec*` and `os.spawn*` come through here."""
    if original.__name__ != "posix_spawnp" and not os.path.exists(path):  # `execvp` tries each folder of PATH
        return original(path, argv, *rest, **options)
    words = [os.fsdecode(word) for word in (path, *argv[1:])]
    real = _rewrite_words(words, "", rest[0] if rest and rest[0] is not None else os.environ)
    if real == words:
        return original(path, argv, *rest, **options)
    return original(shutil.which(real[0]) or real[0], real, *rest, **options)


@redirects(subprocess.Popen, "__init__")
def _start(original: Any, process: Any, args: Any, *rest: Any, **options: Any) -> None:
    words = [os.fsdecode(word) for word in ([args] if is_path(args) else args)]
    folder, environment = os.fsdecode(options.get("cwd") or ""), options.get("env") or os.environ
    if words and options.get("shell"):
        words[0] = _rewrite_line(words[0], folder, environment)
    elif words:
        words = _rewrite_words(words, folder, environment)
    if folder:
        options["cwd"] = to_read(folder)
    with using(None):
        original(process, words, *rest, **options)
    process.args = args
