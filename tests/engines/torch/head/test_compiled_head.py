import pytest
import torch

from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.optimisers import AdamW
from tests.engines.torch.head.heads import distance, errors, make_head, problem, rows_of, take_step

pytestmark = pytest.mark.slow
COMPILED = Hardware(torch.device("cpu"), graph=True)


@pytest.mark.parametrize("name", ["sub-centres", "filtered"])
def test_compiled_tiles_match_the_float64_reference(name):
    assert max(errors(name, 0.3, hardware=COMPILED)) < 2e-5


def test_compiled_tiles_round_as_eager_ones_do_and_compile_once():
    embeddings, centres, labels = problem(Margin())
    options = {"optimiser": AdamW(eps=1e-3), "storage": torch.bfloat16}
    eager = make_head(centres, Margin(), **options)
    compiled = make_head(centres, Margin(), hardware=COMPILED, **options)
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for head in (eager, compiled):
                take_step(head, embeddings, labels, lr=0.001 * (step + 1), seed=step)
    for name, rows in rows_of(eager).items():
        assert distance(rows_of(compiled)[name], rows.double()) < 1e-4
