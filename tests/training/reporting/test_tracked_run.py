import json
import shutil

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.training.reporting.interface import Run
from oneflow_face.training.reporting.trackers.tracked_run import begin_tracked_run
from oneflow_face.weights.run_files import TRACKERS


def begin(folder, start_step=0, **settings):
    settings = Settings(**{"wandb_project": "faces", "output": str(folder)} | settings)
    return begin_tracked_run(Run(settings, folder, start_step, 100, 50))


def report(folder, *steps):
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": s}) + "\n" for s in steps))


def test_a_resumed_job_continues_the_run_however_its_folder_is_spelt(folder):
    first = begin(folder)
    report(folder, 10, 20, 30)
    second = begin(folder, 20, output="../run/")
    assert (second.id, second.name, second.is_in_wandb) == (first.id, "run", True)
    assert (second.history, second.abandoned) == ([{"step": 10}, {"step": 20}], [{"step": 30}])
    assert not begin(folder, 20, wandb_project="other").is_in_wandb


def test_so_it_does_in_a_buckets_mirror_on_a_fresh_machine(folder, tmp_path):
    first = begin(folder, output="s3://bucket/runs/r50/")
    fresh = shutil.copytree(folder, tmp_path / "fresh")
    second = begin(fresh, 20, output="s3://bucket/runs/r50")
    assert (second.id, second.name) == (first.id, "r50")
    assert begin(fresh, 20, output="s3://bucket/runs/copy").id != first.id


def test_a_copy_is_another_run_with_the_same_history(folder, tmp_path):
    first = begin(folder)
    report(folder, 10)
    copy = begin(shutil.copytree(folder, tmp_path / "copy"), 10)
    assert copy.id != first.id
    assert (copy.history, copy.is_in_wandb, copy.replaced_id) == ([{"step": 10}], False, None)


@pytest.mark.parametrize("start_step", [0, 20])
def test_overwriting_begins_another_run_which_a_restart_continues(folder, start_step):
    first, second = begin(folder), begin(folder, start_step, overwrite=True)
    assert second.replaced_id == first.id != second.id
    report(folder, 30)
    assert begin(folder, 30, overwrite=True).id == second.id


def test_an_untracked_job_keeps_the_run_only_if_it_resumes_it(folder):
    assert begin(folder, wandb_project=None) is None
    assert not list(folder.iterdir())
    first = begin(folder)
    assert begin(folder, 10, wandb_project=None) is None
    assert begin(folder, 20).id == first.id
    assert begin(folder, wandb_project=None) is None
    assert begin(folder, 20).id != first.id


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2}', '{"mine": 1}'])
def test_a_file_that_is_not_ours_is_refused_and_kept(folder, text):
    (folder / TRACKERS).write_text(text)
    with pytest.raises(UserError, match=TRACKERS):
        begin(folder)
    assert (folder / TRACKERS).read_text() == text
