"""Caching an archive from a store."""

import shutil

from servekit.server.archives.downloads import find_archive
from tests.foreign import foreign


def test_a_folder_store_is_fetched_once_and_may_go_away(folder):
    remote = foreign(folder, "one", path="mount/echo.mar")
    folder.write("stores.yaml", "\ufeffshare:\r\n  url: mount\r\n  options:\r\n")
    first = find_archive(folder.project, "share:echo", print).stat().st_ino
    assert find_archive(folder.project, "share:echo", print).stat().st_ino == first
    shutil.rmtree(remote.parent)
    assert find_archive(folder.project, "share:echo", print, may_be_stale=True).is_file()


def test_a_web_archive_is_fetched_again_only_when_last_modified_changes(folder, web):
    one, two = (foreign(folder, answer).read_bytes() for answer in ("one", "two"))

    def fetched(served):
        web.files["/echo.mar"] = served
        return find_archive(folder.project, f"{web.url}/echo.mar", print).read_bytes()

    assert fetched(one) == one
    assert fetched(two) == one
    web.modified = "Tue, 02 Jan 2024 00:00:00 GMT"
    assert fetched(two) == two
