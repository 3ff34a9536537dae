import pytest

from testbed.backends.machine import FEATURES, SANDBOX
from testbed.backends.network import probes
from testbed.core.errors import MachineError


def missing():
    raise OSError("Operation not supported")


@pytest.mark.parametrize("feature", sorted({*probes._PROBES, *FEATURES} - {SANDBOX}))
def test_a_missing_feature_is_named_with_its_remedy(monkeypatch, feature):
    monkeypatch.setattr(probes.linux, "unshare", lambda _: None)
    for name in probes._PROBES:
        monkeypatch.setitem(probes._PROBES, name, missing if name == feature else lambda: None)
    with pytest.raises(MachineError) as raised:
        probes.require_features({})
    assert str(raised.value) == f"this machine lacks {feature} (Operation not supported). {FEATURES[feature]}"
