"""The renderer's peer: a textured, lit mesh with its mask and XYZ map, through moderngl."""

import os

import numpy as np
import torch
from torch import Tensor

from mvdet.io.mesh_record import Mesh
from mvdet.render.constants import SKY
from mvdet.render.lighting import Lights

VERTEX_SHADER = """
#version 330
uniform mat4 projection;
uniform mat3 rotation;
in vec3 position, normal;
in vec2 uv;
out vec3 xyz, turned;
out vec2 texel;
void main() {
    gl_Position = projection * vec4(position, 1);
    xyz = position;
    turned = rotation * normal;
    texel = uv;
}
"""
FRAGMENT_SHADER = """
#version 330
uniform sampler2D picture;
uniform vec3 direction, lamp, ambient;
uniform float sky;
in vec3 xyz, turned;
in vec2 texel;
layout(location = 0) out vec4 colour;
layout(location = 1) out vec4 coordinates;
void main() {
    vec3 n = normalize(turned);
    vec3 light = ambient * (1 - sky * n.y) + lamp * max(dot(n, direction), 0);
    colour = vec4(texture(picture, texel).rgb * light, 1);
    coordinates = vec4(xyz, 1);
}
"""
SRGB8_ALPHA8, FRAMEBUFFER_SRGB = 0x8C43, 0x8DB9


class OpenGL:
    """Draws one matt mesh under one light into buffers that are allocated once."""

    def __init__(self, mesh: Mesh, lights: Lights, size: tuple[int, int], batch: int) -> None:
        os.environ.update(LP_NUM_THREADS=str(torch.get_num_threads()), LIBGL_ALWAYS_SOFTWARE="1")
        import moderngl

        self.context = gl = moderngl.create_standalone_context(backend="egl")
        gl.enable(moderngl.DEPTH_TEST)
        gl.enable_direct(FRAMEBUFFER_SRGB)
        self.program = gl.program(VERTEX_SHADER, FRAGMENT_SHADER)
        direction = torch.nn.functional.normalize(lights.directions, dim=-1)
        for name, value in {"direction": direction, "lamp": lights.colours, "ambient": lights.ambient}.items():
            self.program[name].write(value.numpy().tobytes())
        self.program["sky"] = SKY

        vertices = gl.buffer(torch.cat([mesh.vertices, mesh.normals, mesh.uv], 1).numpy())
        layout = [(vertices, "3f 3f 2f", "position", "normal", "uv")]
        self.triangles = gl.vertex_array(self.program, layout, gl.buffer(mesh.faces.int().numpy()))
        texels = mesh.materials[0].texture.permute(1, 2, 0)
        texture = gl.texture(texels.shape[1::-1], 3, texels.numpy().tobytes(), internal_format=SRGB8_ALPHA8)
        texture.build_mipmaps()
        texture.filter = moderngl.LINEAR_MIPMAP_NEAREST, moderngl.LINEAR

        self.height, self.width = size
        targets = [gl.texture(size[::-1], 4, internal_format=SRGB8_ALPHA8), gl.texture(size[::-1], 4, dtype="f4")]
        self.frame = gl.framebuffer(targets, gl.depth_renderbuffer(size[::-1]))
        self.frame.use()
        texture.use()
        self.colour, self.xyz = np.empty((batch, *size, 4), np.uint8), np.empty((batch, *size, 4), np.float32)

    def render(self, rotation: Tensor, translation: Tensor, camera: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """RGBA bytes and XYZ, each (B, H, W, 4); the last channel is the mask. Depth is kept from 0.1 on."""
        clip = torch.tensor([[2 / self.width, 0, -1], [0, 2 / self.height, -1], [0, 0, 1], [0, 0, 1]])
        projection = clip @ camera @ torch.cat([rotation, translation[..., None]], -1)
        projection[:, 2, 3] -= 0.2
        for view, (matrix, turn) in enumerate(zip(projection.mT.numpy(), rotation.mT.numpy(), strict=True)):
            self.program["projection"].write(matrix.tobytes())
            self.program["rotation"].write(turn.tobytes())
            self.frame.clear()
            self.triangles.render()
            self.frame.read_into(self.colour[view], components=4)
            self.frame.read_into(self.xyz[view], components=4, attachment=1, dtype="f4")
        return self.colour, self.xyz
