"""A process of torchrun. The second one runs out of memory in its fourth step, until the passes are smaller."""

import os
import sys

from tune_magics.worker.train import loop, ranks

if __name__ == "__main__":
    backward = loop.Learner._backward

    def run_out(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    def limited(learner, batch, step, most_passes=None):
        if (step, os.environ["RANK"], sys.argv[3]) == (3, "1", "0"):
            learner._setup.bare.get_decoder().layers[1].register_forward_hook(run_out)
        return backward(learner, batch, step, most_passes)

    loop.Learner._backward = limited
    ranks.main()
