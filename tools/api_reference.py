"""Write docs/api.md from the signatures and Google-style docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import oneflow_face

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# Python API

These are all the public names, and each is imported from `oneflow_face`. There are examples of
[using a model](models.md#from-python) and of
[the head in your own loop](training.md#the-head-in-your-own-pytorch-loop).
`python tools/api_reference.py` writes this page from the docstrings."""
WIDTH = 100


def page() -> str:
    blocks = [INTRODUCTION]
    # The functions come first and the errors last.
    public = [getattr(oneflow_face, name) for name in oneflow_face.__all__]
    public.sort(key=lambda each: (inspect.isclass(each), each.__name__.endswith("Error")))
    for each in public:
        # The source keeps types and defaults as they were written, on every version of Python.
        node = ast.parse(inspect.getsource(each)).body[0]
        assert isinstance(node, ast.ClassDef | ast.FunctionDef)
        blocks += [f"## `{node.name}`"]
        blocks += _class(node) if isinstance(node, ast.ClassDef) else _function(node)
    return "\n\n".join(blocks) + "\n"


def _class(node: ast.ClassDef) -> Iterator[str]:
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    init = methods.get("__init__")
    docstring = "\n\n".join(
        filter(None, [ast.get_docstring(each) for each in (node, init) if each])
    )
    if init and "Args:" in docstring:  # Otherwise users do not call the class themselves.
        yield _signature(node.name, init)
    yield from _markdown(docstring)
    for name, method in methods.items():
        if not name.startswith("_"):
            yield f"### `{node.name}.{name}`"
            yield from _function(method)


def _function(node: ast.FunctionDef) -> Iterator[str]:
    if not any("property" in ast.unparse(each) for each in node.decorator_list):
        yield _signature(node.name, node)
    yield from _markdown(ast.get_docstring(node) or "")


def _signature(name: str, node: ast.FunctionDef) -> str:
    def parameter(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = node.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    words = [each for each in map(parameter, given.args, defaults) if each != "self"]
    if given.kwonlyargs:
        words += ["*", *map(parameter, given.kwonlyargs, given.kw_defaults)]
    if given.kwarg:
        words += [f"**{ast.unparse(given.kwarg)}"]
    result = f" -> {ast.unparse(node.returns)}" if node.returns and name == node.name else ""
    text = f"{name}({', '.join(words)}){result}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {each}," for each in words), f"){result}"])
    return f"```python\n{text}\n```"


def _markdown(docstring: str) -> Iterator[str]:
    """Keep the prose, and turn each section such as `Args:` into a list or a paragraph."""
    section = r"(?m)^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)"
    prose, *sections = re.split(section, docstring)
    if prose.strip():
        yield prose.strip()
    for title, body, after in zip(sections[0::3], sections[1::3], sections[2::3], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Returns":
            yield f"**Returns:** {body}"
        else:
            yield f"**{title.replace('Args', 'Arguments')}**"
            yield re.sub(r"(?m)^(\S[^:\n]*): ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        if after.strip():
            yield after.strip("\n")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
