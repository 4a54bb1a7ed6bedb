from types import SimpleNamespace

from distill.evaluation.objective import measure_objective
from distill.evaluation.results import SplitResults
from tests.distill.evaluation.support import make_record


def test_pooled_objective_compares_scores_only_within_a_category():
    scores = {("good", "nut"): 1, ("crack", "nut"): 2, ("good", "bolt"): 11, ("crack", "bolt"): 12}
    results = SplitResults([(make_record(*group), score) for group, score in scores.items()])
    validator = SimpleNamespace(has_defects=True)
    assert measure_objective(validator, results)["image_auroc"] == 1
    assert measure_objective(validator, results, by_category=False)["image_auroc"] == 0.75
