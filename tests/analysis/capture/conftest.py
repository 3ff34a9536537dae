import pytest

from testbed.analysis.capture.analyze import Reading, analyze_file


@pytest.fixture
def analyzed(tmp_path):
    def analyze(data, **known):
        (tmp_path / "capture").write_bytes(data)
        return analyze_file(tmp_path / "capture", Reading(**known))

    return analyze
