"""DisTrO: peers trade a few DCT coefficients of their momentum, and all step by the sign of the mean.

Without torch: `settings`, `chunking` (how a shape is cut up) and `payload` (the bytes).
One tensor at a time: `compress` (gradient to result) and `aggregate` (results to weights).
A whole model: `optimizer`.
"""
