"""The machine's own kernel may lack RED or DCTCP."""

from tests.support import run, run_json, write_scenario


def test_dctcp_runs_exactly_where_doctor_finds_what_it_needs(tmp_path):
    found = {check["name"]: check["ok"] for check in run_json("doctor")["checks"]}
    missing = [feature for feature in ("the red qdisc", "DCTCP") if not found[feature]]
    scenario = write_scenario(tmp_path, '[[jobs]]\nworkload = "model.csv"\n[topology]\nrate = "100mbit"')
    options = "--ecn 30kB --congestion-control dctcp --policy overlap --repeats 1 --slow 1 --clock real"
    done = run("compare", scenario, *options.split(), cwd=tmp_path)
    assert done.returncode == (2 if missing else 0)
    if missing:
        assert f"this machine lacks {missing[0]}" in done.stderr
        assert "The virtual clock has it" in done.stderr
