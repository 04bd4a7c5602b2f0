"""`--help` of every command groups its options, and describes each."""

import re

import pytest
import typer
from typer.testing import CliRunner

from pipeline.cli import main
from tests.support.commands import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_help_groups_and_describes_every_option(name):
    command = COMMANDS[name]
    text = command.get_help(typer.Context(command))
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", text, re.MULTILINE))
    shown = [parameter for parameter in command.params if not parameter.hidden]

    assert [one.name for one in shown if not one.help or one.help.startswith("Default")] == []
    for option in (one for one in shown if one.param_type_name == "option"):
        entry = re.compile(rf"^  (-\w, )?{option.opts[0]}[ ,\n]", re.MULTILINE)
        headings = [heading for heading, body in sections.items() for _ in entry.finditer(body)]
        assert headings == [option.rich_help_panel or "Options"], option.name
    assert sections["Options"].count("\n  -") < 10  # the others have a heading that says what they are for
    assert "ROLLSTREAM_NAME" in text


def test_the_list_of_commands_cuts_no_description():
    commands = CliRunner().invoke(main.app, "--help").output.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in commands] == list(COMMANDS)
    assert [line for line in commands if line.endswith("...")] == []
