"""A set with copies as its operator sees it: psctl, metrics, and checkpoints on several disks."""

import json
import re
import shutil
import signal

import pytest

from harness import ROOT, counting, free_port, psctl, tallying, wait_until
from harness.metrics import METRICS, Page, address_of, check_with_promtool, page_with, request
from harness.sets import add_shard

COPIES = ("--copies", 2, "--threads", 1)
OWN_DISKS = ("--checkpoint-dir", "c{shard}")


def running(processes, count, *flags, start=counting.start, **options):
    shards = processes.shards(count, *flags)
    worker = start(processes, shards.servers, **options)
    worker.wait_for("^step 2 ")
    return shards, worker


def status_with(processes, servers, condition, *flags):
    def look():
        run = processes.run("psctl", "status", "--json", "--ps", servers, *flags, expect=None)
        status = json.loads(run.stdout or "{}")
        return status if status and condition(status) else None

    return wait_until(look, "the status", pause_s=0.05)


def owners(status):
    return [shard["address"] for shard in status["shards"]]


def checkpoint(processes, servers):
    return int(processes.run("psctl", "checkpoint", "--ps", servers).wait_for(r"step (\d+)")[1])


def goes_on(worker):
    worker.wait_for(r"^step \d+ ", count=worker.stdout.count("\n") + 3)


def test_any_one_disk_may_go(processes, tmp_path):
    shards, worker = running(processes, 3, *COPIES, *OWN_DISKS, start=tallying.start)
    steps = [checkpoint(processes, shards.servers) for _ in range(4)]
    wait_until(lambda: len(list(tmp_path.glob("c?/*.safetensors"))) == 12, "older files to go")
    for process in (*shards, worker):
        process.freeze()
    for process in (*shards, worker):
        process.kill()
    copies = {}
    for file in tmp_path.glob("c?/*"):
        copies.setdefault(file.name, []).append(file.read_bytes())
    assert all(len(each) == 2 and each[0] == each[1] for each in copies.values())
    for left in (("c0", "c1"), ("c0", "c2"), ("c1", "c2")):
        assert tallying.step_of(tallying.export(processes, "--from", *left)) == steps[-1]

    shutil.rmtree(tmp_path / "c0")
    shards = processes.shards(3, *COPIES, *OWN_DISKS)
    with tallying.join(shards.servers) as resumed:
        assert resumed.next_step().step == steps[-1]
        assert (resumed.peek_rows(0, tallying.KEYS) == tallying.rows_at(steps[-1])).all()


def test_shards_that_share_a_folder_prune_it_without_a_complaint(processes, state_folder):
    shards, _ = running(processes, 3, *COPIES, start=tallying.start, job="a/b")
    for _ in range(4):
        processes.run("psctl", "checkpoint", "--ps", shards.addresses[1], "--job", "a/b")
    wait_until(lambda: len(list(state_folder.glob("*/jobs/*/*.safetensors"))) == 6, "pruning")
    assert not any("warning" in shard.stderr or "error" in shard.stderr for shard in shards)


def test_one_live_member_is_enough_and_a_command_outlasts_a_loss(processes):
    shards, worker = running(processes, 3, *COPIES, *OWN_DISKS, step_s=0.02)
    (mute,) = stranger = processes.shards(1)
    mute.freeze()
    servers = f"{stranger.servers},127.0.0.1:{free_port()},{shards.addresses[2]}"
    watch = processes.start("psctl", "status", "--watch", "--json", "--ps", servers)
    status = json.loads(
        processes.run("psctl", "status", "--json", "--ps", servers, timeout_s=4).stdout
    )
    assert (status["state"], owners(status)) == ("running", shards.addresses)
    assert status["step"] > 0
    members = status["set"]["members"]
    assert [member["owns"] for member in members] == [[0], [1], [2]]
    assert [member["copies"] for member in members] == [[2], [0], [1]]
    watch.wait_for('"state":"running"')

    worker.freeze()  # so that both commands are under way when part 0 is lost
    commands = [
        processes.start("psctl", *words, "--ps", servers)
        for words in (["checkpoint"], ["export", "out"])
    ]
    status_with(processes, servers, lambda s: s["workers"][0]["silent_seconds"] > 0.2)
    shards[0].kill()
    worker.thaw()
    for command in commands:
        command.wait()
    watch.wait_for(rf'"state":"running".*"absent":\["{shards.addresses[0]}"\]')
    moved = status_with(
        processes,
        servers,
        lambda s: (s["state"], len(s["shards"]), len(s["workers"])) == ("running", 2, 1),
    )
    assert "running" in processes.run("psctl", "jobs", "--ps", servers).stdout
    evicted = moved["workers"][0]["id"]
    processes.run("psctl", "evict", evicted, "--ps", servers)
    status_with(processes, servers, lambda s: any(w["id"] > evicted for w in s["workers"]))
    assert processes.run("psctl", "stop", "--ps", servers).stdout == "stopped 2 shards\n"
    for process in (worker, *shards[1:]):
        process.wait()


