"""The parts of `testbed shape` that need no interface."""

import sys

import pytest

from testbed.cli.shape import shape
from testbed.core.errors import InputError
from testbed.queues.deploy import watcher
from testbed.queues.deploy.connections import Packet
from testbed.queues.deploy.selection import Selection
from testbed.schema.queue_tree import Flow

USUAL = {"policy": "net-newest", "rate": "9gbit"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"subnet": ["10.0.0.0/33"]}, "--subnet: '10.0.0.0/33' is no subnet"),
        ({"subnet": ["10.0.0.0/8,"]}, "--subnet: '' is no subnet"),
        ({"subnet": ["fd00::/64"]}, "is IPv6"),
        ({"subnet": [f"10.0.0.{number}" for number in range(33)]}, "at most 32"),
        ({"port": ["0"]}, "--port: '0' is no port"),
        ({"port": ["9-8"]}, "--port: '9-8' is no port"),
        ({"port": ["1-65536"]}, "is no port"),
        ({"port": ["1-65534", "3-65530"], "subnet": [f"10.0.0.{number}" for number in range(32)]}, "2048 filters"),
        ({"others": "0.2"}, "--others: '0.2' is no percentage"),
        ({"others": "100%"}, "from 1 to 99"),
        ({"policy": "net-marked", "others": "20%"}, "--others needs --subnet or --port"),
        ({"print_only": True}, "either --print or --unit"),
        ({"status": True}, "--status takes the interface and no other flag"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    with pytest.raises(InputError, match=words):
        shape("eth1", **USUAL | flags, unit=True)


def test_the_filters_of_a_range_take_exactly_its_ports():
    keys = [selector[-1] for selector in Selection.parse([], ["1000-1300, 65535"]).selectors()]
    for shift in (0, 16):
        taken = [port for port in range(2**16) if any(port << shift & key.mask == key.value for key in keys)]
        assert taken == [*range(1000, 1301), 65535]


def test_the_roster_follows_only_so_many_flows_and_drops_the_most_silent(monkeypatch):
    monkeypatch.setattr(watcher, "MAX_UNRANKED", 4)
    roster = watcher.Roster(lambda _: "open", forget_s=30)
    lane, slow, *requests = (Flow("10.0.0.1", port, "10.0.0.2", 80) for port in range(12))
    roster.hear([Packet(slow, 0)], now_s=0)
    for turn, request in enumerate(requests):
        roster.hear([Packet(lane, turn * 1000), Packet(request, 0)], now_s=turn)
    roster.hear([Packet(slow, 1000)], now_s=10)
    roster.review(now_s=11)
    assert roster.ranked == [lane]


def test_a_unit_keeps_each_argument_as_one_word_of_text(tmp_path, monkeypatch, capsys):
    name = 'my "$HOME" 100%h;\\é\nUser=x.toml'
    (tmp_path / name).write_text('scheduler = "lanes"\nqueue = "newest"\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", "/opt/my env/python")
    shape("a-%i", policy=name, rate="9 gbit", subnet=["10.0.0.0/24"], force=True, unit=True)
    lines = capsys.readouterr().out.splitlines()
    assert (
        f'ExecStart="/opt/my env/python" -m testbed shape "--policy={tmp_path}/'
        r'my \x22$$HOME\x22 100%%h;\x5c\xc3\xa9\x0aUser=x.toml" '
        '"--rate=9 gbit" --subnet=10.0.0.0/24 --force -- "a-%%i"'
    ) in lines
    assert {"Restart=on-failure", r"BindsTo=sys-subsystem-net-devices-a\x2d\x25i.device"} <= set(lines)


def test_the_unit_of_a_queue_without_a_watcher_undoes_it_when_stopped(capsys):
    shape("eth1", policy="net-marked", rate="9gbit", unit=True)
    settings = dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines() if "=" in line)
    assert (settings["Type"], settings["RemainAfterExit"]) == ("oneshot", "yes")
    assert settings["ExecStop"].endswith(" -m testbed shape --undo -- eth1")
