import os
import shutil
import subprocess

import pytest

from tests.cluster.cluster import Cluster


def docker_answers() -> bool:
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def cluster() -> Cluster:
    """The testbed, up to date with the source. It is left up, for the next run and for a look."""
    if not docker_answers():
        reason = "the cluster tests need a Docker engine, and none answers"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    testbed = Cluster()
    testbed.up()
    return testbed
