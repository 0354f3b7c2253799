"""The paper's model: one facade for each part, painted from the nearest to the farthest (section 4.3)."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from mvdet.geometry.boxes import box_of_points
from mvdet.geometry.homography import affine, invert, map_points, translation
from mvdet.geometry.outlines import outline_points
from mvdet.potemkin.bins import nearest_bin, projections, upright_rotation
from mvdet.potemkin.examples import Objects
from mvdet.potemkin.frames import crop_labels, invert_homographies, mask_frames
from mvdet.potemkin.kernels import supports_kernels
from mvdet.potemkin.layers import MAX_OPACITY, Layers, cut_layers
from mvdet.potemkin.model import Motion, PotemkinModel, Sources, Turned
from mvdet.potemkin.transfer import POINTS


class LayeredModel(PotemkinModel):
    kind = "layered"

    def source_quality(self) -> Tensor:
        """That of the worst part, among those large enough to be missed."""
        counts = (self.exemplars[:, None] == self.facade_parts[:, None, None]).sum((2, 3)).to(self.bins.dtype)
        areas = torch.zeros_like(self.anchors[..., 0]).index_add_(0, self.exemplar_bins, counts)
        areas = areas / areas.sum(1, keepdim=True)
        shares = ((areas[:, None] * self.twins()).amax(-1)[:, None] / areas).minimum(
            (-2 * self.transforms[..., 0]).exp()
        )
        return shares.where(areas > 0.03, 1).amin(-1).clamp(max=1)

    def cut(self, pictures: Tensor, parts: Tensor, frames: Tensor, views: Tensor) -> Layers:
        bins = nearest_bin(views, self.bins)[1]
        centroids = (self.skeleton @ projections(self.bins).mT + self.anchors)[bins]
        places = map_points(frames, (centroids - self.boxes[bins, None, :2]) / self.boxes[bins, None, 2:])
        return cut_layers(pictures, parts, upright_rotation(views)[:, 2] @ self.skeleton.T, places, self.twins())

    def exemplars_for(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """Between bins, the exemplars are first turned to the view, since a few degrees can uncover a whole leg."""
        labels, points = super().exemplars_for(view)
        offset, index = nearest_bin(view, self.bins)
        if offset < 3:
            return labels, points
        views, blank = self.bins[index].expand(len(labels), 3), view.new_zeros(len(labels), 3, *labels.shape[1:])
        sources = self.prepare(Objects(blank, labels >= 0, views, labels))
        turned = self.draw(sources, pad(view[:, :2], (0, 1)).expand_as(views), size=(192, 192), fill=0.8).parts
        labels = crop_labels(turned, mask_frames(turned >= 0, views[:, 2]))
        return labels, outline_points((labels >= 0).to(view.dtype), POINTS)

    def twins(self) -> Tensor:
        """(N, N) which parts are as like in size and direction as a chair's legs are."""
        reaches = self.extents.norm(dim=-1)
        return (reaches[:, None] - reaches).abs().amax(-1) <= 0.3 * reaches.amax(-1).minimum(reaches.amax(-1)[:, None])

    def paint(self, sources: Sources, motion: Motion) -> Turned:
        return paint_layers(sources.facades, motion.index, tile_maps(sources, motion), motion.depths, motion.size)

    def paint_bytes(self, sources: Sources, motion: Motion) -> Turned:
        maps = tile_maps(sources, motion)
        arguments = sources.facades, motion.index, maps, motion.depths, motion.size
        if supports_kernels(maps, *sources.facades.tiles):
            from mvdet.potemkin.kernels.layered import warp_layers

            return Turned(*warp_layers(*arguments, torch.uint8))
        if maps.is_cpu:
            from mvdet.potemkin.fused import paint_fused  # numba is slow to import

            return paint_fused(*arguments)
        return paint_layers(*arguments).quantise()


def tile_maps(sources: Sources, motion: Motion) -> Tensor:
    """The homographies (V, N, 3, 3) from each tile's pixels to the result's."""
    into_box = invert_homographies(sources.frames)[:, None] @ translation(sources.facades.origins)
    return motion.frames[:, None] @ motion.homographies @ into_box[motion.index]


def landing_boxes(layers: Layers, maps: Tensor, size: tuple[int, int]) -> Tensor:
    """The boxes (V, N, 4), in whole pixels of a picture of `size`, that the tiles cover under maps (V, N, 3, 3)."""
    sides = maps.new_tensor([tile.shape[:1:-1] for tile in layers.tiles])
    boxes = box_of_points(map_points(maps.detach(), maps.new_tensor([(0, 0), (1, 0), (0, 1), (1, 1)]) * sides[:, None]))
    boxes = torch.cat([boxes[..., :2].floor(), boxes[..., 2:].ceil()], -1).nan_to_num()
    return boxes.clamp(min=0).minimum(maps.new_tensor(size[::-1] * 2)).long()


