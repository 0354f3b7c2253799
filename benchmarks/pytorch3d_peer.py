"""Time PyTorch3D on a job that `benchmarks.render` saved. Runs in PyTorch3D's own Python, which may be 3.9.

python -m benchmarks.pytorch3d_peer FILE    # replaces FILE with the mask, the XYZ map and the seconds
"""

import sys
import time

import torch
from pytorch3d.ops import interpolate_face_attributes
from pytorch3d.renderer import HardPhongShader, MeshRasterizer, RasterizationSettings, TexturesUV

from mvdet.render.pytorch3d_adapter import to_cameras, to_meshes


def main(path: str) -> None:
    job = torch.load(path, weights_only=True)
    torch.set_num_threads(job["threads"])
    vertices, faces, size = job["vertices"], job["faces"], job["size"]
    meshes = to_meshes([vertices], [faces])
    meshes.textures = TexturesUV([job["texture"].permute(1, 2, 0) / 255], [faces], [job["uv"]])
    cameras = to_cameras(job["rotation"], job["translation"], job["camera"], size)

    # One run, since it takes seconds, after a tiny one to warm up.
    HardPhongShader(cameras=cameras)(MeshRasterizer(cameras, RasterizationSettings(8))(meshes), meshes)
    start = time.perf_counter()
    fragments = MeshRasterizer(cameras, RasterizationSettings(size))(meshes)
    HardPhongShader(cameras=cameras)(fragments, meshes)
    xyz = interpolate_face_attributes(fragments.pix_to_face, fragments.bary_coords, vertices[faces])[..., 0, :]
    seconds = time.perf_counter() - start
    torch.save({"mask": fragments.pix_to_face[..., 0] >= 0, "xyz": xyz, "seconds": seconds}, path)


if __name__ == "__main__":
    main(sys.argv[1])
