"""psd --metrics: what it counts, what Prometheus makes of it, and clients that misbehave."""

import contextlib
import json
import re
import socket
import time
import urllib.parse

import numpy as np
import pytest

import libworker
from harness import ROOT, counting, free_port, in_threads, wait_until
from harness.counting import SHAPES, count, finish_step, join, push_ones
from harness.metrics import (
    METRICS,
    Page,
    address_of,
    check_with_promtool,
    connect,
    page_with,
    request,
)

MODEL_BYTES = 4 * sum(int(np.prod(shape)) for shape in SHAPES)


def test_prometheus_scrapes_a_job_and_answers_the_manuals_queries(processes, tmp_path):
    shards = processes.shards(2, *METRICS, "--threads", 2, "--checkpoint-dir", "checkpoints")
    targets = [{"targets": [address_of(shard) for shard in shards]}]
    scrapes = {"job_name": "psd", "scrape_interval": "200ms", "static_configs": targets}
    rules = str(ROOT / "deploy/prometheus/alerts.yml")
    (tmp_path / "config").write_text(
        json.dumps({"scrape_configs": [scrapes], "rule_files": [rules]})
    )
    web = f"127.0.0.1:{free_port()}"
    prometheus = processes.start(
        *("prometheus", "--config.file=config", "--storage.tsdb.path=data"),
        f"--web.listen-address={web}",
    )

    def query(text):
        answer, body = request(web, "/api/v1/query?" + urllib.parse.urlencode({"query": text}))
        assert answer.status == 200, body
        results = json.loads(body)["data"]["result"]
        return {row["metric"].get("worker"): float(row["value"][1]) for row in results}

    options = {"workers": 2, "steps": 100}
    with (
        join(shards.servers, samples=3, transport="tcp", **options) as fast,
        join(shards.servers, samples=5, **options) as slow,
    ):
        for _ in range(10):
            count(fast, 1)
            time.sleep(0.05)
            count(slow, 1)
        finish_step(fast, slow)
        prometheus.wait_for("Server is ready")
        settled = time.time()
        wait_until(lambda: query(f"count(timestamp(psd_workers) > {settled})") == {None: 2}, "both")

        assert query("min(up)") == {None: 1}
        assert query("max(psd_job_step)") == query("psd_step_duration_seconds_count") == {None: 10}
        assert query("psd_worker_samples_total") == {"1": 33, "2": 55}
        assert query("min by (worker) (psd_worker_steps_total)") == {"1": 10, "2": 10}
        pushed = query("sum by (worker) (psd_worker_gradient_bytes_total)")
        assert pushed == {"1": 10 * MODEL_BYTES, "2": 10 * MODEL_BYTES}
        assert query("sum(psd_value_bytes_total)") == {None: 22 * MODEL_BYTES}
        assert query('count by (worker) (psd_worker_info{transport="socket"})') == {"1": 2}
        assert query("topk(1, psd_worker_waited_for_seconds_total)").keys() == {"2"}

        manual = (ROOT / "docs/monitoring.md").read_text()
        queries = re.search(r"```promql\n(.*?)```", manual, re.DOTALL)[1].split("\n\n")
        assert len(queries) > 5
        for text in queries:
            wait_until(lambda text=text: query(text), text)
        pages = [Page(shard) for shard in shards]
    for page in pages:
        check_with_promtool(page)
    written = set(re.findall(r"^# TYPE (\w+)", pages[0].text, re.MULTILINE))
    listed = set(re.findall(r"`((?:psd|process)_(?!table_|set_)\w+)`", manual))
    assert written == listed - {"psd_job", "psd_job_target_samples", "psd_checkpoint_step"}


def test_the_example_alerts_fire_on_their_faults_and_only_then(processes):
    processes.run("promtool", "check", "rules", ROOT / "deploy/prometheus/alerts.yml")
    processes.run("promtool", "test", "rules", ROOT / "tests/e2e/alerts_test.yml")


