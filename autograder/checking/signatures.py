"""How an answer fails a case, in a few numbers. Two answers with the same signatures behave alike."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from autograder.checking.verdict import Comparison, Finding

_SUMS = 16


@dataclass(frozen=True)
class Signature:
    """`form` is a digest of what must be equal, and `sums` of the values, which may differ by rounding."""

    form: int
    sums: tuple[float, ...] = ()
    tolerance: float = 0.0

    def matches(self, other: "Signature | None") -> bool:
        if other is None or (self.form, len(self.sums)) != (other.form, len(other.sums)):
            return False
        # Beside large values, a small one carries their rounding errors, which differ between processors.
        floor = self.tolerance * max([10.0, *map(abs, self.sums)]) / 50
        pairs = zip(self.sums, other.sums, strict=True)
        return all(math.isclose(a, b, rel_tol=self.tolerance, abs_tol=floor) for a, b in pairs)

    @property
    def is_telling(self) -> bool:
        """Many faults give the same error, the same shape or zeros. They do not give the same measured values."""
        return any(self.sums)


def _parts(value: object) -> Iterator[str | Tensor]:
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield str(key)
            yield from _parts(value[key])
    elif isinstance(value, list | tuple):
        yield f"{len(value)} items"
        for item in value:
            yield from _parts(item)
    elif isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_complex()):
        yield f"{tuple(value.shape)} {value.dtype}"
        yield value.detach().cpu().double().flatten()
    elif isinstance(value, Real) and not isinstance(value, int):
        yield torch.tensor([float(value)], dtype=torch.float64)
    else:
        yield repr(value) if isinstance(value, str | int) else type(value).__name__


def signature_of(finding: Finding | None, compared: Comparison | None) -> Signature | None:
    if finding is None:
        return None
    if compared is None:
        return Signature(zlib.crc32(finding.evidence.encode(errors="replace")))
    parts = list(_parts(compared.actual))
    values = torch.cat([torch.zeros(0, dtype=torch.float64), *(part for part in parts if isinstance(part, Tensor))])
    finite = values.isfinite()
    words = [compared.what, *(part for part in parts if isinstance(part, str))]
    words += [str((~finite).nonzero().tolist()), str(values[~finite].tolist())]
    # Unequal weights, so that the order of the values counts.
    pieces = values.where(finite, 0.0).chunk(_SUMS) if len(values) else ()
    sums = [float(piece @ torch.linspace(1, 2, len(piece), dtype=torch.float64)) for piece in pieces]
    form = zlib.crc32(" ".join(words).encode(errors="replace"))
    return Signature(form, tuple(sums), 1e-4 if compared.tolerance is None else max(compared.tolerance, 1e-6))
