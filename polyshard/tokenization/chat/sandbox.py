"""Jinja's sandbox, in which a template pays for its work from a budget.

That sandbox keeps a template from the rest of the program, and lets it run for ever or fill the
memory. Here the template is parsed by transformers' environment and gets its filters, so the text
is the same. Its syntax tree is given a charge in every block, and whatever can make a large value
from small ones is checked before it runs.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from jinja2 import Environment, Template, nodes, pass_context
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from polyshard.tokenization.chat.budget import MOST_BITS, MOST_LEXEMES, Budget, OverBudget

_BUDGET: ContextVar[Budget] = ContextVar("budget")
_TAG = "generation tag"  # a variable that no template can spell
_BLOCKS = ("body", "else_")  # the fields of a node that hold statements
_CALL_STEPS = 10  # a call, or a filter, takes about as long as that many other nodes

# These filters and tests take the same time for a value of any size.
_FREE = {"length", "count", "default", "d", "first", "last", "items", "defined", "undefined"}
_FREE |= {"none", "string", "mapping", "iterable", "sequence", "number", "boolean", "true", "false"}
# These functions only refer to the values that they are given.
_REFERRING = {"get", "items", "keys", "values", "Namespace"}
# These filters go through a text at the speed of C. Any other takes a step for each character.
_QUICK = {"trim", "string", "safe", "lower", "upper", "capitalize", "replace", "tojson", "indent"}
# These functions may put one of their arguments, or that many spaces, at each place in a value.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "tojson"}
_PADDING |= {"translate", "to_bytes"}
_REPEATING = {"batch", "slice", "round", "generate_lorem_ipsum"}  # as often as their arguments say
_QUADRATIC = {"sum", "wordwrap"}  # they copy their result so far for each list or line
_FIELD = re.compile(r"%[^a-zA-Z%]{0,99}|\{[^{}]{0,99}")  # the start of a format string's field


def render(
    source: str, parent: Environment, variables: Mapping[str, Any]
) -> tuple[str, list[tuple[int, int]]]:
    """Return the text that `parent` would give, and the spans that generation tags enclose.

    `variables` include the parent's globals.
    """
    template = _compile(source, parent)
    pieces, spans = [], []
    length = 0  # the characters written so far

    def tag(caller: Callable[[], str]) -> str:
        text = caller()
        spans.append((length, length + len(text)))
        return text

    budget = Budget(variables, len(variables["messages"]))
    context = template.new_context({**variables, _TAG: tag}, shared=True)
    token = _BUDGET.set(budget)
    try:
        for piece in template.root_render_func(context):
            pieces.append(piece)
            length += len(piece)
    finally:
        _BUDGET.reset(token)
    budget.check_length(length)
    return "".join(pieces), spans


@functools.lru_cache
def _compile(source: str, parent: Environment) -> Template:
    lexemes = (text for _, kind, text in parent.lex(source) if kind != "whitespace")
    if next(itertools.islice(lexemes, MOST_LEXEMES, None), None) is not None:
        raise OverBudget(f"has more than the limit of {MOST_LEXEMES:,} words and signs of Jinja")
    environment = _Metered(parent)
    tree = _Charges().visit(parent.parse(source))
    template = environment.from_string(tree.set_environment(environment))
    template.globals = {}  # they come with the variables, and each rendering would list them again
    return template


class _Charges(NodeTransformer):
    """A rewriter of the syntax tree that adds the paying filters: `spend`, `read` and `made`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        costs = {"body": _cost(node.body)} if hasattr(node, "body") else {}  # an empty body too
        if otherwise := getattr(node, "else_", None):
            costs["else_"] = _cost(otherwise)
        super().generic_visit(node)
        for name, cost in costs.items():
            charge = _filtered(nodes.Const(None), "spend", *cost)
            getattr(node, name).insert(0, nodes.ExprStmt(charge, lineno=node.lineno))
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        if node.test:  # a loop's filter also runs for the items that never reach the body
            node.test = _filtered(node.test, "spend", *_cost([node.test]))
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [self._read(child) for child in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        node.nodes = [self._read(child) for child in node.nodes]
        return _filtered(node, "made")

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        return _filtered(self._sum(node), "made")

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        first, *others = node.ops
        if first.op in ("eq", "ne") and isinstance(first.expr, nodes.Const) and not others:
            return self.generic_visit(node)  # most are of this kind, which the constant bounds
        node.expr = self._read(node.expr)
        for operand in node.ops:
            operand.expr = self._read(operand.expr)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if isinstance(node.arg, nodes.Slice):
            return _filtered(self.generic_visit(node), "made")
        node.node = self.visit(node.node)
        node.arg = self._read(node.arg)  # an error prints the key
        return node

    def visit_Tuple(self, node: nodes.Tuple) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "read") if node.ctx == "load" else node  # it may be hashed

    def visit_ExtensionAttribute(self, node: nodes.ExtensionAttribute) -> nodes.Node:
        """Take over the generation tag, for each of which transformers joins the text so far."""
        return nodes.Getitem(nodes.ContextReference(), nodes.Const(_TAG), "load")

    def _read(self, node: nodes.Expr) -> nodes.Expr:
        if isinstance(node, nodes.Const | nodes.TemplateData):  # its block has paid
            return node
        inner = self._sum(node) if isinstance(node, nodes.Add) else self.visit(node)
        return _filtered(inner, "read")

    def _sum(self, node: nodes.Add) -> nodes.Add:
        """Visit a chain of additions so that it pays once, since templates are full of them."""
        node.left = (
            self._sum(node.left) if isinstance(node.left, nodes.Add) else self.visit(node.left)
        )
        node.right = self.visit(node.right)
        return node


