"""The keys of `mace_run_train`, with its defaults. Each is applied, ignored or refused."""

import ast
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from trainkeel.base.settings import Names
from trainkeel.registry.upstream_keys import InputSection


def literal(value: object) -> object:
    """Read a list, a dict or None that is written as text, as on MACE's command line."""
    if isinstance(value, str) and len(value) < 100_000:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


Written = BeforeValidator(literal)
_STAGE_TWO = ("lr", *(f"{term}_weight" for term in ("energy", "forces", "virials", "stress")))


class Keys(InputSection):
    """A whole config, but for the keys that `MACEConfig` has under the same names."""

    aliases: ClassVar = {
        "stage_two": "swa",
        "start_stage_two": "start_swa",
        "foundation_filter_elements": "foundation_model_readout",
        **{f"stage_two_{key}": f"swa_{key}" for key in _STAGE_TWO},
    }
    # Output, speed and statistics that are measured anew; then the keys of refused features.
    ignored = """name work_dir log_dir model_dir checkpoints_dir results_dir downloads_dir log_level
        plot plot_frequency plot_interaction_e error_table skip_evaluate_heads multi_processed_test
        distributed launcher num_workers pin_memory keep_checkpoints save_all_checkpoints save_cpu
        restart_latest enable_cueq only_cueq cueq_conv_fusion enable_oeq compute_stress amsgrad
        wandb wandb_dir wandb_project wandb_entity wandb_name wandb_log_hypers head_key
        keep_isolated_atoms foundation_model_elements real_pt_data_ratio_threshold pt_valid_file
        pseudolabel_replay_compute_stress disallow_random_padding_pt
        dipole_key polarizability_key magmom_key magforces_key charges_key elec_temp_key
        total_spin_key total_charge_key dipole_weight polarizability_weight magforces_weight
        swa_dipole_weight stage_two_dipole_weight lora_rank lora_alpha
        beta1_schedulefree beta2_schedulefree warmup_steps_schedulefree"""
    unsupported: ClassVar = {
        **dict.fromkeys(("heads", "embedding_specs", "les_arguments", "mean", "std")),
        **dict.fromkeys(("lora", "lbfgs", "dry_run", "use_reduced_cg"), False),
        **dict.fromkeys(("compute_polarizability", "compute_atomic_dipole"), False),
        **dict.fromkeys(("use_embedding_readout", "compute_magforces"), False),
        **dict.fromkeys(("compute_forces", "foundation_model_readout"), True),
        "lr_params_factors": None,
        "foundation_model_kwargs": "{}",
        "weight_pt_head": 1,
        "subselect_pt": "random",
        "filter_type_pt": "None",
    }

    model: Literal["MACE", "ScaleShiftMACE"] = "MACE"
    seed: NonNegativeInt = 123
    device: str = "auto"
    default_dtype: Literal["float32", "float64"] = "float64"
    r_max: PositiveFloat = 5.0
    num_channels: PositiveInt | None = None
    max_L: int | None = Field(None, ge=0, le=6)
    compute_avg_num_neighbors: bool = True

    train_file: Names = Field([])
    valid_file: Annotated[Names | None, Written] = None
    valid_fraction: float = Field(0.1, ge=0, lt=1)
    test_file: Any = None
    test_dir: Any = None
    statistics_file: str | None = None
    atomic_numbers: Annotated[list[Annotated[int, Field(ge=1, le=118)]] | None, Written] = None
    E0s: Annotated[dict[int, float] | str | None, Written] = None
    energy_key: str | None = None
    forces_key: str | None = None
    stress_key: str | None = None
    virials_key: str | None = None
    config_type_weights: Annotated[dict[str, float], Written] = Field({})

    loss: Literal["weighted", "ef", "forces_only", "virials", "stress", "huber", "universal"] = (
        "weighted"
    )
    huber_delta: PositiveFloat = 0.01
    energy_weight: NonNegativeFloat = 1.0
    forces_weight: NonNegativeFloat = 100.0
    virials_weight: NonNegativeFloat = 1.0
    stress_weight: NonNegativeFloat = 1.0

    optimizer: Literal["adam", "adamw"] = "adam"
    lr: PositiveFloat = 0.01
    beta: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: Annotated[PositiveFloat | None, Written] = 10.0
    scheduler: Literal["ReduceLROnPlateau", "ExponentialLR"] = "ReduceLROnPlateau"
    lr_factor: float = Field(0.8, gt=0, lt=1)
    scheduler_patience: NonNegativeInt = 50
    lr_scheduler_gamma: float = Field(0.9993, gt=0, le=1)
    batch_size: PositiveInt = 10
    valid_batch_size: PositiveInt = 10
    max_num_epochs: PositiveInt = 2048
    patience: PositiveInt | None = None
    eval_interval: PositiveInt = 1
    ema: bool = False
    ema_decay: float = Field(0.99, gt=0, lt=1)

    swa: bool = False
    start_swa: PositiveInt | None = None
    swa_lr: PositiveFloat = 1e-3
    swa_energy_weight: NonNegativeFloat = 1000.0
    swa_forces_weight: NonNegativeFloat = 100.0
    swa_virials_weight: NonNegativeFloat = 10.0
    swa_stress_weight: NonNegativeFloat = 10.0

    foundation_model: str | None = None
    foundation_head: str | None = None
    freeze: NonNegativeInt | None = None
    multiheads_finetuning: bool = True
    force_mh_ft_lr: bool = False
    pt_train_file: str | None = None
    num_samples_pt: PositiveInt = 10_000
    pseudolabel_replay: bool = False
