"""Renders a chat template as transformers does, but within limits on its work and on the text that it writes.

Work is counted and not timed, so a template gives the same result on every machine, in any thread or process.
"""

import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial, wraps
from typing import Any

from jinja2 import Environment, Template, nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.visitor import NodeTransformer

from isotron.data.text.chat.costs import CALL_STEPS, CHARACTERS_PER_STEP, Costs, measurable, of_copying

MAX_SOURCE_CHARACTERS = 250_000
BASE_STEPS = 2_000_000
BASE_CHARACTERS = 1_000_000
# The limits grow with a conversation's size, which is its characters plus 16 for each key and value.
STEPS_PER_CHARACTER = 32
OUTPUT_PER_CHARACTER = 16
# Some templates, such as Gemma 4's, look at every later turn from each turn.
STEPS_PER_PAIR_OF_TURNS = 40
MAX_PAIRED_TURNS = 2000

_STUB = "{{ raise_exception('Isotron cannot limit templates with this version of transformers.') }}"
_OPERATORS = {"*": operator.mul, "**": operator.pow, "%": operator.mod}
_TYPE_TESTS = {"defined", "undefined", "none", "true", "false", "boolean", "number", "string", "mapping", "iterable"}
_JINJA_INTERNALS = {"_loop_vars", "_block_vars"}
_DICT_ATTRIBUTES = set(dir(dict))
_REPEATABLE = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)


class TemplateLimitError(Exception):
    def __init__(self, message: str, input_size: float = 0) -> None:
        super().__init__(message)
        self.input_size = input_size


