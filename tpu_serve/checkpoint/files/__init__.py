"""Finds a checkpoint's files and reads tensors from them.

`folder` finds the files, on disk or through `hub`. `contents` lists their tensors with `safetensors` or `converted`,
which each implement the `Tensor` class of `tensors`. `reading` merges the many small reads of a load into a few.
"""
