"""The accumulation that a `global_batch_size` needs."""

from lightning_sharded.comm.layout import divisors


def accumulation_for(samples: int, batch_size: int, ranks: int, given: int = 1) -> int:
    """Return the micro-batches of an optimizer step.

    Args:
        samples: The `global_batch_size`.
        batch_size: The samples of one rank's micro-batch.
        ranks: The number of data-parallel ranks.
        given: The Trainer's own `accumulate_grad_batches`.

    Raises:
        ValueError: If the sizes do not fit, with those that would.
    """
    at_once = batch_size * ranks
    count, left_over = divmod(samples, at_once)
    if left_over:
        nearest = [each * at_once for each in (count, count + 1) if each]
        fixes = [f"global_batch_size={_either(nearest)}"]
        if samples % ranks == 0:
            fixes.append(f"batch_size={_either(divisors(samples // ranks))}")
        if samples % batch_size == 0:
            fixes.append(f"data_parallel_size={_either(divisors(samples // batch_size))}")
        raise ValueError(
            f"global_batch_size={samples} is not a multiple of the {at_once} samples that {ranks} "
            f"data-parallel ranks take with batch_size={batch_size}. Use {'; or '.join(fixes)}."
        )
    if given not in (1, count):
        raise ValueError(
            f"accumulate_grad_batches={given} conflicts with global_batch_size={samples}, which "
            f"needs {count} here. Leave accumulate_grad_batches out."
        )
    return count


def _either(sizes: list[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last
