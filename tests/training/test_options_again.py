"""A run's options and its config.toml each train its recipe again."""

import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.cli.main import main
from tests.support import OWN_MODEL, SMALL, assert_same_weights, own_log, small_options, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
QUIET = {"quiet": True, "no_report": True}
RECIPES = {
    "first guess": {"trials": 1},
    "preset": {"preset": "dlrm-kaggle", "max_steps": 5},
    "another body": small_options("autoint"),
    "regression": {"init": "regression"},
    "small tables": SMALL | {"mixed_widths": True, "qr_above": 10_000, "min_count": 1},
    "columns": SMALL | {"ignore": "site", "monotone": "price:+", "batch_norm": True, "max_steps": 9},
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_options_and_the_config_give_the_same_weights(name, own_data, data, tmp_path):
    data = data if name == "small tables" else own_data
    run = dp.train(data, tmp_path / "first", **RECIPES[name] | QUIET)
    for place, options in (("options", run.options), ("config", {"config": run.path / "config.toml"})):
        again = dp.train(data, tmp_path / place, **options, **QUIET)
        assert_same_weights(again, run)
        assert "search" not in again.metrics["train"]


def test_an_ensembles_options_give_its_best_member_and_can_be_changed(own_data, fit, tmp_path):
    run = fit(own_data, trials=3, members=2)
    again = dp.train(own_data, tmp_path / "again", **run.options, **QUIET)
    assert again.options == run.options and again.history.val_loss.tolist() == run.history.val_loss.tolist()
    changed = dp.train(own_data, tmp_path / "changed", **run.options | {"model": OWN_MODEL["model"]}, **QUIET)
    assert changed.options == run.options | {"model": "custom Mine"}


def test_flags_take_the_place_of_a_configs_lines(own_data, tmp_path):
    (config := tmp_path / "mine.toml").write_text(
        '\ufeffbatch-size = 64\r\nmax_steps = 9\r\ntop_mlp = [8, 4]\r\nmonotone = { price = "+" }\r\nno_report = true'
    )
    main(
        [
            "train",
            "--data",
            str(own_data.path),
            "--out",
            str(tmp_path / "run"),
            "--config",
            str(config),
            "--max-steps",
            "2",
        ]
    )
    options = dp.load(tmp_path / "run").options
    assert [options[name] for name in ("batch_size", "max_steps", "top_mlp", "monotone")] == [
        64,
        2,
        [8, 4],
        ["price:+"],
    ]
    assert not (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_sise = 3", "no option 'batch_sise'. Did you mean"),
        ("epochs = 1\nepochs: 3", "line 2"),
        ("epochs = 0", "--epochs must be at least 1"),
        ("[train]\nepochs = 3", "no option 'train'"),
        ("out = 'runs/x'", "pass --out to the command"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_is_named(own_data, tmp_path, text, message):
    if text:
        (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(dp.PipelineError, match=rf"bad\.toml: .*{message}"):
        dp.train(own_data, tmp_path / "run", config=tmp_path / "bad.toml")


def test_an_edited_config_leaves_its_run_usable(prepare, fit, tmp_path):
    run = fit(prepare(trending(2000), event_delay="1m"))
    (run.path / "config.toml").write_text("epochs = 7")
    later = trending(900, days=2, first_day=8)
    for copy in (dp.refresh(run, later, tmp_path / "fresh", quiet=True), dp.calibrate(run, later, tmp_path / "scaled")):
        assert (copy.path / "config.toml").read_text() == "epochs = 7"


def test_a_backtest_takes_a_config_and_ignores_a_column_once(own_run, tmp_path):
    options = {"config": own_run.path / "config.toml", "ignore": "site", "every": "4d", "quiet": True}
    result = dp.backtest(own_log(2000).drop(columns="w"), tmp_path / "out", **options)
    assert result.overall.index.tolist() == ["frozen", "updated", "retrained"]


@pytest.mark.parametrize("model", ["deepfm", OWN_MODEL["model"]])
def test_another_model_takes_the_lines_of_a_config_that_it_reads(own_data, own_run, tmp_path, model):
    run = dp.train(own_data, tmp_path / "run", config=own_run.path / "config.toml", model=model, **QUIET)
    assert run.options["model"] != "dlrm" and run.options["batch_size"] == own_run.options["batch_size"]
    assert dp.train(own_data, tmp_path / "next", init_from=run, **QUIET).options["model"] == run.options["model"]