@pytest.mark.parametrize(
    "options",
    [{}, {"deterministic": True}, {"aggregate": 3}, {"mode": "async", "max_staleness": 1}],
    ids=str,
)
def test_a_wait_is_counted_while_it_lasts_and_only_for_the_one_awaited(processes, options):
    (shard,) = shards = processes.shards(1, *METRICS, "--threads", 2)
    with contextlib.ExitStack() as stack:
        slow, *others = (
            stack.enter_context(join(shards.servers, workers=3, **options)) for _ in range(3)
        )
        in_threads(*(worker.next_step for worker in (slow, *others)))
        began = time.monotonic()
        for worker in others:
            push_ones(worker)
        page_with(shard, lambda page: page.by_worker("waited_for_seconds_total")[1] > 0.05)
        before = Page(shard).by_worker("waited_for_seconds_total")
        page_with(shard, lambda p: p.by_worker("waited_for_seconds_total")[1] > before[1] + 0.1)
        push_ones(slow)
        finish_step(slow, *others)
        spent = time.monotonic() - began
        after, later = (Page(shard).by_worker("waited_for_seconds_total") for _ in range(2))
    assert after == later
    assert after[1] < spent
    assert (after[2], after[3]) == (before[2], before[3])


def test_a_step_time_leaves_out_the_wait_for_others(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    with join(shards.servers, workers=2) as fast, join(shards.servers, workers=2) as slow:
        for step in range(5):
            count(fast, 1)
            page_with(shard, lambda page, s=step: page.by_worker("steps_total")[1] > s)
            time.sleep(0.05)
            count(slow, 1)
        finish_step(fast, slow)
        page = Page(shard)
    assert page.by_worker("step_duration_seconds_count") == {1: 4, 2: 4}
    seconds = page.by_worker("step_duration_seconds_sum")
    assert seconds[2] - seconds[1] >= 4 * 0.05
    assert seconds[2] - seconds[1] < page.by_worker("waited_for_seconds_total")[2]


def test_abstaining_delivers_a_step_too(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    with join(shards.servers, workers=2) as partial, join(shards.servers, workers=2) as full:
        in_threads(partial.next_step, full.next_step)
        push_ones(partial, 1)
        partial.next_step()
        page = page_with(shard, lambda page: page.by_worker("waited_for_seconds_total")[2] > 0)
    assert page.by_worker("steps_total") == {1: 1, 2: 0}


def test_nobody_waits_for_a_backup_whose_gradient_is_dropped(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    options = {"workers": 2, "aggregate": 1}
    with join(shards.servers, **options) as fast, join(shards.servers, **options) as slow:
        in_threads(fast.next_step, slow.next_step)
        counting.values(slow)
        push_ones(fast)
        count(fast, 2)
        finish_step(fast)
        push_ones(slow)
        finish_step(slow)
        page = Page(shard)
    assert page.by_worker("waited_for_seconds_total") == {1: 0, 2: 0}
    assert page.by_worker("steps_total") == {1: 3, 2: 0}
    assert page.by_worker("dropped_gradients_total", "late") == {1: 0, 2: 1}
    assert page.by_worker("staleness_updates_sum") == {1: 0, 2: 3}
    assert Page(shard)['psd_dropped_gradients_total{reason="late"}'] == 1


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_async_workers_have_staleness_and_no_waits(processes, transport):
    (shard,) = shards = processes.shards(1, *METRICS)
    options = {"mode": "async", "transport": transport}
    with join(shards.servers, **options) as fast, join(shards.servers, **options) as slow:
        finish_step(slow)
        count(fast, 7)
        finish_step(fast)
        push_ones(slow)
        finish_step(slow)
        page = Page(shard)
    assert page.by_worker("staleness_updates_sum") == {1: 0, 2: 7}
    assert page.by_worker("staleness_updates_count") == {1: 7, 2: 1}
    assert page.by_worker("steps_total") == {1: 7, 2: 1}
    assert page.by_worker("waited_for_seconds_total") == {1: 0, 2: 0}
    assert page["psd_step_duration_seconds_count"] == 8


def test_a_slow_link_shows_as_a_wait_for_its_worker(processes, network):
    server, near, far = network.hosts(3)
    far.shape(10)
    shards = processes.shards(1, hosts=[server])
    for host in (near, far):
        counting.start(processes, shards.servers, host, workers=2, step_s=0)
    processes.started[-1].wait_for("^step 12 ")
    status = processes.run("psctl", "status", "--json", "--ps", shards.servers, host=server)
    waits = {
        worker["address"].rpartition(":")[0]: worker["waited_for_seconds"]
        for worker in json.loads(status.stdout)["workers"]
    }
    assert waits[far.address] > 2 * waits[near.address]


def test_totals_outlive_workers_and_jobs(processes, tmp_path):
    (shard,) = shards = processes.shards(1, *METRICS, "--checkpoint-dir", "checkpoints")
    idle = Page(shard)
    assert idle['psd_job_state{state="idle"}'] == 1
    check_with_promtool(idle)
    with join(shards.servers) as worker:
        worker.next_step()
        worker.push(0, np.full(SHAPES[0], np.nan, np.float32))
        count(worker, 2)
        finish_step(worker)
        doomed = counting.start(processes, shards.servers)
        shard.wait_for("worker 2 .* joined")
        doomed.kill()
        shard.wait_for("is evicted")
        began = time.time()
        order = processes.start("psctl", "checkpoint", "--ps", shards.servers)
        wait_until(lambda: push_ones(worker) or finish_step(worker) or order.status == 0, "it")
        busy = page_with(shard, lambda page: "psd_checkpoint_step" in page)
        assert began - 0.01 < busy["psd_checkpoint_timestamp_seconds"] < time.time()
        (tmp_path / "checkpoints").rename(tmp_path / "gone")
        (tmp_path / "checkpoints").touch()
        with pytest.raises(libworker.UnstoredError):
            worker.finish()
    processes.run("psctl", "export", "out", "--ps", shards.servers)
    ended = page_with(shard, lambda page: page['psd_job_state{state="idle"}'])
    assert ended.keys() == idle.keys()
    assert all(ended[series] >= busy[series] for series in ended if "_total" in series)
    assert ended['psd_dropped_gradients_total{reason="not_finite"}'] == 1
    assert (ended["psd_joins_total"], ended["psd_evictions_total"]) == (2, 1)
    assert (ended["psd_checkpoints_written_total"], ended["psd_checkpoint_failures_total"]) == (
        1,
        1,
    )


def test_a_workers_name_stays_text(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    counting.start_named(processes, shards.servers, b'a"}\\\n\x1b\xff\xc2\x9b\xc3\xa9').wait_for(
        "step"
    )
    page = Page(shard)
    assert 'name="a\\"}\\\\????é pid ' in page.text
    check_with_promtool(page)


def exchange(address, data):
    with connect(address) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


def test_routes_and_methods(processes):
    address = address_of(processes.shards(1, *METRICS)[0])
    assert request(address, "/healthz?verbose")[1] == "ok\n"
    assert request(address, "/metrics")[0].headers["Content-Type"].startswith("text/plain; version")
    for path in ("/", "/metrics/", "/healthz" + "z" * 1000):
        assert request(address, path)[0].status == 404
    answer, _ = request(address, "/metrics", "POST")
    assert (answer.status, answer.headers["Allow"]) == (405, "GET, HEAD")
    for path in (b"/metrics", b"/healthz"):
        head = exchange(address, b"HEAD %s HTTP/1.1\r\n\r\n" % path)
        assert re.fullmatch(rb"HTTP/1.1 200 OK\r\n.*Length: [1-9].*\r\n\r\n", head, re.DOTALL)
    assert exchange(address, b"\x16\x03\x01 a TLS greeting").startswith(b"HTTP/1.1 400 ")
    huge = b"GET /metrics HTTP/1.1\r\nCookie: " + b"x" * 70000 + b"\r\n\r\n"
    assert exchange(address, huge).startswith(b"HTTP/1.1 431 ")
    with connect(address) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n":
            client.send(bytes([byte]))
            time.sleep(0.001)
        assert client.makefile("rb").read().endswith(b"\r\n\r\nok\n")


def test_bad_clients_keep_out_neither_scrapes_nor_the_job(processes):
    (shard,) = shards = processes.shards(1, *METRICS)
    address = address_of(shard)
    with join(shards.servers) as worker, contextlib.ExitStack() as stack:
        descriptors = shard.descriptors()
        for number in range(300):
            client = stack.enter_context(connect(address))
            with contextlib.suppress(ConnectionError):
                client.sendall((b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n")[number % 3])
        with connect(address) as client, pytest.raises(ConnectionError):  # noqa: PT012
            while True:
                client.sendall(b"x" * 65536)
        count(worker, 20)
        finish_step(worker)
        assert Page(shard)["psd_job_step"] == 20
        assert shard.descriptors() <= descriptors + 33
        worker.close()
        shard.stop()


def test_an_address_that_will_not_do_is_one_clear_error(processes):
    taken = address_of(processes.shards(1, *METRICS)[0])
    psd = ("psd", "--listen", "127.0.0.1:0", "--metrics")
    (line,) = processes.run(*psd, taken, expect=1).stderr.splitlines()
    assert f"cannot listen on {taken}: address already in use" in line
    assert line.endswith("choose another with --metrics")
    assert "--metrics: " in processes.run(*psd, "9500", expect=2).stderr
