from uuid import uuid4

import pytest

from panoweave.runtime.executor import start_executor


@pytest.fixture
def executor():
    """A running executor, for tests of stages that take one or use the pixel cache."""
    with start_executor(2) as executor:
        yield executor


@pytest.fixture(autouse=True)
def data_directory(tmp_path_factory, monkeypatch):
    """A temporary directory in which `panoweave serve` saves its sessions."""
    path = tmp_path_factory.getbasetemp() / f"data-{uuid4().hex}"
    monkeypatch.setenv("PANOWEAVE_DATA_DIR", str(path))
    return path
