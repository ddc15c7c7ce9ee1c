"""The unit of a job's work: some lines of the VCF, scored by every model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from trainkeel.genome.variants.scorers import Scorer
from trainkeel.genome.variants.vcf import LeftOut, Variant


class Listing(NamedTuple):
    """What a block's scores are of."""

    variants: list[Variant]
    #: For each row of scores, the index of its variant, and its gene if there are genes.
    rows: list[tuple[int, str | None]]
    left_out: list[LeftOut]
    #: The number of variants that have no gene in their window, and so no row.
    without_gene: int


class Block(NamedTuple):
    listing: Listing
    #: (rows, statistics, columns) in float32
    scores: np.ndarray


def score_block(items: Sequence[Variant | LeftOut], scorers: Sequence[Scorer]) -> Block:
    """Score each variant, as the mean over the models, and keep the order of the file."""
    # In the order of the genome, so that the alleles of one position come together.
    placed = sorted((item for item in items if isinstance(item, Variant)), key=lambda v: v[1:3])
    by_model = [{variant: scorer(variant) for variant in placed} for scorer in scorers]
    variants: list[Variant] = []
    rows, left_out, scores = [], [], []
    for item in items:
        if isinstance(item, LeftOut):
            left_out.append(item)
        elif genes := [row.gene for row in by_model[0][item]]:
            each = torch.stack([torch.stack([r.scores for r in own[item]]) for own in by_model])
            if (mean := each.mean(dim=0).float()).isfinite().all():
                rows += [(len(variants), gene) for gene in genes]
                variants.append(item)
                scores.append(mean.numpy())
            else:
                reason = "a score is not finite, as the log or the root of a negative prediction is"
                left_out.append(LeftOut(item.line, item.id, reason))
    listing = Listing(variants, rows, left_out, len(items) - len(variants) - len(left_out))
    return Block(listing, np.concatenate(scores) if scores else np.zeros(0, np.float32))
