"""What flood studies need: sides, rain, infiltration, holes and their reports."""

import csv
import json

import netCDF4
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.optimize import brentq

import hpcpar as hp
import measured
from cases import FRICTIONLESS, WALLS, G, gauge, gauges, hump, nest, read, rough, solve, write_case
from hpcpar.io.gridded import esri
from hpcpar.solvers.tsunami import picture, simulate, surveys
from launching import HPCPAR, run

BANKS = '[boundary]\nsouth = "wall"\nnorth = "wall"\n'
WITH_AND_WITHOUT_A_NEST = pytest.mark.parametrize("nests", ["", nest("a", (4, 12), (0, 3), 3)], ids=["plain", "nest"])


def dry(x, y):
    return -99


def flat(x, y):
    return 0


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def line(name, *points):
    return f'[[line]]\nname = "{name}"\npoints = {[list(point) for point in points]}\n'


def test_a_tide_fills_a_basin_for_days(world, tmp_path):
    """A short basin follows the tide, and its flats dry and wet again."""
    hours = np.arange(0, 72.1, 0.25)
    tide = np.column_stack([hours, np.sin(2 * np.pi * hours / 12.42)])
    np.savetxt(tmp_path / "tide.csv", tide, delimiter=",", header="time (h),level (m)", comments="")
    keys = (
        BANKS + 'west = { level = "tide.csv" }\neast = "wall"\n[output]\ngauge_interval = 900\n' + gauge("a", 700, 300)
    )
    bed = lambda x, y: x / 600 - 4 + 0.3 * rough(x, y) + 4 * (y > 800)  # noqa: E731
    result = solve(world, tmp_path, (14, 5), 200.0, bed, flat, 72 * 3600, keys)
    assert np.abs(gauges(tmp_path / "out")[8:, 1] - tide[8:, 1]).max() < 0.02
    assert np.nanmax(result["max_speed"]) < 0.6
    assert abs(result["volume_error"]) < 1e-11 * result["volume_in"]
    assert ((result["time_wet"] > 20 * 3600) & (result["time_wet"] < 60 * 3600)).any()


def test_a_level_floods_dry_ground_and_must_cover_the_run(world, tmp_path):
    keys = BANKS + 'west.level = 0.5\neast = "wall"\n[physics]\nmanning = 0.1'
    result = solve(world, tmp_path, (20, 2), 1.0, lambda x, y: x / 20, dry, 900, keys)
    np.testing.assert_allclose(result["depth"][:, :10], 0.5 - result["bed"][:, :10], atol=5e-3)
    (tmp_path / "tide.csv").write_text("0,1\n10,1\n")
    with pytest.raises(hp.InputError, match="must cover the run"):
        solve(world, tmp_path, (20, 2), 1.0, flat, dry, 11, BANKS + 'west.level = "tide.csv"')


@pytest.mark.parametrize("nests", ["", pytest.param(nest("a", (0, 60), (0, 10), 2), marks=pytest.mark.slow, id="nest")])
def test_a_river_reaches_mannings_normal_depth(world, tmp_path, nests):
    slope, discharge, manning = 1e-3, 30, 0.03
    normal = (manning * discharge / 20 / np.sqrt(slope)) ** 0.6
    keys = f'{BANKS}west = "wall"\neast.level = {normal}\n[physics]\nmanning = {manning}\n{nests}'
    keys += f'[[inflow]]\nside = "west"\ndischarge = {discharge}\n{gauge("a", 200, 10)}'
    keys += line("down", (31, -1), (77, 21)) + line("up", (300, 20), (300, 0))
    keys += "[output]\ngauge_interval = 100\ngauge_depth = true\ngauge_velocity = true\n"
    result = solve(world, tmp_path, (80, 4), 5.0, lambda x, y: slope * (400 - x), dry, 3000, keys)
    last = table(tmp_path / "out/gauges.csv")[-1]
    assert float(last["a depth"]) == pytest.approx(normal, rel=0.01)
    assert (float(last["a u"]), float(last["a v"])) == pytest.approx((discharge / 20 / normal, 0), abs=0.015)
    last = table(tmp_path / "out/discharges.csv")[-1]
    assert (float(last["down"]), float(last["up"])) == pytest.approx((discharge, -discharge), rel=1e-3)
    assert abs(result["volume_error"]) < 1e-8


@WITH_AND_WITHOUT_A_NEST
def test_a_discharge_enters_exactly_through_its_part_of_a_side(world, tmp_path, nests):
    (tmp_path / "q.csv").write_text("time,flow\n0,0\n1,0.2\n2,0\n")
    keys = WALLS + nests + '[[inflow]]\nside = "South"\nbetween = [10.5, 14]\ndischarge = "q.csv"'
    result = solve(world, tmp_path, (24, 6), 1.0, flat, dry, 2, keys)
    assert (result["volume_in"], result["volume_final"]) == pytest.approx((0.2, 0.2), rel=1e-12)
    assert result["depth"][0, 10:14].sum() > 0.1 and not result["depth"][:, :4].any()


