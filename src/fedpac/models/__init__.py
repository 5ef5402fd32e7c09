"""Networks and their batched gradients.

Tensors here are [trial, view, width, record]. A *view* is one use of the network inside a trial: a
client during training, a round, or each local step of each round, during an attack.
A tensor that all views share has length 1 there. Records come last, because softmax and narrow
matrix products are several times faster that way.
"""
