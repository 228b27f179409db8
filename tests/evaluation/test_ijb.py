import itertools

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import auc, roc_curve

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.images.align import TEMPLATE, align
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel, SetOptions
from oneflow_face.evaluation.protocols.ijb import IJB, IJB_SEARCH
from oneflow_face.evaluation.validation import open_validation, score_sets

SIZE = 32
FARS = (1e-4, 1e-2, 0.03, 0.1)
SEARCH_LISTS = {"probe_mixed": range(9, 36), "gallery_G1": range(5), "gallery_G2": range(5, 9)}
PROJECTION = np.random.default_rng(0).normal(size=(SIZE * SIZE * 3, 12)).astype(np.float32)


def embed(images):
    return (images.reshape(len(images), -1) / np.float32(127.5) - 1) @ PROJECTION


def older(images):
    return embed(images) * np.linspace(0.1, 2, 12, dtype=np.float32)


@pytest.fixture
def folder(tmp_path):
    """36 templates of 9 people, with sparse ids, shared media ids and rows in no order."""
    random = np.random.default_rng(1)
    root = tmp_path / "IJBC"
    (root / "meta").mkdir(parents=True)
    (root / "loose_crop").mkdir()
    people = random.integers(0, 130, (9, 5, 5, 3))
    ids = random.choice(100_000, 36, replace=False)
    faces, media = [], []
    for row, template in enumerate(random.permutation([*range(36), *random.integers(0, 36, 90)])):
        cells = (people[template % 9] + random.integers(0, 125, (5, 5, 3))).astype(np.uint8)
        side = int(random.integers(40, 70))
        Image.fromarray(cells).resize((side, side + 5)).save(root / "loose_crop" / f"{row}.jpg")
        points = (TEMPLATE * side / 112 + random.normal(0, 1, (5, 2))).round(3).ravel()
        faces.append(f"{row}.jpg {' '.join(map(str, points))} {random.uniform(0.1, 1):.3f}")
        media.append(f"{row}.jpg {ids[template]} {random.integers(0, 3)}")
    pairs = [
        f"{ids[a]} {ids[b]} {int(a % 9 == b % 9)}" for a, b in itertools.combinations(range(36), 2)
    ]
    files = {"name_5pts_score": faces, "face_tid_mid": media, "template_pair_label": pairs}
    for name, lines in files.items():
        (root / "meta" / f"ijbc_{name}.txt").write_text("\n".join(lines) + "\n")
    for name, templates in SEARCH_LISTS.items():
        lines = [f"{ids[t]},{500 + t % 9},img/{face}.jpg,NaN" for t in templates for face in (1, 2)]
        text = "\n".join(["TEMPLATE_ID,SUBJECT_ID,FILENAME,FACE_X", *lines])
        (root / "meta" / f"ijbc_1N_{name}.csv").write_text(text)
    return root


def rows(folder, name):
    return map(str.split, (folder / "meta" / f"ijbc_{name}.txt").read_text().splitlines())


def plain_templates(folder, embed=embed):
    templates = {}
    for face, (_, template, medium) in zip(
        rows(folder, "name_5pts_score"), rows(folder, "face_tid_mid"), strict=True
    ):
        pixels = np.asarray(Image.open(folder / "loose_crop" / face[0]))
        image = align(pixels, np.array(face[1:11], float).reshape(5, 2), SIZE)
        feature = embed(np.stack([image, image[:, ::-1]])).astype(float).sum(axis=0)
        templates.setdefault(template, {}).setdefault(medium, []).append(feature * float(face[11]))
    for template, media in templates.items():
        total = sum(np.mean(features, axis=0) for features in media.values())
        templates[template] = total / np.linalg.norm(total)
    return templates


def plain_reference(folder, enrol=embed):
    pairs = list(rows(folder, "template_pair_label"))
    enrolled, probes = plain_templates(folder, enrol), plain_templates(folder)
    scores = [enrolled[a] @ probes[b] for a, b, _ in pairs]
    return roc_curve([int(flag) for _, _, flag in pairs], scores)[:2]


