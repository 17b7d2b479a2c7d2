"""All uses of the private interfaces of Numba's CPU compiler and of llvmlite. No other module may import `numba.core`.

They give three things: helpers that compile no further than their callers need; a cache of our own; and the pieces
with which `loops` writes LLVM code. This module imports under any Numba. `require` raises if something is missing,
and `backend` then falls back to `plain_loops`.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types

from hpcpar.compiler import cache
from hpcpar.core import clock
from hpcpar.core.garbage import collected_rarely

__all__ = ["cgutils"]

_import_error: ImportError | None = None
try:
    from numba.core import cgutils, serialize
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
    from numba.core.compiler import Compiler, CompileResult
    from numba.core.dispatcher import Dispatcher
    from numba.core.errors import NumbaError, TypingError
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys
except ImportError as error:
    _import_error = error
    cgutils = globals().get("cgutils")


def require() -> None:
    """Raise unless Numba has all that this module uses. A probe that loads from the cache would miss some of it."""
    if _import_error:
        raise _import_error
    needed = {
        JITCodeLibrary: [
            "add_ir_module",
            "_finalize_final_module",
            "_finalize_dynamic_globals",
            "_optimize_functions",
            "_optimize_final_module",
            "_get_module_for_linking",
        ],
        JITCPUCodegen: ["_function_pass_manager", "_module_pass_manager", "magic_tuple"],
        Compiler: ["compile_extra"],
        CompileResult: ["_reduce", "_rebuild"],
        type(rtsys): ["initialize"],
        Dispatcher: ["_compile_for_args", "compile", "get_call_template"],
    }
    for owner, names in needed.items():
        for name in names:
            getattr(owner, name)


def cpu_features() -> list[str]:
    """Those that Numba compiles for, such as "+avx2"; none if it does not say."""
    with contextlib.suppress(AttributeError, NameError):
        return list(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
    return []


def timed_as_compiling(dispatcher: Any) -> Any:
    """Count the time in which a Numba function compiles, or loads from the cache, as compiling."""
    if hasattr(dispatcher, "_compile_for_args"):  # `plain_loops` must work without it
        dispatcher._compile_for_args = clock.span("compile", "compile")(dispatcher._compile_for_args)
    return dispatcher


# LLVM's hints


def use_widest_vectors(function: Any) -> None:
    """LLVM would keep to half of AVX-512's width on Intel's CPUs."""
    set.add(function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` knows no such attribute


def distinct_metadata(module: Any) -> Any:
    """A new, empty node of LLVM's `distinct` metadata, which llvmlite does not offer."""

    class Distinct(ir.MDValue):  # type: ignore[misc]
        __hash__ = object.__hash__
        __eq__ = object.__eq__

        def descr(self, buffer: list[str]) -> None:
            buffer.append("distinct ")
            super().descr(buffer)

    return Distinct(module, (), name=str(len(module.metadata)))


def populate_array(array: Any, **members: Any) -> None:
    """Fill an array's structure."""
    from numba.np import arrayobj  # a process that only loads from the cache does without it

    arrayobj.populate_array(array, **members)


def array_value(array: Any) -> Any:
    """The LLVM value of an array's structure."""
    return array._getvalue()


# Helpers
#
# Numba optimizes every function and makes machine code of it, with all that it calls, although a helper is only ever
# linked into its caller. So the time to compile would grow with the square of the depth of the calls.

HELPER_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
"""For a function that only compiled code calls."""
NO_REFERENCE_COUNTS = {"_nrt": False}
"""Reference counts stop vectorization, and kernels allocate nothing."""


