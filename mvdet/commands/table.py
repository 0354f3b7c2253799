"""The commands and their help. Nothing heavy is imported here, so that help answers at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    summary: str
    settings: str
    """The dataclass that types its keys, as module:name."""
    action: str
    """The function that takes those settings, reports, and returns the exit status."""
    keys: dict[str, str]
    example: str


OUT = {"out": "the folder to write", "overwrite": "true replaces earlier results there"}
DEVICE = {"device": "auto (the GPU where there is one), cpu, cuda or cuda:N"}
SHARDS = {"shard, shards": "this process's number from 0, and how many there are; else torchrun's or srun's"}

COMMANDS = {
    "train": Command(
        "train a model",
        "mvdet.pipelines.train_settings:TrainSettings",
        "mvdet.commands.actions:train",
        {
            "data.cad": "a mesh or a folder; each sub-folder is a class, and so is each loose mesh",
            "data.name": "makes the loose meshes one class of this name",
            "data.up, data.front": "the meshes' axes: y, z, -x, …",
            "data.axes, data.align": "one mesh's axes, as [stool.obj:z:-y]; false turns no mesh to match its class",
            "data.backgrounds": "photos without the classes",
            "data.unlabelled": "photos without labels, which may show the classes, to adapt to",
            "preset": "fast, or accurate (for a GPU)",
            "data.classes": "a list, such as [car,chair]",
            "data.photos": "a labelled set; data.split and data.instances choose from it",
            "data.shots": "draws this many photos for each class",
            "data.validation": "the split to validate on; else held-out photos or scenes",
            "method": "feature_maps, dense, hog, kfan, torchvision or potemkin; else the best for the data",
            "virtual, potemkin": "true multiplies the photos by virtual views; the model that makes them",
            "mix.*": "the shares of real, virtual and cad pictures; mirror",
            "dense.*": "close_scenes, steps, finetune, …; hog.*, kfan.* and torchvision.* are the other methods'",
            "potemkin_fit.*": "its view bins (views=[[0,0],[45,0]]), max_turn, symmetric, parts, …",
            "features": "dino, surf or sift",
            "views": "upright, hemisphere or sphere; views.elevation=[0,30] sets one range",
            "experiment": "liebelt2008, potemkin_basic, potemkin_global, chiu_novel_view, chiu_multi_view or chiu_hog",
            "trainer.*": "arguments of Lightning's Trainer, such as devices=2 or logger=tensorboard",
            "seed": "the same seed gives the same model on the CPU",
        }
        | DEVICE
        | OUT,
        "mvdet train data.cad=meshes data.backgrounds=photos out=model",
    ),
    "detect": Command(
        "find objects and their poses in photos or a video",
        "mvdet.pipelines.detect:DetectSettings",
        "mvdet.commands.actions:detect",
        {
            "model": "the folder that train wrote",
            "input": "a photo, a folder, a glob, a video or a labelled set",
            "split": "a named split of the set",
            "camera": "a camera.json; else the set's own, else EXIF, else the training camera",
            "threshold": "the lowest score kept, from 0 to 1",
            "given_boxes": "true estimates a pose for each box of the set",
            "preset": "fast or accurate: how closely a photo is searched",
            "draw": "false leaves out the pictures",
        }
        | SHARDS
        | DEVICE
        | OUT,
        "mvdet detect model=model input=photos out=result",
    ),
    "synth": Command(
        "make a labelled set: scenes of meshes, virtual views of photos, or both",
        "mvdet.pipelines.synthesis.settings:SynthSettings",
        "mvdet.commands.actions:synth",
        {
            "data.cad": "a mesh or a folder, as for train",
            "model, data.photos": "a Potemkin model, and a set whose objects have outlines and viewpoints",
            "data.backgrounds": "photos without the classes; else generated ones, and each object's own photo",
            "count": "the number of scenes (1000), and the most virtual views (all)",
            "format": "coco, yolo, yolo-seg, voc or bop",
            "scene.*": "width, height, groups (of objects), object_size, clutter, occluders, …",
            "views": "upright, hemisphere or sphere; views.elevation=[0,30] sets one range",
            "turn.*": "views ([[azimuth,elevation],…]), mirror, own_background, max_side",
            "unit": "the meshes' unit, for bop: mm, cm, m or in",
            "renderer": "pytorch3d uses its rasteriser",
            "seed": "the same seed gives the same set on the CPU",
        }
        | SHARDS
        | DEVICE
        | OUT,
        "mvdet synth data.cad=meshes count=10000 format=coco out=scenes",
    ),
    "eval": Command(
        "score detections against labels",
        "mvdet.commands.evaluate:EvalSettings",
        "mvdet.commands.evaluate:run",
        {
            "detections": "the detections.json that detect wrote",
            "truth": "a COCO, VOC, LabelMe, YOLO or BOP set",
            "split": "a named split of the set",
            "images": "the set's photos, where they lie elsewhere",
            "classes": "a list; else the model's classes",
        }
        | OUT,
        "mvdet eval detections=result/detections.json truth=VOC2007 split=val out=report",
    ),
    "demo": Command(
        "train on built-in shapes and detect unseen ones; needs no data",
        "mvdet.pipelines.demo:DemoSettings",
        "mvdet.commands.actions:demo",
        DEVICE | OUT,
        "mvdet demo out=demo",
    ),
    "backgrounds": Command(
        "fit the statistics that stand in for data.backgrounds",
        "mvdet.pipelines.backgrounds:BackgroundsSettings",
        "mvdet.commands.actions:backgrounds",
        {"input": "photos of ordinary scenes", "features": "dino, surf or sift"} | DEVICE | OUT,
        "mvdet backgrounds input=photos features=dino out=statistics",
    ),
}


def overview() -> str:
    lines = [f"  {name:<12} {command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        ["usage: mvdet COMMAND key=value …", "", *lines, "", "`mvdet COMMAND --help` lists a command's keys."]
    )


def usage(name: str) -> str:
    command = COMMANDS[name]
    lines = [f"  {key:<22} {meaning}" for key, meaning in command.keys.items()]
    more = "`--cfg job` prints every key; `--multirun` sweeps; `--traceback` shows where an error arose."
    return "\n".join([f"mvdet {name}: {command.summary}", "", *lines, "", f"Example: {command.example}", "", more])
