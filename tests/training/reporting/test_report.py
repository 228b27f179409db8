import base64
import io
import re
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oneflow_face.data.datasets.pairs import packed_pairs
from oneflow_face.data.formats.pairs import read_pair_set, write_bin
from oneflow_face.data.formats.source_paths import write_paths
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.pages.charts import axis_over
from oneflow_face.training.reporting.report import page as writer
from oneflow_face.training.reporting.report.curve import MOST_POINTS, Curve

SPREAD = "Spread of the embeddings (0 is a collapse)"
HEALTHY = Health(10.0, 0.9, 0)


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.source = (folder / "report.html").read_text(encoding="utf-8").replace("<wbr>", "")
        self.tags, self.text = [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

    def curve(self, title):
        line = re.search(f'aria-label="{title}".*?<polyline points="(.*?)"', self.source, re.S)[1]
        return np.array([point.split(",") for point in line.split()], float)


def test_the_page_holds_every_chart_and_asks_for_nothing(start, at, score, folder):
    reporter = start(network="r18")
    reporter.progress(at(20))
    reporter.validation(20, {"lfw": score})
    page = Page(folder)
    assert page.values("aria-label") == [
        *("Loss", "Validation", SPREAD, "Learning rate", "Images per second", "Data wait"),
        *("ROC", "Scores"),
    ]
    assert f"lfw: verification accuracy\n{score.headline:.2%}" in page.text
    assert "network\nr18" in page.text
    assert all(link.startswith("data:") for link in page.values("src") + page.values("href"))
    assert not re.search(r"url\(|@import|<script", page.source)


def test_the_hardest_pairs_come_first(start, score, folder):
    start().validation(0, {"lfw": score})
    shown = [base64.b64decode(source.split(",")[1]) for source in Page(folder).values("src")]

    def pixels(image):
        return np.asarray(Image.open(io.BytesIO(image)), float)

    originals = np.stack([pixels(score.pairs.images.image(row)) for row in range(80)])
    indices = [np.abs(originals - pixels(image)).mean((1, 2, 3)).argmin() for image in shown]
    assert indices[:4] == [8, 9, 0, 1]
    assert indices[6:10] == [14, 15, 78, 79]


@pytest.mark.parametrize("outcome", ["finished", "stopped", "failed"])
def test_the_page_reloads_itself_until_the_run_ends(start, at, folder, outcome):
    reporter = start()
    reporter.progress(at(1))
    assert "refresh" in Page(folder).values("http-equiv")
    reporter.close(outcome)
    assert "refresh" not in Page(folder).values("http-equiv")
    assert f"run: {outcome}" in Page(folder).text


def test_frequent_reports_do_not_each_rewrite_the_page(start, at, folder, monkeypatch):
    now = [1000.0]
    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(writer, "time", clock)
    reporter = start()
    for step in (1, 2, 3):
        reporter.progress(at(step))
    assert len(Page(folder).curve("Loss")) == 1
    now[0] += writer.LEAST_SECONDS_BETWEEN
    reporter.progress(at(4))
    assert len(Page(folder).curve("Loss")) == 4


def test_a_resumed_run_shows_its_whole_history(start, at, score, folder):
    first = start()
    for step in (10, 20, 30):
        first.progress(at(step, loss=99.0) if step == 30 else at(step))
        first.validation(step, {"lfw": score})
    second = start(start_step=20)
    second.validation(20, {"lfw": score})
    for step in (30, 40):
        second.progress(at(step))
    second.close("finished")
    x, y = Page(folder).curve("Loss").T
    assert np.corrcoef(x, [10, 20, 30, 40])[0, 1] > 0.9999
    assert np.corrcoef(y, [10, 5, 10 / 3, 2.5])[0, 1] < -0.9999
    assert len(Page(folder).curve("Validation")) == 2


def test_users_text_stays_text(start, score, folder):
    text = """<b id="x">R&D's 顔</b>"""
    start(dataset=text, val_targets=(text,)).validation(0, {text: score})
    page = Page(folder)
    assert text in page.text
    assert "b" not in [tag for tag, _ in page.tags]


def test_passwords_are_left_out(start, at, folder):
    start(ssh_options=("ProxyCommand=sshpass -p hunter2 ssh gate",)).progress(at(1))
    assert "hunter2" not in Page(folder).source
    assert "ssh_options" in Page(folder).text


def test_labelled_sets_have_curves_but_no_pairs(start, folder):
    class TopK:
        headline, shown_in_training, health = 0.5, False, HEALTHY

        def summary(self):
            return {"top1": 0.5, "top5": 0.75}

    start().validation(5, {"held": TopK()})
    assert "held: top-5 accuracy\n75.00%" in Page(folder).text
    assert Page(folder).values("aria-label") == ["Validation"]


@pytest.mark.parametrize("cosine", [-1.0, 0.0, 1.0])
def test_a_collapsed_model_still_gets_its_page(start, at, score, folder, warned, cosine):
    reporter = start(last_step=1)
    reporter.progress(at(1, loss=float("nan"), lr=0.0))
    reporter.validation(1, {"lfw": replace(score, cosines=np.full(40, cosine))})
    assert not warned()
    assert not re.search("nan|inf", " ".join(Page(folder).values("points")))


def test_a_collapse_is_shown_while_it_lasts_and_after_resuming(start, at, score, folder):
    reporter = start()
    for step, spread, alarms in [(1, 0.01, ["alert"]), (2, 0.9, []), (3, 0.02, ["alert"])]:
        reporter.validation(step, {"lfw": replace(score, health=Health(10.0, spread, 0))})
        assert [role for role in Page(folder).values("role") if role != "img"] == alarms
    start(start_step=3).progress(at(4))
    assert "On lfw at step 3, their spread is 0.0200" in Page(folder).text
    assert np.argsort(Page(folder).curve(re.escape(SPREAD))[:, 1]).tolist() == [1, 2, 0]


def test_embeddings_that_are_not_finite_are_no_collapse(start, score, folder):
    start().validation(1, {"lfw": replace(score, health=Health(0.0, 0.0, 80))})
    assert "80 embeddings are not finite" in Page(folder).text
    assert "have collapsed" not in Page(folder).text


def test_the_hardest_pairs_name_their_files(start, score, folder):
    start().validation(0, {"lfw": score})
    assert "faces, image 8\n" in Page(folder).text
    images = [score.pairs.images.image(row) for row in range(80)]
    write_bin(path := folder / "val.bin", images, score.pairs.same)
    write_paths(path, [f"ann_lee/{row}.jpg" for row in range(80)], list(map(len, images)))
    start().validation(0, {"lfw": replace(score, pairs=packed_pairs(read_pair_set(path), path))})
    assert "ann_lee/8.jpg\n" in Page(folder).text


def test_training_accuracy_and_the_gradient_are_drawn_where_they_are_known(start, at, folder):
    reporter = start()
    reporter.progress(at(1))
    reporter.progress(at(2, accuracy=0.25, grad_norm=7.5))
    reporter.close("finished")
    assert "Training accuracy\n25.0%" in Page(folder).text
    assert "Gradient norm\n7.5" in Page(folder).text
    assert len(Page(folder).curve("Gradient norm")) == 1


def test_a_long_curve_keeps_its_shape_in_few_points():
    curve = Curve()
    for step in range(1, 50_001):
        curve.add(step, 3.0 * step)
    steps, values = np.array(curve.points()).T
    assert MOST_POINTS / 2 <= len(steps) <= MOST_POINTS
    assert steps[0] < 200
    assert steps[-1] > 49_800
    np.testing.assert_allclose(values, 3 * steps)


@given(st.floats(-1, 1), st.floats(0, 1e30))
def test_an_axis_covers_its_values_with_few_ticks(low, width):
    axis = axis_over(low, low + width)
    assert axis.share(low) >= -0.01
    assert axis.share(low + width) <= 1.01
    assert 2 <= len(axis.ticks) <= 8


def test_the_first_outcome_stands(start, score, folder):
    reporter = start()
    reporter.close("finished")
    reporter.validation(1, {"lfw": score})
    reporter.close("failed")
    assert "run: finished" in Page(folder).text


def test_a_set_without_an_accuracy_is_followed_by_its_tar(start, folder):
    score = SimpleNamespace(
        health=HEALTHY,
        shown_in_training=False,
        headline=0.6,
        summary=lambda: {"tar_at_far_0.01": 0.6, "eer": 0.1},
    )
    start().validation(5, {"held": score})
    assert "held: TAR at FAR 0.01\n60.00%" in Page(folder).text
    assert "160%" not in Page(folder).text
