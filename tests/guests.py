"""Small forms of the hosted models, for the tests that have their packages."""

MACE = {
    "hidden_irreps": "4x0e+4x1o",
    "max_ell": 2,
    "correlation": 2,
    "radial_MLP": [8],
    "cutoff": 4.0,
}
_NET = {"rcut": 4.0, "rcut_smth": 1.0, "neuron": [4, 8]}
_REPINIT = {"rcut": 4.0, "rcut_smth": 1.0, "nsel": 30, "neuron": [4, 8], "axis_neuron": 2}
_REPFORMER = {"rcut": 3.2, "rcut_smth": 2.5, "nsel": 16, "nlayers": 2, "g1_dim": 8, "g2_dim": 4}
_REPFLOW = {"e_rcut": 4.0, "e_rcut_smth": 1.0, "e_sel": 30, "a_rcut": 3.2, "a_rcut_smth": 2.5}
_REPFLOW |= {
    "a_sel": 16,
    "nlayers": 2,
    "n_dim": 8,
    "e_dim": 4,
    "a_dim": 4,
    "smooth_edge_update": True,
}
DESCRIPTORS = {
    "dpa1": _NET | {"type": "se_atten_v2", "sel": 30, "attn": 8, "attn_layer": 1},
    "dpa2": {
        "type": "dpa2",
        "repinit": _REPINIT,
        "repformer": _REPFORMER | {"attn1_hidden": 4, "attn2_hidden": 4},
    },
    "dpa3": {"type": "dpa3", "repflow": _REPFLOW},
    "se_e3": _NET | {"type": "se_e3", "sel": [24, 24]},
    "hybrid": {
        "type": "hybrid",
        "list": [_NET | {"type": kind, "sel": [24, 24]} for kind in ("se_e2_a", "se_e2_r")],
    },
}


def network(name="dpa1", **fitting):
    return {"descriptor": DESCRIPTORS[name], "fitting_net": {"neuron": [8, 8], **fitting}}


#: The settings of a quick run of each.
SETTINGS = {
    "mace": {f"model.{key}": value for key, value in MACE.items()} | {"model.name": "mace"},
    "deepmd": {"model.name": "deepmd", "model.network": network()},
}
for _settings in SETTINGS.values():
    _settings |= {"train.batch_size": 2, "log.tensorboard": False}
