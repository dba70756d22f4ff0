"""Change one forest or several, all or not at all."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Concatenate

import numpy as np

from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.plans import Call, Plan
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._model.request import Changes


class Transaction:
    """Plans a request in each forest while predictions go on, and then commits them together.

    It is not a context manager, because an interrupt can land at the start of ``__exit__``, and
    would leave the locks held and the edit half done. `run` has no such gap.
    """

    def __init__(self, estimators: Iterable[FittedForest], request_id: object = None) -> None:
        self._started = time.perf_counter()
        self.request_id = as_request_id(request_id)
        # Once each, and in the order in which a fork locks them.
        parts = map(_Part, dict.fromkeys(estimators))
        self._parts = sorted(parts, key=lambda part: id(part.lock))
        self.applied: list[tuple[FittedForest, Plan]] = []

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def run[**Arguments, Result](
        self,
        work: Callable[Concatenate["Transaction", Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Return ``work(self, ...)``, which plans and commits. If this raises, nothing changed."""
        try:
            self._lock()
            result = work(self, *args, **kwargs)
            self._unlock()
            return result
        except BaseException:
            self._abort()
            raise

    @property
    def journal(self) -> Journal:
        """For changes to what stands around the forests, which are undone with theirs."""
        return self._parts[0].journal

    def carry_out(self, *calls: Call) -> Receipt:
        """The `work` of a transaction on one forest."""
        (receipt,) = self.carry_out_in_each({self._parts[0].estimator: calls})
        return receipt

    def carry_out_in_each(self, calls: Mapping[FittedForest, Sequence[Call]]) -> list[Receipt]:
        """Take each forest's calls in turn, and return one receipt for each forest.

        Every forest's first call is planned while predictions go on. They wait from the first edit
        to the end of the transaction, and so never see a part of it.
        """
        receipts: dict[_Part, list[Receipt]] = {part: [] for part in self._parts}
        for turn in range(max(map(len, calls.values()))):
            plans = {
                part: part.plan(calls[part.estimator][turn])
                for part in self._parts
                if turn < len(calls.get(part.estimator, ()))
            }
            for part, plan in plans.items():
                if plan.edit is not None:
                    part.lock.shut_out_readers()
            for part, plan in plans.items():
                receipts[part].append(self._receipt(part, plan, part.apply(plan)))
                self.applied.append((part.estimator, plan))
        return [self._chained(own) for own in receipts.values() if own]

    def _chained(self, receipts: list[Receipt]) -> Receipt:
        if len(receipts) == 1:
            return receipts[0]
        return Receipt.total(
            receipts,
            n_skipped=0,
            seconds=self.seconds,
            request_id=self.request_id,
            fingerprint_before=receipts[0].fingerprint_before,
            fingerprint_after=receipts[-1].fingerprint_after,
        )

    def _receipt(self, part: "_Part", plan: Plan, changes: Changes) -> Receipt:
        return Receipt(
            method=plan.method,
            guarantee=plan.guarantee,
            n_forgotten=plan.n_forgotten,
            n_learned=plan.n_learned,
            n_skipped=plan.skipped.n_skipped,
            skipped=plan.skipped.positions,
            rebuilt=plan.rebuilt,
            seconds=self.seconds,
            request_id=self.request_id,
            fingerprint_before=part.before.fingerprint,
            fingerprint_after=part.estimator._model.fingerprint,
            **changes,  # type: ignore[arg-type]
        )

    def _lock(self) -> None:
        for part in self._parts:
            part.lock.begin_request()

    def _unlock(self) -> None:
        for part in self._parts:
            part.lock.end_request()

    def _abort(self) -> None:
        """Undo everything, however often the user interrupts that too."""
        try:
            while any(part.journal for part in self._parts):
                with contextlib.suppress(KeyboardInterrupt):
                    self._lock()  # the failure may have come as the locks were released
                    for part in self._parts:
                        part.roll_back()
        finally:
            self._unlock()


class _Part:
    """One forest's share of a transaction."""

    def __init__(self, estimator: FittedForest) -> None:
        self.estimator = estimator
        self.settings = estimator._request_settings()
        self.lock = estimator._lock
        self.device = estimator._model.forest.device
        self.journal = Journal()
        self.before = self.after = estimator._model

    def plan(self, call: Call) -> Plan:
        self.before = self.after = self.estimator._model
        with self.device.active(waits=False):  # `apply` or `roll_back` follows
            return call.plan(self.estimator, self.before, self.settings, self.journal)

    def apply(self, plan: Plan) -> Changes:
        with self.device.active():
            if plan.edit is None:
                return {}
            model, changes = plan.apply(self.before, self.journal)
        if plan.is_request:
            done = plan.method, sorted(changes.items()), self.settings.as_text()
            model = model._replace(fingerprint=model.engine.fingerprint(model, done))
        self.after = model
        self.estimator._replace_model(self.after, self.journal)
        return changes

    def roll_back(self) -> None:
        current = self.estimator._model
        if current is not self.before and current is not self.after:
            # Another thread has built on the request since it ended, so it must stand.
            self.journal = Journal()
            return
        self.lock.shut_out_readers()
        with self.device.active():
            self.journal.roll_back()


def as_request_id(request_id: object) -> str | int | None:
    if isinstance(request_id, uuid.UUID):
        return str(request_id)
    if isinstance(request_id, np.integer):
        return int(request_id)
    if not isinstance(request_id, str | int | None):
        raise ValueError(f"request_id must be text, an int or a UUID, got {request_id!r}.")
    return request_id
