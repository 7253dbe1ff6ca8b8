"""Runs the `isotrain` command. Each subcommand imports what it needs, so that the light ones start without torch.

tasks/tools/ has no __init__.py on purpose. `torchrun tasks/train_rl.py` puts tasks/ first on the module path, where
a regular package named `tools` would shadow a user's own tools.py.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from isotrain.configs.errors import UserError, printable
from isotrain.configs.logs import start_logging
from isotrain.configs.secrets import redact


def _inspect(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.inspect_data import inspect_data

    inspect_data(options.recipe, options.json, options.limit, options.steps, options.ranks)
    return 0


def _export(options: argparse.Namespace) -> int:
    from isotrain.checkpoint.convert import export_checkpoint

    export_checkpoint(
        options.checkpoint,
        options.out,
        options.dtype,
        options.adapter,
        options.model_path,
        options.trust_remote_code,
        options.without_source,
    )
    return 0


def _compare(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.compare import compare

    first, second = options.runs
    is_same, verdict = compare(first, second, options.rtol)
    print(printable(verdict))
    return 0 if is_same else 1


def _plan(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.plan import plan

    fits = plan(options.recipe, options.gpus, options.gpu_memory, options.only_recipe)
    return 0 if fits else 1


def _plot(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.plot import plot

    plot(options.runs, options.output)
    print(printable(f"Wrote {options.output}."))
    return 0


def _generate(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.generate import generate

    answer = generate(
        options.model,
        options.prompt,
        options.raw,
        options.max_new_tokens,
        options.temperature,
        options.trust_remote_code,
    )
    print(printable(answer))
    return 0


def _parser() -> argparse.ArgumentParser:
    """Returns the parser. Each subcommand sets `run` to its function, which returns the exit status."""
    parser = argparse.ArgumentParser("isotrain", description="Tools around training runs.", allow_abbrev=False)
    parser.set_defaults(takes_recipe=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser

    inspect = command(
        "inspect",
        _inspect,
        "Show samples as they will be trained, or what reading them costs a rank.",
        "%(prog)s CONFIG [overrides] [--json] [--limit N | --steps N [--ranks R]]",
    )
    inspect.set_defaults(takes_recipe=True)
    inspect.add_argument("--json", action="store_true", help="print a line for each sample in file order, or each step")
    inspect.add_argument("--limit", type=_positive, metavar="N", help="read no more than N samples")
    inspect.add_argument("--steps", type=_positive, metavar="N", help="run the first rank's share of N steps")
    inspect.add_argument("--ranks", type=_positive, metavar="R", help="with --steps: the job's ranks (default: 1)")

    export = command("export", _export, "Write a Hugging Face folder from a checkpoint.")
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest")
    export.add_argument("out", type=Path, help="a new folder")
    export.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: the run's export_dtype")
    export.add_argument("--adapter", action="store_true", help="LoRA: write the adapter, not the merged model")
    export.add_argument("--model-path", help="where the model that the run began from is now, if it has moved")
    export.add_argument(
        "--without-source", action="store_true", help="if that model is lost: leave out what training never used"
    )

    compare = command("compare", _compare, "Compare two runs' loss and gradient norm, step by step.")
    compare.add_argument("runs", type=Path, nargs=2, metavar="RUN", help="a run's folder, or a metrics.jsonl")
    compare.add_argument("--rtol", type=float, default=1e-4, help="relative tolerance (default: %(default)s)")

    plan = command(
        "plan",
        _plan,
        "Memory per GPU for each layout, with no GPU.",
        "%(prog)s CONFIG [overrides] --gpus N --gpu-memory GIB",
    )
    plan.set_defaults(takes_recipe=True)
    plan.add_argument("--gpus", type=_positive, required=True, metavar="N")
    plan.add_argument("--gpu-memory", type=float, required=True, metavar="GIB")
    plan.add_argument("--only-recipe", action="store_true", help="measure the recipe's own layout, and no other")

    plot = command("plot", _plot, "Draw the curves of one or more runs.")
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a metrics.jsonl")
    plot.add_argument(
        "--output", "-o", type=Path, default="curves.png", help=".png, .svg or .pdf (default: %(default)s)"
    )

    generate = command("generate", _generate, "Try an exported model.")
    generate.add_argument("model", help="a model's folder, or a hub name")
    generate.add_argument("--prompt", required=True)
    generate.add_argument("--raw", action="store_true", help="continue the text, even if there is a chat template")
    generate.add_argument("--max-new-tokens", type=_positive, default=256, metavar="N", help="default: %(default)s")
    generate.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest token each time")
    for loads_model in (export, generate):
        loads_model.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    return parser


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    """Runs one subcommand, and returns the exit status: 2 for a user's mistake."""
    parser = _parser()
    options, others = parser.parse_known_args(argv)
    if options.takes_recipe:
        options.recipe = others  # the recipe and its overrides, which the config loader reads
    elif others:
        parser.error(f"unrecognized arguments: {redact(' '.join(others))}")
    start_logging(sys.stderr)  # stdout is for results
    try:
        return int(options.run(options))
    except UserError as error:
        print(f"isotrain: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
