import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.base import migrations, tensorfile
from trainkeel.base.errors import InputError

keys = st.integers() | st.sampled_from(["tensor", "dict", "a/b", "a", "b", "0", ""])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
leaves |= st.lists(st.integers(0, 9)).map(torch.tensor) | st.just(torch.ones(2, 3).T)
trees = st.recursive(leaves, lambda t: st.lists(t) | st.tuples(t, t) | st.dictionaries(keys, t))


@given(trees)
def test_any_tree_comes_back_as_it_was(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.safetensors"
    tensorfile.dump("model", tree, path)
    assert repr(tensorfile.load("model", path)) == repr(tree)


def test_objects_are_never_pickled():
    with pytest.raises(TypeError, match="a/0 is a set"):
        tensorfile.dumps("model", {"a": [set()]})


def test_another_kind_and_a_newer_version_are_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setitem(migrations.STEPS, "model", [dict] * 99)
        tensorfile.dump("model", {}, tmp_path / "file")
    with pytest.raises(InputError, match="Upgrade trainkeel"):
        tensorfile.load("model", tmp_path / "file")
    with pytest.raises(InputError, match="not a trainkeel bundle"):
        tensorfile.load("bundle", tmp_path / "file")
