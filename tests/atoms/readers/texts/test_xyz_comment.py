import numpy as np
import pytest
from ase.io.extxyz import key_val_dict_to_str, key_val_str_to_dict
from hypothesis import example, given
from hypothesis import strategies as st

from trainkeel.atoms.readers.texts.xyz_comment import for_ase_writer, parse_value, split_comment

KEYS = st.from_regex(r"[a-z][a-z_]{0,6}", fullmatch=True)
NUMBERS = st.floats(-1e6, 1e6) | st.integers(-(10**9), 10**9)
ARRAYS = st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=7).map(np.array)
TEXTS = st.text("""abc XYZ'"\\=[]{},;:/é""", min_size=1).filter(lambda text: text == text.strip())


@given(st.dictionaries(KEYS, NUMBERS | ARRAYS | st.booleans(), min_size=1))
def test_what_ase_writes_is_read_as_ase_reads_it(info):
    line = key_val_dict_to_str(info)
    found = {key: parse_value(text) for key, text in split_comment(line).items()}
    np.testing.assert_equal(found, key_val_str_to_dict(line))


@given(TEXTS)
@example("YQ==")
def test_any_text_comes_back_and_swallows_no_key(text):
    line = key_val_dict_to_str({"before": 1, "note": for_ase_writer(text), "after": 2})
    assert split_comment(line) == {"before": "1", "note": text, "after": "2"}
    assert key_val_str_to_dict(line)["after"] == 2


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("note=", ""),
        ('note=""', ""),
        ("note=2'-deoxy", "2'-deoxy"),
        ("note='a b'", "a b"),
        ("note = x", "x"),
        ("note=C[N+](C)=O", "C[N+](C)=O"),
        ("note=[Na+].[Cl-]", "[Na+].[Cl-]"),
        ("note={111}<110>", "{111}<110>"),
        (r"note=C:\runs\1", r"C:\runs\1"),
    ],
)
def test_a_value_ends_before_the_next_key(written, value):
    found = split_comment(f'{written} energy=-1.5 pbc="T T F" other=5\'-end')
    assert found == {"note": value, "energy": "-1.5", "pbc": "T T F", "other": "5'-end"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[[1, 2], [3, 4.5]]", [1, 2, 3, 4.5]),
        ("1.5D-01", 0.15),
        ("[T, T, F]", [True, True, False]),
        ("1_000", "1_000"),
        ("_JSON [[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
        ('_JSON {"a": 1}', {"a": 1}),
    ],
)
def test_values(text, value):
    np.testing.assert_equal(parse_value(text), value)


def test_a_key_with_two_values_is_refused():
    assert split_comment("energy=1 energy=1") == {"energy": "1"}
    with pytest.raises(ValueError, match="energy is given as '1' and as '2'"):
        split_comment("energy=1 energy=2")
