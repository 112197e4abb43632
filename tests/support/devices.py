"""Where the Triton tests run: on a GPU if there is one, else in the interpreter. Import it before Triton."""

import os

import torch

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
DEVICE = torch.device("cuda", 0) if GPUS else torch.device("cpu")
os.environ["TRITON_INTERPRET"] = "0" if GPUS else "1"

BFLOAT16 = torch.bfloat16 if GPUS else torch.float16  # the interpreter's products in bfloat16 are garbage
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(ours, theirs, dtype):
    torch.testing.assert_close(
        ours.float(), theirs.float(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
    )
