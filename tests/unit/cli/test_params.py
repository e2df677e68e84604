"""pymon.log_params and `pymon params`, from real processes."""

import json
import sys

from pymon import load
from pymon.analysis.settings import read_settings
from tests.unit.cli.test_training import JOB, python

PROGRAM = """
import argparse, dataclasses, numpy, os, pathlib, pymon
class Angry:
    def __str__(self): raise RuntimeError
@dataclasses.dataclass(slots=True)
class Model:
    depth: int = 4
loop = {}; loop["again"] = loop
pymon.log_params(batch_size=32, angry=Angry(), params="p")
pymon.log_params(argparse.Namespace(amp=True, resume=None), batch_size=numpy.int64(64), lr=1.0)
pymon.log_params({"adam": {"betas": (0.9, 0.99)}, "model": Model()}, data=pathlib.Path("/d"))
pymon.log_params(42, clip=float("inf"), text="a\\tb\\n\\udcff", long="\\U0001f600" * 99999)
pymon.log_params(loop, **{f"n{n}": "x" * 999 for n in range(99)})
os.environ["RANK"] = "1"; pymon.log_params(lr=2.0)
os._exit(0)
"""


def same(found, expected):
    """Compare as JSON, in which 1, 1.0 and true differ."""
    return json.dumps({name: found[name] for name in expected}) == json.dumps(expected)


def test_values_keep_their_types_and_none_raises(pymon):
    result = pymon("run", sys.executable, "-c", PROGRAM)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)
    run = load(pymon("path").stdout.strip())
    found = read_settings(run)
    assert same(found, {"batch_size": 64, "params": "p", "amp": True, "resume": None, "lr": 1.0})
    assert same(found, {"adam.betas": [0.9, 0.99], "model.depth": 4, "data": "/d", "clip": "inf"})
    assert (found["text"], len(found["long"]), len(found["n98"])) == ("a\tb\n\\udcff", 1000, 999)
    assert ("angry" in found, run.quality.skipped_lines) == (False, 0)


def test_the_shell_form_without_a_sampler(pymon):
    made = pymon.spooled()
    words = ["n=64", "lr=3e-4", "amp=true", "id=007", 'v="1.10"', "cmd=a=b", "empty=", "big=1e999"]
    assert pymon("params", *words, env=JOB).returncode == 0
    refused = pymon("params", "n=1", "adamw", env=JOB)
    assert (refused.returncode, "NAME=VALUE" in refused.stderr) == (2, True)
    assert 'name="lr"' in pymon("watch", made.ended().path).stdout
    found = read_settings(load(made.path))
    assert same(found, {"n": 64, "lr": 0.0003, "amp": True, "id": "007", "v": "1.10"})
    assert same(found, {"cmd": "a=b", "empty": "", "big": "1e999"})


def test_outside_a_job_nothing_is_written(pymon):
    python(pymon, "pymon.log_params(n=1)")
    assert (pymon("params", "n=1").returncode, list(pymon.home.iterdir())) == (0, [])
