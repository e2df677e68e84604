import pytest

from tests import simulator


@pytest.fixture(scope="session")
def simulator_build():
    return simulator.build()


@pytest.fixture
def gpu_node(simulator_build, tmp_path_factory):
    """A private node with four simulated H100s."""
    node = simulator.GpuNode(simulator_build, tmp_path_factory.mktemp("gpus"))
    yield node
    node.close()
