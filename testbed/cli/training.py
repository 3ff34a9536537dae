"""The losses of real training, for people."""

from testbed.cli.console import show, show_table
from testbed.schema.result import Numerics, Result


def show_losses(result: Result) -> None:
    trained = [(policy, policy.numerics) for policy in result.policies if policy.numerics]
    if not trained:
        return
    first = trained[0][1]
    base = next(policy for policy in result.policies if policy.name == first.reference).iteration_ms
    rows = [
        [
            policy.name,
            f"{base.median / policy.iteration_ms.median:.2f}x" if base and policy.iteration_ms else "-",
            _loss(numerics.first_loss),
            _loss(numerics.last_loss),
            "" if policy.name == first.reference else _against(numerics) if policy.lossless else "lossy",
        ]
        for policy, numerics in trained
    ]
    show()
    headers = ["policy", f"over {first.reference}", "first loss", "last loss", f"against {first.reference}"]
    show_table(headers, rows, numeric=(1, 2, 3))
    show()
    paced = " Compute was real, and paced to its profiled times." if result.scaling.slow > 1 else ""
    counts = sorted(numerics.steps for _, numerics in trained)
    steps = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    show(f"Losses are over the first repeat's {steps} steps, and count even if times are untrusted.{paced}")


def _loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.6g}"


def _against(numerics: Numerics) -> str:
    if numerics.same_parameters:
        return "the same parameters, bit for bit"
    if numerics.loss_difference is None:
        return "-"
    return f"losses within {numerics.loss_difference:.1e} of each other"
