import json
import sys

import pytest

from tests.conftest import ROOT
from tests.launch.running import Background


@pytest.mark.slow
def test_ranks_killed_at_random_moments_change_no_weight(tmp_path):
    command = [sys.executable, ROOT / "tools" / "fault_drill.py", "--kills", 3]
    with Background(tmp_path / "drill", command) as drill:
        assert drill.process.wait() == 0, drill.stderr
    counts = json.loads(drill.stdout)
    assert counts["total_kills"] == sum(counts["kills"].values()) == 3
    assert counts["kills"]["save"] >= 1
    assert counts["identical_runs"] == counts["runs"]
