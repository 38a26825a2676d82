"""How a result shows itself in Python: as text in a terminal, and as HTML in a notebook."""

from collections.abc import Callable
from typing import TypeVar

from vprof.render.blocks import Block
from vprof.render.terminal import as_text
from vprof.result import Result

View = TypeVar("View", bound=Callable[..., list[Block]])


def shows(kind: type[Result]) -> Callable[[View], View]:
    """Marks the view by which results of this kind print themselves. They know nothing of rendering."""

    def register(view: View) -> View:
        def as_html(result: Result) -> str:
            from vprof.render.html import markup  # only here, as the terminal needs no templates

            return markup.as_html(view(result))

        for name, method in {"__repr__": lambda result: as_text(view(result)), "_repr_html_": as_html}.items():
            setattr(kind, name, method)
        return view

    return register
