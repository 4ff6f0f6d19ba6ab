"""Adding a kind of source, and what opening costs."""

import subprocess
import sys

import pytest

import weightlib as wl
from tests.checkpoint.files import assert_same, refused
from weightlib.checkpoint import Folder
from weightlib.checkpoint.places.local import LocalFile


@pytest.fixture
def vault(model):

    class Vault(Folder):
        name = "the vault"

        @classmethod
        def claims(cls, source):
            return source.startswith("vault://")

        @classmethod
        def locate(cls, source, revision):
            return cls(), None

        def filenames(self):
            return [path.name for path in model.iterdir()]

        def file(self, filename):
            return LocalFile(model / filename)

    return Vault


def test_defining_a_folder_adds_a_source(vault, tensors):
    assert_same(wl.load("vault://tiny"), tensors)


def test_a_subclass_beats_its_parent_and_rivals_are_refused(vault):
    class Inner(vault):
        name = "the inner vault"
        claims = classmethod(lambda cls, source: True)

    assert wl.open_checkpoint("vault://tiny").name == "the inner vault"

    class Rival(vault):
        claims = classmethod(lambda cls, source: True)

    with refused("Inner", "Rival"):
        wl.open_checkpoint("vault://tiny")


def test_a_local_load_imports_no_network_library(model):
    script = "import sys, weightlib; weightlib.load(sys.argv[1]); print({'huggingface_hub', 'fsspec'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script, model], text=True).strip() == "set()"
