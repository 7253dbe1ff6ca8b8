"""An earlier release's code, from git's history."""

import pytest

from support.ranks import command


def unpack_release(commit, site):
    """Puts the package in the folder `site`, and returns that. Skips the test if the history lacks the commit."""
    if command(["git", "archive", "--prefix=isotrain/", f"--output={site / 'tree.tar'}", commit]).status:
        pytest.skip(f"{commit} is not in this checkout's history")
    assert command(["tar", "xf", "tree.tar"], cwd=site).status == 0
    (site / "isotrain" / "__init__.py").touch()  # so that it comes before the installed package
    return site
