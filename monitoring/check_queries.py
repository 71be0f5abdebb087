"""Runs each query of the dashboard and the alerts on a Prometheus that scrapes the given exporter."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATIENCE_SECONDS = 90
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


def start(stack: ExitStack, *command: str) -> None:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    stack.callback(process.wait)
    stack.callback(process.kill)


def ask(port: int, path: str, **parameters: str) -> dict:
    url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
    with WITHOUT_PROXY.open(url, timeout=10) as reply:
        return json.load(reply)["data"]


def dashboard_queries() -> list[str]:
    panels = json.loads((HERE / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [query for query in queries if "keylane_controller_" not in query]
    return [query.replace("$queue", ".*").replace("$__rate_interval", "1m") for query in queries]


def alert_queries(port: int) -> list[str]:
    """A healthy exporter fires no alert, so each comparison is made to yield 0 or 1 instead."""
    # The example has no controllers or replicas. keylane-kube's tests check the series of their alerts.
    groups = [group for group in ask(port, "rules")["groups"] if group["name"] == "keylane"]
    rules = [rule for group in groups for rule in group["rules"]]
    return [re.sub(r" (>=?|==) ", r" \1 bool ", rule["query"]) for rule in rules]


def has_numbers(port: int, query: str) -> bool:
    samples = ask(port, "query", query=query)["result"]
    return bool(samples) and all(sample["value"][1] != "NaN" for sample in samples)


def shows_a_limit_once(port: int) -> bool:
    """Whether the dashboard has the size of one replica's limit, and not the sum of all three."""

    def values(query: str) -> list[str]:
        return [sample["value"][1] for sample in ask(port, "query", query=query)["result"]]

    (shown,) = [query for query in dashboard_queries() if "keylane_limit_size" in query]
    return values("keylane_limit_size") == 3 * values(shown)


def main(exporter: str) -> int:
    exporter_port, port = free_ports()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # As three replicas, which all report the same limit.
        replicas = [{"targets": [f"127.0.0.1:{exporter_port}"], "labels": {"instance": name}} for name in "abc"]
        scrape = {"job_name": "example", "static_configs": replicas}
        config = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(HERE / "alerts.yml")],
            "scrape_configs": [scrape],
        }
        (folder / "config.yml").write_text(json.dumps(config))
        start(stack, exporter, f"--port={exporter_port}")
        start(
            stack,
            "prometheus",
            f"--config.file={folder}/config.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{port}",
            "--log.level=error",
        )

        deadline, trouble = time.monotonic() + PATIENCE_SECONDS, ""
        while time.monotonic() < deadline:
            time.sleep(1)
            try:
                alerts = alert_queries(port)
                queries = dashboard_queries() + alerts
                empty = [query for query in queries if not has_numbers(port, query)]
                if not shows_a_limit_once(port):
                    empty.append("the size of one replica's limit")
            except OSError as error:
                trouble = f"Prometheus did not answer: {error}"
                continue
            if alerts and not empty:
                print(f"all {len(queries)} queries return data")
                return 0
            trouble = "no data for:\n" + "\n".join(empty or ["the alert rules"])
        print(trouble, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
