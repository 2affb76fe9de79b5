"""A parallel map, or a library's own map or search, keeps its finished items."""

import pytest
from rigs.long_calls import killed_part_way

JOBLIB = "from joblib import Parallel, delayed\n"
EXECUTORS = "from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor\n"
DATASET = "from datasets import Dataset, load_from_disk\nrows = Dataset.from_dict({'n': list(range(300))})\n"
MAPS = {
    "Pool.map": "import multiprocessing\nwith multiprocessing.Pool(2) as pool:\n"
    "    result = pool.map(slow, range(300))",
    "Executor.map": EXECUTORS + "with ProcessPoolExecutor(2) as pool:\n"
    "    result = list(pool.map(slow, range(300)))",
    "the end of a pool's block": EXECUTORS + "with ThreadPoolExecutor(2) as pool:\n"
    "    futures = [pool.submit(slow, n) for n in range(300)]\n"
    "result = [future.result() for future in futures]",
    "joblib's processes": JOBLIB + "with Parallel(2) as parallel:\n"
    "    result = parallel(delayed(slow)(n + random.randrange(9)) for n in range(300))\n"
    "    result += parallel([delayed(slow)(1)])",
    "joblib's threads": JOBLIB
    + "result = Parallel(2, prefer='threads')(delayed(slow)(n) for n in range(300))",
    "Dataset.map from a file": DATASET + "rows.save_to_disk('rows')\n"
    "rows = load_from_disk('rows').map(lambda row: {'m': slow(row['n'])}, writer_batch_size=3)\n"
    "result = list(rows['m'])",
    "a search over an adapted library": "import numpy as np, xgboost\n"
    "from sklearn.model_selection import GridSearchCV\n"
    "x = np.random.default_rng(0).random((40, 2)); y = x.sum(1)\n"
    "score = lambda model, x, y: model.score(x, y) + slow()\n"
    "model = xgboost.XGBRegressor(n_estimators=3, n_jobs=1)\n"
    "grid = {'learning_rate': np.linspace(0.1, 1, 30)}\n"
    "result = GridSearchCV(model, grid, scoring=score).fit(x, y).cv_results_['mean_test_score'].tolist()",
}
SLOWER = {
    "Dataset.map in memory": DATASET + "double = lambda rows: {'m': list(map(slow, rows['n']))}\n"
    "result = list(rows.map(double, batched=True, batch_size=2)['m'])",
    "minimize": "import numpy as np\nfrom scipy.optimize import minimize, rosen\n"
    "result = minimize(lambda x: rosen(x) + slow(), np.zeros(4), method='L-BFGS-B').x.tolist()",
}


@pytest.mark.parametrize(
    "name", [*MAPS, *(pytest.param(name, marks=pytest.mark.soak) for name in SLOWER)]
)
def test_finished_items_are_kept(cells, name):
    _, kept = killed_part_way(cells, {**MAPS, **SLOWER}[name], after=20)
    assert kept >= 12


def test_a_task_in_flight_does_not_hold_up_checkpoints_and_runs_again(cells):
    code = """import multiprocessing, os
def task(n):
    if n == 0 and os.environ.get("JUPYTER_PREEMPT_ATTEMPT") == "1":
        time.sleep(600)
    return slow(n)
with multiprocessing.Pool(2) as pool:
    result = pool.map(task, range(200))"""
    _, kept = killed_part_way(cells, code, after=10)
    assert kept >= 9
