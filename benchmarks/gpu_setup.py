"""A folder for PYTHONPATH that holds isotrain and what a machine lacks, made without a network."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.version import Version


def make_site(tree: Path, site: Path) -> None:
    """Build the folder afresh from the checkout and its wheels/. The machine's own packages are left as they are."""
    shutil.rmtree(site, ignore_errors=True)
    link_isotrain(tree, site)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    install += ["--disable-pip-version-check", "--root-user-action=ignore", "--upgrade", "--target", str(site)]
    for wheel in sorted((tree / "wheels").glob("*.whl")):
        name, version, *_ = wheel.name.split("-")
        installed = version_of(name, site)
        if installed is None or Version(installed) < Version(version):
            subprocess.run([*install, str(wheel)])  # one by one, so that a wheel that doesn't fit costs no other


def link_isotrain(tree: Path, site: Path) -> None:
    """Link a checkout's top-level packages under the one name that they install as."""
    package = site / "isotrain"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    for marker in tree.resolve().glob("*/__init__.py"):
        (package / marker.parent.name).symlink_to(marker.parent)


def version_of(name: str, site: Path) -> str | None:
    """The version of a package in the folder or on the machine, if either has it."""
    found = importlib.metadata.distributions(name=name, path=[str(site), *sys.path])
    return next((distribution.version for distribution in found), None)
