"""What every dataset format accepts as a label, and as the size of a record."""

from oneflow_face.data.images.file import MAX_IMAGE_BYTES
from oneflow_face.errors import UserError

MAX_LABEL = 2**31 - 2
MAX_RECORD_BYTES = MAX_IMAGE_BYTES


def checked_label(value: float, where: str) -> int:
    """Return `value` as a class number, or refuse it."""
    if not (0 <= value <= MAX_LABEL and value == int(value)):
        raise UserError(
            f"{where}: the label is {value:.12g}, but labels are whole numbers from 0 to "
            f"{MAX_LABEL:,}. Correct it, or leave the image out."
        )
    return int(value)
