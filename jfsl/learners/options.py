"""The `train` fields of a config. Importing this needs no JAX."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    method: str = ""
    backbone: str = "resnet18"  # Or conv4, or package.module:name.
    loss: str = ""  # package.module:name, in place of the method's.
    init: str = ""  # resnet18 for the ported weights, baseline for a first stage, or a run.
    pretrain_steps: int = 0
    size: int = 224
    resize: int = 256  # Before the centre crop; 0 sees whole images.
    aligned: bool = False  # Whether whole images are resized as in Meta-Dataset.
    augment: bool = True
    rotations: bool = False
    steps: int = -1  # Episodes or batches; -1 goes by epochs.
    epochs: int = 50
    batch_size: int = 16
    lr: float = 1e-3
    # Of each episode's own fit, in MAML, Meta-transfer and the Baselines. 0 is the published value.
    inner_steps: int = 0
    inner_lr: float = 0.0
    least_lr: float = 1e-4  # Meta-transfer's floor.
    backbone_lr_share: float = 1.0  # For Meta-transfer and FEAT.
    temperature: float = 64.0  # FEAT's, like the next two, which are for one shot and for more.
    auxiliary_temperature: tuple[float, ...] = (64.0, 32.0)
    beta: tuple[float, ...] = (0.01, 0.1)
    members: int = 20  # Of the ensemble in robust and robust_dist.
    precision: str = ""  # By default float32 on a CPU, and bfloat16 on an accelerator.
    check_every: int = 100
    valid_episodes: int = 100
    valid_share: float = 0.1
    test_share: float = 0.0
    test_on: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()  # Sets of layers, such as 7-12, to test in place of the output.
