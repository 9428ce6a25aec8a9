"""Submitting jobs and reading their results, over the protocol."""

import json

from harness import wait_until

ENDLESS_LINE = {"prompt": [1, 2, 3], "max_tokens": 1_000_000, "ignore_eos": True}


def jsonl(lines):
    return "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines).encode()


def submit(client, lines, piece=1 << 20, **fields):
    """`lines` are the file's bytes, or a list of objects and strings."""
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    job = client.call("job.create", **fields)["job"]
    for offset in range(0, len(data), piece):
        client.call("job.append", job=job, offset=offset, data=data[offset : offset + piece])
    client.call("job.seal", job=job)
    return job


def await_job(client, job, condition=lambda state: "ended" in state):
    return wait_until(lambda: condition(state := client.call("job.get", job=job)) and state)


def results(client, job):
    return [json.loads(line) for page in client.pages("job.results", job=job) for line in page["results"]]


def run(client, lines, **options):
    job = submit(client, lines, **options)
    await_job(client, job)
    return results(client, job)


def body(record):
    assert record["error"] is None and record["response"]["status_code"] == 200, record
    return record["response"]["body"]


def answers(records):
    """What must not depend on when, or beside what, the lines ran."""
    return [
        (r["custom_id"], r["error"]["code"] if r["error"] else (body(r)["choices"], body(r)["usage"]["total_tokens"]))
        for r in records
    ]
