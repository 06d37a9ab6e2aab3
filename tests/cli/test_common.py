"""What every command has."""

import logging
import shlex
from importlib import import_module

import pytest

import pipeline
from pipeline.cli import COMMANDS, _parse, main


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_examples_are_in_its_help_and_can_be_typed(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    shown = capsys.readouterr().out
    for words in getattr(import_module(f"pipeline.cli.{name}"), "EXAMPLES", {}).values():
        assert f"python -m pipeline {name} {words}" in shown
        assert _parse([name, *shlex.split(words)]).command == name
    assert "--quiet" in shown


@pytest.mark.parametrize("words", [["--version"], ["detect", "--version"]])
def test_version(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert (stop.value.code, capsys.readouterr().out) == (0, f"pipeline {pipeline.__version__}\n")


@pytest.mark.parametrize(
    ("words", "shown"), [("inspect", "iw"), ("inspect -q", "w"), ("-q inspect", "w"), ("inspect -v", "diw")]
)
def test_quiet_and_verbose_choose_the_messages(words, shown, monkeypatch, capsys):
    def run(args):
        for level, letter in ((logging.DEBUG, "d"), (logging.INFO, "i"), (logging.WARNING, "w")):
            logging.getLogger("pipeline").log(level, letter)
        return 0

    monkeypatch.setattr("pipeline.cli.inspect.run", run)
    assert main(words.split()) == 0
    assert capsys.readouterr().err.split() == list(shown)
