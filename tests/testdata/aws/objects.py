"""Uses S3 through boto3, with the keys in the environment, and prints how payloads were signed.

usage: objects.py ENDPOINT [multipart]
"""

import io
import os
import sys
from typing import Any

import boto3
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config

BUCKET = "bucket"
payloads: set[str] = set()


def note_payload(request: AWSPreparedRequest, **_: object) -> None:
    value = request.headers["X-Amz-Content-SHA256"]
    text = value.decode() if isinstance(value, bytes) else value
    payloads.add("a hash" if len(text) == 64 else text)


def connect(**options: Any) -> Any:
    config = Config(retries={"total_max_attempts": 1}, read_timeout=300, connect_timeout=300, **options)
    client = boto3.client("s3", endpoint_url=sys.argv[1], region_name="us-east-1", config=config)
    client.meta.events.register("before-send", note_payload)
    return client


def round_trip(client: Any, key: str, data: bytes, **options: Any) -> None:
    client.put_object(Bucket=BUCKET, Key=key, Body=data, **options)
    assert client.get_object(Bucket=BUCKET, Key=key)["Body"].read() == data, key


def main() -> None:
    s3 = connect()
    key = "a folder/é+|%2F=&.txt"
    round_trip(s3, key, b"0123456789", Metadata={"note": "two  spaces"})
    assert s3.get_object(Bucket=BUCKET, Key=key, Range="bytes=2-4")["Body"].read() == b"234"
    listed = s3.list_objects_v2(Bucket=BUCKET, Prefix="a folder/é+")["Contents"]
    assert [entry["Key"] for entry in listed] == [key], listed
    s3.delete_objects(Bucket=BUCKET, Delete={"Objects": [{"Key": key}]})

    if "multipart" in sys.argv:
        round_trip(s3, "empty", b"")
        for signed in (True, False):
            plain = connect(request_checksum_calculation="when_required", s3={"payload_signing_enabled": signed})
            round_trip(plain, f"signed-{signed}", os.urandom(100_000))
        data, copy = os.urandom(17 << 20), io.BytesIO()
        s3.upload_fileobj(io.BytesIO(data), BUCKET, "large")
        s3.download_fileobj(BUCKET, "large", copy)
        assert copy.getvalue() == data
    print(*sorted(payloads), sep="\n")


if __name__ == "__main__":
    main()
