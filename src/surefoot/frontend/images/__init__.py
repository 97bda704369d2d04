"""A request's images. `sources` gets their bytes, `decoding` their pixels, and `families` resizes
them as the model was trained. `pictures` joins those steps, and `prompts` places the result.
"""
