"""Run the benchmarks named on the command line, or all, and print the table for docs/performance.md."""

import sys

import attention
import bundle
import checkpoints
import elliptic
import ising
import language_models
import launches
import layer
import mapping
import overlap
import particle_in_cell
import pipelines
import planning
import shallow_water
import solar
import starting
import stencils
import tessellation
import trajectories
import transforms

MODULES = stencils, layer, checkpoints, shallow_water, bundle, tessellation, attention, pipelines, solar, ising
MODULES += transforms, elliptic, particle_in_cell, mapping, trajectories, starting, planning, launches
MODULES += language_models, overlap
BENCHMARKS = {name: rows for module in MODULES for name, rows in module.BENCHMARKS.items()}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"there is no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
print("| work | hpcpar | beside | ratio | share of the limit |\n|---|---|---|---|---|")
for name in sys.argv[1:] or BENCHMARKS:
    for row in BENCHMARKS[name]():
        print(f"| {' | '.join([*row, ''][:5])} |", flush=True)
