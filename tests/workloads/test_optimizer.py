"""The optimizer's time, and workloads that are scaled to a measured iteration."""

import pytest

import testbed
from testbed.workloads.load import load_workload, save_table

TABLE = "layer,bytes,forward_ms,backward_ms\na,1000,10,20\nb,3000,20,30\n"


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "m.csv").write_text(TABLE + "optimizer,0,0,20\n")
    return path


def times(workload):
    return workload.forward_ms, workload.backward_ms, workload.optimizer_ms


def serial_ms(**options):
    return testbed.predict(policies=["serial"], seed=1, iterations=1, **options).policies[0].predicted_ms


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("optimizer,0,0,20", (30, 50, 20)),
        ("Optimiser step,0,15,5", (30, 50, 20)),
        ("Optimizer.step#Adam.step,0,20,0", (30, 50, 20)),
        ("optimizer,0,0,20\nTotal,4000,30,70", (30, 50, 20)),
        ("optimizer,8,1,20", (31, 70, 0)),
        ("relu,0,1,20", (31, 70, 0)),
    ],
)
def test_a_row_without_bytes_can_be_the_optimizer(table, row, expected):
    table.write_text(TABLE + row)
    assert times(load_workload(str(table))) == expected


@pytest.mark.parametrize(("row", "message"), [("optimizer,0,0,-1", "0 or more"), ("optimizer,0,0,4e6", "limit")])
def test_an_impossible_optimizer_is_refused_at_its_line(table, row, message):
    table.write_text(TABLE + row)
    with pytest.raises(testbed.InputError, match=f"line 4.*{message}"):
        load_workload(str(table))


def test_each_layer_is_updated_before_its_forward_pass_for_its_share_of_the_bytes(table, tmp_path):
    workload = load_workload(str(table))
    assert [layer.forward_ms for layer in workload.updated_layers] == [15, 35]
    save_table(workload, tmp_path / "saved.csv")
    assert load_workload("saved.csv", base=tmp_path).compute_ms == workload.compute_ms == 100


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"compute_time": "200ms"}, (60, 100, 40)),
        ({"optimizer_time": "5ms"}, (30, 50, 5)),
        ({"optimizer_time": "0ms"}, (30, 50, 0)),
        ({"compute_time": "200ms", "optimizer_time": "40ms"}, (60, 100, 40)),
        ({"compute_time": "200ms", "parallel": "fsdp4"}, (60, 100, 10)),
    ],
)
def test_the_options_set_the_times(table, options, expected):
    assert times(testbed.load_scenario(workload=table, **options).jobs[0].workload) == pytest.approx(expected)


def test_a_compute_time_needs_something_to_scale(table):
    with pytest.raises(testbed.InputError, match="--compute-time: it must be more than the optimizer's 2 ms"):
        testbed.load_scenario(compute_time="2ms", optimizer_time="2ms")
    table.write_text("layer,bytes,forward_ms,backward_ms\na,4,0,0")
    with pytest.raises(testbed.InputError, match="--compute-time: m has no compute"):
        testbed.load_scenario(workload=table, compute_time="2ms")


def test_a_file_s_times_do_not_pass_to_another_workload(tmp_path):
    (path := tmp_path / "s.toml").write_text('[[jobs]]\ncompute_time = "1s"\noptimizer_time = "5ms"')
    assert testbed.load_scenario(path, workload="bert").jobs[0].workload == load_workload("bert")


def test_the_compute_time_of_a_split_model_is_that_of_the_whole():
    split = {"workload": "gpt-25m", "parallel": "tp2-pp2"}
    workload = testbed.load_scenario(compute_time="2s", optimizer_time="400ms", **split).jobs[0].workload
    assert (workload.compute_ms, workload.optimizer_ms) == pytest.approx((500, 100))


@pytest.mark.parametrize(("parallel", "shards"), [("dp2", 1), ("tp2", 2), ("fsdp2", 2), ("pp4", 4), ("pp2-dp2", 2)])
def test_the_ranks_of_a_split_model_update_their_shares_at_once(parallel, shards):
    job = {"workload": "gpt-25m", "parallel": parallel}
    assert serial_ms(optimizer_time="400ms", **job) - serial_ms(**job) == pytest.approx(400 / shards)


@pytest.mark.parametrize("servers", [0, 1])
def test_the_optimizer_adds_its_time_to_a_serial_iteration(table, servers):
    job = {"workload": table, "workers": 2, "servers": servers}
    assert serial_ms(**job) - serial_ms(optimizer_time="0ms", **job) == pytest.approx(20)
