"""Generative models and their sampler. This package requires PyTorch, so it is imported lazily.

Time runs from 0 (noise) to 1 (clean image): the image at time t is t * clean + (1 - t) * noise.
Images are tensors of shape (batch, channels, height, width).
"""
