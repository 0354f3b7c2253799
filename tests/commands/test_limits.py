import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from mvdet.io.files import MAX_JSON_BYTES, MAX_TEXT_BYTES
from mvdet.io.mesh_limits import MAX_MESH_BYTES, MAX_TRIANGLES

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from mvdet.commands.main import main
for command in sys.argv[1:]:
    print(main([*command.split(), "device=cpu", "out=out"] if "synth" in command else command.split()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_files_past_the_limits_are_refused_under_a_2_gb_cap(tmp_path):
    def sparse(name, head, size):
        with (tmp_path / name).open("wb") as file:
            file.write(head)
            file.truncate(size)

    sparse("many.stl", bytes(80) + struct.pack("<I", MAX_TRIANGLES + 1), 84 + 50 * (MAX_TRIANGLES + 1))
    sparse("long.obj", b"v 0 0 0\n", MAX_MESH_BYTES + 1)
    sparse("long.json", b'{"images": [{', MAX_JSON_BYTES + 1)
    sparse("long.xml", b"<annotation>", MAX_TEXT_BYTES + 1)
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    (tmp_path / "nested.xml").write_text(f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e10;</annotation>')
    Image.new("L", (1, 1)).save(tmp_path / "wide.png")
    data = (tmp_path / "wide.png").read_bytes()
    chunk = b"IHDR" + struct.pack(">II", 50_000, 50_000) + data[24:29]
    (tmp_path / "wide.png").write_bytes(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
    (tmp_path / "none.json").write_text("[]")
    commands = {name: f"synth data.cad={name}" for name in ("many.stl", "long.obj")}
    commands["wide.png"] = "synth data.cad=many.stl data.backgrounds=wide.png"
    commands |= {name: f"eval detections=none.json truth={name}" for name in ("long.json", "long.xml", "nested.xml")}
    run = subprocess.run(
        [sys.executable, "-c", CAPPED, *commands.values()], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout.split() == ["1"] * len(commands), run.stderr
    faults = [line for line in run.stderr.splitlines() if line.startswith("mvdet: ")]
    assert all(name in line and "limit" in line for name, line in zip(commands, faults, strict=True)), faults
