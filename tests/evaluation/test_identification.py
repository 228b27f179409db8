import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel, SetOptions
from oneflow_face.evaluation.protocols.identification import SEARCH
from oneflow_face.evaluation.protocols.tinyface import TINYFACE
from oneflow_face.inference.tile_device import HOST
from oneflow_face.prepare.convert.convert import convert

SIZE = 8
FPIRS = (0.01, 0.1, 0.25)


def projection(seed):
    random = np.random.default_rng(0).normal(size=(SIZE * SIZE * 3, 12))
    matrix = random + 0.4 * seed * np.random.default_rng(seed).normal(size=random.shape)
    return lambda images: ((images.reshape(len(images), -1) / 127.5 - 1) @ matrix).astype("f4")


def draw(path, person, take):
    face = np.random.default_rng(person).integers(0, 150, (SIZE, SIZE, 3))
    noise = np.random.default_rng([person, take + 1]).integers(0, 105, face.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((face + noise).astype(np.uint8)).save(path)


@pytest.fixture
def root(tmp_path):
    """People 0 to 29 have probes, and 10 to 49 are enrolled, so their labels differ."""
    for person in range(50):
        for take in range(3 if person < 30 else 0):
            draw(tmp_path / f"probes/p{person}/{take}.png", person, take)
        for take in range(3, 4 + person % 2 if person >= 10 else 0):
            draw(tmp_path / f"gallery/p{person}/{take}.png", person, take)
    return tmp_path


def features(files, seed=0):
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    sums = projection(seed)(pixels).astype(float) + projection(seed)(pixels[:, :, ::-1])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def mates_of(probes, gallery):
    return np.array([[one.parent.name == other.parent.name for other in gallery] for one in probes])


def score(opened, context=None, embed=None, old=None, device=HOST):
    context = context or RankContext()
    gallery = old and EvalModel(projection(old), context, SIZE, 7)
    return opened.score(
        EvalModel(embed or projection(0), context, SIZE, 7, gallery=gallery, device=device)
    )


def open_set(root, probes="probes", gallery="gallery"):
    return SEARCH.open("set", root / probes, SetOptions(fpirs=FPIRS, gallery=root / gallery))


@pytest.mark.parametrize(("ranks", "old"), [(1, 0), (3, 0), (3, 1)])
def test_the_figures_match_a_full_sort(root, on_ranks, search_reference, device_with, ranks, old):
    device = device_with(16)
    found = on_ranks(
        ranks, lambda context: score(open_set(root), context, old=old or None, device=device)
    )[0]
    probes, gallery = (sorted((root / name).glob("*/*")) for name in ("probes", "gallery"))
    cosines = features(probes) @ features(gallery, old).T
    expected = search_reference([(cosines, mates_of(probes, gallery))], FPIRS[1:])
    assert 0.2 < expected["rank1"] < expected["rank5"] < 1
    details = found.details()
    assert {name: details[name] for name in expected} == pytest.approx(expected)
    assert (details["enrolled"], details["not_enrolled"], details["gallery"]) == (60, 30, 60)
    assert "fnir_at_fpir_0.01" not in details
    assert "at least 100" in details["notes"]["fnir_at_fpir_0.01"]
    for name, estimate in ((each.key, each.estimate) for each in found.figures() if each.estimate):
        low, high = estimate.interval()
        assert low < details[name] < high


def test_no_probe_is_matched_with_its_own_file(root, search_reference, warnings_logged):
    shutil.copytree(root / "probes", root / "copy")
    details = score(open_set(root, gallery="copy")).details()
    files = sorted((root / "probes").glob("*/*"))
    cosines = features(files) @ features(files).T - 9 * np.eye(len(files))
    expected = search_reference([(cosines, mates_of(files, files))], ())
    assert details["rank1"] == pytest.approx(expected["rank1"])
    assert details["rank1"] < 1
    assert "own file 90 times" in warnings_logged()


def test_a_collapsed_model_finds_nobody(root):
    details = score(open_set(root), embed=lambda images: np.eye(4)[[0] * len(images)]).details()
    assert (details["rank1"], details["rank5"], details["fnir_at_fpir_0.1"]) == (0, 0, 1)


def test_a_person_whose_only_entry_is_unreadable_is_not_enrolled(root, on_ranks):
    (root / "gallery/p10/3.png").write_bytes(b"broken")
    (root / "probes/p11/0.png").write_bytes(b"broken")
    details = on_ranks(3, lambda context: score(open_set(root), context))[0].details()
    assert (details["enrolled"], details["not_enrolled"], details["gallery"]) == (56, 33, 59)
    assert ["p11" in details["left_out"][0], "p10" in details["left_out"][1]] == [True, True]


def test_more_ranks_than_probes(root, on_ranks):
    (root / "few.txt").write_text("probes/p12/0.png p12\nprobes/p13/0.png p13\n")
    spread = on_ranks(3, lambda context: score(open_set(root, "few.txt"), context))[0]
    assert (
        spread.searches.cmc().tolist() == score(open_set(root, "few.txt")).searches.cmc().tolist()
    )


def test_a_list_of_numbers_meets_folders_that_are_padded(root):
    expected = score(open_set(root)).summary()
    lines = [f"{f.relative_to(root)} {f.parent.name[1:]}" for f in (root / "probes").glob("*/*")]
    (root / "list.txt").write_text("\n".join(lines))
    for folder in list((root / "gallery").iterdir()):
        folder.rename(folder.with_name(folder.name[1:].zfill(4)))
    assert score(open_set(root, "list.txt")).summary() == pytest.approx(expected)
    with pytest.raises(UserError, match=r"nobody in.*'p0' and '0010'"):
        open_set(root)


@pytest.mark.parametrize("spelling", ["P12", "p_12", "p 012"])
def test_the_user_decides_whether_names_that_nearly_agree_are_one_person(root, spelling):
    (root / "gallery/p12").rename(root / "gallery" / spelling)
    with pytest.raises(UserError, match=rf"'p12' in .*'{spelling}' in .*--shared-names"):
        open_set(root)
    for answer, enrolled in (("merge", 60), ("apart", 57)):
        options = SetOptions(gallery=root / "gallery", reading=SourceOptions(shared_names=answer))
        opened = SEARCH.open("set", root / "probes", options)
        assert score(opened).details()["enrolled"] == enrolled


def test_a_gallery_of_only_the_probes_themselves_is_refused(root):
    (root / "two.txt").write_text("probes/p1/0.png a\nprobes/p2/0.png b\n")
    with pytest.raises(UserError, match="Enrol other pictures"):
        score(open_set(root, "two.txt", "two.txt"))


@pytest.fixture
def tinyface(tmp_path):
    """As it is published: columns of cells and ids, which the file names need not repeat."""
    folder = tmp_path / "tinyface/Testing_Set"
    for role, key, file, takes in [
        ("Probe", "probe", "probe", (0, 1)),
        ("Gallery_Match", "gallery", "gallery_match", (2, 3)),
    ]:
        people = [(person, take) for take in takes for person in range(12)]
        for person, take in people:
            draw(folder / role / f"{person:02}_{take}.png", person, take)
        names = np.array([[f"{person:02}_{take}.png"] for person, take in people], object)
        ids = np.array([[100 - person] for person, _ in people], np.uint16)
        savemat(folder / f"{file}_img_ID_pairs.mat", {f"{key}_set": names, f"{key}_ids": ids})
    for person in range(20, 90):
        draw(folder / f"Gallery_Distractor/{person}.png", person, 0)
    return folder


def test_tinyface_searches_its_distractors_too(tinyface, search_reference):
    assert [
        TINYFACE.recognises(path, SourceOptions()) for path in (tinyface.parent, tinyface / "Probe")
    ] == [True, False]
    details = score(TINYFACE.open("tinyface", tinyface.parent, SetOptions())).details()
    probes, gallery = sorted(tinyface.glob("Probe/*")), sorted(tinyface.glob("Gallery_*/*"))
    mates = np.array([[one.name[:3] == other.name[:3] for other in gallery] for one in probes])
    expected = search_reference([(features(probes) @ features(gallery).T, mates)], ())
    assert {name: details[name] for name in expected} == pytest.approx(expected)
    assert (details["gallery"], details["notes"]) == (94, {})


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda at: shutil.rmtree(at / "Gallery_Distractor"), "Gallery_Distractor is missing"),
        (lambda at: (at / "Probe/03_1.png").unlink(), "03_1.png is named in probe_img"),
        (lambda at: (at / "probe_img_ID_pairs.mat").write_text("x"), "should be a MATLAB 5 file"),
    ],
)
def test_a_damaged_tinyface_is_refused_at_the_start(tinyface, damage, reason):
    damage(tinyface)
    with pytest.raises(UserError, match=reason):
        TINYFACE.open("tinyface", tinyface, SetOptions())


def test_namesakes_stay_apart_in_their_own_gallery_and_are_refused_against_another(root):
    def convert_both(destination, **reading):
        sources = [root / "probes", root / "gallery"]
        convert(sources, root / destination, image_size=SIZE, reading=SourceOptions(**reading))

    convert_both("both", shared_names="apart")
    found = score(open_set(root, "both", "both"))
    searches, labels = found.searches, found.images.labels
    # Each probe's own file is in the gallery, and must never count as another person's.
    assert searches.impostor_cosines.max() < 0.9999
    assert (searches.enrolled == (np.bincount(labels)[labels[searches.probes]] > 2)).all()
    for probes, gallery in (("both", "gallery"), ("probes", "both")):
        with pytest.raises(UserError, match=r"several people of \S+both are called 'p10'"):
            open_set(root, probes, gallery)
    convert_both("merged", shared_names="merge")
    assert score(open_set(root, "probes", "merged")).details()["not_enrolled"] == 0
