"""Muon's matrix work, done once and on one rank, with the matrices dealt among the ranks.

The optimizer's own code runs on all ranks, unchanged, so any class will do:

1. A matrix product of sharded tensors, or a cast of one to 16 bits, is not computed. It is noted in
   a *job*, and its result is a `Pending` tensor with a shape alone. So is all that follows it.
2. An elementwise write of such a result to a sharded tensor, as the update of a weight, waits too.
3. At the end of the step, or when code needs a value that waits, `dealer.py` sends each job's
   inputs to one rank. All ranks compute their jobs at once, and send each other their shares.

Code that needs a job's values on all ranks gets them, and later steps are then not dealt.
"""
