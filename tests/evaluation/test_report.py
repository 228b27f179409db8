import base64
import html
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from oneflow_face.cli.app import main
from oneflow_face.evaluation.stats.intervals import show
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import save_model
from tests.models.trained import trained_weights

SPEC = ModelSpec("y1", embedding_size=16, net_blocks=(1, 1, 1, 1), image_size=16)
MARKUP = "<i>R&D's 顔"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """p0/2.png shows p1, so that it is in the worst pairs of both kinds."""
    root, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    save_model(root / "model.safetensors", SPEC, trained_weights(SPEC))
    faces = random.integers(0, 250, (16, 2, 2, 3)).repeat(8, axis=1).repeat(8, axis=2)
    for person in range(16):
        for take in range(4 if person < 10 else 3):
            face = faces[1 if (person, take) == (0, 2) else person]
            folder = root / ("gallery" if take == 3 else "probes") / f"p{person}"
            folder.mkdir(parents=True, exist_ok=True)
            pixels = (face + random.integers(0, 5, face.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{take}.png")
    lines = [f"p{person},{MARKUP if person % 2 else 'plain'}" for person in range(16)]
    (root / "groups.csv").write_text("\n".join(["person,site", *lines]), encoding="utf-8")
    return root


@pytest.fixture
def report(root, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("oneflow_face.cli.app.show_messages", lambda: None)
    monkeypatch.chdir(root)

    def run(words):
        page = tmp_path / "report.html"
        with pytest.raises(SystemExit) as ended:
            main(["eval", "model.safetensors", *words.split(), "--json", "--report", str(page)])
        out, err = capsys.readouterr()
        assert ended.value.code == 0, err
        return json.loads(out)["probes"], page.read_text(encoding="utf-8")

    return run


def cards(page):
    """Each card's (picture, name)s."""
    page = page.replace("<wbr>", "")
    found = (
        re.findall(r'<img alt="" src="(.*?)">(.*?)</p>', each) for each in page.split("<figure>")
    )
    return list(filter(None, found))


EVERYTHING = "--against model.safetensors --threshold 0.9 --other-threshold 0.8 --groups groups.csv"


def test_the_page_has_the_figures_the_groups_the_verdict_and_the_worst_pairs(report, root):
    found, page = report(f"probes {EVERYTHING}")
    assert re.findall('aria-label="(.*?)"', page) == ["ROC", "Scores"]
    assert f"<dt>EER</dt><dd>{show(found['eer'], found['intervals']['eer']).split()[0]}<" in page
    assert "cannot tell" in page
    assert "{false_rejects} of {matches}".format(**found["groups"]["site"]["plain"]) in page
    assert MARKUP in html.unescape(page)
    assert not re.search(r'<i>|<script|url\(|(src|href)="(?!data:)', page)
    assert "p0/2.png" in dict(cards(page)[0]).values()
    for source, name in cards(page)[0]:
        shown = Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))).resize((16, 16))
        original = np.asarray(Image.open(root / "probes" / name), float)
        assert np.abs(np.asarray(shown) - original).mean() < 8


def test_a_search_shows_its_cmc_and_whom_it_found_instead(report):
    found, page = report(f"probes --gallery gallery {EVERYTHING}")
    assert found["rank1"] == pytest.approx(29 / 30)
    assert re.findall('aria-label="(.*?)"', page) == ["CMC", "Found first (1 - FNIR)", "Scores"]
    assert [name for _, name in cards(page)[0]] == ["p0/2.png", "p0/3.png", "p1/3.png"]


def test_a_search_with_everyone_enrolled_has_notes_in_place_of_fpirs(report):
    found, page = report(f"probes --gallery probes {EVERYTHING} --gallery-model model.safetensors")
    assert "fpir" not in found
    assert found["notes"]["fnir_at_fpir_0.1"] in page
    assert re.findall('aria-label="(.*?)"', page) == ["CMC", "Scores"]
