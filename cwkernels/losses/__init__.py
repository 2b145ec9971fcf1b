"""The statistics as functions.

Each takes x of shape [N, D] and returns a scalar, or [B, N, D] and returns [B]. The result is float64 for
float64 input and float32 for float32, bfloat16 and float16.
"""
