"""Between a model and the header and arrays of its file. See docs/file-format.md."""

import dataclasses
import itertools
import json
import math
from functools import reduce
from typing import Any

import jax
import numpy as np

from cemjax._backend.trees import cast
from cemjax.ensemble.guide import Guide, count_features
from cemjax.ensemble.model import Ensemble, Member, Shrinkage
from cemjax.ensemble.warp import Warp
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.experts import COVARIANCES
from cemjax.model.gates import GATES
from cemjax.model.model import Model, check_shapes
from cemjax.model.noise import LADDER
from cemjax.model.support import Link, Side, Support
from cemjax.model.whitening import Scaling, Whitening, reach_of, split_shift
from cemjax.tables.columns import Flat, InputColumns, Names
from cemjax.tables.schema import Levels, Numbers, Schema
from cemjax.trend.kernel import Kernel
from cemjax.trend.model import Trend
from cemjax.trend.neighbours import Neighbours
from cemjax.trend.smooth import Smooth
from cemjax.trend.tree import Tree

FORMAT, VERSION = "cemjax", 2

# The arrays of a file, by name, with a letter for each axis.
_WHITENING = {
    **{f"whitening.{side}.{part}": side for side in "xy" for part in ("origin", "offset", "scale")},
    "whitening.rotation": "zx",
    "whitening.gate_map": "gx",
    "whitening.gate_limit": "",
}
_COMPONENTS = {
    "experts.coefficients": "myt",
    "experts.sharpness": "oy",
    "experts.coupling": "oyy",
    "experts.tails": "mr",
    "gates.coefficients": "mf",
}
_LINK = {f"link.{side}.{part}": "y" for side in ("lower", "upper") for part in Side._fields}
_KERNEL = {"scales": "2x", "turn": "uu", "polynomial": "3", "line": ""}
_SMOOTH = {"centres": "xC", "heights": "yC", "line": "yl"}
_NEIGHBOURS = {
    "axes": "Ax",
    "tree.axes": "B",
    "tree.thresholds": "B",
    "near": "FP",
    "places": "FxL",
    "y": "FLy",
    "noise": "FL",
}


def _under(prefix: str, leading: str, arrays: dict[str, str]) -> dict[str, str]:
    return {f"{prefix}.{name}": leading + axes for name, axes in arrays.items()}


_GUIDE = {
    **_under("guide.trend.smooth", "S", _under("kernel", "", _KERNEL) | _SMOOTH),
    **_under("guide.trend.neighbours", "N", _under("kernel", "", _KERNEL) | _NEIGHBOURS),
    **_under("guide", "", {"shift": "X", "scale": "X", "blend": "2y", "low": "3", "high": "3"}),
    **_under("guide", "", {"edge": "", "noise": ""}),
}
_PULL = {"pull.agreement": "", "pull.contraction": ""}
_ENSEMBLE = {
    **_under("members.components", "k", _COMPONENTS),
    "members.view": "k",
    "members.closed": "kmd",
    "projections": "vDe",
    "kept": "c",
    "log_weights": "w",
    "background": "yy",
    "warp.knots": "xn",
    "warp.slopes": "xs",
}
_ARRAYS = {
    "Model": _COMPONENTS | {"closed": "mz", "aliases": "fa"} | _WHITENING | _LINK,
    "Ensemble": _ENSEMBLE | _GUIDE | _PULL | _WHITENING | _LINK,
}
_OPTIONAL = {"link": _LINK, "guide": _GUIDE, "pull": _PULL}
"""Arrays that are present if the header's entry of this name is true."""

_INDICES = {
    "members.view": "v",
    "kept": "km",
    "guide.trend.neighbours.tree.axes": "A",
    "guide.trend.neighbours.near": "F",
}
"""The arrays of integers, with the axes along which they count."""

_ATTRIBUTES = {
    "rotation": "decorrelation",
    "sharpness": "log_diagonal",
    "coupling": "lower",
    "pull": "shrinkage",
}
"""Where the code's word differs from the file's. Renaming a field changes only this."""

