"""Writes docs/config.md from the schema. A test checks that the page is current."""

from itertools import groupby
from pathlib import Path

from isotrain.configs.keys import Key, keys_of, show
from isotrain.configs.options.tasks import TASKS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"
CHANGES = {"free": "yes", "explicit": "load_path", "stream": "reset_data", "fixed": "no", "content": "content"}
HEADER = """# Config reference

<!-- Written by scripts/write_config_reference.py from configs/schema.py. -->

    torchrun --nproc_per_node=8 tasks/train_text.py RECIPE.yaml --train.max_steps 20

A recipe may leave out any key that has a default, and may name another as its base with `extends:`. Overrides are
`--a.b value`, `--a.b=value` or `a.b=value`. A list is `[a,b]`, `null` unsets a key, and a boolean flag alone means
true. Values are converted by the key's type and never evaluated: `007` and `no` stay text where text is wanted.
Paths are relative to the working directory, and `configs/...` also finds the bundled files. A script of your own can
[add keys](extending.md#config-keys).

A recipe's mistakes are listed in one message. A key that is unknown, or that the task can't honour, is an error. One
that the recipe switches off, such as `model.lora.rank` without `enable`, gets a warning. A recipe may be 4 MiB long and
20 levels deep, and its aliases may repeat 100,000 characters.

## References and anchors

| In a recipe | Gives |
| --- | --- |
| `${oc.env:NAME}`, `${oc.env:NAME,default}` | An environment variable, which must be set or have a default |
| `${train.seed}`, or any other key | That key's final value, after all bases and overrides |
| `\\${train.seed}` | The text `${train.seed}` |
| Any other `${...}` | That text |
| `<<: *base`, `<<: [*first, *second]` | YAML's merge |

Nothing is resolved on the command line, or in what a variable holds. A run stores the resolved values,
[but for secrets](runs.md#secrets). A top-level entry may be there just for its anchors, if its name begins with `x-`
or aliases use all of it.

## Overriding a model's config

    --model.model_config.rope_scaling.rope_type yarn --model.model_config.rope_scaling.factor 4

Start-up refuses an override that the built config lacks. The rope takes transformers 4's fields (`rope_scaling`,
`rope_theta`) or 5's (`rope_parameters`), and a new scaling keeps the model's theta. A multimodal model's text fields
need no prefix. `vocab_size` must cover the tokenizer, and `eos_token_id` adds to the stop ids. A teacher or reference
model keeps its own config.

A field of `model.model_config` or `data.chat_template_kwargs` is read as JSON if it parses. A bare `yes`, `no`, `on` or
`off` is a boolean, and all else is text. For the text `7`, write `'"7"'`.

## Keys

The first limit of epochs, steps or tokens ends a run. Wherever `file.py:name` names code, `module:name` does too. The
last column says whether a [resumed run](runs.md#resuming) may change the key: yes, no, with `load_path`, with
`reset_data` as well, or if what it names has the same content. A resume never changes what `lr_scales` freezes.
"""


def render() -> str:
    """Returns the page: a table for each top-level section, with the shared sections first."""
    keys_by_task = {task: keys_of(schema) for task, schema in TASKS.items()}
    all_keys: dict[str, Key] = {}
    for keys in reversed(keys_by_task.values()):  # the text task comes last, so its defaults are the ones kept
        all_keys |= keys

    lines = [HEADER.rstrip()]
    for section, names in groupby(all_keys, key=lambda name: name.partition(".")[0]):
        lines += [f"\n### {section}\n", "| Key | Default | Meaning | Resume |", "| --- | --- | --- | --- |"]
        for key in map(all_keys.__getitem__, names):
            lines.append(f"| `{key.name}` | {defaults(key, keys_by_task)} | {meaning(key)} | {CHANGES[key.change]} |")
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
