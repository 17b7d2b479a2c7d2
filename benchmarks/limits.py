"""A core's arithmetic limit, and the least time that it allows some work.

The operations are counted by interpreting each kernel's own source on a sample of its cells. Sums, products,
comparisons, minima and maxima of reals are one operation each, and run at the rate of BLAS's matrix product.
Quotients and roots have a unit of their own.
"""

import ast
import copy
import functools
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from harness import best

import hpcpar as hp
from hpcpar.compiler import primitives, source
from hpcpar.compiler.variant import Variant
from hpcpar.device.cpu import Cpu
from hpcpar.grid import fusion

_SAMPLE, _SAMPLE_SECONDS = 16, 0.2
"""The most cells of a launch that are interpreted, and the time after which no further one is."""
_COSTS = {"min": 1, "max": 1, "fma": 2}


class _Counting(ast.NodeTransformer):
    def _counted(self, node: ast.expr, unit: str, count: int) -> ast.expr:
        return ast.Call(ast.Name("_count", ast.Load()), [node, ast.Constant(unit), ast.Constant(count)], [])

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return self._counted(node, "quotients" if isinstance(node.op, ast.Div) else "operations", 1)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        node.value = self._counted(node.value, "quotients" if isinstance(node.op, ast.Div) else "operations", 1)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        node.left = self._counted(node.left, "operations", len(node.ops))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = ast.unparse(node.func).rpartition(".")[2]
        self.generic_visit(node)
        return self._counted(node, *(("quotients", 1) if name == "sqrt" else ("operations", _COSTS.get(name, 0))))


class _Interpretation(source.Translation):
    def _rewrite(self, function: Any, scope: dict[str, Any], namespace: dict[str, Any]) -> Any:
        tree = _Counting().visit(source.definition_of(function))
        made: dict[str, Any] = {}
        exec(compile(ast.fix_missing_locations(ast.Module([tree], [])), "<counted>", "exec"), namespace, made)
        return made[tree.name]


def operations(work: Callable[[], Any], without: Any = None) -> Counter[str]:
    """The `operations` and `quotients` of all the kernels that `work` runs, but for the one named by `without`."""
    total: Counter[str] = Counter()
    sampled: Counter[str] = Counter()
    rng, bind = np.random.default_rng(0), Cpu.bind

    def count(value: Any, unit: str, number: int) -> Any:
        sampled[unit] += number * isinstance(value, float | np.floating)
        return value

    runtime = {f"_hp_{function.__name__}": function for function in primitives.PRIMITIVES}
    interpret = _Interpretation(Variant(0), lambda function: function, runtime | {"_count": count})

    def sampling(device: Cpu, kernel: Any, variant: Variant, args: Any) -> Callable[[Any], None]:
        def run(shares: Any) -> None:
            boxes = np.concatenate(shares)
            if kernel is not without and (sizes := np.diff(boxes).prod(axis=(1, 2))).any():
                sampled.clear()
                cells, copies, deadline = 0, copy.deepcopy(args), time.perf_counter() + _SAMPLE_SECONDS
                for box in rng.choice(boxes, _SAMPLE, p=sizes / sizes.sum()):
                    if not cells or time.perf_counter() < deadline:
                        interpret(kernel.py_func)(*rng.integers(*box.T).tolist(), *copies)
                        cells += 1
                total.update({unit: count * sizes.sum() / cells for unit, count in sampled.items()})
            bind(device, kernel, variant, args)(shares)

        return run

    unfused = mock.patch.object(fusion, "MOST_GROWTH", -1)
    with mock.patch.object(Cpu, "bind", sampling), unfused, np.errstate(all="ignore"):
        work()
    return total


@hp.kernel
def _divide(i: int, x: Any) -> None:
    x[i] = 1.1 / (1.2 / (1.3 / (1.4 / x[i])))


@functools.cache
def rates(world: hp.World, dtype: type) -> dict[str, float]:
    """Of one core, a second."""
    a, x = np.ones((1536, 1536), dtype), np.ones(1 << 16, dtype)
    works = {"operations": lambda: a @ a, "quotients": lambda: [world.apply(_divide, len(x), x) for _ in range(100)]}
    seconds = best(world, works, 1)
    return {"operations": 2 * len(a) ** 3 / seconds["operations"], "quotients": 400 * len(x) / seconds["quotients"]}


def least_seconds(world: hp.World, work: Callable[[], Any], dtype: type = np.float64, without: Any = None) -> float:
    """What the busier of the two units needs for `work`."""
    counts = operations(work, without)
    return max((count / rates(world, dtype)[unit] for unit, count in counts.items()), default=math.nan)
