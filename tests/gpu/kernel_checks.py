"""The Triton kernels against plain torch. These checks run both in Triton's interpreter and on a GPU."""

import dataclasses
import itertools

import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cuda import fused_lookup
from dlrm_pipeline.backends.cuda import kernel_choice as kernels
from dlrm_pipeline.backends.cuda.fused_relu import linear_relu
from dlrm_pipeline.backends.cuda.row_kernels import TritonRowOptimizer
from dlrm_pipeline.backends.cuda.tuner import loss_and_updates
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.dlrm import Dot
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Place, Placement
from dlrm_pipeline.options.presets import PRESETS
from dlrm_pipeline.training.optimizers import RowOptimizer
from dlrm_pipeline.training.recipes import choose_recipe
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World


def recipe(kind):
    return dataclasses.replace(PRESETS["mlperf"], table_optimizer=kind, batch_size=2, table_l2=0.1)


def check_row_update(device):
    torch.manual_seed(0)
    for kind, (width, dtype) in itertools.product(("sgd", "adagrad"), ((16, torch.bfloat16), (21, torch.float32))):
        start = torch.randn(40, width, device=device)
        fast, plain = (TritonRowOptimizer(start.clone(), recipe(kind)), RowOptimizer(start.clone(), recipe(kind)))
        for count, slots, skipped in ((23, 3, 2), (32, 1, 0), (1, 1, 0)):
            rows = (torch.rand(count, slots, device=device) ** 4 * 40).long()  # One row fills several blocks.
            gradient = torch.randn(count, skipped + slots, width, device=device).to(dtype)[:, skipped:]
            for optimizer in (fast, plain):
                optimizer.rate.fill_(0.1)
                optimizer.update_batch(rows, gradient)
        torch.testing.assert_close((fast.weight, fast.state), (plain.weight, plain.state), atol=1e-4, rtol=1e-4)


def small_integers(*shape, device):
    """Their products and sums are exact in 16-bit floats, so results can be compared exactly."""
    return torch.randint(-1, 2, shape, device=device).float()


def assert_same_values_and_gradients(found, expected, inputs, plain_inputs):
    weights = small_integers(*expected.shape, device=expected.device)
    results = [
        [output.float(), *(part.float() for part in torch.autograd.grad((output * weights).sum(), own))]
        for output, own in ((found, inputs), (expected, plain_inputs))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def check_gather_and_dot(device, dtype, size=3):
    """The shapes are those of `mlperf`, of the default recipe, of the smallest model and of none that is aligned."""
    torch.manual_seed(0)
    for count, width, computed_count, passed in ((27, 128, 1, 1), (40, 16, 1, 40), (1, 1, 0, 1), (7, 21, 3, 1)):
        table, rows = small_integers(50, width, device=device), torch.randint(50, (size, count - computed_count))
        computed, rows = small_integers(size, computed_count, width, device=device), rows.to(device)
        plain = computed.requires_grad_(), table[rows].requires_grad_()
        ours = computed.detach().to(dtype).requires_grad_(), fused_lookup.defer(table, rows, dtype).requires_grad_()
        gathered = fused_lookup.GatherVectors.apply(*ours, table, rows)
        assert_same_values_and_gradients(gathered, torch.cat(plain, 1), ours, plain)
        features = Dot(count, passed).to(device)(torch.cat(plain, 1))
        padded = torch.nn.functional.pad(features, (0, -features.shape[1] % 8))
        assert_same_values_and_gradients(fused_lookup.FusedDot.apply(*ours, table, rows, passed), padded, ours, plain)
    table, rows = small_integers(9, 1000, device=device), torch.randint(9, (2, 7), device=device)  # Two tiles a row.
    assert torch.equal(fused_lookup.gather(table, rows, dtype).float(), table[rows])


def check_relu(device, dtype):
    torch.manual_seed(0)
    for rows, inputs, outputs in ((70, 16, 80), (1, 3, 5)):
        shapes = (rows, inputs), (outputs, inputs), (outputs,)
        operands = [small_integers(*shape, device=device).requires_grad_() for shape in shapes]
        expected = torch.nn.functional.linear(*operands).relu()
        assert_same_values_and_gradients(linear_relu(dtype, *operands), expected, operands, operands)


def make_step(data, device, host_tables=0, bf16=False, **options):
    choices = {"preset": "dlrm-kaggle", "bottom_mlp": (8,), "top_mlp": (12,)} | options
    architecture = Architecture.of(choose_recipe(data, choices, None), data.encoder)
    places = dict.fromkeys(architecture.tables[:host_tables], Place(on_host=True))
    model = Network(architecture, Placement(torch.device(device), places))
    model.initialize(data)
    return Step(model, World(torch.device(device)), data, bf16)


def check_whole_steps(ids, lists, device, rows=3):
    """`ids` is a dataset whose tables the kernels read directly, and `lists` one whose vectors are pooled first."""
    for data, options, last_kernel in (
        (ids, {}, kernels.DOT),
        (ids, {"interaction": "concat"}, kernels.GATHER),
        (ids, {"interaction": "dot+concat", "host_tables": 2}, kernels.DOT),
        (ids, {"narrow": tuple(f"{feature.name}:8" for feature in ids.schema.features)}, kernels.DOT),
        (lists, {}, kernels.DOT),
    ):
        step, names = make_step(data, device, **options), []
        batch = to_device(to_tensors(data.train[:rows].arrays, torch.int32), device)
        step.set_rates(1.0)
        expected = loss_and_updates(step, step, batch)
        for name in kernels.candidates(step):
            names = kernels.with_kernel(step, names, name)
        assert names[0] == kernels.ROW_UPDATE and names[-2:] == [last_kernel, kernels.RELU]
        kernels.use_kernels(step, names)
        torch.testing.assert_close(loss_and_updates(step, step, batch), expected, atol=1e-6, rtol=1e-3)


def check_all_in_the_interpreter(ids_path, lists_path):
    """The interpreter cannot multiply bf16, so float16 stands in for it."""
    check_row_update("cpu")
    for dtype in (torch.float16, torch.float32):
        check_gather_and_dot("cpu", dtype)
        check_relu("cpu", dtype)
    check_whole_steps(dp.open_data(ids_path), dp.open_data(lists_path), "cpu")
