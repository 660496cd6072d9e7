"""How often a run ranks a query's own video first among twenty: by the model's scores, and as `find` does.

python -m benchmarks.video.across_videos RUN QUERIES FEATURES
"""

import argparse

import numpy as np

from vtgfast.data import Query
from vtgfast.runs.folder import Run
from vtgfast.runs.matcher import Matcher
from vtgfast.training import LoadedRun
from vtgfast.video.search.trained import TrainedSearch, by_matcher

VIDEOS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "queries", "features"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    run, rng = LoadedRun(arguments.run), np.random.default_rng(1)
    queries, matcher = run.read_queries(arguments.queries), Matcher.load(Run(arguments.run))
    videos = sorted({query.vid for query in queries})
    ranks = {"the model's scores": [], "find": []}
    for query in queries:
        others = rng.permutation([vid for vid in videos if vid != query.vid])[: VIDEOS - 1].tolist()
        asked = [Query(index, vid, query.text) for index, vid in enumerate([query.vid, *others])]
        dataset = run.dataset(asked, arguments.features)
        own = np.array(
            [np.log(answer.prediction.scores[0]) + answer.evidence for answer in run.infer(dataset)]
        )
        ranks["the model's scores"].append((own[1:] >= own[0]).sum())
        order = dict.fromkeys(
            hit.video for hit in TrainedSearch(run, dataset, by_matcher(matcher, dataset)).hits()
        )
        ranks["find"].append(list(order).index(0))
    for name, found in ranks.items():
        first, five = (100 * np.mean(np.array(found) < top) for top in (1, 5))
        print(f"{name}: first {first:.1f}%, in the top five {five:.1f}%, of {len(found)} queries")


if __name__ == "__main__":
    main()
