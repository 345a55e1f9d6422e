"""`replay`: give the aggregator the batches that Lambda gave up on."""

import json
from typing import Any, Final

import typer
from botocore.exceptions import ClientError

from shardgate_core.errors import ConfigurationError

from . import output
from .options import ExitCode, Options, options_of

_INVOKE_SECONDS: Final = 90  # longer than the function may run


def replay(context: typer.Context) -> None:
    """Run the failed batches through the aggregator, and remove those that succeed."""
    options = options_of(context)
    function, bucket = (_parameter(options, name) for name in ("function-name", "failure-bucket"))
    s3, functions = options.client("s3"), options.client("lambda", timeout_seconds=_INVOKE_SECONDS)
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
    kept = {}
    with output.progress() as progress:
        for key in progress.track(keys):
            saved = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
            if reason := _run(functions, function, saved):
                kept[key] = reason
            else:
                s3.delete_object(Bucket=bucket, Key=key)
    for key, reason in kept.items():
        output.note(f"Kept s3://{bucket}/{key}: {reason}", "red")
    replayed = len(keys) - len(kept)
    options.report({"replayed": replayed, "kept": kept}, f"Replayed {replayed:,} of {len(keys):,}.")
    if kept:
        raise typer.Exit(ExitCode.FAILED)


def _parameter(options: Options, name: str) -> str:
    path = f"/shardgate/{options.table_name}/{name}"
    try:
        return str(options.client("ssm").get_parameter(Name=path)["Parameter"]["Value"])
    except ClientError as error:
        if error.response["Error"]["Code"] != "ParameterNotFound":
            raise
        raise ConfigurationError(
            f"there is no SSM parameter {path}: check the table's name and the region; only a "
            "stack with the aggregator saves failed batches"
        ) from None


def _run(functions: Any, function: str, saved: bytes) -> str | None:
    """Why the batch must be kept, if it must."""
    try:
        payload = json.loads(saved)["payload"]
        json.loads(payload)["Records"]
    except (ValueError, LookupError, TypeError):
        return "it is not a batch that Lambda saved"
    try:
        reply = functions.invoke(FunctionName=function, Payload=payload)
    except functions.exceptions.RequestTooLargeException as error:
        return str(error)
    answer = reply["Payload"].read()
    if "FunctionError" in reply or json.loads(answer) != {"batchItemFailures": []}:
        return f"the function answered {answer[:300].decode(errors='replace')}"
    return None
