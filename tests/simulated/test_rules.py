"""Each rule of the simulated device catches a seeded fault, and lets the mended code pass."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.launch import results_of
from lightning_sharded.comm.agreement import close_groups

pytestmark = pytest.mark.simulated


def on_device(work, ranks=1):
    """Each rank's result of `work(device)`, where that is the module of the same name."""

    def scenario():
        from tests.simulated import device

        dist.init_process_group("strict")
        dist.barrier()
        return work(device)

    return results_of(ranks, scenario, seconds=60)


def ones():
    return torch.ones(4, device="sim")


# Each of these returns a CPU tensor of twos if it `is_careful`.


def read_from_another_stream(is_careful):
    with torch.sim.Stream() as side:
        made = ones()
    if is_careful:
        torch.sim.current_stream().wait_stream(side)
    return (made + 1).cpu()


def read_on_another_stream(is_careful):
    made, side = ones(), torch.sim.Stream()
    if is_careful:
        side.wait_stream(torch.sim.current_stream())
    with side:
        return (made + 1).cpu()


def wait_for_an_event(is_careful):
    with torch.sim.Stream() as side:
        too_early = side.record_event()
        made = ones()
        in_time = side.record_event()
    (in_time if is_careful else too_early).wait()
    return (made + 1).cpu()


def overwrite_an_input(is_careful):
    source, side = ones(), torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    with side:
        result = source + 1
    if is_careful:
        torch.sim.current_stream().wait_stream(side)
    source.zero_()
    torch.sim.synchronize()
    return result.cpu()


def free_an_input(is_careful):
    source, side = ones(), torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    with side:
        result = source + 1
    if is_careful:
        source.record_stream(side)
    del source
    ones()
    torch.sim.synchronize()
    return result.cpu()


def read_fresh_memory(is_careful):
    return ((torch.zeros if is_careful else torch.empty)(4, device="sim") + 2).cpu()


def read_a_copy_to_the_host(is_careful):
    host = ones().to("cpu", non_blocking=True)
    if is_careful:
        torch.sim.current_stream().synchronize()
    return host + 1


def overwrite_pinned_memory(is_careful):
    host = torch.ones(4).pin_memory()
    copy = host.to("sim", non_blocking=True)
    if is_careful:
        torch.sim.synchronize()
    host.zero_()
    torch.sim.synchronize()
    return (copy + 1).cpu()


def read_a_collective(is_careful):
    total = ones()
    work = dist.all_reduce(total, async_op=True)
    if is_careful:
        work.wait()
    return total.cpu()


def wait_for_a_collective_on_another_stream(is_careful):
    total = ones()
    work = dist.all_reduce(total, async_op=True)
    with torch.sim.current_stream() if is_careful else torch.sim.Stream():
        work.wait()
    return total.cpu()


@pytest.mark.parametrize(
    "fault",
    [
        *(read_from_another_stream, read_on_another_stream, wait_for_an_event),
        *(overwrite_an_input, free_an_input, read_fresh_memory),
        *(read_a_copy_to_the_host, overwrite_pinned_memory),
        *(read_a_collective, wait_for_a_collective_on_another_stream),
    ],
)
def test_fault_gives_nan(fault):
    def work(device):
        return fault(is_careful=True), device.races(), fault(is_careful=False)

    for mended, races, faulty in on_device(work, ranks=2):
        assert mended.tolist() == [2] * 4 and not races
        assert faulty.isnan().all()


def test_race_is_named():
    def work(device):
        read_from_another_stream(is_careful=False)
        return device.races()

    # The group has taken stream 1.
    assert on_device(work) == [["aten::add on stream 0 did not wait for aten::fill_ on stream 2"]]


def test_what_a_gpu_refuses():
    def work(device):
        freed = ones()
        freed.untyped_storage().resize_(0)
        for message, fault in [
            ("same device", lambda: ones() + torch.ones(4)),
            ("same device", lambda: F.linear(ones(), torch.ones(4, 4))),
            ("same device", lambda: torch.cat([ones(), torch.ones(4)])),
            ("Use Tensor.cpu", lambda: ones().numpy()),
            ("was freed", lambda: freed + 1),
            ("generator", lambda: ones().normal_(generator=torch.Generator())),
            ("device type cpu", lambda: dist.all_reduce(torch.ones(4))),
            ("contiguous", lambda: dist.all_reduce(ones()[::2])),
            ("int16", lambda: dist.all_reduce(ones().short())),
        ]:
            with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
                fault()
        return (ones() + torch.tensor(1.0))[torch.tensor([0])].item()

    assert on_device(work, ranks=2) == [2, 2]


def test_memory_is_limited_and_differs_by_rank():
    def work(device):
        free, _ = torch.sim.mem_get_info()
        device.set_memory_limit(1000)
        held = torch.empty(200, device="sim")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(100, device="sim")
        del held
        return free, torch.empty(250, device="sim").nbytes

    (first, fits), (second, _) = on_device(work, ranks=2)
    assert first != second and fits == 1000


def test_device_has_its_own_generator_and_autograd_thread():
    def work(device):
        torch.manual_seed(0)
        on_host, state, threads = torch.get_rng_state(), torch.sim.get_rng_state(), []
        first, second = (F.dropout(torch.ones(64, device="sim")) for _ in range(2))
        assert torch.equal(torch.get_rng_state(), on_host) and not torch.equal(first, second)
        torch.sim.set_rng_state(state)
        assert torch.equal(F.dropout(torch.ones(64, device="sim")), first)
        leaf = ones().requires_grad_()
        leaf.register_hook(lambda _: threads.append(threading.current_thread()))
        leaf.sum().backward()
        return threads == [threading.main_thread()]

    assert on_device(work) == [False]


def test_waits_of_the_host_are_listed():
    def work(device):
        x = ones()
        with device.host_waits() as waits:
            dist.all_reduce((x + 1).mul_(2))
            torch.ones(4).to("sim", non_blocking=True)
            assert not waits
            x.sum().item(), x.cpu(), torch.ones(4).to("sim"), x.nonzero(), torch.sim.synchronize()
        return [cause for cause, _ in waits]

    causes = ["aten::_local_scalar_dense", "copy", "copy", "aten::nonzero", "device"]
    assert on_device(work, ranks=2) == [causes] * 2


def test_abort_waits_for_the_collectives_of_other_groups_unless_all_are_closed_together():
    def work(device):
        idle, stuck, hosts = dist.new_group(), dist.new_group(), dist.new_group(backend="gloo")

        def wait_for_the_other_rank():
            with pytest.raises(RuntimeError):
                dist.all_reduce(ones(), group=stuck)

        if dist.get_rank() == 0:
            threading.Thread(target=wait_for_the_other_rank).start()
            while not device.native.collectives_in_progress():
                time.sleep(0.01)
            (alone := threading.Thread(target=idle.abort, daemon=True)).start()
            alone.join(0.2)
            assert alone.is_alive()
            close_groups([idle, stuck])
            alone.join()
        dist.barrier(hosts)

    on_device(work, ranks=2)
