"""The class-sharded margin softmax with Partial FC sampling."""
