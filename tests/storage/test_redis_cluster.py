import pickle
from functools import partial

import pytest
import redis
import redis.asyncio
from redis.crc import key_slot

from tests.support.backend_helpers import create_certificate
from tests.support.helpers import call_ignoring_store_error, count_allowed, parse_acl_rules
from tests.support.servers import RedisServer, find_free_port, run_redis_cluster, wait_until
from ttlimit import CounterLimiter, RedisStore, StoreUnavailable


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.mark.parametrize("api", [redis, redis.asyncio], ids=["client", "asyncio client"])
def test_keys_of_one_limiter_are_spread_over_all_nodes(
    cluster, limiter_class, make_memory_limiter, attempt, api
):
    for node in cluster:
        node.client.flushall()
        node.client.script_flush()
    store = RedisStore(api.RedisCluster(host="127.0.0.1", port=cluster[0].port))
    limiter = make_memory_limiter("2/3650d; 9/3000d", store=store, name="/users/{id}", clock=None)
    assert sum(attempt(limiter, f"{{tag}}{key}") for key in range(30) for _ in range(3)) == 60
    assert all(node.client.dbsize() for node in cluster)
    assert not pickle.loads(pickle.dumps(limiter)).try_acquire("{tag}0")


def test_command_to_a_stalled_node_times_out_and_is_not_resent(cluster, name, attempt):
    client = redis.RedisCluster(host="127.0.0.1", port=cluster[0].port)
    limiter = CounterLimiter("9/h", store=RedisStore(client), name=name)
    attempt(limiter)
    port = client.get_node_from_key(f"ttlimit:counter:{name}").port
    with next(node for node in cluster if node.port == port).suspend():
        for _ in range(100):
            with pytest.raises(StoreUnavailable):
                attempt(limiter)
    assert wait_until(lambda: call_ignoring_store_error(limiter.peek))[0].remaining in (7, 8)


def build_cluster_url(*nodes, userinfo=""):
    return f"redis+cluster://{userinfo}" + ",".join(f"127.0.0.1:{node.port}" for node in nodes)


def compute_slot(name, key):
    return key_slot(f"ttlimit:counter:{name}:{key}".encode())


def find_slot_owner(slot, nodes):
    ranges = nodes[0].client.execute_command("CLUSTER", "SLOTS")
    [port] = [
        master[1] for min_slot, max_slot, master, *_ in ranges if min_slot <= slot <= max_slot
    ]
    return next(node for node in nodes if node.port == port)


def find_key_on_node(node, nodes, name):
    return next(
        key
        for key in map(str, range(999))
        if find_slot_owner(compute_slot(name, key), nodes) is node
    )


def get_node_id(node):
    return node.client.execute_command("CLUSTER", "MYID")


def test_stalled_node_does_not_affect_the_other_nodes(cluster, name, attempt):
    limiter = CounterLimiter("999/3650d", store=build_cluster_url(*cluster), name=name)
    stalled_key, *healthy_keys = keys = [find_key_on_node(node, cluster, name) for node in cluster]
    assert all(
        wait_until(partial(call_ignoring_store_error, partial(attempt, limiter, key))) == [True]
        for key in keys
    )
    with cluster[0].suspend():
        for _ in range(50):
            with pytest.raises(StoreUnavailable):
                attempt(limiter, stalled_key)
            assert all(attempt(limiter, key) for key in healthy_keys)


@pytest.fixture(params=["ip", "unknown-endpoint"])
def endpoint_type(request, cluster):
    """With "unknown-endpoint", the slot map and redirects have an empty host."""
    for node in cluster:
        node.client.config_set("cluster-preferred-endpoint-type", request.param)
    yield
    for node in cluster:
        node.client.config_set("cluster-preferred-endpoint-type", "ip")


def has_consistent_epochs(nodes):
    """Until then, a slot's old owner can outrank its new one, and each redirects to the other."""
    infos = [node.client.cluster("INFO") for node in nodes]
    current_epochs = {info["cluster_current_epoch"] for info in infos}
    node_epochs = {info["cluster_my_epoch"] for info in infos}
    return len(current_epochs) == 1 and len(node_epochs) == len(nodes)


