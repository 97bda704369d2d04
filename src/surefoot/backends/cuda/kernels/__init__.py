"""The Triton kernels. The modules one level up lay out their data and launch them.

No kernel is specialized on the number of rows, and every offset that can pass 2**31 has 64 bits.
Code that uses an argument is compiled out if the argument is None.
"""
