import os
import shutil
import subprocess

import pytest

from tests.cluster.cluster import TESTBED, Cluster


def docker_answers() -> bool:
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


_BUILD = pytest.StashKey[subprocess.Popen]()


def pytest_collection_finish(session):
    """A first build of the image takes minutes, in which the unit tests can run."""
    wanted = any("cluster" in item.fixturenames for item in session.items)
    if wanted and not session.config.option.collectonly and docker_answers():
        # If it fails, `up` tries again and says why.
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        session.config.stash[_BUILD] = build = subprocess.Popen([TESTBED, "build"], **quiet)
        session.config.add_cleanup(build.wait)


@pytest.fixture(scope="session")
def cluster(pytestconfig) -> Cluster:
    """The testbed, up to date with the source. It is left up, for the next run and for a look."""
    if not docker_answers():
        reason = "the cluster tests need a Docker engine, and none answers"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    pytestconfig.stash[_BUILD].wait()
    testbed = Cluster()
    testbed.up()
    return testbed
