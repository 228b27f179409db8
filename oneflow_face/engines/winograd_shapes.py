"""Which convolutions take Winograd's path on a CPU, and the scratch memory that they need.

The choice rests on shapes alone, never on a timing, so a resumed run computes the same bits.
"""

_CHANNEL_MULTIPLE = 32
_TILE_SIDE = 4
_FEWEST_PIXELS = 128
_FILTER_ELEMENTS = 36
# By stride: the elements of a transformed tile, and the tiles that stay in the cache together.
_TILE_ELEMENTS = {1: 36, 2: 81}
_CHUNK_TILES = {1: 96, 2: 48}


def has_winograd_kernel(inputs: int, outputs: int, stride: int) -> bool:
    return stride in _CHUNK_TILES and inputs % _CHANNEL_MULTIPLE == outputs % _CHANNEL_MULTIPLE == 0


def winograd_is_faster(images: int, height: int, width: int, channels: int, stride: int) -> bool:
    """Whether it beats oneDNN for an input of this size, and `channels` on the wider side."""
    height, width = (height + stride - 1) // stride, (width + stride - 1) // stride
    # Every call transforms the filters, and enough pixels must repay that.
    if images * height * width < max(channels, _FEWEST_PIXELS) or min(height, width) < _TILE_SIDE:
        return False
    # At stride 2 the saving is smaller, and tiles that overhang the edge can use it up.
    covered = (height + -height % _TILE_SIDE) * (width + -width % _TILE_SIDE)
    return stride == 1 or 3 * covered <= 4 * height * width


def chunk_tiles(stride: int) -> int:
    return _CHUNK_TILES[stride]


def scratch_values(inputs: int, outputs: int, stride: int) -> int:
    """Count the values of the transformed filters, and of one chunk's inputs and outputs.

    The kernels may pad each matrix by a row and a panel of channels, to spread it over the cache.
    """
    filters = (inputs + 1) * (outputs + 1) + _CHANNEL_MULTIPLE
    tiles = (chunk_tiles(stride) + 1) * (inputs + outputs) + 2 * _CHANNEL_MULTIPLE
    return _FILTER_ELEMENTS * filters + _TILE_ELEMENTS[stride] * tiles
