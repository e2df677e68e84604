import pytest

import pymon
from pymon.analysis.summarize import summarize
from pymon.views.document import to_document


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "gpu.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pymon.load(path, log=pymon.LogOptions(**options))

    return load


@pytest.fixture
def summary(load):
    return lambda content, **options: to_document(summarize(load(content, **options)))
