"""Digests of a user's objective: its code, and the values and the other code that it reads.

They do not depend on the process, the file or the line where the code was defined. Libraries count only by name.
What the objective itself writes to as it runs, such as a counter, is its state, and does not count.
"""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from numbers import Number
from pathlib import Path, PurePath
from tokenize import TokenError
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from isotron.losses import Objective
from isotron.redaction import HIDDEN, is_secret, masked
from isotron.runs.identity import Digests

_ENTRY_POINTS = {"__call__", "prepare", "forward"}
_MUTATORS = {"append", "appendleft", "extend", "update", "clear", "setdefault", "add_", "copy_"}
_BOOKKEEPING = {"NOP", "NOT_TAKEN", "RESUME", "PRECALL", "PUSH_NULL", "EXTENDED_ARG"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_HEAP_TYPE = 1 << 9
_MAX_ELEMENTS = 2**20


def objective_digests(objective: Objective) -> Digests:
    """Digest the objective's bytecode, and also its source, which still compares under another version of Python."""

    def digest(read_code: Callable[[CodeType], object]) -> str:
        described = _Describer(type(objective).__module__, read_code).describe(objective, set())
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    try:
        source = digest(_source_of)
    except (OSError, SyntaxError, TokenError):  # Code that was typed at a prompt has no source.
        source = None
    return {"python": sys.implementation.cache_tag, "bytecode": digest(_bytecode_of), "source": source}


class _Describer:
    """Turns a value into nested lists of text."""

    def __init__(self, own_module: str, read_code: Callable[[CodeType], object]) -> None:
        self._own_module = own_module
        self._read_code = read_code
        self._open: list[object] = []

    def describe(self, value: Any, names: set[str]) -> object:
        """Describe a value. Of a module or a config, only the attributes in `names`, which the code reads, count."""
        if isinstance(value, np.generic | PurePath):
            return str(value)
        if value is None or isinstance(value, Enum | str | bytes | Number | range | slice | torch.dtype):
            return repr(masked(value))
        if any(value is each for each in self._open):
            return "a cycle"
        self._open.append(value)
        described = self._describe_parts(value, names)
        self._open.pop()
        return described

    def _describe_parts(self, value: Any, names: set[str]) -> object:
        describe = partial(self.describe, names=names)
        if isinstance(value, torch.Tensor | np.ndarray):
            return _describe_array(value)
        if isinstance(value, list | tuple):
            return list(map(describe, value))
        if isinstance(value, set | frozenset | dict):
            return sorted(map(describe, value.items() if isinstance(value, dict) else value), key=repr)
        if isinstance(value, partial):
            return describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return describe([value.__func__, value.__self__])
        if isinstance(value, FunctionType) and not self._is_library(value.__globals__.get("__name__", "__main__")):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, ModuleType) and self._is_library(value.__name__):
            return value.__name__
        if (wrapped := _wrapped_by(value)) is not None:
            return describe(wrapped)
        lightning = sys.modules.get("lightning.pytorch")  # It is slow to import, and check-data does not need it.
        if lightning and isinstance(value, lightning.LightningModule | lightning.Callback | lightning.Trainer):
            return type(value).__name__  # These objects change during the run.
        return getattr(value, "__name__", "") if inspect.isroutine(value) else self._describe_instance(value, names)

    def _describe_function(self, function: FunctionType) -> object:
        code = function.__code__
        read = {each.argval for each in _instructions(code) if each.opname == "LOAD_GLOBAL"}
        values = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                values[name] = cell.cell_contents
        state = set(_written_names(code))
        parts = [_without(values, state), function.__defaults__, function.__kwdefaults__]
        return [self._read_code(code), self.describe(parts, _names_in(code) - state)]

    def _describe_class(self, kind: type) -> object:
        if self._is_library_class(kind):
            return kind.__name__
        special = ("__call__",) if is_dataclass(kind) else ("__call__", "__init__")
        members = {
            name: member
            for name, member in vars(kind).items()
            if name in special or not name.startswith(("__", "_abc_"))
        }
        names, state = self._read_and_written(kind, _ENTRY_POINTS)
        return [kind.__name__, self.describe([kind.__bases__, _without(members, state)], names)]

    def _describe_instance(self, value: Any, names: set[str]) -> object:
        kind = type(value)
        names, state = self._read_and_written(kind, names | _ENTRY_POINTS)
        attributes = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        attributes |= getattr(value, "__dict__", {})
        state |= {name for name in attributes if isinstance(getattr(kind, name, None), cached_property)}
        if isinstance(value, Mapping):
            attributes = {name: value[name] for name in names if name in value}
        elif isinstance(value, torch.nn.Module):
            attributes = _without(attributes, {*vars(torch.nn.Module())})
            attributes |= {**value._parameters, **value._buffers, **value._modules}
        elif not isinstance(value, Objective):
            # For a logger or a namespace, only what is read counts. A distribution's tensors are its settings.
            kept = torch.Tensor | np.ndarray | Number if callable(value) else torch.Tensor | np.ndarray
            attributes = {name: each for name, each in attributes.items() if name in names or isinstance(each, kept)}
        return self.describe([kind, _without(attributes, state)], names)

    def _read_and_written(self, kind: type, methods: set[str]) -> tuple[set[str], set[str]]:
        """Return the names that these methods of a class use, and those that they write to, following their calls."""
        bases = [base for base in kind.__mro__ if issubclass(base, Objective) or not self._is_library_class(base)]
        read = set(methods)
        written: set[str] = set()
        pending = list(methods)
        while pending:
            name = pending.pop()
            for method in (vars(base).get(name) for base in bases if name != "__init__"):
                while (inner := _wrapped_by(method)) is not None:
                    method = inner
                if isinstance(method, FunctionType):
                    pending += _names_in(method.__code__) - read
                    read |= _names_in(method.__code__)
                    written.update(_written_names(method.__code__))
        return read - written, written

    def _is_library_class(self, kind: type) -> bool:
        is_exported = hasattr(sys.modules.get(kind.__module__), kind.__name__)  # `exec` gives a class no true module.
        return not kind.__flags__ & _HEAP_TYPE or (is_exported and self._is_library(kind.__module__))

    def _is_library(self, module: str) -> bool:
        """Tell whether a module is a library. The objective's own module never is, even if it is installed."""
        if module.startswith("isotron."):
            return True
        if module in ("__main__", self._own_module) and module not in sys.stdlib_module_names:
            return False
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        is_installed = bool({"site-packages", "dist-packages"} & set(file.parts))
        return is_installed or module in sys.builtin_module_names or file.is_relative_to(sysconfig.get_path("stdlib"))