def test_count_follows_its_key_through_resharding(cluster, endpoint_type, name, attempt):
    wait_until(lambda: has_consistent_epochs(cluster))
    limiter = CounterLimiter("9/3650d", store=build_cluster_url(cluster[1]), name=name)
    slot = compute_slot(name, "k")
    source = find_slot_owner(slot, cluster)
    target = next(node for node in cluster if node is not source)
    assert attempt(limiter, "k")
    target.client.script_flush()
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", get_node_id(source))
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", get_node_id(target))
    assert attempt(limiter, "k")
    keys = source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 999)
    source.client.migrate("127.0.0.1", target.port, keys, 0, 20_000)
    assert attempt(limiter, "k")
    for node in sorted(cluster, key=lambda node: node is not target):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", get_node_id(target))
    assert sum(attempt(limiter, "k") for _ in range(9)) == 6


def test_waiter_follows_a_failover(tmp_path):
    bus_port = find_free_port()
    lines = "cluster-enabled yes", "cluster-config-file replica.conf", f"cluster-port {bus_port}"
    with run_redis_cluster(tmp_path) as nodes, RedisServer(tmp_path, *lines) as replica:
        master, key = nodes[0], find_key_on_node(nodes[0], nodes, "a")
        master.client.config_set("repl-diskless-sync-delay", 0)
        for node in nodes:
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", replica.port, bus_port)
        wait_until(lambda: len(replica.client.execute_command("CLUSTER", "SLOTS")) == 3)
        replica.client.execute_command("CLUSTER", "REPLICATE", get_node_id(master))
        limiter = CounterLimiter("5/3650d", store=build_cluster_url(master), name="a")
        assert count_allowed(limiter, 2, key) == 2
        wait_until(replica.client.dbsize)
        master_offset = master.client.info()["master_repl_offset"]
        wait_until(lambda: replica.client.info()["slave_repl_offset"] >= master_offset)
        master.kill()
        replica.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        assert limiter.acquire(key).remaining == 2


def test_plain_url_for_a_cluster_node_error_names_the_scheme(cluster, name, attempt):
    limiter = CounterLimiter(1, store=cluster[0].url, name=name)
    with pytest.raises(StoreUnavailable, match=r"redis\+cluster://"):
        attempt(limiter, find_key_on_node(cluster[1], cluster, name))


def test_cluster_url_for_a_plain_server_error_names_the_scheme(server):
    with pytest.raises(StoreUnavailable, match="write redis://"):
        CounterLimiter(1, store=build_cluster_url(server), name="a").acquire()


def test_acl_rules_in_the_error_are_sufficient_for_a_cluster(cluster, name):
    def set_acl_rules(*rules):
        for node in cluster:
            node.client.execute_command("ACL", "SETUSER", name, "reset", "on", ">pw", *rules)

    set_acl_rules()
    limiter = CounterLimiter(
        1, store=build_cluster_url(*cluster, userinfo=f"{name}:pw@"), name=name
    )
    with pytest.raises(StoreUnavailable, match=r"\+asking") as error:
        limiter.try_acquire()
    set_acl_rules(*parse_acl_rules(error.value))
    assert all(limiter.try_acquire(str(key)) for key in range(20))


@pytest.mark.parametrize(
    ("subject_alt_name", "is_valid"), [("DNS:localhost", True), ("DNS:other.invalid", False)]
)
def test_tls_node_that_announces_an_ip_address_is_verified_against_the_seed_name(
    tmp_path, attempt, subject_alt_name, is_valid
):
    certificate_path, key_path = create_certificate(tmp_path, subject_alt_name)
    port = find_free_port()
    lines = ["cluster-enabled yes", f"cluster-port {find_free_port()}", "tls-cluster yes"]
    lines += ["cluster-announce-ip 127.0.0.1", f"tls-port {port}", "tls-auth-clients no"]
    lines += [f"tls-cert-file {certificate_path}", f"tls-key-file {key_path}"]
    with RedisServer(tmp_path, *lines, f"tls-ca-cert-file {certificate_path}") as node:
        node.client.execute_command("CLUSTER ADDSLOTS", *range(16384))
        wait_until(lambda: node.client.cluster("INFO")["cluster_state"] == "ok")
        url = f"rediss+cluster://localhost:{port}?ssl_ca_certs={certificate_path}"
        limiter = CounterLimiter(1, store=url, name="a")
        if is_valid:
            assert attempt(limiter)
        else:
            with pytest.raises(StoreUnavailable, match="mismatch"):
                attempt(limiter)
