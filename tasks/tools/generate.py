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
from isotrain.checkpoint.edges.folder import read_record
from isotrain.common.errors import RowError, UserError, brief, reason
from isotrain.common.hub_models import model_file, model_folder, revision_of
from isotrain.common.paths import locate
from isotrain.configs.schema import LoraConfig, ModelConfig
from isotrain.data.files.container import parse_json
from isotrain.data.options.message_dialects import to_tools
from isotrain.data.rows.messages import Message
from isotrain.data.rows.template import ChatTemplate, Renderer, check_variables
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import HFConfig, is_classifier, load_hf_config, vocab_size
from isotrain.modeling.edges.meta_model import HFModel, language_model_class
from isotrain.modeling.edges.weights import weight_files
from isotrain.modeling.options.adapter_files import embedding_rows, import_peft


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
    conversation = _Conversation(tokenizer, options)
    model = _load_model(config, hf_config, is_greedy=not options.temperature)
    stop_ids = _stop_ids(config, hf_config, tokenizer, conversation.is_chat)

    sampling: dict[str, Any] = {"do_sample": False}
    if options.temperature:
        sampling = {"do_sample": True, "temperature": options.temperature}
    for messages in _grouped(turns):
        ids = conversation.prompt_after(messages).to(model.device)
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=options.max_new_tokens,
            eos_token_id=stop_ids or None,
            pad_token_id=0,
            **sampling,
        )
        answer_ids = output[0, ids.shape[1] :].tolist()
        answer = str(tokenizer.decode([token for token in answer_ids if token not in stop_ids]))
        conversation.messages.append({"role": "assistant", "content": answer})
        if options.special_tokens or options.tools:  # the marker of a call may be a special token
            yield answer
        else:
            yield str(tokenizer.decode(answer_ids, skip_special_tokens=True))


def _grouped(turns: Iterable[Message]) -> Iterator[list[Message]]:
    """Puts the results of parallel calls together. A user's turn is passed on at once, since the next may be typed."""
    for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            yield list(run)
        else:
            yield from ([turn] for turn in run)


class _Conversation:
    """Holds the messages so far, and turns them into the next prompt."""

    def __init__(self, tokenizer: Any, options: Options) -> None:
        self.tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template) and not options.raw
        self.messages: list[Message] = []
        if options.system:
            self.messages.append({"role": "system", "content": options.system})
        self.tools = _read_tools(options.tools)
        self.variables = _read_variables(options.chat_template_kwargs)
        if not self.is_chat and (self.messages or self.tools or self.variables):
            raise UserError("--system, --tools and --chat-template-kwargs need a chat template, and no --raw.")

    def prompt_after(self, new_messages: list[Message]) -> torch.Tensor:
        self.messages += new_messages
        if not self.is_chat:
            text = "".join(message["content"] for message in self.messages)
        else:
            text = self._render()
        ids: torch.Tensor = self.tokenizer(text, add_special_tokens=not self.is_chat, return_tensors="pt")["input_ids"]
        return ids

    def _render(self) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                self.messages, tools=self.tools or None, add_generation_prompt=True, tokenize=False, **self.variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"The model's chat template fails on this conversation: {reason(error)}.") from None
        for tool in self.tools:
            if tool.get("function", tool)["name"] not in text:
                raise UserError("The model's chat template leaves tools out, so the model would never see --tools.")
        for message in self.messages[:1]:
            if message["role"] == "system" and message["content"].strip() not in text:
                raise UserError("The model's chat template leaves a system message out. Put it into --prompt.")
        return text


def _read_tools(given: str | None) -> list[dict[str, Any]]:
    """Reads schemas as training reads a row's, so that the model sees them in the form that it learned."""
    if given is None:
        return []
    try:
        is_json = given.lstrip().startswith(("[", "{"))
        return to_tools(parse_json(given if is_json else Path(given).expanduser().read_text("utf-8-sig")))
    except (OSError, UnicodeError, RowError) as error:
        raise UserError(f"--tools takes JSON schemas, or a file of them; {brief(given)}: {reason(error)}.") from None


def _read_variables(given: str | None) -> dict[str, Any]:
    try:
        variables = parse_json(given or "{}")
        if not isinstance(variables, dict):
            raise RowError("this is no object")
        check_variables(variables)
    except RowError as error:
        raise UserError(f'--chat-template-kwargs takes JSON such as {{"enable_thinking": false}}: {error}.') from None
    return variables


def _model_config(options: Options) -> ModelConfig:
    path, adapter, revision = options.model, options.adapter, options.revision
    if os.path.exists(os.path.join(path, "run.json")):
        is_finished, path = read_record(Path(path)).get("finished"), os.path.join(path, "model")
        if not (is_finished and os.path.exists(path)):
            raise UserError(f"The run in {options.model} has no export. Let it finish, or run `isotrain export` on it.")
    if adapter and os.path.exists(os.path.join(adapter, "run.json")):
        adapter = os.path.join(adapter, "adapter")
    is_adapter = os.path.exists(os.path.join(path, "adapter_config.json"))
    if is_adapter and not adapter and not os.path.exists(os.path.join(path, "config.json")):
        settings = _adapter_settings(path)
        if not settings.base_model_name_or_path:
            raise UserError(f"{path} doesn't name its base model. Give that as MODEL, and this in --adapter.")
        path, adapter, revision = settings.base_model_name_or_path, path, revision or settings.revision

    if adapter:
        _adapter_settings(adapter)
        run = Path(adapter).resolve().parent
        if (run / "run.json").exists() and Path(path).resolve() == run / "model":
            raise UserError(f"{path} has {adapter} merged in. Leave --adapter out, or name the base model.")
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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "auto" if device == "cuda" else torch.float32
    auto_class = language_model_class(hf_config)
    adapter = config.lora.adapter_path
    if adapter and "ForConditionalGeneration" in str(hf_config.architectures):  # the adapter has that class's names
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_pretrained(
        locate(config.source),
        revision=revision_of(config.source),
        dtype=dtype,
        trust_remote_code=config.trust_remote_code,
    )
    if is_greedy:  # the model's own settings may have penalties or beams
        model.generation_config = transformers.GenerationConfig()
    if adapter:
        model = _with_adapter(model, adapter)
    return model.to(device).eval()


def _with_adapter(base: HFModel, path: str) -> HFModel:
    """peft only warns of an adapter that fits no layer, and would then answer with the base model."""
    peft = import_peft("An adapter")
    model_file(path, "adapter_model.safetensors")  # which downloads it
    rows = embedding_rows(path, base)
    if rows > vocab_size(base.config):
        base.resize_token_embeddings(rows, mean_resizing=False)
    advice = "Name the model that it was trained on"
    try:
        model = peft.PeftModel(base, _adapter_settings(path))
        result = model.load_adapter(model_folder(path), "default")
    except (ValueError, RuntimeError, OSError) as error:
        raise UserError(f"{path} doesn't fit this model: {reason(error)}. {advice}.") from None
    misfits = [*result.missing_keys, *result.unexpected_keys]
    if misfits:
        raise UserError(f"{path} doesn't fit this model, as at {misfits[0]}. {advice}.")
    return model


def _stop_ids(config: ModelConfig, hf_config: HFConfig, tokenizer: Any, is_chat: bool) -> list[int]:
    """An adapter may have taught a template, whose turns end on a token that the base model doesn't stop at."""
    taught = []
    if config.lora.adapter_path and is_chat:
        template = ChatTemplate(Renderer(tokenizer, None, datetime.date.today()))
        taught = tokenizer.convert_tokens_to_ids(template.stops)
    return sorted(stop_ids_of(config, hf_config, taught))
