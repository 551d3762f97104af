"""User text reaches the terminal without control characters, and warnings are not filtered."""

import io
import logging
import warnings

import pytest
from rich.console import Console

from pneumo.cli.terminal import TerminalHandler, configure_terminal
from pneumo.utils.errors import escape_control_characters
from pneumo.utils.log import log_table
from support import get_error_message

log = logging.getLogger("pneumo.test")

# Sets the window title, rings the bell, returns the cursor, and reverses the text direction.
NAME = "a\x1b]0;title\x07\r\x9b\u202e[bold].png"
ESCAPED_NAME = r"a\x1b]0;title\x07\r\x9b\u202e[bold].png"


def test_printable_text_is_unchanged():
    text = "C:\\Röntgen 胸部\\a\u200cb.png"  # Persian names contain U+200C
    assert escape_control_characters(text) == text


def test_lines_tables_and_warnings_are_escaped(capsys):
    with configure_terminal():
        log.info(f"{NAME}\nforged")
        log_table([NAME], [[NAME]])
        assert ESCAPED_NAME in warnings.formatwarning(NAME, UserWarning, "file.py", 1)
    output = capsys.readouterr().out
    assert output.count(ESCAPED_NAME) == 3
    assert r"\nforged" in output


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_description_is_escaped(is_terminal):
    terminal, output = TerminalHandler(), io.StringIO()
    terminal.console = Console(
        file=output, force_terminal=is_terminal, force_interactive=is_terminal, markup=False, width=200
    )
    with terminal.show_bar(NAME, 1) as advance:
        advance(1)
    assert ESCAPED_NAME in output.getvalue()


def test_error_message_is_escaped(tmp_path):
    assert ESCAPED_NAME in get_error_message("export", tmp_path / NAME, "-o", tmp_path / "model.onnx")


def test_sweep_log_is_escaped(tmp_path, capsys):
    message = get_error_message("train", "-m", f"data.root={tmp_path / NAME}", f"hydra.sweep.dir={tmp_path}/sweep")
    captured = capsys.readouterr()
    assert f"#0 : data.root='{tmp_path / ESCAPED_NAME}'" in captured.out
    assert (message + captured.out + captured.err).replace("\n", "").isprintable()


def test_future_warning_is_not_filtered():
    with configure_terminal(), pytest.raises(FutureWarning):  # pytest's configuration makes it an error
        warnings.warn("deprecated", FutureWarning, stacklevel=1)
