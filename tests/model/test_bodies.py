"""What every model in `MODELS` must do. tests/backends/test_ranks.py runs each on several ranks too."""

import itertools
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.model.bodies.body import body_class
from dlrm_pipeline.options.recipe import Recipe
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import MODELS, assert_same_weights, own_log, small_options


@pytest.mark.parametrize("model", MODELS)
def test_it_learns_resumes_exactly_and_exports(own_data, tmp_path, model):
    options, rows = small_options(model) | {"epochs": 4, "dropout": 0.1, "click_statistics": 3}, own_log(99, seed=3)
    options |= {"batch_norm": "batch_norm" in body_class(model).options}
    run = dp.train(own_data, tmp_path / "run", **options)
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
    assert logits.sigmoid().mean().item() == pytest.approx(batch.label.mean().item(), abs=0.12)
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


def layer_norm(values, norm):
    return (values - values.mean()) / (values.var(correction=0) + 1e-5).sqrt() * norm.weight + norm.bias


def randomized(body):
    for weight in body.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return body


def test_dcnv3_follows_its_formula(own_data):
    body, batch = body_and_vectors(own_data, "dcnv3", cross_layers=2)

    def network(layers, first, exponential):
        values = first
        for layer in layers:
            half = layer.linear.weight @ values + layer.linear.bias
            masked = half * layer_norm(half, layer.mask_norm).clamp(min=0)
            values = (values if exponential else first) * torch.cat([half, masked]) + values
        return values

    def logit(row):
        first, weights = torch.cat([*row[:, :2], *row[:, 2:]]), body.output.weight[0].chunk(2)
        linear, exponential = network(body.linear_layers, first, False), network(body.exponential_layers, first, True)
        return (weights[0] @ linear + weights[1] @ exponential) / 2 + body.output.bias[0]

    torch.testing.assert_close(randomized(body)(batch), torch.stack([logit(row) for row in batch]))


def test_finalmlp_follows_its_formula(own_data):
    body, batch = body_and_vectors(own_data, "finalmlp", top_mlp="9-16")

    def logit(row):
        left, right = (
            mlp(row.flatten() * 2 * gate.sigmoid()) for mlp, gate in zip(body.streams, body.gates, strict=True)
        )
        heads = zip(left.chunk(8), body.bilinear, right.chunk(8), strict=True)
        return body.output(torch.cat([left, right]))[0] + sum(one @ matrix @ other for one, matrix, other in heads)

    torch.testing.assert_close(randomized(body)(batch), torch.stack([logit(row) for row in batch]))


def test_autoint_follows_its_formula(own_data):
    body, batch = body_and_vectors(own_data, "autoint", cross_layers=2)

    def attend(layer, vectors, vector):
        heads = []
        for query, key, value in zip(
            *(part.weight.chunk(2) for part in (layer.query, layer.key, layer.value)), strict=True
        ):
            scores = torch.stack([(query @ vector) @ (key @ other) for other in vectors]).exp()
            heads.append(
                sum(score * (value @ other) for score, other in zip(scores, vectors, strict=True)) / scores.sum()
            )
        return (torch.cat(heads) + layer.residual.weight @ vector).clamp(min=0)

    def logit(vectors):
        for layer in body.layers:
            vectors = [attend(layer, vectors, vector) for vector in vectors]
        return body.output(torch.cat(vectors))[0]

    torch.testing.assert_close(randomized(body)(batch), torch.stack([logit(row) for row in batch]))


def test_masknet_follows_its_formula(own_data):
    body, batch = body_and_vectors(own_data, "masknet", top_mlp="9-5")

    def logit(row):
        standard = torch.cat([(vector - vector.mean()) / (vector.var(correction=0) + 1e-5).sqrt() for vector in row])
        values = standard * body.vector_norm.weight + body.vector_norm.bias
        for block in body.blocks:
            aggregate, project = block.mask.layers
            mask = project(aggregate(row.flatten()).clamp(min=0))
            values = layer_norm(block.linear.weight @ (mask * values), block.norm).clamp(min=0)
        return body.output(values)[0]

    torch.testing.assert_close(randomized(body)(batch), torch.stack([logit(row) for row in batch]))


def body_of_two_outcomes(model, **options):
    body = randomized(body_class(model)(3, Recipe(embedding_dim=4, **options), 2))
    return body, torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


def mixed(gate, values, expert_outputs):
    scores = (gate.scores.weight @ values).exp()
    return sum(score * output for score, output in zip(scores, expert_outputs, strict=True)) / scores.sum()


def towers(body, inputs):
    return torch.stack([body.towers.output(body.towers.hidden[k](values))[k] for k, values in enumerate(inputs)])


def test_mmoe_follows_its_formula():
    body, batch = body_of_two_outcomes("mmoe", top_mlp=(9, 5), experts=3)
    expected = [
        towers(body, [mixed(gate, row, [expert(row) for expert in body.experts]) for gate in body.gates])
        for row in batch.flatten(1)
    ]
    torch.testing.assert_close(body(batch), torch.stack(expected))


def test_ple_follows_its_formula():
    body, batch = body_of_two_outcomes("ple", top_mlp=(9, 5), experts=3)
    lower, upper = body.levels

    def heads(row):
        shared, own = [expert(row) for expert in lower.shared_experts], [one[0](row) for one in lower.own_experts]
        for_shared = mixed(lower.shared_gate, row, own + shared)
        for_own = [mixed(lower.gates[k], row, [own[k], *shared]) for k in range(2)]
        shared = [expert(for_shared) for expert in upper.shared_experts]
        own = [upper.own_experts[k][0](for_own[k]) for k in range(2)]
        return towers(body, [mixed(upper.gates[k], for_own[k], [own[k], *shared]) for k in range(2)])

    torch.testing.assert_close(body(batch), torch.stack([heads(row) for row in batch.flatten(1)]))


def test_each_outcome_has_its_own_products_in_deepfm_and_finalmlp():
    body, batch = body_of_two_outcomes("deepfm", top_mlp=(9,))
    for row, found in zip(batch, body(batch), strict=True):
        products = sum(left * right for left, right in itertools.combinations(row, 2))
        linear = body.first_order(row.flatten()) + body.deep(row.flatten())
        torch.testing.assert_close(found, linear + body.second_order.weight @ products)
    body, batch = body_of_two_outcomes("finalmlp", top_mlp=(16,))
    for row, found in zip(batch.flatten(1), body(batch), strict=True):
        left, right = (mlp(row * 2 * gate.sigmoid()) for mlp, gate in zip(body.streams, body.gates, strict=True))
        products = [left @ torch.block_diag(*matrices) @ right for matrices in body.bilinear.chunk(2, 2)]
        torch.testing.assert_close(found, body.output(torch.cat([left, right])) + torch.stack(products))


@pytest.mark.parametrize("model", MODELS)
def test_dropout_and_batch_norm_act_in_training_only(own_data, model):
    for name, value in {"dropout": 0.5, "batch_norm": True}.items():
        if name in body_class(model).options:
            body, batch = body_and_vectors(own_data, model, **{name: value})
            scored = body(batch)
            torch.testing.assert_close(body(batch[:2]), scored[:2])
            assert not torch.allclose(body.train()(batch), scored, atol=1e-4)
