"""Write docs/config.md from the schema. A test checks that the page is current."""

from pathlib import Path

from isotrain.configs.keys import keys_of, show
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

The last column says whether a [resumed run](checkpoints.md#resuming) may change the key.
"""


def render() -> str:
    tasks = {task: keys_of(schema) for task, schema in TASKS.items()}
    lines, section = [HEADER.rstrip()], None
    for name, key in {name: key for keys in reversed(tasks.values()) for name, key in keys.items()}.items():
        if section != (section := name.partition(".")[0]):
            lines += [f"\n## {section}\n", "| Key | Default | Meaning | May change |", "| --- | --- | --- | --- |"]
        others = [
            f"{task} {show(x[name].default)}" for task, x in tasks.items() if x.get(name, key).default != key.default
        ]
        choices = f" One of: {', '.join(key.choices)}." if key.choices else ""
        lines.append(
            f"| `{name}` | {'; '.join([show(key.default), *others])} | {key.meaning}{choices} | {CHANGES[key.change]} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
