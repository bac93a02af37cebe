from tdyn.run_folder.store import Piece, Store


def test_asking_for_a_piece_does_not_make_it_current(tmp_path):
    store = Store(tmp_path)
    first, second = (Piece(f"forecast/{seed}", {"seed": seed}, version=None) for seed in "ab")
    with store.locked():
        for piece in first, second:
            with store.writing(piece):
                pass
        assert store.holds(first)
        assert not store.holds(Piece(first.name, first.inputs, version="0.0"))
        assert [path.name for path in store.current("forecast")] == ["b"]
        store.mark_current(first, Piece("forecast/unfinished", {"seed": "c"}, version=None))
        assert [path.name for path in store.current("forecast")] == ["a"]
