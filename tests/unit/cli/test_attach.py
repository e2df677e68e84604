"""`pymon attach` where it cannot work. tests/cluster/test_attach.py has it on real Slurm."""

import pytest

JOB = {"SLURM_JOB_ID": "4711", "SLURM_CLUSTER_NAME": "tiny", "SLURMD_NODENAME": "c1"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "there is no scontrol"), (["--interval", "fast"], "5s"), (["--nonsense"], "--nonsense")],
)
def test_in_a_script_a_failure_costs_one_line(pymon, options, cause):
    done = pymon("attach", *options, env=JOB | {"PATH": str(pymon.home)})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "", 1)
    assert done.stderr.startswith("pymon: the job runs, but is not recorded: ")
    assert cause in done.stderr
    assert not pymon.root.exists()


@pytest.mark.parametrize(
    ("arguments", "code", "fix"),
    [([], 2, "pymon attach 4711"), (["4711.0"], 2, "such as 4711"), (["4711"], 1, "pymon run --")],
)
def test_elsewhere_a_failure_is_an_error_that_names_the_fix(pymon, arguments, code, fix):
    done = pymon("attach", *arguments, env={"PATH": str(pymon.home)})
    assert done.returncode == code and fix in done.stderr
