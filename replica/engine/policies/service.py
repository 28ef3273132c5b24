"""A weighted counter of the service that each tenant has had, after VTC (arXiv 2401.00588).

Service is work as `StepCostModel` counts it, so a cached token is free. The lowest counter goes
first. Virtual time is the lowest counter among the tenants that are left waiting.
"""

from collections.abc import Collection
from dataclasses import dataclass

from replica.engine.step_cost import StepCostModel

OUTPUT_COST = 2  # of a generated token, where a prefilled one costs 1
# A tenant that uses less than its share saves credit, which it can spend at once: a second of
# prefill, or less if that is more than the replica now serves in so many steps.
_MAX_CREDIT_S, _MAX_CREDIT_STEPS = 1.0, 20
_MAX_LEAD_S = 10.0  # of the spare capacity that a tenant has used, no more counts against it
_DECAY = 0.9  # the weight that earlier steps keep in the mean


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
        self._step_service, self._mean_service = 0.0, cost.step_work  # of all tenants

    def __len__(self) -> int:
        return len(self._accounts)

    @property
    def max_credit(self) -> float:
        most = _MAX_CREDIT_S / self._cost.prefill_s_per_token
        return min(most, _MAX_CREDIT_STEPS * self._mean_service)

    def account(self, name: str, weight: float) -> Account:
        """A tenant's, with its counter lifted if it has been idle."""
        floor = self._virtual_time - self.max_credit / weight
        ceiling = self._virtual_time + _MAX_LEAD_S / self._cost.prefill_s_per_token / weight
        if (account := self._accounts.get(name)) is None:
            account = self._accounts[name] = Account(weight, floor)
        account.counter = min(max(account.counter, floor), ceiling)
        account.weight = weight
        return account

    def lead(self, account: Account) -> float:
        """The service that it has had above its share. A negative one is credit."""
        return (account.counter - self._virtual_time) * account.weight

    def charge(self, account: Account, prefill_work: float = 0, decode_work: float = 0) -> None:
        service = prefill_work + OUTPUT_COST * decode_work
        account.counter += service / account.weight
        self._step_service += service

    def end_step(self, active: Collection[str], backlogged: list[Account]) -> None:
        """Advance virtual time, and forget the tenants that a new account would stand for."""
        if self._step_service:
            self._mean_service += (1 - _DECAY) * (self._step_service - self._mean_service)
            self._step_service = 0.0
        if not backlogged:  # nobody has had anything at another's expense
            self._accounts, self._virtual_time = {}, 0.0
            return
        self._virtual_time = max(self._virtual_time, min(a.counter for a in backlogged))
        for name in self._accounts.keys() - active:
            if self.lead(self._accounts[name]) <= -self.max_credit:
                del self._accounts[name]
