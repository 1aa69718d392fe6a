"""Which attributes the methods of a class use. It reads bytecode, since a class need not have a source file."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from torchmetrics import Metric

from ..compat.twins import built_in_class

UPDATING = ("update", "contribute", "forward")
COMPUTING = ("compute", "derive", "finish")

# Names of instructions, in Python 3.10 and later.
_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_SHUFFLES_STACK = ("COPY", "DUP_TOP", "SWAP", "ROT_", "EXTENDED_ARG", "NOP")
_ENDS_EXPRESSION = ("STORE_", "POP_", "JUMP_")


class Uses(NamedTuple):
    """The attributes of `self` that some methods use."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    added_to: frozenset[str] = frozenset()  # as in `self.n += 1`, `self.n = self.n + 1` or `self.n[key] += 1`


class Methods:
    """The methods and properties that these classes define. A name stands for all its definitions."""

    def __init__(self, classes: Iterable[type]) -> None:
        self.defined: dict[str, Any] = {}
        self._code: dict[str, list[CodeType]] = {}
        self._defaults: list[Any] = []
        for cls in classes:
            for name, item in vars(cls).items():
                self.defined.setdefault(name, item)
                for function in _functions(item):
                    self._code.setdefault(name, []).append(function.__code__)
                    self._defaults += function.__defaults__ or ()

    def names(self) -> set[str]:
        return set(self._code)

    def mentions(self, name: str) -> bool:
        """Whether a method has this name as an attribute of anything or as a string, other than in its own body."""
        others = (code for method, found in self._code.items() if method != name for code in found)
        return any(name in each.co_names or name in _strings(each) for code in others for each in _nested(code))

    @functools.cached_property
    def strings(self) -> frozenset[str]:
        """Those that could name an attribute, in the methods' bodies and default arguments."""
        codes = (each for found in self._code.values() for code in found for each in _nested(code))
        found = [*self._defaults, *(text for code in codes for text in _strings(code))]
        return frozenset(text for text in found if isinstance(text, str) and text.isidentifier())

    def reached_from(self, roots: Iterable[str]) -> set[str]:
        """Those of `roots` that are defined, and the methods that they call, directly or not."""
        reached: set[str] = set()
        new = self.names().intersection(roots)
        while new:
            reached |= new
            new = (self.names() & self.uses(new).read) - reached
        return reached

    def uses(self, methods: Iterable[str]) -> Uses:
        found = (_uses(code) for name in methods for code in self._code.get(name, ()))
        return Uses(*(frozenset().union(*sets) for sets in zip(*found, strict=True)))

    def uses_from(self, roots: Iterable[str]) -> Uses:
        return self.uses(self.reached_from(roots))


def added_methods(cls: type) -> Methods:
    """What a user's subclass adds to the built-in class; nothing if `cls` is that class."""
    built_in = built_in_class(cls).__mro__
    return Methods(base for base in cls.__mro__ if base not in built_in)


users_methods = functools.lru_cache(maxsize=1024)(added_methods)  # cached, so not for use in `__init_subclass__`


@functools.cache
def stock_methods(stock: type) -> Methods:
    """What a stock class adds to `torchmetrics.Metric`."""
    return Methods(base for base in stock.__mro__ if base not in Metric.__mro__)


def _functions(item: Any, depth: int = 8) -> Iterator[Any]:
    """The functions behind an attribute of a class, without the wrappers that this package puts around them."""
    if not depth:
        return
    within: list[Any] = []
    if isinstance(item, property):
        within = [item.fget, item.fset]
    elif isinstance(item, (staticmethod, classmethod)):
        within = [item.__func__]
    elif isinstance(item, (functools.cached_property, functools.partialmethod)):
        within = [item.func]
    elif inspect.isroutine(item) and hasattr(item, "__wrapped__"):
        within = [inspect.unwrap(item)]
    elif inspect.isfunction(item) and not item.__globals__.get("__name__", "").startswith("exactmetrics."):
        yield item
        within = list(filter(inspect.isfunction, _enclosed(item)))  # what a decorator without `wraps` calls
    for each in within:
        yield from _functions(each, depth - 1)


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that has no value yet
            continue


def _nested(code: CodeType) -> Iterator[CodeType]:
    """The code of a function, and of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _strings(code: CodeType) -> list[str]:
    return [constant for constant in code.co_consts if isinstance(constant, str)]


@functools.lru_cache(maxsize=4096)
def _uses(method: CodeType) -> Uses:
    this = method.co_varnames[0] if method.co_argcount else None
    read, written, added_to = set(), set(), set()
    for code in _nested(method):
        steps = [step for step in dis.get_instructions(code) if not step.opname.startswith(_SHUFFLES_STACK)]
        operands: list[str] = []  # the attributes that the current expression has read
        for previous, step in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _loads(previous, this):
                read.add(step.argval)
                operands.append(step.argval)
            elif step.opname == "STORE_ATTR" and _loads(previous, this):
                written.add(step.argval)
                if step.argval in operands and _is_arithmetic(steps[steps.index(previous) - 1]):
                    added_to.add(step.argval)
            elif step.opname in ("STORE_ATTR", "STORE_SUBSCR") and _is_arithmetic(previous):  # `+=` and the like
                if step.opname == "STORE_ATTR" and step.argval in read:
                    written.add(step.argval)
                    added_to.add(step.argval)
                else:
                    added_to.update(operands[:1])
            if step.opname.startswith(_ENDS_EXPRESSION):
                operands = []
    return Uses(frozenset(read), frozenset(written), frozenset(added_to))


def _loads(step: dis.Instruction, variable: str | None) -> bool:
    last = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval  # 3.13 loads two at once
    return step.opname.startswith(_LOADS_VARIABLE) and last == variable


def _is_arithmetic(step: dis.Instruction) -> bool:
    return step.opname.startswith(("BINARY_", "INPLACE_")) and "SUBSCR" not in step.opname and step.argrepr != "[]"
