"""The networks of Mixing-AdaSIN (Kang et al. 2021), and their losses.

They work on slices of shape [slice, 3, y, x]: the two windows, and last the mask.
"""
