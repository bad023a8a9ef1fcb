"""`python -m intern_jax.train` is `intern-jax train`."""

import sys

from intern_jax.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
