import os

# OpenMP reads this when it is loaded. Its idle threads would otherwise spin, and starve the servers under test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from browsers import open_checked_page
from customers import sample_customers
from deploy.tools import find_tool
from hypothesis import settings
from playwright.sync_api import sync_playwright
from servers import run_server
from synthetic import CLASS_NAMES, SyntheticClassifier, as_dataset

from relgraph.client import Client
from relgraph.core.runtime.devices import select_device
from relgraph.indexer.files import dataset
from relgraph.indexer.index import index

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_generator():
    return SyntheticClassifier()


@pytest.fixture(scope="session")
def training_rows(data_generator):
    return data_generator.sample_rows(3000, seed=100)


@pytest.fixture(scope="session")
def store(data_generator, training_rows, tmp_path_factory):
    """The directory of a store of `training_rows`, with model id "v1", class names and the row ids t0, t1, ...

    All tests share it, so a test that modifies a store must copy it.
    """
    store_directory = tmp_path_factory.mktemp("store") / "store"
    row_ids = [f"t{row_index}" for row_index in range(len(training_rows))]
    training_data = as_dataset(training_rows, classes=CLASS_NAMES, ids=row_ids)
    calibration_data = as_dataset(data_generator.sample_rows(2000, seed=101), classes=CLASS_NAMES)
    index(training_data, store_directory, calibration_data, model_id="v1")
    return store_directory


@pytest.fixture(scope="session")
def table_store(tmp_path_factory):
    """The directory of a store of a table, which all tests share too."""
    store_directory = tmp_path_factory.mktemp("table") / "store"
    index(dataset(*sample_customers(6000)), store_directory, hold_out=0.3)
    return store_directory


@pytest.fixture
def later_customers():
    """Their ids, counters and time stamps are far beyond those of the rows in `table_store`."""
    return sample_customers(1000, seed=1, first_number=500_000)


@pytest.fixture
def server(store, tmp_path):
    with run_server(store, tmp_path / "state") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.target) as client:
        yield client


@pytest.fixture(scope="module")
def accelerator():
    """A GPU if one is available, and otherwise a fake GPU device that runs on the CPU."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        yield select_device("cuda")
        return
    from fake_gpu import create_fake_gpu

    with create_fake_gpu() as device:
        yield device


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because an open Playwright runs an event loop in this thread, which would break asyncio tests."""
    chromium_path = find_tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def page(browser):
    """An offline page, since the report files must work without a network."""
    with open_checked_page(browser, offline=True) as page:
        yield page
