import io
import logging

import pytest
from rich.console import Console

from oneflow_face.training.reporting import terminal

LINE = "step 20/100  epoch 0.40  loss 5.0000  lr 0.1  256 img/s  data wait 1%  0:00:40 left"


def use_console(monkeypatch, interactive):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=interactive, width=80)
    monkeypatch.setattr(terminal, "console", console)
    return console.file


def test_a_pipe_gets_plain_lines(start, at, score, messages, monkeypatch):
    screen = use_console(monkeypatch, interactive=False)
    reporter = start()
    reporter.progress(at(20))
    reporter.validation(20, {"lfw": score})
    assert [(each.levelno, each.getMessage()) for each in messages] == [
        (logging.INFO, LINE),
        (logging.INFO, f"step 20/100  lfw: {score}"),
    ]
    assert screen.getvalue() == ""


def test_a_terminal_gets_a_bar_and_the_lines_go_to_the_log_only(start, at, messages, monkeypatch):
    screen = use_console(monkeypatch, interactive=True)
    reporter = start()
    reporter.progress(at(20))
    assert [(each.levelno, each.getMessage()) for each in messages] == [(logging.DEBUG, LINE)]
    for text in ("━", "step 20/100", "loss 5.0000", "256 img/s", "data wait 1%", "0:00:40 left"):
        assert text in screen.getvalue()
    reporter.close("failed")
    assert screen.getvalue().rfind("\x1b[?25h") > screen.getvalue().rfind("\x1b[?25l")


def test_slow_first_steps_do_not_spoil_the_time_left(start, at, messages, monkeypatch):
    use_console(monkeypatch, interactive=False)
    reporter = start()
    for step, speed in [(1, 0.5), (10, 256.0), (20, 256.0)]:
        reporter.progress(at(step, images_per_s=speed))
    assert messages[-1].getMessage() == LINE


def test_skipped_steps_are_counted(start, at, messages):
    start().progress(at(20, loss=None, skipped=20, images_per_s=0.0))
    assert "loss -" in messages[0].getMessage()
    assert "20 skipped" in messages[0].getMessage()


@pytest.mark.parametrize(("seconds", "text"), [(59.6, "0:01:00"), (100 * 3600 + 61, "100:01:01")])
def test_the_clock_carries(seconds, text):
    assert terminal.clock(seconds) == text


def test_a_terminal_that_closes_does_not_stop_the_run(start, at, messages, monkeypatch):
    screen = use_console(monkeypatch, interactive=True)
    reporter = start()

    def hung_up(text):
        raise OSError(5, "Input/output error")

    screen.write = hung_up
    reporter.progress(at(20))
    reporter.close("stopped")
    assert [each.getMessage() for each in messages] == [LINE]
