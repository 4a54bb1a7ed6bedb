"""A script for any number of ranks: checks that a CUDA graph could capture every model's step."""

import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distill import distributed, train
from distill.training.sync_batchnorm import SyncBatchNorm
from tests.distill.training.support import make_miniature_config
from tests.support import ARCHS

# Operators whose result the host must read: a Python scalar, or an output shape that depends on the data.
HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostReadRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.host_reads = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(str(operator))
        if HOST_READ_TAGS & set(operator.tags):
            self.host_reads.add(str(operator))
        return operator(*args, **kwargs or {})


def check_no_host_read(step):
    with HostReadRecorder() as recorder:
        terms = step.run()
    assert not recorder.host_reads, recorder.host_reads
    assert any("adamw" in operator for operator in recorder.operators)
    assert any("allreduce" in operator for operator in recorder.operators)
    with recorder:
        terms[0].item()
    assert recorder.host_reads, "the recorder misses a host read"


def check_one_graph(step):
    """`fullgraph` raises at a graph break. The traced module must also give the plain module's gradients."""
    module = step.loss_module
    inputs = step.data.read_pixels([distributed.get_rank(), 2]), step.noise[step.rank_slice], None
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    traced = torch.compile(module, fullgraph=True, dynamic=False, backend="aot_eager")
    expected, actual = (torch.autograd.grad(each(*inputs)["loss"], parameters) for each in (module, traced))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def check_compilation_inside_ddp(step):
    """Inside DDP, the compiler splits the graph at the gradient buckets."""
    step.module.reducer._reset_state()  # as after a failed capture
    step.loss_module.compile(dynamic=False, backend="aot_eager")
    assert step.run().isfinite().all()
    weights = torch.nn.utils.parameters_to_vector(parameter.contiguous() for parameter in step.module.parameters())
    assert len(set(distributed.all_gather_objects(weights.double().sum().item()))) == 1


def check_trainer(trainer):
    layers = [layer for layer in trainer.data.model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert all(isinstance(layer, SyncBatchNorm) for layer in layers if layer.training)
    check_no_host_read(trainer.training_step)
    check_one_graph(trainer.training_step)
    if trainer.config.arch == "rd":
        check_compilation_inside_ddp(trainer.training_step)
    print(f"{trainer.config.arch} traces on rank {distributed.get_rank()}")


if __name__ == "__main__":
    with distributed.manage_process_group():
        for arch in ARCHS:
            config = make_miniature_config(arch, sys.argv[1], {"train.steps": 1, "train.precision": "auto"})
            train(config, Path("traced", arch), quiet=True, finish=False, callbacks=[check_trainer])
