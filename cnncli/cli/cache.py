from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Format,
)
from cnncli.cli.printing import say, say_json
from cnncli.support.text import byte_size


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove the decoded images and features.")] = False,
    form: AsFormat = Format.text,
) -> None:
    """Show the cache's place and size, or clear it."""
    from cnncli.data.cache import cache_folder, cache_limit, cache_size, clear_cache

    before = cache_size()
    if clear:
        clear_cache()
    size = cache_size()
    if form is Format.json:
        return say_json({"path": cache_folder(), "bytes": size, "limit": cache_limit(), "freed": before - size})
    freed = f" Freed {byte_size(before - size)}." if clear else ""
    return say(
        cache_folder(),
        f"{byte_size(size)} of decoded images and features, under a limit of {byte_size(cache_limit())}.{freed}",
    )
