import copy
from dataclasses import replace

import pytest
import torch
from torch.autograd import gradcheck
from torch.func import functional_call
from torch.nn.functional import avg_pool2d
from torch.utils._pytree import tree_map

from mvdet.geometry.boxes import box_of_mask, box_size
from mvdet.geometry.viewpoint import mirror_view
from mvdet.potemkin import layered
from mvdet.potemkin.examples import Objects
from mvdet.potemkin.layered import paint_layers
from mvdet.potemkin.layers import cut_layers, whole_parts


def overlap(first, second):
    return float((first & second).sum() / (first | second).sum())


def centred(model, objects, views, size=(96, 96)):
    return model.draw(model.prepare(objects), views, size=size, fill=0.9)


def test_no_turn_gives_the_photo_back(either):
    model, real = either
    one = real[1:2]
    made = model.draw(model.prepare(one), one.views, size=(400, 400))
    assert overlap(made.parts[:, :160, :160] >= 0, one.masks) > 0.8
    with torch.no_grad():
        maps = model.motion(model.prepare(one), one.views).homographies
    torch.testing.assert_close(maps, torch.eye(3).expand_as(maps), atol=2e-3, rtol=0)


def test_a_turned_object_is_nearer_the_real_view_than_its_photo_is(either):
    model, real = either
    sources, targets = real[torch.tensor([1, 2, 4, 7])], real[torch.tensor([2, 1, 5, 8])]
    wanted = centred(model, targets, targets.views)
    turned, unturned = centred(model, sources, targets.views), centred(model, sources, sources.views)
    assert overlap(turned.parts >= 0, wanted.parts >= 0) > overlap(unturned.parts >= 0, wanted.parts >= 0) + 0.08
    assert (turned.over(1) - wanted.over(1)).abs().mean() < 0.8 * (unturned.over(1) - wanted.over(1)).abs().mean()


def test_the_background_leaves_no_halo(either):
    model, real = either
    one = real[1:2]
    rimless = -torch.max_pool2d(-one.masks[:, None].float(), 3, 1, 1)
    green = torch.tensor([0.0, 1, 0]).view(1, 3, 1, 1)
    made = centred(model, replace(one, pictures=green * (1 - rimless)), real.views[2:3])
    assert made.colour[:, 1].sum() < 0.06 * made.alpha.sum()


def test_roll_turns_the_picture_anticlockwise(either):
    model, real = either
    one, quarter = real[1:2], torch.tensor([0, 0, 90.0])
    plain = centred(model, one, real.views[2:3]).parts
    assert overlap(centred(model, one, real.views[2:3] + quarter).parts >= 0, plain.rot90(1, (1, 2)) >= 0) > 0.97
    parts = None if one.parts is None else one.parts.rot90(1, (1, 2))
    rolled = Objects(one.pictures.rot90(1, (2, 3)), one.masks.rot90(1, (1, 2)), one.views + quarter, parts)
    assert overlap(centred(model, rolled, real.views[2:3]).parts >= 0, plain >= 0) > 0.95


def test_a_mirrored_view_swaps_left_and_right(chairs):
    model, real = chairs
    sources, view, leg = model.prepare(real[1:2]), real.views[2:3], model.part_names.index
    plain = model.draw(sources, view, fill=0.9).parts
    mirrored = model.draw(sources, mirror_view(view), flipped=torch.tensor([True]), fill=0.9).parts.flip(-1)
    assert overlap(plain == leg("front left leg"), mirrored == leg("front right leg")) > 0.98
    assert overlap(plain == leg("seat"), mirrored == leg("seat")) > 0.98


def test_an_object_that_widens_stays_in_the_picture(cars):
    model, real = cars
    left, top, right, bottom = box_of_mask(real.masks[0]).int().tolist()
    tight = Objects(
        real.pictures[:1, :, top:bottom, left:right], real.masks[:1, top:bottom, left:right], real.views[:1]
    )
    made = model.draw(model.prepare(tight), real.views[1:2]).parts >= 0
    assert made.any()
    assert box_size(box_of_mask(made))[0, 0] <= right - left
    assert made[..., [0, -1]].float().mean() < 0.1


def test_routes(cars):
    model, real = cars
    views = torch.tensor([(60.0, 20, 0), (45, 20, 0), (330, 20, 0), (300, 20, 0), (150, 20, 0), (30, 50, 0)])
    source = real.views[1].expand(6, 3)
    flipped, possible = model.route(source, views, mirror=True)
    assert flipped.tolist() == [False, False, True, True, False, False]
    assert possible.tolist() == [True, True, True, True, False, False]
    assert model.route(source, views)[1].tolist() == [True, True, False, False, False, False]


def test_the_nearer_layer_hides_the_farther():
    labels = torch.zeros(1, 20, 20, dtype=torch.int8)
    labels[:, :, 10:] = 1
    layers = cut_layers(
        labels[:, None].expand(-1, 3, -1, -1).float(), labels, torch.zeros(1, 2), torch.zeros(1, 2, 2), torch.eye(2) > 0
    )
    maps = torch.eye(3).repeat(2, 2, 1, 1)
    made = paint_layers(layers, torch.tensor([0, 0]), maps, torch.tensor([[0.0, 1], [1, 0]]), (20, 20))
    assert made.parts[:, 10, 6].tolist() == [0, 1]
    assert made.colour[:, 0, 10, 6].tolist() == pytest.approx([0, 1], abs=0.001)


