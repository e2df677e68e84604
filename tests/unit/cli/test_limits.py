"""The commands and the sealer work within a login node's limits, and no shortage is damage."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pymon import PymonError, load
from pymon.analysis.rules import Rules
from pymon.store import seal_folder
from pymon.summaries import untrusted
from pymon.usage import totals
from tests.unit.logs.made_logs import csv
from tests.unit.store.made_recordings import Made, now_ms, ticks

LOGIN_NODE = ("--as=2048000000", "--nproc=50")


@pytest.fixture
def jobs(pymon):
    """Make four ended jobs, of which the first two are sealed."""
    pymon.env.pop("XDG_CACHE_HOME", None)
    start = now_ms() - 3_600_000
    made = [
        Made(pymon.root, n, start=start).sampled(ticks(40, start=start)).ended(state="COMPLETED")
        for n in range(1, 5)
    ]
    for job in made[:2]:
        seal_folder(job)
    (pymon.home / "gpu.csv").write_text(csv())
    return made


@pytest.fixture(scope="module")
def many_cores(tmp_path_factory):
    library = tmp_path_factory.mktemp("cores") / "many_cores.so"
    source = Path(__file__).with_name("many_cores.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def limited(pymon, jobs, many_cores):
    """Run a module on 64 cores under limits, as a user who has no other processes."""
    if os.geteuid() != 0:
        pytest.skip("only root can become a user whose processes are all the test's")
    uid = 3_000_000 + os.getpid()
    for path in (pymon.home, *pymon.home.rglob("*")):
        os.chown(path, uid, -1)
    # The capability lets the user reach this Python, wherever it is. It lifts no limit.
    user = ("setpriv", f"--reuid={uid}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override")
    pymon.env |= {"LD_PRELOAD": str(many_cores), "OMP_NUM_THREADS": "64"}

    def run(limits, *arguments, module="pymon", **options):
        pymon.line = (*user, "prlimit", *limits, sys.executable, "-B", "-m", module)
        return pymon(*arguments, **options)

    return run


@pytest.mark.parametrize("job", ["1", "3", "gpu.csv"], ids=["sealed", "journal", "log"])
def test_summary_works_on_a_login_node(limited, job):
    result = limited(LOGIN_NODE, "summary", job, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(json.loads(result.stdout)["gpus"]) == 2


def test_the_sealer_works_under_the_same_limits(pymon, limited):
    assert limited(LOGIN_NODE, "run", "printenv", "OMP_NUM_THREADS").stdout == "64\n"
    assert list(pymon.root.glob("local/*/host/*.parquet"))


@pytest.mark.parametrize("workers", [[], ["--workers=64"]])
def test_usage_counts_every_job_with_six_processes(limited, workers):
    result = json.loads(limited(["--nproc=6"], "usage", "--json", *workers).stdout)
    assert (result["total"]["jobs"], result["skipped"]) == (4, {})


@pytest.mark.parametrize(
    ("limit", "command", "words"),
    [
        ("--as=153600000", ["summary", "gpu.csv"], "ulimit -v 150000"),
        ("--nproc=1", ["summary", "3"], "ulimit -u 1"),
        ("--nproc=1", ["usage"], "ulimit -u 1"),
    ],
)
def test_a_limit_that_is_too_low_is_named(limited, limit, command, words):
    result = limited([limit], *command)
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line) == (1, True)


def test_loading_a_job_leaves_a_programs_settings_alone(pymon, jobs):
    code = "import os; had = {**os.environ}; import pymon.cli; pymon.load(3).gpu"
    pymon.line = (sys.executable, "-c", f"{code}; print(had == os.environ)")
    assert pymon().stdout == "True\n"


@pytest.mark.parametrize(
    ("error", "why"),
    [
        (pa.ArrowException("Unknown error: Failed to launch worker thread"), "limited"),
        (pa.ArrowMemoryError("malloc of size 64 failed"), "limited"),
        (OSError("ZSTD decompression failed: Allocation error : not enough memory"), "limited"),
        (OSError(errno.EMFILE, "Too many open files"), "limited"),
        (OSError(errno.EIO, "Input/output error"), "unreadable"),
        (OSError("could not verify page integrity, CRC checksum verification failed"), "damaged"),
    ],
)
def test_a_failure_is_named_and_never_kept(pymon, jobs, monkeypatch, error, why):
    def fail(*arguments, **options):
        raise error

    def gather():
        scope = totals.Scope(
            roots=[str(pymon.root)], everyone=False, cluster=None, since_s=0, until_s=1e12
        )
        return totals.gather(scope, Rules(), 1, lambda done, total: None)

    # In this process, which has threads, the workers' part is played without a fork.
    def analyse(folders, rules, count):
        results = untrusted._results(folders, rules, str(pymon.home))
        return [(folders[place], result) for place, result in results if result]

    monkeypatch.setattr(totals, "analyse", analyse)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pymon.home / "cache"))
    with monkeypatch.context() as failing:
        failing.setattr(pq.ParquetFile, "read_row_group", fail)
        assert {reason: len(it) for reason, it in gather().skipped.items()} == {why: 2}
    again = gather()
    assert (len(again.records), again.analysed, again.skipped) == (4, 2, {})


def test_an_input_error_in_a_journal_is_not_damage(jobs):
    jobs[2].journal.unlink()
    jobs[2].journal.symlink_to("/proc/self/mem")  # Reading its start gives EIO.
    with pytest.raises(PymonError, match="Input/output error"):
        _ = load(jobs[2].path).gpu
