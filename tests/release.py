"""What a site gets: the source archive, and the locks in it."""

import platform
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[1]


def unpack_source_archive(folder: Path) -> Path:
    """Build the archive in the folder and unpack it there. Return the unpacked source."""
    build = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder]
    subprocess.run([*build, CHECKOUT], cwd=folder, check=True)
    [archive] = folder.glob("*.tar.gz")
    (source := folder / "source").mkdir()
    subprocess.run(["tar", "-xf", archive, "--strip-components=1", "-C", source], check=True)
    return source


def locked(lock: str, python: str) -> dict[str, str]:
    """The version of each library that the lock pins for a Python such as "3.11", on Linux."""
    lines = (CHECKOUT / f"packaging/{lock}.lock").read_text().splitlines()
    pins = [Requirement(line.removesuffix(" \\")) for line in lines if line[0].isalnum()]
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    return {
        pin.name: str(pin.specifier).removeprefix("==")
        for pin in pins
        if not pin.marker or pin.marker.evaluate(environment)
    }


def download_wheels(python: str, folder: Path) -> None:
    """The testbed has no network, so it gets the locked wheels that RHEL 8 would choose."""
    pins = locked("runtime", python) | locked("tools", python)
    machine = platform.machine()
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(5, 29))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    command += [
        f"--python-version={python}",
        *(f"--platform=manylinux{it}_{machine}" for it in glibcs),
    ]
    subprocess.run([*command, *map("==".join, pins.items())], check=True)
