"""The strategy's own arguments, checked."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from lightning_sharded.engines.choice import ENGINES
from lightning_sharded.mesh import Layout, Size, check_size
from lightning_sharded.tensor_parallel.plan import Style
from lightning_sharded.tensor_parallel.sources import parse_user_plan


@dataclass(frozen=True)
class Settings:
    dp: Size
    tp: Size
    engine: str
    tp_plan: dict[str, Style]
    resident_bytes: int | Literal["auto"]
    timeout: timedelta | None

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        check_size("data_parallel_size", given["dp"])
        check_size("tensor_parallel_size", given["tp"])
        engine, budget, timeout = given["engine"], given["resident_bytes"], given["timeout"]
        spelled = str(engine).strip().lower()
        if spelled not in ENGINES:
            raise ValueError(
                f"engine={engine!r} is unknown. The engines are: {', '.join(ENGINES)}."
            )
        if budget != "auto" and (type(budget) is not int or budget < 0):
            raise ValueError(
                f'resident_bytes={budget!r} is no budget. Use bytes from 0 up, or "auto".'
            )
        if not isinstance(timeout, timedelta | None):
            raise TypeError(f"timeout={timeout!r} has no unit. Use timedelta(seconds={timeout}).")
        given.update(engine=spelled, tp_plan=parse_user_plan(given["tp_plan"]))
        return cls(**given)

    def require_as_sharded(
        self, earlier: "Settings", layout: Layout, earlier_layout: Layout
    ) -> None:
        """A model is sharded once. A later Trainer may leave `tp_plan` out, but not change it."""
        for name, now, then in (
            ("the layout", layout, earlier_layout),
            ("engine", self.engine, earlier.engine),
            ("tp_plan", self.tp_plan or earlier.tp_plan, earlier.tp_plan),
        ):
            if now != then:
                raise ValueError(
                    f"This model is already sharded, with {name} {then} and not {now}. Build the "
                    "model again and pass a checkpoint as ckpt_path."
                )
