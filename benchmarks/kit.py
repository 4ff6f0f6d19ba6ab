"""Wheels for a GPU machine that has torch and pip, and no network. Needs only the standard library.

`gather` downloads them where there is a network. `install` unpacks those that a machine lacks into a folder for
PYTHONPATH, and leaves the machine's own environment alone.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
KIT, SITE = ROOT / "gpu-kit", ROOT / "build" / "gpu-site"
LIMIT_BYTES = 45 << 20
#: Downloaded without their needs, of which torch is one. The others are the last two of `_TOOLS`.
_PEERS = ("fastsafetensors", "instanttensor", "runai-model-streamer")
_TOOLS = ("pytest", "hypothesis", "humanize", "typer")
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*(line for line in project["dependencies"] if not line.startswith("torch")), *_TOOLS]


def gather(python: str, machine: str) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", *(f"_2_{n}" for n in range(17, 29)))]
    download = [*_PIP, "download", "--only-binary=:all:", f"--python-version={python}", *platforms, f"--dest={KIT}"]
    subprocess.run([*download, *requirements()], check=True)
    if _size() > LIMIT_BYTES:
        sys.exit(f"error: the required wheels alone take {_size() >> 20} MiB, over the kit's {LIMIT_BYTES >> 20}")
    for peer in _PEERS:
        before = set(KIT.iterdir())
        if subprocess.run([*download, "--no-deps", peer], check=False).returncode or _size() > LIMIT_BYTES:
            print(f"Left out {peer}, which has no wheel for this machine that fits.")
            for wheel in set(KIT.iterdir()) - before:
                wheel.unlink()
    print(f"{KIT.name}/ has {len(list(KIT.iterdir()))} wheels, {_size() / 2**20:.1f} MiB.")


def install() -> None:
    shutil.rmtree(SITE, ignore_errors=True)
    if not KIT.is_dir():
        print(f"There is no {KIT.name}/ from `make gpu-kit`, so only this machine's own packages are used.")
        return
    peers = [peer for peer in _PEERS if any(KIT.glob(f"{peer.replace('-', '_')}-*.whl"))]
    offline = [*_PIP, "install", "--no-index", f"--find-links={KIT}"]
    # With --target, pip would ignore what is installed, so it is asked first what is missing.
    ask = [*offline, "--dry-run", "--break-system-packages", "--report=-", *requirements(), *peers]
    missing = [wheel["metadata"] for wheel in json.loads(subprocess.check_output(ask))["install"]]
    if pins := [f"{wheel['name']}=={wheel['version']}" for wheel in missing]:
        subprocess.run([*offline, "--no-deps", f"--target={SITE}", *pins], check=True)
    print(f"From {KIT.name}/: {', '.join(pins) or 'nothing was missing'}")


def _size() -> int:
    return sum(wheel.stat().st_size for wheel in KIT.iterdir())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["gather", "install"])
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: 3.12)")
    parser.add_argument("--machine", default="x86_64", help="its processor (default: x86_64)")
    arguments = parser.parse_args()
    gather(arguments.python, arguments.machine) if arguments.action == "gather" else install()
