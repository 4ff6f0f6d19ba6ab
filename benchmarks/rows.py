"""The rows of the benchmark."""

from typing import NamedTuple

_PEERS = ("map", "map-huge", "pread", "fastsafetensors", "runai", "instanttensor")
_WHOLE = ("weightlib", *_PEERS, "transformers", "floor", "pinned")
# transformers shards only inside a process group.
_SHARDED = ("weightlib", *_PEERS, "read-all", "floor", "pinned")
_RESIDENT = ("reload", "map-resident")
_TRACED = ("traced", *_PEERS)
_TP4 = {"tp_size": 4, "tp_rank": 3, "layout": "fused"}
_TP8 = {"tp_size": 8, "tp_rank": 3, "layout": "fused"}
_EP8 = {"ep_size": 8, "ep_rank": 3, "layout": "fused"}


class Row(NamedTuple):
    title: str
    checkpoint: str
    options: dict
    #: The first is weightlib.
    contenders: tuple[str, ...]
    cold: bool = False
    #: False for planning, which reads headers only.
    loads: bool = True
    #: The most repeats that the row is worth.
    repeats: int = 1000


ROWS = {
    "whole-warm": Row("Whole model, warm", "llama", {}, _WHOLE),
    "whole-cold": Row("Whole model, cold", "llama", {}, _WHOLE, cold=True),
    "tp8-warm": Row("One rank of TP 8, warm", "llama", _TP8, _SHARDED),
    "tp8-cold": Row("One rank of TP 8, cold", "llama", _TP8, _SHARDED, cold=True),
    "ep8-cold": Row("One rank of EP 8, cold", "moe", _EP8, _SHARDED, cold=True),
    "moe-tp4-warm": Row("MoE, one rank of TP 4, warm", "moe", _TP4, _SHARDED),
    "resident": Row("Into resident memory, TP 1", "llama", {}, _RESIDENT),
    "resident-tp2": Row("Into resident memory, TP 2", "llama", _TP8 | {"tp_size": 2, "tp_rank": 1}, _RESIDENT),
    "resident-tp8": Row("Into resident memory, TP 8", "llama", _TP8, _RESIDENT),
    "traced-warm": Row("Through an engine's loader, a MoE at TP 4, warm", "moe", _TP4, _TRACED),
    "traced-cold": Row("Through an engine's loader, a MoE at TP 4, cold", "moe", _TP4, _TRACED, cold=True),
    "slow": Row("Slow storage, whole MoE", "moe", {}, ("throttled", "link"), repeats=2),
    "slow-ep8": Row("Slow storage, one rank of EP 8", "moe", _EP8, ("throttled", "link"), repeats=3),
    "plan": Row("Planning DeepSeek-V3 at TP 8", "deepseek", _TP8, ("plan", "json"), loads=False, repeats=3),
    "plan-half": Row("The same with half the tensors", "deepseek-half", _TP8, ("plan", "json"), loads=False, repeats=3),
    "tracing": Row("Tracing DeepSeek-V3 at TP 8", "deepseek", _TP8, ("tracing", "loader"), loads=False, repeats=3),
    "large": Row("Four times the model, cold", "llama-large", {}, ("weightlib",), cold=True, repeats=1),
}
