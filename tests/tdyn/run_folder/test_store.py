import json

import pytest

from tdyn.run_folder.earlier import earlier_folders
from tdyn.run_folder.store import Piece, Store


def write(store, piece, text, **how):
    with store.writing(piece, **how) as folder:
        (folder / "result.txt").write_text(text)


@pytest.fixture
def store(tmp_path):
    """It has a finished lineage that says "first"."""
    with (store := Store(tmp_path)).locked():
        write(store, Piece("lineage", {"seed": "a"}), "first")
        assert not store.published("lineage")
        store.publish("lineage", ["lineage"], config={})
    return store


def test_a_piece_is_held_whichever_version_made_it(store):
    path = store.folder / "lineage" / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tdyn": "0.0"}))
    assert store.holds(Piece("lineage", {"seed": "a"}))
    assert not store.holds(Piece("lineage", {"seed": "b"}))


def test_a_piece_that_is_replaced_is_first_kept(store):
    with store.locked():
        write(store, Piece("lineage", {"seed": "b"}), "second")
    (kept,) = earlier_folders(store.folder)
    assert [(home / "lineage" / "result.txt").read_text() for home in (kept, store.folder)] == ["first", "second"]
    assert Store(kept).published("lineage")
    assert not store.published("lineage")


def test_a_piece_that_is_extended_keeps_its_identity_and_supersedes_nothing(store):
    identity = store.identity("lineage")
    with store.locked():
        write(store, Piece("lineage", {"seed": "a", "more": "b"}), "first and second", extends=True)
    assert (store.identity("lineage"), earlier_folders(store.folder)) == (identity, [])
    assert store.published("lineage")


def test_a_replacement_that_fails_leaves_the_piece_as_it_was(store):
    with store.locked(), pytest.raises(KeyboardInterrupt), store.writing(Piece("lineage", {"seed": "b"})):
        raise KeyboardInterrupt
    assert store.published("lineage")["lineage"]["inputs"] == {"seed": "a"}
    assert not earlier_folders(store.folder)


def test_a_report_that_the_user_edited_is_set_aside(store):
    with store.locked():
        store.write_own("report.html", "ours")
        store.write_own("report.html", "ours again")
        assert not (store.folder / "kept").exists()
        (store.folder / "report.html").write_text("ours, with my notes")
        store.write_own("report.html", "ours once more")
    assert [path.read_text() for path in store.folder.glob("kept/*/report.html")] == ["ours, with my notes"]
