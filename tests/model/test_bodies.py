"""What every model in `MODELS` must do. tests/training/test_ranks.py runs each on several ranks too."""

import itertools
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.options.recipe import MODELS
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import SMALL, assert_same_weights, own_log


@pytest.mark.parametrize("model", MODELS)
def test_it_learns_resumes_exactly_and_exports(own_data, fit, tmp_path, model):
    options, rows = SMALL | {"model": model, "epochs": 4}, own_log(99, seed=3)
    run = fit(own_data, **options)
    assert run.metrics["test"]["auc"] > 0.7 and run.options["model"] == model
    with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "resumed", **options | {"quiet": False})
    assert_same_weights(dp.train(None, tmp_path / "resumed", resume=True, quiet=True, no_report=True), run)
    exported = dp.export(run.path, tmp_path / "export", quiet=True)
    np.testing.assert_allclose(exported.predict(rows), run.predict(rows), atol=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_it_starts_at_the_click_rate_and_every_weight_gets_a_gradient(own_data, model):
    network, batch = dp.DLRM(own_data, model=model), dp.collate(own_data.train[:])
    logits = network(batch)
    assert logits.sigmoid().mean().item() == pytest.approx(batch.label.mean().item(), abs=0.05)
    torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.label).backward()
    assert not [name for name, weight in network.named_parameters() if not weight.grad.any()]


def body_and_vectors(data, model, **options):
    network = dp.DLRM(data, model=model, embedding_dim=4, **options).eval()
    return network.body, torch.randn(5, network.architecture.vectors, 4, generator=torch.Generator().manual_seed(0))


def test_deepfm_follows_its_formula(own_data):
    body, batch = body_and_vectors(own_data, "deepfm")
    expected = [
        body.first_order.weight[0] @ row.flatten()
        + sum(left @ right for left, right in itertools.combinations(row, 2))
        + body.deep(row.flatten())[0]
        for row in batch
    ]
    torch.testing.assert_close(body(batch), torch.stack(expected))


@pytest.mark.parametrize("interaction", ["cross", torch.nn.Flatten(1)])
def test_an_option_that_a_model_does_not_read_is_refused(own_data, interaction):
    with pytest.raises(dp.PipelineError, match="--model deepfm has no use for --interaction"):
        dp.DLRM(own_data, model="deepfm", interaction=interaction)
