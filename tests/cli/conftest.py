import pytest

from jppl._cli.commands import main
from tiny_models import tiny_gpt2, tiny_llama  # noqa: F401
from toy import skip_optimization  # noqa: F401


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    """Runs the program in this process, and returns its standard output."""

    def run(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run
