"""Several ranks give the result of one, and an interrupted job resumes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from torch.distributed import HashStore, ProcessGroupGloo

from diffusers_provenance import Registry
from diffusers_provenance.cli import attribute, ranks
from diffusers_provenance.cli.parser import build_parser
from diffusers_provenance.jobs import Cluster, Input, Result, Runner, chunks
from diffusers_provenance.jobs.chunks import handle_chunk
from diffusers_provenance.registry.audit import job as audit_job
from diffusers_provenance.registry.marking import processor

from ..helpers.cli import record_attributions, run_cli
from ..helpers.images import create_image_registry, create_photo, create_variant, read_tree
from ..helpers.shards import encode_photo, write_labelled_parquet
from ..helpers.stored_formats import FORMAT_1

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """37 files, of which some are equal, and two are unreadable."""
    (directory := tmp_path_factory.mktemp("outputs") / "ana").mkdir()
    marked = create_image_registry().mark(create_photo(0, (45, 41)), "ana")
    for index in range(35):
        create_variant(marked, index % 4).save(directory / f"{index:02}.png")
    (directory / "20-broken.png").write_text("junk")
    (directory / "33-dangling.png").symlink_to("absent.png")
    return directory.parent


@pytest.fixture
def clusters(monkeypatch):
    """Three ranks in this process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    store = HashStore()
    with ThreadPoolExecutor(3) as pool:
        groups = pool.map(lambda rank: ProcessGroupGloo(store, rank, 3, timedelta(minutes=2)), range(3))
        return list(map(Cluster.from_group, groups))


def test_results_are_ordered_although_a_rank_stalls(clusters):
    inputs = [Input(f"row {index}", b"%d" % index) for index in range(203)]
    has_overtaken, ranks_by_input = threading.Event(), {}

    def process(rank, items):
        if any(item.name == "row 77" for item in items):
            raise KeyError(items[0].path)
        if items[0].name == "row 0":
            assert has_overtaken.wait(60)
        ranks_by_input.update(dict.fromkeys((item.name for item in items), rank))
        if len(set(ranks_by_input.values())) > 1:
            has_overtaken.set()
        return [Result({}, item.path.read_bytes()) for item in items]

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(x.serve_requests, partial(handle_chunk, partial(process, x.rank))) for x in clusters[1:]]
        with Runner(partial(process, 0), clusters[0].channels) as runner:
            outcomes = list(runner.process_inputs(inputs))
        clusters[0].stop_workers(7)
    assert [worker.result() for worker in workers] == [7, 7]
    assert outcomes.pop(77).record == {"error": "unexpected KeyError: " + repr(Path("row 77"))}
    assert [outcome.data for outcome in outcomes] == [item.content for item in inputs if item.name != "row 77"]
    assert set(ranks_by_input.values()) == {0, 1, 2}


def test_ranks_with_different_arguments_are_refused(clusters, monkeypatch, capsys):
    thread_state = threading.local()

    def run_rank(rank):
        arguments = build_parser().parse_args(["attribute", "registry", "b" if rank == 2 else "a"])
        thread_state.cluster = clusters[rank]
        return attribute.run_command(arguments)

    monkeypatch.setattr(ranks, "join_cluster", lambda: thread_state.cluster)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_rank, range(3))) == [2, 2, 2]
    assert "rank 2 failed: its paths is ['b']" in capsys.readouterr().err


def test_two_launched_ranks_give_the_result_of_one_and_resume_after_a_kill(outputs, tmp_path, monkeypatch, capsys):
    Path("outputs").symlink_to(outputs)
    Path("empty").mkdir()
    write_labelled_parquet(Path("a.parquet"), [encode_photo(0)[:60]] * 17 + [encode_photo(0), encode_photo(1)])
    Path("art/ana").mkdir(parents=True)
    for index in range(19):
        Path(f"art/ana/{index:02}.png").write_bytes(encode_photo(index) if index in (0, 18) else b"junk")

    def list_commands(name):
        commands = ["attribute registry outputs --json", f"attribute registry {outputs} --json"]
        commands += ["audit registry outputs --json", f"ledger registry outputs --output {name}/ledger"]
        return [x.split() for x in [*commands, f"mark registry a.parquet {name}/marked", "audit registry absent"]]

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", Path(__file__).with_name("two_ranks.py")]
    commands = json.dumps([*list_commands("two"), ["mark", "registry", "art", "killed"]])
    variables = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
    launch = subprocess.run([*launcher, commands], env=os.environ | variables, capture_output=True, timeout=400)
    assert Path("killed").exists(), launch.stderr.decode()
    for index, command in enumerate(list_commands("one")):
        status = run_cli(*command)
        assert Path(f"{index}-0.out").read_text().replace("two/", "one/") == capsys.readouterr().out
        reports = [json.loads(Path(f"{index}-{rank}.json").read_text()) for rank in range(2)]
        assert reports == [[status, False], [2, False] if index == 5 else [1, True]]
    assert read_tree(Path("two")) == read_tree(Path("one"))

    assert launch.returncode
    assert any(Path("killed").glob(".*.partial"))
    monkeypatch.setattr(Registry, "attribute", None)  # which would compare an output that the journal lacks
    assert run_cli("mark", "registry", "art", "killed") == 1
    assert sorted(read_tree(Path("killed"))) == [Path("ana/00.png"), Path("ana/18.png")]


