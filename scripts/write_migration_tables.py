"""Writes the tables at the end of docs/migrating.md from configs/peers.py. A test checks that the page is current."""

from pathlib import Path

from isotrain.configs.peers import ENTRIES, Entry

PAGE = Path(__file__).resolve().parents[1] / "docs" / "migrating.md"
MARK = "<!-- The rest is written by scripts/write_migration_tables.py from configs/peers.py. -->"
TITLES = {
    "translated": ("Keys with an equivalent", "isotrain"),
    "unneeded": ("Keys that aren't needed", "Why"),
    "differs": ("Keys that are passed over with a warning", "How the run differs"),
    "refused": ("Keys with no equivalent", "What to do"),
}


def render() -> str:
    """Returns the page: its own text, and then a table for each thing that can become of a key."""
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for fate, (title, first_column) in TITLES.items():
        lines += [f"\n## {title}\n", f"| {first_column} | VeOmni | TRL | axolotl |", "| --- | --- | --- | --- |"]
        for entry in ENTRIES:
            if entry.fate == fate:
                cells = [ours(entry), veomni(entry), code(entry.hf, entry.trl), code(entry.hf, entry.axolotl)]
                lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def code(*texts: str) -> str:
    """Lists names as code, with a star for the keys of a section."""
    names = " ".join(texts).split()
    return ", ".join(f"`{name}*`" if name.endswith(".") else f"`{name}`" for name in names)


def ours(entry: Entry) -> str:
    if not entry.ours:
        return entry.note[0].upper() + entry.note[1:]
    if entry.note:
        return f"{code(entry.ours)} ({entry.note})"
    return code(entry.ours)


def veomni(entry: Entry) -> str:
    parts = [code(entry.veomni), *(f"{theirs} is {value}" for theirs, value in entry.values.items())]
    if entry.idle:
        parts.append(f"{entry.idle.split()[0]} is accepted")
    return "; ".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(render())
