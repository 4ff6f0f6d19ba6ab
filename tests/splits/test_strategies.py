import math
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightlib import SplitError
from weightlib.splits import Dim, Even, Experts, Fused, Heads, Mesh, Part, Reordered, Selection, Vocab
from weightlib.splits.fused import in_fused_order, in_stored_order
from weightlib.splits.placement import local_experts, stage_layers

small = st.integers(1, 8)


def meshes(size, **rules):
    return [Mesh(dict.fromkeys(("tp", "vocab_tp", "ep"), Part(rank, size)), **rules) for rank in range(size)]


def shares(dim, size, **rules):
    return [list(dim.select(mesh)) for mesh in meshes(size, **rules)]


def test_splitting_needs_no_torch():
    program = "import sys, weightlib.splits; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@given(small, small)
def test_a_plain_dimension_is_replicated(size, ranks):
    assert shares(Dim(size), ranks) == [list(range(size))] * ranks


@given(st.integers(1, 64), small)
def test_an_even_cut_covers_once_or_is_refused(size, ranks):
    if size % ranks:
        with pytest.raises(SplitError, match="Sizes that suit it: 1"):
            shares(Even(size), ranks)
    else:
        found = shares(Even(size), ranks)
        assert [n for share in found for n in share] == list(range(size))
        assert {len(share) for share in found} == {size // ranks}


@given(st.integers(1, 200), st.integers(2, 8), st.sampled_from([1, 8, 32]))
def test_padding_makes_equal_shares_of_whole_groups(size, ranks, group):
    dim = Even(size, paddable=True)
    found = shares(dim, ranks, pad=True, alignment={dim: group})
    padded = math.ceil(size / (ranks * group)) * ranks * group
    assert [n for share in found for n in share] == [*range(size), *[None] * (padded - size)]
    assert {len(share) for share in found} == {padded // ranks}


def test_a_misaligned_width_names_the_sizes_that_work_and_pad():
    dim = Even(96, paddable=True)
    with pytest.raises(SplitError, match=r"groups of 32. Sizes that suit it: 1, 3; or pass pad=True"):
        shares(dim, 2, alignment={dim: 32})


@given(small, small, st.integers(1, 16))
def test_kv_heads_stay_with_their_query_heads(kv_count, group, ranks):
    heads, kv_heads = Heads(kv_count * group, 4), Heads(kv_count, 4, replicate=True)
    if heads.count % ranks or (kv_count % ranks and ranks % kv_count):
        with pytest.raises(SplitError):
            shares(heads, ranks), shares(kv_heads, ranks)
        return
    for mesh in meshes(ranks):
        assert set(kv_heads.heads(mesh)) == {head // group for head in heads.heads(mesh)}
    assert [n for share in shares(heads, ranks) for n in share] == list(range(heads.size))
    copies = Counter(n for share in shares(kv_heads, ranks) for n in share)
    assert copies == dict.fromkeys(range(kv_heads.size), max(ranks // kv_count, 1))


def test_half_a_head_is_refused():
    with pytest.raises(SplitError, match=r"Sizes that suit it: 1, 3, 9$"):
        shares(Heads(9, 64), 2)


@given(st.integers(1, 300), small, st.sampled_from([1, 64]))
def test_a_vocabulary_is_padded_at_its_end(size, ranks, multiple):
    found = [n for share in shares(Vocab(size), ranks, vocab_multiple=multiple) for n in share]
    step = math.lcm(multiple, ranks)
    assert found == [*range(size), *[None] * (-size % step)]


def test_each_segment_of_a_fused_axis_is_cut_on_its_own():
    kv = Heads(2, 2, replicate=True)
    axis = Fused(q=Heads(4, 2), k=kv, v=kv)
    assert list(in_fused_order(axis, meshes(2)[0])) == [0, 1, 2, 3, 8, 9, 12, 13]
    assert list(in_stored_order(axis, meshes(2)[1])) == [4, 5, 6, 7, 10, 11, 14, 15]


@given(st.sampled_from([1, 2, 4]), st.sampled_from([2, 4]), small, st.sampled_from([1, 2]), st.data())
def test_interleaved_groups_are_told_apart(groups, per_group, width, ranks_per_group, data):
    kv = Heads(groups, width, replicate=True)
    heads = Heads(groups * per_group, width)
    axis = Fused(groups, q=heads, k=kv, v=kv)
    labels = []
    for group in range(groups):
        labels += [("q", group * per_group + n) for n in range(per_group) for _ in range(width)]
        labels += [(kind, group) for kind in "kv" for _ in range(width)]
    mesh = data.draw(st.sampled_from(meshes(groups * ranks_per_group) + meshes(1)))
    wanted = [("q", h) for h in heads.heads(mesh)] + [(kind, h) for kind in "kv" for h in kv.heads(mesh)]
    rows = list(in_fused_order(axis, mesh))
    assert [labels[row] for row in rows] == [label for label in wanted for _ in range(width)]
    assert list(in_stored_order(axis, mesh)) == sorted(set(rows))


def test_a_reordered_dimension_is_put_right_only_in_the_fused_order():
    axis = Reordered(Heads(2, 4), Selection.of([0, 2, 1, 3, 4, 6, 5, 7]))
    assert list(in_fused_order(axis, meshes(2)[1])) == [4, 6, 5, 7]
    assert list(in_stored_order(axis, meshes(2)[1])) == [4, 5, 6, 7]


def test_experts_are_placed_unevenly_or_as_given():
    assert shares(Experts(7), 4) == [[0, 1], [2, 3], [4, 5], [6]]
    assert shares(Experts(4), 2, expert_placement=[[0, 1, 3], [2, 3, 0]]) == [[0, 1, 3], [2, 3, 0]]


@pytest.mark.parametrize(
    ("placement", "message"),
    [([[0], [1]], r"\[2\] on no rank"), ([[0, 1], [2, 3]], r"names experts \[3\]"), ([[0, 1, 2]], "for each of")],
)
def test_a_bad_placement_is_refused(placement, message):
    with pytest.raises(SplitError, match=message):
        local_experts(3, Part(0, 2), placement)


@given(st.integers(8, 70), small)
def test_stages_cover_the_layers_evenly(layers, stages):
    found = [stage_layers(layers, Part(rank, stages)) for rank in range(stages)]
    assert [n for stage in found for n in stage] == list(range(layers))
    assert {len(stage) for stage in found} <= {layers // stages, layers // stages + 1}
    assert len(found[-1]) == layers // stages


def test_stage_boundaries_are_followed_or_refused():
    assert stage_layers(10, Part(1, 3), [2, 9]) == range(2, 9)
    for boundaries in ([2], [5, 5], [0, 3], [3, 10]):
        with pytest.raises(SplitError, match="pp_boundaries"):
            stage_layers(10, Part(0, 3), boundaries)
    with pytest.raises(SplitError, match="stage empty"):
        stage_layers(2, Part(0, 3))
