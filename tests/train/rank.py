"""The pydflash command, which also saves this rank's parameters after each step: rank.py FOLDER WORDS..."""

import os
import sys

import numpy as np
from torch.nn.utils import parameters_to_vector

from pydflash.cli import main
from pydflash.train.trainer import Trainer

real_step = Trainer.step


def step(trainer, *args):
    real_step(trainer, *args)
    np.save(
        f"{sys.argv[1]}/{os.environ['RANK']}.npy", parameters_to_vector(trainer.model.parameters()).detach()
    )


if __name__ == "__main__":
    Trainer.step = step
    sys.exit(main(sys.argv[2:]))
