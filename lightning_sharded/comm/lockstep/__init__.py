"""The lockstep protocol, which keeps ranks from starting different collectives.

Ranks with distinct batches may take different branches, or run out of batches. So a rank names
each collective before it starts it. That is a *request*, and `protocol.py` handles it:

1. In a *round*, all ranks exchange their requests over the gloo control group.
2. The lowest request wins. The ranks that made it go ahead.
3. The others *serve* it: they take part in that gather or reduction, and then ask again.

A *barrier* is the highest request, so it wins only once every rank has arrived. If ranks arrive at
different places, all raise `RanksDiverged`.

A round costs a round trip. So a *pass* (forward, backward or an evaluation step) starts with a
barrier, where the ranks compare their cached schedules (`schedule.py`). A rank has three states:

    NEGOTIATING  Each request takes a round.
                 -> RECORDING or REPLAYING, at `begin_pass`.
    RECORDING    Each request takes a round, and is added to the schedule.
                 -> NEGOTIATING, at a barrier, or when ranks make different requests.
    REPLAYING    The last two passes were alike on all ranks, so their requests take no round.
                 -> RECORDING, when the schedule runs out.
                 -> NEGOTIATING, at any other request. The other ranks are not listening, so this
                    one first serves the rest of the schedule, with zeros for its gradients.

Replay is worth its code. With 1 ms for a round and 32 layers, it saves 94 rounds of a step, or a
sixth of a step of one second. The barriers that are left cost under 1% there, so all runs hold the
same ones, whatever hooks they have. `labels.py` lists them. Each comes before code that needs all
ranks, and after code of the user's that may have sent one rank elsewhere.

Rounds cross gloo on the host. So they never wait for the device, and the host can run ahead of it.

Tensor-parallel peers cannot serve each other, since each computes a part of one result. They have
a `Lockstep` of their own, which has only barriers, and mostly between steps. If one starts a
collective alone inside a step, `watchdog.py` finds that over `side_channel.py`, and all raise.

Context-parallel ranks are such peers too. They also shard weights together, so each of them takes
part in the other's rounds, and the watchdog compares those as well.
"""
