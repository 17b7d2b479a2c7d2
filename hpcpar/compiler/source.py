"""Turn a kernel, and every helper that it reaches, into functions ready for a compiler."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

from hpcpar.compiler.primitives import PRIMITIVES, atomic_add, local_array
from hpcpar.compiler.rewrite import CheckIndices, MultiplyAdds, SinglePrecision
from hpcpar.compiler.variant import Variant

Function = Callable[..., Any]


class Translation:
    """One kernel in one variant for one compiler.

    `jit` compiles a helper, and `runtime` holds the functions that rewritten code calls.
    """

    def __init__(self, variant: Variant, jit: Callable[[Function], Any], runtime: dict[str, Any]) -> None:
        self._variant = variant
        self.jit = jit
        self._runtime = runtime
        self._done: dict[Function, Function | None] = {}
        self._helpers: dict[Function, Any] = {}
        self.shares_memory = False
        """Whether successive cells may touch the same memory: a local array, or an atomic sum."""
        self.called: set[Function] = set()
        """The helpers that are `@compiled`, and so need not be inlined. With any, the kernel is a long program."""

    def __call__(self, function: Function) -> Function:
        """A rewritten copy of `function`, whose `__qualname__` ends in a digest of all that it depends on.

        The digest keys the disk cache. It also keeps apart the symbols of namesakes that different
        processes compiled, which the linker would otherwise merge.
        """
        if function in self._done:
            if (done := self._done[function]) is None:
                raise TypeError(f"{function.__name__} calls itself; kernels cannot be recursive")
            return done
        if function.__code__.co_kwonlyargcount:
            raise TypeError(f"{function.__name__} has keyword-only parameters, which a kernel's helper cannot")
        self._done[function] = None
        scope = scope_of(function)
        digest = hashlib.sha256(repr((self._variant, function.__defaults__)).encode())
        digest.update(repr(_behavior(function.__code__)).encode())
        attributes = sorted(set(_names(function.__code__, ("LOAD_ATTR", "LOAD_METHOD"))))
        names = sorted({*_names(function.__code__, ("LOAD_GLOBAL",)), *function.__code__.co_freevars})
        bound = {name: self._bind(scope[name], attributes, digest) for name in names if name in scope}
        copy = self._rewrite(function, scope, bound | self._runtime)
        copy.__defaults__ = function.__defaults__
        copy.__qualname__ = f"{function.__name__.strip('<>')}_{digest.hexdigest()[:32]}"
        copy.__module__ = __name__  # loading from the cache imports this module, never the user's script
        self._done[function] = copy
        return copy

    def _bind(self, value: Any, names: list[str], digest: Any, parents: tuple[Any, ...] = ()) -> Any:
        """What a global name stands for in compiled code."""
        if inspect.ismodule(value):
            digest.update(value.__name__.encode())
            if compiler_knows(value.__name__) or value in parents:
                return value
            module = types.ModuleType(value.__name__)
            for name in filter(vars(value).__contains__, names):
                setattr(module, name, self._bind(getattr(value, name), names, digest, (*parents, value)))
            return module
        if inspect.isfunction(value) and value in PRIMITIVES:
            digest.update(value.__name__.encode())
            self.shares_memory |= value in (local_array, atomic_add)
            return self._runtime[f"_hp_{value.__name__}"]
        function = getattr(value, "py_func", value)  # kernels and Numba's own functions can be helpers
        if inspect.isfunction(function) and not compiler_knows(function.__module__):
            copy = self(function)
            digest.update(copy.__qualname__.encode())
            if inspect.isfunction(value) and value is not function:
                digest.update(b"called")
                self.called.add(copy)
            if function not in self._helpers:
                self._helpers[function] = self.jit(copy)
            return self._helpers[function]
        if inspect.isfunction(inner := getattr(getattr(value, "_dispatcher", None), "py_func", None)):  # @vectorize
            digest.update(self(inner).__qualname__.encode())
        elif isinstance(value, enum.EnumType):
            digest.update(repr(dict(value.__members__)).encode())
        elif callable(value):
            digest.update(repr([getattr(value, a, None) for a in ("__module__", "__name__", "_fields")]).encode())
        else:
            with contextlib.suppress(pickle.PicklingError, TypeError):  # then no compiler takes it either
                digest.update(pickle.dumps(value))
        return value

    def _rewrite(self, function: Function, scope: dict[str, Any], namespace: dict[str, Any]) -> Function:
        if not (self._variant.single or self._variant.checked or self._variant.fma):
            cells = tuple(types.CellType(namespace[name]) for name in function.__code__.co_freevars)
            return types.FunctionType(function.__code__, namespace | {"__name__": __name__}, closure=cells)
        tree = definition_of(function)
        if self._variant.checked:
            tree = CheckIndices(function.__code__.co_filename).visit(tree)
        if self._variant.fma:
            tree = MultiplyAdds(self._variant.single).visit(tree)
        if self._variant.single:
            known = vars(builtins) | scope
            local = function.__code__.co_varnames
            tree = SinglePrecision({k: v for k, v in known.items() if k not in local}).visit(tree)
        module = ast.fix_missing_locations(ast.Module([tree], []))
        made: dict[str, Function] = {}
        exec(compile(module, function.__code__.co_filename, "exec"), namespace | {"__name__": __name__}, made)
        return made[tree.name]


def define(source: str, name: str, namespace: dict[str, Any]) -> Function:
    """The one function that generated `source` defines, under the symbol `name`."""
    made: dict[str, Function] = {}
    exec(compile(source, "<hpcpar>", "exec"), namespace | {"__name__": __name__}, made)
    (function,) = made.values()
    function.__qualname__ = name
    return function


def compiler_knows(module: str | None) -> bool:
    """Whether a module is NumPy's, Numba's, SciPy's or Python's own, and not a user's of the same name."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    standard = package in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib")))
    return standard or package in ("numpy", "numba", "scipy")


