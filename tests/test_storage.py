import dataclasses
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from samples import random_parameters, wave

import cemjax
from cemjax import storage

FIXTURES = Path(__file__).parent / "fixtures"
X, Y = wave(200)
FRAME = pd.DataFrame(X + 1.7e9, columns=["température", "=a,'b'"])
MODEL = cemjax.initialize(0, FRAME, pd.Series(Y, name="y $"), 3, gate="linear", n_init=1)


@pytest.fixture
def path(tmp_path):
    cemjax.save(tmp_path / "model", MODEL)
    return tmp_path / "model"


def rewrite(path, header=None, **arrays):
    with np.load(path) as archive:
        contents = dict(archive)
    contents["header"] = json.dumps({**json.loads(contents["header"].item()), **(header or {})})
    with path.open("wb") as file:
        np.savez(file, **{**contents, **arrays})


def test_the_round_trip_is_exact(path):
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), MODEL)
    for model in (MODEL, batch, cemjax.load(FIXTURES / "ensemble-v1.npz")):
        cemjax.save(path, model)
        loaded = cemjax.load(path)
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, model)
        assert loaded.names == model.names
    assert [each.name for each in path.parent.iterdir()] == ["model"]


def test_a_loaded_model_checks_column_order(path):
    with pytest.raises(ValueError, match="another order"):
        cemjax.predict(cemjax.load(path), FRAME.iloc[:, ::-1])


def test_a_float64_model_keeps_its_shift_when_loaded_as_float32(path):
    with jax.enable_x64(True):
        model = cemjax.initialize(0, FRAME, Y, 3)
        cemjax.save(path, model)
        assert cemjax.load(path).gates.coefficients.dtype == np.float64
        expected = np.asarray(cemjax.log_prob(model, FRAME, Y))
    np.testing.assert_allclose(cemjax.log_prob(cemjax.load(path), FRAME, Y), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["model", "ensemble"])
def test_version_1_files_always_load(kind):
    """Never rewrite these files: they stand for those that users hold."""
    model = cemjax.load(FIXTURES / f"{kind}-v1.npz")
    recorded = json.loads((FIXTURES / "v1.json").read_text())
    assert model.names == (("speed", "load"), ("wear",))
    found = cemjax.log_prob(model, recorded["x"], recorded["y"])
    np.testing.assert_allclose(found, recorded[kind], atol=1e-4)


@pytest.mark.parametrize("kind", ["model", "ensemble"])
def test_version_2_files_always_load(kind):
    """Nor these, which have levels, gaps and a heap; one has heavy tails, and one a trend."""
    model = cemjax.load(FIXTURES / f"{kind}-v2.npz")
    recorded = json.loads((FIXTURES / "v2.json").read_text())
    assert model.input_names == ["site=b", "site missing", "load", "load missing"]
    p = cemjax.predict(model, pd.DataFrame(recorded["x"]))
    np.testing.assert_allclose(
        [p.log_prob(recorded["y"]), p.cdf(recorded["y"])], recorded[kind], atol=1e-3
    )


def test_an_index_out_of_range_is_refused(tmp_path):
    path = tmp_path / "ensemble.npz"
    path.write_bytes((FIXTURES / "ensemble-v2.npz").read_bytes())
    rewrite(path, kept=np.int32([0, 10**6]))
    with pytest.raises(ValueError, match="kept is out of range"):
        cemjax.load(path)


def test_a_variance_that_ran_away_in_version_1_spoils_no_query(tmp_path):
    path = tmp_path / "ensemble.npz"
    path.write_bytes((FIXTURES / "ensemble-v1.npz").read_bytes())
    name, x = (
        "members.components.experts.sharpness",
        json.loads((FIXTURES / "v1.json").read_text())["x"],
    )
    with np.load(path) as archive:
        sharpness = archive[name]
    sharpness[0, 0] = -51
    rewrite(path, **{name: sharpness})
    p = cemjax.predict(cemjax.load(path), x)
    np.testing.assert_allclose(p.cdf(p.quantile(0.5)), 0.5, atol=1e-4)
    assert p.std().max() < 10


def test_damaged_and_foreign_files_are_refused(path):
    whole = path.read_bytes()
    for contents in (b"", b"x,y\n1,2\n", whole[:-30], whole[:200] + b"\1\2\3" + whole[203:]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="not a cemjax model, or is damaged"):
            cemjax.load(path)
    path.write_bytes(whole)
    rewrite(path, **{"experts.sharpness": np.zeros((2, 1), np.float32)})
    with pytest.raises(ValueError, match="coupling must have shape"):
        cemjax.load(path)


