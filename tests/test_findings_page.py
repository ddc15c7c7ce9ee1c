"""docs/findings.md against the codes of both domains."""

import pytest
from support import documented_codes

from trainkeel.atoms.checks.codes import CODES as STRUCTURES
from trainkeel.genome.codes import CODES as GENOMES


@pytest.mark.parametrize(("data", "codes"), [("structures", STRUCTURES), ("genomes", GENOMES)])
def test_the_table_has_every_code_with_its_action_and_no_other(data, codes):
    assert documented_codes(data) == codes
