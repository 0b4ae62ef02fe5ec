"""A simulated GPU. gloo on the CPU forgives what CUDA and NCCL do not, and this does not either.

docs/development/simulated-device.md has its rules. `test_rules.py` proves each with a seeded fault.
"""
