"""A job that cannot finish must end, and say why once."""

import sys

import numpy as np
import pytest

from hpcpar.comm.resources import cgroup_limits
from launching import HPCPAR, LIBRARIES, open_mpi_library, run, script

PRELUDE = """
world = hp.init("cpu")
grid = hp.Grid(world, 30, periodic=True)
u = grid.field()
"""


def job(folder, text, ranks=3, **options):
    return run(ranks, *script(folder, PRELUDE + text), timeout=40, **options)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("leaver", "action", "waiting", "status", "messages"),
    [
        (1, "1 / 0", "grid.exchange(u)", 1, ["rank 1 on", "ZeroDivisionError"]),
        (0, "raise hp.InputError('no such bed')", "time.sleep(99)", 2, ["rank 0 on", "no such bed"]),
        (2, "sys.exit(0)", "grid.exchange(u)", 1, ["rank 2 on", "waits for it in Halo exchange", "script.py"]),
        (1, "sys.exit(0)", "with world.together('x'): pass", 1, ["rank 1 on", "waits for it in Allreduce"]),
        (0, "sys.exit('my words')", "world.comm.Barrier()", 1, ["my words", "waits for it in Barrier"]),
        (1, "raise SystemExit", "world.comm.recv(source=1)", 1, ["rank 1 on", "waits for it in recv"]),
    ],
)
def test_one_rank_leaves(tmp_path, library, leaver, action, waiting, status, messages):
    ended = job(tmp_path, f"if world.rank == {leaver}: {action}\n{waiting}", library=library, status=status)
    assert ended.stderr.count("hpcpar: error") == 1
    assert all(message in ended.stderr for message in messages), ended.stderr


@pytest.mark.parametrize("made", ["world.split(world.rank > 0).comm", "world.comm.Create_cart([3])"])
def test_a_rank_leaves_another_communicator(tmp_path, made):
    text = f"part = {made}\nif world.rank == 2: sys.exit()\npart.Barrier()"
    assert "rank 2 on" in job(tmp_path, text, status=1).stderr


@pytest.mark.parametrize("waiting", ["world.sum(1)", "grid.exchange(u)"])
def test_two_communicators_in_opposite_orders(tmp_path, waiting):
    text = f"""
pair = world.split(world.rank > 0)
if world.rank == 1: pair.sum(1)
{waiting}
if world.rank == 2: pair.sum(1)
"""
    stderr = job(tmp_path, text, status=1).stderr
    assert stderr.count("hpcpar: error: deadlock") == 1
    assert "rank 1 waits in Allreduce" in stderr


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("v = grid.field(np.float32)\ngrid.exchange(v if world.rank else u)", ["gives float64 on", "gives float32 on"]),
        (
            "pair = [hp.Exchange(world, [world.rank], [1 - world.rank]) for _ in 'ab']\n"
            "pair[world.rank].forward(np.zeros(2))",
            ["of Exchange 1", "of Exchange 2"],
        ),
    ],
    ids=["types", "exchanges"],
)
def test_transfers_of_other_contents(tmp_path, text, messages):
    stderr = job(tmp_path, text, ranks=2, status=1).stderr
    assert all(message in stderr for message in ["the ranks disagree", *messages]), stderr


def test_two_roots(tmp_path):
    stderr = job(tmp_path, "world.comm.bcast(5, root=1 - world.rank)", ranks=2, status=1).stderr
    assert "Bcast with root 1" in stderr


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_exits_before_init(tmp_path, leaver):
    command = script(tmp_path, f'os.environ["PMI_RANK"] == "{leaver}" or hp.init("cpu")')
    ended = run(3, *command, status=None, timeout=40)
    assert ended.returncode
    assert "1 of the 3 ranks on" in ended.stderr
    assert "exited before hp.init" in ended.stderr


def test_running_out_of_memory(tmp_path):
    (message,) = job(tmp_path, "hp.Grid(world, (10**5,) * 3).field()", status=1).stderr.splitlines()
    assert "out of memory" in message
    assert "script.py, line 8" in message


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "900", "job/step/memory.max": "max"}, [900]),
        ("5:cpu:/a\n4:memory:/slurm/job\n0::/", {"memory/slurm/job/memory.limit_in_bytes": "700"}, [700]),
        ("4:cpu,memory:/outside", {"memory/memory.limit_in_bytes": "500"}, [500]),  # as in a container
    ],
)
def test_memory_limits_of_both_cgroup_versions(tmp_path, groups, files, limits):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert cgroup_limits(tmp_path) == limits


