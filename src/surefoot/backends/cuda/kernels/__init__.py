"""Triton code alone. Each module's namesake one level up lays out its data and launches it.

No kernel is specialized on the number of rows, and every offset that can pass 2**31 has 64 bits.
An argument that is None leaves its part of a kernel out.
"""
