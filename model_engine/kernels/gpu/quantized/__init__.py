"""Products with quantised weights, which stay packed on the GPU.

A matrix takes one of two paths, which is fixed when it is packed:

- fp8 on a card with fp8 tensor cores is multiplied as it is, by inputs that are quantised to fp8 too.
- All else is widened to the activations' type in registers, on its way to the 16-bit tensor cores.
"""