def stack(path, values, times, unit, bounds=None):
    with netCDF4.Dataset(path, "w") as file:
        for name, points in ("time", times), ("y", [1.5, 4.5]), ("x", [6, 18]):
            file.createDimension(name, len(points))
            file.createVariable(name, "f8", name)[:] = points
            file[name].units = "minutes since 2020-01-01" if name == "time" else "m"
        file.createVariable("rain", "f8", ("time", "y", "x"))[:] = values
        file["rain"].units = unit
        if bounds:
            file.createDimension("ends", 2)
            file.createVariable("bounds", "f8", ("time", "ends"))[:] = bounds
            file["time"].bounds = "bounds"


WEST, EAST = np.array([[[1, 0]] * 2, [[0, 1]] * 2])
RASTERS = '[{ file = "0.asc", time = 0 }, { file = "1.asc", time = 60 }, { file = "0.asc", time = 120 }]'


@WITH_AND_WITHOUT_A_NEST
@pytest.mark.parametrize("raster", [RASTERS, '"rates.nc"', '"depths.nc"'], ids=["files", "rates", "depths"])
def test_rain_that_moves(world, tmp_path, raster, nests):
    """The ground takes it all where it falls: 1 mm in the west, and 2 mm in the east."""
    for n, values in enumerate([60 * WEST, 120 * EAST]):
        esri.write(tmp_path / f"{n}.asc", values[:1], (0, -3), 12)
    stack(tmp_path / "rates.nc", [WEST / 60, EAST / 30, WEST / 60], [5, 6, 7], "kg m-2 s-1")
    stack(tmp_path / "depths.nc", [WEST, 2 * EAST], [6, 7], "mm", [[5, 6], [6, 7]])
    keys = f"{WALLS}{nests}[rain]\nraster = {raster}\n[infiltration]\nmm_per_hour = 1000"
    result = solve(world, tmp_path, (24, 6), 1.0, flat, dry, 150, keys)
    np.testing.assert_allclose(result["infiltrated"][:, [0, -1]], [[1e-3, 2e-3]] * 6, rtol=1e-9)
    assert result["volume_rain"] == pytest.approx(144 * 1.5e-3) == result["volume_infiltrated"]
    assert not result["depth"].any()


@pytest.mark.parametrize(("start", "mm"), [("2020-01-01T10:06:00+10:00", 1), ("2021-01-01", 0)])
def test_the_date_at_which_rain_starts(world, tmp_path, capfd, start, mm):
    stack(tmp_path / "rain.nc", np.full((3, 2, 2), 60), [5, 6, 7], "mm/h")
    result = solve(world, tmp_path, (24, 6), 1.0, flat, dry, 90, f'{WALLS}[rain]\nraster = "rain.nc"\nstart = {start}')
    assert result["volume_final"] == pytest.approx(0.144 * mm)
    assert ("no rain falls" in capfd.readouterr().err) == (not mm)


def test_infiltration_follows_green_and_ampt(world, tmp_path):
    keys = WALLS + "[infiltration]\nmm_per_hour = 10\n"
    result = solve(world, tmp_path / "constant", (3, 3), 50.0, flat, lambda x, y: 0.5, 7200, keys)
    np.testing.assert_allclose(result["depth"], 0.48, rtol=1e-12)
    keys += "suction_mm = 110\nmoisture_deficit = 0.3"
    result = solve(world, tmp_path / "soil", (3, 3), 50.0, flat, lambda x, y: 0.5, 7200, keys)
    exact = brentq(lambda f: f - 33 * np.log(1 + f / 33) - 20, 1, 500) / 1000
    np.testing.assert_allclose(result["infiltrated"], exact, rtol=1e-3)
    assert abs(result["volume_error"]) < 1e-9


@WITH_AND_WITHOUT_A_NEST
def test_the_balance_closes_with_every_term(world, tmp_path, nests):
    keys = "[boundary]\nwest.level = 0.1\n[rain]\nmm_per_hour = 500\n[infiltration]\nmm_per_hour = 100\n" + nests
    keys += '[[inflow]]\nx = 12\ny = 2\nradius = 2\ndischarge = 0.3\n[[inflow]]\nside = "north"\ndischarge = 0.1\n'
    result = solve(world, tmp_path, (24, 10), 1.0, rough, flat, 30, keys)
    assert (result["volume_rain"], result["volume_inflow"]) == pytest.approx((1, 9))
    assert min(result[f"volume_{term}"] for term in ("in", "out", "infiltrated")) > 0.1
    assert abs(result["volume_error"]) < 1e-12


