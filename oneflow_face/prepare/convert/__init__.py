"""Pack datasets as OFRecord parts, and unpack them."""
