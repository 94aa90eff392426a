"""Models as .npz files: named arrays and a JSON header, with no pickle. See docs/file-format.md."""

import dataclasses
import io
import json
import os
import uuid
import zipfile
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cemjax._backend.trees import cast
from cemjax.ensemble.model import Ensemble, Member, Shrinkage
from cemjax.ensemble.warp import Warp
from cemjax.model.architecture import Architecture
from cemjax.model.columns import Flat, InputColumns, Names
from cemjax.model.components import Components
from cemjax.model.experts import COVARIANCES
from cemjax.model.gates import GATES
from cemjax.model.model import Model, check_shapes
from cemjax.model.whitening import Scaling, Whitening, split_shift

FORMAT, VERSION = "cemjax", 2

# The arrays of a file, by name, with a letter for each axis.
_WHITENING = {
    **{f"whitening.{side}.{part}": side for side in "xy" for part in ("origin", "offset", "scale")},
    "whitening.rotation": "zx",
    "whitening.gate_map": "gx",
}
_COMPONENTS = {
    "experts.coefficients": "myt",
    "experts.sharpness": "oy",
    "experts.coupling": "oyy",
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

Arrays = dict[str, np.ndarray]


def save(path: str | os.PathLike[str], model: Model | Ensemble) -> None:
    """Write `model`, or a batch of models, to exactly `path`.

    The file appears whole or not at all, so an interrupted save leaves any old one intact.

    Raises:
        ValueError: if `load` would refuse the file, as for one model that is not finite.
    """
    if not isinstance(model, Model | Ensemble):
        raise ValueError(
            f"model must be a Model or an Ensemble, such as result.model; got {type(model)}."
        )
    header = {
        "format": FORMAT,
        "version": VERSION,
        "kind": type(model).__name__,
        "gate": model.architecture.gates.kind,
        "covariance": model.architecture.experts.kind,
        "inputs": model.architecture.columns._asdict(),
        "flat": model.flat._asdict(),
        "names": model.names._asdict(),
    }
    text, arrays = json.dumps(header), _arrays_of(model)
    try:
        _checked(json.loads(text), arrays)
        _require_usable(arrays)
    except ValueError as error:
        raise ValueError(f"model cannot be saved: {error}") from error
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            np.savez(file, header=text, **arrays)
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
    with open(path, "rb") as file:
        try:
            arrays = _read_arrays(file)
            header = json.loads(arrays.pop("header").item())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            model = _assemble(*_migrated(header, arrays)) if header["version"] <= VERSION else None
        except Exception as error:  # zipfile and NumPy raise a dozen kinds at damaged bytes
            raise ValueError(f"{path} is not a cemjax model, or is damaged: {error}") from error
    if model is None:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"{VERSION}. Upgrade cemjax."
        )
    return model


def _arrays_of(model: Model | Ensemble) -> dict[str, Any]:
    arrays = {
        name: attrgetter(".".join(_ATTRIBUTES.get(word, word) for word in name.split(".")))(model)
        for name in _ARRAYS[type(model).__name__]
    }
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def _read_arrays(file: Any) -> Arrays:
    """Each entry is read to its end before it is parsed, since only then is its checksum tested."""
    with zipfile.ZipFile(file) as archive:
        if sum(each.compress_size for each in archive.infolist()) > os.fstat(file.fileno()).st_size:
            raise ValueError("its entries claim more bytes than it has")
        entries = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
    return {name: _parsed(entry) for name, entry in entries.items()}


