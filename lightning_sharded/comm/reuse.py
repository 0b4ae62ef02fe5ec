"""A sweep's Trainers use the same process groups in turn, since each holds sockets and threads.

Two models never share a mesh in this way. A rank that calls one of them alone would be served the
weights of the other.
"""

import gc
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_sharded.comm.agreement import minimum
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.network import connecting

MESHES_BEFORE_COLLECTING = 4  # A full collection of garbage takes longer than a new mesh.
_meshes: list[Mesh] = []


def mesh_for(user: object, layout: Layout, device: torch.device, timeout: timedelta | None) -> Mesh:
    """Return a mesh that nothing else uses, and that is kept while `user` lives. A collective."""
    wanted = dist.group.WORLD, layout, device, timeout
    fitting = [m for m in _meshes if (m.world.group, m.layout, m.device, m.timeout) == wanted]
    mesh = _unused_on_all_ranks(fitting)
    # All ranks collect, since each may have freed another mesh by itself.
    if mesh is None and len(fitting) >= MESHES_BEFORE_COLLECTING:
        gc.collect()
        mesh = _unused_on_all_ranks(fitting)
    if mesh is None:
        _wait_for_all_ranks()
        with connecting(layout.world_size):
            _meshes.append(mesh := Mesh(layout, device, timeout))
    mesh.before_reuse.close()
    mesh.users.add(user)
    return mesh


def never_reuse(mesh: Mesh) -> None:
    """Call it when the ranks have lost each other, after which the groups may be closed."""
    if mesh in _meshes:
        _meshes.remove(mesh)


def _wait_for_all_ranks() -> None:
    """A rank that has left its script ends a wait on a group, but not one for a new group."""
    if earlier := [mesh for mesh in _meshes if mesh.world.group is dist.group.WORLD]:
        minimum(torch.zeros(1, device="cpu"), earlier[-1].world.control)


def _unused_on_all_ranks(meshes: list[Mesh]) -> Mesh | None:
    if not meshes:
        return None
    own = torch.tensor([not mesh.users for mesh in meshes], dtype=torch.long, device="cpu")
    on_all = minimum(own, meshes[-1].world.control).tolist()
    return next((mesh for mesh, is_unused in zip(meshes, on_all, strict=True) if is_unused), None)
