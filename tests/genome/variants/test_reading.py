"""Seeded damage to a VCF and a GTF. Each line is read rightly, or is named."""

import random
from contextlib import suppress

import pytest

from trainkeel.base.errors import InputError
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.variants.genes import Genes
from trainkeel.genome.variants.vcf import Variant, read_variants
from trainkeel.genome.windows import Interval

JUNK = [
    "",
    ".",
    "0",
    "-3",
    "1e3",
    "9" * 30,
    "N",
    "<INS>",
    "A,",
    ",",
    "ÄC",
    "G]1:5]",
    '"',
    "chr9",
    " ",
]


@pytest.fixture
def genome(fasta, tmp_path):
    return Genome(fasta, Cache(str(tmp_path)))


def damaged(cells, chance):
    cells = [chance.choice(JUNK) if chance.random() < 0.15 else str(cell) for cell in cells]
    return "\t".join(cells[: chance.choice([3, 9, 9, 9])])


@pytest.mark.parametrize("seed", range(10))
def test_no_line_of_a_vcf_is_lost_and_no_variant_contradicts_the_genome(
    genome, bases, tmp_path, seed
):
    chance, lines = random.Random(seed), []
    for pos in chance.choices(range(1, 2001), k=100):
        alleles = bases[pos - 1 : pos + chance.randrange(3)], "".join(chance.choices("ACGT", k=2))
        lines.append(damaged(["chr1", pos, "id", *chance.sample(alleles, 2), ".", "PASS"], chance))
    (tmp_path / "v.vcf").write_text("\n".join(lines), encoding="utf-8")
    items = list(read_variants(tmp_path / "v.vcf", genome, 32))
    assert {item.line for item in items} == {n for n, line in enumerate(lines, 1) if line.strip()}
    variants = [item for item in items if isinstance(item, Variant)]
    assert len(variants) > 20
    assert all(bases.startswith(v.present, v.position - 1) and v.ref != v.alt for v in variants)


def test_a_damaged_gtf_is_refused_or_gives_bins_in_the_window(genome, tmp_path):
    chance, read = random.Random(0), 0
    for start in chance.choices(range(1, 300), k=300):
        cells = ["chr1", "x", "exon", start, start + 40, ".", "+", ".", 'gene_id "g"; level 2;']
        (tmp_path / "g.gtf").write_text(damaged(cells, chance), encoding="utf-8")
        with suppress(InputError):
            found = Genes(tmp_path / "g.gtf", genome, False).within(Interval("chr1", 64, 192), 8)
            assert all(0 <= bins.min() <= bins.max() < 16 for _, bins in found)
            read += len(found)
    assert read > 20
