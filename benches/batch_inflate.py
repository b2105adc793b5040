"""Prints the seconds that a library takes only to inflate some files: LIBRARY CORES FILE..."""

import importlib
import sys
import time
from multiprocessing import Pool

MODULES = {"zlib-ng": "zlib_ng.zlib_ng", "isal": "isal.isal_zlib"}
# Small enough that Python reuses its output buffers, large enough that its own cost vanishes.
CHUNK = 1 << 15


def inflate(library: str, paths: list[str]) -> None:
    module = importlib.import_module(MODULES[library])
    for path in paths:
        state = module.decompressobj(31)
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(CHUNK):
                state.decompress(chunk)
        assert state.eof, path


def main() -> None:
    library, cores, paths = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
    # Processes, so that the peer never waits for Python's lock. They start before the clock does.
    with Pool(cores, inflate, (library, [])) as pool:
        pool.starmap(inflate, [(library, [])] * cores)
        start = time.perf_counter()
        pool.starmap(inflate, [(library, paths[core::cores]) for core in range(cores)], chunksize=1)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
