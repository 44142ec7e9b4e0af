"""Peak memory of ``weight_statistics`` on a large network, with random weights and images.

The layers' widths and the batch size set the peak. Further samples add only their pixels.
"""

import resource
import time

import torch

from art_s2o import weight_statistics
from art_s2o.models import create_model
from art_s2o.statistics.estimate import ESTIMATORS
from benchmarks import common


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--model", default="wrn_34_10")
    parser.add_argument("--estimator", choices=ESTIMATORS, default="laplace")
    parser.add_argument("--samples", type=int, default=32)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    model = create_model(options.model, 10).eval()
    x, y = torch.rand(options.samples, 3, 32, 32), torch.randint(10, (options.samples,))
    start = time.process_time()
    found = weight_statistics(model, x, y, eps=8 / 255, estimator=options.estimator)
    row = {
        "model": options.model,
        "layers": len(found.layers),
        "samples": options.samples,
        "CPU seconds": round(time.process_time() - start),
        "peak GB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
    }
    common.publish(options.results / f"statistics_memory_{options.estimator}.json", [row])


if __name__ == "__main__":
    main()
