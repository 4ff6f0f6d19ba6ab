from hypothesis import given
from hypothesis import strategies as st

from tests.support.selections import selections
from weightlib.splits import Run, Selection


def test_iterates_blocks_and_padding():
    selection = Selection((Run(1, 2, repeat=3, stride=5),)) + Selection.padding(2) + Selection.of([4, 4])
    assert list(selection) == [1, 2, 6, 7, 11, 12, None, None, 4, 4]
    assert list(selection.real) == [1, 2, 6, 7, 11, 12, 4, 4]
    assert selection.hull == range(1, 13)


def test_neighbours_become_one_run():
    assert Selection.of([3, 4, 5]) + Selection.span(6, 9) == Selection.span(3, 9)


@given(st.data())
def test_take_is_list_indexing(data):
    outer = data.draw(selections(40))
    inner = data.draw(selections(len(outer)))
    values = list(outer)
    assert list(outer.take(inner)) == [None if n is None else values[n] for n in inner]
