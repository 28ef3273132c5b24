"""Pairs tool results with their calls by id. Most templates show no ids, and pair by position."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from replica.errors import RequestError
from replica.text.messages import Message

NO_RESULT = "(no result)"
_LABEL_CHARACTERS = 300


class _Entry(NamedTuple):
    """A call or a result, with what identifies it. A missing id or name is empty."""

    position: int  # of a call in its turn, or of a result in the conversation
    id: str
    name: str


@dataclass(slots=True)
class _Turn:
    """Consecutive assistant messages, with the results that come before the next ones."""

    start: int
    calls: list[_Entry] = field(default_factory=list)
    results: list[_Entry] = field(default_factory=list)


class Pairing:
    """Which call each result of a conversation answers. Raises if that cannot be told."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._turns = {-1: _Turn(-1)}  # by their starts
        self._late: dict[int, str] = {}  # results that follow a later turn, and their calls' labels
        self.turn_of: dict[int, int] = {}  # by a result's index, where its call's turn starts
        self._read_turns()
        self._results = {start: self._in_order(turn) for start, turn in self._turns.items()}

    def in_call_order(self) -> list[Message]:
        """The conversation, with each message's calls followed by their results in that order.

        A result that comes after the assistant has gone on stays there, and names its call.
        """
        ordered: list[Message] = []
        of_turn: Iterator[Message] = iter(())
        due: list[Message] = []
        for index, message in enumerate(self._messages):
            calls = message.get("tool_calls") or ()
            if index in self._turns:
                of_turn = iter(self._results[index])
            if calls or message["role"] != "assistant":
                ordered += due
                due = list(islice(of_turn, len(calls)))
            if index in self._late:
                label = f"Result of the earlier call {self._late[index]}:\n"
                ordered.append(message | {"content": label + message["content"]})
            elif index not in self.turn_of:
                ordered.append(message)
        return ordered + due

    def _read_turns(self) -> None:
        turn, previous_role, has_ids = self._turns[-1], None, True
        latest: dict[str, tuple[_Turn, Message]] = {}  # some clients use the same ids in every turn
        labels: dict[tuple[int, str], str] = {}
        for index, message in enumerate(self._messages):
            if message["role"] == "assistant" and previous_role != "assistant":
                turn = self._turns[index] = _Turn(index)
                has_ids = True
            previous_role = message["role"]
            for call in message.get("tool_calls") or ():
                call_id, function = call.get("id") or "", call["function"]
                turn.calls.append(_Entry(len(turn.calls), call_id, function["name"]))
                latest[call_id], has_ids = (turn, function), has_ids and bool(call_id)
            if message["role"] != "tool":
                continue
            result = _Entry(index, message.get("tool_call_id") or "", message.get("name") or "")
            if result.id and result.id in latest and latest[result.id][0] is not turn:
                owner, function = latest[result.id]
                if (key := (owner.start, result.id)) not in labels:
                    label = f"{function['name']}({function['arguments']})"
                    labels[key] = label[:_LABEL_CHARACTERS]
                self.turn_of[index], self._late[index] = owner.start, labels[key]
            elif turn.calls:  # otherwise there is no call to mistake it for, and it stays as it is
                if result.id and result.id not in latest and has_ids and turn.calls[1:]:
                    raise _refusal(result, f"answers {result.id!r:.80}, but no call has that id")
                self.turn_of[index] = turn.start
                turn.results.append(result)

    def _in_order(self, turn: _Turn) -> list[Message]:
        """One result for each of a turn's calls, up to the last that is answered."""
        if len(turn.calls) == len(turn.results) == 1:  # as in most turns
            return [self._messages[turn.results[0].position] | {"tool_call_id": turn.calls[0].id}]
        answers: dict[int, list[Message]] = defaultdict(list)
        for call, result in sorted(_match(turn.calls, turn.results, ("id", "name"))):
            answers[call.position].append(self._messages[result.position])
        results = []
        for call in turn.calls[: max(answers, default=-1) + 1]:
            given = answers[call.position] or [{"role": "tool", "content": NO_RESULT}]
            content = "\n".join(message["content"] for message in given)
            results.append(given[0] | {"content": content, "tool_call_id": call.id})
        return results


def _match(
    calls: list[_Entry], results: list[_Entry], keys: tuple[str, ...]
) -> Iterator[tuple[_Entry, _Entry]]:
    """Pair by the first of `keys`, then by the next where that leaves a choice, then by order."""
    if len(calls) == 1:
        yield from ((calls[0], result) for result in results)
    elif results and keys:
        groups: dict[str, tuple[list[_Entry], list[_Entry]]] = defaultdict(lambda: ([], []))
        for call in calls:
            groups[getattr(call, keys[0])][0].append(call)
        others: list[_Entry] = []
        for result in results:
            key = getattr(result, keys[0])
            (groups[key][1] if key and key in groups else others).append(result)
        for group in groups.values():
            yield from _match(*group, keys[1:])
        unanswered = [call for call in calls if not groups[getattr(call, keys[0])][1]]
        yield from _match(unanswered, others, keys[1:])
    elif len(results) == len(calls):
        yield from zip(calls, results, strict=True)
    elif results:
        raise _refusal(
            results[0],
            f"has no id that tells which call it answers, and order cannot tell either: "
            f"there are {len(results)} such results for {len(calls)} unanswered calls",
        )


def _refusal(result: _Entry, reason: str) -> RequestError:
    where = f"messages[{result.position}]"
    return RequestError(f"The tool result in {where} {reason}.", where)
