import json

from tests.data.samples import files_in, numbered, write_rec


def test_plan_counts_a_rec_folder_and_converts_nothing(tmp_path, program):
    faces = write_rec(tmp_path / "faces", numbered(12, people=4))
    before = files_in(faces)
    tiny = "network=y1", "net_blocks=[1,1,1,1]", "image_size=16", "batch_size=4", "graph=False"
    done = program("plan", "base", f"ofrecord_path={faces}", *tiny, "--json")
    assert json.loads(done.stdout)["num_classes"] == 4
    assert files_in(faces) == before
