"""A simulated GPU. gloo on the CPU forgives what CUDA and NCCL do not, and this does not either.

docs/simulated-device.md has its rules, and `test_rules.py` proves each with a seeded fault.
"""