def render(backend: Any, source: str, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
    """Do what the tokenizer's `apply_chat_template` does with `source`, within the limits.

    transformers still prepares the variables. It passes them to a stub template, which renders ours with them.
    """
    _stub().render = _render_current
    current = _template.set(_compiled(source))
    try:
        return backend.apply_chat_template(messages, chat_template=_STUB, tokenize=False, **options)
    finally:
        _template.reset(current)


def _stub() -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(_STUB)  # transformers caches it, and so will use the same object.


def _render_current(**variables: Any) -> str:
    meter = _Meter(variables)
    current = _meter.set(meter)
    try:
        text = _template.get().render(variables)
    finally:
        _meter.reset(current)
    if len(text) > BASE_CHARACTERS and len(text) > (limit := BASE_CHARACTERS + OUTPUT_PER_CHARACTER * meter.input_size):
        raise TemplateLimitError(f"writes more than the limit of {limit:,} characters", meter.input_size)
    return text


class _Meter(Costs):
    def __init__(self, variables: dict[str, Any]) -> None:
        super().__init__()
        self._variables = variables
        self._steps = 0.0

    @cached_property
    def input_size(self) -> int:
        """The size of the variables, computed lazily because most renderings stay within the base limits."""
        return int(self.of_reading(self._variables) * CHARACTERS_PER_STEP)

    @cached_property
    def _step_limit(self) -> int:
        turns = min(len(self._variables["messages"]), MAX_PAIRED_TURNS)
        return BASE_STEPS + STEPS_PER_CHARACTER * self.input_size + STEPS_PER_PAIR_OF_TURNS * turns**2

    def spend(self, steps: float) -> None:
        self._steps += steps
        if self._steps > BASE_STEPS and self._steps > self._step_limit:
            raise TemplateLimitError(f"needs more than the limit of {self._step_limit:,} steps", self.input_size)


_template: ContextVar[Template] = ContextVar("template")
_meter: ContextVar[_Meter] = ContextVar("meter")
"""The current meter. It is unset during compilation, which stops Jinja from folding a costly constant."""


@lru_cache(maxsize=64)
def _compiled(source: str) -> Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateLimitError(f"is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters")
    environment = _environment()
    tree = _Metering().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def _environment() -> Environment:
    """Copy transformers' sandbox, and meter everything that a template can call."""
    theirs = _stub().environment
    ours = theirs.overlay(optimized=False)
    ours.filters = {name: _metered(name, each) for name, each in theirs.filters.items()}
    ours.filters |= {"length": len, "count": len, "<steps>": _steps, "<read>": _read, "<copied>": _copied}
    ours.tests = {name: each if name in _TYPE_TESTS else _metered(name, each) for name, each in theirs.tests.items()}
    ours.intercepted_binops = frozenset(_OPERATORS)
    ours.binop_table = {symbol: partial(_operate, symbol) for symbol in _OPERATORS}
    ours.call = partial(_call, theirs.call)
    ours.getattr = partial(_attribute, theirs.getattr)
    # A namespace can change after it has been measured, so printing one does not print what it holds.
    namespace = type("namespace", (theirs.globals["namespace"],), {"__repr__": lambda _: "<Namespace>"})
    ours.globals = {name: each for name, each in theirs.globals.items() if name != "lipsum"} | {"namespace": namespace}
    return ours


def _attribute(look_up: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """Read `message.role` without a failed attribute lookup first, which offsets some of the cost of metering."""
    if type(value) is dict and name in value and name not in _DICT_ATTRIBUTES:
        return value[name]
    return look_up(value, name)


def _steps(count: int) -> bool:
    _meter.get().spend(abs(int(count)))
    return True


def _read(value: Any) -> Any:
    meter = _meter.get()
    meter.spend(len(value) / CHARACTERS_PER_STEP if type(value) is str else meter.of_reading(value))
    return value


def _copied(value: Any) -> Any:
    _meter.get().spend(len(value) / CHARACTERS_PER_STEP if type(value) is str else of_copying(value))
    return value


def _operate(symbol: str, left: Any, right: Any) -> Any:
    meter = _meter.get()
    meter.spend(meter.of_operator(symbol, left, right))
    return _OPERATORS[symbol](left, right)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter or a test so that it counts its work."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Some filters get Jinja's context before their subject.

    @wraps(function)
    def metered(*arguments: Any, **options: Any) -> Any:
        subject, *rest = arguments[first:]
        if type(subject) is not str:
            subject = measurable(name, subject, [*rest, *options.values()])
        _charge(name, subject, rest, options, is_filter=True)
        return _copied(function(*arguments[:first], subject, *rest, **options))

    return metered


def _call(call: Callable[..., Any], context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
    if isinstance(function, Macro | LoopContext):  # Their bodies are metered already.
        _meter.get().spend(CALL_STEPS + len(arguments) + len(options))
        return call(context, function, *arguments, **options)
    name = getattr(function, "__name__", "dict")
    if name == "get" and len(arguments) == 1 and type(function.__self__) is dict and options.keys() <= _JINJA_INTERNALS:
        return function(_read(arguments[0]))  # It is by far the most common call.
    subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)  # Jinja wraps `str.format`.
    rest = [each if type(each) is str else measurable(name, each) for each in arguments]
    own = {key: value for key, value in options.items() if key not in _JINJA_INTERNALS}
    _charge(name, subject, rest, own, is_filter=False)
    result = call(context, function, *rest, **options)
    return result if name == "get" else _copied(result)


def _charge(name: str, subject: Any, arguments: list[Any], options: dict[str, Any], is_filter: bool) -> None:
    meter = _meter.get()
    if options:  # The old and the new text of `replace` go first, as they do by position.
        keys = sorted(options, key=lambda key: (key != "old", key != "new"))
        arguments = [*arguments, *map(options.get, keys)]
    for steps in meter.of_call(name, subject, arguments, is_filter):
        meter.spend(steps)


class _Metering(NodeTransformer):
    """Rewrites a template so that it counts the work that no filter, call or intercepted operator sees."""

    def generic_visit(self, node: Any, *_: Any) -> Any:
        super().generic_visit(node)
        if isinstance(node, _REPEATABLE):
            steps = _filter("<steps>", nodes.Const(_static_steps(node)), node)
            if isinstance(node, nodes.For) and node.test:  # The items that it skips count too.
                node.test = nodes.And(_filter("<steps>", nodes.Const(_static_steps(node.test)), node), node.test)
            node.body.insert(0, nodes.ExprStmt(steps, lineno=node.lineno))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_counted("<read>", each) for each in node.nodes]
        elif isinstance(node, nodes.Add | nodes.Sub | nodes.Div | nodes.FloorDiv):
            name = "<copied>" if isinstance(node, nodes.Add) else "<read>"
            node.left, node.right = _counted(name, node.left), _counted(name, node.right)
        elif isinstance(node, nodes.Compare) and not _is_cheap(node):
            node.expr = _counted("<read>", node.expr)
            for operand in node.ops:
                operand.expr = _counted("<read>", operand.expr)
        elif isinstance(node, nodes.Pair):
            node.key = _counted("<read>", node.key)
        elif isinstance(node, nodes.Getitem):
            if isinstance(node.arg, nodes.Slice):
                return _filter("<copied>", node, node)
            node.arg = _counted("<read>", node.arg)
        return node


def _filter(name: str, value: nodes.Expr, place: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=place.lineno)


def _counted(name: str, value: Any) -> Any:
    """Meter an expression, unless it is a literal (counted with its body) or a sum (counted with its operands)."""
    is_counted = isinstance(value, nodes.Const | nodes.TemplateData | nodes.Concat)
    return value if is_counted or (name == "<copied>" and isinstance(value, nodes.Add)) else _filter(name, value, value)


def _is_cheap(comparison: nodes.Compare) -> bool:
    """Tell whether this compares with a literal, whose length then bounds the work."""
    operand, *others = comparison.ops
    return not others and isinstance(operand.expr, nodes.Const) and operand.op not in ("in", "notin")


def _static_steps(node: nodes.Node) -> int:
    """Count the nodes and literal text in one pass through a body, without nested bodies that meter themselves."""
    text = getattr(node, "data", getattr(node, "value", ""))
    steps = 1 + (len(text) // CHARACTERS_PER_STEP if isinstance(text, str) else 0)
    for child in node.iter_child_nodes():
        if isinstance(child, _REPEATABLE):
            steps += 1 + sum(map(_static_steps, child.iter_child_nodes(exclude=("body",))))
        else:
            steps += _static_steps(child)
    return steps
