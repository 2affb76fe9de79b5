"""Each row of the table in docs/libraries.md that is not exact is told at submit."""

import pytest

from jupyter_preempt import PreemptError
from jupyter_preempt.api.submit import prepare
from jupyter_preempt.capture.cell import Kernel, Request, capture_cell
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.model.spec import Gpus, Spec

XGB, LGB = "import xgboost as xgb\n", "import lightgbm as lgb\n"
KERAS = "import os, keras\nos.environ['KERAS_BACKEND'] = {!r}\nkeras.Model().fit(keras.utils.PyDataset({}))"
HF = "import transformers as t\nt.Trainer(args=t.TrainingArguments({})).train()"
LIGHTNING = "import lightning as L\nL.Trainer(strategy={!r}).fit(0)"
DDP = "import torch.distributed as dist\ndist.init_process_group()\nfor n in 'ab': pass"


def notes_for(code, **options):
    return " ".join(
        prepare.prepare_text(
            prepare.SubmitOptions(parse_options(options)), code, "<cell 1>"
        ).record.notes
    )


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (XGB + "xgb.XGBRegressor(colsample_bynode=0.5).fit(0, 0)", "behind colsample_bynode"),
        (XGB + "p = {}\np['subsample'] = 1 / 2\nxgb.train(p, 0)", "behind subsample"),
        (XGB + "xgb.train({'booster': 'dart'}, 0)", "behind booster=dart"),
        (LGB + "lgb.train({'bagging_fraction': 0.5, 'bagging_freq': 1}, 0)", "bagging_fraction"),
        (LGB + "lgb.LGBMRegressor(boosting_type='goss').fit(0, 0)", "boosting_type=goss"),
        (LGB + "lgb.train({'feature_fraction': 0.9}, 0)", "behind feature_fraction"),
        (LGB + "lgb.train({}, lgb.Dataset(0, init_score=[1]))", "to an init_score"),
        (KERAS.format("tensorflow", ""), "shuffles differently"),
        (KERAS.format("jax", "workers=4"), "shuffles differently"),
        (LIGHTNING.format("ddp_notebook"), "processes that it starts itself"),
        (
            "import accelerate\naccelerate.notebook_launcher(print)",
            "processes that it starts itself",
        ),
        ("import torch\ntorch.distributed.fsdp.FullyShardedDataParallel(0)", "fully_shard instead"),
    ],
)
def test_what_is_not_exact_is_said(code, said):
    assert said in notes_for(code)


def test_a_search_starts_again_only_with_several_ranks():
    code = XGB + "import sklearn\nsklearn.GridSearchCV(xgb.XGBRegressor()).fit(0)"
    assert "several trainings" in notes_for(code, ranks=2) and not notes_for(code)


@pytest.mark.parametrize(
    "code",
    [
        XGB + "xgb.XGBRegressor(subsample=1.0, max_depth=3).fit(0, 0)",
        LGB + "lgb.LGBMRegressor(subsample=0.5).fit(0, 0)",  # Without a frequency, it does not bag.
        KERAS.format("torch", "workers=1"),
        HF.format("'out'"),
        HF.format("fsdp='full_shard'"),
        HF.format("deepspeed='ds.json'"),
        LIGHTNING.format("ddp"),
        LIGHTNING.format("fsdp"),
    ],
)
def test_what_is_exact_has_no_note(code):
    assert notes_for(code) == ""


def test_settings_in_the_kernels_values_are_seen(kernel):
    kernel.run(LGB + "model = lgb.LGBMRegressor(feature_fraction=0.5)")
    assert "behind feature_fraction" in kernel.submit("model.fit(0, 0)", "--dry-run").text


def ranks(code, tmp_path, **spec):
    request = Request(code, "<cell 1>", 1, Spec(gpus=Gpus(count=4), **spec), tmp_path)
    return capture_cell(Kernel(), request).draft.ranks


def test_each_gpu_gets_a_process_only_where_the_code_joins_them(tmp_path):
    assert [ranks(code, tmp_path) for code in (DDP, HF.format(""), "import torch")] == [4, 4, 1]
    assert ranks(f"dict(device_map='auto')\n{HF.format('')}", tmp_path) == 1
    assert ranks(DDP, tmp_path, ranks=2) == 2
    with pytest.raises(PreemptError, match="nothing in it makes them work together"):
        ranks("import torch", tmp_path, nodes=2)