def test_a_flipped_bit_is_refused_or_harmless(path, rng):
    # Entries longer than one read of zipfile's can be parsed before their checksum is reached.
    model = cemjax.Model.from_parameters(random_parameters(rng, n_components=400))
    cemjax.save(path, model)
    whole = path.read_bytes()
    header = whole.index(b"\x93NUMPY", whole.index(b"gates.coefficients"))
    spans = [(0, len(whole)), (header, header + 80), (whole.index(b"PK\1\2"), len(whole))]
    for bit in np.concatenate([rng.integers(8 * low, 8 * high, 300) for low, high in spans]):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            loaded = cemjax.load(path)
        except ValueError:
            continue
        jax.tree.map(np.testing.assert_array_equal, loaded, model)


def assert_refused_in_little_memory(path):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            cemjax.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(10**8,), (10**9, 10**9)])
def test_an_absurd_shape_allocates_nothing(path, shape):
    entry = io.BytesIO()
    declared = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(entry, declared)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("gates.coefficients.npy", entry.getvalue())
    assert_refused_in_little_memory(path)


def test_an_absurd_entry_size_allocates_nothing(path):
    whole = bytearray(path.read_bytes())
    sizes = whole.index(b"PK\1\2") + 20
    whole[sizes : sizes + 8] = 2 * (10**9).to_bytes(4, "little")
    path.write_bytes(whole)
    assert_refused_in_little_memory(path)


def test_an_absurd_number_of_inputs_allocates_nothing(path):
    wide = {f"whitening.x.{part}": np.ones(4000) for part in ("origin", "offset", "scale")}
    header = {"gate": "full", "names": {"x": None, "y": None}}
    rewrite(path, header, **wide, **{"whitening.rotation": np.ones((2, 4000))})
    assert_refused_in_little_memory(path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gates.coefficients", np.nan, "not finite"),
        ("experts.sharpness", -np.inf, "not finite"),
        ("whitening.x.scale", 0, "not positive"),
        ("whitening.y.scale", -1, "not positive"),
        ("whitening.y.scale", 1e60, "not finite in float32"),
    ],
)
def test_impossible_values_are_refused(path, name, value, message):
    with np.load(path) as archive:
        shape = archive[name].shape
    rewrite(path, **{name: np.full(shape, value, float)})
    with pytest.raises(ValueError, match=f"{name} is {message}"):
        cemjax.load(path)


def test_a_failed_fit_is_saved_only_in_a_batch(path):
    failed, before = jax.tree.map(lambda leaf: leaf * np.nan, MODEL), path.read_bytes()
    for model in (failed, dataclasses.replace(MODEL, names=MODEL.names._replace(x=("a",)))):
        with pytest.raises(ValueError, match="cannot be saved"):
            cemjax.save(path, model)
    assert path.read_bytes() == before
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), failed, MODEL)
    cemjax.save(path, batch)
    jax.tree.map(np.testing.assert_array_equal, cemjax.load(path), batch)


@pytest.mark.parametrize(
    "header",
    [
        *({"names": {"x": names, "y": None}} for names in (["a"], [], "ab", [1, 2])),
        *({"flat": {"x": flat, "y": True}} for flat in ("no", 0, None, True)),
    ],
    ids=str,
)
def test_a_malformed_header_is_refused(path, header):
    rewrite(path, header)
    with pytest.raises(ValueError, match=r"(names|flat)\.x must"):
        cemjax.load(path)


def test_a_newer_format_is_refused(path):
    rewrite(path, {"version": storage.VERSION + 1, "kind": "Forest"})
    with pytest.raises(ValueError, match="Upgrade cemjax"):
        cemjax.load(path)


@dataclasses.dataclass
class Touch:
    path: Path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_never_run(path):
    rewrite(path, **{"gates.coefficients": np.array([Touch(path.with_name("ran"))])})
    with pytest.raises(ValueError, match="damaged"):
        cemjax.load(path)
    assert not path.with_name("ran").exists()


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupt(file, **arrays):
        file.write(b"PK")
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cemjax.save(path, cemjax.Model.from_parameters(random_parameters(np.random.default_rng(0))))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
