"""Which programs a dry run may start for real."""

from __future__ import annotations

import os
import re
import shlex

from torch_fake.engine.errors import FakeTensorError, explain
from torch_fake.runner.files.redirection import current

_CHANGES_NOTHING = {
    "basename", "cat", "cd", "clear", "cut", "date", "df", "dirname", "du", "echo", "false", "fc-list", "file", "free",
    "getconf", "grep", "head", "hostname", "id", "ls", "lscpu", "md5sum", "nproc", "nvidia-smi", "printenv", "printf",
    "ps", "pwd", "sha256sum", "sleep", "stat", "stty", "sw_vers", "sysctl", "tail", "test", "tput", "tr", "true",
    "uname", "wc", "which", "whoami",
}  # fmt: skip
_ONLY_ASKS = re.compile(
    r"\S+ (--version|-version|-V)$|git version$|ldconfig -p$|pip3? (list|freeze|show)\b|git branch --show-current$"
    r"|git (-C \S+ )?(describe|diff|diff-index|log|ls-files|rev-list|rev-parse|show|status)\b(?!.*--output)"
)
_CHANGES_OTHER_MACHINES = re.compile(
    r"(aws|az|azcopy|bsub|gcloud|gsutil|kubectl|qsub|rclone|rsync|s3cmd|s5cmd|sbatch|scancel|scontrol requeue|scp|sftp"
    r"|srun|ssh|wandb|git (-C \S+ )?push|(hf|huggingface-cli) upload\S*)( |$)"
)
_ASSIGNMENT = re.compile(r"\w+=")
_BETWEEN_COMMANDS = re.compile(r"[;|&\n()`]+")
_TO_A_FILE = re.compile(r">(?!>?\s*/dev/)")


class RefusedProgram(FakeTensorError, PermissionError):
    """Libraries that only look for a tool take the second class to mean that it is not there."""


def program_position(words: list[str]) -> int:
    """Past the `NAME=value` words with which a shell's command can begin."""
    return next((position for position, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))


def admit(words: list[str]) -> None:
    """Without the kernel's guard, nothing else stands between a program and the real files."""
    overlay = current.overlay
    assert overlay is not None
    name = os.path.basename(words[0])
    text = " ".join((name, *words[1:]))
    is_remote = _CHANGES_OTHER_MACHINES.match(text)
    is_safe = not is_remote and (overlay.is_guarded or name in _CHANGES_NOTHING or _ONLY_ASKS.match(text))
    if not is_safe and name not in overlay.allowed.programs:
        overlay.refused[name] += 1
        danger = "other machines" if is_remote else "real files, and this system has no way to stop it"
        remedy = f"Pass --allow-program {shlex.quote(name)} to start it all the same."
        raise RefusedProgram(explain(f"this program could change {danger}.", text, remedy))
    overlay.commands[name] += 1


def admit_line(line: str) -> None:
    """For a shell's line that is too rich to rewrite. Whatever could be the start of a command is taken for one."""
    overlay = current.overlay
    assert overlay is not None
    plain = re.sub(r"\d?>&\d|&(?=>)", "", line)
    if not overlay.is_guarded and _TO_A_FILE.search(plain.replace(">>", ">")):
        problem = "this line could change real files, and this system has no way to stop it."
        raise RefusedProgram(explain(problem, line, "Name the file plainly, or write it from Python."))
    for command in _BETWEEN_COMMANDS.split(plain):
        words = command.split()
        if words := words[program_position(words) :]:
            admit(words)