@WITH_AND_WITHOUT_A_NEST
def test_a_closed_line_gives_the_change_of_the_volume_in_it(world, tmp_path, nests):
    keys = WALLS + nests + line("out", (8, 1), (20, 1), (20, 5), (8, 5), (8, 1))
    result = solve(world, tmp_path, (24, 6), 1.0, flat, lambda x, y: 1.0 * (x < 3), 6, keys)
    times, discharges = np.loadtxt(tmp_path / "out/discharges.csv", delimiter=",", skiprows=1).T
    inside = result["depth"][1:5, 8:20].sum()
    assert -(discharges * np.diff(times, prepend=0)).sum() == pytest.approx(inside, rel=1e-6) and inside > 1


def test_peaks_and_the_time_wet_of_ritters_dam_break(world, tmp_path):
    keys = FRICTIONLESS + BANKS + gauge("=a", 130.1, 0.2) + gauge("dry", 199, 0.2)
    keys += "[output]\ngauge_depth = true\ngauge_velocity = true\nflood_maps = true\nwet_depth = 0.05"
    result = solve(world, tmp_path, (1000, 2), 0.2, flat, lambda x, y: 1.0 * (x < 100), 12, keys)
    celerity = np.sqrt(G)
    first, never = table(tmp_path / "out/peaks.csv")
    assert (first["gauge"], first["time_of_max_depth"], never["max_surface"]) == ("'=a", "12.0", "")
    assert float(first["max_depth"]) == pytest.approx((2 * celerity - 30.1 / 12) ** 2 / 9 / G, rel=0.01)
    assert result["time_wet"][0, 650] == pytest.approx(12 - 30.1 / (2 * celerity - 3 * np.sqrt(G * 0.05)), rel=0.02)
    assert result["max_depth_speed"][0, 500] == pytest.approx(8 / 27 * celerity, rel=0.1)


def with_holes(folder, fill, keys, end):
    bed = lambda x, y: np.where((abs(x - 12) < 2) & (y < 99 * (fill == "wall") + 4) & (y > 0), np.nan, x / 100 - 1)  # noqa: E731
    case = write_case(folder, (24, 8), 1.0, bed, lambda x, y: 0.3 * (x < 5), end, keys)
    case.write_text(case.read_text().replace("[time]", f'fill = "{fill}"\n[time]'))
    return case


@WITH_AND_WITHOUT_A_NEST
def test_holes_can_be_walls(world, tmp_path, nests):
    summary = simulate(with_holes(tmp_path, "wall", WALLS + nests + "[rain]\nmm_per_hour = 360", 10), tmp_path, world)
    result = read(tmp_path)
    assert np.isnan(result["bed"][:, 10:14]).all() and not result["depth"][:, 10:14].any()
    np.testing.assert_allclose((result["depth"] + result["bed"])[:, 14:], 1e-3, atol=1e-5)
    assert summary["volume_rain"] == pytest.approx(159e-3 if nests else 160e-3) and abs(summary["volume_error"]) < 1e-12


def test_holes_can_be_filled_from_their_neighbors(world, tmp_path):
    simulate(with_holes(tmp_path, "neighbors", "", 0), tmp_path, world)
    result = read(tmp_path)
    np.testing.assert_allclose(
        result["bed"], np.broadcast_to(result["x"] / 100 - 1, (8, 24)), atol=0.0201
    )  # the fall over two cells


@WITH_AND_WITHOUT_A_NEST
def test_a_raster_lifts_the_bed_and_the_water(world, tmp_path, nests):
    esri.write(tmp_path / "lift.asc", np.full((2, 3), 50.0), (15, 0), 3)
    keys = WALLS + nests + '[[uplift]]\nfile = "lift.asc"\nunit = "cm"\ntime = 1\nrise_time = 2\n'
    for end, rise in (1, 0), (2, 0.25), (4, 0.5):
        result = solve(world, tmp_path, (24, 6), 1.0, lambda x, y: -2, flat, end, keys)
        np.testing.assert_allclose(result["bed"], np.broadcast_to(rise * (result["x"] > 15) - 2, (6, 24)))
        assert result["volume_final"] == pytest.approx(288) and np.nanmax(result["max_surface"]) >= rise / 2


