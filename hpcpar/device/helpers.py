"""Compile helpers no further than their callers need.

Numba optimizes every function and makes machine code of it, with all that it calls, although a helper is only ever
linked into its caller. So the time to compile would grow with the square of the depth of the calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.errors import TypingError


def use_widest_vectors(function: Any) -> None:
    """LLVM would keep to half of AVX-512's width on Intel's CPUs."""
    set.add(function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` knows no such attribute


class _Linkable(JITCodeLibrary):  # type: ignore[misc]
    """Code for other functions to link, which has no machine code of its own."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                use_widest_vectors(function)
        super().add_ir_module(module)

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # which keeps a copy
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()


class _Raw(_Linkable):
    def _optimize_final_module(self) -> None:
        pass


class _Packed(_Linkable):
    """Also joins like operations of one cell into vectors. Done any sooner, that would stop a loop's vectorization."""

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        passes, builder = self._codegen._module_pass_manager(slp_vectorize=True)
        passes.run(self._final_module, builder)


def _holds_array(kind: Any) -> bool:
    return any(map(_holds_array, kind)) if isinstance(kind, types.BaseTuple) else isinstance(kind, types.Array)


def pipeline(is_raw: Callable[[], bool], *, packed: bool = False) -> type:
    """For a function that only compiled code calls. If `is_raw()`, it is optimized only as a part of the whole."""

    class Pipeline(Compiler):  # type: ignore[misc]
        def compile_extra(self, function: Any) -> Any:
            library = _Raw if is_raw() else _Packed if packed else _Linkable
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            result = super().compile_extra(function)
            if _holds_array(result.signature.return_type):  # helpers count no references, so a caller would free it
                raise TypingError(f"{function.__name__} returns an array, which a helper cannot; return an index")
            return result

    return Pipeline
