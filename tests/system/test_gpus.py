import pytest

from oneflow_face.system import gpus
from tests.system.drivers import use_driver


def test_the_driver_is_asked_about_each_gpu(tmp_path, monkeypatch):
    use_driver(monkeypatch, tmp_path, [86, 120], version=12080)
    assert gpus.visible_gpus() == [gpus.Gpu(0, "Card 86", (8, 6)), gpus.Gpu(1, "Card 120", (12, 0))]
    assert gpus.gpu_generations() == [8, 12]
    assert [gpus.gpu_memory(index) for index in range(3)] == [64 << 30, 72 << 30, None]
    assert gpus.driver_cuda() == (12, 8)
    assert gpus.driver_failure() is None


@pytest.mark.parametrize(
    ("status", "failure"),
    [(100, None), (34, None), (803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"), (12345, "error 12345")],
    ids=["no device", "stub library", "not rebooted", "unknown"],
)
def test_a_driver_that_does_not_start_shows_no_gpu(tmp_path, monkeypatch, status, failure):
    use_driver(monkeypatch, tmp_path, [86], status=status)
    assert gpus.gpu_generations() == []
    assert gpus.gpu_memory(0) is None
    assert gpus.driver_failure() == failure
