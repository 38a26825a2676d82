"""`vprof recipe`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vprof.cli.shared import Json


def recipe(
    name: Annotated[str, Argument(metavar="NAME", help="Such as cuda_gpu_kern_sum. For a list: nsys recipe --help")],
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT... [-- ARGUMENT...]",
            help="nsys reports or folders of them; then, after --, the recipe's own arguments.",
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FOLDER", help="Keep the recipe's files in this new folder.")
    ] = None,
    json: Json = False,
    nsys: Annotated[Path | None, Option(metavar="PATH", help="The nsys to use; also VPROF_NSYS.")] = None,
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers see the reports and nsys.")
    ] = None,
) -> None:
    """Run one of NVIDIA's nsys recipes, and print its tables."""
    from vprof import api
    from vprof.render.data import json_text
    from vprof.render.recipe_tables import recipe_blocks
    from vprof.render.terminal import show

    own = next((place for place, word in enumerate(inputs) if word.startswith("-")), len(inputs))
    tables = api.recipe(name, *inputs[:own], arguments=inputs[own:], output=output, nsys=nsys, dask=dask)
    if json:
        print(json_text({"recipe": name, "tables": tables}))
    else:
        show(recipe_blocks(name, tables, output))
