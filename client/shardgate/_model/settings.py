"""The options that shape a limiter's decisions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Final, Literal, get_args

from shardgate_core.keys import check_namespace

from .validation import check_flag, check_number

OnUnavailable = Literal["block", "allow", "local"]
DEFAULT_WCU_PER_SECOND: Final = 1000


@dataclass(frozen=True)
class Settings:
    namespace: str = "default"
    timeout: float = 2.0
    on_unavailable: OnUnavailable = "block"
    local_fraction: float = 0.1
    config_cache_ttl: float = 10
    rejection_cache_ttl: float = 1.0
    speculative_writes: bool = True
    wcu_per_second: int = DEFAULT_WCU_PER_SECOND
    prepay_seconds: float = 0
    record_refusals: bool = True
    keep_leases_seconds: float = 86_400

    def __post_init__(self) -> None:
        check_namespace(self.namespace)
        if self.on_unavailable not in get_args(OnUnavailable):
            raise ValueError(
                f"on_unavailable must be 'block', 'allow' or 'local', not {self.on_unavailable!r}"
            )
        check_number("local_fraction", self.local_fraction, least=1e-6, most=1)
        check_number("config_cache_ttl", self.config_cache_ttl, most=86_400)
        check_number("rejection_cache_ttl", self.rejection_cache_ttl, most=86_400)
        check_flag("speculative_writes", self.speculative_writes)
        if not isinstance(check_number("wcu_per_second", self.wcu_per_second, least=1), int):
            raise TypeError(f"wcu_per_second must be a whole number, not {self.wcu_per_second!r}")
        check_number("prepay_seconds", self.prepay_seconds, most=60)
        check_flag("record_refusals", self.record_refusals)
        check_number("keep_leases_seconds", self.keep_leases_seconds, least=60, most=366 * 86_400)

    @cached_property
    def budget_seconds(self) -> float:
        """`timeout`, less the time that it takes to hand the answer back."""
        return self.timeout - min(0.05, self.timeout / 10)
