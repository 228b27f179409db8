"""`flaky://` URLs: local files behind a store that fails when a test says so."""

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from oneflow_face.system import bucket


class Flaky(LocalFileSystem):
    protocol, cachable = "flaky", False

    @staticmethod
    def before(_action, _path):
        """A test replaces this, to watch or to raise."""

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("flaky://").lstrip("/")

    def ls(self, path, **options):
        Flaky.before("list", path)
        return super().ls(path, **options)

    def cat_file(self, path, **options):
        Flaky.before("read", path)
        return super().cat_file(path, **options)

    def get_file(self, path, local, **options):
        Flaky.before("download", path)
        return super().get_file(path, local, **options)

    def pipe_file(self, path, data, **options):
        Flaky.before("write", path)
        with self.open(f"{path}~", "wb") as file:  # An object appears whole.
            file.write(data)
        self.mv(f"{path}~", path)


@pytest.fixture
def flaky(monkeypatch):
    """Returns a function that sets what happens before each access."""
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(bucket, "_failing_since", {})
    monkeypatch.setattr(bucket, "_LONGEST_PAUSE_SECONDS", 0.001)
    return lambda action: monkeypatch.setattr(Flaky, "before", staticmethod(action))


def url_of(path):
    return f"flaky:/{path}"


def failing(errors, only=""):
    """Raise each of the errors in turn, at accesses whose action and path end in `only`."""
    errors = iter(errors)

    def before(action, path):
        if (action == only or path.endswith(only)) and (error := next(errors, None)):
            raise error

    return before
