"""The commands of the tutorial and the README, run at a small size with both nodes on loopback."""

import json
import shutil
from functools import partial

import pytest

from oneflow_face.system.background import in_thread
from tests.distributed.threads import PATIENCE, free_port
from tests.manual import blocks, commands

pytestmark = pytest.mark.slow


def run(program, folder, *words):
    return json.loads(program(*words, "--json", cwd=folder).stdout)


def run_nodes(program, folder, nodes):
    """Start a command for each node, and return node 0's result."""
    loopback = ["node_ips=127.0.0.1,127.0.0.2", f"master_port={free_port()}"]
    started = [in_thread(partial(run, program, folder, *words, *loopback)) for words in nodes]
    first, second = (each.result(PATIENCE) for each in started)
    assert first == second
    return first


def without(words, *keys):
    return [word for word in words if word.partition("=")[0] not in keys]


@pytest.fixture(scope="module")
def tutorial(program, tmp_path_factory):
    """A folder in which the tutorial's data is converted, and the commands that are left."""
    folder = tmp_path_factory.mktemp("tutorial")
    demo, to_rec, convert, *rest = commands("docs/tutorial.md")
    run(program, folder, *demo, "total_steps=1", "device_num_per_node=1")
    run(program, folder, *to_rec)
    assert run(program, folder, *convert)["images"] == 3600
    return folder, rest


@pytest.mark.xdist_group("tutorial")
def test_the_tutorial_leads_from_one_rank_to_two_nodes_and_many_classes(program, tutorial):
    folder, (one, two, node_0, node_1, evaluate, export, plan, bench) = tutorial
    (config,) = blocks("docs/tutorial.md", "python")
    (folder / "job.py").write_text(config + 'config.total_steps = 4\nconfig.device = "cpu"\n')

    assert run(program, folder, *one)["step"] == 4
    assert run(program, folder, *without(two, "max_steps"), "max_steps=2")["step"] == 2
    trained = run_nodes(program, folder, [without(each, "node_ips") for each in (node_0, node_1)])
    assert (trained["outcome"], trained["step"]) == ("finished", 4)
    assert "step-2" in (folder / "runs/two/train.log").read_text()

    accuracy = run(program, folder, *evaluate)["unseen"]["accuracy"]
    assert accuracy == pytest.approx(trained["scores"]["unseen"]["accuracy"], abs=0.01)
    run(program, folder, *export)
    assert (folder / "model.onnx").is_file()

    assert run(program, folder, *plan)["fits"]
    small = [*without(bench, "num_classes"), "num_classes=10000", "--steps=2"]
    assert run(program, folder, *small)["images_per_s"] > 0


@pytest.mark.xdist_group("tutorial")
def test_the_readme_converts_trains_on_two_nodes_and_benchmarks(program, tutorial, tmp_path):
    convert, train, evaluate, export, bench = commands("README.md")
    source = shutil.copytree(tutorial[0] / "faces", tmp_path / "faces_emore")
    for name in ("lfw", "cfp_fp", "agedb_30"):
        shutil.copy(source / "unseen.bin", source / f"{name}.bin")
    small = ["network=y1", "net_blocks=1,1,1,1", "image_size=32", "batch_size=8", "graph=False"]
    small += ["device=cpu", "device_num_per_node=1", "num_classes=300"]

    run(program, tmp_path, *convert)
    train = [*without(train, "node_ips", "device_num_per_node"), *small]
    train += ["num_image=3600", "total_steps=2"]
    nodes = [[*train, f"--node-rank={node}"] for node in (0, 1)]
    assert run_nodes(program, tmp_path, nodes)["outcome"] == "finished"
    assert 0.3 < run(program, tmp_path, *evaluate)["lfw"]["accuracy"] <= 1
    run(program, tmp_path, *export)
    assert (tmp_path / "r50.onnx").is_file()

    bench = [*without(bench, "num_classes", "device_num_per_node"), *small, "--steps=2"]
    assert run(program, tmp_path, *bench)["speedup"] > 0
