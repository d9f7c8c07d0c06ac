"""Calls one function of one adapter: PEER FUNCTION FOLDER. The arguments and the result are files in the folder."""

import gc
import importlib
import logging
import sys
import warnings
from pathlib import Path

import torch

from timing import KERNELS, use_kernels

name, function, folder = sys.argv[1:]
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
use_kernels(KERNELS[0])
try:
    adapter = importlib.import_module(f"peers.{name}")
except ModuleNotFoundError as error:
    sys.exit(f"{name} cannot run, as {error.name} is missing; `make peers` installs it.")
arguments = torch.load(Path(folder, "arguments"), weights_only=False)
gc.freeze()  # as the server does; kronfluence collects garbage several times a call
torch.manual_seed(0)
torch.save(getattr(adapter, function)(*arguments), Path(folder, "result"))
