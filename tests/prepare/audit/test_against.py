from oneflow_face.data.datasets.options import DEFAULT_OPTIONS
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.prepare.audit.against import open_against


def people(images):
    return {images.name(row): images.names[images.labels[row]] for row in range(len(images))}


def test_a_template_of_ijb_is_a_person_and_keeps_its_landmarks(save, tmp_path):
    templates = {"a.png": 90, "b.png": 7, "c.png": 90}
    files = [save(tmp_path / "loose_crop" / name, 0, shot) for shot, name in enumerate(templates)]
    points = " ".join(map(str, TEMPLATE.ravel()))
    (meta := tmp_path / "meta").mkdir()
    (meta / "ijbc_name_5pts_score.txt").write_text("".join(f"{n} {points} 1\n" for n in templates))
    media = "".join(f"{name} {template} 0\n" for name, template in templates.items())
    (meta / "ijbc_face_tid_mid.txt").write_text(media)
    images = open_against(tmp_path, DEFAULT_OPTIONS)
    assert people(images) == {"a.png": "a.png", "b.png": "b.png", "c.png": "a.png"}
    assert images.image(2) == files[2].read_bytes()
    assert abs(images.landmarks_of(2) - TEMPLATE).max() < 1e-3


def test_matching_pairs_link_nameless_images_into_people(save, tmp_path):
    a, b, c, d = (save(tmp_path / f"{shot}.png", 0, shot).read_bytes() for shot in range(4))
    write_bin(tmp_path / "set.bin", [a, b, c, d, d, b], [True, False, True])
    images = open_against(tmp_path / "set.bin", DEFAULT_OPTIONS)
    assert [images.image(row) for row in range(len(images))] == [a, b, c, d]
    assert list(people(images).values()) == ["image 0", "image 0", "image 2", "image 0"]
