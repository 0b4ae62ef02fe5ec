"""A checkpoint as one file, which all ranks write together and `torch.load` opens.

The file is the zip that `torch.save` would write. Each large tensor is a record of it, and is dealt
to one rank (`plan.py`). That rank collects the tensor's pieces (`collect.py`), and writes it at its
place (`write.py`). The first rank adds torch's pickle (`stock.py`), our own index (`index.py`) and
the zip's directory (`archive.py`). See docs/reference/checkpoint-format.md.
"""
