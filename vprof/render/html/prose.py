"""Sentences on a page: terms explain themselves, flags stay whole, and a command links to its section."""

import re
from collections.abc import Iterable

from markupsafe import Markup, escape

from vprof.catalog.terms import TERMS
from vprof.phrases import printable
from vprof.render.section import Section

_EXPLANATIONS = list(TERMS.values())
_TERM = "|".join(f"(?P<term{place}>{pattern})" for place, pattern in enumerate(TERMS))
_MARKED = re.compile(
    rf"(?<![\w./:=-])(?:(?P<flag>--[a-z][a-z0-9-]{{1,32}})|vprof (?P<command>[a-z]+)|{_TERM})(?![\w/=-]|\.\w)",
    re.IGNORECASE,
)
_FOR_THE_SAME_INPUTS = re.compile(r"vprof (\w+) INPUT\.\.\.")


def anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


class Prose:
    def __init__(self, sections: Iterable[Section] = (), explains: bool = True) -> None:
        self._titles: dict[str, str] = {}
        for section in sections:
            if section.command:
                self._titles.setdefault(section.command, section.title)
        self._explains = explains
        self._explained: set[str] = set()

    def begin_section(self) -> str:
        """A term is explained where it first stands in each section, as a reader may jump to any."""
        self._explained.clear()
        return ""

    def __call__(self, text: str) -> Markup:
        text, pieces, done = printable(text), [], 0
        for match in _MARKED.finditer(text):
            pieces += [escape(text[done : match.start()]), self._marked(match)]
            done = match.end()
        return Markup().join([*pieces, escape(text[done:])])

    def link_for(self, command: str) -> Markup | None:
        """To the section that shows what this command would print."""
        match = _FOR_THE_SAME_INPUTS.fullmatch(command)
        return self._link(match[1]) if match else None

    def _link(self, command: str) -> Markup | None:
        title = self._titles.get(command)
        return Markup('<a href="#{}">the {} section</a>').format(anchor(title), title) if title else None

    def _marked(self, match: re.Match[str]) -> Markup:
        words, group = match[0], match.lastgroup or ""
        if group == "flag":
            return Markup("<code>{}</code>").format(words)
        if group == "command":
            return self._link(match["command"]) or escape(words)
        if not self._explains or group in self._explained:
            return escape(words)
        self._explained.add(group)
        explanation = _EXPLANATIONS[int(group.removeprefix("term"))]
        return Markup('<dfn tabindex="0" data-meaning="{}">{}</dfn>').format(explanation, words)
