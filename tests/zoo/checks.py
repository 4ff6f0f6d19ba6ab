"""What is checked of every type, and the verdicts."""

import warnings
from contextlib import contextmanager
from typing import NamedTuple

import torch
import transformers

import weightlib as wl
from tests.lora.adapters import assert_close
from tests.support.tiny import assert_same
from tests.zoo.building import NoReference, TinyModel
from tests.zoo.catalog import STRICT
from tests.zoo.sharding import assert_cut

YES, REFUSED, WRONG, NO_REFERENCE = "yes", "refused", "WRONG", "n/a"


def assert_loads_whole(model):
    """Declaring a family takes nothing from a load that cuts nothing."""
    assert_same(wl.load(model.folder), model.stored)
    source = wl.open_checkpoint(model.folder)
    if source.config.text_model_type not in STRICT:
        extra = ("extra.weight", "model.layers.0.extra", "model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.0.weight")
        tensors = model.stored | {name: torch.ones(3) for name in extra}
        assert_same(wl.load(wl.open_checkpoint(tensors, config=model.config)), tensors)


def assert_cut_when_switched(model):
    """Too slow for the table. Run it on a new family, with `--check switches`."""
    for other in model.switched():
        try:
            assert_cut(other)
        except Exception as error:
            error.add_note(f"with {other.changes}")
            raise


def assert_fills_module(model):
    module = model.untrained()
    wl.load_into(module, model.folder)
    with _unless_transformers_misreads(model):
        assert_same(module.state_dict(), model.pretrained().state_dict())


def assert_merges_lora(model):
    adapter, merged = model.adapted
    with _unless_transformers_misreads(model):
        assert_close(wl.load(model.folder, lora=adapter), merged)


@contextmanager
def _unless_transformers_misreads(model):
    """It cannot load its own save of some types, and a partly random model is no reference."""
    try:
        yield
    except AssertionError:
        report = model.auto_class.from_pretrained(model.folder, output_loading_info=True)[1]
        if (missing := report["missing_keys"]) and report["unexpected_keys"]:
            raise NoReference(f"from_pretrained leaves {len(missing)} weights random, such as {min(missing)}") from None
        raise


CHECKS = {
    "whole": assert_loads_whole,
    "cut": assert_cut,
    "switches": assert_cut_when_switched,
    "load_into": assert_fills_module,
    "lora": assert_merges_lora,
}


class Verdict(NamedTuple):
    word: str
    reason: str = ""


def judge(name, checks):
    """A verdict for each of `checks`. Any failure but weightlib's own refusal counts as wrong."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, verdicts = TinyModel(name), {}
    for check in checks:
        try:
            with warnings.catch_warnings(action="ignore"):
                CHECKS[check](model)
            verdicts[check] = Verdict(YES)
        except wl.WeightlibError as error:
            verdicts[check] = Verdict(REFUSED, _reason(error))
        except NoReference as error:
            verdicts[check] = Verdict(NO_REFERENCE, _reason(error))
        except Exception as error:
            verdicts[check] = Verdict(WRONG, _reason(error))
    return verdicts


def _reason(error):
    return " ".join([*getattr(error, "__notes__", ()), f"{type(error).__name__}: {error}"])
