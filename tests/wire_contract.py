"""What both ways of making delay, jitter and loss must do: the relay and netem."""

import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from testbed.core.errors import RunError
from testbed.schema.topology import Impairment
from tests.wire_support import Bench, cross, sandboxed, settled


class Contract:
    method = None

    @sandboxed
    def test_each_hop_has_its_own_delay_in_both_directions(self):
        bench = Bench(hops=2)
        with bench.open(self.method) as wire:
            wire.set(0, Impairment(delay_s=0.02))
            wire.set(1, Impairment(delay_s=0.3))
            for hop, least_s, most_s in ((0, 0.02, 0.3), (1, 0.3, 0.6)):
                ends = bench.datagrams(hop)
                for sender, receiver in (ends, ends[::-1]):
                    assert least_s <= min(delay for _, delay in cross(sender, receiver, [16] * 5, 0.01)) < most_s
            report = wire.report()
        assert (report.method, report.failure) == (self.method, None)
        assert (report.forwarded, report.lost, report.overflowed) == (20, 0, 0)

    @sandboxed
    def test_jitter_spreads_the_delay(self):
        bench = Bench()
        with bench.open(self.method) as wire:
            wire.set(0, Impairment(delay_s=0.03, jitter_s=0.02))
            ends = bench.datagrams()
            delays = [cross(*ends)[0][1] for _ in range(50)]
        assert 0.01 <= min(delays) < 0.03
        assert max(delays) > 0.04

    @sandboxed
    def test_jitter_keeps_packets_of_all_sizes_in_order(self):
        # veth itself may reorder what is sent from different CPUs.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        bench = Bench()
        with bench.open(self.method) as wire:
            wire.set(0, Impairment(delay_s=0.02, jitter_s=0.02))
            arrivals = cross(*bench.datagrams(), [16, 3000, 16, 16, 1858, 1859] * 10)
        assert [number for number, _ in arrivals] == list(range(60))

    @sandboxed
    def test_the_ecn_field_crosses_unchanged(self):
        bench = Bench()
        with bench.open(self.method) as wire:
            wire.set(0, Impairment(delay_s=0.001))
            sender, receiver = bench.datagrams()
            receiver.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
            for codepoint in range(4):
                sender.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, codepoint)
                sender.send(b"x")
                assert receiver.recvmsg(1, 64)[1] == [(socket.IPPROTO_IP, socket.IP_TOS, bytes([codepoint]))]

    @sandboxed
    def test_loss_is_near_its_setting_and_counted(self):
        bench = Bench()
        with bench.open(self.method) as wire:
            wire.set(0, Impairment(loss=0.2))
            ends = bench.datagrams()
            for end in ends * 1000:
                end.send(b"x")
            report = settled(wire, 2000)
        assert 280 < report.lost < 520
        assert (report.forwarded, report.overflowed) == (2000 - report.lost, 0)

    @sandboxed
    def test_a_delay_holds_64_mb_and_drops_nothing(self):
        bench = Bench()
        with bench.open(self.method) as wire:
            wire.set(0, Impairment(delay_s=2))
            sender, _receiver = bench.datagrams()
            for number in range(8000):
                sender.send(bytes(8192))
                if number % 500 == 0:
                    wire.report()  # so that a busy machine cannot keep the relay from its ring
            report = settled(wire, 8000)
        assert (report.forwarded, report.lost, report.overflowed) == (8000, 0, 0)

    @sandboxed
    def test_tcp_arrives_intact_in_whole_gso_packets_while_the_delay_changes(self):
        bench = Bench()
        data = random.Random(0).randbytes(16_000_000)
        with bench.open(self.method) as wire, ThreadPoolExecutor() as pool:
            near, far = bench.stream()
            pool.submit(near.sendall, data)
            for part, delay_s in enumerate((0.001, 0.005, 0, 0.002)):
                pool.submit(wire.set, 0, Impairment(delay_s=delay_s)).result()
                intact = far.recv(4_000_000, socket.MSG_WAITALL) == data[part * 4_000_000 :][:4_000_000]
                assert intact
            report = wire.report()
            with bench.hosts[1].netlink() as netlink:
                stats = netlink.link("get", ifname="b0")[0].get_attr("IFLA_STATS64")
        assert (report.lost, report.overflowed) == (0, 0)
        assert stats["rx_bytes"] / stats["rx_packets"] > 9014

    @sandboxed
    def test_a_change_takes_effect_and_can_be_undone(self):
        bench = Bench()
        with bench.open(self.method) as wire:
            ends = bench.datagrams()
            wire.set(0, Impairment(delay_s=0.5))
            assert cross(*ends)[0][1] >= 0.5
            wire.set(0, Impairment(loss=1))
            ends[0].send(b"lost")
            assert settled(wire, 2).lost == 1
            wire.set(0, Impairment())
            assert min(delay for _, delay in cross(*ends, [16] * 5, 0.01)) < 0.5

    @sandboxed
    def test_it_leaves_the_namespace_as_it_was_and_opens_again(self):
        bench = Bench(hops=2)

        def state():
            with bench.middle.netlink() as netlink:
                links = [
                    (link.get_attr("IFLA_IFNAME"), link.get_attr("IFLA_MASTER")) for link in netlink.link("dump")
                ]
                qdiscs = [qdisc.get_attr("TCA_KIND") for qdisc in netlink.get_qdiscs()]
                return links, qdiscs, Path("/proc/thread-self/net/packet").read_text()

        before = state()
        for _ in range(2):
            with bench.open(self.method) as wire:
                cross(*bench.datagrams())
                assert wire.report().forwarded == 1
            assert state() == before

    @sandboxed
    def test_an_unknown_interface_is_an_error(self):
        bench = Bench()
        bench.hops = [("a0", "nonesuch")]
        with pytest.raises(RunError, match="no interface"), bench.open(self.method):
            pass
