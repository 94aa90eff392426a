"""Models as .npz files: named arrays and a JSON header, with no pickle."""

import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cemjax._format import FORMAT, VERSION, Arrays, assemble, describe
from cemjax.ensemble.model import Ensemble
from cemjax.model.model import Model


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
    try:
        text, arrays = describe(model)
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
            model = assemble(header, arrays) if header["version"] <= VERSION else None
        except Exception as error:  # zipfile and NumPy raise a dozen kinds at damaged bytes
            raise ValueError(f"{path} is not a cemjax model, or is damaged: {error}") from error
    if model is None:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"{VERSION}. Upgrade cemjax."
        )
    return model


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
