"""What is done to a frame's pixels: specs, their geometry, and the code that carries them out.

Everything here is synchronous, and knows nothing of pipelines, devices or decoders.
"""
