import inspect
import os
import tempfile

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "WANDB_MODE": "offline"}

import helpers
import pytest
import transformers
from filelock import FileLock
from scripted_server import ScriptedServer

from srt.digest import digest


@pytest.fixture(scope="session", autouse=True)
def _scratch(tmp_path_factory):
    tempfile.tempdir = str(tmp_path_factory.mktemp("scratch"))


@pytest.fixture(scope="session")
def student(request):
    """The folder of a tiny model that has learned the toy language. It is trained once for each recipe."""
    recipe = [inspect.getsource(each) for each in (helpers.train_toy_student, helpers.toy_row, helpers.tiny)]
    folder = request.config.cache.mkdir("student-" + digest([recipe, transformers.__version__]))
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "tokenizer.json").exists():
            helpers.saved(helpers.train_toy_student(), folder)
    return str(folder)


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    return helpers.saved(helpers.tiny(), tmp_path_factory.mktemp("untrained"))


@pytest.fixture
def server():
    with ScriptedServer() as scripted:
        yield scripted
