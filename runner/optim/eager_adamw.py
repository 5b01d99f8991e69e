"""torch's AdamW without the decorators that fence it off from `torch.compile`.

They import the compiler, which takes as long as importing torch, and we never compile an optimizer.
"""

from inspect import unwrap

import torch
from torch.optim import AdamW


class EagerAdamW(AdamW):
    add_param_group = unwrap(AdamW.add_param_group)
    state_dict = unwrap(AdamW.state_dict)
    load_state_dict = unwrap(AdamW.load_state_dict)
    step = torch.no_grad()(unwrap(AdamW.step))
