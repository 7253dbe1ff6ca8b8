"""The `isotrain` command. Each subcommand imports what it needs, so that the light ones start at once."""

import argparse
import os
import sys
from pathlib import Path

from isotrain.configs.errors import UserError, printable
from isotrain.configs.logs import start_logging


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("isotrain", description="Tools around training runs.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)

    inspect = command(
        "inspect", "Show samples as they will be trained.", "%(prog)s CONFIG [overrides] [--json] [--limit N]"
    )
    inspect.add_argument("--json", action="store_true", help="print each sample's input_ids and labels, in file order")
    inspect.add_argument("--limit", type=_positive, metavar="N", help="read no more than N samples")

    export = command("export", "Write a Hugging Face folder from a checkpoint.")
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest")
    export.add_argument("out", type=Path, help="a new folder")
    export.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: the run's export_dtype")
    export.add_argument("--adapter", action="store_true", help="LoRA: write the adapter, not the merged model")
    export.add_argument("--model-path", help="LoRA: where the base model is now, if it has moved")

    compare = command("compare", "Compare two runs' loss and gradient norm, step by step.")
    compare.add_argument("runs", type=Path, nargs=2, metavar="RUN", help="a run's folder, or a metrics.jsonl")
    compare.add_argument("--rtol", type=float, default=1e-4, help="relative tolerance (default: %(default)s)")

    plan = command(
        "plan", "Memory per GPU for each layout, with no GPU.", "%(prog)s CONFIG [overrides] --gpus N --gpu-memory GIB"
    )
    plan.add_argument("--gpus", type=_positive, required=True, metavar="N")
    plan.add_argument("--gpu-memory", type=float, required=True, metavar="GIB")
    plan.add_argument("--only-recipe", action="store_true", help="measure the recipe's own layout, and no other")

    plot = command("plot", "Draw the curves of one or more runs.")
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a metrics.jsonl")
    plot.add_argument(
        "--output", "-o", type=Path, default="curves.png", help=".png, .svg or .pdf (default: %(default)s)"
    )

    generate = command("generate", "Try an exported model.")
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


def _run(options: argparse.Namespace, recipe: list[str]) -> int:
    if options.command == "inspect":
        from isotrain.tasks.tools.inspect_data import inspect_data

        inspect_data(recipe, options.json, options.limit)
    elif options.command == "export":
        from isotrain.checkpoint.convert import export_checkpoint

        export_checkpoint(
            options.checkpoint,
            options.out,
            options.dtype,
            options.adapter,
            options.model_path,
            options.trust_remote_code,
        )
    elif options.command == "compare":
        from isotrain.tasks.tools.compare import compare

        is_same, verdict = compare(options.runs[0], options.runs[1], options.rtol)
        print(printable(verdict))
        return 0 if is_same else 1
    elif options.command == "plan":
        from isotrain.tasks.tools.plan import plan

        return 0 if plan(recipe, options.gpus, options.gpu_memory, options.only_recipe) else 1
    elif options.command == "plot":
        from isotrain.tasks.tools.plot import plot

        plot(options.runs, options.output)
        print(printable(f"Wrote {options.output}."))
    elif options.command == "generate":
        from isotrain.tasks.tools.generate import generate

        arguments = (options.raw, options.max_new_tokens, options.temperature, options.trust_remote_code)
        print(printable(generate(options.model, options.prompt, *arguments)))
    return 0


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options, recipe = parser.parse_known_args(argv)
    if recipe and options.command not in ("inspect", "plan"):
        parser.error(f"unrecognized arguments: {' '.join(recipe)}")
    start_logging(sys.stderr)  # stdout is for results
    try:
        return _run(options, recipe)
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
