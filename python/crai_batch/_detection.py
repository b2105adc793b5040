"""Detection in a single map."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from . import _native
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

PathLike: TypeAlias = str | os.PathLike[str]
Count: TypeAlias = int | str | Mapping[str, int]


class Detector:
    """Keeps a model loaded between calls. Any number of threads may use it at once."""

    def __init__(self, model: PathLike | None = None, *, device: str = "auto", threshold: float | None = None) -> None:
        """Load `model`, or the bundled one, on `device`: "auto", "cpu", "cuda" or "cuda:N"."""
        self._detector = _native.Detector(model, device, threshold)

    def detect(
        self,
        source: PathLike | ArrayLike,
        *,
        voxel_size: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        count: Count | None = None,
        antibody_models: PathLike | Sequence[PathLike] = (),
        antigen_model: PathLike | None = None,
    ) -> _native.DetectionResult:
        """Find the antibodies in a map file, or in an array that is indexed z, y, x.

        `voxel_size` is in Å: one value or, for an array, three in x, y, z order. An array requires it, and for a file
        it overrides the header. `origin` is the position in Å of an array's first voxel. `count` accepts that many
        candidates regardless of their scores, in total or for each kind, as in `{"fv": 2}`. The best of
        `antibody_models` is placed at each detection, and `antigen_model` is docked.
        """
        if isinstance(antibody_models, str | os.PathLike):
            antibody_models = [antibody_models]
        options = (format_count(count), antibody_models, antigen_model)
        voxel_sizes = None if voxel_size is None else _convert_triple("voxel_size", voxel_size)
        if isinstance(source, str | os.PathLike):
            if origin is not None or (voxel_sizes and len(set(voxel_sizes)) > 1):
                raise InvalidArgumentError("origin and a voxel_size for each axis apply only to an array")
            return self._detector.detect_file(source, voxel_sizes[0] if voxel_sizes else None, options)

        # Imported here, so that the command line starts without it.
        import numpy as np

        array = np.asarray(source)
        if array.ndim != 3 or array.dtype.kind not in "biuf":
            raise InvalidArgumentError(
                f"the array has shape {array.shape} and dtype {array.dtype}, expected three axes of real numbers"
            )
        if voxel_sizes is None:
            raise InvalidArgumentError("an array requires voxel_size, in Å")
        position = _convert_triple("origin", 0 if origin is None else origin)
        # The view drops an explicit byte order, which the native buffer check rejects even if it is the machine's.
        values = np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"]).view(np.float32)
        return self._detector.detect_array(values, voxel_sizes, position, options)


def detect(
    source: PathLike | ArrayLike,
    *,
    voxel_size: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    count: Count | None = None,
    antibody_models: PathLike | Sequence[PathLike] = (),
    antigen_model: PathLike | None = None,
) -> _native.DetectionResult:
    """Call `Detector.detect` with the bundled model, which stays loaded."""
    return _get_default_detector().detect(
        source,
        voxel_size=voxel_size,
        origin=origin,
        count=count,
        antibody_models=antibody_models,
        antigen_model=antigen_model,
    )


def format_count(count: Count | None) -> str | None:
    """Convert a total, or a count for each kind, to the syntax of `--count`."""
    if isinstance(count, Mapping):
        return ",".join(f"{kind}={number}" for kind, number in count.items())
    return None if count is None else str(count)


@functools.cache
def _get_default_detector() -> Detector:
    return Detector()


def _convert_triple(name: str, value: ArrayLike) -> list[float]:
    """Convert a number, three numbers, or the x, y, z record that mrcfile returns."""
    import numpy as np

    try:
        return [float(number) for number in np.broadcast_to(np.asarray(value).tolist(), 3)]
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{name} is {value!r}, expected one number or three") from None
