import json

import pytest


def read(folder):
    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_lines_can_be_read_while_the_run_goes_on(start, at, score, folder):
    reporter = start()
    reporter.progress(at(20))
    reporter.validation(20, {"lfw": score})
    training, validation = read(folder)
    wanted = {"step": 20, "loss": 5, "lr": 0.1, "images_per_s": 256, "data_wait": 0.01}
    assert training.items() >= wanted.items()
    assert validation == {"step": 20, "set": "lfw", **score.summary(), "version": 1}


@pytest.mark.parametrize("loss", [None, float("nan"), float("inf")])
def test_a_loss_that_is_no_number_is_null(start, at, folder, warned, loss):
    start().progress(at(1, loss=loss))
    assert read(folder)[0]["loss"] is None
    assert not warned()


@pytest.mark.parametrize("torn", [b"", b'{"step": 4, "lo', b"\0\0\xff\0"])
def test_each_step_stands_once_after_a_resume(start, at, score, folder, torn):
    first = start()
    for step in (1, 2, 3):
        first.progress(at(step))
        first.validation(step, {"lfw": score})
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(torn)
    second = start(start_step=2)
    second.validation(2, {"lfw": score})
    second.progress(at(3, loss=7.0))
    lines = [(line["step"], line.get("set") or line["loss"]) for line in read(folder)]
    assert lines == [(1, 100), (1, "lfw"), (2, 50), (2, "lfw"), (3, 7)]


def test_a_file_that_cannot_be_written_is_named_once_and_loses_no_line(start, at, folder, warned):
    reporter = start()
    path = folder / "metrics.jsonl"
    path.unlink()
    path.mkdir()
    reporter.progress(at(1))
    reporter.progress(at(2))
    path.rmdir()
    reporter.progress(at(3))
    (warning,) = warned()
    assert "metrics.jsonl" in warning
    assert [line["step"] for line in read(folder)] == [1, 2, 3]
