import pytest
from hub import Hub
from support import free_port


@pytest.fixture
def web(hub):
    with Hub(hub.root) as server:
        yield server


@pytest.fixture(scope="module")
def bucket():
    import boto3  # here, since the environments of older releases run other tests of this folder without it
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    url = f"http://127.0.0.1:{port}"
    client = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="id", aws_secret_access_key="s3cret")
    client.create_bucket(Bucket="corpus")
    yield client, {"key": "id", "secret": "s3cret", "endpoint_url": url, "client_kwargs": {"region_name": "us-east-1"}}
    server.stop()
