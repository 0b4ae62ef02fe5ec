"""Small user programs, made at random from everyday idioms: python -m tests.programs --help"""
