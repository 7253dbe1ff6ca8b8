"""Writes docs/config.md from the schema. A test checks that the page is current."""

from pathlib import Path

from isotrain.configs.keys import Key, keys_of, show
from isotrain.configs.options.tasks import TASKS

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
true. Values are converted by the key's type and never evaluated: `007` and `no` stay text where text is wanted.
Paths are relative to the working directory, and `configs/...` also finds the bundled files of an installed package.

A recipe may be up to 4 MiB long and 20 levels deep, and its YAML aliases may repeat 100,000 characters. Sizes have
upper limits, far above those of real runs, which the table gives.

A script of your own can [add keys](extending.md#config-keys). The [glossary](glossary.md) explains a few words.

## References and anchors

    x-gentle: &gentle {lr: 1e-5, lr_warmup_ratio: 0.1}
    train:
      optimizer:
        <<: *gentle
      checkpoint:
        output_dir: ${oc.env:HOME}/runs/seed-${train.seed}

| In a recipe | Gives |
| --- | --- |
| `${oc.env:NAME}`, `${oc.env:NAME,default}` | An environment variable. Unset, and with no default, it is an error |
| `${train.seed}`, or any other key | That key's final value, after all bases and overrides |
| `\\${train.seed}` | The text `${train.seed}` |
| Any other `${...}` | That text |
| `<<: *base`, `<<: [*first, *second]` | YAML's merge. The mapping's own keys win, then the first base's |

Nothing is resolved on the command line, or in what a variable holds. The run's `config.yaml` and its checkpoints store
the resolved values, [but for secrets](checkpoints.md). A top-level entry may be there only to hold anchors, if its name
begins with `x-` or an alias uses it.

## Mistakes, and keys that do nothing

A recipe's mistakes are listed in one message. Those that only the data or the model can show come later in start-up.
A misspelt key gets a hint if another is close, but never one that deletes or discards something or runs others' code.

| A key that | Gets |
| --- | --- |
| Is unknown, or that the task can't honour, such as `data.train_on` in DPO | An error |
| Would be passed over, so that other rows are learned, such as `data.split test` on `rows.jsonl` | An error |
| The recipe switches off, such as `model.lora.rank` without `enable` | A warning |
| Has nothing to apply to in this data, such as `data.chat_template` on plain text | A warning |
| Is `data.subset`, and an entry has no subsets to choose from | A warning |

`data.split` takes one name: `train[:50%]` and `train+test` are refused.

## Overriding a model's config

    --model.model_config.rope_scaling.rope_type yarn --model.model_config.rope_scaling.factor 4

Start-up builds the config, and refuses an override that isn't in it, and any other change that doesn't follow from one.
What does follow is logged, such as `layer_types` from `num_hidden_layers`.

- The rope takes transformers 4's fields (`rope_scaling`, `rope_theta`) or 5's (`rope_parameters`), whichever the model
  stores. A new scaling keeps the model's theta. Where layers differ, as in Gemma 3, `rope_scaling` is for those with
  full attention.
- A multimodal model's text fields need no prefix. The others do, as in `vision_config.patch_size`.
- `vocab_size` must cover the tokenizer, and tokens that the run adds may raise it. `eos_token_id` adds to the stop ids.
- A teacher, or a reference model in `dpo.ref_model_path`, keeps its own config.

The fields of `model.model_config` and `data.chat_template_kwargs` have no declared type. A value is read as JSON if it
parses, a bare `yes`, `no`, `on` or `off` is a boolean, and all else is text. For the text `7`, write `'"7"'`.

In the tables below, the last column says whether a [resumed run](checkpoints.md#resuming) may change the key.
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