@pytest.mark.parametrize("library", LIBRARIES)
def test_ranks_may_finish_at_different_times(tmp_path, library):
    text = """
pair = world.split(world.rank > 0)
if world.rank == 2: time.sleep(3.5)
if world.rank: print(pair.sum(1))
"""
    assert job(tmp_path, text, library=library).stdout.count("2") == 2


@pytest.mark.parametrize("library", LIBRARIES)
def test_bad_input_on_all_ranks_is_one_message(tmp_path, library):
    ended = job(tmp_path, "hp.Grid(world, 5, halo=2, ranks=[3])", library=library, status=2)
    assert ended.stderr.count("too thin") == 1
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_host_code_may_finalize_mpi_itself(tmp_path, library):
    text = """
        from mpi4py import MPI
        part = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank > 0)
        if MPI.COMM_WORLD.rank:
            total = hp.init("cpu", comm=part).sum(1)
        MPI.COMM_WORLD.Barrier()
        MPI.Finalize()
        time.sleep(0.5)
        print("after")
    """
    assert run(3, *script(tmp_path, text), library=library, timeout=40).stdout.count("after") == 3


@pytest.mark.parametrize("launcher", LIBRARIES)
def test_a_launcher_of_another_library_is_refused(launcher):
    other = open_mpi_library() if launcher == "mpich" else f"{sys.prefix}/lib/libmpi.so.12"
    ended = run(2, HPCPAR, "doctor", library=launcher, env={"MPI4PY_LIBMPI": other}, status=2, timeout=40)
    assert ended.stderr.count("srun --mpi=") == 1


def test_a_missing_mpi_names_the_extra():
    ended = run(0, HPCPAR, "doctor", env={"MPI4PY_LIBMPI": "/absent/libmpi.so"}, status=2)
    assert len(ended.stderr.splitlines()) == 1
    assert "pip install '.[mpich]'" in ended.stderr


def test_commands_are_listed_without_the_all_extra(tmp_path):
    for name in (
        "ase",
        "huggingface_hub",
        "jinja2",
        "ml_dtypes",
        "netCDF4",
        "pyogrio",
        "rasterio",
        "safetensors",
        "tokenizers",
    ):
        (tmp_path / f"{name}.py").write_text("raise ImportError(name=__name__)")
    env = {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    listed = run(0, HPCPAR, "--help", env=env).stdout
    assert "Simulate a tsunami" in listed and listed.count("Needs an extra") == 3
    assert "No such command" in run(0, HPCPAR, "tsunmi", env=env, status=2).stderr
    assert "install hpcpar's `all` extra" in run(0, HPCPAR, "train", env=env, status=2).stderr


def test_import_does_not_start_mpi():
    text = "import sys; from hpcpar import *; print({'mpi4py.MPI', 'numba'} & {*sys.modules})"
    assert run(0, sys.executable, "-c", text).stdout == "set()\n"


@pytest.mark.parametrize("driver", [False, True])
def test_cupy_is_asked_only_where_a_driver_loads(tmp_path, driver):
    (tmp_path / "cupy.py").write_text("print('asked'); raise ImportError")
    if driver:
        (tmp_path / "libcuda.so.1").symlink_to(np._core._multiarray_umath.__file__)  # any library will do
    else:
        (tmp_path / "libcuda.so.1").touch()
    env = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    job = run(0, sys.executable, "-c", "import hpcpar; print(hpcpar.init().device)", env=env)
    assert job.stdout.split() == ["asked"] * driver + ["cpu"]


def test_usage_errors_and_a_missing_gpu():
    assert run(3, HPCPAR, "tsunami", "--output", "x", status=2).stderr.count("No such option") == 1
    ended = run(3, HPCPAR, "doctor", "--device", "gpu", env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert ended.stderr.count("cannot use a GPU") == 1


@pytest.mark.parametrize("library", LIBRARIES)
def test_doctor(library):
    report = run(3, HPCPAR, "doctor", "--device", "cpu", library=library).stdout
    assert ("Open MPI" if library == "openmpi" else "MPICH") in report
    assert "route for device buffers: staged" in report
    assert "halo exchange: ok" in report
    assert [line[0] for line in report.splitlines() if line[0].isdigit()] == ["0", "1", "2"]
