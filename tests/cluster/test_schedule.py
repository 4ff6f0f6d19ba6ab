"""The arithmetic of dividing bytes, against plain sets of addresses."""

import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from weightlib.checkpoint import Storage, StoredTensor
from weightlib.cluster.addresses import Addresses
from weightlib.cluster.read_schedule import Schedule
from weightlib.lazy.views import View


class Blank(Storage):
    name, size = "blank", 1 << 14

    def open(self):
        raise NotImplementedError


@given(
    axes=st.lists(st.tuples(st.integers(0, 40), st.integers(1, 5)), max_size=4),
    offset=st.integers(0, 9),
    cuts=st.lists(st.integers(0, 400), max_size=6),
)
def test_a_view_packed_in_pieces_has_the_values_that_torch_sees(axes, offset, cuts):
    strides, shape = zip(*sorted(axes, reverse=True), strict=True) if axes else ((), ())
    values = torch.arange(Blank.size // 2, dtype=torch.int16)
    file = Blank()
    view = View(StoredTensor("t", torch.int16, (len(values),), file), offset, shape, strides)
    pattern, packed_strides = Addresses([file]).pattern_of(view)

    packed, position = np.zeros(pattern.nbytes, np.uint8), 0
    edges = [0, *sorted(cuts), Blank.size]
    for start, stop in itertools.pairwise(edges):
        for part in pattern.clipped(start, stop):
            within = part._replace(start=part.start - start)
            within.gather(values.view(torch.uint8)[start:stop], torch.from_numpy(packed[position:]))
            position += part.nbytes

    assert position == pattern.nbytes
    found = torch.from_numpy(packed).view(torch.int16).as_strided(shape, packed_strides)
    assert torch.equal(found, values.as_strided(shape, strides, offset))


def spans_of(*ranks):
    return [np.array(rows, dtype=np.int64).reshape(-1, 3) for rows in ranks]


span = st.builds(lambda start, size, due: (start, start + size, due), *(st.integers(1, n) for n in (300, 40, 9)))


@given(ranks=st.lists(st.lists(span, max_size=6), min_size=1, max_size=5), quota=st.integers(1, 50))
def test_overlapping_spans_are_read_once_within_the_quota(ranks, quota):
    schedule = Schedule(spans_of(*ranks), quota)
    spans = [set(range(start, stop)) for rows in ranks for start, stop, _ in rows]
    shared = [a for a in spans if any(a & b for b in spans if b is not a)]

    read = [address for found in schedule.ranges for address in range(found.start, found.stop)]
    assert read == sorted(set().union(*shared))
    for key in {(found.reader, found.round) for found in schedule.ranges}:
        assert sum(r.stop - r.start for r in schedule.ranges if (r.reader, r.round) == key) <= quota


def test_replicas_share_the_reading_evenly_in_long_ranges():
    schedule = Schedule(spans_of(*[[(0, 8000, 0)]] * 4), 1000)
    assert [tuple(found) for found in schedule.ranges] == [(n * 1000, n * 1000 + 1000, n % 4, n // 4) for n in range(8)]


def test_pipeline_stages_read_their_own_bytes_at_the_same_time():
    first, second = [(0, 8000, 0)], [(8000, 16000, 0)]
    schedule = Schedule(spans_of(first, first, second, second), 1000)
    assert schedule.rounds == 4
    assert all(found.reader // 2 == found.start // 8000 for found in schedule.ranges)


def test_scales_stored_far_away_travel_with_their_weights():
    weights = [(n * 1000, n * 1000 + 1000, n) for n in range(50)]
    scales = [(90_000 + n * 10, 90_010 + n * 10, n) for n in range(50)]
    schedule = Schedule(spans_of(weights + scales, weights + scales), 500)
    for pair in zip(weights, scales, strict=True):
        rounds = [found.round for start, stop, _ in pair for found in schedule.overlapping(start, stop)]
        assert max(rounds) - min(rounds) <= 1
