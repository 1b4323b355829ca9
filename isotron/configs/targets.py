"""Builds what a `_target_` names, after checking that every class in it has the right base class."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, get_args, get_origin

from hydra._internal.utils import _locate

from isotron.errors import IsotronError, first_line

T = TypeVar("T")

_HYDRA_KEYS = ("_target_", "_partial_", "_recursive_", "_convert_")
_GENERIC_MODULES = ("builtins", "typing", "types", "collections.abc")
"""The modules of annotations that nearly any class satisfies, such as `object` and `Callable`."""


def build_target(key: str, entry: Mapping[str, Any], kind: type[T], nested_kinds: tuple[type, ...] = ()) -> T:
    """Build a subclass of `kind`, as Hydra's `instantiate` would, but without resolving its arguments again.

    A `_target_` among the arguments must be of `kind`, of `nested_kinds`, or of the class that annotates the argument.
    """
    if entry.get("_partial_"):
        raise IsotronError(f"{key} is built at once, so it cannot be _partial_.")
    return _builder(key, entry, (kind,), (kind, *nested_kinds))()


def find_class(key: str, target: Any, kinds: tuple[type, ...]) -> type:
    """Import the class that `key` names, and refuse it unless it is a subclass of one of `kinds`."""
    found = target
    if isinstance(target, str) and ".__main__" not in target:  # Importing a package's __main__ would run its program.
        try:
            found = _locate(target)  # The public `get_object` also logs each error.
        except (ImportError, ValueError) as error:
            advice = " Is its module on PYTHONPATH?" if isinstance(error.__cause__, ImportError) else ""
            reason = _reason(error.__cause__ or error)
            raise IsotronError(f"{key} cannot be built from {target}: {reason}.{advice}") from error
    if not isinstance(found, type) or not any(kind in found.__mro__ for kind in kinds):
        wanted = " or ".join(dict.fromkeys(kind.__name__ for kind in kinds))
        raise IsotronError(f"{key} names {target}, but should name a class that derives from {wanted}.")
    return found


def _builder(key: str, value: Any, kinds: tuple[type, ...], nested_kinds: tuple[type, ...]) -> Callable[[], Any]:
    """Check all targets in `value`, and return a function that builds it."""
    if isinstance(value, list | tuple):
        items = [_builder(f"{key}.{i}", item, kinds, nested_kinds) for i, item in enumerate(value)]
        return lambda: [item() for item in items]
    if not isinstance(value, Mapping):
        return lambda: value
    if "_target_" not in value:
        parts = {name: _builder(f"{key}.{name}", item, kinds, nested_kinds) for name, item in value.items()}
        return lambda: {name: part() for name, part in parts.items()}
    found = find_class(key, value["_target_"], kinds)
    given = {name: item for name, item in value.items() if name not in _HYDRA_KEYS}
    builders = {
        name: _builder(f"{key}.{name}", item, (*nested_kinds, *_annotated(found, name)), nested_kinds)
        for name, item in given.items()
        if value.get("_recursive_", True)
    }

    def build() -> Any:
        arguments = given | {name: builder() for name, builder in builders.items()}
        try:
            construct = partial(found, *arguments.pop("_args_", ()), **arguments)
            return construct if value.get("_partial_") else construct()
        except Exception as error:  # The user's class may raise anything.
            raise IsotronError(f"{key} cannot be built from {value['_target_']}: {_reason(error)}.") from error

    return build


def _annotated(owner: type, argument: str) -> tuple[type, ...]:
    with suppress(KeyError, NameError, AttributeError, TypeError, ValueError):
        return tuple(_classes_in(inspect.signature(owner, eval_str=True).parameters[argument].annotation))
    return ()


def _classes_in(annotation: Any) -> Iterator[type]:
    origin = get_origin(annotation) or annotation
    if isinstance(origin, type) and origin.__module__ not in _GENERIC_MODULES and origin is not inspect.Parameter.empty:
        yield origin
    for inner in get_args(annotation):
        yield from _classes_in(inner)


def _reason(error: BaseException) -> str:
    return first_line(error).rstrip(":.")
