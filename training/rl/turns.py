"""Does what is due between a rollout's turns: it reads the text, runs the tool calls, and appends their results."""

import itertools
from collections.abc import Collection

from isotrain.data.rows.messages import Message
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.training.rl.calls import Result, as_tool_call
from isotrain.training.rl.replies import ReplyReader
from isotrain.training.rl.rollout import Call, Rollout, Token
from isotrain.training.rl.tools import Tools

_CHARACTERS_PER_TOKEN = 256  # more than any token has, so text beyond this many for each free token can't fit


class Turns:
    """Ends the turns of rollouts. It is the `Respond` function that an engine calls, with or without tools."""

    def __init__(self, text_tokenizer: TextTokenizer, stop_ids: Collection[int], tools: Tools, max_turns: int) -> None:
        self.text_tokenizer = text_tokenizer
        self.stop_ids = stop_ids
        self.tools = tools
        self.max_turns = max_turns
        self.reader = ReplyReader(text_tokenizer, tools.schemas)
        self.syntax = self.reader.syntax

    def __call__(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Returns the rollouts that called tools and got their results, and so get another turn."""
        calls_of: dict[Rollout, list[Call]] = {}
        all_calls = []
        environments = []
        for rollout in rollouts:
            calls = self._end_turn(rollout)
            if calls:
                calls_of[rollout] = calls
                all_calls += calls
                environments += [rollout.environment] * len(calls)

        # The calls of all rollouts are run at once, so that async tools overlap.
        all_results = iter(self.tools.run(all_calls, environments))
        continuing = []
        for rollout, calls in calls_of.items():
            results = list(itertools.islice(all_results, len(calls)))
            self._append_results(rollout, calls, results)
            if not rollout.is_cut:
                continuing.append(rollout)
        return continuing

    def _end_turn(self, rollout: Rollout) -> list[Call]:
        """Adds the turn to the rollout's messages, and returns the calls that are to be run."""
        context_ids, turn_ids = _split_last_turn(rollout)
        stop = turn_ids.pop() if turn_ids[-1] in self.stop_ids else None  # it is no part of the text
        rollout.is_cut = rollout.is_truncated = stop is None
        reply = self.reader.read(context_ids, turn_ids, stop, rollout.is_chat)

        message: Message = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = message["thinking"] = reply.reasoning  # templates differ in which they read
        rollout.messages.append(message)
        calls = list(reply.calls)
        if not calls:
            return []
        message["tool_calls"] = [as_tool_call(call) for call in calls]
        calling_turns = sum("tool_calls" in earlier for earlier in rollout.messages)
        if rollout.room == 0 or calling_turns > self.max_turns:
            rollout.is_cut = True
            return []
        return calls

    def _append_results(self, rollout: Rollout, calls: list[Call], results: list[Result]) -> None:
        """Appends the results. If they leave no room for an answer, which is all that is learned, cuts the rollout."""
        assert self.syntax is not None
        rollout.calls += len(calls)
        rollout.failures += sum(failed for _, failed in results)

        max_characters = rollout.room * _CHARACTERS_PER_TOKEN
        messages: list[Message] = []
        for call, (text, _) in zip(calls, results, strict=True):
            messages.append({"role": "tool", "name": call.name, "content": text[:max_characters]})
        ids = self.syntax.encode_results(messages, rollout.template_kwargs)
        if len(ids) >= rollout.room:
            rollout.is_cut = True
            return
        rollout.tokens.extend(map(Token, ids))
        rollout.messages.extend(messages)


def _split_last_turn(rollout: Rollout) -> tuple[list[int], list[int]]:
    """Returns the ids up to the end of the prompt or of the last tool result, and those sampled since."""
    turn_start = len(rollout.prompt)
    for position, token in enumerate(rollout.tokens, len(rollout.prompt)):
        if token.logprob is None:
            turn_start = position + 1
    ids = rollout.after(0)
    return ids[:turn_start], ids[turn_start:]
