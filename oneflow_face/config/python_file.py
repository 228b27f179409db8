"""Running a config file, and the neighbours that it imports, without leaving a trace."""

import ast
import builtins
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from oneflow_face.config import presets
from oneflow_face.errors import UserError
from oneflow_face.system.text import decode_text, read_bytes

MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class PythonFile:
    path: Path
    names: dict[str, Any]
    """The file's globals, after it ran."""
    lines: dict[str, list[int]]
    """The lines that may set each key."""
    imports_neighbours: bool


def run_file(path: Path) -> PythonFile:
    importer = _Importer(path)
    with running(path):
        tree = parse_file(path)
        module = importer.run(path, tree)
    return PythonFile(path, vars(module), _key_lines(tree), len(importer.modules) > 1)


def parse_file(path: Path) -> ast.Module:
    data = read_bytes(path, MAX_BYTES)
    with running(path):
        try:
            return ast.parse(data, str(path))
        except (SyntaxError, ValueError):
            # Python cannot parse UTF-16 bytes. A real syntax error is raised again here.
            return ast.parse(decode_text(data, path), str(path))


@contextmanager
def running(path: Path) -> Iterator[None]:
    """Run a user's code without bytecode files, with prints on stderr and errors as UserError."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        what = error.msg if isinstance(error, SyntaxError) else error
        raise UserError(
            f"{_place_of(error, path)}: {type(error).__name__}: {what}. "
            "A config file is Python; correct it and try again."
        ) from None
    finally:
        sys.dont_write_bytecode = before


def _place_of(error: BaseException, path: Path) -> str:
    """Name the innermost line of the traceback that belongs to a config file."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    own = [
        f"{file}, line {line}"
        for file, line in places
        if Path(file).parent == path.parent and not file.startswith("<")
    ]
    return own[-1] if own else str(path)


def _key_lines(tree: ast.Module) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            lines.setdefault(node.attr, []).append(node.lineno)
        elif isinstance(node, ast.keyword) and node.arg:
            lines.setdefault(node.arg, []).append(node.lineno)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            lines.setdefault(node.value, []).append(node.lineno)
    return lines


class _Importer:
    """Imports `.x`, `configs.x` and plain `x` from the file's folder, bypassing sys.modules.

    Config files change the objects that they import, so each load must start afresh. The first two
    forms fall back on the presets, so that a preset still works when it is copied elsewhere.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.package = ModuleType("configs")
        self.modules: dict[Path, ModuleType] = {}

    def run(self, path: Path, tree: ast.Module) -> ModuleType:
        module = self.modules[path] = ModuleType(f"configs.{path.stem}")
        own_builtins = vars(builtins) | {"__import__": self._import}
        vars(module).update(__file__=str(path.absolute()), __builtins__=own_builtins)
        exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
        return module

    def _import(
        self,
        name: str,
        scope: Any = None,
        local_scope: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        first, _, rest = name.partition(".")
        if level > 1:
            raise ImportError("only files of the same folder can be imported relatively")
        if level == 1 or first == "configs":
            inner = name if level else rest
            for wanted in [inner] if inner else fromlist or ():
                setattr(self.package, wanted, self._neighbour(wanted))
            return getattr(self.package, inner) if inner and fromlist else self.package
        beside = self.path.parent / f"{name}.py"
        if name not in sys.stdlib_module_names and beside != self.path and beside.is_file():
            return self._neighbour(name)
        return builtins.__import__(name, scope, local_scope, fromlist or (), level)

    def _neighbour(self, name: str) -> ModuleType:
        for folder in (self.path.parent, presets.FOLDER):
            path = folder / f"{name}.py"
            if path.is_file():
                return self.modules.get(path) or self.run(path, parse_file(path))
        raise ImportError(f"there is no {name}.py beside this file")