def paint_layers(layers: Layers, index: Tensor, maps: Tensor, depths: Tensor, size: tuple[int, int]) -> Turned:
    """Warp the N tiles of each view's object, and composite them. Gradients reach the tiles and `maps`.

    Args:
        layers: The tiles of B objects.
        index: (V,) the object of each view.
        maps: (V, N, 3, 3) homographies from tile pixels to output pixels, as from `tile_maps`.
        depths: (V, N) the depth of each layer.
        size: The (height, width) of the output.
    """
    if supports_kernels(maps, *layers.tiles):
        from mvdet.potemkin.kernels.layered import warp_layers

        return Turned(*warp_layers(layers, index, maps, depths, size, torch.float32))
    return _paint_windows(layers, index, maps, depths, size)


def _paint_windows(layers: Layers, index: Tensor, maps: Tensor, depths: Tensor, size: tuple[int, int]) -> Turned:
    """`paint_layers` as tensor code, which warps each part within a window around its bounding box."""
    count, parts, (height, width) = len(index), len(layers.tiles), size
    corners, windows = _windows(layers, maps, size)
    # From the number of a pixel in its window to where its centre lies in the tile, which spans -1 to 1.
    scales = maps.new_tensor([(2 / tile.shape[3], 2 / tile.shape[2]) for tile in layers.tiles])
    back = affine(scales.diag_embed(), -torch.ones_like(scales)) @ invert(maps) @ translation(corners.to(maps) + 0.5)
    starts = (corners[..., 1] * width + corners[..., 0]).unbind(1)
    numbers = torch.arange(height * width, device=index.device).view(size)
    warped, pixels, owners = [], [], []
    for part, (tile, one, (rows, columns)) in enumerate(zip(layers.tiles, back.unbind(1), windows, strict=True)):
        # With its channels last, a texel's gradients share a cache line.
        chosen = tile.permute(0, 2, 3, 1).contiguous().index_select(0, index).permute(0, 3, 1, 2)
        warped.append(_warp(chosen, one, rows, columns).flatten(2))
        pixels.append(starts[part][:, None] + numbers[:rows, :columns].flatten())
        owners.append(index.new_full((rows * columns,), part))
    (colour, alpha), pixel, owner = torch.cat(warped, 2).split(3, 1), torch.cat(pixels, 1), torch.cat(owners)

    # What shows of a layer is the product of 1 - alpha over the nearer ones: in logarithms, a matrix product.
    rank, slot = depths.argsort(stable=True).argsort(), owner * (height * width) + pixel
    clear = alpha.new_zeros(count, parts * height * width)
    clear.scatter_(1, slot, torch.log1p(-MAX_OPACITY * alpha.squeeze(1)))
    nearer = (rank[:, None, :] < rank[:, :, None]).to(alpha.dtype)
    shows = (nearer @ clear.unflatten(1, (parts, -1))).flatten(1).gather(1, slot).exp()[:, None]
    weight = shows * alpha
    picture = colour.new_zeros(count, 3, height * width)
    picture.scatter_add_(2, pixel[:, None].expand_as(colour), colour * weight)
    cover = alpha.new_zeros(count, 1, height * width).scatter_add_(2, pixel[:, None], weight)
    halfway = ((shows > 0.5) & (shows - weight <= 0.5))[:, 0]
    labels = torch.full((count, height * width), -1, dtype=torch.int8, device=index.device)
    labels.scatter_reduce_(1, pixel, owner.char().where(halfway, -1), "amax")
    return Turned(picture.unflatten(2, size), cover.unflatten(2, size), labels.unflatten(1, size))


def _warp(tiles: Tensor, back: Tensor, rows: int, columns: int) -> Tensor:
    """(V, C, rows, columns) of tiles (V, C, h, w), where `back` (V, 3, 3) takes each column and row into its tile.

    Rows and columns meet in one sum. kornia multiplies each pixel by the matrix, which takes longer than the sampling.
    """
    across, down, constant = back[..., None, None].unbind(2)
    x, y = (torch.arange(length, dtype=back.dtype, device=back.device) for length in (columns, rows))
    places, w = (across * x + constant.addcmul(down, y[:, None])).split(2, 1)
    grid = places * (w + (w == 0)).reciprocal()
    return grid_sample(tiles, grid.permute(0, 2, 3, 1), align_corners=False)


def _windows(layers: Layers, maps: Tensor, size: tuple[int, int]) -> tuple[Tensor, list[tuple[int, int]]]:
    """Where to warp each part: corners (V, N, 2), and a height and width for each part.

    On a GPU without Triton, this synchronises with the host. Full-image windows would multiply its time and memory.
    """
    if not len(maps):
        return torch.zeros_like(maps[..., 0, :2], dtype=torch.long), [size] * maps.shape[1]
    boxes = landing_boxes(layers, maps, size)
    sides = (boxes[..., 2:] - boxes[..., :2]).amax(0).clamp(min=2)
    corners = boxes[..., :2].minimum(sides.new_tensor(size[::-1]) - sides)
    return corners, [(height, width) for width, height in sides.tolist()]
