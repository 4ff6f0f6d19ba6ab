"""Two simulated CUDA devices for a CPU build of torch. They model order and memory, and say nothing of speed.

torch looks for CUDA once, when it is imported, so the simulator needs a process of its own:
`python -m tests.simcuda ARGUMENTS` is `python ARGUMENTS` with it, and so are the processes that this starts.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
#: Names the built library in a simulated process.
VARIABLE = "WEIGHTLIB_SIMCUDA"


def is_active():
    return VARIABLE in os.environ


def why_unavailable():
    if sys.platform != "linux":
        return "the simulated CUDA device needs Linux"
    if any((torch_folder() / "lib").glob("libc10_[ch][ui]*.so")):
        return "the simulated CUDA device needs a CPU build of torch, such as the one at download.pytorch.org/whl/cpu"
    if not shutil.which(_compiler()):
        return f"the simulated CUDA device needs a C++ compiler, and {_compiler()} was not found"
    return None


def require():
    """Skip a test where the simulator cannot be built, unless CI has said that it must be."""
    import pytest

    if reason := why_unavailable():
        (pytest.fail if os.environ.get("WEIGHTLIB_REQUIRE_SIMCUDA") else pytest.skip)(reason)


def environment():
    """The variables under which Python starts with the simulator, which is built if need be."""
    paths = [str(HERE / "site"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {VARIABLE: str(_built()), "PYTHONPATH": os.pathsep.join(paths)}


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _compiler():
    return os.environ.get("CXX", "c++")


def _built():
    source, torch = HERE / "operators.cpp", torch_folder()
    inputs = source.read_bytes() + (HERE / "state.h").read_bytes()
    digest = hashlib.sha256(inputs + f"{torch.resolve()} {importlib.metadata.version('torch')}".encode())
    library = ROOT / "build" / f"simcuda-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")  # Test processes may build at once.
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-isystem{torch}/include"]
        flags.append(f"-isystem{sys.base_prefix}/include")  # Where conda puts torch's headers.
        linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch.resolve()}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([_compiler(), *flags, source, *linked, "-o", draft], check=True)
        draft.replace(library)
    return library
