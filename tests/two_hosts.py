"""One of two processes that fit together, each holding only its own rows."""

import json
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from samples import wave

import cemjax

if __name__ == "__main__":
    port, process = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("data",))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    x, y = (
        jax.make_array_from_process_local_data(rows, own.astype(np.float32))
        for own in wave(1000, seed=process)
    )
    print(json.dumps(np.asarray(cemjax.fit(0, x, y, 4, n_init=1).history.objective).tolist()))