def score(folder, context):
    sets = [IJB.open("IJBC", folder, SetOptions(image_size=SIZE, fars=FARS))]
    return score_sets(sets, EvalModel(embed, context, SIZE, 11)).get("IJBC")


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_curve_and_the_table_match_a_plain_reference(folder, on_ranks, ranks):
    found = on_ranks(ranks, lambda context: score(folder, context))[0]
    far, tar = plain_reference(folder)
    assert 0.6 < auc(far, tar) < 0.999
    assert np.array_equal(found.curve[:2], (far, tar))
    details = found.details()
    assert details["auc"] == pytest.approx(auc(far, tar))
    for target in FARS[1:]:
        nearest = min(zip(abs(far - target), -tar, strict=True))
        assert details[f"tar_at_far_{target:g}"] == -nearest[1]
    assert "too small" in details["operating_points"]["0.0001"]["note"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_meta_files_saved_on_windows_score_the_same(folder, encoding):
    clean = score(folder, RankContext()).details()
    for path in (folder / "meta").iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert score(folder, RankContext()).details() == clean


@pytest.mark.parametrize(
    ("name", "line", "reason"),
    [
        ("template_pair_label", "100001 100002 1", "row 631 has a template not in"),
        ("template_pair_label", "1 2", "two template ids"),
        ("template_pair_label", "1 2 7", "row 631 does not end in 1 or 0"),
        ("face_tid_mid", "extra.jpg 1 1", "joined row by row"),
        ("name_5pts_score", "a.jpg 1 2 x 4 5 6 7 8 9 10 1", "five x y points"),
    ],
)
def test_a_wrong_line_is_refused_at_the_start(folder, name, line, reason):
    with (folder / "meta" / f"ijbc_{name}.txt").open("a") as file:
        file.write(line)
    with pytest.raises(UserError, match=rf"{name}.*{reason}"):
        open_validation(ValidationSettings(val_targets=("IJBC",)), folder.parent, SIZE)


def test_a_missing_image_is_refused_at_the_start_and_a_broken_one_is_named(folder):
    (folder / "loose_crop" / "7.jpg").write_bytes(b"broken")
    with pytest.raises(UserError, match=r"7\.jpg, in row 8"):
        score(folder, RankContext())
    (folder / "loose_crop" / "7.jpg").unlink()
    with pytest.raises(UserError, match=r"7\.jpg is named in the meta files"):
        open_validation(ValidationSettings(val_targets=("IJBC",)), folder.parent, SIZE)


def test_intervals_come_from_the_people_that_the_pairs_join(folder):
    found = score(folder, RankContext())
    assert sorted(found.images.names.values()) == [str(500 + person) for person in range(9)]
    for name, estimate in ((each.key, each.estimate) for each in found.figures() if each.estimate):
        low, high = estimate.interval()
        assert low < found.details()[name] == estimate.value <= high


def two_models(context):
    return EvalModel(embed, context, SIZE, 11, gallery=EvalModel(older, context, SIZE, 11))


def test_a_gallery_model_embeds_the_first_template_of_each_pair(folder):
    found = IJB.open("IJBC", folder, SetOptions(fars=FARS)).score(two_models(RankContext()))
    assert np.array_equal(found.curve[:2], plain_reference(folder, older))


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_probe_searches_both_galleries(folder, on_ranks, search_reference, ranks):
    opened = IJB_SEARCH.open("IJBC", folder, SetOptions(fpirs=[0.1]))
    details = on_ranks(ranks, lambda context: opened.score(two_models(context)))[0].details()

    def listed(name, templates):
        lines = (folder / "meta" / f"ijbc_1N_{name}.csv").read_text().splitlines()[1:]
        subjects = dict(line.split(",")[:2] for line in lines)
        return np.array([templates[each] for each in subjects]), np.array(list(subjects.values()))

    probes, people = listed("probe_mixed", plain_templates(folder))
    enrolled = plain_templates(folder, older)
    galleries = [listed(f"gallery_{name}", enrolled) for name in ("G1", "G2")]
    searches = [(probes @ gallery.T, people[:, None] == theirs) for gallery, theirs in galleries]
    expected = search_reference(searches, [0.1])
    assert 0.3 < expected["rank1"] < 1
    assert details["rank1"] == pytest.approx(expected["rank1"])
    assert details["fnir_at_fpir_0.1"] == pytest.approx(expected["fnir_at_fpir_0.1"])
    assert (details["probes"], details["enrolled"], details["not_enrolled"]) == (27, 27, 27)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1,2\n", "should start with the headings"),
        ("TEMPLATE_ID,SUBJECT_ID\n", "lists no templates"),
        ("TEMPLATE_ID,SUBJECT_ID\n1,x\n", "line 2 should start with a template id"),
        ("TEMPLATE_ID,SUBJECT_ID\n100001,3\n", "row 1 has a template not in"),
    ],
)
def test_a_wrong_search_list_is_refused(folder, text, reason):
    (folder / "meta/ijbc_1N_gallery_G2.csv").write_text(text)
    with pytest.raises(UserError, match=f"G2.csv.*{reason}"):
        IJB_SEARCH.open("IJBC", folder, SetOptions())


@pytest.mark.parametrize("protocol", [IJB, IJB_SEARCH])
def test_the_checksum_follows_the_faces_and_the_lists(folder, protocol):
    def checksum():
        return protocol.open("IJBC", folder, SetOptions()).checksum(RankContext())

    found = [checksum(), checksum()]
    Image.new("RGB", (50, 50)).save(folder / "loose_crop" / "3.jpg")
    found.append(checksum())
    for name in ("template_pair_label.txt", "1N_probe_mixed.csv"):
        path = folder / "meta" / f"ijbc_{name}"
        path.write_text("\n".join(path.read_text().splitlines()[:-2]))
    assert found[0] == found[1] != found[2] != checksum()