@functools.cache
def _libraries() -> tuple[type, type, type]:
    class Linkable(JITCodeLibrary):  # type: ignore[misc]
        """Code for other functions to link, which has no machine code of its own."""

        def add_ir_module(self, module: Any) -> None:
            for function in module.functions:
                if not function.is_declaration:
                    use_widest_vectors(function)
            super().add_ir_module(module)

        def _optimize_functions(self, module: Any) -> None:
            """Numba would make the passes anew for each function, even for one that is only declared."""
            module.data_layout = self._codegen._data_layout
            for function in module.functions:
                if not function.is_declaration:
                    passes, builder = self._codegen._function_pass_manager()
                    passes.run(function, builder)

        def _finalize_final_module(self) -> None:
            """The execution engine gets only the variable in which Numba stores the function's environment."""
            self._finalize_dynamic_globals()
            stub = self.create_ir_module(self.name)
            self._finalized = True
            whole = self._get_module_for_linking()  # which it keeps
            for variable in whole.global_variables:
                if "NumbaEnv" in variable.name:
                    pointer = ir.GlobalVariable(stub, ir.IntType(8).as_pointer(), variable.name)
                    pointer.linkage = "common"
                    pointer.initializer = ir.Constant(pointer.value_type, None)
            self._final_module = binding.parse_assembly(str(stub))
            super()._finalize_final_module()

    class Unoptimized(Linkable):
        def _optimize_final_module(self) -> None:
            pass

    class SlpVectorized(Linkable):
        """Also joins like operations of one cell into vectors. Any sooner, that would stop a loop's vectorization."""

        def _optimize_final_module(self) -> None:
            super()._optimize_final_module()
            passes, builder = self._codegen._module_pass_manager(slp_vectorize=True)
            passes.run(self._final_module, builder)

    return Linkable, Unoptimized, SlpVectorized


def _holds_array(kind: Any) -> bool:
    return any(map(_holds_array, kind)) if isinstance(kind, types.BaseTuple) else isinstance(kind, types.Array)


def pipeline(is_raw: Callable[[], bool], *, packed: bool = False) -> type:
    """For a function that only compiled code calls. If `is_raw()`, it is optimized only as a part of the whole."""
    linkable, unoptimized, slp_vectorized = _libraries()

    class Pipeline(Compiler):  # type: ignore[misc]
        def compile_extra(self, function: Any) -> Any:
            library = unoptimized if is_raw() else slp_vectorized if packed else linkable
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            result = super().compile_extra(function)
            if _holds_array(result.signature.return_type):  # helpers count no references, so a caller would free it
                raise TypingError(f"{function.__name__} returns an array, which a helper cannot; return an index")
            return result

    return Pipeline


def for_any_value(dispatcher: Any) -> Any:
    """Numba would compile an inlined helper anew for each literal that it is given, which LLVM folds anyway."""
    template_for = dispatcher.get_call_template

    def template(args: Any, keywords: Any) -> Any:
        if (general := tuple(map(types.unliteral, args))) != tuple(args):
            with contextlib.suppress(NumbaError):  # it needs the literal, as for an index into a tuple
                return template_for(general, keywords)
        return template_for(args, keywords)

    dispatcher.get_call_template = template
    return dispatcher


# The cache


class DiskCache:
    """Stands in for the cache of the Numba dispatcher whose function is named, digest included, `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.cache_path = str(cache.folder())
        self.claims = contextlib.ExitStack()
        """On the entries that this process has missed, and is compiling."""

    def _entry(self, signature: Any, codegen: Any) -> cache.Entry:
        return cache.Entry(repr((self._name, [_describe(t) for t in signature], codegen.magic_tuple())))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function, or None if this process must compile it."""
        entry = self._entry(signature, context.codegen())
        if (contents := entry.read()) is None:
            self.claims.enter_context(entry.claim())
            if (contents := entry.read()) is None:
                return None
        rtsys.initialize(context)  # Numba would also load all that only compiling needs, which takes half a second
        return CompileResult._rebuild(context, *pickle.loads(contents))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store a compiled function, unless it holds addresses that only this process can use."""
        if not result.library.has_dynamic_globals:
            self._entry(signature, result.codegen).write(serialize.dumps(result._reduce()))


def cached(dispatcher: Any, name: str) -> Any:
    """The dispatcher, with a `DiskCache` in place of its own."""
    disk = dispatcher._cache = DiskCache(name)
    compile_for = dispatcher.compile

    def compile_and_release(signature: Any) -> Any:
        with disk.claims, collected_rarely():
            return compile_for(signature)

    dispatcher.compile = compile_and_release
    return dispatcher


def _describe(type_: Any) -> Any:
    """A Numba type in full: its own name leaves out the order of a named tuple's fields."""
    if isinstance(type_, types.BaseTuple):
        return str(type_), getattr(type_, "fields", None), [_describe(member) for member in type_]
    return str(type_)
