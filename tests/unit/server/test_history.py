"""The deploy history."""

import shutil

import pytest

from servekit.common.errors import UserError
from servekit.server.archives.history import History
from servekit.server.archives.selection import Selection
from tests.foreign import foreign
from tests.support import ROOT


@pytest.mark.parametrize("allows_deploy", [False, True])
def test_a_saved_example_is_forgotten_with_its_deploy(folder, allows_deploy):
    history, path = History(folder.project), foreign(folder, "one")
    history.make_current("echo", history.keep(path)[1], is_new=False)
    (example := history.example_file("echo")).write_text("try me")
    for forget in (False, True):
        Selection(folder.project, [str(path)], forget, print).commit(allows_deploy)
        assert example.exists() != forget


def test_a_history_of_format_1_opens_and_a_newer_one_is_refused(folder):
    saved = folder.write(".servekit/deployed/history.json", "")
    shutil.copy(ROOT / "tests/saved/history-format-1.json", saved)
    versions = History(folder.project).models["echo"].versions
    assert [each.version for each in versions] == ["1.0", "bbbbbbbbbbbb"]
    saved.write_text('{"format": 4}')
    with pytest.raises(UserError, match="Upgrade servekit"):
        History(folder.project)
