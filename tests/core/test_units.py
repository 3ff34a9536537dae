import pytest

from testbed.core.units import (
    format_duration,
    format_flops,
    format_rate,
    format_size,
    parse_flops,
    parse_rate,
    parse_size,
    parse_time,
)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *((parse_rate, text, 1e10) for text in ("10Gbit", "10 Gbps", "10Gb/s", " 10\xa0GBIT / s ", "1e10bps")),
        (parse_rate, "2.5gbit/s", 2.5e9),
        (parse_rate, "100mbit", 1e8),
        (parse_size, "25MiB", 25 * 2**20),
        (parse_size, "8MB", 8_000_000),
        (parse_size, "8mb", 8_000_000),
        (parse_size, "512 kB", 512_000),
        (parse_size, "100B", 100),
        (parse_size, "4.1MB", 4_100_000),
        *((parse_time, text, 50e-6) for text in ("50us", "50µs", "50μs", "0.05 ms")),
        (parse_time, "2s", 2),
        (parse_time, "0", 0),
        (parse_flops, "10tflops", 1e13),
        (parse_flops, "10 TFLOP/s", 1e13),
        (parse_flops, "500 GFLOPS", 5e11),
    ],
)
def test_parses(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "fault"),
    [
        (parse_rate, "10", "no unit"),
        (parse_rate, "10G", "10gbit"),
        (parse_rate, "10GBps", "10 Gbit/s, or 80 Gbit/s"),
        (parse_rate, "10GB/s", "bytes or bits"),
        (parse_rate, "2,5gbit", "decimal point"),
        (parse_size, "25", "no unit"),
        (parse_size, "25M", "25MiB"),
        (parse_size, "8Mb", "bits or bytes"),
        (parse_size, "8Mbit", "size in bytes"),
        (parse_size, "1.5B", "whole"),
        (parse_time, "50", "no unit"),
        (parse_time, "5m", "50us"),
        (parse_time, "1e-999s", "too small"),
        (parse_flops, "10T", "10tflops"),
    ],
)
def test_refusal_quotes_the_value_and_gives_the_fix(parse, text, fault):
    with pytest.raises(ValueError, match=fault) as caught:
        parse(text)
    assert repr(text) in str(caught.value)


@pytest.mark.parametrize("number", ["-1", "nan", "inf", "1e999", "1e99999999999999999999", "9" * 5000, ""])
@pytest.mark.parametrize(
    ("parse", "unit"), [(parse_rate, "gbit"), (parse_size, "MB"), (parse_time, "s"), (parse_flops, "tflops")]
)
def test_refuses_what_is_not_a_finite_amount(parse, unit, number):
    with pytest.raises(ValueError, match="such as"):
        parse(number + unit)


@pytest.mark.parametrize(
    ("format_", "value", "text"),
    [
        (format_rate, 1e10, "10 Gbit/s"),
        (format_rate, 2.5e9, "2.5 Gbit/s"),
        (format_rate, 999.99e6, "1 Gbit/s"),
        (format_flops, 1e13, "10 TFLOP/s"),
        (format_size, 553_430_176, "553 MB"),
        (format_size, 25 * 2**20, "25 MiB"),
        (format_size, 512_000, "512 kB"),
        (format_size, 0, "0 B"),
        (format_duration, 0, "0 s"),
        (format_duration, 50e-6, "50 µs"),
        (format_duration, 0.99999, "1 s"),
        (format_duration, 59.99, "1 min"),
        (format_duration, 80, "1 min 20 s"),
        (format_duration, 7500, "2 h 5 min"),
    ],
)
def test_formats(format_, value, text):
    assert format_(value) == text
