"""Child programs. With a supervisor any may start; without one, only those that are known to change nothing."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping

from torch_fake.engine.diagnostics.errors import explain
from torch_fake.sandbox.policy import Sandbox
from torch_fake.sandbox.refusals import RefusedAccess

_CHANGES_NOTHING = {
    "basename", "cat", "cut", "df", "dirname", "du", "echo", "false", "fc-list", "free", "getconf", "grep", "head",
    "id", "ls", "lscpu", "md5sum", "nproc", "printenv", "printf", "ps", "pwd", "sha256sum", "sleep", "stat", "sw_vers",
    "tail", "test", "tput", "tr", "true", "uname", "wc", "which", "whoami",
}  # fmt: skip
_ONLY_ASKS = re.compile(
    r"(\S+ --version|clear|date( \+.*)?|file( -b)? [^-].*|git version|git branch --show-current|hostname|ldconfig -p"
    r"|nvidia-smi( -L| -q| topo -m| --(query|format|id)\S*)*|stty size|sysctl( -n)? [\w.]+)$"
    r"|git (-C \S+ )?(describe|diff|diff-index|log|ls-files|rev-list|rev-parse|show|status)\b(?!.*--output)"
)
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/", "/opt/homebrew/")  # a script of the user's can have any name
_ASSIGNMENT = re.compile(r"(?!PATH=)\w+=")
_SKIPS_STARTUP = re.compile(r"-[a-zA-Z]*[IES]")
_HARMLESS_REDIRECTION = re.compile(r"\d?>&\d|[\d&]?>\s*/dev/null(?!\S)")


def _refuse(command: str, name: str) -> RefusedAccess:
    problem = "this program could change real files or other machines, and this system has no way to stop it."
    return RefusedAccess(explain(problem, command, f"Pass --allow-program {shlex.quote(name)} to start it for real."))


def _joins_the_run(path: str, arguments: list[str]) -> bool:
    is_this_python = os.path.dirname(path) == os.path.dirname(sys.executable) and "python" in os.path.basename(path)
    options = arguments[: next((at for at, word in enumerate(arguments) if not word.startswith("-")), None)]
    return is_this_python and not any(map(_SKIPS_STARTUP.match, options))


def admit(sandbox: Sandbox, words: list[str], folder: str, environment: Mapping[str, str]) -> None:
    """Raises unless the command may start."""
    if sandbox.has_supervisor:
        return
    name, command = os.path.basename(words[0]), " ".join((os.path.basename(words[0]), *words[1:]))
    found = shutil.which(os.path.join(folder, words[0]) if os.sep in words[0] else name, path=environment.get("PATH"))
    if found and _joins_the_run(os.path.abspath(found), words[1:]):
        return
    is_systems = found is not None and found.startswith(_SYSTEM_FOLDERS)
    if name in sandbox.allowed.programs or (is_systems and (name in _CHANGES_NOTHING or _ONLY_ASKS.match(command))):
        return sandbox.record_start(name)
    if not (is_systems and name in ("sh", "bash") and words[1:2] == ["-c"] and len(words) == 3):
        raise _refuse(command, name)
    for each in _commands_in(words[2], name):
        admit(sandbox, each, folder, environment)


def _commands_in(line: str, shell: str) -> Iterator[list[str]]:
    """Only of a line that is a list or pipeline of plain commands."""
    plain = _HARMLESS_REDIRECTION.sub("", line)
    if set(plain) & set("$`<>(){}\\#\n"):
        raise _refuse(line, shell)
    words = shlex.shlex(plain, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    command: list[str] = []
    for word in (*words, ";"):
        if not word or not set(word) <= set(";|&"):
            command.append(word)
        elif command := list(itertools.dropwhile(_ASSIGNMENT.match, command)):
            yield command
            command = []
