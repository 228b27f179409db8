"""What a conversion did to each image, so that it can count those that it writes."""

from enum import IntFlag


class Mark(IntFlag):
    NONE = 0
    RE_ENCODED = 1
    SCALED = 2
    NO_FACE = 4
    SEVERAL_FACES = 8
