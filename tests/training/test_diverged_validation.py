from dataclasses import replace

import numpy as np

from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.demo.faces import draw_face
from oneflow_face.evaluation.validation import score_sets
from oneflow_face.training import job
from oneflow_face.weights.run_files import best_checkpoint
from tests.training.tiny import saved_steps, train_here


def test_a_step_with_an_embedding_that_is_not_finite_is_never_the_best(tmp_path, monkeypatch):
    def with_a_nan(sets, model):
        def embed(images):
            embeddings = model.embed(images).copy()
            embeddings[0] = np.nan
            return embeddings

        return score_sets(sets, replace(model, embed=embed))

    pairs, run = tmp_path / "pairs.bin", tmp_path / "run"
    write_bin(pairs, [draw_face(k // 3, k, 16) for k in range(8)], [True, False] * 2)
    monkeypatch.setattr(job, "score_sets", with_a_nan)
    train_here(run, total_steps=2, val_targets=[str(pairs)], nrof_folds=2)
    assert "embeddings are not finite" in (run / "train.log").read_text()
    assert saved_steps(run) == [2]
    assert best_checkpoint(run) is None
