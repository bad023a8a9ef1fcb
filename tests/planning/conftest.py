import pytest

from intern_jax.errors import UserError
from intern_jax.mesh.virtual import virtual_h100s


@pytest.fixture(scope="session")
def cuda_plugin():
    try:
        virtual_h100s(1)
    except UserError as missing:
        pytest.skip(str(missing))
