import pytest
from ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    pools = {size: Ranks(size) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.close()
