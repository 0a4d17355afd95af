"""Real servers on free loopback ports, for the tests and the benchmarks."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    """Poll `condition` until it returns a true value, and return that. Fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {seconds} s"
        time.sleep(0.002)
    return result


def is_listening(port):
    """`port` is a number, or the path of a unix socket."""
    if isinstance(port, Path):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(port)) == 0
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(command, port, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, f"{command} did not start"
            yield process
        finally:
            process.terminate()


@contextmanager
def run_nginx(directory, upstream):
    """Yield the port of a proxy to `upstream`: "127.0.0.1:8000", or "unix:/a/socket"."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed")
    port = find_free_port()
    temp_path_names = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    config = directory / "nginx.conf"
    config.write_text(f"""
        daemon off;
        master_process off;
        pid nginx.pid;
        events {{}}
        http {{
            access_log off;
            {" ".join(f"{name}_temp_path {name};" for name in temp_path_names)}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://{upstream};
                    proxy_set_header Host $host;
                    proxy_set_header X-Forwarded-For $remote_addr;
                }}
            }}
        }}
    """)
    with run_server([program, "-p", directory, "-c", config, "-e", "stderr"], port):
        yield port


class RedisServer:
    def __init__(self, directory, *lines, sentinel=False, password=None):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        config = directory / f"{self.port}.conf"
        lines = [f"port {self.port}", "bind 127.0.0.1", f'dir "{directory}"', *lines]
        lines += [] if sentinel else ['save ""', f"dbfilename {self.port}.rdb"]
        lines += [f'requirepass "{password}"'] if password else []
        config.write_text("\n".join(lines))
        self._command = ["redis-server", str(config), *["--sentinel"] * sentinel]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 1)
        )

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get_connection_count(self):
        return self.client.info("stats")["total_connections_received"]

    @contextmanager
    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *error):
        self.client.close()
        self.kill()


@contextmanager
def run_redis_cluster(directory):
    with ExitStack() as stack:
        nodes, bus_ports = [], []
        for index in range(3):
            bus_ports.append(find_free_port())
            lines = "cluster-enabled yes", f"cluster-config-file nodes{index}.conf"
            nodes.append(
                stack.enter_context(RedisServer(directory, *lines, f"cluster-port {bus_ports[-1]}"))
            )
        for index, node in enumerate(nodes):
            slots = range(16384 * index // 3, 16384 * (index + 1) // 3)
            node.client.execute_command("CLUSTER ADDSLOTS", *slots)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", index + 1)
        for node in nodes:
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_until(lambda: all(n.client.cluster("INFO")["cluster_state"] == "ok" for n in nodes))
        yield nodes


def query_postgres(url, sql, values=None):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, values)
        return cursor.fetchall() if cursor.description else None


class PostgresServer:
    """Started and stopped like a `RedisServer`. `url` authenticates as the owner.

    Only the role `with_password` requires a password.
    """

    def __init__(self, *settings):
        bin_directories = glob.glob("/usr/lib/postgresql/*/bin")  # Debian's location
        initdb = shutil.which(
            "initdb", path=os.pathsep.join([os.environ["PATH"], *bin_directories])
        )
        if not initdb:
            pytest.skip("PostgreSQL is not installed")
        self.port = find_free_port()
        self.url = f"postgresql://ttlimit@127.0.0.1:{self.port}/postgres"
        # PostgreSQL does not run as root, and other users cannot access pytest's directories.
        self.user = "nobody" if os.geteuid() == 0 else None
        self.directory = tempfile.mkdtemp()
        if self.user:
            shutil.chown(self.directory, self.user)
        self._subprocess_options = {
            "user": self.user,
            "cwd": self.directory,
            "stdout": subprocess.DEVNULL,
        }
        initdb_command = [initdb, "-D", self.directory, "-U", "ttlimit", "-A", "trust", "--no-sync"]
        subprocess.run(initdb_command, check=True, **self._subprocess_options)
        hba_file = Path(self.directory, "pg_hba.conf")
        hba_file.write_text(
            f"host all with_password 127.0.0.1/32 scram-sha-256\n{hba_file.read_text()}"
        )
        settings = f"port={self.port}", "listen_addresses=127.0.0.1", "fsync=off", *settings
        self._command = [os.path.join(os.path.dirname(initdb), "postgres"), "-D", self.directory]
        self._command += ["-k", self.directory, *(f"--{setting}" for setting in settings)]

    def query(self, sql):
        return query_postgres(self.url, sql)

    def create_schema(self):
        """Create a schema, and return `url` with that schema as its search_path."""
        schema = f"schema_{uuid.uuid4().hex}"
        self.query(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    @contextmanager
    def run_pgbouncer(self):
        """Yield the URL of a PgBouncer in transaction mode, with a pool of two connections."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not program:
            pytest.skip("pgbouncer is not installed")
        port = find_free_port()
        config = Path(self.directory, f"pgbouncer-{port}.ini")
        lines = ["[databases]", f"postgres = host=127.0.0.1 port={self.port} user=ttlimit"]
        lines += ["[pgbouncer]", "listen_addr = 127.0.0.1", f"listen_port = {port}"]
        lines += ["unix_socket_dir =", "auth_type = any"]
        lines += ["pool_mode = transaction", "default_pool_size = 2"]
        config.write_text("\n".join(lines))
        config.chmod(0o644)
        with run_server([program, "-q", config], port, **self._subprocess_options):
            yield self.url.replace(str(self.port), str(port))

    def _is_ready(self):
        import psycopg

        assert self.process.poll() is None, "PostgreSQL did not start"
        with suppress(psycopg.OperationalError):
            return self.query("SELECT 1")

    def start(self):
        self.process = subprocess.Popen(
            self._command, stderr=subprocess.DEVNULL, **self._subprocess_options
        )
        wait_until(self._is_ready)
        return self

    def kill(self):
        self.process.send_signal(signal.SIGQUIT)  # immediate shutdown, backends included
        self.process.wait()

    @contextmanager
    def suspend(self):
        backends_query = "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
        pids = [self.process.pid, *(pid for (pid,) in self.query(backends_query))]

        def send_signal_to_all(signal_number):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal_number)

        send_signal_to_all(signal.SIGSTOP)
        try:
            yield
        finally:
            send_signal_to_all(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.directory)
