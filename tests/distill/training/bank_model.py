"""A plug-in without gradient steps: the nearest neighbor among random training patches."""

import torch

from distill.models import Model, register
from distill.models.backbones import ResNetTeacher, TeacherOptions


class BankOptions(TeacherOptions):
    patches_per_tile: int = 4


@register
class Bank(Model):
    name = "bank"
    Options = BankOptions
    defaults = {"model.teacher": "resnet18.tv_in1k"}
    resizable_buffers = ("bank", "group_ids")
    map_stride = 8

    def __init__(self, options, size, pretrained):
        super().__init__(options, size, pretrained)
        self.teacher = ResNetTeacher(options, pretrained)
        self.register_buffer("bank", torch.zeros(1, self.teacher.widths[1]))
        self.register_buffer("group_ids", torch.zeros(1, dtype=torch.int64))

    def fit(self, loader):
        patches = []
        for batch in loader:
            tokens = batch.features[1].flatten(2).transpose(1, 2)  # (B, h * w, C)
            positions = torch.randperm(tokens.shape[1], generator=loader.generator)[: self.options.patches_per_tile]
            patches.append(tokens[:, positions].flatten(0, 1))
        self.bank = torch.cat(patches)
        self.group_ids = torch.cat([batch.group_ids for batch in loader])

    def maps(self, images, targets):
        tokens = targets[1].permute(0, 2, 3, 1)
        squared_distances = tokens.square().sum(3, keepdim=True) - 2 * tokens @ self.bank.T + self.bank.square().sum(1)
        return squared_distances.amin(3)[:, None]
