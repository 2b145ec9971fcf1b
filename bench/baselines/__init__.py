"""What users would run instead of cwkernels. Inputs are [N, D], on any device.

No baseline takes a coefficient from cwkernels, so a wrong coefficient there cannot cancel out in a check.
"""
