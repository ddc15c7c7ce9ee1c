"""After an alarm: run things again until the evidence settles a verdict.

Nothing here changes the training state, except that gradients, buffers and the random state are
left as the last pass made them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from trainkeel.guard import policy
from trainkeel.guard.history import Alarm, History, Reading
from trainkeel.guard.learner import FAILED, Learner, Moment, Pass
from trainkeel.guard.policy import Evidence
from trainkeel.guard.snapshots import Snapshot, Snapshots
from trainkeel.guard.trace import Trace
from trainkeel.guard.work import Work


@dataclass
class Replay:
    learner: Learner
    snapshots: Snapshots
    history: History
    work: Work
    controls: Sequence[Work]
    #: Buffers and random state from before the step, which every replay starts from.
    start: Moment
    whole_control: Work | None = None
    #: The error with which this loss meets a NaN, if it raises one.
    nan_error: type[Exception] | None = None

    def run(self, work: Work, *, scaled: bool = False) -> Pass:
        self.learner.rewind(self.start)
        # Batch norm cannot train on what is left of a batch, if that is a single sample.
        with self.learner.frozen_statistics(self.learner.is_lonely(work, self.work)):
            try:
                return self.learner.backward(work, scaled=scaled)
            except Exception as error:
                if type(error) is not self.nan_error:
                    raise
                return FAILED

    def operation(self, tries: int = 1) -> str | None:
        """The operation that makes the batch's loss or gradient non-finite."""
        for _ in range(tries):
            self.learner.rewind(self.start)
            trace = Trace(self.learner.model)
            try:
                with trace:
                    self.learner.backward(self.work, scaled=False, trace=trace)
            except Exception:  # a model that cannot be traced must not end the run
                return self._on_any_rank(trace.first_nan if self.nan_error else trace.operation)
            if operation := self._on_any_rank(trace.operation):
                return operation
        return None

    def _on_any_rank(self, operation: str | None) -> str | None:
        return next(filter(None, self.learner.ranks.gather(operation)), None)

    def of_step(self, first: Reading, tries: int) -> Evidence:
        """The evidence on a step that was not finite, or that spiked."""
        self.learner.rewind(self.start)
        evidence = Evidence("spike" if first.finite else "nonfinite", self.snapshots.poisoned())
        if evidence.poisoned:
            return evidence
        if any(self._passes(first) for _ in range(1 if first.finite else tries)):
            evidence.repeats = False
            return evidence
        now = self._weigh_controls(evidence)
        if not evidence.controls_fail:
            self._find_culprits(evidence, now, first)
        # The plain path can be many times slower, so a sample that is merely hard never pays it.
        if self.work.has_fast_path and policy.verdict(evidence) != "kept":
            with self.work.plain():
                evidence.plain_passes = self._passes(first)
        return evidence

    def of_trend(self, alarm: Alarm) -> Evidence:
        """The evidence on a divergence or a collapse."""
        evidence = Evidence(alarm, self.snapshots.poisoned())
        if not evidence.poisoned:
            self._weigh_controls(evidence)
        return evidence

    def of_leap(self) -> Evidence:
        """The evidence on the weights, soon after the learning rate has leapt."""
        evidence = Evidence("divergence")
        if now := self._try_controls(evidence):
            before = self._on(self.snapshots.pending or self.snapshots.safe, self.controls)
            evidence.control_loss_before = policy.typical(before).loss
            evidence.controls_fail = policy.lost_ground(
                now, before, self.history, self.work.is_linear
            )
        return evidence

    def of_opener(self, first: Reading) -> tuple[Evidence, Reading | None]:
        """On one of the first batches, with the model in its initial state; and a usual reading."""
        evidence = Evidence("spike" if first.finite else "nonfinite")
        controls = self._try_controls(evidence)
        self._find_culprits(evidence, controls, first)
        return evidence, policy.typical(controls) if controls else None

    def swollen(self, stored_statistics: bool) -> list[str]:
        """Those tensors that have leapt in size, if the controls do better with that undone."""
        self.learner.rewind(self.start)
        names, undone = self.snapshots.swollen()
        if not names:
            return []
        with self.learner.frozen_statistics(stored_statistics):
            now = self._try_controls(Evidence("spike"))
        if not now:
            return []
        present = policy.typical(now)
        without = policy.typical(self._on(undone, self.controls, stored_statistics))
        helps = without.finite and self.history.times(present.loss, without.loss) > 1.05
        return names if helps else []

    def _passes(self, first: Reading) -> bool:
        return policy.is_cured(self.run(self.work).reading, first, self.history)

    def _try_controls(self, evidence: Evidence) -> list[Reading]:
        """Any that the present loss cannot take, being of another task, are discarded."""
        found = []
        for control in self.controls:
            with suppress(Exception):
                found.append((control, self.run(control).reading))
        self.controls, readings = [work for work, _ in found], [reading for _, reading in found]
        evidence.control_loss = policy.typical(readings).loss if readings else None
        return readings

    def _weigh_controls(self, evidence: Evidence) -> list[Reading]:
        now = self._try_controls(evidence)
        if not now or not policy.look_ill(now, self.history, evidence.alarm):
            return now
        before = self._on(self.snapshots.safe, self.controls)
        evidence.control_loss_before = policy.typical(before).loss
        if not policy.typical(before).finite:
            at_start = policy.typical(self._on(self.snapshots.initial, self.controls))
            evidence.start_passes, evidence.fails_on_both = at_start.finite, not at_start.finite
        evidence.controls_fail = policy.got_worse(now, before, self._untrained(), self.history)
        if evidence.controls_fail:
            evidence.swollen = self.swollen(stored_statistics=False)
        return now

    def _find_culprits(self, evidence: Evidence, controls: list[Reading], first: Reading) -> None:
        work, everyone = self.work, range(len(self.work))
        plainly_bad = [i for i in everyone if work.certain_diagnosis and work.diagnose(i)]
        # No sample's loss is more than the whole batch's sum.
        bound = Reading(self.history.lift(first.loss) * len(work), first.norm * len(work))
        if not plainly_bad and not self._is_extreme(bound, controls):
            return
        if work.divisible and len(work) > 1:
            with suppress(Exception):  # some models cannot take a single sample
                suspects = [work.take([i]) for i in everyone]
                extreme = self._extreme_on_both(evidence, suspects, blaming=True)
                culprits = sorted({*extreme, *plainly_bad})
                if evidence.fails_on_present_only or self._stands(evidence, culprits):
                    return
        if not first.finite and self.whole_control and len(work) > 1:
            with suppress(Exception):
                if not self.run(self.whole_control).reading.finite:
                    evidence.controls_fail = True
                    (before,) = self._on(self.snapshots.safe, [self.whole_control])
                    evidence.fails_on_both = not before.finite
                    return
        if self._extreme_on_both(evidence, [work], blaming=False) or plainly_bad:
            evidence.culprits, evidence.whole_batch = list(everyone), len(work) > 1
        elif not first.finite and not evidence.fails_on_present_only:
            evidence.repeats = False  # it has passed after all

    def _is_extreme(self, sample: Reading, controls: Sequence[Reading]) -> bool:
        return policy.is_extreme(sample, controls, self.history, self.work.is_linear)

    def _extreme_on_both(
        self, evidence: Evidence, suspects: list[Work], blaming: bool
    ) -> list[int]:
        def extreme(readings: list[Reading], positions: Sequence[int]) -> list[int]:
            controls = readings[len(positions) :]
            pairs = zip(positions, readings, strict=False)
            return [i for i, reading in pairs if self._is_extreme(reading, controls)]

        with self.learner.frozen_statistics(blaming):
            now = [self.run(work).reading for work in (*suspects, *self.controls)]
        found = extreme(now, range(len(suspects)))
        if any(now[i].finite for i in found):
            scale = self._untrained(), self.history, self.work.is_linear
            found = [i for i in found if policy.is_beyond_hard(now[i], *scale)]
        if not found:
            return []
        again = [*(suspects[i] for i in found), *self.controls]
        both = extreme(self._on(self.snapshots.safe, again, blaming), found)
        evidence.fails_on_present_only = any(not now[i].finite for i in found if i not in both)
        evidence.culprit_loss = now[both[0]].loss if both else None
        return both

    def _stands(self, evidence: Evidence, culprits: list[int]) -> bool:
        """Blame stands if the rest of the batch passes, and fails again with each culprit."""
        rest = [i for i in range(len(self.work)) if i not in culprits]
        if not culprits:
            return evidence.alarm == "spike"
        if rest and self._fails(rest):
            return False
        if rest and evidence.alarm == "nonfinite" and len(culprits) > 1:
            # A sample can fail only for being alone: the mean over its masked labels is 0 / 0.
            culprits = [i for i in culprits if not self._fails([i]) or self._fails([*rest, i])]
        evidence.culprits = culprits
        return bool(culprits)

    def _fails(self, positions: list[int]) -> bool:
        return not self.run(self.work.take(sorted(positions))).reading.finite

    def _untrained(self) -> Reading | None:
        """What the controls give on a model that knows nothing: the natural scale of this loss.

        The initial state cannot tell, as it may have been trained elsewhere.
        """
        with suppress(Exception):
            usual = policy.informative(self._on(self.snapshots.faded(), self.controls))
            return usual if usual and usual.finite else None
        return None

    def _on(self, state: Snapshot, works: Sequence[Work], blaming: bool = False) -> list[Reading]:
        there = replace(self, start=self.start._replace(buffers=state["buffers"]))
        with self.snapshots.visiting(state), self.learner.frozen_statistics(blaming):
            return [there.run(work).reading for work in works]
