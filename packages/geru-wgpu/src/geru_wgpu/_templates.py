"""The `.wgsl` files. WGSL has no preprocessor and no generics, so they are Jinja templates."""

import functools
import itertools
from typing import Any


@functools.cache
def environment() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("geru_wgpu", "wgsl"),
        line_statement_prefix="#",
        line_comment_prefix="##",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def render(name: str, **facts: Any) -> str:
    return environment().get_template(f"{name}.wgsl").render(facts, product=itertools.product)
