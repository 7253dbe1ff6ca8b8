"""The manual's pages, and the commands in them."""

import re

from support import ROOT

GUIDES = ["finetuning", "pretraining", "rl", "scaling", "reproducing", "extending"]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(guide, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / f"docs/{guide}.md").read_text(), re.MULTILINE | re.DOTALL)
