from tests.in_process import folder  # noqa: F401
