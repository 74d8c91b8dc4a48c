import os
import tempfile

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "WANDB_MODE": "offline"}

import helpers
import pytest
from scripted_server import ScriptedServer


@pytest.fixture(scope="session", autouse=True)
def _scratch(tmp_path_factory):
    tempfile.tempdir = str(tmp_path_factory.mktemp("scratch"))


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    """The folder of a tiny model that has learned the toy language."""
    return helpers.saved(helpers.train_toy_student(), tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    return helpers.saved(helpers.tiny(), tmp_path_factory.mktemp("untrained"))


@pytest.fixture
def server():
    with ScriptedServer() as scripted:
        yield scripted
