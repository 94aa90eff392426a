"""Models as .npz files: named arrays and a JSON header, with no pickle. See docs/file-format.md."""

import dataclasses
import json
import os
import uuid
import zipfile
import zlib
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cemjax._backend.trees import cast
from cemjax.ensemble.model import Ensemble, Member, Shrinkage
from cemjax.ensemble.warp import Warp
from cemjax.model.columns import Flat, Names
from cemjax.model.components import Components
from cemjax.model.experts import Experts
from cemjax.model.gates import GATES
from cemjax.model.model import Model, check_shapes
from cemjax.model.whitening import Scaling, Whitening, split_shift

FORMAT, VERSION = "cemjax", 1

# The arrays of a file, by name, with a letter for each axis.
_WHITENING = {
    **{f"whitening.{side}.{part}": side for side in "xy" for part in ("origin", "offset", "scale")},
    "whitening.rotation": "xx",
}
_COMPONENTS = {
    "experts.coefficients": "myt",
    "experts.sharpness": "my",
    "experts.coupling": "myy",
    "gates.coefficients": "mf",
}
_ENSEMBLE = {
    **{f"members.components.{name}": "k" + axes for name, axes in _COMPONENTS.items()},
    "members.projection": "kxe",
    "log_weights": "w",
    "pull.agreement": "",
    "pull.contraction": "",
    "background": "yy",
    "warp.knots": "xn",
    "warp.slopes": "xs",
}
_ARRAYS = {"Model": _COMPONENTS | _WHITENING, "Ensemble": _ENSEMBLE | _WHITENING}

_ATTRIBUTES = {
    "rotation": "decorrelation",
    "sharpness": "log_diagonal",
    "coupling": "lower",
    "pull": "shrinkage",
}
"""Where the code's word differs from the file's. Renaming a field changes only this."""


def save(path: str | os.PathLike[str], model: Model | Ensemble) -> None:
    """Write `model`, or a batch of models, to exactly `path`.

    The file appears whole or not at all, so an interrupted save leaves any old one intact.
    """
    if not isinstance(model, Model | Ensemble):
        raise ValueError(
            f"model must be a Model or an Ensemble, such as result.model; got {type(model)}."
        )
    header = {
        "format": FORMAT,
        "version": VERSION,
        "kind": type(model).__name__,
        "flat": model.flat._asdict(),
        "names": model.names._asdict(),
    }
    arrays = {
        name: attrgetter(".".join(_ATTRIBUTES.get(word, word) for word in name.split(".")))(model)
        for name in _ARRAYS[type(model).__name__]
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            np.savez(file, header=json.dumps(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Model | Ensemble:
    """Read what `save` wrote. A float64 model stays float64 only if `jax_enable_x64` is on.

    Raises:
        ValueError: if the file is damaged, is not a cemjax model, or is from a newer release.
    """
    unreadable = KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                if header["format"] != FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                model = _assemble(header, archive) if header["version"] <= VERSION else None
        except (*unreadable, OSError, NotImplementedError) as error:
            raise ValueError(f"{path} is not a cemjax model, or is damaged: {error}") from error
    if model is None:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"{VERSION}. Upgrade cemjax."
        )
    return model


def _assemble(header: dict[str, Any], archive: Any) -> Model | Ensemble:
    axes = _ARRAYS[header["kind"]]
    arrays = {name: archive[name] for name in axes}
    if any(array.dtype not in (np.float32, np.float64) for array in arrays.values()):
        raise ValueError("its arrays are not floats")
    first = (0,) * (arrays["whitening.rotation"].ndim - 2)
    sizes = check_shapes(
        {name: array[first] for name, array in arrays.items()}, list(axes.values())
    )
    kinds = [kind for kind in GATES.values() if len(kind.terms(sizes["x"])[0]) == sizes["f"]]
    if sizes["t"] != sizes["x"] + 1 or not kinds:
        raise ValueError("its arrays disagree about the number of inputs")

    def under(prefix: str) -> list[np.ndarray]:
        return [array for name, array in arrays.items() if name.startswith(prefix)]

    def components(prefix: str) -> Components:
        gates = kinds[0](arrays[prefix + "gates.coefficients"], sizes["x"])
        return Components(Experts(*under(prefix + "experts.")), gates)

    x, y = (Scaling(*under(f"whitening.{side}.")) for side in "xy")
    whitening = Whitening(x, y, arrays["whitening.rotation"])
    model: Model | Ensemble
    if header["kind"] == "Model":
        model = Model(*components(""), whitening)
    else:
        members = Member(components("members.components."), arrays["members.projection"])
        shrinkage, warp = Shrinkage(*under("pull.")), Warp(*under("warp."))
        weights, background = arrays["log_weights"], arrays["background"]
        model = Ensemble(members, weights, shrinkage, background, whitening, warp)
    names = Names(**{side: given and tuple(given) for side, given in header["names"].items()})
    return dataclasses.replace(_placed(model), flat=Flat(**header["flat"]), names=names)


def _placed(model: Any) -> Any:
    """On the device. With x64 off that means float32, so float64 shifts are split anew."""
    dtype = jax.dtypes.canonicalize_dtype(model.whitening.decorrelation.dtype)
    if dtype != model.whitening.decorrelation.dtype:
        x, y = (split_shift(side.origin + side.offset, side.scale) for side in model.whitening[:2])
        model = dataclasses.replace(model, whitening=model.whitening._replace(x=x, y=y))
    return jax.device_put(cast(model, dtype))
