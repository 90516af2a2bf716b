"""The commands run through their command line, in this process. Each model is loaded once."""

import contextlib
from itertools import count

import pytest

from logitd.batch.models import local
from logitd.cli import main
from tests.support.files import model_with_bos, read_rows, write_rows


@pytest.fixture(scope="module", autouse=True)
def loaded():
    models, load = {}, local.LocalModel

    def shared(config, limits, **options):
        if (key := (config, limits)) not in models:
            models[key] = load(config, limits, **options)
            models[key].close = lambda: None
        return models[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "LocalModel", shared)
        yield models
    for model in models.values():
        load.close(model)


@pytest.fixture
def logitd(tmp_path):
    with contextlib.chdir(tmp_path):
        yield lambda *words: main(list(map(str, words)))


@pytest.fixture
def run(logitd, tmp_path):
    """Return the output's rows. `given` is a file, or the rows for one."""
    numbers = count()

    def run(command, given, *flags, model=None, output=None, status=0):
        file = write_rows(tmp_path / "in.jsonl", given) if isinstance(given, list) else given
        output = tmp_path / (output or f"out{next(numbers)}.jsonl")
        words = command if isinstance(command, list) else [command, "--model", model or model_with_bos()]
        assert logitd(*words, file, "--output", output, *flags) == status
        return read_rows(output) if output.exists() else None

    return run


@pytest.fixture
def refusal(run, capsys):
    """Return the message of a run that must fail, and leave no output."""

    def refusal(*words, **options):
        assert run(*words, status=1, **options) is None
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(local, "LocalModel", lambda *_, **__: pytest.fail("a model was loaded"))