def interrupt_after(monkeypatch, module, name, call_count):
    """Makes one call of a function raise `KeyboardInterrupt`, and returns the arguments of all calls."""
    calls, function = [], getattr(module, name)

    def record_call(*arguments):
        calls.append(arguments)
        if len(calls) == call_count + 1:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(module, name, record_call)
    return calls


def test_marking_resumes_within_a_shard(monkeypatch, capsys):
    monkeypatch.setattr(chunks, "_MIN_WEIGHT", 1)
    monkeypatch.setattr(chunks.torch, "get_num_threads", lambda: 1)
    write_labelled_parquet(Path("data/0.parquet"), [encode_photo(0), encode_photo(0)[:60]])
    write_labelled_parquet(Path("data/1.parquet"), [encode_photo(1), encode_photo(2)])
    assert run_cli("mark", "registry", "data", "expected") == 1
    expected = capsys.readouterr()
    calls = interrupt_after(monkeypatch, processor, "mark_files", 3)
    assert run_cli("mark", "registry", "data", "out") == 130
    capsys.readouterr()
    assert run_cli("mark", "registry", "data", "out") == 1
    assert capsys.readouterr() == (expected.out.replace("expected", "out"), expected.err)
    assert len(calls) == 5
    assert read_tree(Path("out")) == read_tree(Path("expected"))


def test_attribution_resumes_from_a_truncated_journal(outputs, monkeypatch, capsys):
    command = "attribute", "registry", outputs, "--json", "--journal=journal"
    assert run_cli(*command) == 1
    expected, lines = capsys.readouterr().out, Path("journal").read_bytes().splitlines(keepends=True)
    Path("journal").write_bytes(b"".join(lines[:11]) + lines[11][:30])
    files = record_attributions(monkeypatch)
    assert (run_cli(*command), capsys.readouterr().out, len(files)) == (1, expected, 27)
    assert run_cli("update", "registry", "ana", "--owner=Studio") == 0
    assert run_cli(*command) == 1
    assert capsys.readouterr().out.count('"owner": "Studio"') == 35


def test_an_audit_resumes_only_with_the_same_first_inputs(outputs, registry, monkeypatch, capsys):
    monkeypatch.setattr(chunks, "_MIN_WEIGHT", 1)
    monkeypatch.setattr(chunks.torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(audit_job, "_MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(audit_job, "_MAX_CHECKPOINT_FRACTION", float("inf"))
    files = [outputs / "ana" / name for name in ("00.png", "20-broken.png", "04.png", "01.png", "08.png")]
    expected, options = registry.audit(files).to_dict(), ["--json", "--journal=journal"]
    calls = interrupt_after(monkeypatch, audit_job, "analyze_source", 3)
    assert [run_cli("audit", "registry", *files, *options) for _ in range(2)] == [130, 1]
    assert (json.loads(capsys.readouterr().out), len(calls)) == (expected, 6)
    assert run_cli("audit", "registry", files[3], *options) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 1


@pytest.mark.parametrize(("command", "name"), [("attribute", "attribute.jsonl"), ("audit", "audit.safetensors")])
def test_a_journal_of_format_version_1_is_accepted(outputs, command, name):
    shutil.copy(FORMAT_1.with_name("journals1") / name, "journal")
    assert run_cli(command, "registry", outputs / "ana/00.png", "--journal=journal") == 0


@pytest.mark.parametrize("command", ["attribute", "audit"])
def test_a_journal_replaces_no_other_file(outputs, command):
    expected = Path("registry/secret.json").read_bytes()
    assert run_cli(command, "registry", outputs, "--journal=registry/secret.json") == 2
    assert Path("registry/secret.json").read_bytes() == expected
