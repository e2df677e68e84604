"""Root prunes every user's recordings, as their owners."""

import os
import signal
import subprocess
import sys
import time

import pytest

from pymon.errors import PymonError
from pymon.store import pruning
from pymon.store.accounts import Account, results_as
from tests.unit.staff.people import HELPER, OWNER, PEER, as_root, configure, directory
from tests.unit.store.made_recordings import Made, now_ms

pytestmark = as_root
# Files are opened as nobody, as they are on a server that squashes root.
SQUASHED = """
import ctypes, pymon.cli.group
pymon.cli.group.contexts()
libc = ctypes.CDLL(None)
libc.setfsgid(65534), libc.setfsuid(65534)
pymon.cli.group.run_and_exit()
"""


def ended(root, raw_id, person, days_ago=50):
    start = now_ms() - days_ago * 86_400_000
    made = Made(root, raw_id, start=start).sampled().ended(state="COMPLETED")
    for path in made.path.rglob("*"):
        os.utime(path, (start / 1000,) * 2)
    return person.owns(made.path) if person else made.path


def prune(*options, squashed=False):
    program = ["-c", SQUASHED] if squashed else ["-m", "pymon"]
    words = [sys.executable, *program, "prune", "--all", "--older-than=30d", *options]
    return subprocess.run(words, capture_output=True, text=True, timeout=120, cwd="/")


@pytest.fixture
def old(site):
    """An old recording of each of two users, in private directories."""
    configure(site / "data/%u/pymon", group=None)
    found = []
    for name, person in (("a", OWNER), ("b", PEER)):
        found.append(ended(site / "data" / name / "pymon", 1, person))
        person.owns(directory(site / "data" / name, 0o700))
    (site / "data").chmod(0o755)
    return found


@pytest.mark.parametrize("squashed", [False, True])
def test_old_recordings_go_and_a_dry_run_only_lists_them(old, squashed):
    recent = ended(old[0].parents[1], 2, OWNER, days_ago=1)
    dry = prune("--dry-run", squashed=squashed)
    assert (dry.returncode, dry.stdout.split()) == (0, list(map(str, old))), dry.stderr
    assert all(path.exists() for path in old)
    real = prune(squashed=squashed)
    assert real.stdout == dry.stdout and "Removed 2 of users' recordings" in real.stderr
    assert [os.listdir(path.parent) for path in old] == [[recent.name], []]


@pytest.mark.parametrize("squashed", [False, True])
def test_a_shared_root_is_pruned_for_each_owner_but_root(site, squashed):
    configure(root := directory(site / "shared", 0o1777))
    made = [ended(root, n, person) for n, person in enumerate([OWNER, PEER, None], 1)]
    directory(root / "alpha", 0o1777, OWNER.uid)
    directory(root / "lost+found", 0o700)
    result = prune(squashed=squashed)
    assert (result.returncode, "Left root's own" in result.stderr) == (0, True), result.stderr
    assert [path.exists() for path in made] == [False, False, True]


def test_a_root_that_cannot_be_searched_is_reported(site):
    configure(directory(site / "shared", 0o1770))
    result = prune(squashed=True)
    assert (result.returncode, "shared cannot be searched" in result.stderr) == (1, True)


def test_what_its_owner_cannot_remove_stays_and_stops_no_other(old):
    old[0].parent.chmod(0o500)
    result = prune()
    assert (result.returncode, f"{old[0]} could not be removed" in result.stderr) == (1, True)
    assert [path.exists() for path in old] == [True, False]


def test_links_and_pointers_reach_nothing_of_another_users(site, old):
    victims = [ended(site / "private", n, person) for n, person in enumerate([HELPER, None], 5)]
    for path in (site / "private", site / "private/alpha"):
        path.chmod(0o777)
    cluster = old[0].parent
    (cluster / "5").symlink_to(victims[0])
    (cluster / "6.path").write_text(str(victims[1]))
    (cluster.parent / "beta").symlink_to(victims[0].parent)
    (old[0] / "gpu").symlink_to(victims[1])
    (directory(site / "data/c", 0o755) / "pymon").symlink_to(site / "private")
    for name in ("a", "c"):
        OWNER.owns(site / "data" / name)
    before = sorted((site / "private").rglob("*"))
    assert prune().stdout.split() == list(map(str, old))
    assert sorted((site / "private").rglob("*")) == before


def test_a_users_own_symlinked_root_is_pruned_as_that_user(site, old):
    moved = (site / "data/a/pymon").rename(site / "home/moved")
    OWNER.does((site / "data/a/pymon").symlink_to, moved)
    assert prune().returncode == 0
    assert os.listdir(moved / "alpha") == []


def test_a_cluster_swapped_for_a_link_after_the_survey_loses_nothing(site, old, monkeypatch):
    kept = directory(site / "home/photos/1", 0o700)
    settle = pruning.settle

    def swap(batch):
        old[0].parent.rename(site / "home/aside")
        old[0].parent.symlink_to(kept.parent)
        return settle(batch)

    OWNER.owns(site / "home")
    monkeypatch.setattr(pruning, "settle", swap)
    [result] = pruning.prune_everyone([str(old[0].parents[1])], None, time.time() - 9, False)
    assert ("no longer a recording" in result.text, kept.exists()) == (True, True)


def test_only_root_may(old):
    result = OWNER.runs("prune", "--all", "--older-than=30d")
    assert (result.returncode, "Only root" in result.stderr, old[0].exists()) == (2, True, True)


def test_the_child_has_nothing_of_roots(monkeypatch):
    def identity():
        yield [*os.getresuid(), *os.getresgid(), *os.getgroups(), os.getenv("SLURM_JWT")]

    monkeypatch.setenv("SLURM_JWT", "secret")
    [found] = results_as(Account(54010, (5, 6)), identity, 60)
    assert found == [54010, 54010, 54010, 5, 5, 5, 5, 6, None]


@pytest.mark.parametrize(
    ("number", "patience_s", "words"),
    [(signal.SIGKILL, 60, "killed"), (signal.SIGSTOP, 0.5, "no answer")],
)
def test_a_child_that_is_killed_or_stopped_is_an_error(number, patience_s, words):
    with pytest.raises(PymonError, match=words):
        list(results_as(Account(54010, (5,)), lambda: [signal.raise_signal(number)], patience_s))