def _filtered(node: nodes.Node, name: str, *numbers: int) -> nodes.Expr:
    arguments = [nodes.Const(number) for number in numbers]
    return nodes.Filter(node, f"budget.{name}", arguments, [], None, None, lineno=node.lineno)


def _cost(block: Iterable[nodes.Node]) -> tuple[int, int]:
    """Return the steps and the constant characters of a block, without the blocks inside it."""
    waiting, steps, characters = list(block), 2, 0  # the charge takes time as well
    while waiting:
        node = waiting.pop()
        steps += 1
        if isinstance(node, nodes.TemplateData):
            characters += len(node.data)
        elif isinstance(node, nodes.Const):
            characters += len(str(node.value))
        waiting += node.iter_child_nodes(exclude=_BLOCKS)
    return steps, characters


# A filter that takes the context is never evaluated while the template is compiled.
@pass_context
def _spend(_: Context, value: Any, steps: int, characters: int) -> Any:
    _BUDGET.get().spend(steps, characters)
    return value


@pass_context
def _read(_: Context, value: Any) -> Any:
    _BUDGET.get().read(value)
    return value


@pass_context
def _made(_: Context, value: Any) -> Any:
    return _BUDGET.get().made(value)


class _Metered(ImmutableSandboxedEnvironment):
    """A sandbox whose operators, calls, filters and tests pay from the current budget."""

    intercepted_binops = frozenset(["*", "**", "%"])

    def __init__(self, parent: Environment) -> None:
        super().__init__()
        self.policies = parent.policies
        self.filters = {
            name: function if name in _FREE - _QUICK else _metered(name, parent.call_filter)
            for name, function in parent.filters.items()
        }
        self.tests = {
            name: function if name in _FREE else _metered(name, parent.call_test)
            for name, function in parent.tests.items()
        }
        self.filters |= {"budget.spend": _spend, "budget.read": _read, "budget.made": _made}

    def concat(self, pieces: Iterable[str]) -> str:
        """Join what a macro or a block has written."""
        pieces = list(pieces)
        _BUDGET.get().check_length(sum(map(len, pieces)))
        return "".join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        _check_operator(budget, operator, left, right)
        return budget.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        budget.spend(_CALL_STEPS + len(args))
        if isinstance(function, Macro | LoopContext):  # their blocks pay for themselves
            budget.spend(3 * _CALL_STEPS)
            return super().call(context, function, *args, **kwargs)
        name = getattr(function, "__name__", "")
        method = getattr(function, "__wrapped__", function)
        if name in _REFERRING:
            return super().call(context, function, *args, **kwargs)
        if name == "join":
            args = tuple(map(_listed, args))
        given = [x for key, x in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        _check_call(budget, name, getattr(method, "__self__", None), [*args, *given])
        return budget.made(super().call(context, function, *args, **kwargs))


def _metered(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """Return the filter or the test of that name, which pays for its work."""

    @pass_context
    def metered(context: Context, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        given = [*args, *kwargs.values()]
        is_slow = isinstance(value, str) and name not in _QUICK
        budget.spend(_CALL_STEPS + (len(value) if is_slow else 0))
        if name == "join":  # the method has its arguments the other way round
            value = _listed(value)
            _check_call(budget, name, given[0] if given else "", [value])
        else:
            _check_call(budget, name, value, given)
        return budget.made(call(name, value, args, kwargs, context, context.eval_ctx))

    return metered


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _check_operator(budget: Budget, operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() + right.bit_length()
        if operator == "**":
            bits = (left.bit_length() - 1) * right
        if bits > MOST_BITS:
            raise OverBudget(f"computes a number beyond the limit of {MOST_BITS:,} bits")
    elif operator == "%" and isinstance(left, str | bytes):
        _check_call(budget, "format", left, right if isinstance(right, tuple) else [right])
    elif operator == "*":
        items, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(items, Sequence) and isinstance(times, int):
            budget.check_length(len(items) * times)


def _check_call(budget: Budget, name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Pay for what a method or a filter reads, and refuse one whose result may be too large."""
    size = budget.read(subject)
    if name in _QUADRATIC:
        budget.spend(0, size**2 // 1000)
    if not arguments:
        return
    sizes = [budget.read(argument) for argument in arguments]
    numbers = [abs(argument) for argument in arguments if isinstance(argument, int)]
    if name in _PADDING:
        widths = [
            abs(x) if isinstance(x, int) else n for x, n in zip(arguments, sizes, strict=True)
        ]
        budget.reserve((size + 1) * max(widths))
    elif name in _REPEATING:
        budget.spend(100 * math.prod(filter(None, numbers)))
    elif name == "replace" and len(arguments) > 1:
        budget.reserve(str(subject).count(str(arguments[0])) * sizes[1])
    elif name == "join" and arguments and isinstance(arguments[0], Sequence):
        budget.reserve(len(arguments[0]) * size)
    elif name in ("format", "format_map"):
        text = str(subject)
        fields = _FIELD.findall(text)
        widths = [int(digits) for field in fields for digits in re.findall(r"\d+", field)]
        if "*" in text or re.search(r":[^{}]{0,9}\{", text):  # a width comes from the arguments
            widths += numbers
        budget.reserve(len(fields) * max(sizes + widths))
