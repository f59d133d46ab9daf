"""Which GPUs CUDA_VISIBLE_DEVICES leaves, by CUDA's documented rules."""

import pytest

from servekit.common.hardware import visible_gpus
from tests.support import two_gpus


@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        (None, "01"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("0, 1", "01"),
        ("1,0", "10"),
        ("1,-1,0", "1"),
        ("7", ""),
        ("GPU-bb", "1"),
        ("GPU-", ""),
    ],
)
def test_visible_gpus(folder, monkeypatch, written, numbers):
    monkeypatch.setenv("PATH", two_gpus(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if written is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", written)
    assert "".join(each.number for each in visible_gpus()) == numbers