def test_the_status_and_the_metrics_say_what_has_one_copy(processes):
    shards, worker = running(processes, 2, *COPIES, *METRICS, job="x")
    page = Page(shards[1])
    assert page['psd_set_members{state="up"}'] == 2
    assert page['psd_set_single_parts{psd_job="x"}'] == 0
    assert page["psd_set_copy_memory_bytes"] > 0
    assert not any("psd_step_duration" in series for series in page)
    shards[0].kill()
    goes_on(worker)
    page = page_with(shards[1], lambda page: page['psd_set_exposed_seconds{psd_job="x"}'] > 0.1)
    check_with_promtool(page)
    assert page['psd_set_members{state="absent"}'] == page["psd_set_take_overs_total"] == 1
    assert any("psd_step_duration" in series for series in page)
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^# TYPE (psd_set_\w+)", page.text, re.MULTILINE)) == set(
        re.findall(r"`(psd_set_\w+)`", manual)
    )
    (job,) = psctl.status(processes, shards.servers, "--job", "x")["set"]["jobs"][-1:]
    assert job["single_parts"] == len(job["parts"])
    assert job["exposed_seconds"] > 0.1
    text = processes.run("psctl", "status", "--ps", shards.servers, "--job", "x").stdout
    assert re.search(r"^One copy: (\d) of \1 parts? of the job x, for \d+ s$", text, re.MULTILINE)
    assert re.search(rf"^{shards.addresses[0]} +absent$", text, re.MULTILINE)
    assert text.count("One copy") == 1
    unknown = processes.run("psctl", "status", "--ps", shards.servers, "--job", "y", expect=1)
    assert "of the job y" not in unknown.stdout


@pytest.mark.parametrize("copies", [1, 2])
def test_a_drained_shard_leaves_and_the_last_is_refused(processes, copies):
    shards, worker = running(processes, 2, "--copies", copies, "--threads", 1)
    assert ("set" in psctl.status(processes, shards.servers)) == (copies == 2)
    drain = processes.run("psctl", "drain", shards.addresses[0])
    assert drain.stdout == f"{shards.addresses[0]} has left the set; 1 shard remains\n"
    shards[0].wait()
    goes_on(worker)
    assert owners(psctl.status(processes, shards.servers)) == shards.addresses[1:]
    assert "last shard" in processes.run("psctl", "drain", shards.addresses[1], expect=1).stderr
    assert "--lost" in processes.run("psctl", "drain", shards.addresses[0], expect=1).stderr
    goes_on(worker)


def test_only_a_shard_that_did_not_take_its_leave_is_called_lost(processes):
    """With nothing to pass on, a shard drains and leaves in one motion, before any farewell."""
    flags = (*COPIES, "--checkpoint-dir", "none")
    founder = processes.shards(1, *flags)
    leaving, dying, staying = (add_shard(processes, founder.servers, *flags)[0] for _ in range(3))
    founder[0].wait_for("has joined the set", count=3)
    leaving.wait_for("is one of a set")
    leaving.send(signal.SIGTERM)
    for shard in (founder[0], dying, staying):
        assert shard.wait_for("psd: (.*); 3 remain")[1].endswith("has left the set")
    dying.kill()
    for shard in (founder[0], staying):
        shard.wait_for("warning: the shard at .* is lost; 2 remain")


