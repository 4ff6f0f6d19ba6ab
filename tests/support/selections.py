from hypothesis import strategies as st

from weightlib.splits import Run, Selection


@st.composite
def selections(draw, size):
    """Strided, repeated and padded selections on an axis of `size`. Never empty."""
    parts = []
    for _ in range(draw(st.integers(1, 3))):
        if draw(st.integers(0, 4)) == 0:
            parts.append(Selection.padding(draw(st.integers(1, 3))))
            continue
        start = draw(st.integers(0, size - 1))
        length = draw(st.integers(1, size - start))
        stride = length + draw(st.integers(0, 4))
        repeat = draw(st.integers(1, (size - start - length) // stride + 1))
        parts.append(Selection.from_runs([Run(start, length, repeat, stride)]))
    return Selection.join(parts)
