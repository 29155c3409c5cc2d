import boto3
import pytest
from hub import Hub
from moto.server import ThreadedMotoServer
from support import free_port


@pytest.fixture
def web(hub):
    with Hub(hub.root) as server:
        yield server


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    url = f"http://127.0.0.1:{port}"
    client = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="id", aws_secret_access_key="s3cret")
    client.create_bucket(Bucket="corpus")
    yield client, {"key": "id", "secret": "s3cret", "endpoint_url": url, "client_kwargs": {"region_name": "us-east-1"}}
    server.stop()
