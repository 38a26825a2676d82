"""What vprof's own source says."""

import ast
from collections import defaultdict
from pathlib import Path

import vprof

PACKAGE = Path(vprof.__file__).parent


def finding_homes():
    """For each finding's id, the folders whose code makes it."""
    homes = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding":
                first = node.args[0]
                for choice in (first.body, first.orelse) if isinstance(first, ast.IfExp) else (first,):
                    homes[choice.value].add(path.parent.name)
    return homes