Arrays = dict[str, Any]


def describe(model: Model | Ensemble) -> tuple[str, Arrays]:
    """The header, as JSON, and the arrays. Raises at a model that `assemble` would refuse."""
    header = {
        "format": FORMAT,
        "version": VERSION,
        "kind": type(model).__name__,
        "gate": model.architecture.gates.kind,
        "covariance": model.architecture.experts.kind,
        "tails": "heavy" if model.architecture.heavy_tails else "gaussian",
        "inputs": model.architecture.columns._asdict(),
        "flat": model.flat._asdict(),
        "names": model.names._asdict(),
        "schema": model.schema and [coding._asdict() for coding in model.schema.codings],
        "link": model.link and _describe_link(model.link, model.n_outputs),
        "guide": getattr(model, "guide", None) is not None,
        "pull": getattr(model, "shrinkage", None) is not None,
    }
    text, arrays = json.dumps(header), _arrays_of(model)
    _checked(json.loads(text), arrays)
    _require_usable(arrays)
    return text, arrays


def _describe_link(link: Link, n_outputs: int) -> dict[str, Any]:
    """JSON has no infinity, so a bound that is absent is null."""
    arrays = zip(("low", "high", "step"), link.support.arrays(n_outputs))
    listed = {name: [v if np.isfinite(v) else None for v in a.tolist()] for name, a in arrays}
    return listed | {"censors": link.censors, "inferred": link.inferred}


def _schema_of(header: dict[str, Any]) -> Schema | None:
    def coding(entry: dict[str, Any]) -> Numbers | Levels:
        if "levels" not in entry:
            if not (np.isfinite(entry["typical"]) and isinstance(entry["has_gaps"], bool)):
                raise ValueError("a column of numbers needs a finite typical value")
            return Numbers(**entry)
        levels = entry["levels"]
        is_text = isinstance(levels, list) and all(isinstance(v, str | None) for v in levels)
        if not (is_text and 0 < len(set(levels)) == len(levels)):
            raise ValueError("a column's levels must be distinct strings")
        if entry["typical"] not in levels:
            raise ValueError("a column's typical level must be one of its levels")
        return Levels(entry["typical"], tuple(levels))

    if header["schema"] is None:
        return None
    return Schema(_tuples(header["names"])["x"], tuple(map(coding, header["schema"])))


