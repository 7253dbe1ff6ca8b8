"""Implements `isotrain generate`, which gets an exported model's answers from stock transformers."""

import datetime
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from isotrain.checkpoint import stop_ids_of
from isotrain.common.errors import RowError, UserError, brief, reason
from isotrain.common.hub_models import model_file, model_folder, revision_of
from isotrain.common.metrics_file import read_record
from isotrain.common.user_code import locate
from isotrain.configs.schema import LoraConfig, ModelConfig
from isotrain.data.files.container import parse_json
from isotrain.data.options.dialects import to_tools
from isotrain.data.rows.formats import Message, maybe_structured
from isotrain.data.rows.template import RESERVED, ChatTemplate, Renderer
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import HFConfig, is_classifier, load_hf_config, vocab_size
from isotrain.modeling.edges.meta_model import HFModel, language_model_class
from isotrain.modeling.edges.weights import weight_files
from isotrain.modeling.options.lora import embedding_rows, import_peft


@dataclass
class Options:
    """Holds the command's flags."""

    model: str  # a model's folder, an adapter's, a run's, or a hub name
    adapter: str | None = None
    revision: str | None = None
    system: str | None = None
    tools: str | None = None  # JSON, or a file of it
    chat_template_kwargs: str | None = None  # JSON
    raw: bool = False
    special_tokens: bool = False
    max_new_tokens: int = 256
    temperature: float = 0.0
    trust_remote_code: bool = False


def generate(turns: Iterable[Message], options: Options) -> Iterator[str]:
    """Yields the answer to each turn, given all that came before. A run of tools' results gets one answer."""
    if not options.temperature >= 0:
        raise UserError("--temperature must be 0 or more.")
    config = _model_config(options)
    hf_config = load_hf_config(config, key="MODEL")
    if is_classifier(hf_config):
        raise UserError(f"{config.source} is a reward model: it scores text, and can't write any.")
    weight_files(config.source)  # names the fault if the weights are missing
    tokenizer = load_tokenizer(config)
    is_chat = bool(tokenizer.chat_template) and not options.raw
    if not is_chat and (options.system or options.tools or options.chat_template_kwargs):
        raise UserError("--system, --tools and --chat-template-kwargs need a chat template, and no --raw.")
    arguments = _template_arguments(options)
    model = _load_model(config, hf_config, is_greedy=not options.temperature)

    taught = []  # an adapter may have taught a template, whose turns end on a token that the base doesn't stop at
    if config.lora.adapter_path and is_chat:
        taught = tokenizer.convert_tokens_to_ids(ChatTemplate(Renderer(tokenizer, None, datetime.date.today())).stops)
    stop_ids = sorted(stop_ids_of(config, hf_config, taught))
    settings = {"max_new_tokens": options.max_new_tokens, "eos_token_id": stop_ids or None, "pad_token_id": 0}
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}

    messages = [{"role": "system", "content": options.system}] if options.system else []
    for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        # A user's turn is answered at once, since the next may be typed.
        for new_messages in [list(run)] if are_results else ([turn] for turn in run):
            messages += new_messages
            text = _render(tokenizer, messages, arguments) if is_chat else "".join(each["content"] for each in messages)
            ids = tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt")["input_ids"].to(model.device)
            output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings, **sampling)
            answer_ids = output[0, ids.shape[1] :].tolist()
            answer = tokenizer.decode([token for token in answer_ids if token not in stop_ids])
            messages.append({"role": "assistant", "content": answer})
            shows_special = options.special_tokens or options.tools  # the marker of a call may be a special token
            yield answer if shows_special else tokenizer.decode(answer_ids, skip_special_tokens=True)


def _template_arguments(options: Options) -> dict[str, Any]:
    """Reads tools as training reads a row's, so that the model sees them in the form that it learned."""
    given = options.tools or "[]"
    try:
        is_json = given.lstrip().startswith(("[", "{"))
        tools = to_tools(parse_json(given if is_json else Path(given).expanduser().read_text("utf-8-sig")))
    except (OSError, UnicodeError, RowError) as error:
        raise UserError(f"--tools takes JSON schemas, or a file of them; {brief(given)}: {reason(error)}.") from None
    variables = maybe_structured(options.chat_template_kwargs or "{}")
    if not isinstance(variables, dict):
        raise UserError('--chat-template-kwargs takes JSON such as {"enable_thinking": false}.')
    if reserved := RESERVED.intersection(variables):
        raise UserError(f"--chat-template-kwargs can't set {min(reserved)}, which isotrain sets itself.")
    return variables | {"tools": tools or None}


