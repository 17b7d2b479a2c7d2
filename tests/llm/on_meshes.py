"""Run under mpiexec: the jobs of a JSON file. Those of one round run side by side, each on its own ranks."""

import itertools
import json
import sys
from pathlib import Path

import hpcpar as hp
from hpcpar.solvers import llm
from hpcpar.training import collectives, plan

plan.BUCKET = 500  # so that tiny models span buckets, and have messages of both kinds
collectives._IN_PLACE_BYTES = 256
everyone = hp.init("cpu", threads=1, timeout=300)
for jobs in json.loads(Path(sys.argv[1]).read_text()):
    mine = sum(stop <= everyone.rank for stop in itertools.accumulate(job["ranks"] for job in jobs))
    world = everyone.split(mine)
    for job in jobs[mine : mine + 1]:
        if "prompts" in job:
            found = llm.generate_batch(job["model"], job["prompts"], 6, world=world, **job["options"])
            if world.rank == 0:
                Path(job["out"]).write_text(json.dumps([result.tokens for result in found]))
        else:
            llm.train(job["model"], job["data"], job["out"], llm.Settings(**job["options"]), world=world)
    everyone.barrier()
