from tests.data.conftest import messages  # noqa: F401