def _render(tokenizer: Any, messages: list[Message], arguments: dict[str, Any]) -> str:
    try:
        text: str = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"The model's chat template fails on this conversation: {reason(error)}.") from None
    if any(tool["function"]["name"] not in text for tool in arguments["tools"] or ()):
        raise UserError("The model's chat template leaves tools out, so the model would never see --tools.")
    if messages[0]["role"] == "system" and messages[0]["content"].strip() not in text:
        raise UserError("The model's chat template leaves a system message out. Put it into --prompt.")
    return text


def _model_config(options: Options) -> ModelConfig:
    path, adapter, revision = options.model, options.adapter, options.revision
    if Path(path, "run.json").exists():
        if not (read_record(Path(path)).get("finished") and Path(path, "model").exists()):
            raise UserError(f"The run in {path} has no export. Let it finish, or run `isotrain export` on it.")
        path = os.path.join(path, "model")
    if adapter:
        if Path(adapter, "run.json").exists():
            adapter = os.path.join(adapter, "adapter")
        _adapter_settings(adapter)
        run = Path(adapter).resolve().parent
        if (run / "run.json").exists() and Path(path).resolve() == run / "model":
            raise UserError(f"{path} has {adapter} merged in. Leave --adapter out, or name the base model.")
    elif Path(path, "adapter_config.json").exists() and not Path(path, "config.json").exists():
        settings = _adapter_settings(path)
        if not settings.base_model_name_or_path:
            raise UserError(f"{path} doesn't name its base model. Give that as MODEL, and this in --adapter.")
        path, adapter, revision = settings.base_model_name_or_path, path, revision or settings.revision
    lora = LoraConfig(enable=bool(adapter), adapter_path=adapter)
    return ModelConfig(model_path=path, trust_remote_code=options.trust_remote_code, lora=lora, revision=revision)


def _adapter_settings(path: str) -> Any:
    peft = import_peft("An adapter")
    try:
        return peft.PeftConfig.from_pretrained(os.path.abspath(model_folder(path, "--adapter")))
    except (ValueError, OSError, TypeError) as error:
        raise UserError(f"{path} is not an adapter's folder: {reason(error)}.") from None


def _load_model(config: ModelConfig, hf_config: HFConfig, is_greedy: bool) -> HFModel:
    transformers.logging.disable_progress_bar()
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    auto_class, adapter = language_model_class(hf_config), config.lora.adapter_path
    if adapter and "ForConditionalGeneration" in str(hf_config.architectures):  # the adapter has that class's names
        auto_class = transformers.AutoModelForImageTextToText
    options = {"revision": revision_of(config.source), "trust_remote_code": config.trust_remote_code}
    model = auto_class.from_pretrained(locate(config.source), dtype=dtype, **options)
    if is_greedy:  # the model's own settings may have penalties or beams
        model.generation_config = transformers.GenerationConfig()
    return (_with_adapter(model, adapter) if adapter else model).to(device).eval()


def _with_adapter(base: HFModel, path: str) -> HFModel:
    """peft only warns of an adapter that fits no layer, and would then answer with the base model."""
    model_file(path, "adapter_model.safetensors")  # which downloads it
    if (rows := embedding_rows(path, base)) > vocab_size(base.config):
        base.resize_token_embeddings(rows, mean_resizing=False)
    try:
        model = import_peft("An adapter").PeftModel(base, _adapter_settings(path))
        result = model.load_adapter(model_folder(path), "default")
    except (ValueError, RuntimeError, OSError) as error:
        raise UserError(f"{path} doesn't fit this model: {reason(error)}.") from None
    if misfits := [*result.missing_keys, *result.unexpected_keys]:
        raise UserError(f"{path} doesn't fit this model, as at {misfits[0]}.")
    return model
