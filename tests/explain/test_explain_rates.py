"""`tnn explain` on networks with rates, pools and CTC."""

import json
import re

import pytest
from rate_tables import chain, classifier, every, pool, pyramid, recogniser
from tables import exact
from test_explain import needs_dot

from tnn._engine import model_of, plan_for
from tnn._explain import pictures
from tnn._explain.profile import profile
from tnn._explain.text import describe, list_plan

SCHEDULES = pytest.mark.parametrize("schedule", ["fused", "dfs"])


@SCHEDULES
def test_the_text_and_the_plan_give_the_rates(schedule):
    net = exact(recogniser(), 2, 6, schedule=schedule)
    text, plan = describe(net, "config"), list_plan(plan_for(net, True))
    words = " ".join(text.split())
    assert "rate 3 down, cell, out per sequence ctc period 3 steps" in words
    for part in ("CTC loss: ctc", "CTC gradient: ctc") if schedule == "fused" else ["layer ctc"]:
        assert f"(per sequence) {part}" in words
    assert re.search(r"\n  cell\.h +4 x 2 x 3 +1 +\S+, rate 3\n", plan) and "\n    (per sequence) " in plan
    assert max(map(len, (text + "\n" + plan).splitlines())) <= 100


@SCHEDULES
def test_the_profile_shows_a_third_of_the_work_after_a_subsample_by_three(schedule):
    square = {"type": "Affine", "dim": 3}
    config = chain(before=square, down=every("Subsample", 3), after=square, pool=pool("max"), top=square)
    text = str(profile(exact(config, 2, 30, schedule=schedule), train=False, repeats=1))
    found = dict(re.findall(r"\n  (rate \d|per sequence) +[\d.]+ +([\d,]+)(?=\n|$)", text))
    assert found == {"rate 1": f"{2 * 9 * 2 * 30:,}", "rate 3": f"{2 * 9 * 2 * 10}", "per sequence": f"{2 * 9 * 2}"}


@SCHEDULES
@pytest.mark.parametrize("config", [pyramid(), classifier("mean"), recogniser()])
def test_the_profile_of_training_accounts_for_every_launch(config, schedule):
    result = profile(exact(config, 2, 6, schedule=schedule), repeats=1)
    assert sum(timing.launches for timing in result.commands) == result.whole.launches > 0


@needs_dot
def test_the_pictures_show_each_layer_at_its_own_steps():
    cell = {"type": "RNN", "dim": 2}
    wiring = model_of(
        exact(chain(down=every("Subsample", 2), cell=cell, up=every("Upsample", 2), pool=pool("max")))
    ).wiring
    assert "RNN, 2, rate 2" in pictures.graph_source(wiring) and "Pool, 2, per sequence" in pictures.graph_source(
        wiring
    )
    layout = json.loads(pictures.run_dot(pictures.unrolled_source(wiring), "-Tjson0", "-Kneato", "-n2"))
    nodes = [node["label"] + node["name"][-1] for node in layout["objects"]]
    assert {f"{nodes[edge['tail']]}>{nodes[edge['head']]}" for edge in layout["edges"]} == {
        *("x0>down0", "x2>down2", "down0>cell0", "down2>cell2", "cell0>cell2", "cell0>up0", "cell0>up1", "cell2>up2"),
        *("up0>pool2", "up1>pool2", "up2>pool2", "pool2>y2"),
    }
