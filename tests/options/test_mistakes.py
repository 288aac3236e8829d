"""Options and inputs that once passed in silence, or ended in a traceback."""

import os
from contextlib import suppress

import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.cli.commands import COMMANDS
from dlrm_pipeline.cli.main import main
from tests.support import SMALL, assert_same_weights, own_log


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_number_has_bounds(command):
    for name, option in command.options.declared().items():
        for value in ("-5", "1e300", str(10**20 if option.kind is not float else 10**40), "nan"):
            if option.kind in (int, float, tuple[int, ...]):
                with pytest.raises(dp.PipelineError, match=name.replace("_", "-")):
                    command.options.parse({name: value})


@pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
def test_the_largest_value_of_each_training_option_trains_or_is_explained(own_data, fit):
    endless = (
        "epochs",
        "max_steps",
        "trials",
        "members",
        "num_workers",
        "threads",
        "embedding_dim",
        "top_mlp",
        "bottom_mlp",
    )
    finished = 0
    for name, option in COMMANDS["train"].options.declared().items():
        if option.kind in (int, float) and name not in endless:
            with suppress(dp.PipelineError):
                fit(own_data, max_steps=2, **{name: option.most or {int: 2**63 - 1, float: 1e30}[option.kind]})
                finished += 1
    assert finished > 10


@pytest.mark.parametrize("sizes", ["-5", "8--5", "8,-5", [8, 0]])
def test_a_negative_layer_size_is_not_read_as_a_positive_one(own_data, sizes):
    with pytest.raises(dp.PipelineError, match="--top-mlp"):
        dp.DLRM(own_data, top_mlp=sizes)


def test_a_flag_that_is_given_twice_is_never_ignored_in_silence(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["preprocess", "--weight", "a", "--weight", "b"])
    assert "--weight is given twice, as 'a' and as 'b'" in capsys.readouterr().err
    main(["generate", str(tmp_path / "rows.txt"), "--rows", "5", "--rows", "7"])
    assert "--rows is given twice" in capsys.readouterr().err and (tmp_path / "rows.txt").read_text().count("\n") == 7


def test_weights_that_are_all_zero_are_refused_and_huge_ones_work(prepare, fit):
    frame = own_log(1000)
    with pytest.raises(dp.PipelineError, match="weight w is 0 in every training row"):
        prepare(frame.assign(w=0), weight="w")
    with pytest.warns(dp.PipelineWarning, match="0 in every test row"):
        prepare(frame.assign(w=frame.index < 900).astype({"w": int}), weight="w")
    with pytest.warns(dp.PipelineWarning, match=r"reaches 3\.0e\+38"):
        huge = fit(prepare(frame.assign(w=3e38), weight="w"), no_report=False)
    plain = fit(prepare(frame.assign(w=1), weight="w"))
    assert_same_weights(huge, plain)
    assert huge.metrics["test"] == pytest.approx(plain.metrics["test"])


def test_held_out_rows_that_are_the_training_rows_are_pointed_out(log, prepare, tmp_path):
    (tmp_path / "link.txt").symlink_to(log)
    for split in ("val", "test"):
        with pytest.raises(dp.PipelineError, match=f"--{split} names .*link.txt, which is also a training input"):
            prepare(log, **{split: tmp_path / "link.txt"})
    with pytest.warns(dp.PipelineWarning, match="also a training input"):
        prepare(own_log(99), val=own_log(99))


def test_the_cache_must_be_a_folder_of_its_own(own_data, tmp_path):
    for cache in (tmp_path / "run", tmp_path / "run/cache", own_data.path):
        with pytest.raises(dp.PipelineError, match=r"--cache-dir .* is within"):
            dp.train(own_data, tmp_path / "run", cache_dir=cache)


@pytest.mark.parametrize("name", ["user_id (remainder)", "user_id (quotient)", "(numeric buckets)"])
def test_a_column_may_have_the_name_of_a_table(prepare, fit, name):
    frame = own_log(500)
    runs = [fit(prepare(rows), qr_above=30) for rows in (frame, frame.rename(columns={"site": name}))]
    assert_same_weights(*runs)


def test_a_link_to_itself_is_explained_wherever_a_path_goes(own_data, own_run, log, tmp_path):
    loop = tmp_path / "loop.csv"
    os.symlink(loop, loop)
    for call in (
        lambda: dp.preprocess(loop, tmp_path / "data"),
        lambda: dp.preprocess(log, loop / "data"),
        lambda: dp.preprocess(log, tmp_path / "data", extend=loop),
        lambda: dp.preprocess(log, tmp_path / "data", schema=loop),
        lambda: dp.train(loop, tmp_path / "run"),
        lambda: dp.train(own_data, loop),
        lambda: dp.train(own_data, tmp_path / "run", init_from=loop, **SMALL),
        lambda: dp.train(own_data, tmp_path / "run", cache_dir=loop, **SMALL),
        lambda: dp.predict(own_run, own_log(5), loop),
        lambda: dp.export(own_run, loop),
        lambda: dp.compare(own_run, loop),
        lambda: dp.load(loop),
        lambda: dp.generate(loop),
        lambda: dp.import_checkpoint(loop, tmp_path / "run"),
    ):
        with pytest.raises(dp.PipelineError, match=r"loop\.csv"):
            call()


def test_a_lone_surrogate_is_explained(own_run, prepare):
    frame, broken = own_log(50).astype({"site": object}), "caf\udce9"
    frame.loc[7, "site"] = broken
    for call in (
        lambda: prepare(frame),
        lambda: own_run.predict(frame),
        lambda: own_run.predict(frame.to_dict("records")),
    ):
        with pytest.raises(dp.PipelineError, match=r"column site.*not valid Unicode"):
            call()
    with pytest.raises(dp.PipelineError, match="not valid Unicode"):
        prepare([{"label": 1, broken: "a"}])
    with pytest.raises(dp.PipelineError, match="--positive"):
        prepare(own_log(50), positive=broken)
