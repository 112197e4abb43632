"""Reshapes a history that OpenAI's API allows, and that a model's chat template refuses.

Each fix comes with a small history that needs it. Trying those on a template shows which of the fixes it needs.
"""

import hashlib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable

from proxy.processing.inputs import Json

History = list[Json]
Fix = Callable[[History], History]

SHORT_ID_CHARS = 9  # letters and digits, as Mistral's templates demand
_SHORT_ID = re.compile(f"[a-zA-Z0-9]{{{SHORT_ID_CHARS}}}")


def fixes_for(accepts: Callable[[History], bool]) -> list[Fix]:
    """The fixes that a template needs, in the order to apply them. `accepts` tries a history on it."""
    needed = []
    for fix, example in _examples():
        fixed = fix(example)
        if not accepts(example) and (accepts(fixed) or accepts(_fill_empty_answers(fixed))):
            needed.append(fix)
    return needed


def _shorten_ids(history: History) -> History:
    shortened = []
    for message in history:
        if message["role"] == "tool":
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
        elif "tool_calls" in message:
            calls = [call | {"id": _short_id(call.get("id", ""))} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        shortened.append(message)
    return shortened


def _short_id(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_CHARS]


def _one_call_a_turn(history: History) -> History:
    """Each call becomes a turn of its own, followed by its result."""
    turns: History = []
    rest = deque(history)
    while rest:
        message = rest.popleft()
        if len(message.get("tool_calls", [])) < 2:
            turns.append(message)
            continue
        results: defaultdict[str | None, deque[Json]] = defaultdict(deque)
        while rest and rest[0]["role"] == "tool":
            result = rest.popleft()
            results[result.get("tool_call_id")].append(result)
        for index, call in enumerate(message["tool_calls"]):
            turn = message if index == 0 else _said("assistant", "")
            turns.append(turn | {"tool_calls": [call]})
            if own_results := results[call.get("id")]:
                turns.append(own_results.popleft())
        turns += itertools.chain(*results.values())
    return turns


def _answer_after_results(history: History) -> History:
    """An empty answer stands between a tool's result and the user's next words."""
    turns = history[:1]
    for before, message in itertools.pairwise(history):
        if _is_tool_use(before) and message["role"] == "user":
            turns.append(_said("assistant", ""))
        turns.append(message)
    return turns


def _one_system_message(history: History) -> History:
    """All of them are joined, and come first."""
    instructions = [message for message in history if message["role"] == "system"]
    others = [message for message in history if message["role"] != "system"]
    return _join_turns(instructions) + others


def _system_as_user(history: History) -> History:
    return _join_turns([message | {"role": "user"} if message["role"] == "system" else message for message in history])


def _user_speaks_first(history: History) -> History:
    """An empty question goes before an assistant's greeting."""
    first = next((index for index, message in enumerate(history) if message["role"] != "system"), None)
    if first is None or history[first]["role"] != "assistant":
        return history
    return [*history[:first], _said("user", ""), *history[first:]]


def _join_turns(history: History) -> History:
    """Neighbours of one role become one turn. Calls and their results stay apart."""
    turns: History = []
    for role, group in itertools.groupby(history, lambda message: "tool" if _is_tool_use(message) else message["role"]):
        neighbours = list(group)
        if role == "tool":
            turns += neighbours
        else:
            turns.append(neighbours[0] | {"content": "\n\n".join(message["content"] for message in neighbours)})
    return turns


def _fill_empty_answers(history: History) -> History:
    """A model may end its answer at once, or be cut short in its thought. Such an answer becomes a space."""
    filled = []
    for message in history:
        is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        filled.append(message | {"content": " "} if is_empty else message)
    return filled


def _is_tool_use(message: Json) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _examples() -> list[tuple[Fix, History]]:
    system, user, assistant = (_said(role, "text") for role in ("system", "user", "assistant"))
    return [
        (_shorten_ids, [user, *_calls_and_results("call_with_a_long_id")]),
        (_one_call_a_turn, [user, *_calls_and_results("first0001", "second002")]),
        (_one_system_message, [system, user, assistant, system, user]),
        (_system_as_user, [system, user]),
        (_answer_after_results, [user, *_calls_and_results("first0001"), user]),
        (_user_speaks_first, [assistant, user]),
        (_join_turns, [user, user]),
        (_fill_empty_answers, [user, _said("assistant", ""), user]),
    ]


def _calls_and_results(*call_ids: str) -> History:
    calls = [{"id": call_id, "type": "function", "function": {"name": "f", "arguments": {}}} for call_id in call_ids]
    results = [_said("tool", "text") | {"tool_call_id": call_id} for call_id in call_ids]
    return [_said("assistant", "") | {"tool_calls": calls}, *results]


def _said(role: str, content: str) -> Json:
    return {"role": role, "content": content}
