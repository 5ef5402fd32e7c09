"""Memory for large results, used again and again.

The allocator hands a block of over 32 MB back to the system at once. Faulting it in anew for the next round
takes twice as long as the product that fills it.
"""

import math
import threading
import weakref
from collections import deque

import torch
from torch import Tensor

_RECYCLED_BYTES = range(31 * 2**20, 256 * 2**20)
_thread = threading.local()


def recycled(like: Tensor, *shape: int) -> Tensor | None:
    """An empty tensor whose memory comes back to this thread once nothing views it. None where that does not pay."""
    size = math.prod(shape) * like.element_size()
    if size not in _RECYCLED_BYTES or not like.is_cpu or not torch.is_inference_mode_enabled():
        return None
    spare: deque[Tensor] = vars(_thread).setdefault("spare", deque(maxlen=2))
    if not spare or len(block := spare.pop()) < size:
        block = torch.empty(size, dtype=torch.uint8, device="cpu")
    lent = block[:size].numpy()  # It lives exactly as long as the storage made from it.
    weakref.finalize(lent, spare.append, block)
    return torch.from_numpy(lent).view(like.dtype).view(shape)
