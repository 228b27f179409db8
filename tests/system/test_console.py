import logging

from oneflow_face.system.console import recorded_messages


def test_only_the_messages_of_the_block_are_recorded():
    log = logging.getLogger("oneflow_face.anything")
    with recorded_messages() as messages:
        log.warning("%d inside", 1)
    log.warning("outside")
    assert messages == ["1 inside"]