def test_a_drain_founds_a_set_that_has_not_met(processes):
    shards = processes.shards(3, "--threads", 1)
    assert "must name all" in processes.run("psctl", "drain", shards.addresses[1], expect=1).stderr
    processes.run("psctl", "drain", shards.addresses[1], "--ps", shards.servers)
    shards[1].wait()
    assert processes.run("psctl", "jobs", "--ps", shards.servers).stdout == "no jobs\n"
    counting.start(processes, shards.servers, steps=3).wait().wait_for(r"done \[-3.0\]")
    assert processes.run("psctl", "stop", "--ps", shards.servers).stdout == "stopped 2 shards\n"


def test_without_a_majority_the_operator_has_the_last_word(processes):
    shards, worker = running(processes, 2, *COPIES, "--timeout", 1)
    first, second = shards.addresses
    lost = ("psctl", "drain", "--lost", first, "--ps", second)
    assert "still answers" in processes.run(*lost, expect=1).stderr
    shards[0].freeze()
    status = status_with(processes, second, lambda status: status["set"]["trouble"])
    assert f"psctl drain --lost {first}" in status["set"]["trouble"]
    unplaced = processes.run("psctl", "status", "--ps", second, "--job", "other", expect=1)
    assert "State: not placed" in unplaced.stdout
    assert "no majority" in unplaced.stdout
    assert "no majority" in processes.run("psctl", "checkpoint", "--ps", second, expect=1).stderr
    shards[0].kill()
    assert processes.run(*lost).stdout == f"the set has given {first} up; 1 shard remains\n"
    goes_on(worker)


def test_a_new_psd_at_the_address_is_no_bar_to_that_word(processes):
    shards, worker = running(processes, 2, *COPIES, "--timeout", 1)
    first, second = shards.addresses
    shards[0].freeze()
    status_with(processes, second, lambda status: status["set"]["trouble"])
    shards.restart(0)
    processes.run("psctl", "drain", "--lost", first, "--ps", shards.servers)
    goes_on(worker)
    shards[0].wait_for("one of a set of 2")


def test_a_vacant_part_is_shown_and_given_to_the_others(processes):
    shards, worker = running(processes, 3, "--threads", 1, "--checkpoint-dir", "c")
    processes.run("psctl", "drain", shards.addresses[2])
    checkpoint(processes, shards.servers)
    shards[1].kill()
    status_with(processes, shards.servers, lambda s: s["set"]["jobs"][0]["vacant_parts"])
    shown = processes.run("psctl", "status", "--ps", shards.servers, expect=1)
    assert "No copy: 1 of 2 parts of the job default" in shown.stdout
    assert f"psctl drain --lost {shards.addresses[1]}" in shown.stderr
    processes.run("psctl", "drain", "--lost", shards.addresses[1], "--ps", shards.servers)
    goes_on(worker)


def test_shards_with_the_same_list_found_one_set(processes):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(4)]
    flags = ("--join", ",".join(addresses[:3]), "--timeout", 2, *COPIES, *METRICS)

    def start(index):
        return processes.start("psd", "--listen", addresses[index], *flags)

    def readiness():
        answer, text = request(address_of(first), "/readyz")
        return answer.status, text

    first, *others = (start(index) for index in (0, 1, 3))
    first.wait_for("to let this shard into its set")
    assert readiness() == (503, "the shard is in no set yet\n")
    others.append(start(2))
    for shard in (first, *others):
        shard.wait_for("is one of a set of 4")
    wait_until(lambda: readiness() == (200, "ok\n"), "readiness")
    worker = counting.start(processes, addresses[3])
    worker.wait_for("^step 2 ")

    # All of the list start anew. They found nothing, since their set calls for them.
    for shard in (first, others[0], others[2]):
        shard.send(signal.SIGTERM)
        shard.wait()
    first, *_ = (start(index) for index in range(3))
    status_with(processes, addresses[3], lambda status: len(status["shards"]) == 4)
    goes_on(worker)


def test_an_observer_follows_a_take_over_and_moves(processes):
    shards, _ = running(processes, 3, *COPIES)
    with counting.join(shards.addresses[1], observer=True) as observer:

        def follow(members):
            status = status_with(processes, shards.servers, lambda s: len(s["shards"]) == members)
            while (step := observer.next_step().step) <= status["step"]:
                pass
            assert max(counting.values(observer)) <= -step

        follow(3)
        shards[0].kill()
        follow(2)
        add_shard(processes, shards.addresses[2], *COPIES)
        follow(3)
        processes.run("psctl", "drain", shards.addresses[1])
        follow(2)