def test_surveyed_levels_and_run_ups(world, tmp_path):
    """Still water at 2 m, against heights whose statistics are known."""
    (tmp_path / "marks.csv").write_text("Name;X;Y;Level (cm)\na;3;3;210\nb;5;1;170\nc;23;1;300\nd;1;1;\n")
    (tmp_path / "wrack.txt").write_text("12 1 1\n13 5 16\n")
    keys = '[[survey]]\nfile = "marks.csv"\nkind = "level"\n'
    keys += '[[survey]]\nfile = "wrack.txt"\nkind = "run-up"\ncolumn = 3\n'
    levels, run_ups = solve(world, tmp_path, (24, 6), 1.0, lambda x, y: x / 5, lambda x, y: 2, 0.1, keys)["surveys"]
    assert [levels[key] for key in ("points", "matched", "bias", "mean_error")] == pytest.approx([3, 2, 0.1, 0.2])
    assert (run_ups["aida_k"], run_ups["aida_kappa"]) == pytest.approx((2, 4))
    rows = table(tmp_path / "out/survey.csv")
    assert [(row["line"], row["computed"][:3]) for row in rows[:3]] == [("2", "2.0"), ("3", "2.0"), ("4", "")]
    assert (tmp_path / "out/survey.png").stat().st_size


def surveyed(world, folder, text, name="marks.csv"):
    (folder / name).write_text(text)
    keys = f'[[survey]]\nfile = "{name}"\nkind = "level"'
    return simulate(write_case(folder, (12, 6), 1.0, flat, lambda x, y: 2, 0.1, keys), folder, world)["surveys"][0]


def test_a_corrected_survey_is_compared_again(world, tmp_path, monkeypatch):
    monkeypatch.setattr(surveys, "draw", lambda path, *args: path.touch())
    assert [surveyed(world, tmp_path, f"3,3,{level}\n")["bias"] for level in (1.5, 3)] == [0.5, -1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("marks.csv", "3,3,1\n4,4,-999\n", "line 2: if -999 marks no value"),
        ("marks.csv", "x (ft),y (ft),level\n3,3,1\n", "does not say what its heights are in"),
        ("marks.csv", "id,x,y,level\n1,3,3,1.5 m\n", "name the heights"),
        ("survey.csv", "3,3,1\n", "would replace the input"),
    ],
)
def test_bad_surveys(world, tmp_path, name, text, message):
    with pytest.raises(hp.InputError, match=message):
        surveyed(world, tmp_path, text, name)
    assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("[boundary]\nwest = { level = 1, wave = 1 }", "takes no wave"),
        ('[[inflow]]\nside = "west"\nbetween = [2, 99]\ndischarge = 1', "part of the west side"),
        ('[[inflow]]\nside = "west"\nx = 1\ndischarge = 1', "or a side"),
        ('[[inflow]]\nside = "west"\ndischarge = -1', "negative"),
        ('[rain]\nraster = [{ file = "bed.asc", time = 0 }, { file = "bed.asc", time = 1 }]', "negative"),
        ('[rain]\nraster = [{ file = "bed.asc", time = 1 }, { file = "bed.asc", time = 0 }]', "later than"),
        ("[infiltration]\nmm_per_hour = 1\nsuction_mm = 5", "both suction_mm and"),
        ("[infiltration]\nmm_per_hour = 1\nsuction_mm = 5\nmoisture_deficit = 30", "from 0 to 1"),
        (line("far", (50, 0), (50, 9)), "'far' lies outside"),
    ],
)
def test_bad_keys(world, tmp_path, keys, message):
    with pytest.raises(hp.InputError, match=message):
        solve(world, tmp_path, (12, 6), 1.0, lambda x, y: -1, flat, 1, keys)


def test_a_map_of_deep_water_shows_none_as_dry(world, tmp_path):
    solve(world, tmp_path, (12, 6), 1.0, lambda x, y: -x, lambda x, y: 1, 0)
    picture._draw_highest(axes := Figure().subplots(), picture._Chart(tmp_path / "out/result.nc", 99), flood=True)
    assert axes.child_axes[-1].get_ylim()[0] == 0, "the color bar starts at no depth"


def test_the_flood_command_is_the_same_solver(world, tmp_path):
    result = solve(world, tmp_path, (40, 24), 1.0, rough, hump, 1, "[rain]\nmm_per_hour = 100")
    run(0, HPCPAR, "flood", "case.toml", "--out", "flood", cwd=tmp_path)
    np.testing.assert_array_equal(read(tmp_path / "flood")["depth"], result["depth"])


@pytest.mark.slow
def test_merewether(world, data, tmp_path):
    simulate(measured.example("merewether.toml", data, tmp_path), tmp_path, world)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["surveys"][0]["matched"] == 5 and summary["surveys"][0]["mean_error"] <= 0.15
    assert float(table(tmp_path / "discharges.csv")[-1]["across the valley"]) == pytest.approx(19.7, rel=0.01)
