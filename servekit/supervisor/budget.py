"""The server's memory budget: what `--memory` gives, or a share of the machine."""

from pydantic import BaseModel, ByteSize, TypeAdapter

from servekit.common.errors import UserError
from servekit.common.memory import MIB, machine_bytes
from servekit.runtime.messages import quote

_DEFAULT_SHARE = 0.75
FULL = 0.94  # of the budget; the rest is for batches that reserve nothing, and for the JVM
_LEAST_ALLOWANCE = 8 * MIB  # enough for a photo from the web
_SMALLEST = 256 * MIB  # the JVM and the workers' parent alone need about this much


class Budget(BaseModel):
    size: int  # models sleep to keep the server below this
    ceiling: int  # a model that needs more than this, with no other awake, is refused

    @classmethod
    def of(cls, written: str | None) -> "Budget":
        total = machine_bytes()
        if written is None:
            return cls(size=int(total * _DEFAULT_SHARE), ceiling=total)
        size = parse_budget(written)
        if size > total:
            raise UserError(
                f"--memory {written} is more than the {total // MIB:,} MiB that this machine or "
                "container has. Give less."
            )
        return cls(size=size, ceiling=size)

    def allowance(self, cores: int) -> int:
        """What a batch may take with no reservation, for its bodies and again for its pixels."""
        return max(_LEAST_ALLOWANCE, int((1 - FULL) * self.size / (2 * cores)))


def parse_budget(written: str) -> int:
    """K, M, G and T are powers of 1,024 however they are spelt, as in Java and Docker."""
    text = written.strip().lower().removesuffix("b").removesuffix("i")
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text if text.isdecimal() else f"{text}ib"))
    except ValueError:
        raise UserError(
            f"--memory can't be {quote(written)}. Write a size such as 3G or 800M."
        ) from None
    if size < _SMALLEST:
        raise UserError(
            f"--memory {written} is less than the server itself needs. Give at least 512M."
        )
    return size
