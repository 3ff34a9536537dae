"""The jobs that people run today: clipping, a language model in emulation, and a profiler's trace."""

from harness import Harness, by_name, measured, median_ms, policies, scaling, show, table

VIRTUAL = ("--clock", "virtual", "--seed", 1)


def clipping_in_halves(harness: Harness) -> None:
    show(result := harness.stored("halves", "compare", "equal-layers", "--clip", *VIRTUAL))
    overlap_ms = median_ms(result, "overlap")
    tie = all(abs(median_ms(result, name) / overlap_ms - 1) < 0.01 for name in ("app-priority", "net-newest"))
    gain = max(median_ms(result, name) for name in ("app-split", "net-split")) <= 530
    print(f"Two ties with overlap, and the halves within 530 ms: {harness.target('halves', tie and gain)}\n")

    rows = []
    for norm in (0.01, 1000):
        flags = ("--train", "mlp", "--workers", 3, "--repeats", 1, "--clip-norm", norm, *VIRTUAL)
        trained = harness.stored(f"clip-{norm}", "compare", *flags, *policies("ddp", "app-split", "net-split"))
        for name, policy in by_name(trained).items():
            last, difference = (policy["numerics"][key] for key in ("last_loss", "loss_difference"))
            met = harness.target(f"{name} clipped to {norm}", difference < 1e-5)
            rows.append([norm, name, measured(policy), f"{last:.6f}", f"{difference:.1e}", met])
    table(["Norm", "Policy", "Measured ms", "Last loss", "Largest difference from ddp's loss", "Target"], rows)


def llama(harness: Harness) -> None:
    result = harness.stored("llama", "compare", "--workload", "llama-8b", "--workers", 16, *VIRTUAL)
    print(f"With {scaling(result)}, in {result['command_s']:.0f} s:\n")
    errors = {name: median_ms(result, name) / own["predicted_ms"] - 1 for name, own in by_name(result).items()}
    rows = [
        [name, measured(own), f"{own['predicted_ms']:.1f}", f"{errors[name]:+z.2%}"]
        for name, own in by_name(result).items()
    ]
    table(["Policy", "Measured ms", "Predicted ms", "Difference"], rows)
    close = max(map(abs, errors.values())) <= 0.03 and all(own["trusted"] for own in result["policies"])
    print(f"Within 3%: {harness.target('llama accuracy', close)}. ", end="")
    print(f"Within 5 minutes: {harness.target('llama time', result['command_s'] <= 300)}\n")


def real_workloads(harness: Harness) -> None:
    trace = harness.profile("kineto/resnet50-ddp-a100.json.gz")
    predicted = harness.testbed(
        "predict", "--workload", trace, "--rate", "400gbit", "--workers", 2, *policies("ddp")
    )
    size, step_ms = predicted["workload"]["bytes"], predicted["policies"][0]["predicted_ms"]
    met = harness.target("trace", size == 102_228_128 and abs(step_ms / 222 - 1) <= 0.03)
    print(f"The trace has {size:,} bytes, and a predicted step of {step_ms:.1f} ms: {met}")
    named = harness.testbed("predict", "--workload", "hf:distilbert/distilgpt2", "--dtype", "fp32")
    count = named["workload"]["bytes"] // 4
    print(f"distilgpt2 has {count:,} parameters: {harness.target('distilgpt2', count == 81_912_576)}\n")


SECTIONS = [clipping_in_halves, llama, real_workloads]
