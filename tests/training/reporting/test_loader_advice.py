import pytest

REMEDIES = {"stage_dir", "decode_threads", "shuffle_run"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, REMEDIES),
        ({"shuffle_run": 256}, {"stage_dir", "decode_threads"}),
        ({"stage_dir": "ram"}, {"decode_threads"}),
        ({"use_synthetic_data": True}, set()),
    ],
)
def test_a_lasting_wait_is_named_once_with_what_is_left_to_try(start, at, warned, settings, named):
    reporter = start(**settings)
    for step in range(10, 101, 10):
        reporter.progress(at(step, data_wait=0.5))
    (advice,) = warned()
    assert "50%" in advice
    assert {remedy for remedy in REMEDIES if remedy in advice} == named


def test_a_cold_start_and_passing_waits_are_not_named(start, at, warned):
    reporter = start(start_step=1000, last_step=2000)
    for step in range(1, 200):
        reporter.progress(at(1000 + step, data_wait=0.0 if step % 20 == 0 else 0.9))
    assert not warned()
