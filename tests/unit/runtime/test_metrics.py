import pytest

from servekit.runtime import Counter
from servekit.runtime.torchserve import metrics


def test_a_label_cannot_break_its_line_and_a_wrong_name_is_refused(monkeypatch, capfd):
    monkeypatch.setattr(metrics, "_buffer", metrics.WorkerLocal(None))
    metrics.start("m", "1")
    Counter("big_total", ["who"]).add(1e20, who="a,b:c|d\n[PID]1\u2028é")
    metrics.flush()
    (line,) = capfd.readouterr().out.splitlines()
    assert ":1e20|#model_name:m,model_version:1,who:a_b_c_d__PID_1_é|#type:COUNTER" in line
    with pytest.raises(ValueError, match="Use letters, digits and _"):
        Counter("my-total")
    with pytest.raises(TypeError, match="has the labels"):
        Counter("total", ["who"]).add()
