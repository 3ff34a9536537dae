"""testbed predict"""

import testbed
from testbed.analysis.store import to_json
from testbed.cli import render
from testbed.cli.options import Arguments, with_arguments


@with_arguments
def predict(arguments: Arguments) -> None:
    """Answer from the model alone: at once, and on any system."""
    prediction = testbed.predict(arguments.resolve(), out=arguments.out)
    if arguments.json:
        print(to_json(prediction))
    else:
        render.show_prediction(prediction)
