"""Where the cache keeps values: in a real Redis, on disk, or in the queue on their way there."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from leaveout.wire.errors import InvalidArgument
from leaveout_server.storage import cache as caching
from leaveout_server.storage import redis_cache
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.disk_cache import DiskCache
from redises import Redis, cluster
from servers import wait_until

SIZE = 100_000


def values(count, prefix="m:1:"):
    return {f"{prefix}{number}": os.urandom(SIZE) for number in range(count)}


def flush(cache):
    cache.drop("nothing:0:").result()


def write(cache, wanted):
    assert all(cache.put(name, data) for name, data in wanted.items())
    flush(cache)


def kept(cache, wanted):
    return [name for name, data in wanted.items() if cache.get(name) == data]


def files(folder):
    return list(folder.glob("leaveout-cache-*/*"))


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as redis:
        yield redis


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_UPKEEP_SECONDS", 0.05)
    monkeypatch.setattr(redis_cache, "_BACKOFF_SECONDS", 0.05)
    with ExitStack() as stack:

        def opened(url, most_bytes=None, on_fault=lambda kind: None, exists=lambda prefix: True, queue_bytes=2**28):
            redis = url and redis_cache.RedisCache(url, on_fault)
            return stack.enter_context(closing(Cache(redis, DiskCache(tmp_path, most_bytes), exists, 1, queue_bytes)))

        yield opened


def limit(redis, policy):
    redis.client.config_set("maxmemory-policy", policy, "maxmemory", redis.client.info()["used_memory"] + 40 * SIZE)


def without(nodes, *commands):
    """The URL of a user who may not run those."""
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "limited", "on", ">pw", "~*", "+@all", *commands)
    return nodes[0].url.replace("//", "//limited:pw@")


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-lfu", "volatile-ttl", "allkeys-lru"])
def test_a_full_redis_makes_room_for_new_versions(tmp_path, redis, opened, policy):
    limit(redis, policy)
    cache = opened(redis.url)
    for version in range(12):
        write(cache, newest := values(10, f"m:{version}:"))
    assert redis.client.info()["evicted_keys"] > 50 and not files(tmp_path)
    assert kept(opened(redis.url), newest)
    assert all(redis.client.ttl(key) != -1 for key in redis.client.keys("*"))


def test_a_cluster_is_recognised_by_a_user_without_info(tmp_path, opened, caplog, monkeypatch):
    wanted = values(60)
    with cluster(tmp_path) as nodes:
        url = without(nodes, "-@dangerous")
        write(opened(url), wanted)
        assert kept(opened(url), wanted) == list(wanted)
        assert all(node.client.dbsize() for node in nodes) and not files(tmp_path)
        assert opened(url).drop("m:1:").result() and not any(node.client.dbsize() for node in nodes)

        # Or a retry may put a value on the one node that it knows, where the next back-off hides it.
        monkeypatch.setattr(redis_cache, "_BACKOFF_SECONDS", 60)
        write(blind := opened(without(nodes, "-cluster")), wanted)
        assert kept(blind, wanted) == list(wanted)
        assert "needs the right to CLUSTER SLOTS" in caplog.text


def test_a_single_node_is_not_taken_for_a_cluster(tmp_path, redis, opened):
    url = without([redis], "-info", "-cluster")
    write(opened(url), wanted := values(5))
    assert kept(opened(url), wanted) == list(wanted)


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru", "noeviction"])
def test_a_version_that_outgrows_redis_overflows_to_disk(tmp_path, redis, opened, caplog, policy):
    limit(redis, policy)
    write(cache := opened(redis.url), wanted := values(100))
    assert kept(cache, wanted) == list(wanted)
    assert 60 < len(files(tmp_path)) < 85
    (note,) = cache.notes("m:1:")
    assert "disk" in note and caplog.messages == [note] and cache.notes("other:1:") == []
    assert cache.drop("m:1:").result() and not files(tmp_path) and not redis.client.dbsize()


def test_values_that_a_redis_of_unknown_size_loses_settle_on_disk(redis, opened):
    limit(redis, "allkeys-lru")
    cache, wanted, computed = opened(without([redis], "-info")), values(100), []
    for _ in range(4):
        computed.append(0)
        for name, data in wanted.items():
            if cache.get(name) != data:
                computed[-1] += 1
                write(cache, {name: data})
    assert computed[0] == 100 and computed[1] > 50 and sum(computed) <= 200


def test_what_a_full_redis_refuses_leaves_no_chunks_and_goes_to_disk(tmp_path, redis, opened):
    limit(redis, "noeviction")
    faults, wanted = [], {"m:1:large": os.urandom(10 * 2**20)}
    write(cache := opened(without([redis], "-info"), on_fault=faults.append), wanted)
    assert kept(cache, wanted) == list(wanted) and set(faults) == {"refused"}
    wait_until(lambda: not redis.client.dbsize())


def test_a_value_that_is_replaced_leaves_no_old_chunks(redis, opened):
    cache = opened(redis.url)
    for _ in range(3):
        write(cache, wanted := values(1))
    assert redis.client.dbsize() == 2 and kept(cache, wanted)


def test_values_move_to_a_redis_that_comes_back(tmp_path, redis, opened):
    redis.kill()
    write(cache := opened(redis.url), wanted := values(5))
    assert kept(cache, wanted) == list(wanted) and cache.notes("m:1:")
    redis.start()
    wait_until(lambda: not files(tmp_path))
    assert kept(opened(redis.url), wanted) == list(wanted) and not cache.notes("m:1:")


def test_writes_wait_in_bounded_memory_and_the_lease_outlasts_them(redis, opened):
    cache, other, wanted = opened(redis.url, queue_bytes=3 * SIZE), opened(redis.url), values(5)
    give_back = cache.lease("m:1:")
    redis.client.client_pause(60_000, all=False)
    assert [cache.put(name, data) for name, data in wanted.items()] == [True] * 3 + [False] * 2
    give_back()
    assert kept(cache, wanted) == list(wanted)[:3] and not kept(other, wanted) and other.is_leased("m:1:")
    redis.client.client_unpause()
    wait_until(lambda: not other.is_leased("m:1:"))
    assert kept(other, wanted) == list(wanted)[:3]


def test_a_deletion_is_not_undone_by_writes_that_were_waiting(tmp_path, redis, opened):
    stored = {"m:1:", "m:2:"}
    cache, wanted = opened(redis.url, exists=stored.__contains__), values(20) | values(20, "m:2:")
    redis.client.client_pause(60_000, all=False)
    assert all(cache.put(name, data) for name, data in wanted.items())
    stored.remove("m:2:")  # by another replica, which has already swept Redis
    redis.client.client_unpause()
    assert cache.drop("m:1:").result()
    assert not redis.client.dbsize() and not files(tmp_path) and not kept(cache, wanted)


def test_the_disk_follows_a_deletion_by_another_process(tmp_path, opened):
    stored = {"m:1:", "m:2:"}
    write(opened(None, exists=stored.__contains__), values(3) | values(2, "m:2:"))
    assert len(files(tmp_path)) == 5
    stored.remove("m:1:")
    wait_until(lambda: len(files(tmp_path)) == 2)


def test_the_disk_is_bounded_and_only_other_versions_give_way(tmp_path, opened, caplog):
    cache, (old, used, new) = opened(None, 10 * SIZE), (values(4, f"m:{version}:") for version in range(3))
    write(cache, used | old)
    assert kept(cache, used)
    write(cache, new)
    assert [len(kept(cache, wanted)) for wanted in (old, used, new)] == [0, 4, 4]
    write(cache, large := values(15, "m:3:"))
    assert kept(cache, large) == list(large)[:10] and len(files(tmp_path)) == 10
    assert "raise --cache-size" in cache.notes("m:3:")[-1]
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_damaged_or_vanished_file_is_a_miss(tmp_path, opened):
    write(cache := opened(None), wanted := values(3))
    first, second, _ = sorted(files(tmp_path))
    assert first.parent.stat().st_mode & 0o077 == 0
    first.write_bytes(bytes(SIZE))
    second.unlink()
    assert kept(cache, wanted) == ["m:1:2"]
    subprocess.run(["rm", "-r", first.parent], check=True)
    write(cache, wanted)
    assert kept(cache, wanted) == list(wanted)


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgument, match="choose another --cache-dir"):
        DiskCache(tmp_path / "file/cache")


HOLDER = """
import pathlib, psutil, sys
from leaveout_server.storage.disk_cache import DiskCache
(disk := DiskCache(pathlib.Path(sys.argv[1]))).put("m:1:0", b"gradients")
print(psutil.Process().children()[0].pid, flush=True)
input()
"""


@pytest.mark.parametrize("whole_container", [False, True])
def test_a_killed_process_leaves_no_folder(tmp_path, whole_container):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        watchdog = int(holder.stdout.readline())
        DiskCache(tmp_path)
        assert len(files(tmp_path)) == 1
        if whole_container:
            os.kill(watchdog, signal.SIGKILL)
        holder.kill()
    if whole_container:
        assert files(tmp_path)
        DiskCache(tmp_path)
    wait_until(lambda: not list(tmp_path.iterdir()), 10)
