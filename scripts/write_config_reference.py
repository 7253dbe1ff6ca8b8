"""Writes docs/config.md from the schema. A test checks that the page is current."""

from pathlib import Path

from isotrain.configs.keys import Key, keys_of, show
from isotrain.configs.schema import TASKS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"
CHANGES = {
    "free": "yes",
    "explicit": "with `load_path`",
    "stream": "with `reset_data`",
    "fixed": "no",
    "content": "if the content is the same",
}
HEADER = """# Config reference

<!-- Written by scripts/write_config_reference.py from configs/schema.py. -->

    torchrun --nproc_per_node=8 tasks/train_text.py RECIPE.yaml --train.max_steps 20

A recipe may leave out any key that has a default, and may name another as its base with `extends:`. Overrides are
`--a.b value`, `--a.b=value` or `a.b=value`. A list is `[a,b]`, `null` unsets a key, and a boolean flag alone means
true. Values are converted by the key's type and never evaluated: `007`, `no` and `${x}` stay text where text is wanted.
Paths are relative to the working directory, and `configs/...` also finds the bundled files of an installed package.

A recipe may be up to 4 MiB long and 20 levels deep, and its YAML aliases may repeat 100,000 characters. Sizes have
upper limits, far above those of real runs, which the table gives.

A script of your own can [add keys](extending.md#config-keys). The [glossary](glossary.md) explains a few words.

The last column says whether a [resumed run](checkpoints.md#resuming) may change the key.
"""


def render() -> str:
    """Returns the page: a table for each top-level section, with the shared sections first."""
    keys_by_task = {task: keys_of(schema) for task, schema in TASKS.items()}
    all_keys: dict[str, Key] = {}
    for keys in reversed(keys_by_task.values()):  # the text task comes last, so its defaults are the ones kept
        all_keys |= keys

    lines = [HEADER.rstrip()]
    previous_section = None
    for name, key in all_keys.items():
        section = name.partition(".")[0]
        if section != previous_section:
            lines += [f"\n## {section}\n", "| Key | Default | Meaning | May change |", "| --- | --- | --- | --- |"]
            previous_section = section
        lines.append(f"| `{name}` | {defaults(key, keys_by_task)} | {meaning(key)} | {CHANGES[key.change]} |")
    return "\n".join(lines) + "\n"


def meaning(key: Key) -> str:
    most = key.limits.get("most", 0)
    if most < 1000:  # a share, or a choice
        return key.description
    if most < 10**9:
        return f"{key.description} At most {most:,}."
    return f"{key.description} At most {most:.0e}.".replace("e+0", "e").replace("e+", "e")


def defaults(key: Key, keys_by_task: dict[str, dict[str, Key]]) -> str:
    """Returns the key's default, and then that of each task where it differs."""
    parts = [show(key.default)]
    for task, keys in keys_by_task.items():
        if key.name in keys and keys[key.name].default != key.default:
            parts.append(f"{task} {show(keys[key.name].default)}")
    return "; ".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
