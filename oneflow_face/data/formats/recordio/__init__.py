"""MXNet's RecordIO, as InsightFace lays a dataset out in it."""