def _arrays_of(model: Model | Ensemble) -> dict[str, Any]:
    def find(name: str) -> Any:
        words = (_ATTRIBUTES.get(word, word) for word in name.split("."))
        return reduce(
            lambda owner, word: None if owner is None else getattr(owner, word), words, model
        )

    arrays = {name: find(name) for name in _ARRAYS[type(model).__name__]}
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def _migrated(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """The contents of a file of any version, as the present version would hold them."""
    if header["version"] == 1:
        n_inputs = arrays["whitening.x.scale"].shape[-1]
        [n_terms] = (
            a.shape[-1] for name, a in arrays.items() if name.endswith("gates.coefficients")
        )
        gate = {1: "constant", 1 + n_inputs: "linear"}.get(n_terms, "full")
        header = header | {"gate": gate, "covariance": "full", "inputs": {}}
        header |= {"tails": "gaussian", "schema": None, "link": None, "guide": False}
        header["pull"] = header["kind"] == "Ensemble"
        owner, experts = ("", "experts.")
        if header["kind"] == "Ensemble":
            owner, experts = "members.", "members.components.experts."
            *batch, n_members, size, n_outputs = arrays[experts + "sharpness"].shape
            padding = [(0, 0)] * (len(batch) + 1) + [(n_outputs, 0), (0, 0)]
            arrays["projections"] = np.pad(arrays.pop("members.projection"), padding)
            for name, count in (("members.view", n_members), ("kept", n_members * size)):
                arrays[name] = np.tile(np.arange(count, dtype=np.int32), (*batch, 1))
        arrays[owner + "closed"] = np.zeros_like(arrays[experts + "coefficients"][..., 0, 1:])
        if header["kind"] == "Model":
            terms = arrays["gates.coefficients"][..., 0, :]
            arrays["aliases"] = np.zeros((*terms.shape, 3), terms.dtype)
        # The variance of an emptied expert could run away, and overflow every query.
        sharpness = arrays[experts + "sharpness"]
        ran_away = sharpness < -np.log(reach_of(np.dtype(np.float32)))
        arrays[experts + "sharpness"] = np.where(ran_away, 0, sharpness)
        arrays["whitening.gate_limit"] = np.full_like(arrays["whitening.y.scale"][..., 0], np.inf)
    return header, arrays


def _checked(header: dict[str, Any], arrays: Arrays) -> tuple[Architecture, Arrays]:
    """What the file describes, and its arrays in the order of `_ARRAYS`, if the two agree."""
    columns = InputColumns(**_tuples(header["inputs"]))
    kinds = (
        GATES[header["gate"]],
        COVARIANCES[header["covariance"]],
        columns,
        header["tails"] == "heavy",
    )
    absent = {name for key, names in _OPTIONAL.items() if not header[key] for name in names}
    axes = {
        name: letters
        for name, letters in _ARRAYS[header["kind"]].items()
        if name not in absent and (kinds[-1] or not name.endswith(".tails"))
    }
    if Architecture(0, 0, 0, *kinds).shares_inputs:
        del axes["whitening.gate_map"]
    arrays = {name: arrays[name] for name in axes}
    if any(
        array.dtype not in ((np.int32,) if name in _INDICES else (np.float32, np.float64))
        for name, array in arrays.items()
    ):
        raise ValueError("its arrays are not floats, or its indices not integers")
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
    n_features = count_features(sizes["y"]) * bool(header["guide"])
    own = architecture._replace(
        n_inputs=n_features + sizes["x"]
    )  # of the members, if there are any
    expected = {
        "z": len(for_experts),
        "d": own.n_inputs,
        "D": own.n_inputs + sizes["y"],
        "t": len(for_experts) + n_features + 1,
        "f": own.n_gate_terms,
        "2": 2,
        "3": 3,
        "X": 2 * sizes["x"],
        "l": sizes["x"] + 1,
        "u": sizes.get("u") and sizes["x"],
        "F": 1 << sizes.get("B", 0).bit_length(),
        "o": 1 if header["covariance"] == "tied" else sizes["m"],
        "a": 3,
        "r": len(LADDER),
        "e": 2 * sizes["x"] + 1 + (n_features and n_features + sizes["y"]),
        "w": sizes.get("k", 0) + 1,
        "n": sizes.get("s", 0) + 1,
    }
    if any(sizes.get(axis, size) != size for axis, size in expected.items()):
        raise ValueError("its arrays disagree about the number of inputs or components")
    for name in _INDICES.keys() & arrays.keys():
        count = math.prod(sizes[axis] for axis in _INDICES[name])
        if ((arrays[name] < 0) | (arrays[name] >= count)).any():
            raise ValueError(f"{name} is out of range")
    return own, arrays


def _check_columns(header: dict[str, Any], sizes: dict[str, int]) -> None:
    """Raise unless what the header says of the columns fits arrays of these `sizes`."""

    def lists(value: Any, kind: type) -> bool:
        return isinstance(value, list) and all(type(each) is kind for each in value)

    widths = sizes | {"x": len(header["schema"])} if header["schema"] else sizes
    for side in "xy":
        flat, names, width = header["flat"][side], header["names"][side], widths[side]
        if not isinstance(flat, bool) or (flat and sizes[side] > 1):
            raise ValueError(f"flat.{side} must be a boolean, and false for several columns")
        if names is not None and not (lists(names, str) and len(names) == width):
            raise ValueError(f"names.{side} must list a string for each of {width} columns")
    if (schema := _schema_of(header)) and (
        len(schema.sources) != sizes["x"]
        or header["inputs"]["indicators"] not in ([], list(schema.indicators))
    ):
        raise ValueError("schema must describe each of the inputs")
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
        if not np.isfinite(array).all() and not name.endswith(".gate_limit"):
            raise ValueError(f"{name} is not finite in {array.dtype}")
        if name.endswith(("x.scale", "y.scale", ".gate_limit")) and not (array > 0).all():
            raise ValueError(f"{name} is not positive in {array.dtype}")


def _tuples(lists: dict[str, Any]) -> dict[str, Any]:
    return {name: None if each is None else tuple(each) for name, each in lists.items()}


def assemble(header: dict[str, Any], arrays: Arrays) -> Model | Ensemble:
    """The model that a file of any version up to the present one holds."""
    header, arrays = _migrated(header, arrays)
    architecture, arrays = _checked(header, arrays)

    def under(prefix: str) -> list[np.ndarray]:
        return [array for name, array in arrays.items() if name.startswith(prefix)]

    def components(prefix: str) -> Components:
        widths = architecture.n_gate_inputs, architecture.n_gate_indicators
        gates = architecture.gates(arrays[prefix + "gates.coefficients"], *widths)
        return Components(architecture.experts(*under(prefix + "experts.")), gates)

    x, y = (Scaling(*under(f"whitening.{side}.")) for side in "xy")
    maps = (arrays.get(f"whitening.{name}") for name in ("rotation", "gate_map", "gate_limit"))
    whitening = Whitening(x, y, *maps)
    model: Model | Ensemble
    if header["kind"] == "Model":
        model = Model(
            *components(""), whitening, arrays["closed"], arrays["aliases"], architecture.columns
        )
    else:
        members = Member(
            components("members.components."), arrays["members.view"], arrays["members.closed"]
        )
        model = Ensemble(
            members,
            arrays["projections"],
            arrays["log_weights"],
            arrays["background"],
            whitening,
            Warp(*under("warp.")),
            arrays["kept"],
            _guide(under("guide.")) if header["guide"] else None,
            Shrinkage(*under("pull.")) if header["pull"] else None,
            architecture.columns,
        )
    if stated := header["link"]:
        support = Support(stated["low"], stated["high"], stated["step"])
        support.arrays(architecture.n_outputs)  # for its check
        lower, upper = (Side(*under(f"link.{side}.")) for side in ("lower", "upper"))
        link = Link(lower, upper, support, bool(stated["censors"]), bool(stated["inferred"]))
        model = dataclasses.replace(model, link=link)
    with np.errstate(all="ignore"):
        model = _placed(model)
    _require_usable(_arrays_of(model))  # after the cast, which may overflow
    names = Names(**_tuples(header["names"]))
    return dataclasses.replace(
        model, flat=Flat(**header["flat"]), names=names, schema=_schema_of(header)
    )


def _guide(arrays: list[np.ndarray]) -> Guide:
    """From its arrays in the order of `_GUIDE`."""
    each = iter(arrays)

    def take(count: int) -> list[Any]:
        return list(itertools.islice(each, count))

    smooth = Smooth(Kernel(*take(4)), *take(3))
    neighbours = Neighbours(Kernel(*take(4)), next(each), Tree(*take(2)), *take(4))
    return Guide(Trend(smooth, neighbours), *each)


def _placed(model: Any) -> Any:
    """On the device. With x64 off that means float32, so float64 shifts are split anew."""
    dtype = jax.dtypes.canonicalize_dtype(model.whitening.decorrelation.dtype)
    if dtype != model.whitening.decorrelation.dtype:
        x, y = (split_shift(side.origin + side.offset, side.scale) for side in model.whitening[:2])
        model = dataclasses.replace(model, whitening=model.whitening._replace(x=x, y=y))
    return jax.device_put(cast(model, dtype))
