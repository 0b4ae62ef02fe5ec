"""Reading a stream so that it resumes on any layout, with each sample once.

A stream is made of *parts*. Each is read from its start to its end by one loader worker, and gives
the same samples whoever reads it. So the position in an epoch is a count of samples for each part,
and another set of workers can take the parts over.

- `sources.py`, `hugging_face.py` and `litdata.py` say what the parts of a dataset are.
- `reader.py` runs in a worker. It reads parts (`part.py`), makes batches, and reports its progress.
- `tracker.py` runs on the rank. It deals the parts, and starts the workers for each pass.
  `tracked_pass.py` keeps a `Position` from their reports, and `takeover.py` deals saved ones anew.
- `loader.py` is what a loop iterates.
"""
