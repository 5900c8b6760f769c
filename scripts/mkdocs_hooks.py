"""An MkDocs hook that expands `<!-- public names: MODULE -->` into mkdocstrings directives."""

import inspect
import re
from importlib import import_module


def list_directives(match):
    module = import_module(match[1])
    members = (getattr(module, name) for name in module.__all__)
    documented = (m for m in members if inspect.isclass(m) or inspect.isfunction(m))
    return "\n\n".join(f"::: {m.__module__}.{m.__qualname__}" for m in documented)


def on_page_markdown(markdown, **_):
    return re.sub(r"<!-- public names: ([\w.]+) -->", list_directives, markdown)
