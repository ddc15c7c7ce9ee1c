"""After an alarm: run things again until the evidence settles a verdict.

Nothing here changes the training state, except that gradients, buffers and the random state are
left as the last pass made them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from torch.nn.modules.batchnorm import _BatchNorm

from trainkeel.guard import policy
from trainkeel.guard.history import Alarm, History, Reading
from trainkeel.guard.learner import Learner, Moment, Pass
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
    #: Once the guard has acted: the positions in the batch that are still to be learnt from.
    remaining: Sequence[int] = ()

    def run(self, work: Work, *, scaled: bool = False) -> Pass:
        self.learner.rewind(self.start)
        # Batch norm cannot train on what is left of a batch, if that is a single sample.
        with self._frozen_statistics(len(work) == 1 < len(self.work)):
            return self.learner.backward(work, scaled=scaled)

    def passes(self, reading: Reading, alarm: Alarm, first: Reading) -> bool:
        """Whether a replay is free of the fault that the first pass had."""
        if alarm == "nonfinite" or not reading.finite:
            return reading.finite
        changed = self.history.times(first.loss, reading.loss) > 2 or first.norm > 2 * reading.norm
        return changed and not self.history.is_spike(reading)

    def operation(self, work: Work) -> str | None:
        """The operation that makes this batch's loss or gradient non-finite."""
        self.learner.rewind(self.start)
        trace = Trace(self.learner.model)
        # The trace only adds detail, and a model that cannot be traced must not end the run.
        with suppress(Exception), trace:
            self.learner.backward(work, scaled=False, trace=trace)
        return trace.operation

    def of_step(self, alarm: Alarm, first: Reading) -> Evidence:
        """The evidence on a step that was not finite, or that spiked."""
        self.learner.rewind(self.start)
        evidence = Evidence(alarm, poisoned=self.snapshots.poisoned())
        if evidence.poisoned:
            return evidence
        if self.passes(self.run(self.work).reading, alarm, first):
            evidence.repeats = False
            return evidence
        now = self._weigh_controls(evidence)
        if not evidence.controls_fail:
            self.find_culprits(evidence, now, first)
        # The plain path can be many times slower, so a sample that is merely hard never pays it.
        if self.work.has_fast_path and policy.verdict(evidence) != "kept":
            with self.work.plain():
                evidence.plain_passes = self.passes(self.run(self.work).reading, alarm, first)
        return evidence

    def of_trend(self, alarm: Alarm) -> Evidence:
        """The evidence on a divergence or a collapse."""
        evidence = Evidence(alarm, poisoned=self.snapshots.poisoned())
        if not evidence.poisoned:
            self._weigh_controls(evidence)
        return evidence

    def of_opener(self, first: Reading) -> Evidence:
        """The evidence on one of the first batches. The model must be in its initial state."""
        evidence = Evidence("spike" if first.finite else "nonfinite")
        controls = [self.run(control).reading for control in self.controls]
        evidence.control_loss = policy.typical(controls).loss
        self.find_culprits(evidence, controls, first)
        return evidence

    def _weigh_controls(self, evidence: Evidence) -> list[Reading]:
        now = [self.run(control).reading for control in self.controls]
        if not now:
            return now
        evidence.control_loss = policy.typical(now).loss
        if policy.look_ill(now, self.history, evidence.alarm):
            before = self._on(self.snapshots.safe, self.controls)
            evidence.control_loss_before = policy.typical(before).loss
            if not policy.typical(before).finite:
                evidence.start_passes = policy.typical(
                    self._on(self.snapshots.initial, self.controls)
                ).finite
                evidence.fails_on_both = not evidence.start_passes
            worse = policy.got_worse(now, before, self.history)
            evidence.controls_fail = worse or not policy.typical(now).finite
        return now

    def find_culprits(self, evidence: Evidence, controls: list[Reading], first: Reading) -> None:
        work, everyone = self.work, range(len(self.work))
        plainly_bad = [i for i in everyone if work.certain_diagnosis and work.diagnose(i)]
        # No sample's loss is more than the whole batch's sum.
        bound = Reading(self.history.lift(first.loss) * len(work), first.norm * len(work))
        if not plainly_bad and not policy.is_extreme(bound, controls, self.history):
            return
        if work.divisible and len(work) > 1:
            with suppress(RuntimeError, ValueError, IndexError):  # a model that needs company
                suspects = [work.take([i]) for i in everyone]
                extreme = self._extreme_on_both(evidence, suspects, blaming=True)
                culprits = sorted({*extreme, *plainly_bad})
                if evidence.fails_on_present_only or self._stands(evidence, culprits):
                    return
        if self._extreme_on_both(evidence, [work], blaming=False) or plainly_bad:
            evidence.culprits, evidence.whole_batch = list(everyone), len(work) > 1
        elif not first.finite and not evidence.fails_on_present_only:
            evidence.repeats = False  # it has passed after all

    def _extreme_on_both(
        self, evidence: Evidence, suspects: list[Work], blaming: bool
    ) -> list[int]:
        everyone = [*suspects, *self.controls]
        with self._frozen_statistics(blaming):
            now = [self.run(work).reading for work in everyone]
        controls = now[len(suspects) :]
        found = [
            i for i in range(len(suspects)) if policy.is_extreme(now[i], controls, self.history)
        ]
        if not found:
            return []
        again = [*(suspects[i] for i in found), *self.controls]
        before = self._on(self.snapshots.safe, again, blaming)
        controls = before[len(found) :]
        both = [
            i
            for i, reading in zip(found, before, strict=False)
            if policy.is_extreme(reading, controls, self.history)
        ]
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
            alone = [i for i in culprits if not self.run(self.work.take([i])).reading.finite]
            culprits = [i for i in culprits if i not in alone or self._fails(sorted([*rest, i]))]
        evidence.culprits = culprits
        return bool(culprits)

    def _fails(self, positions: list[int]) -> bool:
        return not self.run(self.work.take(positions)).reading.finite

    def _on(self, state: Snapshot, works: Sequence[Work], blaming: bool = False) -> list[Reading]:
        there = replace(self, start=self.start._replace(buffers=state["buffers"]))
        with self.snapshots.visiting(state), self._frozen_statistics(blaming):
            return [there.run(work).reading for work in works]

    @contextmanager
    def _frozen_statistics(self, frozen: bool) -> Iterator[None]:
        """Batch norm uses its stored statistics, so that one sample cannot infect another."""
        modules = self.learner.model.modules() if frozen else ()
        norms = [module for module in modules if isinstance(module, _BatchNorm) and module.training]
        for norm in norms:
            norm.training = False
        try:
            yield
        finally:
            for norm in norms:
                norm.training = True
