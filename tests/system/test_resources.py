import pytest

from oneflow_face.system import resources
from oneflow_face.system.resources import Allowance, cpu_quotas, rank_cpus, share_of


def allowance(first, stop, host="a", **quotas):
    return Allowance(host=host, mask=list(range(first, stop)), quotas=quotas)


@pytest.mark.parametrize(
    ("everyone", "share"),
    [
        pytest.param([allowance(0, 60)] * 6, 10, id="the node's mask"),
        pytest.param([allowance(8 * n, 8 * n + 8) for n in range(8)], 8, id="a task's mask"),
        pytest.param([allowance(0, 32), allowance(32, 64)] * 4, 8, id="a socket's mask"),
        pytest.param([allowance(0, 8, host) for host in "aabb"], 4, id="two nodes"),
        pytest.param([allowance(0, 96, pod=16.5)] * 4, 4, id="the node's quota"),
        pytest.param([allowance(0, 96, **{task: 6}) for task in "wxyz"], 6, id="a task's quota"),
        pytest.param([allowance(0, 96, job=8, **{task: 6}) for task in "yz"], 4, id="both"),
        pytest.param([allowance(0, 4, pod=64)], 4, id="a quota over the mask"),
        pytest.param([allowance(0, 2, pod=0.5)] * 3, 1, id="less than one"),
    ],
)
def test_a_mask_or_a_quota_is_divided_among_the_ranks_that_have_it(everyone, share):
    assert share_of(everyone[0], everyone) == share


def test_a_launcher_divides_its_own_quota(monkeypatch):
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(resources, "cpu_quotas", lambda: {"pod": 12.0})
    assert (rank_cpus(), rank_cpus(4)) == (12, 3)


def test_quotas_of_parent_cgroups_count_in_both_versions(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/box\n0::/pod/box\n",
        "sys/fs/cgroup/cpu/docker/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu/docker/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "200000 50000\n",
    }
    assert cpu_quotas(tmp_path) == {}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path).values()) == [2.5, 4]
