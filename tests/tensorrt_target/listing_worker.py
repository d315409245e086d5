"""The builder's worker, which also writes TensorRT's list of the engine's layers to LAYERS_FILE.

With no GPU an engine cannot be deserialized and inspected, but TensorRT logs the same list.
"""

import os
from pathlib import Path

from trtstack_builder.targets.tensorrt import worker

configure, make_logger = worker._configure, worker._logger


def configure_in_detail(trt, builder, job):
    config = configure(trt, builder, job)
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # the list does not show it
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    return config


def make_listing_logger(trt, report):
    class Logger(type(make_logger(trt, report))):
        def log(self, severity, text):
            super().log(severity, text)
            if text.startswith("Layers:"):
                Path(os.environ["LAYERS_FILE"]).write_text(text)

    return Logger()


if __name__ == "__main__":
    worker._configure, worker._logger = configure_in_detail, make_listing_logger
    worker.main()
