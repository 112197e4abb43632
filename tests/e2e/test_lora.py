"""Adapters on a real cluster: tensor-parallel prefill, pipelined decode, and a proxy of two processes."""

import pytest
from typer.testing import CliRunner

from baton.cli.main import app
from tests.support.adapters import MAX_RANK, make_adapter, make_uneven_adapter
from tests.support.cluster import Cluster
from tests.support.tiny import Judge
from tests.support.waiting import free_port, wait_for

PROMPT = [(11 * i) % 31 for i in range(75)]  # it repeats, so there are drafts
EXACT = ["--kv-dtype=float32", "--max-batch-tokens=32", "--kv-blocks=100", "--threads=1"]


def test_adapters_give_their_merged_models_answers_as_they_come_and_go(tiny_model, tmp_path, zygote, redis_server):
    flagged = make_adapter(tmp_path / "flagged", tiny_model)
    uneven = make_uneven_adapter(tmp_path / "root" / "uneven", tiny_model)
    folders = {"base": tiny_model, "flagged": flagged.merged(), "team/later": uneven.merged()}
    expected = {name: Judge(folder).greedy(PROMPT, 6) for name, folder in folders.items()}
    redis = f"--redis={redis_server.url}"
    lora = [f"--lora-modules=flagged={flagged.folder}", f"--lora-dir={tmp_path / 'root'}"]
    lora += ["--max-loras=2", f"--max-lora-rank={MAX_RANK}"]

    def start(role, *flags, ranks=1):
        place = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        places = [place | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
        environments = [{name: str(value) for name, value in each.items()} for each in places]
        return [zygote.start(role, tiny_model, redis, *EXACT, *lora, *flags, env=env) for env in environments]

    def assert_answers(answers):
        for name, answer in answers.items():
            assert answer.tokens == expected[name][0]
            assert answer.logprobs == pytest.approx(expected[name][1], abs=3e-4)

    def holders():
        return {adapter["name"]: adapter["workers"] for adapter in cluster.http.get("/cluster").json()["adapters"]}

    start("prefill", "--tp=2", ranks=2)
    decode = start("decode", "--pp=2", "--speculate=ngram", ranks=2)
    proxy_flags = ["--port=0", "--split=always", "--served-model-name=base", "--proxy-processes=2"]
    cluster = Cluster.of_proxy(zygote.start("proxy", redis, *proxy_flags))
    wait_for(lambda: len(cluster.workers(state="ready")) == 2, 240)
    assert all(worker["adapter_slots"] == 2 and worker["adapter_bytes"] for worker in cluster.workers())

    escape = cluster.http.post("/cluster/adapters", json={"name": "x", "path": "../flagged"})
    assert escape.status_code == 400 and "leads out of --lora-dir" in escape.text
    loaded = cluster.http.post("/cluster/adapters", json={"name": "team/later", "path": "uneven"})
    assert len(loaded.json()["workers"]) == 2
    models = cluster.http.get("/v1/models").json()["data"]
    assert {card["id"]: card.get("parent") for card in models} == dict.fromkeys(folders, "base") | {"base": None}

    bodies = [{"prompt": PROMPT, "count": 6, "model": name, "n": 2} for name in folders]
    mixed = dict(zip(folders, cluster.complete_at_once(bodies), strict=True))
    assert_answers(mixed)
    for name, answer in mixed.items():
        assert (answer.cached, answer.route["transferred_tokens"]) == (0, len(PROMPT))
        again = cluster.complete(PROMPT, 6, model=name)
        assert again.cached and again.bits == answer.bits

    assert cluster.http.delete("/cluster/adapters/flagged").status_code == 200
    for rank in decode:
        rank.kill()
    redis_server.stop()
    redis_server.start()
    restarted = start("decode")[0].wait_for_output(r"(\S+) is ready at")[1]
    wait_for(lambda: restarted in holders()["team/later"])
    status = CliRunner().invoke(app, ["status", f"--url={cluster.url}"]).output
    assert "Adapter team/later" in status and f"{restarted} has a problem with the adapter flagged" in status
    assert list(holders()) == ["team/later"]
    assert cluster.http.post("/v1/completions", json={"prompt": PROMPT, "model": "flagged"}).status_code == 404
    assert_answers({"team/later": cluster.complete(PROMPT, 6, model="team/later")})