def _describe_array(value: torch.Tensor | np.ndarray) -> object:
    """Hash a tensor or an array. A large one, such as a teacher's weight, is sampled at even intervals."""
    if 0 in value.shape or (isinstance(value, torch.Tensor) and value.is_meta):
        return list(value.shape)
    value = value.detach().to_dense() if isinstance(value, torch.Tensor) else value
    picked = value.reshape(-1)[:: int(np.prod(value.shape)) // _MAX_ELEMENTS + 1]
    numbers = picked.cpu().contiguous().view(torch.uint8).numpy() if isinstance(picked, torch.Tensor) else picked
    content = repr(numbers.tolist()).encode() if numbers.dtype == object else numbers.tobytes()
    return [list(value.shape), hashlib.sha256(content).hexdigest()]


def _wrapped_by(value: Any) -> Any:
    """Return the function inside a property or a library's decorator, or None."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return inspect.getattr_static(value, "__wrapped__", None)


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    """Leave out `names`, and hide what is named as a secret, so that a token can be rotated."""
    return {name: HIDDEN if is_secret([name], value) else value for name, value in values.items() if name not in names}


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """List the code's instructions, and those of the functions and comprehensions inside it."""
    inner = [each for constant in code.co_consts if isinstance(constant, CodeType) for each in _instructions(constant)]
    return [*dis.get_instructions(code), *inner]


def _names_in(code: CodeType) -> set[str]:
    """Return the attributes that the code reads, and its strings, which may be keys."""
    loads = (each for each in _instructions(code) if each.opname in (*_ATTRIBUTE_LOADS, "LOAD_CONST"))
    return {each.argval for each in loads if isinstance(each.argval, str)}


def _written_names(code: CodeType) -> Iterator[str]:
    """Yield the `x` of each `self.x = 1`, `x[0] = 1` and `x.append(1)`, and of each global that is assigned."""
    latest_name: dict[object, str] = {}  # By where an expression starts in the source.
    for each in _instructions(code):
        start = each.positions and (each.positions.lineno, each.positions.col_offset)
        if each.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            yield each.argval
        elif each.opname in _ITEM_STORES or (each.opname in _ATTRIBUTE_LOADS and each.argval in _MUTATORS):
            if start in latest_name:
                yield latest_name[start]
        elif each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", *_ATTRIBUTE_LOADS):
            latest_name[start] = each.argval


def _bytecode_of(code: CodeType) -> object:
    """List the instructions, without what depends on line breaks, docstrings or the imports in the same file."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _BOOKKEEPING]
    offsets = [each.offset for each in kept]
    listed: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for each in kept:
        argument = each.argval
        if isinstance(argument, CodeType):
            argument = _bytecode_of(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif each.opcode in dis.hasjrel:
            argument = bisect_left(offsets, argument)
        elif each.opname == "KW_NAMES":  # Python 3.11 does not resolve it.
            argument = code.co_consts[each.arg or 0]
        listed.append(("LOAD_ATTR" if each.opname in _ATTRIBUTE_LOADS else each.opname, argument))
    return listed


def _source_of(code: CodeType) -> object:
    """Return the function's syntax tree, which has no comments and no layout."""
    source = inspect.getsource(code)
    return _as_lists(ast.parse(f"if True:\n{source}" if source[0].isspace() else source))


def _as_lists(node: Any) -> object:
    """Convert a syntax tree to lists, without the empty fields that each version of Python adds."""
    if isinstance(node, list):
        return list(map(_as_lists, node))
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _as_lists(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *fields]
