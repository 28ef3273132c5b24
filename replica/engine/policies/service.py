"""A weighted counter of the service that each tenant has had, after VTC (arXiv 2401.00588).

Service is work as `StepCostModel` counts it, so a cached token is free. The lowest counter goes
first. Virtual time is the lowest counter among the tenants that are left waiting.
"""

from collections.abc import Collection
from dataclasses import dataclass

from replica.engine.step_cost import StepCostModel

OUTPUT_COST = 2  # of a generated token, where a prefilled one costs 1
# In seconds of prefill. A tenant that uses less than its share saves up to the first, and can spend
# it at once. Of the spare capacity that one has used, no more than the second counts against it.
_MAX_CREDIT_S, _MAX_LEAD_S = 1.0, 10.0


@dataclass(slots=True)
class Account:
    weight: float
    counter: float  # service for each unit of weight
    next_decode: int = 0  # where its decodes go on, if a step has no room for all
    skipped_steps: int = 0  # in a row, that had none of its decodes


class ServiceCounters:
    def __init__(self, cost: StepCostModel) -> None:
        self._cost = cost
        self._accounts: dict[str, Account] = {}
        self._virtual_time = 0.0

    def __len__(self) -> int:
        return len(self._accounts)

    def account(self, name: str, weight: float) -> Account:
        """A tenant's, with its counter lifted if it has been idle."""
        floor = self._at(-_MAX_CREDIT_S, weight)
        if (account := self._accounts.get(name)) is None:
            account = self._accounts[name] = Account(weight, floor)
        account.counter = min(max(account.counter, floor), self._at(_MAX_LEAD_S, weight))
        account.weight = weight
        return account

    def lead(self, account: Account) -> float:
        """The service that it has had above its share. A negative one is credit."""
        return (account.counter - self._virtual_time) * account.weight

    def charge(self, account: Account, prefill_work: float = 0, decode_work: float = 0) -> None:
        account.counter += (prefill_work + OUTPUT_COST * decode_work) / account.weight

    def end_step(self, active: Collection[str], backlogged: list[Account]) -> None:
        """Advance virtual time, and forget the tenants that a new account would stand for."""
        if not backlogged:  # nobody has had anything at another's expense
            self._accounts, self._virtual_time = {}, 0.0
            return
        self._virtual_time = max(self._virtual_time, min(a.counter for a in backlogged))
        for name in self._accounts.keys() - active:
            account = self._accounts[name]
            if account.counter <= self._at(-_MAX_CREDIT_S, account.weight):
                del self._accounts[name]

    def _at(self, lead_s: float, weight: float) -> float:
        return self._virtual_time + lead_s / self._cost.prefill_s_per_token / weight
