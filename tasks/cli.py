"""Runs the `isotrain` command. Each subcommand imports what it needs, so that the light ones start without torch.

tasks/tools/ has no __init__.py on purpose. `torchrun tasks/train_rl.py` puts tasks/ first on the module path, where
a regular package named `tools` would shadow a user's own tools.py.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from isotrain.common.errors import UserError, printable
from isotrain.common.logs import start_logging
from isotrain.common.secrets import redact


def _inspect(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.inspect_data import inspect_data

    inspect_data(options.recipe, options.json, options.limit, options.steps, options.ranks)
    return 0


def _export(options: argparse.Namespace) -> int:
    from isotrain.checkpoint.options.export_command import export_checkpoint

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
    from isotrain.tasks.tools.compare import compare, compare_exactly

    first, second = options.runs
    is_same, verdict = compare_exactly(first, second) if options.exact else compare(first, second, options.rtol)
    print(printable(verdict))
    return 0 if is_same else 1


def _plan(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.plan import plan

    fits = plan(options.recipe, options.gpus, options.gpu_memory, options.only_recipe)
    return 0 if fits else 1


def _plot(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.plot import plot

    plot(options.runs, options.output, options.metrics, options.x, options.smooth)
    print(printable(f"Wrote {options.output}."))
    return 0


def _generate(options: argparse.Namespace) -> int:
    from isotrain.tasks.tools.generate import Options, generate

    if options.turns and (options.turns[0]["role"] != "user" or not all(turn["content"] for turn in options.turns)):
        raise UserError("A --prompt must come first, and no --prompt or --tool-result may be empty.")
    flags = {field.name: getattr(options, field.name) for field in dataclasses.fields(Options)}
    for answer in generate(options.turns or _typed_turns(), Options(**flags)):
        print(printable(answer), flush=True)
    return 0


def _typed_turns() -> Iterator[dict[str, str]]:
    """Yields each line of standard input as a user's turn."""
    has_turn = False
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            break
        if line.strip():
            has_turn = True
            yield _turn("user", line.rstrip("\r\n"))
    if not has_turn and not sys.stdin.isatty():
        raise UserError("There is nothing to answer. Give a --prompt, or lines on standard input.")


def _turn(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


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
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its best or newest")
    export.add_argument("out", type=Path, help="a new folder")
    export.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: the run's export_dtype")
    export.add_argument("--adapter", action="store_true", help="LoRA: write the adapter, not the merged model")
    export.add_argument("--model-path", help="where the model that the run began from is now, if it has moved")
    export.add_argument(
        "--without-source", action="store_true", help="if that model is lost: leave out what training never used"
    )

    compare = command("compare", _compare, "Compare two runs' loss and gradient norm, step by step.")
    compare.add_argument("runs", type=Path, nargs=2, metavar="RUN", help="a run's folder, or a metrics.jsonl")
    strictness = compare.add_mutually_exclusive_group()
    strictness.add_argument("--rtol", type=float, default=1e-4, help="relative tolerance (default: %(default)s)")
    strictness.add_argument("--exact", action="store_true", help="every metric but times and memory, bit for bit")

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
    plot.add_argument(
        "--metrics",
        "--metric",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="A,B",
        help="any names in metrics.jsonl (default: the usual ones)",
    )
    plot.add_argument("--x", choices=["step", "tokens", "epoch"], default="step", help="default: %(default)s")
    plot.add_argument(
        "--smooth",
        type=float,
        metavar="W",
        help="the moving average's weight; 0 is none (default: by the run's length)",
    )

    generate = command("generate", _generate, "Try an exported model.")
    generate.add_argument("model", help="a model's folder, an adapter's or a run's, or a hub name")
    for flag, role, meaning in [
        ("--prompt", "user", "a user's turn; repeat it for several, or leave it out to type them"),
        ("--tool-result", "tool", "the result of a call in the answer before"),
    ]:
        generate.add_argument(
            flag, type=partial(_turn, role), action="append", dest="turns", metavar="TEXT", help=meaning
        )
    generate.add_argument("--system", metavar="TEXT", help="a system message")
    generate.add_argument("--tools", metavar="JSON", help="a list of tools' schemas, or a file that holds one")
    generate.add_argument("--chat-template-kwargs", metavar="JSON", help="variables of the chat template")
    generate.add_argument("--special-tokens", action="store_true", help="show them in answers, as --tools does")
    generate.add_argument("--adapter", metavar="PATH", help="a LoRA adapter to put on the model")
    generate.add_argument("--revision", help="a branch, tag or commit of a model on the hub")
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
