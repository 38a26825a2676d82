"""A finding's commands, ready to paste."""

import shlex
from dataclasses import fields, replace

from vprof.finding import Finding, is_command
from vprof.redact import redact
from vprof.run.loaded import LoadedRun

_INPUTS = "INPUT..."


def with_commands(run: LoadedRun, finding: Finding) -> Finding:
    return replace(finding, commands=commands_in(run, finding.fix))


def commands_in(run: LoadedRun, fix: str) -> list[str]:
    lines = [line.strip() for line in fix.splitlines() if is_command(line)]
    return list(dict.fromkeys(line.replace(_INPUTS, _arguments(run)) if _INPUTS in line else line for line in lines))


def _arguments(run: LoadedRun) -> str:
    """The inputs and options that load the same run again."""
    # A path that begins with a dash would be read as a flag.
    words = [f"./{label}" if label.startswith("-") and label != "-" else label for label in run.inputs.labels]
    for option in fields(run.options):
        value, flag = getattr(run.options, option.name), "--" + option.name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, tuple):
            words += [flag, ":".join(map(str, value))]
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return shlex.join(redact(word) if "://" in word else word for word in words)
