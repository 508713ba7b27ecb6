"""Turns a checkpoint's files into weights on the devices.

A tensor passes through these modules in order. No weight is read before the last of them.

1. `description` reads config.json, the tensors' headers (with `files`) and the quantization config (with `formats`).
2. `matching` finds the tensors of each weight that the model declares, and checks their shapes and dtypes.
3. `stored` presents a matrix's tensors as values, scales and zero points, whatever their format.
4. `sources` chooses each weight's layout on the devices, and makes the tasks that fill a device's shard of it.
5. `loading` runs those tasks and hands the filled buffers to JAX.

`dummy` makes random weights in place of step 5, and `conversion` implements `tpu-serve convert`.
"""
