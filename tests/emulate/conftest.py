import logging
import urllib.request

import pytest

from unstall.emulate.config.workload import Storage, StorageOptions


@pytest.fixture(autouse=True)
def without_dlio_variables(monkeypatch):
    monkeypatch.delenv("DLIO_LOG_LEVEL", raising=False)
    monkeypatch.delenv("DFTRACER_ENABLE", raising=False)


@pytest.fixture(scope="session")
def s3():
    """Start an S3 server on loopback, and return the Storage of its bucket. Each test must use its own prefix."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("no_proxy", "127.0.0.1")
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        urllib.request.urlopen(urllib.request.Request(f"{address}/bucket", method="PUT")).close()
        options = StorageOptions(access_key_id="dummy-key", secret_access_key="dummy-secret", endpoint_url=address)
        yield Storage(storage_type="s3", storage_root="bucket", storage_options=options)
        server.stop()