def test_a_hidden_leg_is_drawn_as_its_twin(chairs):
    model, real = chairs
    one, leg = real[1:2], model.part_names.index("rear right leg")
    without = replace(one, masks=one.masks & (one.parts != leg), parts=one.parts.where(one.parts != leg, -1))
    made, wanted = (
        centred(model, without, real.views[2:3]).parts == leg,
        centred(model, one, real.views[2:3]).parts == leg,
    )
    assert made.sum() > 0.5 * wanted.sum()
    assert (made.nonzero().float().mean(0) - wanted.nonzero().float().mean(0)).norm() < 6


def test_a_leg_goes_on_behind_a_nearer_seat_only():
    labels = torch.full((40, 30), -1, dtype=torch.int8)
    labels[2:20, 2:28], labels[20:38, 13:17] = 0, 1
    assert whole_parts(labels.numpy(), torch.tensor([0.0, 1]).numpy())[1][8:20, 14].all()
    assert not whole_parts(labels.numpy(), torch.tensor([1.0, 0]).numpy())[1][:20].any()


@pytest.mark.parametrize("size", [(160, 160), (61, 75), (500, 300)])
def test_the_fused_kernel_agrees_with_the_tensor_code(chairs, size, monkeypatch):
    model, real = chairs
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    index = torch.arange(12) % 3
    views = real.views[index] + torch.randn(12, 3) * torch.tensor([20, 0, 30])
    arguments = model.prepare(real[:3]), views, index, torch.rand(12) < 0, size, 1.2
    fused, plain = model.draw(*arguments), model(*arguments)
    torch.testing.assert_close(fused.colour / 255, plain.colour, atol=2.5 / 255, rtol=0)
    torch.testing.assert_close(fused.alpha / 255, plain.alpha, atol=2.5 / 255, rtol=0)
    assert (fused.parts != plain.parts).float().mean() < 0.001


@pytest.mark.parametrize("objects", [0, 1])
def test_empty_batches(either, objects):
    model, real = either
    sources = model.prepare(real[:objects])
    for made in (model(sources, real.views[:0]), model.draw(sources, real.views[:0])):
        assert made.colour.shape == (0, 3, 160, 160)
        assert made.parts.shape == (0, 160, 160)


def test_gradcheck_of_skeleton_transforms_pixels_and_view(either):
    model, real = copy.deepcopy(either[0]).double(), either[1][1:2]
    parts = model.prepare(replace(real, pictures=real.pictures.double(), views=real.views.double())).parts
    start = dict(model.named_parameters())
    # Each tensor is moved along one random direction, which keeps the check to a few renders.
    moves = {name: torch.randn_like(value) for name, value in {**start, "pixels": real.pictures.double()}.items()}

    def render(amounts, view):
        moved = {name: start[name] + amount * moves[name] for name, amount in zip(start, amounts, strict=False)}
        objects = Objects(real.pictures + amounts[-1] * moves["pixels"], real.masks, real.views.double(), parts)
        made = functional_call(model, moved, (model.prepare(objects), view), {"size": (24, 24), "fill": 0.9})
        return avg_pool2d(made.over(0.5), 12)

    view = torch.tensor([[47.0, 21, 3]], dtype=torch.float64, requires_grad=True)
    amounts = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    assert gradcheck(render, (amounts, view), eps=1e-8, atol=1e-4)
    for gradient in torch.autograd.grad(render(amounts, view).square().sum(), (amounts, view)):
        assert (gradient != 0).all()


def test_gradients_are_finite_at_the_identity(either):
    model, real = either
    pictures, view = real.pictures[:1].clone().requires_grad_(), real.views[:1].clone().requires_grad_()
    made = model(model.prepare(replace(real[:1], pictures=pictures)), view)
    gradients = torch.autograd.grad(made.over(0.5).square().sum(), [pictures, view, *model.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_turning_stays_on_the_device_and_reads_only_the_windows_back(either, monkeypatch):
    """Meta tensors hold no values, so any other wait for a GPU's result would raise, as would a stray CPU tensor."""
    model, real = either
    windows = layered._windows
    monkeypatch.setattr(
        layered, "_windows", lambda layers, maps, size: (maps[..., 0, :2].long(), windows(layers, maps[:0], size)[1])
    )

    def moved(value):
        if hasattr(value, "__dataclass_fields__"):
            return replace(value, **{name: moved(getattr(value, name)) for name in value.__dataclass_fields__})
        return tree_map(lambda tensor: tensor.to("meta"), value)

    sources, views, meta = moved(model.prepare(real[:2])), moved(real.views[1:3]), copy.deepcopy(model).to("meta")
    made = meta.draw(sources, views, flipped=meta.route(sources.views, views)[0])
    assert made.colour.is_meta
    assert made.colour.shape == (2, 3, 160, 160)
