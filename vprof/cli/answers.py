"""`summarize`, and the command of each topic."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from typer import Option

from vprof.cli.shared import Csv, Inputs, Json, Shared, one_format, with_shared_options
from vprof.topics import Listed


@with_shared_options
def summarize(shared: Shared, inputs: Inputs, json: Json = False) -> None:
    """The answer, on one screen: tokens/s, where the time goes, and what to change first."""
    from vprof.cli.printing import print_summary

    print_summary(shared.load(*inputs), json)


def topic_command(listed: Listed) -> Callable[..., None]:
    def command(
        shared: Shared,
        inputs: Inputs,
        json: Json = False,
        csv: Csv = False,
        flag: bool = False,
        values: list[str] | None = None,
    ) -> None:
        from vprof.cli.printing import print_topic

        one_format(json, csv)
        topic = listed.topic
        if flag or values:
            assert topic.other_answer, "a topic that is listed with an option needs another answer"
            topic = replace(topic, answer=topic.other_answer(values or []))
        print_topic(shared.load(*inputs), topic, json, csv)

    *usual, flag, values = inspect.signature(command).parameters.values()
    if own := listed.option:
        option = Option(own.name, help=own.help, metavar=own.metavar)
        usual.append(
            values.replace(annotation=Annotated[list[str] | None, option])
            if own.metavar
            else flag.replace(annotation=Annotated[bool, option])
        )
    command.__signature__ = inspect.Signature(usual)  # type: ignore[attr-defined]
    command.__name__, command.__doc__ = listed.name, listed.help
    return with_shared_options(command)
