"""Attempts of one job under a user's own torchrun, as its variables show them to a rank."""

import pytest

from oneflow_face.errors import UserError
from tests.training import tiny


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    def run(agent, number, **settings):
        (folder := tmp_path / agent / f"attempt_{number}" / "0").mkdir(parents=True)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(folder / "error.json"))
        return tiny.train_here("run", total_steps=2, **settings)

    monkeypatch.chdir(tmp_path)
    return run


def test_a_restart_goes_on_with_the_run_that_it_was_told_to_overwrite(attempt, tmp_path):
    for agent, number, resumes in (("first", 0, False), ("first", 1, True), ("second", 0, False)):
        attempt(agent, number, overwrite=True)
        assert ("Resuming from" in (tmp_path / "run" / "train.log").read_text()) == resumes


def test_a_restart_whose_rank_0_has_another_disk_is_refused(attempt, tmp_path):
    attempt("agent", 0, resume="auto")
    (tmp_path / "run").rename(tmp_path / "on the lost node")
    with pytest.raises(UserError, match="on the new node 0 is not the run that the job began"):
        attempt("agent", 1, resume="auto")
