"""OneFlow's OFRecord parts."""