def _parsed(entry: bytes) -> np.ndarray:
    """A view of a .npy file's bytes. NumPy's reader would first allocate any shape declared."""
    npy, stream = np.lib.format, io.BytesIO(entry)
    is_first = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    values = np.frombuffer(entry, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")


def _migrated(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """The contents of a file of any version, as the present version would hold them."""
    if header["version"] == 1:
        n_inputs = arrays["whitening.x.scale"].shape[-1]
        [n_terms] = (
            a.shape[-1] for name, a in arrays.items() if name.endswith("gates.coefficients")
        )
        gate = {1: "constant", 1 + n_inputs: "linear"}.get(n_terms, "full")
        header = header | {"gate": gate, "covariance": "full", "inputs": {}}
    return header, arrays


def _checked(header: dict[str, Any], arrays: Arrays) -> tuple[Architecture, Arrays]:
    """What the file describes, and its arrays in the order of `_ARRAYS`, if the two agree."""
    columns = InputColumns(**_tuples(header["inputs"]))
    kinds = GATES[header["gate"]], COVARIANCES[header["covariance"]], columns
    axes = dict(_ARRAYS[header["kind"]])
    if Architecture(0, 0, 0, *kinds).shares_inputs:
        del axes["whitening.gate_map"]
    arrays = {name: arrays[name] for name in axes}
    if any(array.dtype not in (np.float32, np.float64) for array in arrays.values()):
        raise ValueError("its arrays are not floats")
    batch_shape = arrays["whitening.rotation"].shape[:-2]
    if any(array.shape[: len(batch_shape)] != batch_shape for array in arrays.values()):
        raise ValueError("its arrays disagree about the size of the batch")
    first = {name: array[(0,) * len(batch_shape)] for name, array in arrays.items()}
    sizes = check_shapes(first, list(axes.values()))
    architecture = Architecture(sizes["m"], sizes["x"], sizes["y"], *kinds)
    if not min(sizes["m"], sizes["x"], sizes["y"]):
        raise ValueError("it has no components, inputs or outputs")
    _check_columns(header, sizes)
    for_experts, for_gates = columns.among(sizes["x"])
    # Listing the gates' terms takes the square of their inputs, which this map must first match.
    if sizes.get("g", sizes["z"]) != len(for_gates):
        raise ValueError("its arrays disagree about the number of the gates' inputs")
    expected = {
        "z": len(for_experts),
        "t": len(for_experts) + 1,
        "f": architecture.n_gate_terms,
        "o": 1 if header["covariance"] == "tied" else sizes["m"],
        "e": 2 * sizes["x"] + 1,
        "w": sizes.get("k", 0) + 1,
        "n": sizes.get("s", 0) + 1,
    }
    if any(sizes.get(axis, size) != size for axis, size in expected.items()):
        raise ValueError("its arrays disagree about the number of inputs or components")
    return architecture, arrays


def _check_columns(header: dict[str, Any], sizes: dict[str, int]) -> None:
    """Raise unless what the header says of the columns fits arrays of these `sizes`."""

    def lists(value: Any, kind: type) -> bool:
        return isinstance(value, list) and all(type(each) is kind for each in value)

    for side in "xy":
        flat, names, width = header["flat"][side], header["names"][side], sizes[side]
        if not isinstance(flat, bool) or (flat and width > 1):
            raise ValueError(f"flat.{side} must be a boolean, and false for several columns")
        if names is not None and not (lists(names, str) and len(names) == width):
            raise ValueError(f"names.{side} must list a string for each of {width} columns")
    for part, own in header["inputs"].items():
        if own is None:
            continue
        if not lists(own, int) or len(set(own) & set(range(sizes["x"]))) < len(own):
            raise ValueError(f"inputs.{part} must list distinct columns of x")


def _require_usable(arrays: Arrays) -> None:
    """Raise at values that no model has. A batch passes, since it may hold failed fits."""
    if arrays["whitening.rotation"].ndim > 2:
        return
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite in {array.dtype}")
        if name.endswith(".scale") and not (array > 0).all():
            raise ValueError(f"{name} is not positive in {array.dtype}")


def _tuples(lists: dict[str, Any]) -> dict[str, Any]:
    return {name: None if each is None else tuple(each) for name, each in lists.items()}


def _assemble(header: dict[str, Any], arrays: Arrays) -> Model | Ensemble:
    architecture, arrays = _checked(header, arrays)

    def under(prefix: str) -> list[np.ndarray]:
        return [array for name, array in arrays.items() if name.startswith(prefix)]

    def components(prefix: str) -> Components:
        gates = architecture.gates(
            arrays[prefix + "gates.coefficients"], architecture.n_gate_inputs
        )
        return Components(architecture.experts(*under(prefix + "experts.")), gates)

    x, y = (Scaling(*under(f"whitening.{side}.")) for side in "xy")
    whitening = Whitening(x, y, arrays["whitening.rotation"], arrays.get("whitening.gate_map"))
    model: Model | Ensemble
    if header["kind"] == "Model":
        model = Model(*components(""), whitening, architecture.columns)
    else:
        members = Member(components("members.components."), arrays["members.projection"])
        shrinkage, warp = Shrinkage(*under("pull.")), Warp(*under("warp."))
        weights, background = arrays["log_weights"], arrays["background"]
        model = Ensemble(members, weights, shrinkage, background, whitening, warp)
    with np.errstate(all="ignore"):
        model = _placed(model)
    _require_usable(_arrays_of(model))  # after the cast, which may overflow
    names = Names(**_tuples(header["names"]))
    return dataclasses.replace(model, flat=Flat(**header["flat"]), names=names)


def _placed(model: Any) -> Any:
    """On the device. With x64 off that means float32, so float64 shifts are split anew."""
    dtype = jax.dtypes.canonicalize_dtype(model.whitening.decorrelation.dtype)
    if dtype != model.whitening.decorrelation.dtype:
        x, y = (split_shift(side.origin + side.offset, side.scale) for side in model.whitening[:2])
        model = dataclasses.replace(model, whitening=model.whitening._replace(x=x, y=y))
    return jax.device_put(cast(model, dtype))
