import pytest
from genome_files import MODEL, TRAIN

from trainkeel.base.errors import InputError
from trainkeel.engine.resume import _setting_changes
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.upstream.params import from_baskerville
from trainkeel.registry.merge import assemble


def translated(*trunk, **keys):
    return from_baskerville({"seq_length": 28, "activation": "relu", "trunk": list(trunk)} | keys)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"name": "dense", "units": 2}, {"name": "final", "units": 2}),
        ({"name": "fpn_unet"}, {"name": "unet_conv", "upsample_conv": True}),
        ({"name": "conv_nac", "strides": 2}, {"name": "conv_nac", "stride": 2}),
        ({"name": "conv_nac", "bn_type": "sync"}, {"name": "conv_nac", "norm_type": "batch-sync"}),
        ({"name": "conv_nac", "batch_norm": False}, {"name": "conv_nac", "norm_type": None}),
        ({"name": "conv_block"}, {"name": "conv_block", "norm_gamma": "ones"}),
        (
            {"name": "conv_block", "bn_gamma": "zeros"},
            {"name": "conv_block", "norm_gamma": "zeros"},
        ),
        (
            {"name": "conv_tower", "residual": True},
            {"name": "conv_tower", "residual": True, "norm_gamma": "zeros"},
        ),
        ({"name": "transformer_tower", "adapter": "x", "latent": 8}, {"name": "transformer_tower"}),
    ],
)
def test_old_spellings(old, new):
    section = translated(old, head=[old], batch_norm=True)
    assert (section["trunk"], section["heads"]) == ([new], {"head": [new]})
    assert section["norm_type"] == "batch"
    assert "batch_norm" not in section


@pytest.mark.parametrize(("norm", "bins"), [({"batch_norm": True}, 1), ({"norm_type": "batch"}, 7)])
def test_valid_padding_reaches_a_conv_block_only_in_an_old_file(norm, bins):
    blocks = {"name": "conv_block", "pool_size": 4}, {"name": "conv_block", "kernel_size": 7}
    assert (
        SeqNN(translated(blocks[0], blocks[1] | {"padding": "valid"}, **norm)).geometry().bins
        == bins
    )


def test_blocks_inherit_the_models_padding():
    nac = {"name": "conv_nac", "kernel_size": 3}
    blocks = nac, nac | {"padding": "same"}, {"name": "Cropping1D"}
    assert SeqNN(translated(*blocks, padding="valid")).geometry().bins == 28 - 2 - 2


def test_two_kinds_of_norm_are_refused():
    with pytest.raises(InputError, match=r"batch_norm and model\.norm_type are both given"):
        translated({"name": "conv_nac"}, batch_norm=True, norm_type="layer")


@pytest.mark.parametrize(("newer", "epochs"), [({}, 7), ({"train_epochs_max": 3}, 3)])
def test_train_epochs_is_the_limit_unless_there_is_a_newer_key(newer, epochs):
    train = {"batch_size": 2, "train_epochs": 7} | newer
    config = assemble({"train": train, "model": MODEL | {"ensemble_rc": True}}, {})
    assert config.train.epochs == epochs


def test_saluki_is_refused_by_name():
    with pytest.raises(InputError, match="Saluki"):
        assemble({"train": TRAIN, "model": {"rnn_type": "gru", "heads": 2}}, {})


def test_a_key_that_a_block_has_gained_is_no_changed_setting():
    model = MODEL | {"trunk": [{"name": "conv_block"}]}
    config = assemble({"train": TRAIN, "model": model}, {})
    saved, present = config.stored(), config.stored()
    del saved["model"]["trunk"][0]["conv_padding"]
    assert not _setting_changes(saved, present, type(config))
    saved["model"]["trunk"][0]["kernel_size"] = 3
    assert _setting_changes(saved, present, type(config))