def scope_of(function: Function) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__globals__ | {name: cell.cell_contents for name, cell in cells}


def _names(code: types.CodeType, operations: tuple[str, ...]) -> Iterator[str]:
    """Those that the operations take, in a function and in all that it defines."""
    yield from (name for operation, name in _operands(code) if operation in operations)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant, operations)


@functools.lru_cache(maxsize=4096)
def _operands(code: types.CodeType) -> list[tuple[str, str]]:
    return [(each.opname, each.argval) for each in dis.get_instructions(code) if each.opcode in dis.hasname]


def _behavior(code: types.CodeType) -> tuple[Any, ...]:
    """All of a code object that decides what it does."""
    constants = [_behavior(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_argcount, code.co_names, code.co_freevars, constants


def definition_of(function: Function) -> ast.FunctionDef:
    """The function's definition, without decorators, defaults or annotations."""
    code = function.__code__
    if code.co_filename == "<string>" and sys.argv[0] == "-c":
        text = sys.orig_argv[-len(sys.argv)]
    else:
        try:
            text = "".join(inspect.findsource(code)[0])
        except OSError:
            text = ""
    if found := _definitions(text).get((code.co_name, code.co_firstlineno)):
        node: ast.FunctionDef = pickle.loads(pickle.dumps(found))  # the fastest way to a fresh copy
        node.decorator_list = []
        node.args.defaults = []
        node.returns = None
        for argument in node.args.posonlyargs + node.args.args:
            argument.annotation = None
        return node
    raise TypeError(
        f"float32 arithmetic, fma and bounds checks need the source of {function.__name__}: "
        "define it with `def`, in a file or a notebook"
    )


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """A file's functions by name and first line."""
    found = {}
    pending: list[ast.AST] = [ast.parse(text)]
    for node in pending:
        pending += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(d.lineno for d in node.decorator_list)])] = node
    return found
